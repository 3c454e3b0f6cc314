"""The part of a report that shows the repairs made from a campaign or a study."""

import math
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.repair import Change, Repair
from policyfuzz_services.metrics.store.job_results import stored_repairs
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import counted, number
from policyfuzz_services.reporting.tables import Cell, Table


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
        f"{counted(tests, 'test')} for each cell. Columns are the strategies that fuzz."
    )
    return Table(name, f"{_title(repair)}: fuzzed again", ["Crashes of", *first], rows, note)


def _title(repair: Repair) -> str:
    file = Path(repair.agents[0].file)
    several = len(repair.agents) - repair.settings.control > 1
    return f"{(file.parent if several else file).name} ({repair.settings.method})"


def _counts(unique: Change, distinct: Change) -> str:
    return f"{number(unique.before)} / {number(distinct.before)}"


def _cut(change: Change) -> str:
    return number(change.after) + (f" ({-change.cut:+.1%})" if change.before else "")
