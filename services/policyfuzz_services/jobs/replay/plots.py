"""Plots of one episode: its signals over time, and its states as the frames of a video."""

import io
import itertools
import textwrap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import (
    UNBOUNDED,
    ending_margin_name,
    ending_verb,
    failure_steps,
    margin_name,
)
from policyfuzz_services.domain.formulas import syntax
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator
from policyfuzz_services.domain.formulas.syntax import Node
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Cases, Needs, Results
from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.endings import extras_in_row, met_endings
from policyfuzz_services.robot.terms.endings import FALLEN_TILT
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.observation_names import state_labels

_MOST_PANELS, _STATE_PANELS = 6, 3
_FRAME_DPI = 100
_ACTIVE_SUFFIX = ".active"
_TIME_AXIS_KEY = "Time axis"
_RED = "#c81e1e"
_LINE_COLOURS = (canvas.BLUE, "#009e73", "#6a3d9a", "#333333")
_SHADE_COLOURS = ("#e69f00", "#cc79a7", "#56b4e9", "#999933")


class TimeAxis(Model):
    """Where the steps lie in a plot, in shares of its width and height from the top left."""

    start: float
    per_step: float
    top: float
    bottom: float

    @classmethod
    def of(cls, png: bytes) -> "TimeAxis":
        """Reads the time axis from the metadata of a PNG that `plot_case` has made."""
        return cls.model_validate_json(Image.open(io.BytesIO(png)).info[_TIME_AXIS_KEY])


@dataclass
class _Panel:
    """The contents of one of a plot's axes."""

    title: str
    lines: dict[str, Array] = field(default_factory=dict)
    bounds: list[float] = field(default_factory=list)
    holds: bool = True
    """Whether the comparison that it shows is true throughout."""


def plot_case(evaluator: Evaluator, case: Cases, added: Arrays | None = None) -> bytes:
    """Runs the agent on one case, and returns a PNG of its signals and the `added` ones."""
    info = evaluator.info
    results = evaluator.run(case, needs=Needs(trajectories="all", signals=True))
    info.refuse_errors(case, results)
    labels = state_labels(evaluator.manifest.spec.agent_env, info)
    return _plot_episode(info, results, labels, info.show_case(case, 0), added or {})


def state_plot_frames(
    episodes: Sequence[Array], steps: Sequence[Sequence[int]], labels: Sequence[str], height: int
) -> list[Generator[Array, None, None]]:
    """Returns each episode's frames for a video: a plot of its states, with a cursor at each step.

    All plots show the state values that are most unusual at the first episode's end.
    """
    finite = [np.nan_to_num(states, posinf=0, neginf=0) for states in episodes]
    joined = np.vstack(finite)
    titles = {index: labels[index] for index in _most_unusual_values(finite[0][-1], joined)}
    longest = max(map(len, finite)) - 1
    plots = [_plot_states(states, titles, joined, longest, height) for states in finite]
    return [_frames_with_cursor(*plot, at) for plot, at in zip(plots, steps, strict=True)]


@canvas.plot_style()
def _plot_episode(
    info: EnvironmentInfo, results: Results, labels: Sequence[str], title: str, added: Arrays
) -> bytes:
    """Returns a PNG of the one episode in `results`, which has its trajectory and signals.

    It shows the broken requirements and a robot's endings that were met, or all of both for a pass.
    For a crash with neither it shows the state values that end farthest from where they mostly are.
    """
    trajectory = results.trajectories
    assert trajectory is not None and trajectory.signals is not None
    signals = dict(zip(info.recorded_signals, trajectory.signals[1:].T, strict=True))
    panels = list(_requirement_panels(info, results, signals))
    # Where there are too many, the comparisons that do not hold must stay.
    kept = sorted(range(len(panels)), key=lambda place: panels[place].holds)[:_MOST_PANELS]
    panels = [*(panels[place] for place in sorted(kept)), *_ending_panels(info, results, signals)]
    panels[:0] = (_Panel(name, {name.rpartition(".")[2]: line}) for name, line in added.items())
    if not panels:
        states = np.nan_to_num(trajectory.states, posinf=0, neginf=0)
        indices = _most_unusual_values(states[-1], states)
        panels = [_Panel("", {labels[i]: states[1:, i]}) for i in indices]
    figure = canvas.new_figure(1 + 2.1 * len(panels))
    figure.suptitle(textwrap.fill(escape_control_characters(title), 120, max_lines=4), fontsize=9)
    step = info.step_seconds or 1
    failed_at = failure_steps(results.extras, results.steps)[0] if results.crashed[0] else None
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(all_axes, panels, strict=True):
        _draw_panel(axes, panel, step)
        _shade_disturbances(axes, signals, step)
        if failed_at is not None:
            axes.axvline(failed_at * step, color="black", linestyle=":", label="failure")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    all_axes[-1].set_xlabel("Seconds" if info.step_seconds else "Steps")
    figure.set_dpi(90)
    figure.draw_without_rendering()
    to_shares = all_axes[-1].transData + figure.transFigure.inverted()
    start, after_one = to_shares.transform([(0, 0), (step, 0)])[:, 0]
    top, bottom = all_axes[0].get_position().y1, all_axes[-1].get_position().y0
    axis = TimeAxis(start=start, per_step=after_one - start, top=1 - top, bottom=1 - bottom)
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={_TIME_AXIS_KEY: axis.model_dump_json()})
    return png.getvalue()


def _requirement_panels(
    info: EnvironmentInfo, results: Results, signals: dict[str, Array]
) -> Iterator[_Panel]:
    """Yields a panel for each comparison in the broken requirements, or in all for a pass."""
    if not (info.requirements and results.steps[0]):
        return
    requirements = Requirements(info.requirements, info.signals, Clock(info.step_seconds))
    by_path = {p: signals[syntax.format_signal_path(p)][None] for p in requirements.paths}
    formulas = FormulaEvaluator(requirements, by_path)
    for name, formula in requirements.formulas.items():
        margin = float(results.extras[margin_name(name)][0])
        if results.crashed[0] and margin >= 0:
            continue
        amount = f", margin {margin:.3g}" if abs(margin) < UNBOUNDED else ""
        title = f"{name} ({'broken' if margin < 0 else 'met'}{amount}): {formula.text}"
        nodes = [node for _, node in requirements.nodes([formula])]
        comparisons = [node for node in nodes if node.operator in syntax.COMPARISONS]
        # A comparison within another serves there as a number, and is no limit.
        inner = {part for node in comparisons for side in node.arguments for part in side.walk()}
        comparisons = [node for node in comparisons if node not in inner]
        compared = [(node.arguments, float(formulas.margin(node).min())) for node in comparisons]
        read = tuple(node for node in nodes if node.path)[: len(_LINE_COLOURS)]
        for sides, least in compared or [(read, margin)]:
            panel = _Panel(title, holds=least >= 0)
            for side in sides:
                _add_operand(panel, side, requirements, formulas)
            yield panel


def _ending_panels(
    info: EnvironmentInfo, results: Results, signals: dict[str, Array]
) -> Iterator[_Panel]:
    """Yields the panels of the endings that a robot met, or of all of them for a pass."""
    if not info.robot:
        return
    met = met_endings(info.robot.endings, extras_in_row(results.extras))
    for ending in met if results.crashed[0] else info.robot.endings:
        title = f"It {ending_verb(ending)}" if met else f"The ending {ending} (not met)"
        # The usual fall is recorded as the two signals behind it, which say more than its margin.
        bounds = {"tilt": FALLEN_TILT, "height": info.robot.fallen_height}
        if ending_margin_name(ending) in signals:
            bounds = {ending_margin_name(ending): 0}
        for name, bound in bounds.items():
            yield _Panel(f"{title}: {name}", {name: signals[name]}, [bound])


def _add_operand(
    panel: _Panel, operand: Node, requirements: Requirements, formulas: FormulaEvaluator
) -> None:
    """Adds one side of a comparison to a panel: as a bound if it is constant, else as a line."""
    values, resolved = formulas.value(operand)[0], requirements.resolve(operand)
    if not any(node.path for node in resolved.walk()):
        panel.bounds += values[:1].tolist()
    elif resolved.operator in syntax.AGGREGATES and not resolved.window:
        # Its value from the first step on is what is judged.
        _add_operand(panel, resolved.arguments[0], requirements, formulas)
        panel.lines[operand.text] = np.full(len(values), values[0])
    else:
        panel.lines[operand.text] = values


def _draw_panel(axes: Axes, panel: _Panel, step: float) -> None:
    """Draws a panel's lines over time, with `step` between values, and its bounds dashed."""
    axes.set_title(textwrap.shorten(escape_control_characters(panel.title), 110), loc="left")
    for (name, values), colour in zip(panel.lines.items(), itertools.cycle(_LINE_COLOURS)):
        times = step * np.arange(1, len(values) + 1)
        # A legend leaves out a label that starts with an underscore.
        axes.plot(times, values, color=colour, linewidth=1.1, label=f" {canvas.short_label(name)}")
    for bound in panel.bounds:
        axes.axhline(bound, color=_RED, linestyle="--", linewidth=1, label=f"bound {bound:.4g}")


def _shade_disturbances(axes: Axes, signals: dict[str, Array], step: float) -> None:
    """Shades the time in which each disturbance acts, unless that is the whole episode."""
    active_steps = {
        name.removesuffix(_ACTIVE_SUFFIX): np.flatnonzero(values)
        for name, values in signals.items()
        if name.endswith(_ACTIVE_SUFFIX) and name.count(".") == 1 and not name.startswith("info.")
        # One event of a sequence, such as shove[2], is shaded as part of its disturbance.
        if values.any() and not values.all() and "[" not in name
    }
    for (name, steps), colour in zip(active_steps.items(), itertools.cycle(_SHADE_COLOURS)):
        label = f" {canvas.short_label(name)}"
        for event in np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1):
            span = event[0] * step, (event[-1] + 1) * step
            axes.axvspan(*span, color=colour, alpha=0.35, label=label)
            label = ""


def _most_unusual_values(state: Array, usual: Array) -> list[int]:
    """Returns the three indices at which a state lies farthest from the median `usual` one."""
    deviations = np.abs(state - np.median(usual, axis=0)) / (usual.std(axis=0) + 1e-12)
    return sorted(np.argsort(-deviations, kind="stable")[:_STATE_PANELS].tolist())


@canvas.plot_style()
def _plot_states(
    states: Array, titles: dict[int, str], all_states: Array, longest: int, height: int
) -> tuple[Array, Array]:
    """Returns a picture of the state values in `titles`, and each step's column of pixels.

    The axes are wide enough for `all_states`, and for `longest` steps.
    """
    figure = canvas.new_figure(height / _FRAME_DPI)
    figure.set(dpi=_FRAME_DPI, size_inches=(1.5 * height / _FRAME_DPI, height / _FRAME_DPI))
    # Room for the caption.
    figure.suptitle(" ", fontsize=16)
    all_axes = figure.subplots(len(titles), sharex=True, squeeze=False)[:, 0]
    for axes, (index, title) in zip(all_axes, titles.items(), strict=True):
        axes.plot(states[:, index], color=canvas.BLUE)
        values = all_states[:, index]
        axes.update_datalim([(0, values.min()), (longest, values.max())])
        axes.autoscale_view()
        axes.set_title(canvas.short_label(title), loc="left", pad=2)
    axes.set_xlabel("Step")
    axes.locator_params(axis="x", integer=True)
    (drawn := FigureCanvasAgg(figure)).draw()  # type: ignore[no-untyped-call]
    points = np.column_stack([np.arange(len(states)), np.zeros(len(states))])
    picture = np.array(drawn.buffer_rgba())[:, :, :3]  # type: ignore[no-untyped-call]
    return picture, axes.transData.transform(points)[:, 0].round().astype(int)


def _frames_with_cursor(
    picture: Array, columns: Array, steps: Sequence[int]
) -> Generator[Array, None, None]:
    """Yields, for each step, a copy of the picture with a vertical line at that step's column."""
    margin = len(picture) // 8
    for step in steps:
        frame = picture.copy()
        frame[margin:-margin, columns[step]] = 0
        yield frame
