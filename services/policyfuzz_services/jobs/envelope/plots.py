"""The failure curves and the maps of pairs of an envelope, drawn with Matplotlib."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.envelope.models import CurvePoint, Envelope, Limits, PairMap
from policyfuzz_services.jobs.envelope.report import pair_sentence
from policyfuzz_services.jobs.measurement import Value
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import BLUE, GREEN, GREY, ORANGE
from policyfuzz_services.reporting.page import Plot

_COLUMNS, _MAX_CURVES = 3, 18
_HATCHED = "No limit was measured on a hatched side, which may or may not be tolerated."


@canvas.plot_style()
def plot_curves(envelope: Envelope) -> Plot:
    """Returns a figure of each coordinate's failure curve; of many, those that have a limit."""

    def has_no_limit(name: str) -> bool:
        """Returns whether the agent tolerates the coordinate's whole tested range."""
        return all(side.beyond_range for side in envelope.limits[name].sides)

    chosen = set(sorted(envelope.swept_limits, key=has_no_limit)[:_MAX_CURVES])
    names = [name for name in envelope.limits if name in chosen]
    columns = 2 if len(names) == 4 else min(len(names), _COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = canvas.new_figure(2.5 * rows + 0.2)
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, place + 1)
        _draw_curve(axes, envelope.limits[name], envelope.tolerate)
        if envelope.window_rate:
            _draw_windows(axes, envelope.limits[name], envelope.window_rate)
        _hatch_unmeasured(axes, "x", envelope.limits[name], "not measured")
        _format_axis(axes, "x", name, envelope.limits[name])
        if place % columns == 0:
            axes.set_ylabel("cases that fail")
    caption = (
        "The blue line is the failure rate by a Bayesian model, in its 90% band. "
        "Dots are the rates seen, larger where more tests ran. The tolerated values are green, "
        f"nominal is dotted, and the tolerable {format_percent(envelope.tolerate)} is dashed."
    )
    if envelope.window_rate:
        caption += " A green bar is as wide and as high as the least window that would be seen."
    if any(_unmeasured_ends(envelope.limits[name]) for name in names):
        caption += f" {_HATCHED}"
    if omitted := len(envelope.swept_limits) - len(names):
        caption += f" Another {omitted:,} coordinates are in the table alone."
    return canvas.embed_figure(figure, "Failure curves", caption)


def _draw_curve(axes: Axes, limits: Limits, tolerate: float) -> None:
    """Draws one coordinate's modelled and observed failure rates, and its tolerated range."""
    by_value = {point.value: point for side in limits.sides for point in side.curve}
    is_ordered = not any(isinstance(value, str) for value in by_value)
    points = [by_value[value] for value in (sorted(by_value) if is_ordered else by_value)]
    low, rate, high = np.array([(point.low, point.rate, point.high) for point in points]).T
    places = [_axis_position(point.value) for point in points]
    if is_ordered:
        axes.fill_between(places, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(places, rate, color=BLUE)
    else:
        axes.errorbar(places, rate, [rate - low, high - rate], fmt="_", color=BLUE, markersize=12)
    _draw_observed_rates(axes, points)
    if limits.low is not None and limits.high is not None:
        axes.axvspan(limits.low, limits.high, color=GREEN, alpha=0.13, linewidth=0, zorder=0)
    axes.axvline(_axis_position(limits.nominal), color="grey", linestyle=":", linewidth=1)
    axes.axhline(tolerate, color=ORANGE, linestyle="--", linewidth=1)
    # The root keeps the tolerable rate apart from zero.
    axes.set_yscale("function", functions=(lambda y: np.sqrt(np.maximum(y, 0)), np.square))
    axes.set(ylim=(0, 1.04), yticks=[0, 0.01, 0.05, 0.2, 0.5, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _unmeasured_ends(limits: Limits) -> list[float]:
    """Returns the ends of a number's sides that the screening has set aside."""
    if isinstance(limits.nominal, str):
        return []
    return [float(side.end) for side in limits.sides if side.set_aside]


def _hatch_unmeasured(axes: Axes, which: str, limits: Limits, label: str = "") -> None:
    """Hatches, along the axis `which`, each side of a coordinate that has no measured limit."""
    span = axes.axvspan if which == "x" else axes.axhspan
    for end in _unmeasured_ends(limits):
        band = span(float(limits.nominal), end, fill=False, hatch="//", color=GREY, lw=0, zorder=0)
        if label:
            axes.annotate(label, (0.5, 0.6), xycoords=band, ha="center", va="center", rotation=90)


def _draw_windows(axes: Axes, limits: Limits, rate: float) -> None:
    """Draws, each way from nominal, a bar as wide as the narrowest failing range the tests see."""
    for side in limits.sides:
        # On a logarithmic axis, the same window would look wider or narrower with its place.
        if side.window and side.limit is not None and not limits.log:
            nominal, limit = float(limits.nominal), float(side.limit)
            half = math.copysign(side.window / 2, float(side.end) - nominal)
            middle = nominal + max((limit - nominal) / 2, half, key=abs)
            axes.plot([middle - half, middle + half], [rate, rate], color=GREEN, marker="|")


def _draw_observed_rates(axes: Axes, points: list[CurvePoint]) -> None:
    """Draws the observed failure rate at each point as a dot, larger where more tests ran."""
    tried = [point for point in points if point.tests]
    most = max((point.tests for point in tried), default=1)
    axes.scatter(
        [_axis_position(point.value) for point in tried],
        [point.failures / point.tests for point in tried],
        [2 + 36 * point.tests / most for point in tried],
        color="#333333",
        alpha=0.5,
        linewidths=0,
        clip_on=False,
    )


@canvas.plot_style()
def plot_pair_maps(envelope: Envelope) -> Plot | None:
    """Returns a figure of the tests on each mapped pair of coordinates; None if there is no map."""
    if not envelope.pairs:
        return None
    figure = canvas.new_figure(3.6)
    for place, pair in enumerate(envelope.pairs):
        axes = figure.add_subplot(1, max(len(envelope.pairs), 2), place + 1)
        _draw_pair_map(axes, pair, envelope)
    mapped = [envelope.limits[name] for pair in envelope.pairs for name in pair.coordinates]
    caption = [
        "Crosses failed and grey dots passed. In the green box each of the two is tolerated "
        "alone, so a cross within it may come from their combination.",
        *([_HATCHED] if any(map(_unmeasured_ends, mapped)) else []),
        *(pair_sentence(pair, envelope) for pair in envelope.pairs),
    ]
    return canvas.embed_figure(figure, "The pairs that interact most", " ".join(caption))


def _draw_pair_map(axes: Axes, pair: PairMap, envelope: Envelope) -> None:
    """Draws one pair's passes and failures, and the box in which each is tolerated alone."""
    failed = np.array(pair.failed, dtype=bool)
    x, y = (np.array(list(map(_axis_position, values))) for values in (pair.first, pair.second))
    axes.scatter(x[~failed], y[~failed], 9, color="#8894a1", linewidths=0)
    axes.scatter(x[failed], y[failed], 16, color=ORANGE, marker="x", linewidths=1)
    first, second = (envelope.limits[name] for name in pair.coordinates)
    if None not in (first.low, first.high, second.low, second.high):
        sides = np.array([first.low, first.high]), second.low or 0, second.high or 0
        axes.fill_between(*sides, color=GREEN, alpha=0.13, linewidth=0, zorder=0)
    for axis, name in zip("xy", pair.coordinates, strict=True):
        _hatch_unmeasured(axes, axis, envelope.limits[name])
        _format_axis(axes, axis, name, envelope.limits[name])


def _axis_position(value: Value) -> Any:
    """Returns a value as Matplotlib plots it: a number as it is, a choice as its short label."""
    return canvas.short_label(value) if isinstance(value, str) else value


def _format_axis(axes: Axes, which: str, name: str, limits: Limits) -> None:
    """Sets the label, the scale and the ticks of the axis `which` ("x" or "y") for a coordinate."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    label = canvas.short_label(name)
    axis.set_label_text(f"{label} ({limits.unit})" if limits.unit else label)
    values = [point.value for side in limits.sides for point in side.curve]
    values += [side.end for side in limits.sides]
    if limits.log:
        axes.set(**{f"{which}scale": "log"})
        axis.set_ticks(np.geomspace(min(map(float, values)), max(map(float, values)), 4))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}"))
        axis.set_minor_formatter(NullFormatter())
    elif not any(isinstance(value, str) for value in values):
        axis.set_major_locator(MaxNLocator(5, integer=all(float(v).is_integer() for v in values)))
