"""Plots of how searches went: discovery curves, generations and the overlap of initial inputs."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from policyfuzz_services.domain.jobs.study import BASELINE
from policyfuzz_services.metrics.analysis.measures import METRICS
from policyfuzz_services.metrics.analysis.overlap import Overlap
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.reporting import canvas
from policyfuzz_services.reporting.canvas import Plot
from policyfuzz_services.reporting.phrases import counted

_MOST_REGIONS = 16
_ROUND = [1, 2, 5, 10]
_THOUSANDS = "{x:,.10g}"


def discovery_curves(strategies: Mapping[str, Sequence[Profile]]) -> Plot | None:
    if not any(own.summary.unique_crashes for group in strategies.values() for own in group):
        return None
    repeats = next(iter(strategies.values()))
    budget, colours = repeats[0].budget, canvas.colours(strategies)
    # The legend lists them in the order in which their lines end.
    ends = {n: sum(own.summary.distinct_crashes for own in ps) for n, ps in strategies.items()}
    names = sorted(ends, key=lambda name: -ends[name])
    figure = canvas.new_figure(4.0)
    for axes, metric in zip(figure.subplots(1, 2), repeats[0].curves, strict=True):
        lines = []
        for name in names:
            curves = np.array([own.curves[metric] for own in strategies[name]])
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
        figure.legend(lines, list(map(canvas.label, names)), loc="outside right center")
    caption = "Crashes found as the budget was spent."
    if len(repeats) > 1:
        caption += f" A line is the mean of {len(repeats)} repeats, and its band their range."
    return canvas.embed(figure, "Discovery curves", caption)


def mark_budget(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=_ROUND))
    axes.xaxis.set_major_formatter(_THOUSANDS)
    axes.grid(alpha=0.25)


def mark_counts(axes: Axes) -> None:
    axes.set_ylim(0, max(1, axes.get_ylim()[1]))
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=_ROUND, integer=True))
    axes.yaxis.set_major_formatter(_THOUSANDS)


def generation_boxes(strategies: Mapping[str, Sequence[Profile]]) -> Plot | None:
    boxes, colours = {}, canvas.colours(strategies)
    for name, profiles in strategies.items():
        if counts := sum((own.generations for own in profiles), Counter[int]()):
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
    axes.set_yticks(range(1, len(boxes) + 1), list(map(canvas.label, boxes)))
    axes.invert_yaxis()
    caption = (
        "How many mutations lie between an initial input and a crash; for gmodel, the round that "
        "made it. A box spans the middle half, the whiskers reach the extremes, and the diamond "
        "is the mean."
    )
    return canvas.embed(figure, "Generations of the crashes", caption)


def overlap_regions(overlap: Overlap | None) -> Plot | None:
    """The regions of a Venn diagram as bars, which stay readable beyond three sets."""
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
    below.set_yticks(range(len(names)), list(map(canvas.label, names)))
    below.tick_params(left=False)
    caption = (
        "Each bar counts the initial inputs that led to a crashing mutant under exactly the "
        f"strategies marked below it, out of {counted(overlap.corpus, 'shared input')} in all "
        "repeats. Strategies that choose their parents alike also mutate alike under one seed."
    )
    if len(overlap.regions) > len(regions):
        caption += f" These are the largest {len(regions)} of {len(overlap.regions)} combinations."
    return canvas.embed(figure, "Overlap of initial inputs", caption)
