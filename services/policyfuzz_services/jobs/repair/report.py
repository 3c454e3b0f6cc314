"""The part of a report that shows the repairs made from a campaign or a study.

What a repair showed, in plain sentences.
"""

import math
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.regress.report import describe_checks
from policyfuzz_services.jobs.repair.models import (
    CONTROL,
    RETURN_TOLERANCE,
    SIGNIFICANCE,
    Change,
    Repair,
    RepairedAgent,
    keeps_return,
    stored_repairs,
)
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import format_count, format_number, written_file_lines
from policyfuzz_services.reporting.tables import Cell, Table


def finding(repair: Repair) -> list[str]:
    repaired = [agent for agent in repair.agents if agent.source != CONTROL]
    if len(repaired) == 1:
        (agent,) = repaired
        sentences = [_verdict(agent), *_details(agent, repair)]
    else:
        agent = min(repaired, key=lambda each: (not each.better, each.failures.after))
        better = sum(each.better for each in repaired)
        sentences = [
            f"{better} of {len(repaired)} repairs made the agent better.",
            f"With the crashes of {agent.source}, which did best, it {_failures(agent)}.",
        ]
    for control in (each for each in repair.agents if each.source == CONTROL):
        sentences.append(f"The control, trained without the crashes, {_failures(control)}.")
    return [*sentences, *notice_text.lines(repair.notices)]


def _verdict(agent: RepairedAgent) -> str:
    failures, returns = agent.failures, agent.mean_return
    if agent.better:
        opening = "The agent got better"
    elif failures.p_worse < SIGNIFICANCE:
        opening = "The agent got worse"
    elif agent.worse_on:
        opening = f"The agent got worse on {describe_checks(agent.worse_on)}"
    elif not keeps_return(returns.before, returns.after):
        opening = (
            f"The agent did not get better, and lost over {RETURN_TOLERANCE:.0%} of its return"
        )
    else:
        opening = "The agent did not get measurably better"
    return f"{opening}: it {_failures(agent)}."


def _failures(agent: RepairedAgent) -> str:
    paired = agent.failures
    chance = paired.p_worse if paired.broken > paired.fixed else paired.p_better
    return (
        f"fails on {paired.after / paired.cases:.2%} of {format_count(paired.cases, 'held-out case')}, "
        f"against {paired.before / paired.cases:.2%} before ({paired.fixed:,} fixed, "
        f"{paired.broken:,} newly broken; p = {chance:.2g})"
    )


def _details(agent: RepairedAgent, repair: Repair) -> list[str]:
    returns = agent.mean_return
    sentences = [
        f"Its mean return went from {format_number(returns.before)} to {format_number(returns.after)}."
    ]
    if not agent.better and not agent.failures.before:
        sentences.append("The original passes every held-out case; raise --held-out to see a gain.")
    for strategy, fuzzed in agent.fuzzed.items():
        distinct = fuzzed.distinct_crashes
        sentences.append(
            f"A new {strategy} campaign of {format_count(fuzzed.tests, 'test')} finds "
            f"{format_count(distinct.after, 'distinct crash')}, against {format_number(distinct.before)}."
        )
    if agent.action_shift is not None:
        measure = "of its choices changed" if repair.discrete_actions else "of their range"
        subject = "" if repair.discrete_actions else "its actions moved by "
        scale = repair.validator_shift
        beside = "" if scale is None else f"; the validator's differ by {scale:.1%}"
        sentences.append(
            f"On passing episodes {subject}{agent.action_shift:.1%} {measure}{beside}."
        )
    return sentences


def repair_section(folder: Path) -> Section | None:
    try:
        repairs = stored_repairs(folder)
    except SetupError as error:
        # The rest of the report is still worth having.
        return Section("Repair", [str(error)])
    if not repairs:
        return None
    blocks: list[Block | None] = [
        f"{_title(repair)}. {' '.join(repair.finding)}" for repair in repairs
    ]
    matrices = [matrix(repair, f"repair-{n}-fuzzed") for n, repair in enumerate(repairs, 1)]
    return Section("Repair", [*blocks, held_out_table(repairs), *matrices])


def held_out_table(repairs: list[Repair]) -> Table:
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


def matrix(repair: Repair, name: str) -> Table | None:
    """Rows supply the crashes, and columns fuzz the repaired agent."""
    if not (first := repair.agents[0].fuzzed):
        return None
    rows: list[list[Cell]] = [
        [
            "(before repair)",
            *(_counts(f.unique_crashes, f.distinct_crashes) for f in first.values()),
        ]
    ]
    for agent in repair.agents:
        fuzzed = agent.fuzzed.values()
        cells = (f"{_cut(f.unique_crashes)} / {_cut(f.distinct_crashes)}" for f in fuzzed)
        rows.append([agent.source, *cells])
    tests = next(iter(first.values())).tests
    note = (
        f"Unique / distinct crashes, and their change, in one new campaign of "
        f"{format_count(tests, 'test')} for each cell. Columns are the strategies that fuzz."
    )
    return Table(name, f"{_title(repair)}: fuzzed again", ["Crashes of", *first], rows, note)


def _title(repair: Repair) -> str:
    file = Path(repair.agents[0].file)
    several = len(repair.agents) - repair.settings.control > 1
    return f"{(file.parent if several else file).name} ({repair.settings.method})"


def _counts(unique: Change, distinct: Change) -> str:
    return f"{format_number(unique.before)} / {format_number(distinct.before)}"


def _cut(change: Change) -> str:
    return format_number(change.after) + (f" ({-change.cut:+.1%})" if change.before else "")


def repair_lines(done: Repair) -> list[str]:
    from policyfuzz_services.jobs.repair.report import matrix

    lines = list(done.finding)
    if len(done.agents) > 1 and (table := matrix(done, "matrix")):
        lines += ["", table.to_text(), ""]
    return [
        *lines,
        *written_file_lines(*(f for agent in done.agents for f in (agent.file, agent.statistics))),
    ]
