"""Runs an estimate, words what limits it, and stores it."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.intervals import interval, tests_to_show
from policyfuzz_services.domain.jobs.estimate import Estimate, EstimateOptions, EstimateSpec, Span
from policyfuzz_services.domain.jobs.measurement import FailingCase
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION, EARLIER_REMARK
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.streams import Stream, generator
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.estimate.methods import LEAST_SUBSET_BUDGET, Budget, Sampler
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.observations import Observed, check_names
from policyfuzz_services.jobs.observer import Observer, episode_cache
from policyfuzz_services.jobs.subject import subject_of
from policyfuzz_services.jobs.triage.episode_runner import affordable
from policyfuzz_services.metrics.store.job_results import ESTIMATE
from policyfuzz_services.reporting import estimate_text
from policyfuzz_services.reporting.junit import junit_file, to_junit
from policyfuzz_services.reporting.phrases import counted, listed, percent
from policyfuzz_services.rollout.random_cases import distinct_cases, draw_cases, sample_notices
from policyfuzz_services.runtime.files import write_atomically

DEFAULT_TESTS, DEFAULT_SUBSET_TESTS = 1_000, 20_000
_DEFAULT_SECONDS = 600
_MOST_SHOWN = 5
_ALIKE_COSINE = 0.7


def estimate(work: EstimateSpec, context: JobContext) -> Estimate:
    options = work.options
    if work.spec and not options.tests:
        if work.spec.time:
            raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
        options = options.replace(tests=work.spec.tests)
    if options.method == "subset" and 0 < (options.tests or 0) < LEAST_SUBSET_BUDGET:
        raise SetupError(f"Subset simulation needs at least {LEAST_SUBSET_BUDGET:,} tests.")
    junit = gate_file(work.junit, options.at_most)
    subject = subject_of(work, options.seed, context)
    budget = _budget(options, subject.manifest.environment)
    with episode_cache(context, subject.folder, "estimate") as cache:
        observer = Observer(subject.manifest, context, cache)
        with context.counting("estimating the failure rate", max(budget.plain, budget.subset)):
            found = _measure(observer, context.runner.simulation, budget)
        if at_most := options.at_most:
            found = found.replace(at_most=at_most, passed=found.high < at_most)
        if subject.folder:
            ESTIMATE.write(subject.folder, found)
            found = found.replace(folder=str(subject.folder))
    write_gate(junit, found, "estimate")
    return found


def gate_file(name: str | None, at_most: float | None) -> Path | None:
    if name and not at_most:
        raise SetupError("--junit reports a gate; give the rate to stay below with --at-most.")
    return junit_file(name)


def write_gate(file: Path | None, found: Estimate, command: str) -> None:
    if file:
        write_atomically(file, to_junit({"gate": estimate_text.gate_entries(found)}, command))


def _budget(options: EstimateOptions, info: EnvironmentInfo) -> Budget:
    usual = affordable(info, _DEFAULT_SECONDS, 0, DEFAULT_SUBSET_TESTS)
    if options.method == "subset":
        tests = options.tests or max(usual, LEAST_SUBSET_BUDGET)
        return Budget(plain=tests, subset=tests, is_subset_forced=True)
    plain, subset = options.tests or DEFAULT_TESTS, options.tests or usual
    needed = tests_to_show(options.at_most) if options.at_most else None
    if needed and not options.tests:
        # Three times the least leaves room for a few failures.
        plain = max(plain, min(3 * needed, usual))
    # A bound from random cases assumes nothing, so it is the better evidence where it suffices.
    is_plain = options.method == "monte-carlo" or (needed and needed <= plain)
    return Budget(plain=plain, subset=0 if is_plain or subset < LEAST_SUBSET_BUDGET else subset)


def _measure(observer: Observer, simulation: Simulation, budget: Budget) -> Estimate:
    spec, info = observer.manifest.spec, observer.manifest.environment
    rng = generator(spec.seed, Stream.SUBSET_SIMULATION)
    space = _normal_space(observer.manifest, simulation, rng)
    # Chains draw with repeats, which the different cases of a finite space do not resemble.
    if not spec.vary_env_seed and info.input_space.size < 100 * budget.subset:
        budget = Budget(plain=budget.plain, subset=0)
    random = distinct_cases(simulation, spec, max(budget.plain, budget.subset))
    sampler = Sampler(random, observer, check_names(info))
    sampler.measure(budget, space, rng)
    if not sampler.tests:
        raise SetupError(f"The environment refused all {sampler.drawn} cases.")
    asked = sampler.drawn if sampler.subset else budget.plain
    notices, cautions = sample_notices(spec, info.input_space, asked, sampler.drawn), []
    if 2 * (episodes := len(observer.trajectories)) < sampler.tests:
        cautions.append(
            f"The {sampler.tests:,} cases gave only {counted(episodes, 'different episode')}, so "
            "the rate says nothing of what the inputs and the environment seed leave unchanged."
        )
    cautions += _subset_cautions(sampler)
    return Estimate(
        **sampler.overall.model_dump(),
        tests=sampler.tests,
        failures=sampler.failures,
        invalid=sampler.drawn - sampler.tests,
        failing_inputs={
            c.name: Span(low=sampler.least[column], high=sampler.most[column])
            for column, c in enumerate(info.input_space.coordinates)
            if sampler.failing and c.kind in ("real", "integer") and c.low != c.high
        },
        broken=dict(zip(info.requirements, sampler.broken[1:].tolist(), strict=True)),
        method=sampler.method,
        episodes=sampler.episodes,
        rates=sampler.rates,
        likeliest=list(_likeliest(sampler.failing, space, info)),
        notices=[
            *notices,
            *observer.notices(),
            *(EARLIER_CAUTION(text=t) for t in cautions),
            *(EARLIER_REMARK(text=t) for t in _subset_information(sampler, info)),
        ],
    )


def _normal_space(
    manifest: Manifest, simulation: Simulation, rng: np.random.Generator
) -> NormalSpace:
    spec, space = manifest.spec, manifest.environment.input_space
    sample = functools.partial(simulation.sample, spec.env)
    # An environment may draw its inputs in a way of its own.
    is_declared = bool(np.isfinite(space.high - space.low).all()) and np.allclose(
        sample(8, 0), space.sample(8, np.random.default_rng(0))
    )
    return NormalSpace(space, lambda count: draw_cases(sample, spec, count, rng), is_declared)


def _subset_cautions(sampler: Sampler) -> Iterator[str]:
    if not (subset := sampler.subset):
        return
    if not sampler.overall.reliable:
        yield (
            f"The estimate is not reliable: subset simulation gave none, since {subset.reason}. "
            "The interval is that of the random cases alone."
        )
    if subset.leaves_out_crash_rule:
        bound = percent(interval(int(sampler.broken[0]), sampler.tests)[1])
        yield (
            "The rate is that of the requirements. The crash rule has no margin, and no episode "
            f"met it while they held; the random cases bound its own rate only by {bound}."
        )


def _subset_information(sampler: Sampler, info: EnvironmentInfo) -> Iterator[str]:
    if not (subset := sampler.subset):
        return
    if not subset.overall and sampler.overall.reliable:
        yield f"Subset simulation gave no estimate, since {subset.reason}; random cases sufficed."
    if subset.overall:
        bound = percent(interval(sampler.failures, sampler.tests)[1])
        yield (
            "Subset simulation counts the failures that a falling margin leads to. For any others, "
            f"the random cases bound the rate by {bound}."
        )
    if names := [check_names(info)[check] for check in subset.unreached]:
        yield f"Too rare to estimate beside the rest, and within the interval: {listed(names)}."


def _likeliest(
    parts: list[Observed], space: NormalSpace, info: EnvironmentInfo
) -> Iterator[FailingCase]:
    """The failures nearest to the middle of the distributions, each in another direction."""
    if not parts:
        return
    failing = Observed.concatenate(parts)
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
