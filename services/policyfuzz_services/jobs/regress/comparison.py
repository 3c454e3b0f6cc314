"""Compares a new agent with a campaign's own: on its stored cases, and on fresh ones."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from policyfuzz_services.campaign.cautions import SetupCautions, evidence_in
from policyfuzz_services.campaign.preflight import settle_sharing
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.intervals import mean_difference, rate_difference
from policyfuzz_services.domain.jobs.regress import (
    ModeChange,
    RateChange,
    Regression,
    RegressOptions,
    ReturnChange,
)
from policyfuzz_services.domain.jobs.triage import Triage
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION, Notice
from policyfuzz_services.domain.paired import Paired
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.domain.streams import Sample
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.observations import Observed, Scores, check_names
from policyfuzz_services.jobs.triage.episode_runner import affordable, blocks
from policyfuzz_services.metrics.analysis.crashes import read_log
from policyfuzz_services.metrics.store.directory import IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.samples import sample_cases, sample_rows
from policyfuzz_services.reporting import regress_text
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.random_cases import (
    distinct_cases,
    measuring_cases,
    sample_notices,
)
from policyfuzz_services.rollout.runner import Runner

Change: TypeAlias = Literal[
    "fixed", "still_failing", "newly_failing", "still_passing", "unreproduced", "error"
]

_FEW = 4


@dataclass(frozen=True)
class Comparison:
    regression: Regression
    suites: dict[str, list[Entry]]


def compare(
    directory: CampaignDirectory,
    context: JobContext,
    new: PolicySpec,
    options: RegressOptions,
    triage: Triage | None,
) -> Comparison:
    info, agents = directory.manifest.environment, _Agents(directory, context.runner, new)
    count = options.cases or affordable(info, 20, 20, 5_000)
    agents.refuse_broken()
    fresh = _fresh_spec(directory.manifest.spec, options)
    with context.counting("running both agents on fresh cases", 2 * count):
        before, after, cautions = agents.gate(fresh, count)
    gate = Paired.of(before.failed, after.failed)
    fresh_errors = list(agents.errors)
    if not (fresh_errors or options.margin) and 0.5**gate.cases > options.alpha:
        remedy = "raise --cases" if fresh.vary_env_seed else "raise --cases, or use --env-seed vary"
        raise SetupError(
            f"With {counted(gate.cases, 'different fresh case')} the gate could never fail at an "
            f"alpha of {options.alpha:g}; {remedy}."
        )

    crashes = read_log(directory).crashes.cases
    if options.crashes is not None:
        crashes = crashes[sample_rows(crashes.ids, options.crashes)]
    wanted = affordable(info, 10, 10, 1_000) if options.passes is None else options.passes
    passes = sample_cases(directory, IS_PASS, wanted)
    with context.counting("running the new agent on stored cases", len(crashes) + len(passes)):
        stored = {
            "stored_crashes": list(agents.stored(crashes, Outcome.CRASH)),
            "stored_passes": list(agents.stored(passes, Outcome.PASS)),
        }

    def tests(change: Change) -> list[int]:
        return [own.test for own in itertools.chain(*stored.values()) if own.change == change]

    fixed, still, newly = tests("fixed"), tests("still_failing"), tests("newly_failing")
    remarks = agents.errors[:1]
    if unconfirmed := directory.summary().unconfirmed:
        remarks.append(
            f"Left out: {counted(unconfirmed, 'stored crash')} on which the validator does not "
            "succeed either."
        )
    if unreproduced := len(tests("unreproduced")):
        remarks.append(
            f"Left out: {counted(unreproduced, 'stored case')} on which the old agent does not "
            "repeat its record here, as can happen on another kind of CPU."
        )
    regression = Regression(
        passed=False,
        worse=gate.p_worse <= options.alpha,
        gate=gate,
        alpha=options.alpha,
        strict=options.strict,
        fixed=len(fixed),
        still_failing=len(still),
        newly_failing=len(newly),
        still_passing=len(tests("still_passing")),
        unreproduced=unreproduced,
        errors=len(agents.errors),
        failing_tests={"still_failing": still, "newly_failing": newly},
        modes=[
            ModeChange(
                mode=mode.number,
                rule=mode.confirmed.text if mode.confirmed else None,
                fixed=len(set(mode.tests).intersection(fixed)),
                still_failing=len(set(mode.tests).intersection(still)),
            )
            for mode in (triage.modes if triage else [])
            if not mode.shared
        ],
        notices=[*cautions, *(EARLIER_CAUTION(text=t) for t in remarks)],
        difference=_rate_change(before.failed, after.failed, options.alpha).difference,
        smallest_visible_loss=gate.smallest_visible_loss(options.alpha),
        returns=_return_change(before.returns, after.returns, options.alpha),
        requirements={
            name: _rate_change(before.broken[:, check], after.broken[:, check], options.alpha)
            for check, name in enumerate(check_names(info) if info.requirements else [])
        },
        margin=options.margin,
    )
    is_sound = not (agents.errors or (options.strict and (still or newly)))
    regression = regression.replace(passed=regression.gate_holds and is_sound)
    regression = regression.with_notices(
        EARLIER_CAUTION(text=t) for t in regress_text.cautions(regression)
    )
    broken = [Entry(f"error {n}", "error", error) for n, error in enumerate(fresh_errors, 1)]
    suites = {name: [own.entry(options.strict) for own in rows] for name, rows in stored.items()}
    if each := regress_text.requirement_entries(regression):
        suites = {"requirements": each} | suites
    return Comparison(
        regression, {"gate": [regress_text.gate_entry(regression), *broken], **suites}
    )


def _rate_change(before: Array, after: Array, alpha: float) -> RateChange:
    own = Paired.of(before, after)
    return RateChange(
        paired=own, difference=rate_difference(own.broken, own.fixed, own.cases, alpha)
    )


def _return_change(before: Array, after: Array, alpha: float) -> ReturnChange | None:
    if not (difference := mean_difference(after - before, alpha)):
        return None
    return ReturnChange(before=before.mean(), after=after.mean(), difference=difference)


def _fresh_spec(spec: ResolvedSpec, options: RegressOptions) -> ResolvedSpec:
    """A campaign with another seed than the default has had it fixed by its user."""
    usual = "vary" if spec.vary_env_seed or not spec.env_seed else str(spec.env_seed)
    varies = (env_seed := options.env_seed or usual) == "vary"
    fixed = 0 if varies else int(env_seed)
    return spec.replace(seed=options.seed, vary_env_seed=varies, env_seed=fixed)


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


class _Agents:
    def __init__(self, directory: CampaignDirectory, runner: Runner, new: PolicySpec) -> None:
        self._spec, self._info = directory.manifest.spec, directory.manifest.environment
        self._manifest, self._runner = directory.manifest, runner
        self._new_spec = self._spec.replace(agent=new, validator=None, force=False)
        self._evidence = Counter(crashes=directory.summary().crashes)
        self._policies = {"old": self._spec.agent, "new": new}
        self.errors: list[str] = []

    def refuse_broken(self) -> None:
        """Pinning an error on each of thousands of cases would take long, and tell no more."""
        cases = measuring_cases(self._runner.simulation, self._spec, _FEW)
        for role in self._policies:
            try:
                _, errors = self._run(role, cases)
            except SetupError as error:
                raise SetupError(f"The {role} agent cannot run. {error}") from error
            if all(errors):
                raise EpisodeError(errors[0])
        self.errors.clear()
        if self._info.repeatable:
            candidate = self._manifest.replace(spec=self._new_spec)
            env = settle_sharing(candidate, self._runner).spec.env
            self._spec = self._spec.replace(env=env)
        del self._evidence["unjudged"]

    def gate(self, fresh: ResolvedSpec, count: int) -> tuple[Scores, Scores, list[Notice]]:
        """The search picked its cases by the old agent's outcomes, so only fresh ones are fair.

        Returns the old agent's scores, the new one's, and the cautions.
        """
        drawn = distinct_cases(self._runner.simulation, fresh, count, Sample.REGRESS)
        parts = [[self._scores(role, cases) for role in self._policies] for cases in drawn]
        before, after = map(Scores.concatenate, zip(*parts, strict=True))
        complete = before.complete & after.complete
        cautions = sample_notices(fresh, self._info.input_space, count, len(complete))
        candidate = self._manifest.replace(spec=self._new_spec)
        cautions += SetupCautions(candidate, self._runner.simulation).notices(self._evidence)
        return before[complete], after[complete], cautions

    def stored(self, cases: Cases, recorded: Outcome) -> Iterator[_Stored]:
        same: Change = "still_failing" if recorded == Outcome.CRASH else "still_passing"
        changed: Change = "fixed" if recorded == Outcome.CRASH else "newly_failing"
        for block in blocks(cases, self._info):
            results, errors = self._run("new", block)
            after = results.outcomes
            # Another CPU rounds in another way, so the old agent must show the difference here.
            rows = np.flatnonzero((after != recorded) & (after != Outcome.ERROR))
            before = np.full(len(block), recorded)
            if len(rows):
                again, own_errors = self._run("old", block[rows])
                before[rows] = again.outcomes
                for row, error in zip(rows.tolist(), own_errors, strict=True):
                    errors[row] = error
            for row, test in enumerate(block.ids.tolist()):
                change = same if after[row] == recorded else changed
                if before[row] != recorded or after[row] == Outcome.INVALID:
                    change = "unreproduced"
                if errors[row]:
                    change = "error"
                yield _Stored(test, change, errors[row] or self._info.show_case(block, row))

    def _scores(self, role: str, cases: Cases) -> Scores:
        return Observed.of(cases, self._run(role, cases)[0], list(self._info.requirements)).scores

    def _run(self, role: str, cases: Cases) -> tuple[Results, list[str]]:
        policy = self._policies[role]
        results = self._runner.run(self._spec.env, policy, cases)
        if role == "new":
            self._evidence += evidence_in(results)
        errors = [
            error and f"With the {role} agent, on {self._info.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
        ]
        self.errors += filter(None, errors)
        return results, errors
