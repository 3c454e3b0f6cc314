"""The process of a PCLA agent: a second client of the simulator, which never advances it.

It runs on PCLA's own Python, so it imports only `carla` and the standard library.
"""

import functools
import importlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import carla

from policyfuzz_services.simulation.environments.carla.client import connection

_POSE = ("x", "y", "z", "pitch", "yaw", "roll")
_POLL_SECONDS = 0.0005
_SUBSCRIBING_SECONDS = 0.3


class _NonTickingWorld:
    """A proxy of a CARLA world whose `tick` does not advance it."""

    def __init__(self, world: carla.World) -> None:
        self._world = world

    def tick(self, *_: object) -> int:
        """Returns the current frame, without advancing the world."""
        return int(self._world.get_snapshot().frame)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._world, name)


@functools.cache
def _pcla_class(checkout: str) -> Any:
    """Imports PCLA from its checkout, and returns a subclass that never ticks the world."""
    sys.path.insert(0, checkout)
    base: Any = importlib.import_module("PCLA").PCLA

    class WithoutTicks(base):  # type: ignore[misc]
        """PCLA's agent runner, without the tick that it makes while it sets up its sensors."""

        world: Any

        def setup_sensors(self) -> None:
            """Sets up PCLA's sensors while the world's `tick` is disabled."""
            # PCLA ticks here, which would move the world without its Traffic Manager.
            world, self.world = self.world, _NonTickingWorld(self.world)
            try:
                super().setup_sensors()
            finally:
                self.world = world

    return WithoutTicks


class _AgentHost:
    """Holds one PCLA agent, and answers the calls of the agent service."""

    def __init__(self) -> None:
        self._clients: dict[str, carla.Client] = {}

    def begin(
        self, checkout: str, name: str, address: str, actor: int, route: list[list[float]]
    ) -> None:
        """Loads the PCLA agent `name` to drive the vehicle `actor` along `route`."""
        client = self._client_for(address)
        self._world = client.get_world()
        # Until the next tick a new client lists no actors, but it can ask for one by its id.
        if (vehicle := self._world.get_actor(actor)) is None:
            raise LookupError(f"there is no actor {actor} at {address}")
        with tempfile.TemporaryDirectory(prefix="policyfuzz-") as folder:
            _write_route(route, file := Path(folder, "route.xml"))
            try:
                self._pcla = _pcla_class(checkout)(name, vehicle, str(file), client)
            except (ImportError, FileNotFoundError, ValueError) as error:
                raise connection.RefusalError(
                    f"PCLA cannot load {name} with {sys.executable} ({error!s:.200}); check the "
                    "name, and that the checkout has the weights and packages of `make pcla`."
                ) from error
            except KeyboardInterrupt as error:
                raise TimeoutError("PCLA's watchdog ended the loading of the agent") from error

    def act(self, frame: int) -> list[float]:
        """Waits for `frame`, and returns the agent's steering, throttle and brake."""
        # This client may lag behind the one that ticks. wait_for_tick would deadlock if not.
        while self._world.get_snapshot().frame < frame:
            time.sleep(_POLL_SECONDS)
        control = self._pcla.get_action()
        return [control.steer, control.throttle, control.brake]

    def end(self) -> None:
        """Ends the episode. PCLA destroys the vehicle, and every sensor that it can find."""
        self._pcla.cleanup()
        del self._pcla

    def _client_for(self, address: str) -> carla.Client:
        """Returns the client of the server at `address`, and connects on first use."""
        if address in self._clients:
            connection.greet(self._clients[address])
        else:
            self._clients[address] = connection.connect(address)
            # This subscribes in the background, and a frame that is missed is never sent again.
            self._clients[address].get_world()
            time.sleep(_SUBSCRIBING_SECONDS)
        return self._clients[address]


def _write_route(route: list[list[float]], file: Path) -> None:
    """Writes a route's poses as the XML file that PCLA reads."""
    root = ElementTree.Element("route", id="_", town="_")
    for pose in route:
        ElementTree.SubElement(root, "waypoint", dict(zip(_POSE, map(str, pose), strict=True)))
    ElementTree.ElementTree(root).write(file)


def main() -> None:
    """Serves a PCLA agent to the parent process."""
    connection.answer_calls(_AgentHost())
