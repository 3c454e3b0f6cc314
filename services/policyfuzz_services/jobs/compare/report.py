"""A ranking of checkpoints in words and tables: for the terminal, and as a report."""

from policyfuzz_services.domain.statistics import Difference
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.compare.models import Ranked, Ranking
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.reporting import notice_text, subject_text
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.page import Page, Plot, Section
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_difference,
    format_number,
    format_percentage_points,
    join_words,
    shell_quote,
)
from policyfuzz_services.reporting.tables import Table

_MAX_NAMED = 5
_NOTE = (
    "Differences are from the first agent, on the cases that both ran. Each rate's interval "
    "holds with 95%, and the intervals of a column of differences do so together."
)


def format_ranking(result: Ranking) -> list[str]:
    """Returns the lines that the terminal shows of a ranking."""
    lines = []
    for table in (_ranking_table(result), *_check_tables(result)):
        lines += [table.to_text(), ""]
    lines += [_NOTE, *_ranking_summary(result), *notice_text.format_notices(result.notices)]
    if result.report:
        lines.append(f"Report: {shell_quote(result.report)}")
    return lines


def compare_page(result: Ranking, manifest: Manifest) -> Page:
    """Returns the report of a ranking. `manifest` is that of any of its agents."""
    environment = subject_text.environment_name(manifest.spec.env)
    return Page(
        title=f"{len(result.ranking)} agents on {environment}",
        finding=_ranking_summary(result),
        notices=result.notices,
        sections=[
            Section("Which to ship", [_ranking_table(result), _plot_intervals(result)]),
            Section("Requirements", _check_tables(result)),
            subject_text.suite_section(manifest),
            subject_text.untested_section(manifest),
        ],
    )


def _ranking_summary(result: Ranking) -> list[str]:
    """Returns sentences on which agent is best, and on where the others do better."""
    first, *others = result.ranking
    tied = [row for row in others if not row.worse]
    rate = f"fails in {first.failures:,} of {format_count(first.tests, 'case')}"
    if not tied:
        sentences = [f"{first.agent} fails least often.", f"It {rate}; each other is shown worse."]
    else:
        names = result.leaders[:_MAX_NAMED]
        if len(result.leaders) > _MAX_NAMED:
            names.append("others")
        gap = max(row.differences.rate.high for row in tied if row.differences)
        sentences = [
            f"The leaders cannot be told apart by their failures: {join_words(names)}.",
            f"{first.agent} {rate}, and the other leaders' rates are at most "
            f"{format_percentage_points(gap)} higher; more --tests may separate them.",
        ]
        if all(_return_sign(row) < 0 for row in tied):
            sentences.append(f"Of the leaders, {first.agent} has the highest return.")
    if better := [row.agent for row in others if _return_sign(row) > 0]:
        sentences.append(f"The return is higher with {join_words(better[:_MAX_NAMED])}.")
    words = CrashWords(result.endings)
    for name in words.existing(first.rates):
        safer = [r.agent for r in others if r.differences and r.differences.rates[name].high < 0]
        if safer and len(first.rates) > 1:
            sentences.append(
                f"On {words.subject(name)} alone, {join_words(safer[:_MAX_NAMED])} did better."
            )
    if dropped := sum(row.dropped for row in others):
        sentences.append(
            f"Dropped early as clearly worse: {format_count(dropped, 'agent')}, so that "
            f"{format_count(result.episodes, 'episode')} sufficed."
        )
    return sentences


def _return_sign(row: Ranked) -> int:
    """Returns 1 if an agent's return is shown above the first's, -1 if below, and else 0."""
    change = row.differences.mean_return if row.differences else None
    return (change.low > 0) - (change.high < 0) if change else 0


def _ranking_table(result: Ranking) -> Table:
    """Returns a table of each agent's failure rate and return, and their differences."""
    rows = []
    for row in result.ranking:
        rate_change = return_change = ""
        if differences := row.differences:
            rate_change = format_difference(differences.rate, 100) + (" worse" if row.worse else "")
            if differences.mean_return:
                return_change = format_difference(differences.mean_return)
        failures, mean_return = f"{row.failures:,} of {row.tests:,}", format_number(row.mean_return)
        rows.append(
            [row.agent, failures, _format_rate(row), rate_change, mean_return, return_change]
        )
    columns = ["Agent", "Failures", "Rate", "Difference (points)", "Return", "Difference"]
    return Table("ranking", "Ranking", columns, rows, _NOTE)


def _check_tables(result: Ranking) -> list[Table]:
    """Returns a table of the agents' rates and margins for the crash rule and each requirement.

    A lone check without margins gets none, since it would repeat the ranking table.
    """
    first, words = result.ranking[0], CrashWords(result.endings)
    checks = words.existing(first.rates)
    names = [name for name in checks if len(first.rates) > 1 or name in first.mean_margins]
    columns = [
        "Agent",
        "Broken in",
        "Difference (points)",
        "Least margin",
        "Mean margin",
        "Difference",
    ]
    return [
        Table(
            f"requirement-{place}",
            f"On {words.subject(name)}",
            columns,
            [_check_cells(row, name) for row in result.ranking],
        )
        for place, name in enumerate(names)
    ]


def _check_cells(row: Ranked, name: str) -> list[str]:
    """Returns one agent's cells in the table of `name`, the crash rule or a requirement."""
    rate_change = margin_change = least = mean = ""
    if name in row.mean_margins:
        least, mean = format_number(row.least_margins[name]), format_number(row.mean_margins[name])
    if differences := row.differences:
        rate_change = format_difference(differences.rates[name], 100)
        if name in differences.mean_margins:
            margin_change = format_difference(differences.mean_margins[name])
    return [row.agent, _format_rate(row.rates[name]), rate_change, least, mean, margin_change]


def _format_rate(rate: Ranked | FailureRate) -> str:
    """Returns a rate and its interval as percentages."""
    return (
        f"{format_percent(rate.rate)} ({format_percent(rate.low)} to {format_percent(rate.high)})"
    )


def _plot_intervals(result: Ranking) -> Plot:
    """Returns a figure of each agent's failure rate, and of its differences from the first."""
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.reporting import canvas

    with canvas.plot_style():
        figure = canvas.new_figure(1.1 + 0.3 * len(result.ranking))
        rates, changes, returns = figure.subplots(1, 3, sharey=True)
        for place, row in enumerate(result.ranking):
            colour = canvas.ORANGE if row.worse else canvas.BLUE
            bars = [(rates, Difference(estimate=row.rate, low=row.low, high=row.high), 100)]
            if row.differences:
                bars.append((changes, row.differences.rate, 100))
                if row.differences.mean_return:
                    bars.append((returns, row.differences.mean_return, 1))
            for axes, interval, factor in bars:
                ends = [factor * interval.low, factor * interval.high]
                axes.plot(ends, [place, place], color=colour)
                axes.plot(factor * interval.estimate, place, "o", color=colour, markersize=5)
        # Checkpoints differ at the ends of their names.
        names = [canvas.short_label(row.agent[::-1])[::-1] for row in result.ranking]
        rates.set_yticks(range(len(names)), names)
        rates.set(ylim=(len(names) - 0.5, -0.5), xlabel="cases that fail (%)")
        changes.set_xlabel("failures minus the first's (points)")
        returns.set_xlabel("return minus the first's")
        for axes in (changes, returns):
            axes.axvline(0, color="grey", linewidth=1)
        caption = (
            "The intervals of the table. Orange agents are shown to fail more often than another."
        )
        return canvas.embed_figure(figure, "Rates and differences", caption)
