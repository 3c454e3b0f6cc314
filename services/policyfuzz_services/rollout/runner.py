"""Turns cases into results: over all the workers, with retries, and cancellable."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SessionLostError
from policyfuzz_services.domain.records import Cases, Needs, Prefixes, Results
from policyfuzz_services.domain.services import Rollout, Simulation, Task, never_stop, run_task
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.runtime.retries import make_retrier

T = TypeVar("T")

# Progress shows as shards end, but small ones are slow.
_LEAST_SHARD, _MOST_ROUNDS = 64, 8


class CancelledError(Exception):
    pass


class Runner:
    """Threads that wait for the simulation service, where the work is done."""

    def __init__(self, simulation: Simulation, size: int, patience: float = 0.0) -> None:
        self.simulation = simulation
        self.size = size
        self.on_results: Callable[[int], None] | None = None
        """While it is set, `run` and `map` tell it of each number of cases that is done."""
        self._patience = patience
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="runner")
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def run(self, env: EnvironmentSpec, policy: PolicySpec, cases: Cases, **how: Any) -> Results:
        """Runs the cases on all the workers. `how` is as for `rollout`."""
        return self.map(lambda shard: self.rollout(env, policy, shard, **how), cases)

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
            env=env.seen_by(policy),
            policy=policy,
            cases=cases,
            needs=needs or Needs(),
            rerun=rerun,
            action_noise=action_noise,
            disabled=list(disabled),
            stop_on_error=stop_on_error,
        )
        return self.finish(lambda: self.simulation.rollout(rollout), judge)

    def map(self, work: Callable[[Cases], Results], cases: Cases) -> Results:
        """Does `work` on shards of the cases, side by side, and waits for it."""
        rounds = -(-len(cases) // (_LEAST_SHARD * self.size)) if self.on_results else 1
        parts, futures = [], self.spread(work, cases, self.size * min(rounds, _MOST_ROUNDS))
        try:
            for future in futures:
                parts.append(future.result())
                if self.on_results:
                    self.on_results(len(parts[-1]))
        finally:
            # After an error, nobody needs the shards that have not begun.
            for future in futures:
                future.cancel()
        return Results.concatenate(parts)

    def spread(self, work: Callable[[Cases], T], cases: Cases, parts: int) -> list[Future[T]]:
        """Queues `work` for up to `parts` consecutive shards of the cases."""
        size = -(-len(cases) // parts)
        shards = (cases[start : start + size] for start in range(0, len(cases), size))
        return [self._threads.submit(copy_context().run, work, shard) for shard in shards]

    def finish(
        self, start: Callable[[], Task[T]], judge: Callable[[Prefixes], Array] = never_stop
    ) -> T:
        """Runs a task to its end on the calling thread, again if it meets a passing failure."""
        # A lost fuzzer session takes more than another try: the campaign must go back.
        retry = make_retrier(self._patience, self._pause, unless=SessionLostError)
        return retry(lambda: run_task(start(), judge, on_heartbeat=self._pause))

    def warm_up(self, env: EnvironmentSpec, policy: PolicySpec, cases: Cases) -> None:
        """Has every worker load the environment and the policy, by one step of the first case."""
        self.run(
            env,
            policy,
            cases[np.zeros(self.size, dtype=int)],
            needs=Needs(pause_step=1),
            judge=lambda prefixes: np.ones(len(prefixes), dtype=bool),
        )

    def _pause(self, seconds: float = 0.0) -> None:
        if self._closed.wait(seconds):
            raise CancelledError
