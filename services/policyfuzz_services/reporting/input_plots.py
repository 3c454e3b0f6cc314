"""Plots of where the crashes' inputs lie."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter
from scipy.stats import wasserstein_distance

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import Coordinate, InputSpace
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import Plot

_SHADES = LinearSegmentedColormap.from_list("shades", ["#bcdcf0", "#04284d"])
_BINS = 80
_NARROWEST, _BUNCHED = 1e-9, 0.25
_MOST_NUMERIC, _MOST_CATEGORICAL, _MOST_LABELS = 6, 20, 12
_MOST_POINTS = 2_000


def crash_places(strategies: Mapping[str, Sequence[Profile]]) -> list[Plot]:
    """Shows the crashes of each strategy against inputs drawn at random."""
    crashes = {
        name: np.vstack([own.crashing_inputs for own in profiles])
        for name, profiles in strategies.items()
    }
    first = next(iter(strategies.values()))
    space = first[0].manifest.environment.input_space
    drawn = np.vstack([own.random_inputs for own in first])
    together = np.vstack(list(crashes.values()))
    if not len(together) or not len(drawn):
        return []

    def most_telling(*kinds: str) -> list[int]:
        varying = np.flatnonzero(space.low != space.high).tolist()
        indices = [i for i in varying if space.coordinates[i].kind in kinds]
        shift = {i: wasserstein_distance(together[:, i], drawn[:, i]) for i in indices}
        return sorted(shift, key=lambda i: -shift[i] / space.scale[i])

    plots = []
    if numeric := most_telling("real", "integer"):
        plots.append(_strips(crashes, drawn, space, numeric))
    if len(numeric) > 1:
        plots.append(_plane(crashes, drawn, space, numeric[:2]))
    if categorical := most_telling("categorical"):
        plots.append(_categories(crashes, drawn, space, categorical))
    return plots


def _strips(crashes: dict[str, Array], drawn: Array, space: InputSpace, ranked: list[int]) -> Plot:
    """A histogram for a campaign; for a study, one shaded strip for each strategy."""
    indices = ranked[:_MOST_NUMERIC]
    together = np.vstack(list(crashes.values()))
    panels = [
        (index, title, edges)
        for index in indices
        for title, edges in _views(space.coordinates[index], together[:, index], drawn[:, index])
    ]
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = canvas.new_figure(rows * max(2.8, 1.0 + 0.3 * len(crashes)))
    for place, (index, title, edges) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        shares = np.array([_shares(inputs[:, index], edges) for inputs in crashes.values()])
        axes.set(xlabel=title, xlim=edges[[0, -1]])
        axes.locator_params("x", nbins=5)
        if len(crashes) > 1:
            mesh = axes.pcolormesh(
                edges,
                np.arange(len(crashes) + 1) - 0.5,
                np.ma.masked_equal(shares, 0),
                cmap=_SHADES,
                vmin=0,
                rasterized=True,
            )
            axes.set_yticks(range(len(crashes)), list(map(canvas.label, crashes)))
            axes.invert_yaxis()
            axes.hlines(np.arange(len(crashes) - 1) + 0.5, *edges[[0, -1]], color="white", lw=3)
            figure.colorbar(mesh, label="Share of crashes", format=PercentFormatter(1, 0), pad=0.02)
        else:
            found = axes.stairs(shares[0], edges, fill=True, color=canvas.BLUE)
            usual = axes.stairs(_shares(drawn[:, index], edges), edges, color="#555555")
            axes.set_ylabel("Share")
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    caption = "How each strategy's unique crashes divide along a coordinate. White means none."
    if len(crashes) == 1:
        figure.legend(
            [found, usual], ["crashes", "random inputs"], loc="outside upper right", ncols=2
        )
        caption = "How the unique crashes divide along a coordinate."
    caption += " This shows where a search looked as much as where the agent is weak."
    return canvas.embed(figure, "Where the crashes lie", caption + _left_out(indices, ranked))


def _plane(crashes: dict[str, Array], drawn: Array, space: InputSpace, pair: list[int]) -> Plot:
    columns = min(4, len(crashes))
    rows = -(-len(crashes) // columns)
    figure = canvas.new_figure(4.5 if columns == 1 else 0.5 + 2.6 * rows)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (name, colour) in zip(grid, canvas.colours(crashes).items(), strict=False):
        for inputs, shade in ((drawn, "#e0e4e8"), (crashes[name], colour)):
            points = inputs[:: 1 + len(inputs) // _MOST_POINTS, pair]
            axes.scatter(*points.T, s=5, color=shade, linewidths=0, rasterized=True)
        axes.set_title(canvas.label(name))
    for axes in grid[len(crashes) :]:
        axes.set_visible(False)
    figure.supxlabel(canvas.label(space.coordinates[pair[0]].name), fontsize=10)
    figure.supylabel(canvas.label(space.coordinates[pair[1]].name), fontsize=10)
    caption = (
        "Crashes over random inputs (light grey), on the two coordinates where they differ most; "
        f"at most {_MOST_POINTS:,} points of each."
    )
    return canvas.embed(figure, "Two coordinates together", caption)


def _categories(
    crashes: dict[str, Array], drawn: Array, space: InputSpace, ranked: list[int]
) -> Plot:
    indices = sorted(ranked[:_MOST_CATEGORICAL])
    # Coordinates with the same choices, such as the walker's obstacles, share a panel.
    groups: dict[tuple[str, ...], list[int]] = {}
    for index in indices:
        coordinate = space.coordinates[index]
        groups.setdefault(tuple(map(coordinate.show, _codes(coordinate))), []).append(index)
    heights = [1.0 + 0.22 * len(crashes) * min(len(labels), _MOST_LABELS) for labels in groups]
    figure = canvas.new_figure(sum(heights) + 0.5)
    grid = figure.subplots(len(groups), height_ratios=heights, squeeze=False).ravel()
    for axes, (labels, members) in zip(grid, groups.items(), strict=True):
        _category_panel(axes, crashes, drawn, space, labels, members)
    caption = (
        "The percentage of the unique crashes that have each value. Red is more often than among "
        "random inputs, and blue less often."
    )
    return canvas.embed(
        figure, "Which values the crashes have", caption + _left_out(indices, ranked)
    )


def _category_panel(
    axes: Axes,
    crashes: dict[str, Array],
    drawn: Array,
    space: InputSpace,
    labels: Sequence[str],
    members: list[int],
) -> None:
    def shares(inputs: Array) -> Array:
        """Returns (labels, members)."""
        counts = [(inputs[:, [i]] == _codes(space.coordinates[i])).sum(axis=0) for i in members]
        return np.asarray(100 * np.transpose(counts) / max(1, len(inputs)))

    found = {name: shares(inputs) for name, inputs in crashes.items() if len(inputs)}
    commonest = np.argsort(-np.sum(list(found.values()), axis=(0, 2)), kind="stable")
    kept = np.sort(commonest[:_MOST_LABELS])
    values = np.vstack([own[kept] for own in found.values()])
    excess = values - np.tile(shares(drawn)[kept], (len(found), 1))
    reach = 1.5 * max(20.0, np.abs(excess).max())
    axes.imshow(excess, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=8)
    rows = [f"{name}: " * (len(crashes) > 1) + labels[k] for name in found for k in kept]
    axes.set_yticks(range(len(rows)), list(map(canvas.label, rows)), fontsize=9)
    names = [canvas.label(space.coordinates[index].name) for index in members]
    axes.set_xticks(range(len(members)), names, rotation=35, ha="right", fontsize=9)
    for boundary in range(len(kept), len(rows), len(kept)):
        axes.axhline(boundary - 0.5, color="#555555", lw=0.8)


def _codes(coordinate: Coordinate) -> Array:
    return np.arange(coordinate.low or 0, (coordinate.high or 0) + 1)


def _views(coordinate: Coordinate, crashing: Array, drawn: Array) -> list[tuple[str, Array]]:
    """Titles and bin edges: of the whole range, and of a close-up if the crashes are bunched."""
    first, last, name = crashing.min(), crashing.max(), canvas.label(coordinate.name)
    low = min(first, drawn.min()) if coordinate.low is None else coordinate.low
    high = max(last, drawn.max()) if coordinate.high is None else coordinate.high
    if coordinate.kind != "real":
        width = np.ceil((high - low + 1) / _BINS)
        return [(name, np.arange(low, high + 1 + width, width) - 0.5)]
    views = [(name, np.histogram_bin_edges(crashing, _BINS, (low, high)))]
    if _NARROWEST < (last - first) / ((high - low) or 1) < _BUNCHED:
        views.append((f"{name}, close up", np.linspace(first, last, _BINS // 2 + 1)))
    return views


def _shares(values: Array, edges: Array) -> Array:
    return np.asarray(np.histogram(values, edges)[0] / max(1, len(values)))


def _left_out(indices: list[int], ranked: list[int]) -> str:
    if len(indices) == len(ranked):
        return ""
    return f" These are the {len(indices)} of {len(ranked)} coordinates that stand out most."
