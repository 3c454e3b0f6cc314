"""Runs a campaign, its triage, the envelope and the estimate within one budget, and reports them.

Each stage gets its share of what the earlier ones have left. A budget in time is turned into
episodes at the pace measured so far.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.jobs.envelope import (
    DEFAULT_TOLERATE,
    Envelope,
    EnvelopeOptions,
    EnvelopeSpec,
)
from policyfuzz_services.domain.jobs.estimate import Estimate, EstimateOptions, EstimateSpec
from policyfuzz_services.domain.jobs.report import ReportSpec
from policyfuzz_services.domain.jobs.signoff import (
    Signoff,
    SignoffOptions,
    SignoffPlan,
    SignoffSpec,
    Spent,
)
from policyfuzz_services.domain.jobs.triage import Triage, TriageOptions, TriageSpec
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.jobs.campaigns import run_to_end
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope.job import envelope, least_tests
from policyfuzz_services.jobs.estimate.job import estimate, gate_file, write_gate
from policyfuzz_services.jobs.report import report
from policyfuzz_services.jobs.triage.job import located, triage
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import (
    ENVELOPE,
    ESTIMATE,
    SIGNOFF_PLAN,
    TriageFolder,
)
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.random_cases import refuse_skewed

T = TypeVar("T")

_SHARES = {"campaign": 0.25, "triage": 0.25, "envelope": 0.3, "estimate": 0.2}
_DEFAULT_TESTS, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS = 200_000, 30, 480
_LEAST_TESTS, _LEAST_ESTIMATE, _MOST_ENVELOPE = 200, 20, 200_000
_KEPT_FOR_REPORT = 0.04
# Besides its search for causes, a triage runs about so many times its option `cases`.
_TRIAGE_BATCHES, _SEARCH_SHARE = 14, 0.45
_OVERRUN = 1.1


def signoff(work: SignoffSpec, context: JobContext) -> Signoff:
    began = time.monotonic()
    if not (name := work.campaign or work.out):
        raise SetupError("Name a folder for the results with --out.")
    directory = CampaignDirectory(Path(name))
    stages = _Stages(directory, _plan(work, directory, context), context)
    junit = gate_file(work.junit, stages.plan.options.at_most)
    stages.campaign(began)
    modes, limits, rate = stages.triage(), stages.envelope(), stages.estimate()
    write_gate(junit, rate, "signoff")
    made = report(ReportSpec(folders=[name]), context)
    return Signoff(
        directory=name,
        campaign=directory.summary(),
        triage=modes,
        envelope=limits,
        estimate=rate,
        report=made,
        passed=rate.passed,
        spent=stages.plan.spent,
        cautions=list(dict.fromkeys([*made.cautions, *modes.cautions, *_overrun(stages.plan)])),
    )


def _plan(work: SignoffSpec, directory: CampaignDirectory, context: JobContext) -> SignoffPlan:
    """The stored plan if it is the same; with other options, only the campaign is kept."""
    stored, spec = None, work.spec
    if spec and not directory.manifest_file.exists():
        info = context.backends.simulation.describe(
            spec.env.seen_by(spec.agent) if spec.agent else spec.env
        )
        refuse_skewed(spec.replace(vary_env_seed=not work.fix_env_seed), info.input_space)
    else:
        info, stored = directory.manifest.environment, SIGNOFF_PLAN.read(directory.path)
        if spec and not (stored and stored.spec and _alike(stored.spec, spec)):
            raise ConflictError(
                f"{directory.path} holds another campaign; choose another --out, or to sign that "
                "one off, name its folder in place of the file."
            )
        if not stored and directory.summary().status != "finished":
            raise SetupError(f"The campaign in {directory.path} has not finished; resume it first.")
    plan = stored or SignoffPlan(spec=spec, fix_env_seed=work.fix_env_seed)
    options, stated = plan.options, work.options.model_dump(exclude_none=True)
    for budget in (work.options, spec, options, _usual_budget(info)):
        if budget and (budget.tests or budget.time):
            stated |= {"tests": budget.tests, "time": budget.time}
            break
    if (options := options.replace(**stated)) != plan.options:
        kept = {stage: spent for stage, spent in plan.spent.items() if stage == "campaign"}
        plan = plan.replace(options=options, episodes={}, spent=kept)
    least = max(_LEAST_TESTS, round(least_tests(info.input_space) / _SHARES["envelope"]))
    if options.tests and options.tests < least:
        raise SetupError(
            f"A sign-off of this set-up needs at least {least:,} tests; raise --tests."
        )
    return plan


def _alike(first: CampaignSpec, second: CampaignSpec) -> bool:
    free = {"tests", "time", *Resources.model_fields}
    return first.model_dump(exclude=free) == second.model_dump(exclude=free)


def _usual_budget(info: EnvironmentInfo) -> SignoffOptions:
    seconds = _DEFAULT_TESTS / info.nominal_rate
    return SignoffOptions(time=np.clip(seconds, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS))


def _overrun(plan: SignoffPlan) -> Iterator[str]:
    tests, seconds = plan.options.tests, plan.options.time
    cause = "since each stage needs a least number of episodes"
    if tests and (spent := plan.total.episodes) > tests:
        yield f"The sign-off took {counted(spent, 'test')} in place of {tests:,}, {cause}."
    if seconds and plan.total.seconds > _OVERRUN * seconds:
        yield f"The sign-off took {plan.total.seconds:,.0f} s in place of {seconds:,.0f}, {cause}."


class _Stages:
    def __init__(
        self, directory: CampaignDirectory, plan: SignoffPlan, context: JobContext
    ) -> None:
        self.plan, self._directory, self._context = plan, directory, context
        self._folder, self._name = directory.path, str(directory.path)

    def campaign(self, began: float) -> None:
        spec, options, share = self.plan.spec, self.plan.options, _SHARES["campaign"]
        if not spec or "campaign" in self.plan.spent:
            return
        place = self._folder.resolve()
        campaigns = self._context.campaigns(place.parent)
        self._context.progress("checking the set-up")
        if not self._directory.manifest_file.exists():
            tests, seconds = options.tests, options.time
            own = spec.replace(tests=tests and int(share * tests), time=seconds and share * seconds)
            campaigns.submit(own, place.name)
        elif self._directory.summary().status != "finished":
            self._context.runner_for(self._directory)
            campaigns.resume(place.name, Resources())
        self._store()
        summary = run_to_end(
            campaigns, place.name, "Searching for failures", self._context, "sign-off"
        )
        seconds = max(time.monotonic() - began, summary.seconds)
        self._store(spent={"campaign": Spent(episodes=summary.tests, seconds=seconds)})

    def triage(self) -> Triage:
        stored = TriageFolder(self._folder).read()
        if stored and stored.tests == self._directory.summary().tests:
            return located(stored, self._directory)

        def run(episodes: int) -> Triage:
            cases = int(np.clip((1 - _SEARCH_SHARE) * episodes / _TRIAGE_BATCHES, 5, 2_000))
            search = int(np.clip(_SEARCH_SHARE * episodes, 1, 30 * cases))
            options = TriageOptions(cases=cases, search_tests=search)
            return triage(TriageSpec(campaign=self._name, options=options), self._context)

        return self._stage("triage", run, lambda found: found.episodes)

    def envelope(self) -> Envelope | None:
        tolerate = self.plan.options.tolerate or DEFAULT_TOLERATE
        if not (least := least_tests(self._directory.manifest.environment.input_space)):
            return None
        stored = ENVELOPE.read(self._folder) if "envelope" in self.plan.spent else None
        if stored and stored.tolerate == tolerate:
            return stored.replace(folder=self._name)

        def run(episodes: int) -> Envelope:
            tests = max(min(episodes, _MOST_ENVELOPE), least)
            options = EnvelopeOptions(tolerate=tolerate, tests=tests)
            work = EnvelopeSpec(campaign=self._name, fix_env_seed=self.plan.fix_env_seed)
            return envelope(work.replace(options=options), self._context)

        return self._stage("envelope", run, lambda found: found.tests)

    def estimate(self) -> Estimate:
        at_most = self.plan.options.at_most
        stored = ESTIMATE.read(self._folder) if "estimate" in self.plan.spent else None
        if stored and stored.at_most == at_most:
            return stored.replace(folder=self._name)

        def run(episodes: int) -> Estimate:
            options = EstimateOptions(at_most=at_most, tests=max(episodes, _LEAST_ESTIMATE))
            work = EstimateSpec(campaign=self._name, fix_env_seed=self.plan.fix_env_seed)
            return estimate(work.replace(options=options), self._context)

        return self._stage("estimate", run, lambda found: found.episodes)

    def _stage(self, stage: str, run: Callable[[int], T], episodes_of: Callable[[T], int]) -> T:
        # The stored number, so that a stage which goes on finds its episodes again.
        if stage not in self.plan.episodes:
            self._store(episodes=self.plan.episodes | {stage: self._share_of_rest(stage)})
        began = time.monotonic()
        found = run(self.plan.episodes[stage])
        spent = Spent(episodes=episodes_of(found), seconds=time.monotonic() - began)
        self._store(spent=self.plan.spent | {stage: spent})
        return found

    def _share_of_rest(self, stage: str) -> int:
        options, total = self.plan.options, self.plan.total
        share = _SHARES[stage] / sum(list(_SHARES.values())[list(_SHARES).index(stage) :])
        if options.tests:
            return int(share * (options.tests - total.episodes))
        assert options.time
        summary = self._directory.summary()
        # The envelope's episodes are most like the estimate's, unless they came from its cache.
        pace = summary.tests / summary.seconds
        if swept := self.plan.spent.get("envelope"):
            pace = min(swept.episodes / swept.seconds, 2 * pace)
        return int(share * pace * ((1 - _KEPT_FOR_REPORT) * options.time - total.seconds))

    def _store(self, **changes: object) -> None:
        self.plan = self.plan.replace(**changes)
        SIGNOFF_PLAN.write(self._folder, self.plan)
