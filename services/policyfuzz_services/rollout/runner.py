"""Runs rollouts and validations side by side, each of which can be cancelled and retried."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from typing import TypeVar

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SessionLostError
from policyfuzz_services.domain.records import Cases, Prefixes, Results
from policyfuzz_services.domain.services import Rollout, Simulation
from policyfuzz_services.domain.tasks import Task, complete, stop_none
from policyfuzz_services.runtime.retries import retrying

T = TypeVar("T")


class CancelledError(Exception):
    pass


class Runner:
    """Threads that wait for the simulation service, where the work is done."""

    def __init__(self, simulation: Simulation, size: int, patience: float = 0.0) -> None:
        self.simulation = simulation
        self.size = size
        self._patience = patience
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="runner")
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)

    def spread(self, work: Callable[[Cases], T], cases: Cases, parts: int) -> list[Future[T]]:
        """Queues `work` for up to `parts` consecutive shards of the cases."""
        size = -(-len(cases) // parts)
        shards = (cases[start : start + size] for start in range(0, len(cases), size))
        return [self._threads.submit(copy_context().run, work, shard) for shard in shards]

    def finish(
        self, start: Callable[[], Task[T]], judge: Callable[[Prefixes], Array] = stop_none
    ) -> T:
        """Runs a task to its end on the calling thread, again if it meets a passing failure."""
        # A lost fuzzer session takes more than another try: the campaign must go back.
        retry = retrying(self._patience, self._pause, unless=SessionLostError)
        return retry(lambda: complete(start(), judge, on_heartbeat=self._pause))

    def run(self, job: Rollout, judge: Callable[[Prefixes], Array] = stop_none) -> Results:
        """Runs one job on all the workers, and waits for it."""

        def work(cases: Cases) -> Results:
            return self.finish(lambda: self.simulation.rollout(replace(job, cases=cases)), judge)

        futures = self.spread(work, job.cases, self.size)
        return Results.concatenate([future.result() for future in futures])

    def warm_up(self, job: Rollout) -> None:
        """Has every worker load the environment and the policy, by one step of the first case."""
        cases = job.cases[np.zeros(self.size, dtype=int)]
        brief = replace(job, cases=cases, needs=job.needs.replace(pause_step=1))
        self.run(brief, judge=lambda prefixes: np.ones(len(prefixes), dtype=bool))

    def _pause(self, seconds: float = 0.0) -> None:
        if self._closed.wait(seconds):
            raise CancelledError
