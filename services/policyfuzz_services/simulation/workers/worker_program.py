"""The program of a worker process: answers one call after another until its parent goes away.

The worker sends None as a heartbeat, and `Prefixes` (the first states of paused episodes) to ask
which episodes to stop. It ends a call with (failed, value).
"""

import faulthandler
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EnvironmentInfo, Episodes, Step
from policyfuzz_services.domain.errors import EpisodeError, PolicyfuzzError, SetupError, describe
from policyfuzz_services.domain.records import Cases, Prefixes, Results
from policyfuzz_services.domain.services import Rollout, run_task, throttle_heartbeats
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.child_program import Pipes, pipes_to_parent
from policyfuzz_services.runtime.logs import current_campaign
from policyfuzz_services.runtime.user_code import as_episode_error
from policyfuzz_services.simulation.service import LocalSimulation
from policyfuzz_services.simulation.workers import registrations

HEARTBEAT_SECONDS = 0.2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvironmentProfile:
    """What the parent needs to know of an environment that it never makes itself."""

    info: EnvironmentInfo
    samples_its_space: bool
    frames_per_second: float
    uses_mujoco: bool


class Host:
    """The methods that the parent can call in a worker, which holds running episodes or a video."""

    _episodes: Episodes
    _pictures: Iterator[Array]

    def __init__(self, simulation: LocalSimulation, pipes: Pipes) -> None:
        self._simulation = simulation
        self._pipes = pipes

    def __getattr__(self, name: str) -> Any:
        """Returns the simulation service's own method, for a call that needs nothing more."""
        return getattr(self._simulation, name)

    def make(self, env: EnvironmentSpec) -> None:
        """Makes and caches the environment, so that no step's deadline has to cover that."""
        self._simulation.describe(env)

    def profile(self, env: EnvironmentSpec) -> EnvironmentProfile:
        """Makes the environment, and returns what the parent needs to know of it."""
        environment = self._simulation.environment(env)
        return EnvironmentProfile(
            info=environment.info,
            samples_its_space=environment.samples_its_space,
            frames_per_second=environment.frames_per_second,
            uses_mujoco="mujoco" in sys.modules,
        )

    def rollout(self, rollout: Rollout, isolate: bool) -> Results:
        """Runs a rollout, sends heartbeats, and asks the parent which paused episodes to stop.

        With `isolate`, a case that raises an `EpisodeError` ends as `ERROR` and the others get
        results. Without it, the error is raised.
        """
        task = throttle_heartbeats(self._simulation.rollout(rollout, isolate), HEARTBEAT_SECONDS)
        return run_task(task, self._ask_parent, on_heartbeat=lambda: self._pipes.send(None))

    def reset(self, env: EnvironmentSpec, cases: Cases) -> tuple[Step, Arrays]:
        """Starts a batch of episodes, and returns their first step and their extras."""
        self._episodes = self._simulation.reset(env, cases)
        return self._episodes.first, self._episodes.extras()

    def step(self, rows: Array, actions: Array) -> tuple[Step, Arrays]:
        """Advances the open episodes in `rows`, and returns the step and the extras."""
        return self._episodes.step(rows, actions), self._episodes.extras()

    def end_episodes(self) -> None:
        """Closes the batch of episodes that `reset` started."""
        self._episodes.close()

    def film(self, *arguments: Any) -> None:
        """Starts filming an episode, whose pictures `next_picture` then returns."""
        self._pictures = self._simulation.film(*arguments).pictures

    def next_picture(self) -> Array | None:
        """Returns the next picture of the current film, or None at its end."""
        return next(self._pictures, None)

    def _ask_parent(self, prefixes: Prefixes) -> Array:
        """Sends paused episodes' states to the parent, and returns its mask of those to stop."""
        self._pipes.send(prefixes)
        stop: Array = self._pipes.receive()
        return stop


def main() -> None:
    """Runs the worker until its parent goes away, and then ends the process."""
    try:
        _serve(pipes_to_parent())
    finally:
        # An environment's threads would keep the process alive.
        os._exit(1)


def _serve(pipes: Pipes) -> None:
    """Builds the simulation service from the parent's first message, and then answers its calls."""
    log_level, pickled_factory, registered = pipes.receive()
    logging.basicConfig()
    logging.getLogger("policyfuzz_services").setLevel(log_level)
    if log_level <= logging.DEBUG:
        faulthandler.enable()
    registrations.receive(registered)
    try:
        host = Host(pickle.loads(pickled_factory)(), pipes)
    except PolicyfuzzError as error:
        pipes.send((True, error))
        return
    except (Exception, SystemExit) as error:
        message = (
            f"A live object cannot be rebuilt in the workers ({describe(error)}); define it in "
            "the script itself, or in a module that sys.path leads to."
        )
        pipes.send((True, SetupError(message)))
        return
    pipes.send((False, None))
    while True:
        campaign, method, arguments = pipes.receive()
        current_campaign.set(campaign)
        pipes.send(_call_for_reply(getattr(host, method), *arguments))


def _call_for_reply(method: Callable[..., Any], *arguments: Any) -> tuple[bool, Any]:
    """Makes a call, and returns the reply (failed, result or error) to send to the parent."""
    try:
        with as_episode_error():
            return False, method(*arguments)
    except PolicyfuzzError as error:
        _log.debug("A call to a worker failed", exc_info=error)
        # A plug-in's own subclass would make the parent import the plug-in.
        known = (kind for kind in type(error).__mro__ if kind.__module__ == EpisodeError.__module__)
        return True, next(known)(str(error))
