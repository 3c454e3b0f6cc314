"""Runs an estimate, notes what limits it, and stores it.

Decides the gate of an estimate. By default only a bound that assumes nothing can pass it.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import (
    Gate,
    apply_waivers,
    decide_gate,
    drop_settled_notices,
    merge_stage_notices,
)
from policyfuzz_services.domain.notices.campaigns import IDENTICAL_EPISODES, RESUMED_WITH_CHANGES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.statistics import clopper_pearson_interval, tests_needed_to_bound
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.estimate.chains import NormalSpace
from policyfuzz_services.jobs.estimate.models import (
    ESTIMATES,
    Estimate,
    EstimateOptions,
    EstimateSpec,
    Span,
)
from policyfuzz_services.jobs.estimate.notices import (
    CHECKS_TOO_RARE,
    CRASH_RULE_LEFT_OUT,
    FEW_EPISODES,
    SUBSET_ASSUMPTION,
    SUBSET_NOT_NEEDED,
    SUBSET_UNRELIABLE,
    SUBSET_USED,
    TESTS_POOLED,
)
from policyfuzz_services.jobs.estimate.report import estimate_suites
from policyfuzz_services.jobs.estimate.sampling import (
    LEAST_SUBSET_BUDGET,
    MOST_DEFAULT_TESTS,
    Budget,
    Sampler,
    choose_budget,
)
from policyfuzz_services.jobs.measurement import FailingCase
from policyfuzz_services.jobs.scores import Observer, ScoredCases, check_names, episode_cache
from policyfuzz_services.jobs.subject import (
    Subject,
    changes_since_campaign,
    stated_options,
    subject_of,
    with_stored_options,
    without_search,
)
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting.junit import check_junit_path, to_junit
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.random_cases import draw_cases, draw_distinct_cases, sample_notices
from policyfuzz_services.runtime.files import write_atomically

_OF_GATE = (IDENTICAL_EPISODES.code, SUBSET_ASSUMPTION.code)


def apply_gate(found: Estimate, at_most: float | None, accept: Collection[str]) -> Estimate:
    """Returns the estimate with its waivers and, if there is a limit, with its gate."""
    notices = [notice for notice in found.notices if notice.code not in _OF_GATE]
    if not at_most:
        return found.replace(notices=apply_waivers(notices, accept))
    evidence, assumptions = _evidence(found, at_most)
    notices = apply_waivers([*notices, *assumptions], accept)
    gate = decide_gate(evidence, notices)
    return found.replace(
        notices=notices, at_most=at_most, evidence=evidence, gate=gate, passed=gate == "pass"
    )


def _evidence(found: Estimate, at_most: float) -> tuple[Gate, list[Notice]]:
    """Returns what the episodes show, and the assumptions without which they do not show it."""
    assert found.plain_bound is not None
    if found.low > at_most:
        return "fail", []
    if found.plain_bound < at_most:
        return "pass", []
    repeats = IDENTICAL_EPISODES(cases=found.tests, episodes=found.different_episodes)
    if clopper_pearson_interval(found.failures, found.tests)[1] < at_most:
        return "pass", [repeats]
    if found.method == "subset" and found.high < at_most:
        assumption = SUBSET_ASSUMPTION(
            bound=found.plain_bound, needed=tests_needed_to_bound(at_most)
        )
        return "pass", [assumption, repeats] if found.is_mostly_repeats else [assumption]
    return "inconclusive", []


_DEFAULT_SECONDS = 600
_MOST_SHOWN = 5
_ALIKE_COSINE = 0.7


def estimate(work: EstimateSpec, context: JobContext) -> Estimate:
    options = with_stored_options(work.options, ESTIMATES, work.campaign)
    if work.spec and not options.tests:
        if work.spec.time:
            raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
        options = options.replace(tests=work.spec.tests)
    if options.method == "subset" and 0 < (options.tests or 0) < LEAST_SUBSET_BUDGET:
        raise SetupError(f"Subset simulation needs at least {LEAST_SUBSET_BUDGET:,} tests.")
    if work.junit and not options.at_most:
        raise SetupError("--junit reports a gate; give the rate to stay below with --at-most.")
    junit = check_junit_path(work.junit)
    subject = subject_of(work, options.seed, context, bool(options.at_most))
    if work.campaign and changes_since_campaign(CampaignDirectory(Path(work.campaign)), context):
        subject = without_search(subject, context)
    found = measure_failure_rate(subject, options, context)
    if subject.folder:
        ESTIMATES.add(subject.folder, found)
        found = found.replace(folder=str(subject.folder))
    if junit:
        write_atomically(junit, to_junit(estimate_suites(found), "estimate"))
    return found


def measure_failure_rate(
    subject: Subject,
    options: EstimateOptions,
    context: JobContext,
    pooled: Sequence[ScoredCases] = (),
) -> Estimate:
    """Returns an estimate with its gate. `pooled` holds random cases that have run already."""
    manifest = subject.manifest
    most = affordable_episodes(manifest.environment, _DEFAULT_SECONDS, 0, MOST_DEFAULT_TESTS)
    budget = choose_budget(options, most, sum(map(len, pooled)))
    with episode_cache(context, subject.folder, "estimate") as cache:
        observer = Observer(manifest, context, cache)
        with context.counting("estimating the failure rate", max(budget.plain, budget.subset)):
            found = _measure(observer, context.runner.simulation, budget, pooled)
    if (search := subject.search) and search.tests:
        # What the search has shown about the set-up holds for these cases too.
        doubts = [notice for notice in search.notices if notice.code != RESUMED_WITH_CHANGES.code]
        doubts = [notice for notice in doubts if notice.can_block]
        found = found.replace(
            notices=merge_stage_notices(drop_settled_notices(found.notices, search.notices), doubts)
        )
    found = found.replace(identity=manifest.identity, options=stated_options(options))
    return apply_gate(found, options.at_most, [*manifest.spec.accept, *options.accept])


def _measure(
    observer: Observer, simulation: Simulation, budget: Budget, pooled: Sequence[ScoredCases]
) -> Estimate:
    spec, info = observer.manifest.spec, observer.manifest.environment
    rng = stream_rng(spec.seed, RandomStream.SUBSET_SIMULATION)
    space = _normal_space(observer.manifest, simulation, rng)
    # Chains draw with repeats, which the different cases of a finite space do not resemble.
    if not spec.vary_env_seed and info.input_space.size < 100 * budget.subset:
        budget = Budget(plain=budget.plain, subset=0)
    random = draw_distinct_cases(simulation, spec, max(budget.plain, budget.subset))
    sampler = Sampler(random, observer, check_names(info))
    for observed in pooled:
        sampler.add(observed)
    from_elsewhere = sampler.drawn
    sampler.measure(budget, space, rng)
    if not sampler.tests:
        raise SetupError(f"The environment refused all {sampler.drawn} cases.")
    drawn = sampler.drawn - from_elsewhere
    notices = sample_notices(
        spec, info.input_space, drawn if sampler.subset else budget.plain, drawn
    )
    if 2 * sampler.different_episodes < sampler.tests:
        notices.append(FEW_EPISODES(tests=sampler.tests, episodes=sampler.different_episodes))
    if from_elsewhere:
        notices.append(TESTS_POOLED(tests=from_elsewhere))
    return sampler.estimate().replace(
        failing_inputs={
            c.name: Span(low=sampler.least[column], high=sampler.most[column])
            for column, c in enumerate(info.input_space.coordinates)
            if sampler.failing and c.kind in ("real", "integer") and c.low != c.high
        },
        broken=dict(zip(info.requirements, sampler.broken[1:].tolist(), strict=True)),
        likeliest=list(_likeliest(sampler.failing, space, info)),
        notices=[*notices, *_subset_notices(sampler, info), *observer.notices()],
    )


def _normal_space(
    manifest: Manifest, simulation: Simulation, rng: np.random.Generator
) -> NormalSpace:
    spec, space = manifest.spec, manifest.environment.input_space
    sample = functools.partial(simulation.sample, spec.agent_env)
    # An environment may draw its inputs in a way of its own.
    is_declared = bool(np.isfinite(space.high - space.low).all()) and np.allclose(
        sample(8, 0), space.sample(8, np.random.default_rng(0))
    )
    return NormalSpace(space, lambda count: draw_cases(sample, spec, count, rng), is_declared)


def _subset_notices(sampler: Sampler, info: EnvironmentInfo) -> Iterator[Notice]:
    if not (subset := sampler.subset):
        return
    if subset.overall:
        yield SUBSET_USED(bound=sampler.plain_bound(sampler.failures))
    elif sampler.overall.reliable:
        yield SUBSET_NOT_NEEDED(reason=subset.reason)
    else:
        yield SUBSET_UNRELIABLE(reason=subset.reason)
    if subset.leaves_out_crash_rule:
        yield CRASH_RULE_LEFT_OUT(bound=sampler.plain_bound(int(sampler.broken[0])))
    if subset.unreached:
        yield CHECKS_TOO_RARE(checks=[check_names(info)[check] for check in subset.unreached])


def _likeliest(
    parts: list[ScoredCases], space: NormalSpace, info: EnvironmentInfo
) -> Iterator[FailingCase]:
    """The failures nearest to the middle of the distributions, each in another direction."""
    if not parts:
        return
    failing = ScoredCases.concatenate(parts)
    points = space.points(failing.cases)
    distances = np.linalg.norm(points, axis=1)
    directions = points / np.maximum(distances, 1e-9)[:, None]
    left = np.argsort(distances, kind="stable")
    for _ in range(_MOST_SHOWN):
        if not len(left):
            return
        row, left = left[0], left[1:]
        yield failing.failing_case(row, info)
        is_alike = (failing.broken[left] == failing.broken[row]).all(axis=1)
        left = left[~is_alike | (directions[left] @ directions[row] < _ALIKE_COSINE)]
