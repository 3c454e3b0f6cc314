"""The plots of a campaign's search, each at its overview address so that the page need not wait."""

from collections.abc import Mapping

import flask
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator, PercentFormatter

from policyfuzz_services.dashboard.site import current_site
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import RETURN_MARGIN, UNBOUNDED
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.summary import MapAxis, OutcomeMap, Overview
from policyfuzz_services.jobs.report.plots import mark_budget, mark_counts
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.reporting import canvas

pages = flask.Blueprint("plot", __name__, url_prefix="/plot")

_WIDTH, _HEIGHT = 5.0, 3.9
_NO_CRASH_COLOUR = "#a9cdea"
# Any crash at all has another hue than none.
_CRASH_COLOURS = LinearSegmentedColormap.from_list("crashes", ["#fdd9a0", canvas.ORANGE, "#6b1500"])
_MAX_NAMED_CELLS = 12


@pages.get("/discovery/<path:name>")
def discovery_plot(name: str) -> flask.Response:
    """Draws a campaign's distinct crashes over its tests, and those of the one named `beside`."""
    names = [name, *flask.request.args.getlist("beside")[:1]]
    overviews = {campaign: current_site().queries.overview(campaign) for campaign in names}
    return _svg_response(_draw_discovery_curves(overviews))


@pages.get("/margin/<path:name>")
def margin_plot(name: str) -> flask.Response:
    """Draws the least margin that a campaign has reached, over its tests."""
    return _svg_response(_draw_least_margin(current_site().queries.overview(name)))


@pages.get("/map/<path:name>")
def outcome_plot(name: str) -> flask.Response:
    """Draws the share of a campaign's tests that crash, over the coordinates `x` and `y`."""
    site = current_site()
    x, y = (flask.request.args.get(axis) or None for axis in "xy")
    space = site.jobs.manifest(name).environment.input_space
    return _svg_response(_draw_outcome_map(site.queries.outcomes(name, x, y), space))


def has_margins(overview: Overview) -> bool:
    """Returns whether a campaign has requirements or a crash margin, and not only returns."""
    named = overview.summary.least_margins.keys() - {RETURN_MARGIN}
    return bool(named or overview.manifest.environment.requirements)


def margin_title(overview: Overview) -> str:
    """Returns the title of a campaign's plot of the least margin, or of the least return."""
    return "Least margin" if has_margins(overview) else "Least return"


@canvas.plot_style()
def _draw_discovery_curves(campaigns: Mapping[str, Overview]) -> bytes:
    """Returns an SVG of one or two campaigns' distinct crashes over their tests."""
    figure = canvas.new_figure(_HEIGHT, _WIDTH)
    axes = figure.subplots()
    styles = ((canvas.BLUE, "-"), (canvas.ORANGE, "--"))
    for (name, overview), (colour, line) in zip(campaigns.items(), styles, strict=False):
        trend = overview.trend
        counts = [0, *trend.distinct_crashes]
        axes.plot(
            [0, *trend.tests], counts, line, color=colour, label=f" {canvas.short_label(name)}"
        )
    _label_axes_over_tests(
        axes, METRICS["distinct_crashes"].title, max(o.summary.tests for o in campaigns.values())
    )
    mark_counts(axes)
    if len(campaigns) > 1:
        axes.legend()
    return canvas.as_svg(figure)


@canvas.plot_style()
def _draw_least_margin(overview: Overview) -> bytes:
    """Returns an SVG of the least margin so far over a campaign's tests."""
    figure, title = canvas.new_figure(_HEIGHT, _WIDTH), margin_title(overview)
    axes, least = figure.subplots(), np.array(overview.trend.least_margins)
    least[np.abs(least) >= UNBOUNDED] = np.nan
    axes.step(overview.trend.tests, least, where="post", color=canvas.BLUE)
    if has_margins(overview):
        axes.axhline(0, color=canvas.ORANGE, linestyle="--", linewidth=1)
    if np.isnan(least).all():
        axes.text(0.5, 0.75, "No margin is a number", ha="center", transform=axes.transAxes)
    _label_axes_over_tests(axes, title, overview.summary.tests)
    return canvas.as_svg(figure)


@canvas.plot_style()
def _draw_outcome_map(grid: OutcomeMap, space: InputSpace) -> bytes:
    """Returns an SVG heat map of the share of tests that crash in each cell of the grid."""
    figure = canvas.new_figure(_HEIGHT if grid.y else 2.0, _WIDTH)
    axes, coordinates = figure.subplots(), {c.name: c for c in space.coordinates}
    tests, crashes = (
        np.reshape(n, (-1, len(grid.x.edges) - 1)) for n in (grid.tests, grid.crashes)
    )
    shares = np.ma.masked_where(tests == 0, crashes / np.maximum(tests, 1))
    least = 1 / (1 + tests.max())
    cells = axes.pcolormesh(
        grid.x.edges,
        grid.y.edges if grid.y else [0, 1],
        shares,
        cmap=_CRASH_COLOURS.with_extremes(under=_NO_CRASH_COLOUR),
        vmin=least / 2,
        vmax=max(float(shares.filled(0).max()), least) if crashes.any() else 1,
        rasterized=True,
    )
    _label_map_axis(axes.xaxis, grid.x, coordinates[grid.x.coordinate])
    if grid.y:
        _label_map_axis(axes.yaxis, grid.y, coordinates[grid.y.coordinate])
    else:
        axes.set_yticks([])
    figure.colorbar(cells, extend="min", format=PercentFormatter(1), label="Tests that crash")
    return canvas.as_svg(figure)


def _label_axes_over_tests(axes: Axes, title: str, tests: int) -> None:
    """Labels a plot whose x axis counts the tests and whose y axis shows `title`."""
    axes.set(xlabel="Tests", ylabel=title, xlim=(0, max(tests, 5)))
    mark_budget(axes)


def _label_map_axis(axis: Axis, cells: MapAxis, coordinate: Coordinate) -> None:
    """Gives one axis of the heat map its coordinate's name, scale and ticks."""
    unit = f" ({coordinate.unit.strip()})" if coordinate.unit else ""
    axis.set_label_text(canvas.short_label(coordinate.name + unit))
    if coordinate.labels:
        middles: Array = np.array(cells.edges[:-1]) + 0.5
        named = middles[:: 1 + (len(middles) - 1) // _MAX_NAMED_CELLS]
        axis.set_ticks(named, [canvas.short_label(coordinate.show(value)) for value in named])
    elif coordinate.log:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    else:
        axis.set_major_locator(MaxNLocator(5, integer=coordinate.kind != "real"))


def _svg_response(picture: bytes) -> flask.Response:
    """Returns a response with a plot, which may be cached if its address names a version."""
    headers = {
        "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'",
        "Cache-Control": "private, max-age=3600" if "version" in flask.request.args else "no-store",
    }
    return flask.Response(picture, headers=headers, mimetype="image/svg+xml")
