"""Runs the stages of a sign-off, decides its gate and writes its report."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow.compute as pc

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import apply_waivers, merge_stage_notices
from policyfuzz_services.domain.notices.campaigns import STALE_CAMPAIGN
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Identity, Summary
from policyfuzz_services.jobs.context import JobContext, wait_for_campaign
from policyfuzz_services.jobs.envelope.job import measure_envelope, min_envelope_tests
from policyfuzz_services.jobs.envelope.models import ENVELOPES, Envelope, EnvelopeOptions
from policyfuzz_services.jobs.estimate.gate import apply_gate
from policyfuzz_services.jobs.estimate.job import measure_failure_rate
from policyfuzz_services.jobs.estimate.models import ESTIMATES, Estimate, EstimateOptions
from policyfuzz_services.jobs.joints.job import measure_joints
from policyfuzz_services.jobs.joints.models import JOINTS, Joints
from policyfuzz_services.jobs.measurement import MeasurementSpec
from policyfuzz_services.jobs.report.job import campaign_report
from policyfuzz_services.jobs.scores import ScoredCases
from policyfuzz_services.jobs.signoff import models
from policyfuzz_services.jobs.signoff import plan as planning
from policyfuzz_services.jobs.signoff.models import Signoff, SignoffPlan, SignoffSpec, Spent
from policyfuzz_services.jobs.signoff.report import signoff_suites
from policyfuzz_services.jobs.subject import Subject, changes_since_campaign, load_subject
from policyfuzz_services.jobs.triage.job import located, run_triage
from policyfuzz_services.jobs.triage.models import TRIAGES, Triage, TriageOptions
from policyfuzz_services.metrics.store import segments
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import ResultSeries, default_report_path
from policyfuzz_services.reporting.junit import check_junit_path, to_junit
from policyfuzz_services.rollout.random_cases import has_fixed_env_seed
from policyfuzz_services.runtime.files import write_atomically
from policyfuzz_services.runtime.identity import with_current_versions

Result = TypeVar("Result", Triage, Envelope, Estimate, Joints)

_MAX_CAUSE_COORDINATES = 4
_MIN_ESTIMATE_TESTS, _MAX_ENVELOPE_TESTS = 20, 200_000
# Besides its search for causes, a triage runs about so many times its option `cases`.
_TRIAGE_BATCHES, _CAUSE_SEARCH_SHARE = 14, 0.45


def signoff(work: SignoffSpec, context: JobContext) -> Signoff:
    """Runs the stages that the sign-off's folder lacks, and stores its verdict and its report."""
    began = time.monotonic()
    if not (name := work.campaign or work.out):
        raise SetupError("Name a folder for the results with --out.")
    stages = _Stages(work, Path(name), context)
    options, directory = stages.plan.options, stages.directory
    if work.junit and not (options.at_most or options.fail_on):
        raise SetupError("--junit reports a gate; give the rate to stay below with --at-most.")
    junit = check_junit_path(work.junit)
    summary = stages.run_campaign(began)
    joints, triage = stages.run_joints(), stages.run_triage()
    envelope = stages.run_envelope(triage)
    accept = [*(work.spec or directory.manifest.spec).accept, *options.accept]
    estimate = apply_gate(stages.run_estimate(), options.at_most, accept)
    stage_notices = merge_stage_notices(
        estimate.notices, summary.notices, envelope.notices if envelope else [], triage.notices
    )
    notices = [*stages.notices, *stage_notices, *planning.overrun_notices(stages.plan)]
    verdict = models.Verdict(
        notices=apply_waivers(notices, accept),
        identity=stages.current_identity(),
        estimate=ESTIMATES.add(directory.path, estimate),
        envelope=stages.plan.results.get("envelope"),
        triage=stages.plan.results.get("triage"),
    ).with_gate(options.fail_on, summary, envelope, estimate)
    models.VERDICTS.add(directory.path, verdict)
    if junit:
        write_atomically(junit, to_junit(signoff_suites(verdict, estimate), "signoff"))
    report = campaign_report(directory, default_report_path(directory.path, is_signoffs=True))
    return Signoff(
        **verdict.model_dump(include={"gate", "evidence", "fail_on", "crash_evidence"}),
        notices=report.notices,
        directory=name,
        campaign=summary,
        triage=located(triage, directory),
        envelope=envelope.replace(folder=name) if envelope else None,
        estimate=estimate.replace(folder=name),
        joints=joints,
        report=report,
        spent=stages.plan.spent,
    )


class _Stages:
    """Runs a sign-off's stages, and records each in the stored plan so that none runs twice."""

    def __init__(self, work: SignoffSpec, folder: Path, context: JobContext) -> None:
        """Opens the folder, and keeps only what was measured on the code and libraries of today."""
        self.directory, self._folder, self._context = CampaignDirectory(folder), folder, context
        self.plan = planning.make_plan(work, self.directory, context)
        self.notices: list[Notice] = []
        self._is_stale = False
        if self.directory.exists:
            self._drop_stale_results(work)

    def run_campaign(self, began: float) -> Summary:
        """Finishes the search if that is still to do, and returns the campaign's summary."""
        if self.plan.spec and "campaign" not in self.plan.spent:
            self._search(self.plan.spec, began)
        # What a stale sign-off measures must not count once the change has been undone.
        self._update_plan(identity=None if self._is_stale else self.current_identity())
        return self.directory.summary()

    def run_joints(self) -> Joints | None:
        """Returns the hottest joint and the first to shake; None if there is no robot."""
        if not self.directory.manifest.environment.robot:
            return None
        return self._load_or_run(
            "joints", JOINTS, partial(measure_joints, self.directory, self._context)
        )

    def run_triage(self) -> Triage:
        """Returns a triage of the campaign: a stored one that still holds, or else a new one."""

        def triage_within(episodes: int) -> Triage:
            """Runs a triage that is sized for a budget of episodes."""
            cases = int(np.clip((1 - _CAUSE_SEARCH_SHARE) * episodes / _TRIAGE_BATCHES, 5, 2_000))
            search = int(np.clip(_CAUSE_SEARCH_SHARE * episodes, 1, 30 * cases))
            options = TriageOptions(cases=cases, search_tests=search)
            return run_triage(self.directory, options, self._context)

        tests = self.directory.summary().tests
        if self._is_stale:
            # Its crashes are those of other code, and might not even recur.
            return Triage(tests=tests)
        stored = TRIAGES.latest(self._folder) if "triage" not in self.plan.results else None
        if stored and (stored.tests, stored.identity) == (tests, self.plan.identity):
            digest = TRIAGES.add(self._folder, stored)
            self._update_plan(results=self.plan.results | {"triage": digest})
        return self._load_or_run("triage", TRIAGES, triage_within)

    def run_envelope(self, triage: Triage) -> Envelope | None:
        """Returns the envelope stage's result; None if nothing has a range to sweep."""
        if not (least := min_envelope_tests(self.directory.manifest.environment.input_space)):
            return None

        def envelope_within(episodes: int) -> Envelope:
            """Measures the envelope on a budget of episodes."""
            tests = max(min(episodes, _MAX_ENVELOPE_TESTS), least)
            options = EnvelopeOptions(tolerate=self.plan.options.tolerate, tests=tests)
            envelope = measure_envelope(
                self._load_subject(), options, self._context, _causes(triage)
            )
            return envelope.replace(options={"tolerate": envelope.tolerate})

        return self._load_or_run("envelope", ENVELOPES, envelope_within)

    def run_estimate(self) -> Estimate:
        """Returns the estimate stage's result, which counts earlier stages' random cases too."""
        at_most = self.plan.options.at_most

        def estimate_within(episodes: int) -> Estimate:
            """Estimates the failure rate on a budget of new episodes."""
            subject, pooled = self._load_subject(), list[ScoredCases]()
            if self._is_stale:
                subject = subject.without_stale_search(self._context)
            else:
                pooled += _pooled_cases(self.directory, subject, self._context)
            options = EstimateOptions(at_most=at_most, tests=max(episodes, _MIN_ESTIMATE_TESTS))
            estimate = measure_failure_rate(subject, options, self._context, pooled)
            # Its number of tests was the sign-off's choice, and no option of the user's.
            return estimate.replace(options={"at_most": at_most} if at_most else {})

        return self._load_or_run("estimate", ESTIMATES, estimate_within)

    def _drop_stale_results(self, work: SignoffSpec) -> None:
        """Starts anew or redoes the later stages, if anything has changed since they ran."""
        context, options = self._context, self.plan.options
        context.progress("checking the stored results")
        # Opened now, so that it is removed on success even if every stage is done already.
        context.cache_in(self._folder)
        # A gate that fails on any crash is turned by a change in a single test.
        share = 1 / max(self.directory.summary().tests, 2) if options.fail_on else options.at_most
        context.sensitivity = share
        changed = planning.setup_changes(self.plan, work.spec)
        changed += changes_since_campaign(self.directory, context, share)
        if changed:
            context.discard_cache()
        if changed and work.spec:
            self.notices.append(planning.move_aside(self.directory, changed))
            self.directory = CampaignDirectory(self._folder)
            self.plan = SignoffPlan(spec=work.spec, fix_env_seed=work.fix_env_seed, options=options)
        elif changed:
            self.notices.append(STALE_CAMPAIGN(changed=changed))
            self.plan, self._is_stale = self.plan.reset_later_stages(), True
        elif self.plan.identity != self.current_identity():
            context.discard_cache()
            self.plan = self.plan.reset_later_stages()

    def current_identity(self) -> Identity:
        """Returns the hashes and library versions that a result would record if measured now."""
        return with_current_versions(self.directory.manifest, self._context.code).identity

    def _load_subject(self) -> Subject:
        """Loads the campaign's set-up and stored tests, for the envelope and the estimate."""
        work = MeasurementSpec(campaign=str(self._folder), fix_env_seed=self.plan.fix_env_seed)
        return load_subject(work, None, self._context)

    def _search(self, spec: CampaignSpec, began: float) -> None:
        """Starts or resumes the campaign on its share of the budget, and waits for its end."""
        options, place = self.plan.options, self._folder.resolve()
        share = planning.STAGE_SHARES["campaign"]
        campaigns = self._context.campaigns(place.parent, bool(options.at_most or options.fail_on))
        self._context.progress("checking the set-up")
        if not self.directory.exists:
            tests = int(share * options.tests) if options.tests else None
            seconds = share * options.time if options.time else None
            campaigns.submit(spec.replace(tests=tests, time=seconds), place.name)
        elif self.directory.summary().status != "finished":
            self._context.load_campaign(self.directory)
            campaigns.resume(place.name, Resources())
        self._update_plan()
        summary = wait_for_campaign(
            campaigns, place.name, "Searching for failures", self._context, "sign-off"
        )
        seconds = max(time.monotonic() - began, summary.seconds)
        self._update_plan(spent={"campaign": Spent(episodes=summary.tests, seconds=seconds)})

    def _load_or_run(
        self, stage: str, series: ResultSeries[Result], run: Callable[[int], Result]
    ) -> Result:
        """Returns a stage's stored result, or else calls `run` with its budget and stores that."""
        if stored := series.find(self._folder, self.plan.results.get(stage)):
            return stored
        # The budget is stored, so that a stage which resumes asks for the same episodes.
        if stage not in self.plan.episodes:
            episodes = planning.stage_budget(stage, self.plan, self.directory.summary())
            self._update_plan(episodes=self.plan.episodes | {stage: episodes})
        began = time.monotonic()
        result = run(self.plan.episodes[stage])
        episodes = result.tests if isinstance(result, Envelope) else result.episodes
        spent = Spent(episodes=episodes, seconds=time.monotonic() - began)
        results = self.plan.results | {stage: series.add(self._folder, result)}
        self._update_plan(spent=self.plan.spent | {stage: spent}, results=results)
        return result

    def _update_plan(self, **changes: object) -> None:
        """Changes fields of the plan, and stores it."""
        self.plan = self.plan.replace(**changes)
        models.PLANS.write(self._folder, models.PLAN, self.plan)


def _causes(triage: Triage) -> list[str]:
    """Returns the coordinates of the confirmed causes. One that needs many singles out none."""
    examples = [mode.example.off_nominal for mode in triage.modes if mode.confirmed]
    return [name for names in examples if len(names) <= _MAX_CAUSE_COORDINATES for name in names]


def _pooled_cases(
    directory: CampaignDirectory, subject: Subject, context: JobContext
) -> Iterator[ScoredCases]:
    """Yields the random cases of the search and the triage that the estimate may count too.

    A test is pooled only if it was drawn from the declared distributions and then run whatever its
    input. That holds for a campaign's tests of the origin `random`, and for the sample that gives a
    triage its base rate.
    """
    # With one environment seed, an estimate draws without repeats, which pooled cases would add.
    if not subject.manifest.spec.vary_env_seed:
        return
    spec, info, summary = directory.manifest.spec, subject.manifest.environment, directory.summary()
    requirements = list(info.requirements)
    # A test that was stopped or that broke has no outcome, and leaving it out would be a bias.
    if not (has_fixed_env_seed(spec, info.input_space) or summary.stopped or summary.errors):
        columns = [name for name in directory.columns() if name not in segments.TRAJECTORY_COLUMNS]
        for table in filter(len, directory.tables(columns, pc.field("origin") == "random")):
            cases = segments.cases_from_table(table, info)
            yield ScoredCases.of(cases, segments.results_from_table(table), requirements)
    if sample := context.evaluator(subject.manifest, subject.folder).shared_sample():
        cases, results = sample
        if len(np.unique(cases.env_seeds)) > 1:
            yield ScoredCases.of(cases, results, requirements)
