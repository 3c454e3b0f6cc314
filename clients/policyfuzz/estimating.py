"""An agent's failure rate under uniform sampling, with an exact interval."""

from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from policyfuzz.setups import Setup
from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.crew import Crew
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.campaign.sampling import random_results
from policyfuzz_services.core.errors import SetupError
from policyfuzz_services.core.model import Model
from policyfuzz_services.core.spec import NO_POLICY, PolicySpec
from policyfuzz_services.wiring.embedded import embedded

DEFAULT_TESTS = 1_000
_CONFIDENCE = 0.95


class Span(Model):
    low: float
    high: float


class Estimate(Model):
    tests: int
    """Episodes that ran to their end; cases that the environment refused are not among them."""
    failures: int
    rate: float
    low: float
    high: float
    """With `low`, the Clopper-Pearson 95% interval; one-sided if nothing failed."""
    invalid: int
    failing_inputs: dict[str, Span]
    """For each coordinate that varies, the least and the greatest value among the failures."""


def estimate(setup: Setup) -> Estimate:
    if setup.stated.time:
        raise SetupError("An estimate needs a fixed number of tests; give one with --tests.")
    with embedded(Path(), setup.code, setup.stated.workers) as backends:
        spec = setup.spec(backends.metrics.put_policy).replace(
            strategy="random", settings={}, validator=PolicySpec(policy=NO_POLICY)
        )
        manifest = resolve(spec, backends)
        info, count = manifest.environment, spec.tests or DEFAULT_TESTS
        tests = failures = 0
        least, most = np.full(info.input_space.dim, np.inf), np.full(info.input_space.dim, -np.inf)
        with Crew(backends.simulation, backends.workers) as crew:
            preflight.refuse_implausible(manifest, crew)
            for cases, results in random_results(crew, spec, manifest.spec.agent, count):
                info.refuse_errors(cases, results)
                tests += int(results.complete.sum())
                failures += int(results.crashed.sum())
                least = np.vstack([least, cases.inputs[results.crashed]]).min(axis=0)
                most = np.vstack([most, cases.inputs[results.crashed]]).max(axis=0)
    if not tests:
        raise SetupError(f"The environment refused all {count} cases.")
    low, high = interval(failures, tests)
    spans = zip(info.input_space.coordinates, least, most, strict=True)
    return Estimate(
        tests=tests,
        failures=failures,
        rate=failures / tests,
        low=low,
        high=high,
        invalid=count - tests,
        failing_inputs={
            c.name: Span(low=first, high=last)
            for c, first, last in spans
            if failures and c.kind in ("real", "integer") and c.low != c.high
        },
    )


def interval(failures: int, tests: int) -> tuple[float, float]:
    sides = "two-sided" if failures else "less"
    bounds = binomtest(failures, tests, alternative=sides).proportion_ci(_CONFIDENCE, "exact")
    return float(bounds.low), float(bounds.high)
