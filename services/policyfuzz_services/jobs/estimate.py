"""An agent's failure rate under uniform sampling, with an exact interval."""

from collections import Counter
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from policyfuzz.setups import Setup
from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.cautions import Doubts, evidence_in, information_from
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.model import Model, Remarked
from policyfuzz_services.domain.spec import NO_POLICY, PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.random_cases import random_results, sample_cautions
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.wiring.embedded import embedded

DEFAULT_TESTS = 1_000
_CONFIDENCE = 0.95


class Span(Model):
    low: float
    high: float


class Estimate(Remarked):
    tests: int
    """Different cases that ran to their end; those that the environment refused are not counted."""
    failures: int
    rate: float
    low: float
    high: float
    """With `low`, the two-sided Clopper-Pearson 95% interval."""
    invalid: int
    failing_inputs: dict[str, Span]
    """For each coordinate that varies, the least and the greatest value among the failures."""


def estimate(setup: Setup) -> Estimate:
    if setup.stated.time:
        raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
    with embedded(Path(), setup.code, setup.stated.workers) as backends:
        spec = setup.spec(backends.metrics.put_policy, backends.simulation.describe).replace(
            strategy="random", settings={}, validator=PolicySpec(policy=NO_POLICY)
        )
        if not {"env_seed", "vary_env_seed"} & setup.stated.model_fields_set:
            spec = spec.replace(vary_env_seed=True)
        with Runner(backends.simulation, backends.workers) as runner:
            manifest = preflight.refuse_implausible(resolve(spec, backends), runner)
            return _measure(manifest, runner, spec.tests or DEFAULT_TESTS)


def _measure(manifest: Manifest, runner: Runner, count: int) -> Estimate:
    spec, info = manifest.spec, manifest.environment
    drawn = tests = 0
    evidence, episodes = Counter[str](), HashSet()
    least, most = np.full(info.input_space.dim, np.inf), np.full(info.input_space.dim, -np.inf)
    for cases, results in random_results(runner, spec, spec.agent, count):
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
    cautions += Doubts(manifest, runner.simulation).cautions(evidence)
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
        remarks=cautions + information_from(evidence),
        cautions=cautions,
    )


def interval(failures: int, tests: int) -> tuple[float, float]:
    """Two-sided whatever was seen: choosing the sides by the outcome would spoil the coverage."""
    bounds = binomtest(failures, tests).proportion_ci(_CONFIDENCE, "exact")
    return float(bounds.low), float(bounds.high)
