"""The failure modes as a section of a campaign's report, from the stored triage alone."""

import base64
from collections.abc import Callable
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.triage import Mode, Triage
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import TriageFolder
from policyfuzz_services.reporting import triage_text
from policyfuzz_services.reporting.canvas import Plot
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.reporting.tables import Cell, Table

_TITLE = "Failure modes"
_CAPTIONS = {
    "gif": "The last seconds of the example.",
    "png": "The last steps of this mode's crashes in blue, and of the others' in grey.",
}


def triage_section(folder: Path) -> Section | None:
    """`folder` is the campaign's directory. Returns None if no modes are stored in it."""
    directory, stored = CampaignDirectory(folder), TriageFolder(folder)
    try:
        if (triage := stored.read()) is None or not triage.modes:
            return None
        triage = triage_text.with_commands(triage, "DIR", directory.manifest.spec.names_code)
        return modes_section(triage, directory.summary().tests, stored.picture)
    except SetupError as error:
        # The rest of the report does not depend on the triage.
        return Section(_TITLE, [str(error)])


def modes_section(triage: Triage, tests: int, picture: Callable[[str], bytes]) -> Section:
    """`tests` is how many the campaign has by now."""
    blocks: list[Block] = [" ".join(triage_text.summary(triage))]
    if tests != triage.tests:
        blocks.append(
            f"The triage covers the first {counted(triage.tests, 'test')}, and the campaign has "
            "gone on since; run policyfuzz triage again."
        )
    blocks += [_overview(triage)] if triage.modes else []
    for mode in triage.modes:
        facts = triage_text.facts(mode, triage)
        caption = _CAPTIONS[mode.picture.rpartition(".")[2]]
        blocks.append(Plot(triage_text.heading(mode), caption, _source(picture, mode.picture)))
        if mode.plot:
            caption = "The example over time. Disturbances are shaded, and bounds dashed."
            blocks.append(
                Plot(f"Mode {mode.number}: signals", caption, _source(picture, mode.plot))
            )
        title = f"Mode {mode.number} in figures"
        blocks.append(Table(f"mode-{mode.number}", title, ["What", "Found"], list(facts.items())))
    return Section(_TITLE, [*blocks, *triage_text.closing(triage)])


def _source(picture: Callable[[str], bytes], name: str) -> str:
    encoded = base64.b64encode(picture(name)).decode()
    return f"data:image/{name.rpartition('.')[2]};base64,{encoded}"


def _overview(triage: Triage) -> Table:
    columns = ["Mode", "Failure", "Rule", "Distinct crashes", "Random cases (%)"]
    columns += ["Any crash under the rule (%)", "Sturdiness (%)"]
    note = (
        "Modes are ranked by the share of random cases that end in them, times their sturdiness. "
        "Those without a rule follow, and then those that the validator shares. Under a rule all "
        "other coordinates are random, so it may hold values that are tolerated alone."
    )
    return Table("modes", "The modes", columns, [_row(mode) for mode in triage.modes], note)


def _row(mode: Mode) -> list[Cell]:
    under_rule = mode.confirmed.crashes.rate if mode.confirmed else None
    return [
        str(mode.number),
        triage_text.failure_text(mode),
        triage_text.rule_text(mode),
        mode.distinct_crashes,
        100 * mode.rate,
        float("nan") if under_rule is None else 100 * under_rule,
        100 * mode.sturdiness.rate,
    ]
