"""Estimates a failure rate, notes what limits it, and stores it with its gate."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import gates
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.campaigns import RESUMED_WITH_CHANGES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import RandomStream, SampleBlock, stream_rng
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.estimate import models
from policyfuzz_services.jobs.estimate import notices as kinds
from policyfuzz_services.jobs.estimate.budget import (
    MAX_DEFAULT_TESTS,
    MIN_RARE_TESTS,
    Budget,
    choose_budget,
)
from policyfuzz_services.jobs.estimate.earlier_tests import earlier_tests
from policyfuzz_services.jobs.estimate.gate import apply_gate
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateOptions, EstimateSpec, Span
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.estimate.report import estimate_suites
from policyfuzz_services.jobs.estimate.sampling import LearningAids, Sampler
from policyfuzz_services.jobs.estimate.stretching import Stretching, stretched_setup
from policyfuzz_services.jobs.measurement import FailingCase
from policyfuzz_services.jobs.scores import ScoredCases, Scorer, check_names
from policyfuzz_services.jobs.subject import (
    Subject,
    changes_since_campaign,
    load_subject,
    with_stored_options,
)
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting.endings import CrashWords, count_endings, robot_endings
from policyfuzz_services.reporting.junit import check_junit_path, to_junit
from policyfuzz_services.reporting.motion.counts import MotionCounter
from policyfuzz_services.rollout.evaluator import Evaluator, affordable_episodes
from policyfuzz_services.rollout.random_cases import sample_notices
from policyfuzz_services.runtime.files import write_atomically

_DEFAULT_SECONDS = 600
_CACHE_LABEL = "estimate"
_MAX_LIKELIEST = 5
_SAME_DIRECTION_COSINE = 0.7
_FINDINGS = {
    "no-failure": "and none of them failed",
    "no-pattern": "and showed no pattern of failures",
    "too-rare": "but did not teach where random cases fail",
    "too-rare-with-slope": "and found failures only in extreme cases",
}


def estimate(work: EstimateSpec, context: JobContext) -> Estimate:
    """Runs the estimate job, and stores its result and its JUnit file where it has those."""
    options = with_stored_options(work.options, models.ESTIMATES, work.campaign)
    if work.spec and not options.tests:
        if work.spec.time:
            raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
        options = options.replace(tests=work.spec.tests)
    if options.method in ("importance", "subset") and 0 < (options.tests or 0) < MIN_RARE_TESTS:
        raise SetupError(f"--method {options.method} needs at least {MIN_RARE_TESTS:,} tests.")
    if work.junit and not options.at_most:
        raise SetupError("--junit reports a gate; give the rate to stay below with --at-most.")
    junit = check_junit_path(work.junit)
    subject = load_subject(work, options.seed, context, bool(options.at_most))
    if work.campaign and changes_since_campaign(CampaignDirectory(Path(work.campaign)), context):
        subject = subject.without_stale_search(context)
    result = subject.store(models.ESTIMATES, measure_failure_rate(subject, options, context))
    if junit:
        write_atomically(junit, to_junit(estimate_suites(result), "estimate"))
    return result


def measure_failure_rate(
    subject: Subject,
    options: EstimateOptions,
    context: JobContext,
    pooled: Sequence[ScoredCases] = (),
) -> Estimate:
    """Returns an estimate with its gate. `pooled` holds random cases that have run already."""
    manifest, info = subject.manifest, subject.manifest.environment
    affordable = affordable_episodes(info, _DEFAULT_SECONDS, 0, MAX_DEFAULT_TESTS)
    budget = choose_budget(options, affordable, sum(map(len, pooled)))
    evaluator = context.evaluator(manifest, subject.folder, sensitivity=options.at_most)
    evaluator.cache_label = _CACHE_LABEL
    with context.counting("estimating the failure rate", max(budget.plain, budget.rare)):
        result = _sample_rate(
            evaluator, budget, pooled, lambda: _learning_aids(subject, evaluator, context)
        )
    notices = result.notices
    if (search := subject.search) and search.tests:
        # What the search has shown about the set-up holds for these cases too.
        doubts = [n for n in search.notices if n.can_block and n.code != RESUMED_WITH_CHANGES.code]
        notices = gates.drop_settled_notices(notices, search.notices)
        notices = gates.merge_stage_notices(notices, doubts)
    result = subject.stamp(result.replace(notices=notices), options)
    return apply_gate(result, options.at_most, [*manifest.spec.accept, *options.accept])


def _learning_aids(subject: Subject, evaluator: Evaluator, context: JobContext) -> LearningAids:
    """Returns the tests that other jobs have run, and a way to run stronger disturbances."""
    earlier = earlier_tests(subject, evaluator)
    if not (stretched := stretched_setup(subject.manifest, evaluator.simulation)):
        return LearningAids(earlier)
    manifest, names = stretched
    # Nothing has promised that episodes work beyond the ranges, and no rate rests on these.
    stronger = context.evaluator(manifest, subject.folder, keep_errors=True)
    return LearningAids(earlier, Stretching(names, Scorer(stronger).score))


def _sample_rate(
    evaluator: Evaluator,
    budget: Budget,
    pooled: Sequence[ScoredCases],
    aids: Callable[[], LearningAids],
) -> Estimate:
    """Spends the budget, and returns the rates with the failing cases and the sample's notices."""
    spec, info, scorer = evaluator.manifest.spec, evaluator.info, Scorer(evaluator)
    rng = stream_rng(spec.seed, RandomStream.SUBSET_SIMULATION)
    draw = functools.partial(evaluator.draw_cases, rng=rng)
    space = NormalSpace(info.input_space, draw, _samples_as_declared(evaluator))
    # The other methods draw with repeats, unlike the different cases of a finite space.
    if not spec.vary_env_seed and info.input_space.size < 100 * budget.rare:
        budget = Budget(plain=budget.plain)
    random = evaluator.draw_distinct_cases(max(budget.plain, budget.rare), SampleBlock.ESTIMATE)
    ended, motion = Counter[str](), MotionCounter.of(info)

    def count_details(scored: ScoredCases) -> None:
        """Counts the endings of random cases, and their way through any motion."""
        ended.update(count_endings(robot_endings(info), scored.extras))
        if motion and scored.steps is not None:
            motion.add(scored.steps, scored.extras)

    sampler = Sampler(random, scorer.score, check_names(info), count_details)
    for scored in pooled:
        sampler.add_pooled(scored)
    pooled_count = sampler.drawn
    sampler.measure(budget, space, rng, aids)
    if not sampler.tests:
        raise SetupError(f"The environment refused all {sampler.drawn} cases.")
    drawn = sampler.drawn - pooled_count
    notices = sample_notices(spec, info.input_space, drawn + sampler.is_exhausted, drawn)
    if 2 * sampler.different_episodes < sampler.tests:
        notices.append(kinds.FEW_EPISODES(tests=sampler.tests, episodes=sampler.different_episodes))
    if pooled_count:
        notices.append(kinds.TESTS_POOLED(tests=pooled_count))
    result = sampler.estimate()
    notices += _risk_notices(sampler, sampler.episodes - drawn)
    return result.replace(
        failing_inputs={
            c.name: Span(low=sampler.lowest_failing[column], high=sampler.highest_failing[column])
            for column, c in enumerate(info.input_space.coordinates)
            if sampler.failing and c.kind in ("real", "integer") and c.low != c.high
        },
        broken=dict(zip(info.requirements, sampler.broken[1:].tolist(), strict=True)),
        ended=dict(ended),
        motion=motion.counts() if motion else None,
        likeliest=_likeliest_failures(sampler.failing, space, info),
        notices=[*notices, *_subset_notices(sampler, evaluator.manifest), *scorer.setup_notices()],
    )


def _samples_as_declared(evaluator: Evaluator) -> bool:
    """Returns whether the environment draws its inputs as its input space declares."""
    space = evaluator.info.input_space
    if not np.isfinite(space.high - space.low).all():
        return False
    inputs = evaluator.simulation.sample(evaluator.manifest.spec.agent_env, 8, 0)
    return np.allclose(inputs, space.sample(8, np.random.default_rng(0)))


def _risk_notices(sampler: Sampler, learning_tests: int) -> Iterator[Notice]:
    """Yields a notice on whether the learned risk gave the rate, if it was learned."""
    if sampler.importance:
        yield kinds.IMPORTANCE_USED()
    elif sampler.lesson and not sampler.subset:
        yield kinds.RISK_NOT_USED(tests=learning_tests, finding=_FINDINGS[sampler.lesson])


def _subset_notices(sampler: Sampler, manifest: Manifest) -> Iterator[Notice]:
    """Yields notices on whether subset simulation gave the rate, and on what it left out."""
    if not (subset := sampler.subset):
        return
    if subset.overall:
        yield kinds.SUBSET_USED(bound=sampler.plain_bound(sampler.failures))
    elif sampler.overall.reliable:
        yield kinds.SUBSET_NOT_NEEDED(reason=subset.reason)
    else:
        yield kinds.SUBSET_UNRELIABLE(reason=subset.reason)
    if subset.leaves_out_crash_rule and CrashWords.of(manifest).has_rule:
        yield kinds.CRASH_RULE_LEFT_OUT(bound=sampler.plain_bound(int(sampler.broken[0])))
    if subset.unreached:
        names = check_names(manifest.environment)
        yield kinds.CHECKS_TOO_RARE(checks=[names[check] for check in subset.unreached])


def _likeliest_failures(
    batches: list[ScoredCases], space: NormalSpace, info: EnvironmentInfo
) -> list[FailingCase]:
    """Returns the failures nearest to the middle of the distributions, in different directions."""
    if not batches:
        return []
    failing = ScoredCases.concatenate(batches)
    points = space.to_points(failing.cases)
    distances = np.linalg.norm(points, axis=1)
    directions = points / np.maximum(distances, 1e-9)[:, None]
    candidates, likeliest = np.argsort(distances, kind="stable"), list[FailingCase]()
    while len(candidates) and len(likeliest) < _MAX_LIKELIEST:
        row, candidates = candidates[0], candidates[1:]
        likeliest.append(failing.failing_case(row, info))
        breaks_same = (failing.broken[candidates] == failing.broken[row]).all(axis=1)
        points_elsewhere = directions[candidates] @ directions[row] < _SAME_DIRECTION_COSINE
        candidates = candidates[~breaks_same | points_elsewhere]
    return likeliest
