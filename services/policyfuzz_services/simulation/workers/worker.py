"""A worker process as its parent sees it. It may hang, die or leak, and is then replaced."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import (
    EpisodeError,
    HangError,
    InfrastructureError,
    SetupError,
    describe,
)
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Rollout, Task
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram
from policyfuzz_services.runtime.logs import current_campaign
from policyfuzz_services.simulation.environments.registry import is_built_in
from policyfuzz_services.simulation.error_isolation import split_rollout
from policyfuzz_services.simulation.service import LocalSimulation
from policyfuzz_services.simulation.workers import registrations, worker_program

POLL_SECONDS = 0.1
_BOOT_SECONDS = 300.0
# Making an environment includes the imports of its module.
_MIN_MAKING_SECONDS, _MAKING_FACTOR = 20.0, 5
_MIN_MEMORY_GROWTH = 256 * limits.MIB
_MAX_PARTS = 64
# Each error costs two new processes, and a rollout with this many is broken anyway.
_MAX_FRESH_ERRORS = 8
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerSetup:
    """What each worker starts from: its program, and a snapshot of this process's context."""

    def __init__(self, factory: Callable[[], LocalSimulation]) -> None:
        """Pickles `factory`, which makes the simulation service in each worker."""
        try:
            pickled = cloudpickle.dumps(factory)
        except Exception as error:
            raise SetupError(
                f"A live object cannot be sent to the workers ({describe(error)}); "
                "make what it holds inside the function instead."
            ) from error
        log_level = logging.getLogger("policyfuzz_services").getEffectiveLevel()
        variables = os.environ | _ONE_THREAD
        self.program = ChildProgram(module=worker_program.__name__, variables=variables)
        self.first_message = (log_level, pickled, registrations.collect())


@dataclass(frozen=True)
class Deadline:
    """How long a worker may stay silent, and the error messages for one that hangs or dies."""

    seconds: float
    hang_message: str
    death_message: str

    @classmethod
    def for_step(cls, env: EnvironmentSpec) -> "Deadline":
        """Returns the deadline for one step of the environment and the agent."""
        subject = "The environment or the agent"
        # A script's process has a deadline of its own, which must pass first.
        slack = _BOOT_SECONDS if env.script else worker_program.HEARTBEAT_SECONDS
        return cls(
            env.step_timeout + slack,
            f"{subject} hung: a step took over {env.step_timeout:g} s (env.step_timeout).",
            f"{subject} killed its process",
        )

    @classmethod
    def for_making(cls, env: EnvironmentSpec) -> "Deadline":
        """Returns the deadline for importing and constructing the environment."""
        seconds = max(_MIN_MAKING_SECONDS, _MAKING_FACTOR * env.step_timeout)
        if is_built_in(env.name) or env.script:
            seconds = max(seconds, _BOOT_SECONDS)
        return cls(
            seconds,
            f"The environment {env.name!r} hung while it was being made, for {seconds:g} s; "
            "if it needs longer, raise env.step_timeout.",
            f"While it was being made, the environment {env.name!r} killed its process",
        )


class Worker:
    """A worker process, whose `worker_program.Host` methods one thread at a time can call."""

    _baseline_memory: int

    def __init__(self, setup: WorkerSetup, variables: Mapping[str, str] | None = None) -> None:
        """Starts the worker's process, with `variables` added to its environment."""
        program, self._first_message = setup.program, setup.first_message
        self._program = replace(program, variables={**program.variables, **(variables or {})})
        self._start()

    def call(self, deadline: Deadline, method: str, *arguments: Any) -> Task[Any]:
        """Calls a method in the worker and returns its result, yielding heartbeats meanwhile.

        An `EpisodeError` ends the process, since its state is then unknown.
        """
        if not self.is_alive:
            self.restart()
        try:
            if not self._is_ready:
                yield from self._wait_until_ready()
            self._child.send((current_campaign.get(), method, arguments))
            failed, value = yield from self._wait_for_reply(deadline)
        except EOFError as error:
            cause = self._child.cause_of_death()
            raise EpisodeError(f"{deadline.death_message} ({cause}).") from error
        except BaseException:
            # Cancelled or hung, it is in no state to take another call.
            self.close()
            raise
        if not failed:
            return value
        if isinstance(value, EpisodeError):
            self.close()
        raise value

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    def make(self, env: EnvironmentSpec) -> Task[None]:
        """Has the worker make and cache an environment, under the deadline for making one."""
        yield from self.call(Deadline.for_making(env), "make", env)

    def rollout(self, rollout: Rollout, info: EnvironmentInfo) -> Task[Results]:
        """Runs a rollout, and retries the cases of a failed part in new processes.

        A case ends as `ERROR` only if it fails again as the first case of a new process. What
        earlier episodes have leaked or damaged is thus never blamed on a sound case.
        """
        waiting, finished = [replace(rollout, stop_on_error=False)], []
        failures = errors = 0
        while waiting:
            part = waiting.pop()
            is_fresh = not (self._baseline_memory and self.is_alive)
            try:
                finished.append((yield from self._attempt(part, errors >= _MAX_FRESH_ERRORS)))
            except EpisodeError as error:
                recurs = failures and is_fresh and len(part.cases) == 1
                failures += 1
                if not recurs:
                    # Not in halves, since each failure costs a process, and each hang a timeout.
                    waiting += reversed(split_rollout(part, _MAX_PARTS))
                    continue
                finished.append(info.error_results([str(error)], rollout.needs))
                errors += 1
            if rollout.stop_on_error:
                info.refuse_errors(part.cases, finished[-1])
        results = Results.concatenate(finished)
        if failures == 1 and not errors and len(finished) > 1:
            # They failed side by side, and never alone.
            return results.flagged(Flag.RAN_ALONE)
        return results

    def restart_if_grown(self) -> None:
        """Replaces the process if it uses much more memory than after its first episodes.

        The caller calls this after each batch of episodes.
        """
        memory = self._child.memory
        baseline = self._baseline_memory = self._baseline_memory or memory
        if memory > baseline + max(_MIN_MEMORY_GROWTH, baseline // 2):
            self.restart()

    def restart(self) -> None:
        """Replaces the process by a new one."""
        self.close()
        self._start()

    def close(self) -> None:
        """Kills the process. A later call starts a new one."""
        self._child.kill()

    def _attempt(self, rollout: Rollout, isolate: bool) -> Task[Results]:
        """Runs a rollout once. With `isolate`, the worker itself finds the failing cases."""
        yield from self.make(rollout.env)
        deadline = Deadline.for_step(rollout.env)
        results: Results = yield from self.call(deadline, "rollout", rollout, isolate)
        # Without `isolate` only a simulation that diverged is an error, which harms no process.
        if isolate and any(results.errors):
            self.close()
        else:
            self.restart_if_grown()
        return results

    def _start(self) -> None:
        """Starts the process and sends it its setup, without waiting for it."""
        try:
            self._child = ChildProcess(self._program)
        except OSError as error:
            raise InfrastructureError(f"A worker process could not start ({error}).") from error
        self._is_ready = False
        # From a thread, since a large first message fills the pipe until the process has started.
        threading.Thread(target=self._child.send, args=[self._first_message], daemon=True).start()
        self._baseline_memory = 0

    def _wait_until_ready(self) -> Task[None]:
        """Waits until a new process has built its simulation service, and raises if it cannot."""
        failure = "A worker process could not start"
        try:
            failed, error = yield from self._wait_for_reply(Deadline(_BOOT_SECONDS, "", ""))
        except HangError:
            raise InfrastructureError(f"{failure} within {_BOOT_SECONDS:g} s.") from None
        except EOFError as cause:
            raise InfrastructureError(f"{failure} ({self._child.cause_of_death()}).") from cause
        if failed:
            raise error
        self._is_ready = True

    def _wait_for_reply(self, deadline: Deadline) -> Task[tuple[bool, Any]]:
        """Returns the reply (failed, value) to the current call, or raises at the deadline.

        Meanwhile it yields heartbeats, and prefixes whose judgement it sends back to the worker.
        """
        last_heard = time.monotonic()
        while True:
            try:
                message = self._child.receive(POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > last_heard + deadline.seconds:
                    raise HangError(deadline.hang_message) from None
                message = None
            else:
                if isinstance(message, tuple):
                    return message
                if message is not None:
                    self._child.send((yield message))
                last_heard = time.monotonic()
            if message is None:
                yield None
