"""The result of each kind of job as text for a terminal.

What is slow to import is imported by the one function that needs it.
"""

import functools
from pathlib import Path

from policyfuzz_services.domain.jobs.compare import Ranking
from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.monitor import Evaluations
from policyfuzz_services.domain.jobs.regress import Regression
from policyfuzz_services.domain.jobs.repair import Repair
from policyfuzz_services.domain.jobs.replay import Replay
from policyfuzz_services.domain.jobs.report import Report
from policyfuzz_services.domain.jobs.signoff import Signoff
from policyfuzz_services.domain.jobs.study import Study
from policyfuzz_services.domain.jobs.triage import ExampleReplay, Triage
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.notices.explanations import REPLAY_DIFFERS
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.reporting import estimate_text, gate_text, notice_text, regress_text
from policyfuzz_services.reporting.shell import quoted

_SHOWN = 10


def text_of(result: Model) -> str:
    return "\n".join(_lines(result))


@functools.singledispatch
def _lines(result: Model) -> list[str]:
    raise NotImplementedError(type(result))


_lines.register(Regression, regress_text.lines)


@_lines.register
def _estimate(found: Estimate) -> list[str]:
    return [
        *estimate_text.lines(found),
        *[f"Saved in {quoted(found.folder)}."] * bool(found.folder),
        *([gate_text.of_estimate(found)] if found.gate else []),
    ]


@_lines.register
def _envelope(found: Envelope) -> list[str]:
    from policyfuzz_services.reporting import envelope_text

    step = f"Next: policyfuzz report {quoted(found.folder)}"
    last = f"Report: {quoted(found.report)}" if found.report else step * bool(found.folder)
    return [*envelope_text.lines(found), *filter(None, [last])]


@_lines.register
def _ranking(found: Ranking) -> list[str]:
    from policyfuzz_services.reporting import compare_text

    return [*compare_text.lines(found), *[f"Report: {quoted(found.report)}"] * bool(found.report)]


@_lines.register
def _signoff(done: Signoff) -> list[str]:
    from policyfuzz_services.reporting import signoff_text

    return signoff_text.lines(done)


@_lines.register
def _replay(done: Replay) -> list[str]:
    lines = [f"{done.identical:,} of {done.replayed:,} identical; {done.crashed:,} crashed."]
    if not done.replayed:
        lines = ["The campaign holds no crash to replay."]
    if done.replayed and not done.repeatable:
        lines = [
            f"{done.recurred:,} of {done.stored_crashes:,} crashes recurred; {done.identical:,} of "
            f"{done.replayed:,} episodes were identical, which this simulator does not promise."
        ]
    elif done.differing:
        more = ", ..." if len(done.differing) > _SHOWN else ""
        lines += [
            f"Different: {', '.join(map(str, done.differing[:_SHOWN]))}{more}. Under their "
            f"recorded actions {done.crashed_with_recorded_actions:,} of these crash.",
            "Another kind of CPU, other library versions or a changed environment can cause this.",
        ]
    for test, margins in done.broken.items():
        each = ", ".join(f"{name} (margin {margin:.3g})" for name, margin in margins.items())
        lines.append(f"Test {test} breaks {each}.")
    for test, count in done.crashes_in_reruns.items():
        lines.append(f"Test {test} crashes in {count} of {done.reruns} reruns.")
    return [*lines, *_written(done.video), *_written(done.plot), *notice_text.lines(done.notices)]


def replay_doubts(done: Replay) -> list[Notice]:
    """Returns what limits the video and the plot of one test."""
    return [REPLAY_DIFFERS(), *done.notices] if done.differing else done.notices


@_lines.register
def _triage(found: Triage) -> list[str]:
    from policyfuzz_services.reporting import triage_text

    lines = triage_text.summary(found)
    if not found.modes:
        return [*lines, *notice_text.lines(found.notices)]
    folder = Path(found.folder)
    for mode in found.modes:
        facts = triage_text.facts(mode, found) | {"Picture": quoted(folder / mode.picture)}
        facts |= {"Plot": quoted(folder / mode.plot)} if mode.plot else {}
        lines += ["", triage_text.heading(mode), *(f"  {k:<11} {v}" for k, v in facts.items())]
    lines += ["", *triage_text.closing(found)]
    return [*lines, f"Next: policyfuzz report {found.campaign_arguments}"]


@_lines.register
def _example(done: ExampleReplay) -> list[str]:
    verdict = f" ({done.verdict})" if done.verdict else ""
    likeness = "identical to" if done.identical else "different from"
    return [
        f"Mode {done.mode}: {done.case}",
        f"{done.outcome.capitalize()}{verdict} at step {done.steps:,}, {likeness} the triage's.",
        *_written(done.video),
        *_written(done.plot),
        *notice_text.lines(done.notices),
    ]


@_lines.register
def _report(made: Report) -> list[str]:
    return [
        *made.finding,
        *notice_text.lines(made.notices),
        f"Report: {quoted(Path(made.file))}",
        f"Tables: {quoted(Path(made.tables))} (CSV and LaTeX)",
    ]


@_lines.register
def _study(done: Study) -> list[str]:
    return _report(done.report)


@_lines.register
def _repair(done: Repair) -> list[str]:
    from policyfuzz_services.reporting.repair_section import matrix

    lines = list(done.finding)
    if len(done.agents) > 1 and (table := matrix(done, "matrix")):
        lines += ["", table.to_text(), ""]
    return [
        *lines,
        *_written(*(f for agent in done.agents for f in (agent.file, agent.statistics))),
    ]


@_lines.register
def _monitors(done: Evaluations) -> list[str]:
    from policyfuzz_services.reporting.monitor_text import findings, matrices

    parts = ["\n  ".join([quoted(Path(own.file)), *findings(own)]) for own in done.evaluations]
    return ["\n\n".join([*parts, *(table.to_text() for table in matrices(done.evaluations))])]


def _written(*files: str | None) -> list[str]:
    return [f"Wrote {quoted(Path(file))}." for file in files if file]
