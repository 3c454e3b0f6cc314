"""One episode on one server."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Episodes, Step, World
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.simulation.environments.carla.route_commands import FOLLOW_LANE
from policyfuzz_services.simulation.environments.carla.scenes import Scene
from policyfuzz_services.simulation.environments.carla.servers import Server
from policyfuzz_services.simulation.environments.carla.trip import Rules, Snapshot, Trip, refused

EXTRAS = ["collision_step", "distance_left", "npcs"]
# One more comes with the spawning.
_SETTLING_TICKS = 4


def for_planners(route: Array) -> Array:
    """The poses of a route, without those in or next to a junction, but for its ends.

    PCLA plans again between each two. Lanes overlap in a junction, and from the wrong one the way
    to the next pose leads round the block.
    """
    kept = np.convolve(route[:, 6] != FOLLOW_LANE, [1, 1, 1])[1:-1] == 0
    kept[[0, -1]] = True
    return np.asarray(route[kept, :6])


class Episode(Episodes):
    def __init__(
        self,
        server: Server,
        rules: Rules,
        horizon: int,
        step_seconds: float,
        on_close: Callable[[Server], None] = lambda _: None,
    ) -> None:
        self._server = server
        self._rules = rules
        self._horizon = horizon
        self._step_seconds = step_seconds
        self._on_close = on_close
        self._trip: Trip | None = None
        self._npcs = 0
        self._closed = False

    def begin(self, scene: Scene | None, seed: int, moving: bool = True) -> None:
        """The episode is invalid if it has no scene, no route, or no room for the ego."""
        call = self._server.call
        if not scene or not (route := call("route", start=scene.start, target=scene.target)):
            return
        spawned = call(
            "begin", weather=scene.weather, seed=seed, ego=scene.ego, npcs=scene.npcs, moving=moving
        )
        if spawned:
            actor, self._npcs = spawned
            self._route = np.array(route)
            self._target = self._server.spawn_points[scene.target, :3]
            address = self._server.address
            self.worlds = [World(address=address, actor=actor, route=for_planners(self._route))]

    @cached_property
    def first(self) -> Step:  # type: ignore[override]
        """Lets the world settle, which also shows it to a client that has only just joined."""
        if not self.worlds:
            return refused()
        settled = Snapshot.of(self._server.call("settle", ticks=_SETTLING_TICKS))
        self._trip = Trip(self._route, self._target, settled, self._horizon, self._rules)
        return self._trip.step()

    def step(self, rows: Array, actions: Array) -> Step:
        assert self._trip
        report = self._server.call("step", self._step_seconds, control=actions[0].tolist())
        self._trip.advance(Snapshot.of(report))
        if self._trip.outcome != Outcome.RUNNING:
            self._trip.note_collision(self._server.call("late_collision", self._step_seconds))
        return self._trip.step()

    def extras(self) -> Arrays:
        known = {"npcs": self._npcs, **(self._trip.extras() if self._trip else {})}
        return {name: np.array([known.get(name, np.nan)], dtype=np.float64) for name in EXTRAS}

    def stop_watching(self) -> None:
        self._tidy("remove_sensor")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            try:
                self._tidy("clear")
                if self._rules.reload and self._server.connected:
                    self._server.disconnect()
            finally:
                self._on_close(self._server)

    def _tidy(self, method: str) -> None:
        # The outcome stands. If this fails, the next client loads the town afresh.
        with suppress(EpisodeError):
            self._server.call(method)
