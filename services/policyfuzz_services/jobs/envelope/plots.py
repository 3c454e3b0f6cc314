"""The safe envelope as a section of a campaign's report, or as a report of its own.

The failure curves and the maps of an envelope.
"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.envelope import report as envelope_text
from policyfuzz_services.jobs.envelope.models import CurvePoint, Envelope, Limits, PairMap
from policyfuzz_services.jobs.envelope.report import pair_sentence
from policyfuzz_services.jobs.measurement import Value
from policyfuzz_services.reporting import canvas, subject_text
from policyfuzz_services.reporting.canvas import BLUE, GREEN, ORANGE
from policyfuzz_services.reporting.page import Block, Page, Plot, Section
from policyfuzz_services.reporting.phrases import percent

_COLUMNS, _MOST_CURVES = 3, 18


def plot_curves(found: Envelope) -> Plot:
    def is_open(name: str) -> bool:
        return all(side.beyond_range for side in found.limits[name].sides)

    chosen = set(sorted(found.limits, key=is_open)[:_MOST_CURVES])
    names = [name for name in found.limits if name in chosen]
    columns = 2 if len(names) == 4 else min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = canvas.new_figure(2.5 * rows + 0.2)
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, place + 1)
        _curve(axes, found.limits[name], found.tolerate)
        if found.window_rate:
            _windows(axes, found.limits[name], found.window_rate)
        _name_axis(axes, "x", name, found.limits[name])
        axes.set_ylabel("cases that fail" * (place % columns == 0))
    caption = (
        "The blue line is the failure rate by a Bayesian model, in its 90% band. "
        "Dots are the rates seen, larger where more tests ran. The tolerated values are green, "
        f"nominal is dotted, and the tolerable {percent(found.tolerate)} is dashed."
    )
    if found.window_rate:
        caption += " A green bar is as wide and as high as the least window that would be seen."
    if left := len(found.limits) - len(names):
        caption += f" Another {left:,} coordinates are in the table alone."
    return canvas.embed_figure(figure, "Failure curves", caption)


def _curve(axes: Axes, own: Limits, tolerate: float) -> None:
    by_value = {point.value: point for side in own.sides for point in side.curve}
    is_ordered = not any(isinstance(value, str) for value in by_value)
    points = (
        sorted(by_value.values(), key=lambda p: p.value) if is_ordered else [*by_value.values()]
    )
    low, rate, high = np.array([(point.low, point.rate, point.high) for point in points]).T
    places = [_place(point.value) for point in points]
    if is_ordered:
        axes.fill_between(places, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(places, rate, color=BLUE)
    else:
        axes.errorbar(places, rate, [rate - low, high - rate], fmt="_", color=BLUE, markersize=12)
    _seen(axes, points)
    if own.low is not None and own.high is not None:
        axes.axvspan(own.low, own.high, color=GREEN, alpha=0.13, linewidth=0, zorder=0)
    axes.axvline(_place(own.nominal), color="grey", linestyle=":", linewidth=1)
    axes.axhline(tolerate, color=ORANGE, linestyle="--", linewidth=1)
    # The root keeps the tolerable rate apart from zero.
    axes.set_yscale("function", functions=(lambda y: np.sqrt(np.maximum(y, 0)), np.square))
    axes.set(ylim=(0, 1.04), yticks=[0, 0.01, 0.05, 0.2, 0.5, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _windows(axes: Axes, own: Limits, rate: float) -> None:
    for side in own.sides:
        # On a logarithmic axis, the same window would look wider or narrower with its place.
        if side.window and side.limit is not None and not own.log:
            nominal, limit = float(own.nominal), float(side.limit)
            half = math.copysign(side.window / 2, float(side.end) - nominal)
            middle = nominal + max((limit - nominal) / 2, half, key=abs)
            axes.plot([middle - half, middle + half], [rate, rate], color=GREEN, marker="|")


def _seen(axes: Axes, points: list[CurvePoint]) -> None:
    tried = [point for point in points if point.tests]
    most = max((point.tests for point in tried), default=1)
    axes.scatter(
        [_place(point.value) for point in tried],
        [point.failures / point.tests for point in tried],
        [2 + 36 * point.tests / most for point in tried],
        color="#333333",
        alpha=0.5,
        linewidths=0,
        clip_on=False,
    )


def plot_pair_maps(found: Envelope) -> Plot | None:
    if not found.pairs:
        return None
    figure = canvas.new_figure(3.6)
    for place, pair in enumerate(found.pairs):
        _map(figure.add_subplot(1, max(len(found.pairs), 2), place + 1), pair, found)
    caption = [
        "Crosses failed and grey dots passed. In the green box each of the two is tolerated "
        "alone, so a cross within it may come from their combination.",
        *(pair_sentence(pair, found) for pair in found.pairs),
    ]
    return canvas.embed_figure(figure, "The pairs that interact most", " ".join(caption))


def _map(axes: Axes, pair: PairMap, found: Envelope) -> None:
    failed = np.array(pair.failed, dtype=bool)
    x, y = (np.array(list(map(_place, own))) for own in (pair.first, pair.second))
    axes.scatter(x[~failed], y[~failed], 9, color="#8894a1", linewidths=0)
    axes.scatter(x[failed], y[failed], 16, color=ORANGE, marker="x", linewidths=1)
    first, second = (found.limits[name] for name in pair.coordinates)
    if None not in (first.low, first.high, second.low, second.high):
        sides = np.array([first.low, first.high]), second.low or 0, second.high or 0
        axes.fill_between(*sides, color=GREEN, alpha=0.13, linewidth=0, zorder=0)
    for axis, name in zip("xy", pair.coordinates, strict=True):
        _name_axis(axes, axis, name, found.limits[name])


def _place(value: Value) -> Any:
    return canvas.short_label(value) if isinstance(value, str) else value


def _name_axis(axes: Axes, which: str, name: str, own: Limits) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(canvas.short_label(name) + f" ({own.unit})" * bool(own.unit))
    values = [point.value for side in own.sides for point in side.curve]
    if own.log:
        axes.set(**{f"{which}scale": "log"})
        axis.set_ticks(np.geomspace(min(map(float, values)), max(map(float, values)), 4))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}"))
        axis.set_minor_formatter(NullFormatter())
    elif not any(isinstance(value, str) for value in values):
        axis.set_major_locator(MaxNLocator(5, integer=all(float(v).is_integer() for v in values)))


_TITLE = "Safe envelope"
_SEVERITY = (
    "Severity is the largest share of the way from nominal to the end of its range that any "
    "coordinate goes."
)


def envelope_section(found: Envelope) -> Section:
    return Section(_TITLE, [" ".join(envelope_text.envelope_summary(found)), *_blocks(found)])


@canvas.plot_style()
def envelope_page(found: Envelope, manifest: Manifest) -> Page:
    return Page(
        title=subject_text.title(manifest),
        finding=envelope_text.envelope_summary(found),
        notices=found.notices,
        sections=[Section(_TITLE, _blocks(found)), subject_text.untested_section(manifest)],
    )


def _blocks(found: Envelope) -> list[Block | None]:
    mildest = envelope_text.mildest_sentences(found)
    if found.mildest:
        mildest += [_SEVERITY, f"The whole case: {found.mildest.text}."]
    return [
        envelope_text.limits_table(found),
        plot_curves(found),
        plot_pair_maps(found) or _no_pair(found),
        " ".join(mildest),
    ]


def _no_pair(found: Envelope) -> str | None:
    """Returns the sentence for an envelope with no map, unless it has found a failing pair."""
    has_failing_pair = found.mildest and len(found.mildest.needs) > 1
    return (
        "No pair that was tried fails." if len(found.limits) > 1 and not has_failing_pair else None
    )
