"""Runs the stages of a sign-off, decides its gate and writes its report.

The random cases of a sign-off's earlier stages, which its estimate may count too.

A test is pooled only if it was drawn from the declared distributions and then run whatever its
input. That holds for a campaign's tests of the origin `random`, and for the sample that gives a
triage its base rate.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain import state
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import apply_waivers, merge_stage_notices
from policyfuzz_services.domain.notices.campaigns import STALE_CAMPAIGN
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.records import Verdict as CrashVerdict
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext, wait_for_campaign
from policyfuzz_services.jobs.envelope.job import least_tests, measure_envelope
from policyfuzz_services.jobs.envelope.models import (
    DEFAULT_TOLERATE,
    ENVELOPES,
    Envelope,
    EnvelopeOptions,
    EnvelopeSpec,
)
from policyfuzz_services.jobs.estimate.job import apply_gate, measure_failure_rate
from policyfuzz_services.jobs.estimate.models import (
    ESTIMATES,
    Estimate,
    EstimateOptions,
    EstimateSpec,
)
from policyfuzz_services.jobs.report.job import campaign_report
from policyfuzz_services.jobs.scores import ScoredCases
from policyfuzz_services.jobs.signoff.models import (
    VERDICTS,
    Signoff,
    SignoffPlan,
    SignoffSpec,
    Spent,
    Verdict,
    write_plan,
)
from policyfuzz_services.jobs.signoff.plan import (
    SHARES,
    episodes_for,
    move_aside,
    overrun,
    planned,
    setup_changes,
)
from policyfuzz_services.jobs.signoff.report import signoff_suites
from policyfuzz_services.jobs.subject import changes_since_campaign, subject_of, without_search
from policyfuzz_services.jobs.triage.job import located, run_triage
from policyfuzz_services.jobs.triage.models import TRIAGES, Triage, TriageOptions
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import ResultSeries, default_report_path
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    cases_from_table,
    codes_from_words,
)
from policyfuzz_services.reporting.junit import check_junit_path, to_junit
from policyfuzz_services.rollout.random_cases import has_fixed_env_seed
from policyfuzz_services.runtime.files import write_atomically
from policyfuzz_services.runtime.identity import with_current_versions

Result = TypeVar("Result", Triage, Envelope, Estimate)

_LEAST_ESTIMATE, _MOST_ENVELOPE = 20, 200_000
# Besides its search for causes, a triage runs about so many times its option `cases`.
_TRIAGE_BATCHES, _SEARCH_SHARE = 14, 0.45


def signoff(work: SignoffSpec, context: JobContext) -> Signoff:
    began = time.monotonic()
    if not (name := work.campaign or work.out):
        raise SetupError("Name a folder for the results with --out.")
    stages = _prepared(work, Path(name), context)
    options, directory = stages.plan.options, stages.directory
    if work.junit and not (options.at_most or options.fail_on):
        raise SetupError("--junit reports a gate; give the rate to stay below with --at-most.")
    junit = check_junit_path(work.junit)
    stages.campaign(began)
    accept = [*(work.spec or directory.manifest.spec).accept, *options.accept]
    summary, modes, limits = directory.summary(), stages.triage(), stages.envelope()
    rate = apply_gate(stages.estimate(), options.at_most, accept)
    of_stages = merge_stage_notices(
        rate.notices, summary.notices, limits.notices if limits else [], modes.notices
    )
    notices = [*stages.notices, *of_stages, *overrun(stages.plan)]
    verdict = Verdict(
        notices=apply_waivers(notices, accept),
        identity=stages.plan.identity,
        estimate=ESTIMATES.add(directory.path, rate),
        envelope=stages.plan.results.get("envelope"),
        triage=stages.plan.results.get("triage"),
    ).decided(options.fail_on, summary, limits, rate)
    VERDICTS.add(directory.path, verdict)
    if junit:
        write_atomically(junit, to_junit(signoff_suites(verdict, rate), "signoff"))
    made = campaign_report(directory, default_report_path(directory.path, is_signoffs=True))
    return Signoff(
        **verdict.model_dump(include={"gate", "evidence", "fail_on", "crash_evidence"}),
        notices=made.notices,
        directory=name,
        campaign=summary,
        triage=located(modes, directory),
        envelope=limits and limits.replace(folder=name),
        estimate=rate.replace(folder=name),
        report=made,
        spent=stages.plan.spent,
    )


def _prepared(work: SignoffSpec, folder: Path, context: JobContext) -> "_Stages":
    """Returns the stages, which reuse only what was measured on the code and libraries of today."""
    directory = CampaignDirectory(folder)
    plan = planned(work, directory, context)
    if not directory.manifest_file.exists():
        return _Stages(directory, plan, context, [])
    context.progress("checking the stored results")
    # A gate that fails on any crash is turned by a change in a single test.
    share = 1 / max(directory.summary().tests, 2) if plan.options.fail_on else plan.options.at_most
    changed = [*setup_changes(plan, work.spec), *changes_since_campaign(directory, context, share)]
    if changed and work.spec:
        moved = move_aside(directory, changed)
        anew = SignoffPlan(spec=work.spec, fix_env_seed=work.fix_env_seed, options=plan.options)
        return _Stages(CampaignDirectory(folder), anew, context, [moved])
    if changed or plan.identity != with_current_versions(directory.manifest, context.code).identity:
        plan = plan.only_campaign()
    return _Stages(directory, plan, context, [STALE_CAMPAIGN(changed=changed)] if changed else [])


class _Stages:
    def __init__(
        self,
        directory: CampaignDirectory,
        plan: SignoffPlan,
        context: JobContext,
        notices: list[Notice],
    ) -> None:
        self.plan, self.directory, self.notices, self._context = plan, directory, notices, context
        self._folder = directory.path
        cache = (context.lasting_folder or self._folder) / ".episodes-pool"
        self._pool = RandomPool(directory, cache)
        self._is_stale = any(notice.code == STALE_CAMPAIGN.code for notice in notices)
        if "triage" not in plan.results:
            self._pool.clear()

    def campaign(self, began: float) -> None:
        if self.plan.spec and "campaign" not in self.plan.spent:
            self._search(began)
        self._store(
            identity=with_current_versions(self.directory.manifest, self._context.code).identity
        )

    def triage(self) -> Triage:
        def run(episodes: int) -> Triage:
            cases = int(np.clip((1 - _SEARCH_SHARE) * episodes / _TRIAGE_BATCHES, 5, 2_000))
            search = int(np.clip(_SEARCH_SHARE * episodes, 1, 30 * cases))
            options = TriageOptions(cases=cases, search_tests=search)
            self._context.on_random_cases = self._pool.keep
            return run_triage(self.directory, options, self._context)

        tests = self.directory.summary().tests
        if self._is_stale:
            # Its crashes are those of other code, and might not even recur.
            return Triage(tests=tests)
        stored = TRIAGES.latest(self._folder) if "triage" not in self.plan.results else None
        if stored and (stored.tests, stored.identity) == (tests, self.plan.identity):
            self._store(results=self.plan.results | {"triage": TRIAGES.add(self._folder, stored)})
        return self._stage("triage", TRIAGES, run, lambda found: found.episodes)

    def envelope(self) -> Envelope | None:
        tolerate = self.plan.options.tolerate or DEFAULT_TOLERATE
        if not (least := least_tests(self.directory.manifest.environment.input_space)):
            return None

        def run(episodes: int) -> Envelope:
            tests = max(min(episodes, _MOST_ENVELOPE), least)
            options = EnvelopeOptions(tolerate=tolerate, tests=tests)
            work = EnvelopeSpec(campaign=str(self._folder), fix_env_seed=self.plan.fix_env_seed)
            found = measure_envelope(subject_of(work, None, self._context), options, self._context)
            return found.replace(options={"tolerate": tolerate})

        return self._stage("envelope", ENVELOPES, run, lambda found: found.tests)

    def estimate(self) -> Estimate:
        at_most = self.plan.options.at_most

        def run(episodes: int) -> Estimate:
            work = EstimateSpec(campaign=str(self._folder), fix_env_seed=self.plan.fix_env_seed)
            subject = subject_of(work, None, self._context)
            if self._is_stale:
                subject = without_search(subject, self._context)
            options = EstimateOptions(at_most=at_most, tests=max(episodes, _LEAST_ESTIMATE))
            pooled = [] if self._is_stale else self._pool.observed(subject.manifest)
            found = measure_failure_rate(subject, options, self._context, pooled)
            # Its number of tests was the sign-off's choice, and no option of the user's.
            return found.replace(options={"at_most": at_most} if at_most else {})

        found = self._stage("estimate", ESTIMATES, run, lambda found: found.episodes)
        self._pool.clear()
        return found

    def _search(self, began: float) -> None:
        spec, options, share = self.plan.spec, self.plan.options, SHARES["campaign"]
        assert spec
        place = self._folder.resolve()
        campaigns = self._context.campaigns(place.parent, bool(options.at_most or options.fail_on))
        self._context.progress("checking the set-up")
        if not self.directory.manifest_file.exists():
            tests, seconds = options.tests, options.time
            own = spec.replace(tests=tests and int(share * tests), time=seconds and share * seconds)
            campaigns.submit(own, place.name)
        elif self.directory.summary().status != "finished":
            self._context.runner_for(self.directory)
            campaigns.resume(place.name, Resources())
        self._store()
        summary = wait_for_campaign(
            campaigns, place.name, "Searching for failures", self._context, "sign-off"
        )
        seconds = max(time.monotonic() - began, summary.seconds)
        self._store(spent={"campaign": Spent(episodes=summary.tests, seconds=seconds)})

    def _stage(
        self,
        stage: str,
        series: ResultSeries[Result],
        run: Callable[[int], Result],
        episodes_of: Callable[[Result], int],
    ) -> Result:
        """Returns the stage's stored result, or else runs it and adds its result to the folder."""
        if stored := series.find(self._folder, self.plan.results.get(stage)):
            return stored
        # The stored number, so that a stage which goes on finds its episodes again.
        if stage not in self.plan.episodes:
            episodes = episodes_for(stage, self.plan, self.directory.summary())
            self._store(episodes=self.plan.episodes | {stage: episodes})
        began = time.monotonic()
        found = run(self.plan.episodes[stage])
        spent = Spent(episodes=episodes_of(found), seconds=time.monotonic() - began)
        results = self.plan.results | {stage: series.add(self._folder, found)}
        self._store(spent=self.plan.spent | {stage: spent}, results=results)
        return found

    def _store(self, **changes: object) -> None:
        self.plan = self.plan.replace(**changes)
        write_plan(self._folder, self.plan)


_EXTRA = "extra_"


class RandomPool:
    def __init__(self, directory: CampaignDirectory, cache: Path) -> None:
        """`cache` keeps the triage's sample, so that a sign-off that goes on counts it too."""
        self._directory, self._cache = directory, cache
        self._file = cache / "triage.safetensors"

    def keep(self, cases: Cases, results: Results) -> None:
        """Stores a triage's sample, if its environment seeds vary and no case ended in an error."""
        if not any(results.errors) and len(np.unique(cases.env_seeds)) > 1:
            requirements = list(self._directory.manifest.environment.requirements)
            write_atomically(self._file, state.dumps(ScoredCases.of(cases, results, requirements)))

    def clear(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def observed(self, measuring: Manifest) -> list[ScoredCases]:
        """Returns the tests that were drawn as an estimate under `measuring` draws its own."""
        # With one environment seed, an estimate draws without repeats, and others' cases would be.
        if not measuring.spec.vary_env_seed:
            return []
        parts = list(self._of_campaign())
        with suppress(OSError, SetupError):
            parts.append(state.loads(self._file.read_bytes()))
        return parts

    def _of_campaign(self) -> Iterator[ScoredCases]:
        directory = self._directory
        spec, info, summary = (
            directory.manifest.spec,
            directory.manifest.environment,
            directory.summary(),
        )
        # A test that was stopped or that broke has no outcome, and leaving it out would be a bias.
        if has_fixed_env_seed(spec, info.input_space) or summary.stopped or summary.errors:
            return
        is_random = pc.field("origin") == "random"
        columns = [name for name in directory.columns() if name not in TRAJECTORY_COLUMNS]
        for table in filter(len, directory.tables(columns, is_random)):
            yield ScoredCases.of(
                cases_from_table(table, info), _results_of(table), list(info.requirements)
            )


def _results_of(table: pa.Table) -> Results:
    extras = (name for name in table.column_names if name.startswith(_EXTRA))
    return Results(
        outcomes=codes_from_words(table["outcome"], Outcome),
        verdicts=codes_from_words(table["verdict"], CrashVerdict),
        steps=table["steps"].to_numpy(),
        returns=table["return"].to_numpy(),
        final_states=np.zeros((len(table), 0), dtype=np.float32),
        trajectory_hashes=table["trajectory_hash"].to_numpy(),
        extras={name.removeprefix(_EXTRA): table[name].to_numpy() for name in extras},
        errors=[""] * len(table),
    )
