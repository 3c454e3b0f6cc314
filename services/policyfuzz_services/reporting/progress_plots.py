"""Small plots of campaigns that may still be running, each as SVG."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator, PercentFormatter

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import RETURN_MARGIN, UNBOUNDED
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.summary import MapAxis, OutcomeMap, Overview
from policyfuzz_services.jobs.report.plots import mark_budget, mark_counts
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.reporting import canvas

_WIDTH, _HEIGHT = 5.0, 3.9
_NO_CRASH = "#a9cdea"
# Any crash at all has another hue than none.
_CRASHES = LinearSegmentedColormap.from_list("crashes", ["#fdd9a0", canvas.ORANGE, "#6b1500"])
_MOST_NAMED_CELLS = 12


@canvas.plot_style()
def discovery_curves(campaigns: Mapping[str, Overview]) -> bytes:
    figure = canvas.new_figure(_HEIGHT, _WIDTH)
    axes = figure.subplots()
    styles = ((canvas.BLUE, "-"), (canvas.ORANGE, "--"))
    for (name, own), (colour, line) in zip(campaigns.items(), styles, strict=False):
        trend = own.trend
        counts = [0, *trend.distinct_crashes]
        axes.plot(
            [0, *trend.tests], counts, line, color=colour, label=f" {canvas.short_label(name)}"
        )
    _over_tests(
        axes, METRICS["distinct_crashes"].title, max(o.summary.tests for o in campaigns.values())
    )
    mark_counts(axes)
    if len(campaigns) > 1:
        axes.legend()
    return canvas.as_svg(figure)


def has_margins(overview: Overview) -> bool:
    """Without requirements or a margin of the crash rule, there is only the return to go by."""
    named = overview.summary.least_margins.keys() - {RETURN_MARGIN}
    return bool(named or overview.manifest.environment.requirements)


def margin_title(overview: Overview) -> str:
    return "Least margin" if has_margins(overview) else "Least return"


@canvas.plot_style()
def least_margin_curve(overview: Overview) -> bytes:
    figure, title = canvas.new_figure(_HEIGHT, _WIDTH), margin_title(overview)
    axes, least = figure.subplots(), np.array(overview.trend.least_margins)
    least[np.abs(least) >= UNBOUNDED] = np.nan
    axes.step(overview.trend.tests, least, where="post", color=canvas.BLUE)
    if has_margins(overview):
        axes.axhline(0, color=canvas.ORANGE, linestyle="--", linewidth=1)
    if np.isnan(least).all():
        axes.text(0.5, 0.75, "No margin is a number", ha="center", transform=axes.transAxes)
    _over_tests(axes, title, overview.summary.tests)
    return canvas.as_svg(figure)


@canvas.plot_style()
def outcome_map(found: OutcomeMap, space: InputSpace) -> bytes:
    figure = canvas.new_figure(_HEIGHT if found.y else 2.0, _WIDTH)
    axes, coordinates = figure.subplots(), {c.name: c for c in space.coordinates}
    tests, crashes = (
        np.reshape(n, (-1, len(found.x.edges) - 1)) for n in (found.tests, found.crashes)
    )
    shares = np.ma.masked_where(tests == 0, crashes / np.maximum(tests, 1))
    least = 1 / (1 + tests.max())
    cells = axes.pcolormesh(
        found.x.edges,
        found.y.edges if found.y else [0, 1],
        shares,
        cmap=_CRASHES.with_extremes(under=_NO_CRASH),
        vmin=least / 2,
        vmax=max(float(shares.filled(0).max()), least) if crashes.any() else 1,
        rasterized=True,
    )
    _name(axes.xaxis, found.x, coordinates[found.x.coordinate])
    if found.y:
        _name(axes.yaxis, found.y, coordinates[found.y.coordinate])
    else:
        axes.set_yticks([])
    figure.colorbar(cells, extend="min", format=PercentFormatter(1), label="Tests that crash")
    return canvas.as_svg(figure)


def _over_tests(axes: Axes, title: str, tests: int) -> None:
    axes.set(xlabel="Tests", ylabel=title, xlim=(0, max(tests, 5)))
    mark_budget(axes)


def _name(axis: Axis, cells: MapAxis, coordinate: Coordinate) -> None:
    unit = f" ({coordinate.unit.strip()})" if coordinate.unit else ""
    axis.set_label_text(canvas.short_label(coordinate.name + unit))
    if coordinate.labels:
        middles: Array = np.array(cells.edges[:-1]) + 0.5
        named = middles[:: 1 + (len(middles) - 1) // _MOST_NAMED_CELLS]
        axis.set_ticks(named, [canvas.short_label(coordinate.show(value)) for value in named])
    elif coordinate.log:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    else:
        axis.set_major_locator(MaxNLocator(5, integer=coordinate.kind != "real"))
