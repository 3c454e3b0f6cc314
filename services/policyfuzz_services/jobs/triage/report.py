"""The failure modes as a section of a campaign's report, from the stored triage alone.

A triage in sentences, the same for the terminal and the report.
"""

import base64
from collections.abc import Callable
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage.models import (
    ExampleReplay,
    Mode,
    Triage,
    TriageFolder,
    Trigger,
)
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.page import Block, Plot, Section
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_number,
    join_words,
    shell_quote,
    written_file_lines,
)
from policyfuzz_services.reporting.tables import Cell, Table

_NAMED = 5
_NEARLY_ALWAYS = 0.9


def percent(rate: float) -> str:
    return f"{100 * rate:.0f}%" if rate >= 0.1 else f"{100 * rate:.2g}%"


def measured(share: Share) -> str:
    """A rate with its counts and its interval."""
    if not share.of:
        return "not measured"
    low, high = share.interval
    counts = f"{share.count:,} of {share.of:,}"
    return f"{percent(share.rate)} ({counts}; {percent(low)} to {percent(high)})"


def with_replay_commands(triage: Triage, campaign: str, names_code: bool) -> Triage:
    """`campaign` is how a command names it, as typed."""
    trust = " --trust-code" * names_code
    modes = [
        mode.replace(replay=f"policyfuzz triage {campaign} --replay {mode.number}{trust}")
        for mode in triage.modes
    ]
    return triage.replace(modes=modes, campaign_arguments=campaign)


def summary_sentences(triage: Triage) -> list[str]:
    if not triage.modes:
        return [f"Among {format_count(triage.tests, 'test')} there is no crash."]
    ranked = ", the one most worth fixing first" * (len(triage.modes) > 1)
    crashes = format_count(triage.unique_crashes + triage.shared_crashes, "unique crash")
    sentences = [f"{format_count(len(triage.modes), 'failure mode')} in {crashes}{ranked}."]
    if left := triage.unexplained:
        sentences.append(
            f"The rules leave {percent(left.rate)} of the crashes unexplained "
            f"({left.count:,} of {left.of:,})."
        )
    sentences.append(
        f"The base rate, of crashes on fresh random cases, is {measured(triage.base)}."
    )
    if triage.grouped < triage.unique_crashes:
        sentences.append(f"The modes' counts are estimated from {triage.grouped:,} of the crashes.")
    return sentences


def mode_heading(mode: Mode) -> str:
    return f"Mode {mode.number}{' (shared)' * mode.shared}: {sentence(mode)}"


def sentence(mode: Mode) -> str:
    example = mode.example
    fails = f"It {_failure(mode)}"
    if trigger := mode.confirmed:
        cause = f"{fails}{_how_often(trigger)} when {trigger.rule.in_words()}"
    else:
        cause = f"{fails}, and no cause was found"
    too = "; the validator does not succeed either" * mode.shared
    return f"{cause}{too}; mildest example: {example.brief or example.text}."


def _failure(mode: Mode) -> str:
    return (
        f"breaks {mode.requirement}" if mode.requirement else "falls" if mode.falls else "crashes"
    )


def _how_often(trigger: Trigger) -> str:
    rate = trigger.same_mode.rate
    return f" in {percent(rate)} of cases" if rate < _NEARLY_ALWAYS else ""


def failure_text(mode: Mode) -> str:
    return _failure(mode) + " (shared with the validator)" * mode.shared


def rule_text(mode: Mode) -> str:
    return mode.confirmed.text if mode.confirmed else "no rule over the inputs found"


def facts(mode: Mode, triage: Triage) -> dict[str, str]:
    traits = [
        f"{t.label} at {format_number(t.mean)} (ordinarily {format_number(t.ordinary)})"
        for t in mode.traits
    ]
    frequency = f"about {percent(mode.rate)} of random cases end this way"
    if not mode.rate:
        frequency = f"none of {format_count(mode.base.of, 'random case')} ends this way"
    found = {
        "Crashes": f"{mode.unique_crashes:,} unique, {mode.distinct_crashes:,} distinct; "
        + frequency,
        "Ending": f"typically at step {mode.steps:,}"
        + f", with {join_words(traits)}" * bool(traits),
    }
    if broken := mode.example.broken:
        found["Broken"] = f"{join_words(broken)}, in the example"
    if not (trigger := mode.confirmed):
        doubted = mode.trigger and f"{mode.trigger.text} (not confirmed on fresh cases)"
        found["Rule"] = doubted or rule_text(mode)
    else:
        against = percent(mode.base.rate)
        if trigger.elsewhere:
            against = f"{measured(trigger.elsewhere)} outside the rules"
        breadth = percent(trigger.breadth.rate)
        if not trigger.breadth.count:
            breadth = f"none of {trigger.breadth.of:,}"
        found |= {
            "Rule": f"holds for {percent(trigger.covers.rate)} of these crashes and {breadth}"
            f"{' of' * bool(trigger.breadth.count)} random inputs",
            "Any crash": f"{measured(trigger.crashes)} on fresh cases under the rule, against a "
            f"base rate of {percent(triage.base.rate)}",
            "This mode": f"{measured(trigger.same_mode)} under the rule, against {against}",
        }
    sturdy = mode.sturdiness
    return found | {
        "Sturdiness": f"{percent(sturdy.rate)} ({sturdy.count:,} of {format_count(sturdy.of, 'rerun')} "
        f"with action noise of {triage.noise:g} still crash)",
        "Example": f"{mode.example.text} ({mode.example.verdict})",
        "Shrunk": _shrunk(mode) if triage.nominal else f"no; it is test {mode.example.test}",
        "Replay": mode.replay,
    }


def _shrunk(mode: Mode) -> str:
    example = mode.example
    left = example.off_nominal
    if not left:
        return f"from test {example.test} to the nominal input itself"
    names = join_words(left) if len(left) <= _NAMED else format_count(len(left), "coordinate")
    return (
        f"from test {example.test}, which was off the nominal input in "
        f"{format_count(example.off_nominal_before, 'coordinate')}; this is off in {names}"
    )


def closing(triage: Triage) -> list[str]:
    return [f"The nominal input: {triage.nominal}."] * bool(triage.nominal) + notice_text.lines(
        triage.notices
    )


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
        triage = with_replay_commands(triage, "DIR", directory.manifest.spec.names_code)
        return modes_section(triage, directory.summary().tests, stored.picture)
    except SetupError as error:
        # The rest of the report does not depend on the triage.
        return Section(_TITLE, [str(error)])


def modes_section(triage: Triage, tests: int, picture: Callable[[str], bytes]) -> Section:
    """`tests` is how many the campaign has by now."""
    blocks: list[Block] = [" ".join(summary_sentences(triage))]
    if tests != triage.tests:
        blocks.append(
            f"The triage covers the first {format_count(triage.tests, 'test')}, and the campaign has "
            "gone on since; run policyfuzz triage again."
        )
    blocks += [_overview(triage)] if triage.modes else []
    for mode in triage.modes:
        mode_facts = facts(mode, triage)
        caption = _CAPTIONS[mode.picture.rpartition(".")[2]]
        blocks.append(Plot(mode_heading(mode), caption, _source(picture, mode.picture)))
        if mode.plot:
            caption = "The example over time. Disturbances are shaded, and bounds dashed."
            blocks.append(
                Plot(f"Mode {mode.number}: signals", caption, _source(picture, mode.plot))
            )
        title = f"Mode {mode.number} in figures"
        blocks.append(
            Table(f"mode-{mode.number}", title, ["What", "Found"], list(mode_facts.items()))
        )
    return Section(_TITLE, [*blocks, *closing(triage)])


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
        failure_text(mode),
        rule_text(mode),
        mode.distinct_crashes,
        100 * mode.rate,
        float("nan") if under_rule is None else 100 * under_rule,
        100 * mode.sturdiness.rate,
    ]


def triage_lines(found: Triage) -> list[str]:
    from policyfuzz_services.jobs.triage import report as triage_text

    lines = triage_text.summary_sentences(found)
    if not found.modes:
        return [*lines, *notice_text.lines(found.notices)]
    folder = Path(found.folder)
    for mode in found.modes:
        facts = triage_text.facts(mode, found) | {"Picture": shell_quote(folder / mode.picture)}
        facts |= {"Plot": shell_quote(folder / mode.plot)} if mode.plot else {}
        lines += ["", triage_text.mode_heading(mode), *(f"  {k:<11} {v}" for k, v in facts.items())]
    lines += ["", *triage_text.closing(found)]
    return [*lines, f"Next: policyfuzz report {found.campaign_arguments}"]


def example_replay_lines(done: ExampleReplay) -> list[str]:
    verdict = f" ({done.verdict})" if done.verdict else ""
    likeness = "identical to" if done.identical else "different from"
    return [
        f"Mode {done.mode}: {done.case}",
        f"{done.outcome.capitalize()}{verdict} at step {done.steps:,}, {likeness} the triage's.",
        *written_file_lines(done.video),
        *written_file_lines(done.plot),
        *notice_text.lines(done.notices),
    ]
