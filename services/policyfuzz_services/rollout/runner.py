"""Spreads rollouts over the simulation's workers, with retries and cancellation."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SessionLostError
from policyfuzz_services.domain.records import Cases, Needs, Prefixes, Results
from policyfuzz_services.domain.services import (
    CrashClaim,
    Rollout,
    Simulation,
    Task,
    Validation,
    never_stop,
    run_task,
)
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.retries import make_retrier

T = TypeVar("T")

# Progress shows as shards end, but small ones are slow.
_MIN_SHARD_SIZE, _MAX_SHARDS_PER_WORKER = 64, 8


class CancelledError(Exception):
    """Raised on a runner's threads once the runner has been closed."""


class Runner:
    """A pool of `size` threads, each of which waits for one rollout of the simulation service.

    A transient failure is retried for `patience` seconds. Leaving the context cancels all work.
    """

    def __init__(self, simulation: Simulation, size: int, patience: float = 0.0) -> None:
        self.simulation = simulation
        self.size = size
        self.on_results: Callable[[int], None] | None = None
        """A progress listener, which `run` and `map` call with the size of each finished shard."""
        self._patience = patience
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="runner")
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Cancels the work that is queued, and waits for the threads to end."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def run(
        self, env: EnvironmentSpec, policy: PolicySpec, cases: Cases, **options: Any
    ) -> Results:
        """Runs a policy on the cases, over all the workers. `options` are those of `rollout`."""
        return self.map(lambda shard: self.rollout(env, policy, shard, **options), cases)

    def rollout(
        self,
        env: EnvironmentSpec,
        policy: PolicySpec,
        cases: Cases,
        *,
        needs: Needs | None = None,
        judge: Callable[[Prefixes], Array] = never_stop,
        rerun: int = 0,
        action_noise: float = 0.0,
        disabled: Sequence[str] = (),
        stop_on_error: bool = False,
    ) -> Results:
        """Runs the cases side by side on one worker. `env` is without the policy's wrappers.

        With `stop_on_error`, the first case that would end as `ERROR` raises `EpisodeError`.
        """
        rollout = Rollout(
            env=env.with_wrappers_of(policy),
            policy=policy,
            cases=cases,
            needs=needs or Needs(),
            rerun=rerun,
            action_noise=action_noise,
            disabled=list(disabled),
            stop_on_error=stop_on_error,
        )
        return self.finish(lambda: self.simulation.rollout(rollout), judge)

    def add_verdicts(
        self, validation: Validation, manifest: Manifest, cases: Cases, results: Results
    ) -> Results:
        """Runs the manifest's validator, if any, on the crashes, and adds its verdicts."""
        if not (validator := manifest.spec.validator):
            return results
        names = manifest.environment.verdict_extras
        extras = {name: np.full(len(cases), np.nan) for name in names}
        verdicts, errors = results.verdicts.copy(), list(results.errors)
        if len(rows := np.flatnonzero(results.crashed)):
            claim = CrashClaim(
                env=manifest.spec.env,
                validator=validator,
                cases=cases[rows],
                extras={name: column[rows] for name, column in results.extras.items()},
            )
            answer = self.finish(lambda: validation.validate(claim))
            verdicts[rows] = answer.verdicts
            for name in names:
                extras[name][rows] = answer.extras.get(name, np.nan)
            for row, error in zip(rows.tolist(), answer.errors, strict=True):
                errors[row] = f"With the validator: {error}" if error else ""
        return replace(results, verdicts=verdicts, errors=errors, extras=results.extras | extras)

    def map(self, work: Callable[[Cases], Results], cases: Cases) -> Results:
        """Calls `work` on shards of the cases in parallel, and returns the results in order."""
        per_worker = math.ceil(len(cases) / (_MIN_SHARD_SIZE * self.size)) if self.on_results else 1
        futures = self.spread(work, cases, self.size * min(per_worker, _MAX_SHARDS_PER_WORKER))
        parts = []
        try:
            for future in futures:
                parts.append(future.result())
                self.report_progress(len(parts[-1]))
        finally:
            # After an error, nobody needs the shards that have not begun.
            for future in futures:
                future.cancel()
        return Results.concatenate(parts)

    def spread(self, work: Callable[[Cases], T], cases: Cases, parts: int) -> list[Future[T]]:
        """Submits `work` for up to `parts` consecutive shards of the cases, without waiting."""
        size = math.ceil(len(cases) / parts)
        shards = (cases[start : start + size] for start in range(0, len(cases), size))
        return [self._threads.submit(copy_context().run, work, shard) for shard in shards]

    def finish(
        self, start: Callable[[], Task[T]], judge: Callable[[Prefixes], Array] = never_stop
    ) -> T:
        """Runs a task to its end on the calling thread, and again after a transient failure."""
        # A lost fuzzer session takes more than another try: the campaign must go back.
        retry = make_retrier(self._patience, self._wait_unless_closed, unless=SessionLostError)
        return retry(lambda: run_task(start(), judge, on_heartbeat=self._wait_unless_closed))

    def warm_up(self, env: EnvironmentSpec, policy: PolicySpec, cases: Cases) -> None:
        """Has every worker load the environment and the policy, by one step of the first case."""
        self.run(
            env,
            policy,
            cases[np.zeros(self.size, dtype=int)],
            needs=Needs(pause_step=1),
            judge=lambda prefixes: np.ones(len(prefixes), dtype=bool),
        )

    def report_progress(self, count: int) -> None:
        """Tells the listener `on_results`, if there is one, that so many more cases are done."""
        if self.on_results:
            self.on_results(count)

    def _wait_unless_closed(self, seconds: float = 0.0) -> None:
        """Sleeps for so long, and raises `CancelledError` as soon as the runner is closed."""
        if self._closed.wait(seconds):
            raise CancelledError


def same_episodes(first: Results, second: Results) -> Array:
    """Marks the rows in which both results have the same trajectory, return and outcome."""
    return np.asarray(
        (first.trajectory_hashes == second.trajectory_hashes)
        & (first.returns == second.returns)
        & (first.outcomes == second.outcomes)
    )
