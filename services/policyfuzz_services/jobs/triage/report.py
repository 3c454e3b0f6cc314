"""A triage as text for a terminal, and as a section of a campaign's report."""

import base64
import functools
import math
from collections.abc import Callable
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import FALL, ending_verb
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage import models
from policyfuzz_services.jobs.triage.models import Example, ExampleReplay, Mode, Triage
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.page import Block, Plot, Section, SectionSource
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_number,
    join_words,
    shell_quote,
    written_file_lines,
)
from policyfuzz_services.reporting.tables import (
    LONGEST_UNFOLDED,
    Abridged,
    Cell,
    Table,
    fold_if_long,
)

_TITLE = "Failure modes"
_CAPTIONS = {
    "gif": "The last seconds of the example.",
    "png": "The last steps of this mode's crashes in blue, and of the others' in grey.",
}
_MOST_NAMED_COORDINATES = 5
_NEARLY_ALWAYS = 0.9


def triage_lines(triage: Triage) -> list[str]:
    """Returns a triage as lines for a terminal: a summary, and the facts of each mode."""
    lines = summary_sentences(triage)
    if not triage.modes:
        return [*lines, *notice_text.format_notices(triage.notices)]
    folder = Path(triage.folder)
    for mode in triage.modes:
        facts = mode_facts(mode, triage) | {"Picture": shell_quote(folder / mode.picture)}
        if mode.plot:
            facts["Plot"] = shell_quote(folder / mode.plot)
        lines += ["", mode_heading(mode), *(f"  {key:<11} {text}" for key, text in facts.items())]
    lines += ["", *_nominal_sentences(triage), *notice_text.format_notices(triage.notices)]
    return [*lines, f"Next: policyfuzz report {triage.campaign_arguments}"]


def example_replay_lines(replay: ExampleReplay) -> list[str]:
    """Returns the replay of a mode's example as lines for a terminal."""
    verdict = f" ({replay.verdict})" if replay.verdict else ""
    outcome = replay.outcome.capitalize() + verdict
    likeness = "identical to" if replay.identical else "different from"
    return [
        f"Mode {replay.mode}: {replay.case}",
        f"{outcome} at step {replay.steps:,}, {likeness} the triage's.",
        *([f"The agent {join_words(replay.failures)}."] if replay.failures else []),
        *written_file_lines(replay.video, replay.plot),
        *notice_text.format_notices(replay.notices),
    ]


def triage_section(source: SectionSource) -> Section | None:
    """Returns the report's section on a campaign's latest triage; None if that has no modes."""
    # Late, since Arrow is slow to import.
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    try:
        if (triage := models.TRIAGES.latest(source.folder)) is None or not triage.modes:
            return None
        directory = CampaignDirectory(source.folder)
        triage = with_replay_commands(triage, "DIR", directory.manifest.spec.names_code)
        read_picture = functools.partial(models.PICTURES.read, source.folder)
        return modes_section(triage, directory.summary().tests, read_picture)
    except SetupError as error:
        # The rest of the report does not depend on the triage.
        return Section(_TITLE, [str(error)])


def modes_section(triage: Triage, tests: int, read_picture: Callable[[str], bytes]) -> Section:
    """Returns a section with a triage's modes. `tests` is how many the campaign has by now."""

    def embed(name: str) -> str:
        """Returns a stored picture as a data: address."""
        encoded = base64.b64encode(read_picture(name)).decode()
        return f"data:image/{name.rpartition('.')[2]};base64,{encoded}"

    blocks: list[Block] = [" ".join(summary_sentences(triage))]
    if tests != triage.tests:
        blocks.append(
            f"The triage covers the first {format_count(triage.tests, 'test')}, and the campaign "
            "has gone on since; run policyfuzz triage again."
        )
    if triage.modes:
        blocks.append(_modes_table(triage))
    for mode in triage.modes:
        caption = _CAPTIONS[mode.picture.rpartition(".")[2]]
        title, is_long = mode_heading(mode), len(mode.example.text) > LONGEST_UNFOLDED
        if is_long:
            example = _example_clause(mode.example)
            title = f"{title.removesuffix(f'; {example}.')}."
            caption += f" {example[0].upper()}{example[1:]}."
        blocks.append(Plot(title, caption, embed(mode.picture)))
        if mode.plot:
            caption = "The example over time. Disturbances are shaded, and bounds dashed."
            # Many disturbances break many checks, and the plot has a panel for each.
            blocks.append(Plot(f"Mode {mode.number}: signals", caption, embed(mode.plot), is_long))
        blocks.append(_facts_table(mode, triage))
    blocks += [fold_if_long("The nominal input", text) for text in _nominal_sentences(triage)]
    return Section(_TITLE, [*blocks, *notice_text.format_notices(triage.notices)])


def with_replay_commands(triage: Triage, campaign: str, names_code: bool) -> Triage:
    """Returns a triage with the command that replays each mode's example.

    Args:
        campaign: The arguments by which a command names the campaign, as they are typed.
        names_code: Whether the campaign runs the user's code, which needs `--trust-code`.
    """
    trust = " --trust-code" if names_code else ""
    modes = [
        mode.replace(replay=f"policyfuzz triage {campaign} --replay {mode.number}{trust}")
        for mode in triage.modes
    ]
    return triage.replace(modes=modes, campaign_arguments=campaign)


def summary_sentences(triage: Triage) -> list[str]:
    """Returns a triage's totals in sentences: its modes, what they leave, and the base rate."""
    if not triage.modes:
        return [f"Among {format_count(triage.tests, 'test')} there is no crash."]
    ranked = ", the one most worth fixing first" if len(triage.modes) > 1 else ""
    crashes = format_count(triage.unique_crashes + triage.shared_crashes, "unique crash")
    sentences = [f"{format_count(len(triage.modes), 'failure mode')} in {crashes}{ranked}."]
    if unexplained := triage.unexplained:
        sentences.append(
            f"The rules leave {format_percent(unexplained.rate)} of the crashes unexplained "
            f"({unexplained.count:,} of {unexplained.of:,})."
        )
    base_rate = _format_share(triage.base)
    sentences.append(f"The base rate, of crashes on fresh random cases, is {base_rate}.")
    if triage.grouped < triage.unique_crashes:
        sentences.append(f"The modes' counts are estimated from {triage.grouped:,} of the crashes.")
    return sentences


def mode_heading(mode: Mode) -> str:
    """Returns a mode's number and its sentence, such as "Mode 1: It falls when ..."."""
    shared = " (shared)" if mode.shared else ""
    return f"Mode {mode.number}{shared}: {mode_sentence(mode)}"


def mode_sentence(mode: Mode) -> str:
    """Returns one sentence on a mode: what fails, when, and its mildest example."""
    sentence = f"It {_failure_verb(mode)}"
    if trigger := mode.confirmed:
        if trigger.same_mode.rate < _NEARLY_ALWAYS:
            sentence += f" in {format_percent(trigger.same_mode.rate)} of cases"
        sentence += f" when {trigger.rule.in_words()}"
    else:
        sentence += ", and no cause was found"
    if mode.shared:
        sentence += "; the validator does not succeed either"
    return f"{sentence}; {_example_clause(mode.example)}."


def _example_clause(example: Example) -> str:
    """Returns the end of a mode's sentence, which gives its mildest example."""
    case = example.brief or example.text
    if example.events:
        verb = "needs" if example.needs_each_event else "has"
        return f"the mildest example {verb} {example.events}: {case}"
    return f"mildest example: {case}"


def rule_text(mode: Mode) -> str:
    """Returns a mode's confirmed rule as text, or the words that it has none."""
    return mode.confirmed.text if mode.confirmed else "no rule over the inputs found"


def mode_facts(mode: Mode, triage: Triage) -> dict[str, str]:
    """Returns the facts that are listed under a mode's heading, each by its label."""
    frequency = f"about {format_percent(mode.rate)} of random cases end this way"
    if not mode.rate:
        frequency = f"none of {format_count(mode.base.of, 'random case')} ends this way"
    counts = f"{mode.unique_crashes:,} unique, {mode.distinct_crashes:,} distinct"
    facts = {"Crashes": f"{counts}; {frequency}", "Ending": f"typically at step {mode.steps:,}"}
    if mode.traits:
        traits = [
            f"{t.label} at {format_number(t.mean)} (ordinarily {format_number(t.ordinary)})"
            for t in mode.traits
        ]
        facts["Ending"] += f", with {join_words(traits)}"
    if broken := mode.example.broken:
        facts["Broken"] = f"{join_words(broken)}, in the example"
    sturdiness, example = mode.sturdiness, mode.example
    reruns = format_count(sturdiness.of, "rerun")
    return {
        **facts,
        **_rule_facts(mode, triage),
        "Sturdiness": f"{format_percent(sturdiness.rate)} ({sturdiness.count:,} of {reruns} "
        f"with action noise of {triage.noise:g} still crash)",
        "Example": f"{example.text} ({example.verdict})",
        "Shrunk": _shrinking_text(example) if triage.nominal else f"no; it is test {example.test}",
        "Replay": mode.replay,
    }


def _rule_facts(mode: Mode, triage: Triage) -> dict[str, str]:
    """Returns, by label, what a mode's rule covers and how often fresh cases fail under it."""
    if not (trigger := mode.confirmed):
        if mode.trigger:
            return {"Rule": f"{mode.trigger.text} (not confirmed on fresh cases)"}
        return {"Rule": rule_text(mode)}
    against = format_percent(mode.base.rate)
    if trigger.elsewhere:
        against = f"{_format_share(trigger.elsewhere)} outside the rules"
    breadth = f"{format_percent(trigger.breadth.rate)} of"
    if not trigger.breadth.count:
        breadth = f"none of {trigger.breadth.of:,}"
    return {
        **({"Conditions": trigger.text} if trigger.rule.is_long else {}),
        "Rule": f"holds for {format_percent(trigger.covers.rate)} of these crashes and {breadth} "
        "random inputs",
        "Any crash": f"{_format_share(trigger.crashes)} on fresh cases under the rule, against a "
        f"base rate of {format_percent(triage.base.rate)}",
        "This mode": f"{_format_share(trigger.same_mode)} under the rule, against {against}",
    }


def _shrinking_text(example: Example) -> str:
    """Returns which test an example was shrunk from, and where it is still off nominal."""
    if not (names := example.off_nominal):
        return f"from test {example.test} to the nominal input itself"
    remaining = join_words(names)
    if len(names) > _MOST_NAMED_COORDINATES:
        remaining = format_count(len(names), "coordinate")
    return (
        f"from test {example.test}, which was off the nominal input in "
        f"{format_count(example.off_nominal_before, 'coordinate')}; this is off in {remaining}"
    )


def _failure_verb(mode: Mode) -> str:
    """Returns what the agent does in a mode, such as "falls", "crashes" or "breaks upright"."""
    if mode.requirement:
        return f"breaks {mode.requirement}"
    ending = FALL if mode.falls else mode.ending
    return ending_verb(ending) if ending else "crashes"


def _format_share(share: Share) -> str:
    """Returns a rate as a percentage, with its counts and its 95% interval."""
    if not share.of:
        return "not measured"
    low, high = map(format_percent, share.interval)
    return f"{format_percent(share.rate)} ({share.count:,} of {share.of:,}; {low} to {high})"


def _nominal_sentences(triage: Triage) -> list[str]:
    """Returns a sentence with the nominal input, if there is one."""
    return [f"The nominal input: {triage.nominal}."] if triage.nominal else []


def _rule_cell(mode: Mode) -> Cell:
    """Returns a mode's rule as a table's cell, which folds one with many conditions."""
    if (trigger := mode.confirmed) and trigger.rule.is_long:
        return Abridged(trigger.rule.in_words(), trigger.text)
    return rule_text(mode)


def _facts_table(mode: Mode, triage: Triage) -> Table:
    """Returns the table of a mode's facts, with a long rule and a long example folded."""
    facts = mode_facts(mode, triage)
    cells: dict[str, Cell] = {**facts}
    cells["Example"] = fold_if_long(mode.example.brief or "The whole case", facts["Example"])
    cells["Rule"] = fold_if_long("A long rule, not confirmed on fresh cases", facts["Rule"])
    if "Conditions" in facts:
        cells["Conditions"] = _rule_cell(mode)
    title = f"Mode {mode.number} in figures"
    return Table(f"mode-{mode.number}", title, ["What", "Found"], list(cells.items()))


def _modes_table(triage: Triage) -> Table:
    """Returns the overview with one row for each mode."""
    columns = ["Mode", "Failure", "Rule", "Distinct crashes", "Random cases (%)"]
    columns += ["Any crash under the rule (%)", "Sturdiness (%)"]
    rows: list[list[Cell]] = [
        [
            str(mode.number),
            _failure_verb(mode) + (" (shared with the validator)" if mode.shared else ""),
            _rule_cell(mode),
            mode.distinct_crashes,
            100 * mode.rate,
            100 * mode.confirmed.crashes.rate if mode.confirmed else math.nan,
            100 * mode.sturdiness.rate,
        ]
        for mode in triage.modes
    ]
    note = (
        "Modes are ranked by the share of random cases that end in them, times their sturdiness. "
        "Those without a rule follow, and then those that the validator shares. Under a rule all "
        "other coordinates are random, so it may hold values that are tolerated alone."
    )
    return Table("modes", "The modes", columns, rows, note)
