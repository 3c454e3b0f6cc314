"""One episode over time: what its requirements compare, their bounds, and its disturbances.

Plots of episodes' states as the frames of a video, for an environment that cannot be drawn.
"""

import io
import itertools
import textwrap
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import UNBOUNDED, failure_steps, margin_name
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator
from policyfuzz_services.domain.formulas.syntax import (
    AGGREGATES,
    COMPARISONS,
    Node,
    format_signal_path,
)
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.robot import FALLEN_TILT
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.phrases import printable

_SHOWN = 3
_DPI = 100


def state_plots(
    episodes: Sequence[Array], steps: Sequence[Sequence[int]], labels: Sequence[str], height: int
) -> list[Generator[Array, None, None]]:
    """For each episode, a frame for each of its `steps`, all on the same axes.

    They show the values that lie farthest, at the first episode's end, from where they mostly are.
    """
    finite = [np.nan_to_num(states, posinf=0, neginf=0) for states in episodes]
    joined = np.vstack(finite)
    shown = {index: labels[index] for index in telling_values(finite[0][-1], joined)}
    longest = max(map(len, finite)) - 1
    plots = [_plot(states, shown, joined, longest, height) for states in finite]
    return [_frames(*plot, own) for plot, own in zip(plots, steps, strict=True)]


def telling_values(last: Array, usual: Array) -> list[int]:
    """Returns the indices at which `last` lies farthest from most of the `usual` states."""
    oddness = np.abs(last - np.median(usual, axis=0)) / (usual.std(axis=0) + 1e-12)
    return sorted(np.argsort(-oddness, kind="stable")[:_SHOWN].tolist())


@canvas.plot_style()
def _plot(
    states: Array, shown: dict[int, str], joined: Array, longest: int, height: int
) -> tuple[Array, Array]:
    """Returns the picture, and the column of pixels at which each step lies."""
    figure = canvas.new_figure(height / _DPI)
    figure.set(dpi=_DPI, size_inches=(1.5 * height / _DPI, height / _DPI))
    # Room for the caption.
    figure.suptitle(" ", fontsize=16)
    for axes, index in zip(
        figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0], shown, strict=True
    ):
        axes.plot(states[:, index], color=canvas.BLUE)
        axes.update_datalim([(0, joined[:, index].min()), (longest, joined[:, index].max())])
        axes.autoscale_view()
        axes.set_title(canvas.short_label(shown[index]), loc="left", pad=2)
    axes.set_xlabel("Step")
    axes.locator_params(axis="x", integer=True)
    (drawn := FigureCanvasAgg(figure)).draw()  # type: ignore[no-untyped-call]
    points = np.column_stack([np.arange(len(states)), np.zeros(len(states))])
    picture = np.array(drawn.buffer_rgba())[:, :, :3]  # type: ignore[no-untyped-call]
    return picture, axes.transData.transform(points)[:, 0].round().astype(int)


def _frames(picture: Array, columns: Array, steps: Sequence[int]) -> Generator[Array, None, None]:
    margin = len(picture) // 8
    for step in steps:
        frame = picture.copy()
        frame[margin:-margin, columns[step]] = 0
        yield frame


_MOST_PANELS = 6
_ACTIVE = ".active"
_TIME_AXIS = "Time axis"
_RED = "#c81e1e"
_LINES = (canvas.BLUE, "#009e73", "#6a3d9a", "#333333")
_SHADES = ("#e69f00", "#cc79a7", "#56b4e9", "#999933")


class TimeAxis(Model):
    """Where the steps lie in a plot, in shares of its width and height from the top left."""

    start: float
    per_step: float
    top: float
    bottom: float

    @classmethod
    def of(cls, png: bytes) -> "TimeAxis":
        return cls.model_validate_json(Image.open(io.BytesIO(png)).info[_TIME_AXIS])


@dataclass
class _Panel:
    title: str
    lines: dict[str, Array] = field(default_factory=dict)
    bounds: list[float] = field(default_factory=list)


@canvas.plot_style()
def episode_plot(
    info: EnvironmentInfo, results: Results, labels: Sequence[str], case: str
) -> bytes:
    """Returns a PNG of the one episode in `results`, which has its trajectory and signals.

    It shows the broken requirements, or all of them for a pass. For a crash with none broken it
    shows the state values that end farthest from where they mostly are.
    """
    paths = results.trajectories
    assert paths is not None and paths.signals is not None
    signals = dict(zip(info.recorded_signals, paths.signals[1:].T, strict=True))
    panels = list(itertools.islice(_of_requirements(info, results, signals), _MOST_PANELS))
    if info.robot and results.extras["fell"][0]:
        bounds = {"tilt": FALLEN_TILT, "height": info.robot.fallen_height}
        panels += [_Panel(f"A fall: {n}", {n: signals[n]}, [bound]) for n, bound in bounds.items()]
    if not panels:
        states = np.nan_to_num(paths.states, posinf=0, neginf=0)
        shown = telling_values(states[-1], states)
        panels = [_Panel("", {labels[i]: states[1:, i]}) for i in shown]
    figure = canvas.new_figure(1 + 2.1 * len(panels))
    figure.suptitle(textwrap.fill(printable(case), 120, max_lines=4), fontsize=9)
    step = info.step_seconds or 1
    failed_at = failure_steps(results.extras, results.steps)[0] if results.crashed[0] else None
    every_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(every_axes, panels, strict=True):
        _draw(axes, panel, step)
        _shade(axes, signals, step)
        if failed_at is not None:
            axes.axvline(failed_at * step, color="black", linestyle=":", label="failure")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    every_axes[-1].set_xlabel("Seconds" if info.step_seconds else "Steps")
    figure.set_dpi(90)
    figure.draw_without_rendering()
    to_shares = every_axes[-1].transData + figure.transFigure.inverted()
    start, after_one = to_shares.transform([(0, 0), (step, 0)])[:, 0]
    top, bottom = every_axes[0].get_position().y1, every_axes[-1].get_position().y0
    axis = TimeAxis(start=start, per_step=after_one - start, top=1 - top, bottom=1 - bottom)
    png = io.BytesIO()
    figure.savefig(png, format="png", metadata={_TIME_AXIS: axis.model_dump_json()})
    return png.getvalue()


def _of_requirements(
    info: EnvironmentInfo, results: Results, signals: dict[str, Array]
) -> Iterator[_Panel]:
    if not (info.requirements and results.steps[0]):
        return
    requirements = Requirements(info.requirements, info.signals, Clock(info.step_seconds))
    evaluation = FormulaEvaluator(
        requirements, {p: signals[format_signal_path(p)][None] for p in requirements.paths}
    )
    for name, formula in requirements.formulas.items():
        margin = float(results.extras[margin_name(name)][0])
        if results.crashed[0] and margin >= 0:
            continue
        amount = f", margin {margin:.3g}" * (abs(margin) < UNBOUNDED)
        title = f"{name} ({'broken' if margin < 0 else 'met'}{amount}): {formula.text}"
        nodes = [node for _, node in requirements.nodes([formula])]
        comparisons = [node for node in nodes if node.operator in COMPARISONS]
        if len(comparisons) > _MOST_PANELS:
            # Otherwise the one that is broken might get no panel.
            comparisons.sort(key=lambda node: evaluation.margin(node).min())
        compared = [node.arguments for node in comparisons]
        for sides in compared or [tuple(node for node in nodes if node.path)[: len(_LINES)]]:
            panel = _Panel(title)
            for side in sides:
                _add(panel, side, requirements, evaluation)
            yield panel


def _add(
    panel: _Panel, side: Node, requirements: Requirements, evaluation: FormulaEvaluator
) -> None:
    values, meant = evaluation.value(side)[0], requirements.resolve(side)
    if not any(node.path for node in meant.walk()):
        panel.bounds += values[:1].tolist()
    elif meant.operator in AGGREGATES and not meant.window:
        # Its value from the first step on is what is judged.
        _add(panel, meant.arguments[0], requirements, evaluation)
        panel.lines[side.text] = np.full(len(values), values[0])
    else:
        panel.lines[side.text] = values


def _draw(axes: Axes, panel: _Panel, step: float) -> None:
    axes.set_title(textwrap.shorten(printable(panel.title), 110), loc="left")
    for (name, values), colour in zip(panel.lines.items(), itertools.cycle(_LINES)):
        times = step * np.arange(1, len(values) + 1)
        # A legend leaves out a label that starts with an underscore.
        axes.plot(times, values, color=colour, linewidth=1.1, label=f" {canvas.short_label(name)}")
    for bound in panel.bounds:
        axes.axhline(bound, color=_RED, linestyle="--", linewidth=1, label=f"bound {bound:.4g}")


def _shade(axes: Axes, signals: dict[str, Array], step: float) -> None:
    """One that acts throughout is left to the heading, since it would cover all."""
    passing = {
        name.removesuffix(_ACTIVE): np.flatnonzero(values)
        for name, values in signals.items()
        if name.endswith(_ACTIVE) and name.count(".") == 1 and not name.startswith("info.")
        if values.any() and not values.all()
    }
    for (name, steps), colour in zip(passing.items(), itertools.cycle(_SHADES)):
        span = steps[0] * step, (steps[-1] + 1) * step
        axes.axvspan(*span, color=colour, alpha=0.35, label=f" {canvas.short_label(name)}")
