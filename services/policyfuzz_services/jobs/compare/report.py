"""The report of a comparison of checkpoints.

A ranking of checkpoints, in sentences and tables.
"""

import numpy as np
from matplotlib.axes import Axes

from policyfuzz_services.domain.statistics import Difference
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.compare.models import Ranked, Ranking
from policyfuzz_services.reporting import canvas, notice_text, subject_text
from policyfuzz_services.reporting.canvas import BLUE, ORANGE
from policyfuzz_services.reporting.page import Page, Plot, Section
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_difference,
    format_number,
    format_percentage_points,
    join_words,
    percent,
    shell_quote,
)
from policyfuzz_services.reporting.tables import Table

_MOST_NAMED = 5
_NOTE = (
    "Differences are from the first agent, on the cases that both ran. Each rate's interval "
    "holds with 95%, and the intervals of a column of differences do so together."
)


def ranking_summary(found: Ranking) -> list[str]:
    first, *others = found.ranking
    tied = [own for own in others if not own.worse]
    rate = f"fails in {first.failures:,} of {format_count(first.tests, 'case')}"
    if not tied:
        sentences = [f"{first.agent} fails least often.", f"It {rate}; each other is shown worse."]
    else:
        names = found.leaders[:_MOST_NAMED] + ["others"] * (len(found.leaders) > _MOST_NAMED)
        gap = max(own.differences.rate.high for own in tied if own.differences)
        sentences = [
            f"The leaders cannot be told apart by their failures: {join_words(names)}.",
            f"{first.agent} {rate}, and the other leaders' rates are at most {format_percentage_points(gap)} higher; "
            "more --tests may separate them.",
        ]
        if all(_return_sign(own) < 0 for own in tied):
            sentences.append(f"Of the leaders, {first.agent} has the highest return.")
    if better := [own.agent for own in others if _return_sign(own) > 0][:_MOST_NAMED]:
        sentences.append(f"The return is higher with {join_words(better)}.")
    for name in first.rates if len(first.rates) > 1 else ():
        safer = [o.agent for o in others if o.differences and o.differences.rates[name].high < 0]
        if safer:
            sentences.append(f"On {name} alone, {join_words(safer[:_MOST_NAMED])} did better.")
    if dropped := sum(own.dropped for own in others):
        sentences.append(
            f"Dropped early as clearly worse: {format_count(dropped, 'agent')}, so that "
            f"{format_count(found.episodes, 'episode')} sufficed."
        )
    return sentences


def _return_sign(own: Ranked) -> int:
    change = own.differences and own.differences.mean_return
    return (change.low > 0) - (change.high < 0) if change else 0


def ranking_tables(found: Ranking) -> list[Table]:
    rows = [
        [
            own.agent,
            f"{own.failures:,} of {own.tests:,}",
            _rate(own.rate, own.low, own.high),
            format_difference(own.differences.rate, 100) + " worse" * own.worse
            if own.differences
            else "",
            format_number(own.mean_return),
            format_difference(change)
            if (change := own.differences and own.differences.mean_return)
            else "",
        ]
        for own in found.ranking
    ]
    columns = ["Agent", "Failures", "Rate", "Difference (points)", "Return", "Difference"]
    first = found.ranking[0]
    names = [name for name in first.rates if len(first.rates) > 1 or name in first.mean_margins]
    each = [_of_requirement(found, name, place) for place, name in enumerate(names)]
    return [Table("ranking", "Ranking", columns, rows, _NOTE), *each]


def _of_requirement(found: Ranking, name: str, place: int) -> Table:
    rows = []
    for own in found.ranking:
        rate, differences = own.rates[name], own.differences
        margin = differences and differences.mean_margins.get(name)
        rows.append(
            [
                own.agent,
                _rate(rate.rate, rate.low, rate.high),
                format_difference(differences.rates[name], 100) if differences else "",
                *(
                    format_number(m[name]) if name in m else ""
                    for m in (own.least_margins, own.mean_margins)
                ),
                format_difference(margin) if margin else "",
            ]
        )
    columns = ["Agent", "Broken in", "Difference (points)", "Least margin", "Mean margin"]
    return Table(f"requirement-{place}", f"On {name}", [*columns, "Difference"], rows)


def _rate(rate: float, low: float, high: float) -> str:
    return f"{percent(rate)} ({percent(low)} to {percent(high)})"


def ranking_lines(found: Ranking) -> list[str]:
    shown = [part for table in ranking_tables(found) for part in (table.to_text(), "")]
    return [*shown, _NOTE, *ranking_summary(found), *notice_text.lines(found.notices)]


@canvas.plot_style()
def compare_page(found: Ranking, manifest: Manifest) -> Page:
    ranking, *each = ranking_tables(found)
    return Page(
        title=f"{len(found.ranking)} agents on {subject_text.environment_name(manifest.spec.env)}",
        finding=ranking_summary(found),
        notices=found.notices,
        sections=[
            Section("Which to ship", [ranking, _intervals(found)]),
            Section("Requirements", each),
            subject_text.untested_section(manifest),
        ],
    )


def _intervals(found: Ranking) -> Plot:
    figure = canvas.new_figure(1.1 + 0.3 * len(found.ranking))
    rates, changes, returns = figure.subplots(1, 3, sharey=True)
    for row, own in enumerate(found.ranking):
        colour = ORANGE if own.worse else BLUE
        _bar(rates, row, Difference(estimate=own.rate, low=own.low, high=own.high), 100, colour)
        if own.differences:
            _bar(changes, row, own.differences.rate, 100, colour)
            _bar(returns, row, own.differences.mean_return, 1, colour)
    # Checkpoints differ at the ends of their names.
    names = [canvas.short_label(own.agent[::-1])[::-1] for own in found.ranking]
    rates.set_yticks(np.arange(len(names)), names)
    rates.set(ylim=(len(names) - 0.5, -0.5), xlabel="cases that fail (%)")
    for axes, label in (
        (changes, "failures minus the first's (points)"),
        (returns, "return minus the first's"),
    ):
        axes.axvline(0, color="grey", linewidth=1)
        axes.set_xlabel(label)
    caption = "The intervals of the table. Orange agents are shown to fail more often than another."
    return canvas.embed_figure(figure, "Rates and differences", caption)


def _bar(axes: Axes, row: int, own: Difference | None, factor: float, colour: str) -> None:
    if own:
        axes.plot([factor * own.low, factor * own.high], [row, row], color=colour)
        axes.plot(factor * own.estimate, row, "o", color=colour, markersize=5)


def format_ranking(found: Ranking) -> list[str]:
    from policyfuzz_services.jobs.compare import report as compare_text

    return [
        *compare_text.ranking_lines(found),
        *[f"Report: {shell_quote(found.report)}"] * bool(found.report),
    ]
