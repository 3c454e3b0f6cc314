"""A sign-off for the terminal: what its report opens with."""

from pathlib import Path

from policyfuzz_services.jobs.envelope import report as envelope_text
from policyfuzz_services.jobs.estimate import report as estimate_text
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.estimate.report import rate_gate_reason, rate_gate_suites
from policyfuzz_services.jobs.signoff.models import Decision, Signoff
from policyfuzz_services.jobs.triage import report as triage_text
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.notice_text import crash_gate_reason, gate_sentence
from policyfuzz_services.reporting.phrases import format_count, shell_quote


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
    assert decision.evidence and decision.gate
    sentence = signoff_gate_sentence(decision, estimate)
    return rate_gate_suites(decision.gate, decision.evidence, sentence, estimate, decision.notices)


def signoff_lines(done: Signoff) -> list[str]:
    lines = [*done.report.finding, ""]
    if len(done.estimate.rates) > 1:
        rates = done.estimate.rates.items()
        lines += [*(f"  {name}: {estimate_text.rate_text(rate)}" for name, rate in rates), ""]
    if found := done.envelope:
        table = envelope_text.limits_table(found)
        lines += [envelope_text.envelope_summary(found)[0], table.to_text(), table.note]
        lines += [*envelope_text.mildest_sentences(found), ""]
    lines += [*map(triage_text.mode_heading, done.triage.modes), *[""] * bool(done.triage.modes)]
    spent = [
        f"{stage} {format_count(own.episodes, 'test')} in {own.seconds:,.0f} s"
        for stage, own in done.spent.items()
    ]
    lines += [*notice_text.lines(done.notices), f"Spent: {', '.join(spent)}."]
    lines.append(f"Report: {shell_quote(Path(done.report.file))}")
    # Once more, since a terminal shows the end.
    return [*lines, signoff_gate_sentence(done, done.estimate)] if done.gate else lines


def format_signoff(done: Signoff) -> list[str]:
    from policyfuzz_services.jobs.signoff import report as signoff_text

    return signoff_text.signoff_lines(done)
