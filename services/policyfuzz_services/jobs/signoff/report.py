"""A sign-off and its gate in words: for the terminal, and in JUnit."""

from pathlib import Path

from policyfuzz_services.jobs.envelope import report as envelope_report
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.estimate.report import rate_gate_reason, rate_gate_suites, rate_text
from policyfuzz_services.jobs.joints.report import joint_command_lines
from policyfuzz_services.jobs.signoff.models import Decision, Signoff
from policyfuzz_services.jobs.triage.models import Mode
from policyfuzz_services.jobs.triage.report import mode_heading
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.notice_text import crash_gate_reason, gate_sentence
from policyfuzz_services.reporting.phrases import format_count, shell_quote

_MAX_MODE_CHARACTERS = 450


def format_signoff(signoff: Signoff) -> list[str]:
    """Returns the lines that the terminal shows of a sign-off, which its report opens with too."""
    lines = [*signoff.report.finding, ""]
    if len(rates := CrashWords(signoff.estimate.endings).labelled(signoff.estimate.rates)) > 1:
        lines += [*(f"  {name}: {rate_text(rate)}" for name, rate in rates.items()), ""]
    if envelope := signoff.envelope:
        if not envelope.screening:
            lines.append(envelope_report.envelope_summary(envelope)[0])
        lines += envelope_report.limit_lines(envelope)
        lines += [*envelope_report.mildest_sentences(envelope), ""]
    if signoff.triage.modes:
        lines += [*map(_mode_line, signoff.triage.modes), ""]
    if commands := joint_command_lines(signoff.joints, shell_quote(Path(signoff.directory))):
        lines += [*commands, ""]
    stages = [
        f"{stage} {format_count(spent.episodes, 'test')} in {spent.seconds:,.0f} s"
        for stage, spent in signoff.spent.items()
    ]
    lines += [*notice_text.format_notices(signoff.notices), f"Spent: {', '.join(stages)}."]
    lines.append(f"Report: {shell_quote(Path(signoff.report.file))}")
    if signoff.gate:
        # Once more, since a terminal shows the end.
        lines.append(signoff_gate_sentence(signoff, signoff.estimate))
    return lines


def _mode_line(mode: Mode) -> str:
    """Returns a mode's heading, without an example that is too long for a terminal."""
    if len(heading := mode_heading(mode)) <= _MAX_MODE_CHARACTERS:
        return heading
    start = heading.partition("; ")[0]
    count = format_count(len(mode.example.off_nominal), "coordinate")
    return f"{start}; its mildest example, in the report, has {count} off nominal."


def signoff_gate_sentence(decision: Decision, estimate: Estimate) -> str:
    """Returns the verdict, with the reason of each part of the gate that has decided it."""
    assert decision.evidence
    reasons = []
    if estimate.evidence == decision.evidence:
        reasons.append(rate_gate_reason(estimate, is_stage=True))
    if decision.fail_on and decision.crash_evidence == decision.evidence:
        reasons.append(crash_gate_reason(decision.evidence, decision.fail_on))
    return gate_sentence(decision.evidence, ", and ".join(reasons), decision.notices)


def signoff_suites(decision: Decision, estimate: Estimate) -> dict[str, list[JunitCase]]:
    """Returns the JUnit suites of a sign-off that has a gate."""
    assert decision.evidence and decision.gate
    sentence = signoff_gate_sentence(decision, estimate)
    return rate_gate_suites(decision.gate, decision.evidence, sentence, estimate, decision.notices)
