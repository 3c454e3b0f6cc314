"""Runs strategies on planted problems, with a campaign's batches but no simulator."""

from collections.abc import Iterable, Iterator

import numpy as np

from benchmarks.planted import Problem
from benchmarks.search_loop import search
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import MET_CRASH_RULE, combine_margins, margin_name
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Cases, Outcome, Results, Trajectories, Verdict
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.service import LocalSimulation


def tests_to_faults(problem: Problem, batches: Iterable[Array]) -> Array:
    """Returns the tests up to each fault; infinite for one that is not found."""
    tests, found = 0, np.full(len(problem.faults), np.inf)
    for inputs in batches:
        hits = problem.faults_of(inputs)
        found = np.fmin(found, np.where(hits.any(axis=0), tests + hits.argmax(axis=0) + 1, np.inf))
        tests += len(inputs)
        if np.isfinite(found).all():
            break
    return found


def tested_inputs(problem: Problem, strategy: str, tests: int, seed: int) -> Iterator[Array]:
    """Yields the inputs that `policyfuzz run` would test, batch by batch."""
    spec = CampaignSpec(
        env=problem.env, agent={"policy": "unused"}, strategy=strategy, tests=tests, seed=seed
    )
    simulation = LocalSimulation(None, CodeAccess(trusted=True), None)
    for cases, _ in search(simulation, spec, lambda cases, _: _results(problem, cases)):
        yield cases.inputs


def restarted_cma_es(problem: Problem, tests: int, seed: int) -> Iterator[Array]:
    """Yields the inputs of pycma's plain CMA-ES, which restarts after a failure or a stall.

    It gets each generation's results at once, where a campaign has three batches in flight.
    """
    import cma

    rng, highs = np.random.default_rng(seed), problem.highs
    while tests > 0:
        options = {"bounds": [0, 1], "seed": int(rng.integers(1, 2**31)), "verbose": -9}
        options |= {"tolfun": 1e-4, "tolx": 1e-4}
        optimiser = cma.CMAEvolutionStrategy(rng.random(problem.dim), 0.2, options)
        has_failed = False
        while tests > 0 and not (has_failed or optimiser.stop()):
            shares = optimiser.ask()
            whole = np.minimum(np.floor(np.array(shares) * (highs + 1)), highs)
            yield (inputs := np.where(highs > 1, whole, shares))[:tests]
            tests -= len(inputs)
            margins, returns = problem.evaluate(inputs)
            optimiser.tell(shares, (margins.min(axis=1) if problem.units else returns).tolist())
            has_failed = (margins < 0).any()


def _results(problem: Problem, cases: Cases) -> Results:
    """Returns the results that a planted problem's episodes would give, without running any."""
    margins, returns = problem.evaluate(cases.inputs)
    count, crashed = len(cases), (margins < 0).any(axis=1)
    states = cases.inputs.astype(np.float32)
    each = list(margins.T) if problem.units else []
    extras = {margin_name(f"r{n}"): own for n, own in enumerate(each)}
    return Results(
        outcomes=np.where(crashed, Outcome.CRASH, Outcome.PASS).astype(np.int8),
        verdicts=np.where(crashed, Verdict.UNCHECKED, Verdict.NONE).astype(np.int8),
        steps=np.ones(count, dtype=np.int64),
        returns=returns,
        final_states=states,
        trajectory_hashes=hash_rows(states.astype(np.float64), np.zeros(count)),
        extras=extras | {MET_CRASH_RULE: np.zeros(count)},
        errors=[""] * count,
        descriptors=np.hstack([states, states], dtype=np.float64),
        trajectories=Trajectories(
            lengths=np.full(count, 2),
            states=np.repeat(states, 2, axis=0),
            actions=np.zeros((2 * count, 1), dtype=np.float32),
            rewards=np.column_stack([np.zeros(count), returns]).ravel(),
        ),
        margins=combine_margins(each, returns, crashed),
    )
