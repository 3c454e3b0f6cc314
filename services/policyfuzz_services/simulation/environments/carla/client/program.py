"""The client that owns a server: its settings, its Traffic Manager and every tick."""

import socket
from typing import Any

import carla

from policyfuzz_services.simulation.environments.carla.client import roads
from policyfuzz_services.simulation.environments.carla.client.actors import Actors
from policyfuzz_services.simulation.environments.carla.client.calls import answer_calls
from policyfuzz_services.simulation.environments.carla.client.connection import connect, greet

_TOWN = "Town01"
_TICK_SECONDS = 0.05
_FOLLOWING_GAP = 2.0


class _WorldClient:
    """A pose is x, y, z and yaw, in metres and degrees."""

    def __init__(self) -> None:
        self._traffic: Any = None
        self._actors: Actors | None = None

    def connect(self, address: str) -> str | None:
        """Returns the server's version, or None if nothing answers."""
        try:
            self._client = connect(address)
            return self.greet()
        except RuntimeError:
            return None

    def greet(self) -> str:
        return greet(self._client)

    def load(self) -> list[list[float]]:
        """Loads the town, which removes what a dead client has left; returns its spawn points."""
        # First, so that the new world never runs by itself.
        _set_pace(self._client.get_world(), synchronous=True)
        self._world = self._client.load_world(_TOWN, reset_settings=False)
        self._roads = self._world.get_map()
        self._library = self._world.get_blueprint_library()
        self._points = self._roads.get_spawn_points()
        self._traffic = self._client.get_trafficmanager(_free_port())
        self._traffic.set_synchronous_mode(True)
        self._traffic.set_hybrid_physics_mode(False)
        self._traffic.set_global_distance_to_leading_vehicle(_FOLLOWING_GAP)
        self._world.tick()
        return [[p.location.x, p.location.y, p.location.z, p.rotation.yaw] for p in self._points]

    def route(self, start: int, target: int) -> list[list[float]]:
        return roads.plan(self._roads, self._points[start].location, self._points[target].location)

    def begin(
        self,
        weather: str,
        seed: int,
        ego: list[float],
        npcs: list[list[float] | None],
        moving: bool,
    ) -> tuple[int, int] | None:
        """Returns the ego's id and the number of NPCs, or None if the ego is refused."""
        self._world.set_weather(getattr(carla.WeatherParameters, weather))
        # Seeding resets the lights, so it comes first.
        self._traffic.set_random_device_seed(seed)
        self._world.freeze_all_traffic_lights(True)
        for light in self._world.get_actors().filter("traffic.traffic_light*"):
            light.set_state(carla.TrafficLightState.Green)
        self._actors = actors = Actors(self._client, self._world, self._roads)
        if (actor := actors.spawn_ego(ego, self._library)) is None:
            return None
        port = self._traffic.get_port() if moving else None
        spawned = actors.spawn_npcs(npcs, self._library, seed, port)
        self._world.tick()
        return actor, spawned

    def settle(self, ticks: int) -> dict[str, Any]:
        assert self._actors
        for _ in range(ticks):
            self._frame = self._world.tick()
        return self._actors.look()

    def step(self, control: list[float]) -> dict[str, Any]:
        assert self._actors
        self._actors.drive(*control)
        due, self._frame = self._frame + 1, self._world.tick()
        if self._frame != due:
            raise RuntimeError("the world moved by itself; is another client on this server?")
        return self._actors.look()

    def late_collision(self) -> int | None:
        assert self._actors
        return self._actors.late_collision()

    def remove_sensor(self) -> None:
        if self._actors:
            self._actors.remove_sensor()

    def clear(self) -> None:
        actors, self._actors = self._actors, None
        if actors:
            actors.remove_all()

    def list_actors(self) -> list[str]:
        """Names the vehicles and sensors in the world."""
        self._world.tick()
        kinds = [actor.type_id for actor in self._world.get_actors()]
        return [kind for kind in kinds if kind.startswith(("vehicle.", "sensor."))]

    def leave(self) -> None:
        """A server that stays synchronous looks frozen to its next user."""
        if self._traffic is not None:
            self.greet()
            self.clear()
            self._traffic.set_synchronous_mode(False)
            _set_pace(self._world, synchronous=False)
            self._traffic.shut_down()


def _set_pace(world: carla.World, synchronous: bool) -> None:
    settings = world.get_settings()
    settings.synchronous_mode = synchronous
    settings.fixed_delta_seconds = _TICK_SECONDS if synchronous else None
    # The substeps must cover a tick, whatever the last user has set.
    settings.substepping, settings.max_substep_delta_time, settings.max_substeps = True, 0.01, 10
    world.apply_settings(settings)


def _free_port() -> int:
    """A fixed port could be another server's Traffic Manager, or be registered to a dead one."""
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def main() -> None:
    client = _WorldClient()
    answer_calls(client, client.leave)
