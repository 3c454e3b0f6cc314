"""Compares a new agent with a campaign's own: on fresh cases, and on the stored ones."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence, crash_rule_evidence
from policyfuzz_services.campaign.preflight import isolate_episodes_if_needed
from policyfuzz_services.campaign.resolve import resolve_policy
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.gates import apply_waivers, decide_gate
from policyfuzz_services.domain.notices.campaigns import CASES_REFUSED, TEST_ERROR
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import SampleBlock
from policyfuzz_services.domain.records import Cases, Outcome, Results
from policyfuzz_services.domain.services import PolicyStore
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec, ResolvedSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.own_adapters import refuse_unlike_conditions
from policyfuzz_services.jobs.regress import models
from policyfuzz_services.jobs.regress import notices as kinds
from policyfuzz_services.jobs.regress.evidence import Evidence, min_default_cases, weigh_evidence
from policyfuzz_services.jobs.regress.models import (
    ModeChange,
    Regression,
    RegressOptions,
    RegressSpec,
)
from policyfuzz_services.jobs.regress.report import Change, RerunTest, regression_suites
from policyfuzz_services.jobs.scores import ScoredCases, Scores, about_agent, check_names
from policyfuzz_services.jobs.subject import stale_agent_notices
from policyfuzz_services.jobs.triage.models import TRIAGES, Triage
from policyfuzz_services.metrics.analysis.crashes import read_campaign_log
from policyfuzz_services.metrics.store.directory import (
    IS_PASS,
    CampaignDirectory,
    sample_cases,
    sample_rows,
)
from policyfuzz_services.reporting.endings import known_endings
from policyfuzz_services.reporting.junit import check_junit_path, to_junit
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout import random_cases
from policyfuzz_services.rollout.evaluator import Evaluator, affordable_episodes, split_for_memory
from policyfuzz_services.runtime.files import write_atomically

_TRIAL_CASES = 4
_FRESH_SECONDS, _MAX_DEFAULT_FRESH = 20, 5_000
_PASSES_SECONDS, _MIN_DEFAULT_PASSES = 10, 10


def regress(work: RegressSpec, context: JobContext) -> Regression:
    """Runs the regress job, and writes its JUnit file if it has one. It stores no result."""
    directory, options = CampaignDirectory(Path(work.campaign)), work.options
    junit = check_junit_path(work.junit)
    try:
        triage, notices = TRIAGES.latest(directory.path), []
    except SetupError:
        triage, notices = None, [kinds.TRIAGE_UNREADABLE()]
    context.load_campaign(directory)
    spec, info = directory.manifest.spec, directory.manifest.environment
    new_agent = _resolve_new_agent(work, spec.agent, context.backends.metrics)
    margin = options.margin or models.DEFAULT_MARGIN
    notices += stale_agent_notices(directory, context, margin)
    manifest = directory.manifest.replace(spec=_fresh_spec(spec, options))
    evaluator = context.evaluator(manifest, directory.path, keep_errors=True, sensitivity=margin)
    new_evaluator = evaluator
    if work.env:
        own = _with_own_adapter(manifest, work.env, new_agent, context)
        new_evaluator = context.evaluator(own, directory.path, keep_errors=True, sensitivity=margin)
    agents = _AgentPair(evaluator, new_evaluator, new_agent)
    agents.check_runnable(random_cases.draw_sample_block(evaluator.simulation, spec, _TRIAL_CASES))

    options = options.replace(accept=[*spec.accept, *options.accept])
    affordable = affordable_episodes(info, _FRESH_SECONDS, 0, _MAX_DEFAULT_FRESH)
    count = options.cases or max(affordable, min_default_cases(options))
    with context.counting("running both agents on fresh cases", 2 * count):
        before, after, fresh_notices = agents.run_fresh(count)
    fresh_errors = list(agents.errors)
    crashes, passes = _rerun_stored_tests(directory, agents, options, context)

    endings = known_endings(manifest)
    evidence = weigh_evidence(before, after, check_names(info), options, endings)
    notices += [*agents.setup_notices(), *fresh_notices, *evidence.notices]
    if agents.errors:
        notices.append(TEST_ERROR(error=agents.errors[0]))
    if unconfirmed := directory.summary().unconfirmed:
        notices.append(
            kinds.UNCONFIRMED_LEFT_OUT(crashes=format_count(unconfirmed, "stored crash"))
        )
    result = _decide(
        evidence, [*crashes, *passes], len(agents.errors), notices, triage, options, endings
    )
    if junit:
        suites = regression_suites(result, fresh_errors, crashes, passes)
        write_atomically(junit, to_junit(suites, "regress"))
    return result


class _AgentPair:
    """Runs the old agent, which is the evaluator's own, and the new one on the same cases."""

    def __init__(self, evaluator: Evaluator, of_new: Evaluator, new_agent: PolicySpec) -> None:
        """Takes the evaluator of each agent, which is one unless the new has its own adapter."""
        self.errors: list[str] = []
        """The message of each broken episode, which names its agent and its case."""
        self._evaluator, self._info = evaluator, evaluator.info
        self._evaluators = {"old": evaluator, "new": of_new}
        self._new_manifest = of_new.manifest.with_spec(agent=new_agent, validator=None)
        self._policies = {"old": evaluator.manifest.spec.agent, "new": new_agent}
        self._evidence = Counter[str]()

    def check_runnable(self, cases: Cases) -> None:
        """Refuses an agent that cannot run on a few cases, and isolates episodes if they need it.

        Pinning an error on each of thousands of cases would take long, and tell no more.
        """
        for role in self._policies:
            try:
                _, errors = self._run(role, cases)
            except SetupError as error:
                raise SetupError(f"The {role} agent cannot run. {error}") from error
            if len(errors) == len(cases):
                raise EpisodeError(errors[0])
        self.errors.clear()
        if self._info.repeatable:
            env = isolate_episodes_if_needed(self._new_manifest, self._evaluator.runner).spec.env
            for evaluator in self._evaluators.values():
                own = evaluator.manifest.spec.env.replace(one_at_a_time=env.one_at_a_time)
                evaluator.manifest = evaluator.manifest.with_spec(env=own)

    def run_fresh(self, count: int) -> tuple[Scores, Scores, list[Notice]]:
        """Returns the old and the new agent's scores on new random cases, and notices about those.

        The search picked its cases by the old agent's outcomes, so only fresh ones are fair.
        """
        drawn = self._evaluator.draw_distinct_cases(count, SampleBlock.REGRESS)
        batches = [[self._score(role, cases) for role in self._policies] for cases in drawn]
        before, after = map(Scores.concatenate, zip(*batches, strict=True))
        spec = self._evaluator.manifest.spec
        notices = random_cases.sample_notices(spec, self._info.input_space, count, len(before))
        # Errors have a notice of their own.
        if not self.errors:
            if refused := int(np.sum(~before.complete)):
                notices.append(CASES_REFUSED(refused=refused))
            if unjudged := int(np.sum(before.complete & ~after.complete)):
                notices.append(kinds.NEW_AGENT_UNJUDGED(cases=unjudged))
        complete = before.complete & after.complete
        return before[complete], after[complete], notices

    def rerun_stored(self, cases: Cases, recorded: Outcome) -> Iterator[RerunTest]:
        """Runs the new agent on tests with the outcome `recorded`, and yields how each changed."""
        same: Change = "still_failing" if recorded == Outcome.CRASH else "still_passing"
        changed: Change = "fixed" if recorded == Outcome.CRASH else "newly_failing"
        for batch in split_for_memory(cases, self._info):
            results, errors = self._run("new", batch)
            after = results.outcomes
            # Another CPU rounds in another way, so the old agent must show the difference here.
            rows = np.flatnonzero((after != recorded) & (after != Outcome.ERROR))
            before = np.full(len(batch), recorded)
            if len(rows):
                old_results, old_errors = self._run("old", batch[rows])
                before[rows] = old_results.outcomes
                errors |= {int(rows[place]): error for place, error in old_errors.items()}
            for row, test in enumerate(batch.ids.tolist()):
                change = same if after[row] == recorded else changed
                if before[row] != recorded or after[row] == Outcome.INVALID:
                    change = "unreproduced"
                detail = errors.get(row) or self._info.show_case(batch, row)
                yield RerunTest(test, "error" if row in errors else change, detail)

    def setup_notices(self) -> list[Notice]:
        """Returns the warnings about both set-ups, since a wrong old agent is too easy to match."""
        cautions = SetupCautions(self._new_manifest, self._evaluator.simulation)
        notices = cautions.notices(self._evidence)
        return notices + [
            about_agent(notice, "old", "In the old agent's campaign")
            for notice in self._policies["old"].notices
            if notice.is_caution and notice not in notices
        ]

    def _score(self, role: str, cases: Cases) -> Scores:
        """Runs the "old" or the "new" agent on fresh cases, and returns its scores."""
        results, _ = self._run(role, cases, is_fresh=True)
        return ScoredCases.of(cases, results, list(self._info.requirements)).scores

    def _run(
        self, role: str, cases: Cases, is_fresh: bool = False
    ) -> tuple[Results, dict[int, str]]:
        """Runs the "old" or the "new" agent, and returns its results and its errors by row."""
        # One stored case decides a strict gate, and no check of a few episodes covers them all.
        cached = is_fresh or not self._new_manifest.spec.names_code
        results = self._evaluators[role].run(cases, policy=self._policies[role], cached=cached)
        evidence = count_evidence(results)
        self._evidence += evidence if is_fresh and role == "new" else crash_rule_evidence(evidence)
        errors = {
            row: f"With the {role} agent, on {self._info.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
            if error
        }
        self.errors += errors.values()
        return results, errors


def _resolve_new_agent(work: RegressSpec, old: PolicySpec, policies: PolicyStore) -> PolicySpec:
    """Returns the new agent, set up as the old one was in all that the user has not stated."""
    if (new := resolve_policy(work.agent, None, policies)) is None:
        raise SetupError("Name the new agent with --agent.")
    before = Bundle.from_bytes(policies.get_policy(old.policy)).description
    bundle = Bundle.from_bytes(policies.get_policy(new.policy))
    after = bundle.description
    if bundle.graph and "frame_stack" not in work.stated and after.frame_stack < before.frame_stack:
        stacked = replace(bundle, description=after.replace(frame_stack=before.frame_stack))
        new = new.replace(policy=policies.put_policy(stacked.to_bytes()))
    lacks_statistics = before.normalisation and bundle.graph and not after.normalisation
    if lacks_statistics and "statistics" not in work.stated:
        new = new.replace(notices=[*new.notices, kinds.STATISTICS_DROPPED()])
    if "stochastic" not in work.stated:
        new = new.replace(stochastic=old.stochastic and not after.deterministic_because)
    return new if "wrappers" in work.stated else new.replace(wrappers=old.wrappers)


def _with_own_adapter(
    manifest: Manifest, env: EnvironmentSpec, agent: PolicySpec, context: JobContext
) -> Manifest:
    """Returns the manifest of a new agent in its own environment, if that gives the same cases."""
    env = env.replace(one_at_a_time=env.one_at_a_time or manifest.spec.env.one_at_a_time)
    own = manifest.with_spec(env=env, agent=agent)
    own = own.replace(environment=context.backends.simulation.describe(own.spec.agent_env))
    refuse_unlike_conditions(manifest, own)
    return own


def _fresh_spec(spec: ResolvedSpec, options: RegressOptions) -> ResolvedSpec:
    """Returns the campaign's spec with the seeds that the options give to the fresh cases."""
    spec = random_cases.held_out_spec(spec).replace(seed=options.seed)
    if options.env_seed is None:
        return spec
    varies = options.env_seed == "vary"
    return spec.replace(vary_env_seed=varies, env_seed=0 if varies else int(options.env_seed))


def _rerun_stored_tests(
    directory: CampaignDirectory, agents: _AgentPair, options: RegressOptions, context: JobContext
) -> tuple[list[RerunTest], list[RerunTest]]:
    """Returns how the new agent does on the campaign's crashes, and on a sample of its passes."""
    crashes = read_campaign_log(directory).crashes.cases
    if options.crashes is not None:
        crashes = crashes[sample_rows(crashes.ids, options.crashes)]
    info = directory.manifest.environment
    usual = affordable_episodes(info, _PASSES_SECONDS, _MIN_DEFAULT_PASSES, models.DEFAULT_PASSES)
    passes = sample_cases(directory, IS_PASS, usual if options.passes is None else options.passes)
    with context.counting("running the new agent on stored cases", len(crashes) + len(passes)):
        of_crashes = list(agents.rerun_stored(crashes, Outcome.CRASH))
        return of_crashes, list(agents.rerun_stored(passes, Outcome.PASS))


def _decide(
    fresh: Evidence,
    reruns: list[RerunTest],
    errors: int,
    notices: list[Notice],
    triage: Triage | None,
    options: RegressOptions,
    endings: list[str] | None,
) -> Regression:
    """Returns the result, with the gate that the fresh cases, the reruns and the notices give."""

    tests = {change: [r.test for r in reruns if r.change == change] for change in get_args(Change)}
    failing = {change: tests[change] for change in ("still_failing", "newly_failing")}
    if unreproduced := len(tests["unreproduced"]):
        notices = [*notices, kinds.UNREPRODUCED(cases=format_count(unreproduced, "stored case"))]
    if fresh.returns and fresh.returns.difference.high < 0:
        notices = [*notices, kinds.LOWER_RETURN()]
    evidence = fresh.gate
    if options.strict and any(failing.values()):
        evidence = "fail"
    elif errors and evidence == "pass":
        evidence = "inconclusive"
    notices = apply_waivers(notices, options.accept)
    gate, changes = decide_gate(evidence, notices), dict(fresh.changes)
    overall, alpha_per_check = changes.pop(models.ANY_FAILURE), options.alpha / len(fresh.checks)
    return Regression(
        gate=gate,
        evidence=evidence,
        passed=gate == "pass",
        worse=fresh.worse,
        paired=overall.paired,
        checks=fresh.checks,
        distinct_episodes=fresh.distinct_episodes,
        alpha=options.alpha,
        strict=options.strict,
        endings=endings,
        **{change: len(ids) for change, ids in tests.items() if change != "error"},
        errors=errors,
        failing_tests=failing,
        modes=[
            ModeChange(
                mode=mode.number,
                rule=mode.confirmed.text if mode.confirmed else None,
                fixed=len(set(mode.tests).intersection(tests["fixed"])),
                still_failing=len(set(mode.tests).intersection(tests["still_failing"])),
            )
            for mode in (triage.modes if triage else [])
            if not mode.shared
        ],
        notices=notices,
        difference=overall.difference,
        smallest_visible_loss=overall.paired.smallest_visible_loss(alpha_per_check),
        returns=fresh.returns,
        requirements=changes,
        margin=options.margin,
    )
