"""Roach and CaRL, which read the simulator themselves. Each runs in a process of its own."""

import os
import queue
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import World
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import ActionDecoder, refuse_nan
from policyfuzz_services.simulation.environments.carla import driving, locations
from policyfuzz_services.simulation.environments.carla.servers import ClientProcess

# Beyond PCLA's own watchdog of 260 s, which covers the loading of weights.
_BEGIN_SECONDS = 280.0
# The first action also reads the town's rasters.
_ACT_SECONDS = 50.0
_END_SECONDS = 20.0
# The agents read these, and would then act otherwise than the policy's name says.
_SWITCHES = ("SAMPLE_TYPE", "NO_CARS", "HIGH_FREQ_INFERENCE", "CPP")


class PclaPolicy:
    """Runs one of PCLA's agents in child processes, which it keeps between episodes.

    PCLA's state is global, and loading Roach changes how CaRL acts from then on. So a process
    serves one agent for good, and one episode at a time.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: queue.SimpleQueue[ClientProcess] = queue.SimpleQueue()
        weakref.finalize(self, _close_all, self._idle)

    def open(self, start: PolicyStart) -> "PclaSession":
        """Starts the agent on the one episode that `start` describes."""
        driving.require_driving(start.spaces)
        checkout = _require_checkout()
        if len(start.seeds) > 1 or len(start.worlds) > 1:
            raise SetupError("A PCLA agent drives one episode at a time.")
        # A case that the environment has refused comes without a world, and is never acted on.
        child = self._start_agent(checkout, start.worlds[0]) if start.worlds else None
        return PclaSession(child, self._idle)

    def _start_agent(self, checkout: Path, world: World) -> ClientProcess:
        """Returns an idle or a new process, in which the agent has taken over the world's ego."""
        if world.address not in locations.carla_servers():
            raise SetupError(
                f"This agent service does not connect to {world.address!r:.80}; "
                "its operator can name that server with --carla."
            )
        if world.route.shape[1:] != (6,) or len(world.route) < 2:
            raise SetupError("The tensor 'route' should hold at least 2 waypoints of 6 numbers.")

        def begin_episode(child: ClientProcess) -> ClientProcess:
            """Has the child load the agent on this world's route, and returns the child."""
            target = {"address": world.address, "actor": world.actor, "route": world.route.tolist()}
            child.call("begin", _BEGIN_SECONDS, checkout=str(checkout), name=self._name, **target)
            return child

        # An idle process may have died, or hold a client of a server that has restarted since.
        with suppress(queue.Empty, EpisodeError):
            return begin_episode(self._idle.get_nowait())
        checkout_python = checkout / ".venv" / "bin" / "python"
        python = str(checkout_python) if checkout_python.exists() else sys.executable
        variables = {k: v for k, v in os.environ.items() if k not in _SWITCHES}
        name = f"The PCLA agent {self._name}"
        child = ClientProcess(name, "pcla_program", SetupError, python=python, variables=variables)
        return begin_episode(child)


class PclaSession:
    """A PCLA agent while it drives one episode."""

    def __init__(self, child: ClientProcess | None, idle: queue.SimpleQueue[ClientProcess]) -> None:
        self._child = child
        self._idle = idle
        self._actions = ActionDecoder(driving.SPACES.action)

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Returns the agent's control for the observed frame of the simulator."""
        if self._child is None:
            raise SetupError("A PCLA agent reads the simulator itself, so it needs a world.")
        frame = int(observations[driving.FRAME].item())
        control = np.array([self._child.call("act", _ACT_SECONDS, frame=frame)])
        refuse_nan(control, observations)
        return self._actions.from_values(control)

    def close(self) -> None:
        """Ends the episode, and keeps the agent's process for the next one if it ended cleanly."""
        child, self._child = self._child, None
        # The episode stands even if this fails: the simulation removes what is left.
        with suppress(EpisodeError):
            if child:
                child.call("end", _END_SECONDS)
                self._idle.put(child)


def _close_all(idle: queue.SimpleQueue[ClientProcess]) -> None:
    """Closes every idle agent process."""
    while not idle.empty():
        idle.get().close()


def _require_checkout() -> Path:
    """Returns the folder of PCLA, or raises `SetupError` if none is named or it holds no PCLA."""
    checkout = locations.pcla_checkout()
    if checkout is None:
        raise SetupError(
            "A PCLA agent needs a checkout of PCLA where it runs; `make pcla` fetches one, "
            "and --pcla names it."
        )
    if not (checkout / "PCLA.py").is_file():
        raise SetupError(f"{checkout} holds no PCLA.py; name a checkout of PCLA with --pcla.")
    return checkout
