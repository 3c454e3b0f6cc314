"""A campaign's summary for people: live while it runs, and at its end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from policyfuzz.cli.command import BROKEN, GATE_FAILED, INTERRUPTED, WRONG_INPUT, Output
from policyfuzz.cli.progress import progress_bar
from policyfuzz_services.reporting import summary_text
from policyfuzz_services.reporting.phrases import shell_quote

if TYPE_CHECKING:
    from policyfuzz_services.domain.gates import CrashGate, Gate
    from policyfuzz_services.domain.notices.notice import Notice
    from policyfuzz_services.domain.summary import Summary


@dataclass(frozen=True)
class GateFlags:
    """What the command line asks of a search's gate."""

    fail_on: "CrashGate | None" = None
    accept: Sequence[str] = ()

    def with_waivers(self, notices: "list[Notice]") -> "list[Notice]":
        """Returns the notices with these waivers added to those that they have."""
        from policyfuzz_services.domain.gates import apply_waivers

        stored = (notice.code for notice in notices if notice.accepted)
        return apply_waivers(notices, [*stored, *self.accept])

    def applied_to(self, summary: "Summary") -> "Summary":
        summary = summary.under_gate() if self.fail_on else summary
        return summary.replace(notices=self.with_waivers(summary.notices))

    def gate_of(self, summary: "Summary") -> "Gate | None":
        return self.applied_to(summary).gate(self.fail_on) if self.fail_on else None


NO_GATE = GateFlags()


@contextmanager
def live_progress() -> Iterator[Callable[["Summary"], None]]:
    with progress_bar() as show:
        yield lambda now: show(progress_text(now), now.progress) if now.active else None


def progress_text(summary: "Summary") -> str:
    if not summary.tests:
        return "queued" if summary.status == "queued" else "starting"
    left = timedelta(seconds=round(summary.seconds * (1 / summary.progress - 1)))
    return (
        f"{summary.tests:,} tests, {summary.tests / summary.seconds:,.0f}/s, "
        f"{summary.crashes:,} crashes, {left} left"
    )


def exit_status(summary: "Summary", gate: GateFlags = NO_GATE) -> int:
    if summary.status == "failed":
        return WRONG_INPUT if summary.reason == "setup" else BROKEN
    if summary.status == "interrupted":
        return INTERRUPTED if summary.reason == "cancelled" else BROKEN
    if summary.errors:
        return BROKEN
    return gate_status(gate.gate_of(summary))


def gate_status(gate: "Gate | None") -> int:
    return 0 if gate in (None, "pass") else GATE_FAILED


def of_directory(
    summary: "Summary", path: Path, status: int = 0, gate: GateFlags = NO_GATE
) -> Output:
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    spec = CampaignDirectory(path).manifest.spec
    if summary.status in ("interrupted", "failed"):
        step = f"resume {shell_quote(path)}"
    elif summary.crashes:
        step = f"replay {shell_quote(path)} --video crash.gif"
        step += " --plot crash.png" * spec.env.has_scenario
    else:
        step = f"export {shell_quote(path)} --out tests.csv"
    if not step.startswith("export") and spec.names_code:
        step += " --trust-code"
    return _output(
        summary, gate, step, status, {"directory": str(path)}, f"saved in  {shell_quote(path)}"
    )


def of_server(
    summary: "Summary", server: str, status: int = 0, gate: GateFlags = NO_GATE
) -> Output:
    verb = "watch" if summary.active else "download" if summary.status == "finished" else "resume"
    step = f"{verb} {shell_quote(summary.id)} --server {shell_quote(server)}"
    return _output(summary, gate, step, status, {}, f"id        {summary.id}")


def _output(
    summary: "Summary", gate: GateFlags, step: str, status: int, more: dict[str, str], place: str
) -> Output:
    from policyfuzz_services.reporting import notice_text
    from policyfuzz_services.reporting.summary_text import search_gate_sentence

    summary = gate.applied_to(summary)
    reason = "" if summary.reason in ("", "budget", "failure") else f" ({summary.reason})"
    speed = f", {summary.tests / summary.seconds:,.0f} a second" if summary.seconds else ""
    others = {"stopped": summary.stopped, "invalid": summary.invalid, "errors": summary.errors}
    verdicts = {
        "valid": summary.valid,
        "unconfirmed": summary.unconfirmed,
        "unchecked": summary.crashes - summary.valid - summary.unconfirmed,
    }
    searched = {
        "new kind": (ago := summary_text.format_last_new_kind(summary)) and f"the last came {ago}",
        "margins": (least := summary_text.format_least_margins(summary)) and f"down to: {least}",
    }
    lines = [
        f"{summary.strategy} on {summary.env}: {summary.status}{reason}",
        f"  tests     {summary.tests:,} in {summary.seconds:,.1f} s{speed}{_listed(others)}",
        f"  crashes   {summary.crashes:,}{_listed(verdicts)}",
        *(f"  broken    {name}: {count:,}" for name, count in summary.broken.items()),
        f"  unique    {summary.unique_crashes:,} cases, "
        f"{summary.distinct_crashes:,} distinct trajectories",
        *(f"  {label:<10}{text}" for label, text in searched.items() if text),
        f"  digest    {summary.digest[:16] or '-'}",
        f"  {place}",
    ]
    if summary.crashes and summary.strategy != "random":
        lines.append("The search seeks crashes out; for a failure rate, use policyfuzz estimate.")
    lines += notice_text.lines(summary.notices)
    document = summary.model_dump() | more
    if gate.fail_on:
        lines.append(search_gate_sentence(summary, gate.fail_on))
        document["gate"] = gate.gate_of(summary)
    lines.append(f"Next: policyfuzz {step}")
    return Output(document, "\n".join(lines), status)


def _listed(counts: dict[str, int]) -> str:
    parts = [f"{count:,} {name}" for name, count in counts.items() if count]
    return f" ({', '.join(parts)})" if parts else ""
