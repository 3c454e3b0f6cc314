"""Says and plots which joint runs hottest, and which shakes first."""

import shlex
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.text import escape_control_characters
from policyfuzz_services.jobs.joints.models import (
    JointFigures,
    Joints,
    Shaking,
    Situation,
    joint_signal,
)
from policyfuzz_services.reporting.coordinate_words import format_amount
from policyfuzz_services.reporting.page import Plot, Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Cell, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLE = "The joints"
_SITUATIONS: dict[Situation, str] = {
    "undisturbed": "undisturbed",
    "standing": "standing",
    "disturbed": "over the random cases",
}
_BASES = {"continuous_torque": "continuous rating", "torque_limit": "peak limit"}
_MOST_NAMED_SIZES = 4


def joint_sentences(result: Joints | None) -> list[str]:
    """Returns a paragraph on the hottest joint, and one on the first to shake."""
    if not result:
        return []
    paragraphs = [" ".join(_load_sentences(result)), _shaking_sentences(result)]
    return list(map(escape_control_characters, paragraphs))


def joint_command_lines(result: Joints | None, folder: str) -> list[str]:
    """Returns the commands that plot the joints which were named. `folder` is quoted already."""
    plots = []
    if result and result.hottest:
        joint = result.figures(result.hottest.joint)
        plots.append(("The hottest joint", joint.worst_test, joint.name, "sustained_torque"))
    if result and (shaking := result.shakes_first):
        plots.append(("The shaking", shaking.test, shaking.joint, "shaking_share"))
    return [
        f"{subject}: policyfuzz replay {folder} {test} --plot joint.png --signal "
        + escape_control_characters(shlex.quote(joint_signal(name, value)))
        for subject, test, name, value in plots
        if test is not None
    ]


def joints_section(result: Joints | None) -> Section:
    """Returns the report's section on the joints; empty if they were not measured."""
    if not result:
        return Section(_TITLE, [])
    commands = joint_command_lines(result, "DIR") or None
    plots = [_plot_loads(result), _plot_shaking(result)]
    return Section(_TITLE, [*joint_sentences(result), commands, *plots, _joints_table(result)])


def _load_sentences(result: Joints) -> list[str]:
    """Returns the sentences on the joint that runs hottest, and on what it is ranked by."""
    if not (hottest := result.hottest):
        return ["The hottest joint is not named, since no episode lasted long enough."]
    joint, basis = result.figures(hottest.joint), result.ranked_by
    ranked = [each for each in result.joints if each.reference(basis)]
    amount = f"{format_number(hottest.rms_torque)} N m {_SITUATIONS[hottest.situation]}"
    if hottest.share is not None:
        reference = format_number(joint.reference(basis) or 0)
        amount += f", {hottest.share:.0%} of its {_BASES[basis]} of {reference} N m"
    verb = "runs hottest" if basis == "continuous_torque" else "is likely to run hottest"
    sentences = [f"The joint {joint.name} {verb}: its RMS torque is {amount}."]
    if hottest.situation != "standing" and "standing" in joint.rms_torques:
        first = max(ranked, key=lambda each: _share(result, each, each.rms_torques["standing"]))
        load = _format_load(result, first, first.rms_torques["standing"])
        sentences.append(f"Standing, {first.name} has the most, {load}.")
    worst = max(ranked, key=lambda each: _share(result, each, each.worst_torque))
    load = _format_load(result, worst, worst.worst_torque)
    sentences.append(
        f"The most that one test sustained is {load}, on {worst.name} (test {worst.worst_test})."
    )
    if basis != "continuous_torque":
        by = "share of the peak limit" if basis == "torque_limit" else "torque alone"
        sentences.append(
            f"Joints are ranked by {'their ' if basis != 'none' else ''}{by}; state the motors' "
            "ratings as env.robot.continuous_torque to have them judged."
        )
    if unranked := len(result.joints) - len(ranked):
        sentences.append(
            f"This leaves out {format_count(unranked, 'joint')} with no {_BASES[basis]}."
        )
    return sentences


def _shaking_sentences(result: Joints) -> str:
    """Returns the sentences on the joint that shakes first, or on the one that comes nearest."""
    if not (shaking := result.shakes_first):
        if not result.nearest_to_shaking:
            return "No joint was seen to shake, but no episode lasted long enough to show it."
        nearest = result.figures(result.nearest_to_shaking)
        if nearest.shaking_share >= 1:
            return f"The joint {nearest.name} shook in a test, but not when that was run again."
        sentences = (
            f"No joint keeps shaking in {format_count(result.episodes, 'episode')}; {nearest.name} "
            f"comes nearest, at {nearest.shaking_share:.0%} of the limit."
        )
        jolted = max(result.joints, key=lambda joint: joint.peak_shaking_share)
        if jolted.peak_shaking_share >= 1:
            sentences += (
                f" For less than 0.3 s {jolted.name} reaches {jolted.peak_shaking_share:.0%}, and "
                "such a burst, like a fall, can break no_shaking."
            )
        return sentences
    frequency = f"about {shaking.hertz:.0f} Hz"
    if shaking.may_be_alias:
        frequency += (
            f" (or an alias of it, since a script is seen at {1 / result.step_seconds:.3g} Hz)"
        )
    cases = result.shaking_cases
    return (
        f"The joint {shaking.joint} shakes first, at {frequency}, {_format_cause(shaking)}. "
        f"Shaking that lasts 0.3 s or longer occurs in {cases.count or 'none'} of "
        f"{format_count(cases.of, 'random case')}; no_shaking can fail more often, since shorter "
        "bursts break it too."
    )


def _format_cause(shaking: Shaking) -> str:
    """Returns when a joint begins to shake, such as "once lag.by goes from 25 ms to 30 ms"."""
    if shaking.situation == "standing":
        return "while the robot stands with no disturbance"
    if not shaking.causes:
        return "with every disturbance at its nominal size"
    others = f", with the rest as in test {shaking.test}" if shaking.keeps_others else ""
    if len(shaking.sizes) > _MOST_NAMED_SIZES:
        return (
            f"under {join_words(shaking.causes)}{' together' if shaking.causes[1:] else ''}{others}"
        )
    names = [f"{s.meaning} ({s.coordinate})" if s.meaning else s.coordinate for s in shaking.sizes]
    shaking_at = [format_amount(size.shakes_at, size.unit) for size in shaking.sizes]
    quiet_at = join_words([format_amount(size.quiet_at, size.unit) for size in shaking.sizes])
    verb = "go" if names[1:] else "goes"
    return f"once {join_words(names)} {verb} from {quiet_at} to {join_words(shaking_at)}{others}"


def _share(result: Joints, joint: JointFigures, torque: float | None) -> float:
    """Returns a torque as a share of what the joint is ranked by; NaN if either is missing."""
    reference = joint.reference(result.ranked_by)
    return torque / reference if reference and torque is not None else np.nan


def _format_load(result: Joints, joint: JointFigures, torque: float | None) -> str:
    """Returns a torque as a percentage of what the joint is ranked by, or else in N m."""
    share = _share(result, joint, torque)
    return f"{format_number(share)} N m" if result.ranked_by == "none" else f"{share:.0%}"


def _joints_table(result: Joints) -> Table:
    """Returns the table of each joint's torques and shaking."""
    columns: dict[str, list[float | None]] = {
        "Continuous rating (N m)": [joint.continuous_torque for joint in result.joints],
        "Peak limit (N m)": [joint.torque_limit for joint in result.joints],
        **{
            f"RMS {words} (N m)": [joint.rms_torques.get(situation) for joint in result.joints]
            for situation, words in _SITUATIONS.items()
        },
        "Most sustained in a test (N m)": [joint.worst_torque for joint in result.joints],
        "Shaking (% of the limit)": [100 * joint.shaking_share for joint in result.joints],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {None}}
    rows: list[list[Cell]] = [
        [joint.name, *(np.nan if cell is None else cell for cell in cells)]
        for joint, *cells in zip(result.joints, *columns.values(), strict=True)
    ]
    note = (
        "The heat in a motor's windings grows with the square of its RMS torque. No temperature is "
        "computed, since that depends on cooling and on time. The last 0.5 s before a fall are "
        "left out, and shaking has to last for 0.3 s."
    )
    return Table("joints", "Each joint", ["Joint", *columns], rows, note, folded=True)


def _plot_loads(result: Joints) -> Plot | None:
    """Returns bars of each joint's RMS torque in each situation, with the hottest on top."""
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.reporting import canvas

    if not result.hottest:
        return None
    basis, scale = result.ranked_by, 1 if result.ranked_by == "none" else 100
    joints = [joint for joint in result.joints if joint.reference(basis)]
    joints.sort(key=lambda joint: _share(result, joint, max(joint.rms_torques.values())))
    places, situations = np.arange(len(joints)), list(joints[0].rms_torques)
    colours = dict(zip(_SITUATIONS, [canvas.BLUE, canvas.GREEN, canvas.ORANGE], strict=True))
    with canvas.plot_style():
        figure = canvas.new_figure(1.3 + 0.3 * len(joints))
        axes, height = figure.subplots(), 0.8 / len(situations)
        for place, situation in enumerate(situations):
            shares = [scale * _share(result, each, each.rms_torques[situation]) for each in joints]
            middles = places + 0.4 - (place + 0.5) * height
            axes.barh(
                middles, shares, height, color=colours[situation], label=_SITUATIONS[situation]
            )
        worst = [scale * _share(result, joint, joint.worst_torque) for joint in joints]
        axes.plot(worst, places, "k|", markersize=11, label="most sustained in a test")
        if basis == "continuous_torque":
            axes.axvline(100, color="#c81e1e", linestyle="--", linewidth=1, label="rating")
        axes.set_yticks(places, [canvas.short_label(joint.name) for joint in joints])
        unit = "N m" if basis == "none" else f"% of the {_BASES[basis]}"
        _finish(axes, f"RMS torque ({unit})")
        caption = "The torques are those of every physics step, without the start and any fall."
        return canvas.embed_figure(figure, "The load on each joint", caption)


def _plot_shaking(result: Joints) -> Plot | None:
    """Returns a plot of how the shaking builds up in the mildest episode that has it."""
    from policyfuzz_services.reporting import canvas

    if not (shaking := result.shakes_first):
        return None
    times = result.step_seconds * np.arange(1, len(shaking.shares) + 1)
    with canvas.plot_style():
        figure = canvas.new_figure(2.8)
        axes, name = figure.subplots(), f" {canvas.short_label(shaking.joint)}"
        others = np.multiply(shaking.other_shares, 100)
        axes.plot(times, others, color="#888888", linewidth=1, label="the worst other joint")
        axes.plot(times, np.multiply(shaking.shares, 100), color=canvas.ORANGE, label=name)
        axes.axhline(100, color="#c81e1e", linestyle="--", linewidth=1, label="limit")
        axes.axvline(shaking.seconds, color="black", linestyle=":", label="onset")
        axes.set(ylabel="Shaking (% of the limit)", ylim=(0, None))
        _finish(axes, "Seconds")
        caption = f"The joint shakes {_format_cause(shaking)}. Any fall is left out."
        return canvas.embed_figure(figure, "How the shaking begins", caption)


def _finish(axes: "Axes", label: str) -> None:
    """Labels a plot's horizontal axis, which starts at 0, and puts the legend beside it."""
    axes.set(xlabel=label, xlim=(0, None))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
