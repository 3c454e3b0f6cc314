"""Compares a new agent with a campaign's own: on its stored cases, and on fresh ones."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from policyfuzz_services.campaign.crew import Crew
from policyfuzz_services.campaign.sampling import draw_cases
from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.errors import EpisodeError, SetupError
from policyfuzz_services.core.model import Model
from policyfuzz_services.core.records import Cases, Outcome
from policyfuzz_services.core.services import Job
from policyfuzz_services.core.spec import PolicySpec
from policyfuzz_services.metrics.analysis.crashes import read_log
from policyfuzz_services.metrics.analysis.paired import Paired
from policyfuzz_services.metrics.directory import IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.report.phrases import counted
from policyfuzz_services.triage.junit import Entry, to_junit
from policyfuzz_services.triage.options import RegressOptions
from policyfuzz_services.triage.record import Triage
from policyfuzz_services.triage.stored import sample_cases, sample_rows
from policyfuzz_services.triage.trials import affordable, blocks

Change: TypeAlias = Literal[
    "fixed", "still_failing", "newly_failing", "still_passing", "unreproduced", "error"
]

# Apart from the samples of an estimate and of a triage.
_FIRST_BLOCK = 2_000_000
_BLOCK = 4_096
_FEW = 4
_log = logging.getLogger(__name__)


class ModeChange(Model):
    mode: int
    rule: str | None
    fixed: int
    still_failing: int


class Regression(Model):
    passed: bool
    worse: bool
    """Whether the paired test on fresh cases found the new agent worse."""
    gate: Paired
    alpha: float
    strict: bool
    fixed: int
    still_failing: int
    newly_failing: int
    still_passing: int
    unreproduced: int
    """Stored cases on which the campaign's own agent no longer does what it did."""
    errors: int
    failing_tests: dict[str, list[int]]
    """The ids behind `still_failing` and `newly_failing`."""
    modes: list[ModeChange]
    remarks: list[str]


@dataclass(frozen=True)
class Comparison:
    regression: Regression
    suites: dict[str, list[Entry]]

    def to_junit(self) -> bytes:
        return to_junit(self.suites)


def compare(
    directory: CampaignDirectory,
    crew: Crew,
    new: PolicySpec,
    options: RegressOptions,
    triage: Triage | None,
) -> Comparison:
    info, runner = directory.manifest.environment, _Runner(directory, crew, new)
    count = options.cases or affordable(info, 20, 20, 5_000)
    runner.refuse_broken()
    _log.info("Running both agents on %s.", counted(count, "fresh case"))
    gate = runner.gate(count, options.seed)
    fresh_errors = list(runner.errors)
    if not fresh_errors and 0.5**gate.cases > options.alpha:
        raise SetupError(
            f"With {counted(gate.cases, 'fresh case')} the gate could never fail at an alpha of "
            f"{options.alpha:g}; raise --cases."
        )

    crashes = read_log(directory).crashes.cases
    if options.crashes is not None:
        crashes = crashes[sample_rows(crashes.ids, options.crashes)]
    wanted = affordable(info, 10, 10, 1_000) if options.passes is None else options.passes
    passes = sample_cases(directory, IS_PASS, wanted)
    _log.info("Running the new agent on %s.", counted(len(crashes) + len(passes), "stored case"))
    stored = {
        "stored_crashes": list(runner.stored(crashes, Outcome.CRASH)),
        "stored_passes": list(runner.stored(passes, Outcome.PASS)),
    }

    def tests(change: Change) -> list[int]:
        return [own.test for own in itertools.chain(*stored.values()) if own.change == change]

    fixed, still, newly = tests("fixed"), tests("still_failing"), tests("newly_failing")
    worse = gate.p_worse <= options.alpha
    remarks = runner.errors[:1]
    if unreproduced := len(tests("unreproduced")):
        remarks.append(
            f"Left out: {counted(unreproduced, 'stored case')} on which the old agent does not "
            "repeat its record here, as can happen on another kind of CPU."
        )
    regression = Regression(
        passed=not (worse or runner.errors or (options.strict and (still or newly))),
        worse=worse,
        gate=gate,
        alpha=options.alpha,
        strict=options.strict,
        fixed=len(fixed),
        still_failing=len(still),
        newly_failing=len(newly),
        still_passing=len(tests("still_passing")),
        unreproduced=unreproduced,
        errors=len(runner.errors),
        failing_tests={"still_failing": still, "newly_failing": newly},
        modes=[
            ModeChange(
                mode=mode.number,
                rule=mode.trigger.text if mode.trigger else None,
                fixed=len(set(mode.tests).intersection(fixed)),
                still_failing=len(set(mode.tests).intersection(still)),
            )
            for mode in (triage.modes if triage else [])
        ],
        remarks=remarks,
    )
    verdict = Entry("not worse", "failure" if worse else "passed", gate_sentence(regression))
    broken = [Entry(f"error {n}", "error", error) for n, error in enumerate(fresh_errors, 1)]
    suites = {name: [own.entry(options.strict) for own in rows] for name, rows in stored.items()}
    return Comparison(regression, {"gate": [verdict, *broken], **suites})


def gate_sentence(regression: Regression) -> str:
    gate = regression.gate
    return (
        f"Of {counted(gate.cases, 'fresh case')} the old agent fails {gate.before:,} and the new "
        f"one {gate.after:,} ({gate.broken:,} broken, {gate.fixed:,} mended). It is "
        f"{'worse' if regression.worse else 'not shown to be worse'}: p = {gate.p_worse:.2g}, "
        f"and the limit is {regression.alpha:g}."
    )


@dataclass(frozen=True)
class _Stored:
    test: int
    change: Change
    detail: str

    def entry(self, strict: bool) -> Entry:
        name, words = f"test {self.test}", f"{self.change.replace('_', ' ')}: {self.detail}"
        if self.change == "error":
            return Entry(name, "error", self.detail)
        if self.change in ("fixed", "still_passing"):
            return Entry(name, "passed", words)
        fails = strict and self.change != "unreproduced"
        return Entry(name, "failure" if fails else "skipped", words)


class _Runner:
    def __init__(self, directory: CampaignDirectory, crew: Crew, new: PolicySpec) -> None:
        self._spec, self._info = directory.manifest.spec, directory.manifest.environment
        self._crew = crew
        self._policies = {"old": self._spec.agent, "new": new}
        self.errors: list[str] = []

    def refuse_broken(self) -> None:
        """Pinning an error on each of thousands of cases would take long, and tell no more."""
        cases = draw_cases(self._crew.simulation, self._spec, _FEW)
        for role in self._policies:
            try:
                _, errors = self._run(role, cases)
            except SetupError as error:
                raise SetupError(f"The {role} agent cannot run. {error}") from error
            if all(errors):
                raise EpisodeError(errors[0])
        self.errors.clear()

    def gate(self, count: int, seed: int) -> Paired:
        """The search picked its cases by the old agent's outcomes, so only fresh ones are fair."""
        parts = []
        for start in range(0, count, _BLOCK):
            size, block = min(_BLOCK, count - start), _FIRST_BLOCK + start // _BLOCK
            cases = draw_cases(self._crew.simulation, self._spec.replace(seed=seed), size, block)
            parts.append([self._run(role, cases)[0] for role in self._policies])
        outcomes = np.hstack(parts)
        complete = np.isin(outcomes, [Outcome.PASS, Outcome.CRASH]).all(axis=0)
        return Paired.of(*(outcomes[:, complete] == Outcome.CRASH))

    def stored(self, cases: Cases, recorded: Outcome) -> Iterator[_Stored]:
        same: Change = "still_failing" if recorded == Outcome.CRASH else "still_passing"
        changed: Change = "fixed" if recorded == Outcome.CRASH else "newly_failing"
        for block in blocks(cases, self._info):
            after, errors = self._run("new", block)
            # Another CPU rounds in another way, so the old agent must show the difference here.
            rows = np.flatnonzero((after != recorded) & (after != Outcome.ERROR))
            before = np.full(len(block), recorded)
            if len(rows):
                before[rows], own_errors = self._run("old", block[rows])
                for row, error in zip(rows.tolist(), own_errors, strict=True):
                    errors[row] = error
            for row, test in enumerate(block.ids.tolist()):
                change = same if after[row] == recorded else changed
                if before[row] != recorded or after[row] == Outcome.INVALID:
                    change = "unreproduced"
                if errors[row]:
                    change = "error"
                yield _Stored(test, change, errors[row] or self._info.show_case(block, row))

    def _run(self, role: str, cases: Cases) -> tuple[Array, list[str]]:
        policy = self._policies[role]
        results = self._crew.run(
            Job(env=self._spec.env.seen_by(policy), policy=policy, cases=cases)
        )
        errors = [
            error and f"With the {role} agent, on {self._info.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
        ]
        self.errors += filter(None, errors)
        return results.outcomes, errors
