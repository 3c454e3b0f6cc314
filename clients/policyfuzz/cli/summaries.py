"""A campaign's summary for people: live while it runs, and at its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from policyfuzz.cli.command import Output
from policyfuzz.cli.progress import progress_bar
from policyfuzz_services.domain.exit_status import NO_GATE, GateFlags
from policyfuzz_services.domain.failures import ending_verb
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.reporting import notice_text, summary_text
from policyfuzz_services.reporting.endings import CrashWords, read_ending_counts
from policyfuzz_services.reporting.motion.counts import read_motion_evidence
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.reporting.summary_text import search_gate_sentence

if TYPE_CHECKING:
    from policyfuzz_services.metrics.store.directory import CampaignDirectory


@contextmanager
def live_progress() -> Iterator[Callable[[Summary], None]]:
    """Yields a function that shows a running campaign's summary as a progress bar."""
    with progress_bar() as show:

        def show_summary(summary: Summary) -> None:
            """Shows a campaign's progress, unless the campaign has ended."""
            if summary.active:
                show(progress_text(summary), summary.progress)

        yield show_summary


def progress_text(summary: Summary) -> str:
    """Returns the line of a progress bar: tests, their rate, crashes and the time left."""
    if not summary.tests:
        return "queued" if summary.status == "queued" else "starting"
    left = timedelta(seconds=round(summary.seconds * (1 / summary.progress - 1)))
    return (
        f"{summary.tests:,} tests, {summary.tests / summary.seconds:,.0f}/s, "
        f"{summary.crashes:,} crashes, {left} left"
    )


def output_for_directory(
    summary: Summary, path: Path, status: int = 0, gate: GateFlags = NO_GATE
) -> Output:
    """Returns the output that summarises a campaign in a local folder."""
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    directory = CampaignDirectory(path)
    spec = directory.manifest.spec
    if summary.status in ("interrupted", "failed"):
        step = f"resume {shell_quote(path)}"
    elif summary.crashes:
        step = f"replay {shell_quote(path)} --video crash.gif"
        if spec.env.has_scenario:
            step += " --plot crash.png"
    else:
        step = f"export {shell_quote(path)} --out tests.csv"
    if not step.startswith("export") and spec.names_code:
        step += " --trust-code"
    place = f"saved in  {shell_quote(path)}"
    return _summary_output(summary, gate, step, status, {"directory": str(path)}, place, directory)


def output_for_server(
    summary: Summary, server: str, status: int = 0, gate: GateFlags = NO_GATE
) -> Output:
    """Returns the output that summarises a campaign on a server."""
    step = next_server_command(summary, server)
    return _summary_output(summary, gate, step, status, {}, f"id        {summary.id}")


def next_server_command(summary: Summary | JobSummary, server: str) -> str:
    """Returns the command, without `policyfuzz`, that takes a served campaign or job further."""
    verb = "watch" if summary.active else {"finished": "download"}.get(summary.status, "resume")
    return f"{verb} {shell_quote(summary.id)} --server {shell_quote(server)}"


def _summary_output(
    summary: Summary,
    gate: GateFlags,
    step: str,
    status: int,
    more: dict[str, str],
    place: str,
    directory: "CampaignDirectory | None" = None,
) -> Output:
    """Returns a campaign's summary as text and as JSON.

    `place` is the line that says where it is, `more` are further JSON fields, and `step` is the
    command to suggest. A local `directory` also tells how and where a robot failed.
    """
    words = CrashWords.of(directory.manifest) if directory else CrashWords(None)
    ended = read_ending_counts(directory) if directory else {}
    summary = gate.apply_to(summary)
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
        "margins": (least := summary_text.format_least_margins(summary, words))
        and f"down to: {least}",
    }
    lines = [
        f"{summary.strategy} on {summary.env}: {summary.status}{reason}",
        f"  tests     {summary.tests:,} in {summary.seconds:,.1f} s{speed}{_count_list(others)}",
        f"  crashes   {summary.crashes:,}{_count_list(verdicts)}",
        *(f"  ended     {ending_verb(name)}: {count:,}" for name, count in ended.items()),
        *(f"  broken    {name}: {count:,}" for name, count in summary.broken.items()),
        f"  unique    {summary.unique_crashes:,} cases, "
        f"{summary.distinct_crashes:,} distinct trajectories",
        *(f"  {label:<10}{text}" for label, text in searched.items() if text),
        f"  digest    {summary.digest[:16] or '-'}",
        f"  {place}",
    ]
    if directory:
        # Late, since it imports what writes pages.
        from policyfuzz_services.reporting.motion.report import motion_sentences

        lines += motion_sentences(read_motion_evidence(directory))
    if summary.crashes and summary.strategy != "random":
        lines.append("The search seeks crashes out; for a failure rate, use policyfuzz estimate.")
    lines += notice_text.format_notices(summary.notices)
    document = summary.model_dump() | more
    if gate.fail_on:
        lines.append(search_gate_sentence(summary, gate.fail_on))
        document["gate"] = gate.decide(summary)
    lines.append(f"Next: policyfuzz {step}")
    return Output(document, "\n".join(lines), status)


def _count_list(counts: dict[str, int]) -> str:
    """Returns the counts that are not 0, as in " (3 valid, 1 unconfirmed)"."""
    parts = [f"{count:,} {name}" for name, count in counts.items() if count]
    return f" ({', '.join(parts)})" if parts else ""
