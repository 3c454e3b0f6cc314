"""A campaign's summary for people: live while it runs, and at its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from policyfuzz.cli.command import BROKEN, GATE_FAILED, INTERRUPTED, WRONG_INPUT, Output
from policyfuzz.cli.progress import progress_bar
from policyfuzz_services.reporting import search_text
from policyfuzz_services.reporting.shell import quoted

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary

Gate: TypeAlias = Literal["counted", "any"] | None
"""Which crashes make the exit status 1."""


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


def exit_status(summary: "Summary", gate: Gate = None) -> int:
    if summary.status == "failed":
        return WRONG_INPUT if summary.reason == "setup" else BROKEN
    if summary.status == "interrupted":
        return INTERRUPTED if summary.reason == "cancelled" else BROKEN
    if summary.errors:
        return BROKEN
    gated = {"counted": summary.unique_crashes, "any": summary.crashes, None: 0}
    return GATE_FAILED if gated[gate] else 0


def of_directory(summary: "Summary", path: Path, status: int = 0) -> Output:
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    spec = CampaignDirectory(path).manifest.spec
    if summary.status in ("interrupted", "failed"):
        step = f"resume {quoted(path)}"
    elif summary.crashes:
        step = f"replay {quoted(path)} --video crash.gif"
        step += " --plot crash.png" * spec.env.has_scenario
    else:
        step = f"export {quoted(path)} --out tests.csv"
    if not step.startswith("export") and spec.names_code:
        step += " --trust-code"
    return _output(summary, step, status, {"directory": str(path)}, f"saved in  {quoted(path)}")


def of_server(summary: "Summary", server: str, status: int = 0) -> Output:
    verb = "watch" if summary.active else "download" if summary.status == "finished" else "resume"
    step = f"{verb} {quoted(summary.id)} --server {quoted(server)}"
    return _output(summary, step, status, {}, f"id        {summary.id}")


def _output(summary: "Summary", step: str, status: int, more: dict[str, str], place: str) -> Output:
    from policyfuzz_services.reporting import notice_text

    reason = "" if summary.reason in ("", "budget", "failure") else f" ({summary.reason})"
    speed = f", {summary.tests / summary.seconds:,.0f} a second" if summary.seconds else ""
    others = {"stopped": summary.stopped, "invalid": summary.invalid, "errors": summary.errors}
    verdicts = {
        "valid": summary.valid,
        "unconfirmed": summary.unconfirmed,
        "unchecked": summary.crashes - summary.valid - summary.unconfirmed,
    }
    searched = {
        "new kind": (ago := search_text.last_new_kind(summary)) and f"the last came {ago}",
        "margins": (least := search_text.least_margins(summary)) and f"down to: {least}",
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
    lines += [*notice_text.lines(summary.notices), f"Next: policyfuzz {step}"]
    return Output(summary.model_dump() | more, "\n".join(lines), status)


def _listed(counts: dict[str, int]) -> str:
    parts = [f"{count:,} {name}" for name, count in counts.items() if count]
    return f" ({', '.join(parts)})" if parts else ""
