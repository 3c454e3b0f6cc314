"""A repair as sentences and tables, for a terminal and for the report."""

import math
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.regress.report import describe_checks
from policyfuzz_services.jobs.repair import models
from policyfuzz_services.jobs.repair.models import Change, Repair, RepairedAgent
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.page import Section, SectionSource
from policyfuzz_services.reporting.phrases import format_count, format_number, written_file_lines
from policyfuzz_services.reporting.tables import Cell, Table


def repair_lines(repair: Repair) -> list[str]:
    """Returns a repair as lines for a terminal: its finding, any matrix, and the files written."""
    lines = list(repair.finding)
    if len(repair.agents) > 1 and (table := _fuzzing_matrix(repair, "matrix")):
        lines += ["", table.to_text(), ""]
    files = [file for agent in repair.agents for file in (agent.file, agent.statistics)]
    return [*lines, *written_file_lines(*files)]


def repair_section(source: SectionSource) -> Section | None:
    """Returns the report's section on the repairs of a campaign or a study; None without any."""
    try:
        records, folder = models.REPAIR_RECORDS, source.folder
        stored = [records.read(folder, name) for name in records.names(folder)]
    except SetupError as error:
        # The rest of the report is still worth having.
        return Section("Repair", [str(error)])
    repairs = sorted(filter(None, stored), key=lambda r: [agent.file for agent in r.agents])
    if not repairs:
        return None
    findings = [f"{_title(repair)}. {' '.join(repair.finding)}" for repair in repairs]
    matrices = [_fuzzing_matrix(r, f"repair-{n}-fuzzed") for n, r in enumerate(repairs, 1)]
    return Section("Repair", [*findings, _held_out_table(repairs), *matrices])


def finding_sentences(repair: Repair) -> list[str]:
    """Returns what a repair showed: whether the agent got better, the figures, and the notices."""
    repaired = [agent for agent in repair.agents if agent.source != models.CONTROL]
    if len(repaired) == 1:
        sentences = [
            _verdict_sentence(repaired[0], repair),
            *_detail_sentences(repaired[0], repair),
        ]
    else:
        best = min(repaired, key=lambda agent: (not agent.better, agent.failures.after))
        better = sum(agent.better for agent in repaired)
        sentences = [
            f"{better} of {len(repaired)} repairs made the agent better.",
            f"With the crashes of {best.source}, which did best, it {_failure_rates(best)}.",
        ]
    for control in (agent for agent in repair.agents if agent.source == models.CONTROL):
        sentences.append(f"The control, trained without the crashes, {_failure_rates(control)}.")
    return [*sentences, *notice_text.format_notices(repair.notices)]


def _verdict_sentence(agent: RepairedAgent, repair: Repair) -> str:
    """Returns whether the agent got better, worse or neither, with its failure rates."""
    failures, returns = agent.failures, agent.mean_return
    if agent.better:
        opening = "The agent got better"
    elif failures.p_worse < models.SIGNIFICANCE:
        opening = "The agent got worse"
    elif agent.worse_on:
        opening = f"The agent got worse on {describe_checks(agent.worse_on, repair.endings)}"
    elif not models.keeps_return(returns.before, returns.after):
        lost = format_percent(models.RETURN_TOLERANCE)
        opening = f"The agent did not get better, and lost over {lost} of its return"
    else:
        opening = "The agent did not get measurably better"
    return f"{opening}: it {_failure_rates(agent)}."


def _failure_rates(agent: RepairedAgent) -> str:
    """Returns the words "fails on X of N held-out cases, against Y before", with a p-value."""
    paired = agent.failures
    p_value = paired.p_worse if paired.broken > paired.fixed else paired.p_better
    before, after = (format_percent(n / paired.cases) for n in (paired.before, paired.after))
    return (
        f"fails on {after} of {format_count(paired.cases, 'held-out case')}, against {before} "
        f"before ({paired.fixed:,} fixed, {paired.broken:,} newly broken; p = {p_value:.2g})"
    )


def _detail_sentences(agent: RepairedAgent, repair: Repair) -> list[str]:
    """Returns sentences on an agent's return, its new campaigns, and how far its actions moved."""
    before, after = format_number(agent.mean_return.before), format_number(agent.mean_return.after)
    sentences = [f"Its mean return went from {before} to {after}."]
    if not agent.better and not agent.failures.before:
        sentences.append("The original passes every held-out case; raise --held-out to see a gain.")
    for strategy, fuzzed in agent.fuzzed.items():
        distinct_crashes = fuzzed.distinct_crashes
        sentences.append(
            f"A new {strategy} campaign of {format_count(fuzzed.tests, 'test')} finds "
            f"{format_count(distinct_crashes.after, 'distinct crash')}, "
            f"against {format_number(distinct_crashes.before)}."
        )
    if agent.action_shift is not None:
        shift = format_percent(agent.action_shift)
        change = f"its actions moved by {shift} of their range"
        if repair.discrete_actions:
            change = f"{shift} of its choices changed"
        if repair.validator_shift is not None:
            change += f"; the validator's differ by {format_percent(repair.validator_shift)}"
        sentences.append(f"On passing episodes {change}.")
    return sentences


def _held_out_table(repairs: list[Repair]) -> Table:
    """Returns a table with a row for each repaired agent's figures on the held-out cases."""
    columns = ["Method", "Crashes of", "Cases", "Failed before", "Failed after", "Fixed"]
    columns += ["Newly broken", "p", "Return before", "Return after", "Action shift (%)"]
    rows: list[list[Cell]] = [
        [
            repair.settings.method,
            agent.source,
            *(getattr(agent.failures, key) for key in ("cases", "before", "after", "fixed")),
            agent.failures.broken,
            agent.failures.p_better,
            agent.mean_return.before,
            agent.mean_return.after,
            math.nan if agent.action_shift is None else 100 * agent.action_shift,
        ]
        for repair in repairs
        for agent in repair.agents
    ]
    note = (
        "No held-out case was trained on, or used to choose a checkpoint. p is McNemar's exact "
        "test that the agent got better. The action shift is the mean change of an action on the "
        "original's passing episodes as a share of its range, or the share of choices that changed."
    )
    return Table("repair-held-out", "On held-out cases", columns, rows, note)


def _fuzzing_matrix(repair: Repair, name: str) -> Table | None:
    """Returns the crashes that each strategy finds in each repaired agent; None if none fuzzed."""
    if not (first := repair.agents[0].fuzzed):
        return None
    before = (
        f"{format_number(f.unique_crashes.before)} / {format_number(f.distinct_crashes.before)}"
        for f in first.values()
    )
    rows: list[list[Cell]] = [["(before repair)", *before]]
    for agent in repair.agents:
        cells = (
            f"{_format_change(f.unique_crashes)} / {_format_change(f.distinct_crashes)}"
            for f in agent.fuzzed.values()
        )
        rows.append([agent.source, *cells])
    tests = format_count(next(iter(first.values())).tests, "test")
    note = (
        f"Unique / distinct crashes, and their change, in one new campaign of {tests} for each "
        "cell. Columns are the strategies that fuzz."
    )
    return Table(name, f"{_title(repair)}: fuzzed again", ["Crashes of", *first], rows, note)


def _title(repair: Repair) -> str:
    """Returns the name of a repair's file, or of its folder of several, with its method."""
    file = Path(repair.agents[0].file)
    is_several = sum(agent.source != models.CONTROL for agent in repair.agents) > 1
    return f"{(file.parent if is_several else file).name} ({repair.settings.method})"


def _format_change(change: Change) -> str:
    """Returns a count after the repair with its relative change, such as "12 (-40%)"."""
    if not change.before:
        return format_number(change.after)
    sign = "-" if change.after < change.before else "+"
    relative = format_percent(abs(change.after / change.before - 1))
    return f"{format_number(change.after)} ({sign}{relative})"
