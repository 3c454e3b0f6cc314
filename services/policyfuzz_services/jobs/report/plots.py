"""The plots of a report: how the searches went, where their crashes lie, and how walkers fall."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import (
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
    StrMethodFormatter,
)
from scipy.stats import wasserstein_distance

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.spec import BASELINE
from policyfuzz_services.metrics.analysis import falls
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.analysis.statistics import Overlap
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.page import Plot
from policyfuzz_services.reporting.phrases import format_count

_MOST_REGIONS = 16
_ROUND = [1, 2, 5, 10]
_THOUSANDS = "{x:,.10g}"
_SHADES = LinearSegmentedColormap.from_list("shades", ["#bcdcf0", "#04284d"])
_BINS = 80
_NARROWEST, _BUNCHED = 1e-9, 0.25
_MOST_NUMERIC, _MOST_CATEGORICAL, _MOST_LABELS = 6, 20, 12
_MOST_POINTS = 2_000


def plot_discovery_curves(strategies: Mapping[str, Sequence[Profile]]) -> Plot | None:
    """Plots each strategy's crashes against the budget spent; None if there is no crash."""
    if not any(
        profile.summary.unique_crashes for group in strategies.values() for profile in group
    ):
        return None
    repeats = next(iter(strategies.values()))
    budget, colours = repeats[0].budget, canvas.strategy_colours(strategies)
    # The legend lists them in the order in which their lines end.
    ends = {name: sum(p.summary.distinct_crashes for p in ps) for name, ps in strategies.items()}
    names = sorted(ends, key=lambda name: -ends[name])
    figure = canvas.new_figure(4.0)
    for axes, metric in zip(figure.subplots(1, 2), repeats[0].curves, strict=True):
        lines = []
        for name in names:
            curves = np.array([profile.curves[metric] for profile in strategies[name]])
            mean, colour = curves.mean(axis=0), colours[name]
            axes.fill_between(budget, curves.min(0), curves.max(0), color=colour, alpha=0.12, lw=0)
            lines += axes.plot(budget, mean, color=colour, ls="--" if name == BASELINE else "-")
        axes.set(
            xlabel="Tests" if repeats[0].manifest.spec.tests else "Seconds",
            ylabel=METRICS[metric].title,
            xlim=(0, budget[-1]),
        )
        mark_budget(axes)
        mark_counts(axes)
    if len(strategies) > 1:
        figure.legend(lines, list(map(canvas.short_label, names)), loc="outside right center")
    caption = "Crashes found as the budget was spent."
    if len(repeats) > 1:
        caption += f" A line is the mean of {len(repeats)} repeats, and its band their range."
    return canvas.embed_figure(figure, "Discovery curves", caption)


def mark_budget(axes: Axes) -> None:
    """Gives the x axis round ticks with thousands separators, and adds a grid."""
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=_ROUND))
    axes.xaxis.set_major_formatter(_THOUSANDS)
    axes.grid(alpha=0.25)


def mark_counts(axes: Axes) -> None:
    """Makes the y axis start at zero, with whole numbers as its ticks."""
    axes.set_ylim(0, max(1, axes.get_ylim()[1]))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=_ROUND, integer=True))
    axes.yaxis.set_major_formatter(_THOUSANDS)


def plot_generations(strategies: Mapping[str, Sequence[Profile]]) -> Plot | None:
    """Draws a box plot of the crashes' generations for each strategy; None if none has any."""
    boxes, colours = {}, canvas.strategy_colours(strategies)
    for name, profiles in strategies.items():
        if counts := sum((profile.generations for profile in profiles), Counter[int]()):
            depths, weights = np.array(list(counts.items())).T
            shares = [0, 0.25, 0.5, 0.75, 1]
            marks = np.quantile(depths, shares, weights=weights, method="inverted_cdf")
            boxes[name] = dict(zip(("whislo", "q1", "med", "q3", "whishi"), marks, strict=True))
            boxes[name] |= {"mean": np.average(depths, weights=weights)}
    if not boxes:
        return None
    figure = canvas.new_figure(1.0 + 0.4 * len(boxes))
    axes = figure.subplots()
    drawn = axes.bxp(
        list(boxes.values()),
        orientation="horizontal",
        widths=0.6,
        showfliers=False,
        showmeans=True,
        patch_artist=True,
        medianprops={"color": "black", "linewidth": 2},
        meanprops={"marker": "D", "markerfacecolor": "white", "markeredgecolor": "black"},
    )
    for box, name in zip(drawn["boxes"], boxes, strict=True):
        box.set(facecolor=colours[name], alpha=0.7)
    deepest = max(box["whishi"] for box in boxes.values())
    axes.set(xscale="log", xlabel="Generation (log scale)", xlim=(0.9, max(5.5, 1.2 * deepest)))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter(_THOUSANDS))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(1, len(boxes) + 1), list(map(canvas.short_label, boxes)))
    axes.invert_yaxis()
    caption = (
        "How many mutations lie between an initial input and a crash; for gmodel, the round that "
        "made it. A box spans the middle half, the whiskers reach the extremes, and the diamond "
        "is the mean."
    )
    return canvas.embed_figure(figure, "Generations of the crashes", caption)


def plot_overlap(overlap: Overlap | None) -> Plot | None:
    """Plots how many initial inputs led to crashes under each combination of strategies.

    The regions of a Venn diagram are drawn as bars, which stay readable beyond three sets.
    """
    if not overlap or not overlap.regions:
        return None
    regions, names = overlap.regions[:_MOST_REGIONS], list(overlap.totals)
    figure = canvas.new_figure(3.0 + 0.3 * len(names))
    above, below = figure.subplots(2, sharex=True, height_ratios=[2.7, 0.3 * len(names)])
    places = np.arange(len(regions))
    bars = above.bar(places - 0.18, [r.observed for r in regions], 0.36, color=canvas.BLUE)
    chance = above.bar(places + 0.18, [r.expected for r in regions], 0.36, color=canvas.GREY)
    above.bar_label(bars, fmt="{:,.0f}", padding=2)
    for place, region in enumerate(regions):
        members = [names.index(name) for name in region.strategies]
        below.plot([place] * len(names), range(len(names)), "o", color="#e8ebee", ms=9)
        below.plot([place] * len(members), members, "o-", color=canvas.BLUE, ms=9)
    figure.legend(
        [bars, chance], ["found", "expected by chance"], loc="outside upper right", ncols=2
    )
    above.set_ylabel("Initial inputs")
    above.margins(y=0.12)
    above.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    above.tick_params(bottom=False)
    below.set(xticks=[], ylim=(len(names) - 0.5, -0.5), frame_on=False)
    below.set_xlim(-0.6, max(len(regions), 6) - 0.4)
    below.set_yticks(range(len(names)), list(map(canvas.short_label, names)))
    below.tick_params(left=False)
    caption = (
        "Each bar counts the initial inputs that led to a crashing mutant under exactly the "
        f"strategies marked below it, out of {format_count(overlap.corpus, 'shared input')} in all "
        "repeats. Strategies that choose their parents alike also mutate alike under one seed."
    )
    if len(overlap.regions) > len(regions):
        caption += f" These are the largest {len(regions)} of {len(overlap.regions)} combinations."
    return canvas.embed_figure(figure, "Overlap of initial inputs", caption)


def plot_crash_inputs(strategies: Mapping[str, Sequence[Profile]]) -> list[Plot]:
    """Returns plots of each strategy's crashing inputs against inputs drawn at random."""
    crashes = {name: np.vstack([p.crashing_inputs for p in ps]) for name, ps in strategies.items()}
    first = next(iter(strategies.values()))
    space = first[0].manifest.environment.input_space
    drawn = np.vstack([profile.random_inputs for profile in first])
    together = np.vstack(list(crashes.values()))
    if not len(together) or not len(drawn):
        return []

    def most_telling(*kinds: str) -> list[int]:
        """Returns the varying coordinates of these kinds, by how much crashes stand out."""
        varying = np.flatnonzero(space.low != space.high).tolist()
        indices = [i for i in varying if space.coordinates[i].kind in kinds]
        shift = {i: wasserstein_distance(together[:, i], drawn[:, i]) for i in indices}
        return sorted(shift, key=lambda i: -shift[i] / space.scale[i])

    plots = []
    if numeric := most_telling("real", "integer"):
        plots.append(_plot_histograms(crashes, drawn, space, numeric))
    if len(numeric) > 1:
        plots.append(_plot_scatter(crashes, drawn, space, numeric[:2]))
    if categorical := most_telling("categorical"):
        plots.append(_plot_categories(crashes, drawn, space, categorical))
    return plots


def plot_walker_falls(profile: Profile) -> Plot | None:
    """Draws heatmaps of the walker's last steps in contrasting falls; None if there are none."""
    if not profile.falls:
        return None
    figure = canvas.new_figure(0.6 + 2.0 * len(profile.falls))
    grid = figure.subplots(len(profile.falls), 2, sharex=True, sharey=True, squeeze=False)
    for row, letter, kind in zip(grid, "AB", profile.falls, strict=False):
        row[1].set_visible(len(kind.heatmaps) > 1)
        for axes, role, test in zip(row, ("typical", "a variant"), kind.heatmaps, strict=False):
            image = axes.imshow(
                kind.heatmaps[test],
                cmap=colormaps["YlGnBu"].with_extremes(bad=canvas.GREY),
                vmin=0,
                vmax=1,
                aspect="auto",
                interpolation="none",
                extent=(0.5 - falls.STEPS, 0.5, len(falls.CONCEPTS) - 0.5, -0.5),
            )
            axes.set_title(
                f"Cluster {letter} ({format_count(kind.size, 'fall')}), {role}: test {test}"
            )
            axes.set_yticks(range(len(falls.CONCEPTS)), falls.CONCEPTS)
    figure.supxlabel("Steps before the fall", fontsize=10)
    figure.colorbar(image, ax=grid, label="Strength", shrink=0.8)
    which = "the two clusters that differ most" if len(profile.falls) > 1 else "the only cluster"
    caption = (
        f"The last {falls.STEPS} steps of falls in {profile.path.name}, from {which} under "
        "Output Diversity. The concepts are read from the observations, not from the policy. Grey "
        "is before the episode began."
    )
    return canvas.embed_figure(figure, "How the walker falls", caption)


def _plot_histograms(
    crashes: dict[str, Array], drawn: Array, space: InputSpace, ranked: list[int]
) -> Plot:
    """Plots how crashes divide along the first `ranked` coordinates, beside `drawn` inputs.

    A campaign gets a histogram, and a study one shaded strip for each strategy.
    """
    indices = ranked[:_MOST_NUMERIC]
    together = np.vstack(list(crashes.values()))
    panels = [
        (index, title, edges)
        for index in indices
        for title, edges in _histogram_ranges(
            space.coordinates[index], together[:, index], drawn[:, index]
        )
    ]
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    figure = canvas.new_figure(rows * max(2.8, 1.0 + 0.3 * len(crashes)))
    for place, (index, title, edges) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        shares = np.array([_bin_shares(inputs[:, index], edges) for inputs in crashes.values()])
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
            axes.set_yticks(range(len(crashes)), list(map(canvas.short_label, crashes)))
            axes.invert_yaxis()
            axes.hlines(np.arange(len(crashes) - 1) + 0.5, *edges[[0, -1]], color="white", lw=3)
            figure.colorbar(mesh, label="Share of crashes", format=PercentFormatter(1, 0), pad=0.02)
        else:
            crash_bars = axes.stairs(shares[0], edges, fill=True, color=canvas.BLUE)
            random_bars = axes.stairs(_bin_shares(drawn[:, index], edges), edges, color="#555555")
            axes.set_ylabel("Share")
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    caption = "How each strategy's unique crashes divide along a coordinate. White means none."
    if len(crashes) == 1:
        labels = ["crashes", "random inputs"]
        figure.legend([crash_bars, random_bars], labels, loc="outside upper right", ncols=2)
        caption = "How the unique crashes divide along a coordinate."
    caption += " This shows where a search looked as much as where the agent is weak."
    caption += _omitted_coordinates_note(indices, ranked)
    return canvas.embed_figure(figure, "Where the crashes lie", caption)


def _plot_scatter(
    crashes: dict[str, Array], drawn: Array, space: InputSpace, pair: list[int]
) -> Plot:
    """Plots each strategy's crashes over the `drawn` random inputs, on a pair of coordinates."""
    columns = min(4, len(crashes))
    rows = -(-len(crashes) // columns)
    figure = canvas.new_figure(4.5 if columns == 1 else 0.5 + 2.6 * rows)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (name, colour) in zip(grid, canvas.strategy_colours(crashes).items(), strict=False):
        for inputs, shade in ((drawn, "#e0e4e8"), (crashes[name], colour)):
            points = inputs[:: 1 + len(inputs) // _MOST_POINTS, pair]
            axes.scatter(*points.T, s=5, color=shade, linewidths=0, rasterized=True)
        axes.set_title(canvas.short_label(name))
    for axes in grid[len(crashes) :]:
        axes.set_visible(False)
    figure.supxlabel(canvas.short_label(space.coordinates[pair[0]].name), fontsize=10)
    figure.supylabel(canvas.short_label(space.coordinates[pair[1]].name), fontsize=10)
    caption = (
        "Crashes over random inputs (light grey), on the two coordinates where they differ most; "
        f"at most {_MOST_POINTS:,} points of each."
    )
    return canvas.embed_figure(figure, "Two coordinates together", caption)


def _plot_categories(
    crashes: dict[str, Array], drawn: Array, space: InputSpace, ranked: list[int]
) -> Plot:
    """Plots the share of crashes with each value of the first `ranked` categorical coordinates."""
    indices = sorted(ranked[:_MOST_CATEGORICAL])
    # Coordinates with the same choices, such as the walker's obstacles, share a panel.
    groups: dict[tuple[str, ...], list[int]] = {}
    for index in indices:
        coordinate = space.coordinates[index]
        choices = tuple(map(coordinate.show, _category_codes(coordinate)))
        groups.setdefault(choices, []).append(index)
    heights = [1.0 + 0.22 * len(crashes) * min(len(labels), _MOST_LABELS) for labels in groups]
    figure = canvas.new_figure(sum(heights) + 0.5)
    grid = figure.subplots(len(groups), height_ratios=heights, squeeze=False).ravel()
    for axes, (labels, members) in zip(grid, groups.items(), strict=True):
        _draw_category_panel(axes, crashes, drawn, space, labels, members)
    caption = (
        "The percentage of the unique crashes that have each value. Red is more often than among "
        "random inputs, and blue less often."
    )
    caption += _omitted_coordinates_note(indices, ranked)
    return canvas.embed_figure(figure, "Which values the crashes have", caption)


def _draw_category_panel(
    axes: Axes,
    crashes: dict[str, Array],
    drawn: Array,
    space: InputSpace,
    labels: Sequence[str],
    members: list[int],
) -> None:
    """Draws the percentages of crashes for the coordinates `members`, which share `labels`."""

    def shares(inputs: Array) -> Array:
        """Returns the percentage of inputs with each value, as an array of (labels, members)."""
        counts = [
            (inputs[:, [i]] == _category_codes(space.coordinates[i])).sum(axis=0) for i in members
        ]
        return np.asarray(100 * np.transpose(counts) / max(1, len(inputs)))

    percentages = {name: shares(inputs) for name, inputs in crashes.items() if len(inputs)}
    commonest = np.argsort(-np.sum(list(percentages.values()), axis=(0, 2)), kind="stable")
    kept = np.sort(commonest[:_MOST_LABELS])
    values = np.vstack([grid[kept] for grid in percentages.values()])
    excess = values - np.tile(shares(drawn)[kept], (len(percentages), 1))
    reach = 1.5 * max(20.0, np.abs(excess).max())
    axes.imshow(excess, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values):
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=8)
    rows = [
        f"{name}: {labels[k]}" if len(crashes) > 1 else labels[k]
        for name in percentages
        for k in kept
    ]
    axes.set_yticks(range(len(rows)), list(map(canvas.short_label, rows)), fontsize=9)
    names = [canvas.short_label(space.coordinates[index].name) for index in members]
    axes.set_xticks(range(len(members)), names, rotation=35, ha="right", fontsize=9)
    for boundary in range(len(kept), len(rows), len(kept)):
        axes.axhline(boundary - 0.5, color="#555555", lw=0.8)


def _category_codes(coordinate: Coordinate) -> Array:
    """Returns the numbers that stand for a categorical coordinate's choices."""
    return np.arange(coordinate.low or 0, (coordinate.high or 0) + 1)


def _histogram_ranges(
    coordinate: Coordinate, crashing: Array, drawn: Array
) -> list[tuple[str, Array]]:
    """Returns a title and bin edges for the whole range, and for a close-up of bunched crashes."""
    first, last, name = crashing.min(), crashing.max(), canvas.short_label(coordinate.name)
    low = min(first, drawn.min()) if coordinate.low is None else coordinate.low
    high = max(last, drawn.max()) if coordinate.high is None else coordinate.high
    if coordinate.kind != "real":
        width = np.ceil((high - low + 1) / _BINS)
        return [(name, np.arange(low, high + 1 + width, width) - 0.5)]
    views = [(name, np.histogram_bin_edges(crashing, _BINS, (low, high)))]
    if _NARROWEST < (last - first) / ((high - low) or 1) < _BUNCHED:
        views.append((f"{name}, close up", np.linspace(first, last, _BINS // 2 + 1)))
    return views


def _bin_shares(values: Array, edges: Array) -> Array:
    """Returns the share of the values in each bin."""
    return np.asarray(np.histogram(values, edges)[0] / max(1, len(values)))


def _omitted_coordinates_note(indices: list[int], ranked: list[int]) -> str:
    """Returns a sentence for a caption if only some coordinates are shown; else an empty text."""
    if len(indices) == len(ranked):
        return ""
    return f" These are the {len(indices)} of {len(ranked)} coordinates that stand out most."
