"""An agent's failure rate under the declared distributions, with an exact interval."""

from collections import Counter

import numpy as np
from scipy.stats import binomtest

from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.cautions import SetupCautions, evidence_in, information_from
from policyfuzz_services.campaign.requirement_findings import broken_counts
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.jobs.estimate import Estimate, EstimateSpec, Span
from policyfuzz_services.domain.spec import NO_POLICY, PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.random_cases import distinct_cases, refuse_skewed, sample_cautions
from policyfuzz_services.rollout.runner import Runner

DEFAULT_TESTS = 1_000
_CONFIDENCE = 0.95


def estimate(work: EstimateSpec, context: JobContext) -> Estimate:
    if work.spec.time:
        raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
    spec = work.spec.replace(
        strategy="random",
        settings={},
        validator=PolicySpec(policy=NO_POLICY),
        vary_env_seed=not work.fix_env_seed,
    )
    context.progress("checking the set-up")
    manifest = resolve(spec, context.backends)
    refuse_skewed(spec, manifest.environment.input_space)
    manifest = preflight.refuse_implausible(manifest, context.runner)
    count = spec.tests or DEFAULT_TESTS
    with context.counting("running random cases", count):
        return _measure(manifest, context.runner, count)


def _measure(manifest: Manifest, runner: Runner, count: int) -> Estimate:
    spec, info = manifest.spec, manifest.environment
    drawn = tests = 0
    evidence, episodes = Counter[str](), HashSet()
    least, most = np.full(info.input_space.dim, np.inf), np.full(info.input_space.dim, -np.inf)
    for cases in distinct_cases(runner.simulation, spec, count):
        results = runner.run(spec.env, spec.agent, cases)
        info.refuse_errors(cases, results)
        drawn += len(cases)
        tests += int(results.complete.sum())
        evidence += evidence_in(results)
        episodes.add(results.trajectory_hashes[results.complete])
        least = np.vstack([least, cases.inputs[results.crashed]]).min(axis=0)
        most = np.vstack([most, cases.inputs[results.crashed]]).max(axis=0)
    if not tests:
        raise SetupError(f"The environment refused all {drawn} cases.")
    cautions = sample_cautions(spec, info.input_space, count, drawn)
    if 2 * len(episodes) < tests:
        cautions.append(
            f"The {tests:,} cases gave only {counted(len(episodes), 'different episode')}, so the "
            "rate says nothing of what the inputs and the environment seed leave unchanged."
        )
    cautions += SetupCautions(manifest, runner.simulation).cautions(evidence)
    failures = evidence["crashes"]
    low, high = interval(failures, tests)
    spans = zip(info.input_space.coordinates, least, most, strict=True)
    return Estimate(
        tests=tests,
        failures=failures,
        rate=failures / tests,
        low=low,
        high=high,
        invalid=drawn - tests,
        failing_inputs={
            c.name: Span(low=first, high=last)
            for c, first, last in spans
            if failures and c.kind in ("real", "integer") and c.low != c.high
        },
        broken=broken_counts(info.requirements, evidence),
        remarks=cautions + information_from(evidence),
        cautions=cautions,
    )


def interval(failures: int, tests: int) -> tuple[float, float]:
    """Two-sided whatever was seen: choosing the sides by the outcome would spoil the coverage."""
    bounds = binomtest(failures, tests).proportion_ci(_CONFIDENCE, "exact")
    return float(bounds.low), float(bounds.high)
