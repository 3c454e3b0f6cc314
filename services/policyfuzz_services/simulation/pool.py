"""The simulation service on all cores, safe from environments that hang or kill their process."""

import logging
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import cloudpickle

from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.environment import EnvironmentInfo, Episodes
from policyfuzz_services.core.errors import (
    EpisodeError,
    HangError,
    InfrastructureError,
    SetupError,
    describe,
)
from policyfuzz_services.core.logs import current_campaign
from policyfuzz_services.core.records import Cases, Prefixes, Results
from policyfuzz_services.core.services import Job
from policyfuzz_services.core.spec import EnvironmentSpec
from policyfuzz_services.core.summary import Finding
from policyfuzz_services.core.tasks import Task
from policyfuzz_services.simulation import worker as worker_program
from policyfuzz_services.simulation.failures import isolating_failures
from policyfuzz_services.simulation.pipes import Pipes
from policyfuzz_services.simulation.service import LocalSimulation

_POLL_SECONDS = 0.1
_START_SECONDS = 300.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class PooledSimulation:
    """Runs each rollout in one of `size` worker processes, and everything else in this one.

    That includes rollouts on an external simulator, whose servers need a single owner.
    """

    def __init__(self, factory: Callable[[], LocalSimulation], size: int) -> None:
        try:
            self._factory = cloudpickle.dumps(factory)
        except Exception as error:
            raise SetupError(
                f"A live object cannot be sent to the workers ({describe(error)}); "
                "make what it holds inside the function instead."
            ) from error
        self._workers = [_Worker(self._factory) for _ in range(size)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._here = factory()

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        return self._here.describe(env)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        return self._here.examine(env, afterwards)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        return self._here.sample(env, count, seed)

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        return self._here.reset(env, cases)

    def rollout(self, job: Job) -> Task[Results]:
        if (info := self.describe(job.env)).external:
            return (yield from self._here.rollout(job))
        return (yield from isolating_failures(self._attempt, job, info))

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        self._here.close()

    def _attempt(self, job: Job) -> Task[Results]:
        while True:
            with suppress(queue.Empty):
                worker = self._idle.get(timeout=_POLL_SECONDS)
                break
            yield None
        try:
            reply = yield from worker.run(job)
        except BaseException:
            # Cancelled, hung or dead: it is in no state to take another job.
            worker.stop()
            raise
        finally:
            self._idle.put(worker)
        if isinstance(reply, Exception):
            raise reply
        return reply


class _Worker:
    """A child process that is started again when it is needed after it has ended.

    It is not a `multiprocessing` child: those run the user's main script again, or fork, which
    gRPC does not survive.
    """

    def __init__(self, factory: bytes) -> None:
        self._factory = factory
        self._start()

    def run(self, job: Job) -> Task[Results | Exception]:
        if self._process.poll() is not None:
            self.stop()
            self._start()
        ready = False
        try:
            self._pipes.send((current_campaign.get(), job))
            deadline = time.monotonic() + _START_SECONDS
            while True:
                try:
                    message = self._pipes.receive(_POLL_SECONDS)
                except queue.Empty:
                    if time.monotonic() > deadline:
                        raise HangError(
                            f"The environment or the agent hung: a step took over "
                            f"{job.env.step_timeout:g} s (env.step_timeout)."
                        ) from None
                    yield None
                    continue
                if isinstance(message, Results | Exception):
                    return message
                if isinstance(message, Prefixes):
                    self._pipes.send((yield message))
                ready = True
                patience = job.env.step_timeout + worker_program.HEARTBEAT_SECONDS
                deadline = time.monotonic() + patience
        except (EOFError, OSError) as error:
            status = self._process.wait()
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            if ready:
                raise EpisodeError(
                    f"The environment or the agent killed its process ({cause})."
                ) from error
            raise InfrastructureError(f"A worker process could not start ({cause}).") from error

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._stdin.close()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", worker_program.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _ONE_THREAD,
            # Ctrl-C is for the parent, which stops at a checkpoint.
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._stdin = self._process.stdin
        self._pipes = Pipes(self._process.stdout, self._stdin)
        log_level = logging.getLogger("policyfuzz_services").getEffectiveLevel()
        self._pipes.send((sys.path, log_level, self._factory))
