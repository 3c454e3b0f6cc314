"""The simulation service on all cores, safe from environments that hang or kill their process."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import (
    EnvironmentInfo,
    Episodes,
    Footage,
    FrameSelection,
    Step,
)
from policyfuzz_services.domain.errors import OverloadedError, PolicyfuzzError, UnavailableError
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import Rollout, Task, run_task
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.simulation.environments.registry import is_built_in
from policyfuzz_services.simulation.service import (
    LocalSimulation,
    check_batch_size,
    environment_key,
)
from policyfuzz_services.simulation.workers.camera import Camera
from policyfuzz_services.simulation.workers.worker import (
    POLL_SECONDS,
    Deadline,
    Worker,
    WorkerSetup,
)
from policyfuzz_services.simulation.workers.worker_program import EnvironmentProfile

_CLOSING = Deadline(10.0, "", "")
_LOADING = Deadline(300.0, "Loading --load-env hung.", "Loading --load-env killed its process")
_EXAMINING_SECONDS, _SLOW_SECONDS = 12.0, 500.0


class PooledSimulation:
    """Runs up to `size` rollouts at once, each in a worker process.

    Only the code of a built-in environment ever runs in this process, and only outside rollouts.
    The exception is a built-in external simulator, whose servers need a single owner.
    """

    def __init__(
        self, factory: Callable[[], LocalSimulation], size: int, eager: bool = True
    ) -> None:
        """Creates the pool. Workers start now if `eager`, and otherwise when first needed."""
        setup = WorkerSetup(factory)
        self._local = factory()
        self._workers = _WorkerPool(setup, size, eager)
        self._camera = Camera(setup)
        self._rollout_slots = threading.Semaphore(size)
        self._spare_slots = threading.Semaphore(limits.SPARE_WORKERS)
        # The single owner of the plug-ins' external simulators.
        self._external_owner = _WorkerPool(setup, 1, eager=False)
        self._external_turn = threading.Semaphore()
        self._profiles: LRUCache[str, EnvironmentProfile] = LRUCache(64)
        self._findings: LRUCache[tuple[str, bool], list[Finding]] = LRUCache(64)
        self._lock = threading.Lock()

    def load_environments(self) -> list[str]:
        """Loads the environments that the operator offers in a worker, and returns their names."""
        with self._spare_worker(external=False) as worker:
            return list(run_task(worker.call(_LOADING, "load_environments")))

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the environment's description, waiting for a worker if one must make it."""
        return run_task(self._describe_task(env))

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        """Returns the environment's findings. A worker's are cached, unless it is external."""
        if self._can_run_in_process(env):
            return self._local.examine(env, afterwards)
        key = (environment_key(env), afterwards)
        with self._lock:
            findings = self._findings.get(key)
        if findings is None:
            is_external = self.describe(env).external
            seconds = env.step_timeout + (_SLOW_SECONDS if is_external else _EXAMINING_SECONDS)
            deadline = replace(Deadline.for_step(env), seconds=seconds)
            findings = self._call(deadline, "examine", env, afterwards)
            if not is_external:
                with self._lock:
                    self._findings[key] = findings
        return list(findings)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        """Draws random inputs, in a worker only if the environment has its own sampler."""
        if self._can_run_in_process(env):
            return self._local.sample(env, count, seed)
        profile = run_task(self._profile(env))
        if not profile.samples_its_space:
            return np.asarray(self._call(Deadline.for_making(env), "sample", env, count, seed))
        check_batch_size(count, profile.info)
        return profile.info.input_space.sample(count, np.random.default_rng(seed))

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        """Starts episodes here if that is safe, or else in a worker held until they close."""
        if self._can_run_in_process(env):
            return self._local.reset(env, cases)
        with ExitStack() as resources:
            worker = resources.enter_context(self._spare_worker(self.describe(env).external))
            run_task(worker.make(env))
            episodes = _WorkerEpisodes(worker, env, cases)
            episodes.resources = resources.pop_all()
        return episodes

    def rollout(self, rollout: Rollout) -> Task[Results]:
        """Runs a rollout in a worker once one is free; for CARLA, in this process."""
        info = yield from self._describe_task(rollout.env)
        if info.external and is_built_in(rollout.env.name):
            return (yield from self._local.rollout(rollout))
        turn = self._external_turn if info.external else self._rollout_slots
        while not turn.acquire(timeout=POLL_SECONDS):
            yield None
        try:
            with (self._external_owner if info.external else self._workers).borrow() as worker:
                return (yield from worker.rollout(rollout, info))
        finally:
            turn.release()

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """Films a case in a camera process, or in this one for a built-in external simulator."""
        if not is_built_in(env.name) or not self.describe(env).external:
            return self._camera.film(run_task(self._profile(env)), env, case, actions, shots)
        return self._local.film(env, case, actions, shots)

    def close(self) -> None:
        """Ends all workers, and closes the connections to external simulators."""
        for worker in list(self._external_owner.idle):
            with suppress(PolicyfuzzError):
                run_task(worker.call(_CLOSING, "close"))
        self._external_owner.close()
        self._workers.close()
        self._local.close()

    def _can_run_in_process(self, env: EnvironmentSpec) -> bool:
        """Whether the environment may be made in this process, with no worker to protect it.

        Only a built-in one may, and with disturbances only an external one: a disturbance runs a
        plug-in's code or changes native objects, and may end a process.
        """
        if not (is_built_in(env.name) and env.disturbances):
            return is_built_in(env.name)
        undisturbed = env.replace(disturbances={}, requirements=None, signals={})
        return self._local.describe(undisturbed).external

    def _describe_task(self, env: EnvironmentSpec) -> Task[EnvironmentInfo]:
        """Returns the environment's description, and yields heartbeats while a worker makes it."""
        if self._can_run_in_process(env):
            return self._local.describe(env)
        return (yield from self._profile(env)).info

    def _profile(self, env: EnvironmentSpec) -> Task[EnvironmentProfile]:
        """Returns the environment's profile, from the cache or else from a worker that makes it."""
        key = environment_key(env)
        with self._lock:
            profile = self._profiles.get(key)
        if profile is None:
            with self._spare_worker(external=False) as worker:
                profile = yield from worker.call(Deadline.for_making(env), "profile", env)
            with self._lock:
                self._profiles[key] = profile
        return profile

    def _call(self, deadline: Deadline, method: str, env: EnvironmentSpec, *arguments: Any) -> Any:
        """Makes the environment in a spare worker, and returns what `method` gives there."""
        with self._spare_worker(self.describe(env).external) as worker:
            run_task(worker.make(env))
            return run_task(worker.call(deadline, method, env, *arguments))

    @contextmanager
    def _spare_worker(self, external: bool) -> Iterator[Worker]:
        """Lends a worker for any call but a rollout, without waiting for or delaying rollouts."""
        turn = self._external_turn if external else self._spare_slots
        if not turn.acquire(blocking=external):
            raise OverloadedError(
                f"The simulation has reached its limit of {limits.SPARE_WORKERS} processes for "
                "sessions and descriptions; try again later."
            )
        try:
            with (self._external_owner if external else self._workers).borrow() as worker:
                yield worker
        finally:
            turn.release()


class _WorkerPool:
    """Lends workers. It starts one whenever none is idle, and keeps up to `size` idle ones."""

    def __init__(self, setup: WorkerSetup, size: int, eager: bool = True) -> None:
        """Starts all `size` workers now if `eager`, and otherwise none yet."""
        self._setup, self._size = setup, size
        self.idle = deque(Worker(setup) for _ in range(size if eager else 0))
        self._all = set(self.idle)
        self._lock = threading.Lock()
        self._is_closed = False

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        """Lends an idle or a new worker for the duration of the block."""
        with self._lock:
            if self._is_closed:
                raise UnavailableError("The simulation service is stopping.")
            worker = self.idle.popleft() if self.idle else Worker(self._setup)
            self._all.add(worker)
        try:
            yield worker
        finally:
            with self._lock:
                if len(self.idle) < self._size and not self._is_closed:
                    self.idle.append(worker)
                else:
                    self._all.discard(worker)
                    worker.close()

    def close(self) -> None:
        """Ends every worker, including those that are lent out."""
        with self._lock:
            self._is_closed = True
            for worker in self._all:
                worker.close()


class _WorkerEpisodes(Episodes):
    """A batch of episodes that lives in a worker, which it keeps until it is closed."""

    resources: ExitStack

    def __init__(self, worker: Worker, env: EnvironmentSpec, cases: Cases) -> None:
        """Has the worker reset the episodes, and keeps their first step."""
        self._worker = worker
        self._deadline = Deadline.for_step(env)
        self.first = self._exchange("reset", env, cases)

    def step(self, rows: Array, actions: Array) -> Step:
        """Steps the episodes `rows` in the worker, and raises if the worker has died."""
        if not self._worker.is_alive:
            raise UnavailableError("The episodes have ended with their process; reset them.")
        return self._exchange("step", rows, actions)

    def extras(self) -> Arrays:
        """Returns the extra columns that came with the latest step."""
        return self._extras

    def close(self) -> None:
        """Ends the episodes and gives the worker back, restarted if its memory has grown."""
        with self.resources, suppress(PolicyfuzzError):
            if self._worker.is_alive:
                run_task(self._worker.call(self._deadline, "end_episodes"))
                self._worker.restart_if_grown()

    def _exchange(self, method: str, *arguments: Any) -> Step:
        """Calls `method` in the worker, keeps the extras of the reply, and returns its step."""
        reply: tuple[Step, Arrays] = run_task(self._worker.call(self._deadline, method, *arguments))
        step, self._extras = reply
        return step
