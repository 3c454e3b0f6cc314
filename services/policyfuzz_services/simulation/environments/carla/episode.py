"""One episode on one server.

Turns the client's reports into observations, recorded states, rewards and outcomes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Episodes, Step, World
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.model import Model, Real, Whole
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.simulation.environments.carla import driving
from policyfuzz_services.simulation.environments.carla.route_commands import FOLLOW_LANE
from policyfuzz_services.simulation.environments.carla.scenes import NPCS, Scene
from policyfuzz_services.simulation.environments.carla.servers import Server

STATE_SIZE = 18
VELOCITY = slice(6, 9)
ARRIVAL_DISTANCE = 5.0
_MOST_PROGRESS = 10.0
_SPEED_WEIGHT = 0.2
_ROUTE_SPACING = 2.0
# The top-down mask: its side in pixels, the pixels of a metre, and those that a car covers.
_MASK, _PIXELS_PER_METRE, _CAR_PIXELS = 192, 5, 250


class CarlaArguments(Model):
    """The environment's arguments."""

    npcs: Annotated[Whole, Field(le=NPCS)] = NPCS
    """How many of the other cars are spawned."""
    reload: bool = False
    """Loads the town for each episode, as CARLA's docs ask for determinism. It is slow, and
    servers leak memory.
    """
    lane_invasion: bool = True
    """Whether the reward has that term."""
    arrival_bonus: Real = 0.0
    """Added on arrival; the study's QDFuzz uses 100."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    frame: int
    ego: Array
    """Position, forward vector, velocity and acceleration."""
    npcs: Array
    """x, y and their rates."""
    corners_astray: int
    collision_frame: int | None

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Snapshot":
        ego, npcs = np.array(report["ego"]), np.array(report["npcs"]).reshape(-1, 4)
        return replace(cls(**report), ego=ego, npcs=npcs)

    @property
    def speed(self) -> float:
        return float(np.linalg.norm(self.ego[VELOCITY]))

    def as_ego_sees(self, vectors: Array) -> Array:
        """Turns world vectors so that x points ahead and y to the right."""
        cos, sin = self.ego[3:5] / (np.hypot(*self.ego[3:5]) or 1.0)
        return np.asarray(vectors @ np.array([[cos, -sin], [sin, cos]]))


class Trip:
    """One episode as the crash rule follows it, from the snapshot after the world has settled."""

    def __init__(
        self, route: Array, target: Array, settled: Snapshot, horizon: int, rules: CarlaArguments
    ) -> None:
        self._commands = route[:, 6]
        self._points = _extended(route)
        self._target = target
        self._horizon = horizon
        self._rules = rules
        self._first_frame = settled.frame
        self._passed = 0
        self._now = settled
        self._reward = 0.0
        self._collision_frame = settled.collision_frame

    def advance(self, snapshot: Snapshot) -> None:
        before, distance = self._now, self._distance
        self._now = snapshot
        self.note_collision(snapshot.collision_frame)
        invaded = self._rules.lane_invasion and snapshot.corners_astray != before.corners_astray
        self._reward = (
            np.clip(distance - self._distance, -_MOST_PROGRESS, _MOST_PROGRESS)
            + _SPEED_WEIGHT * (snapshot.speed - before.speed)
            - snapshot.speed * invaded
        )
        # Only a little way ahead, since a route may pass near itself.
        near = self._points[self._passed : len(self._commands)][: driving.ROUTE_POINTS // 2]
        self._passed += int(np.hypot(*(near - snapshot.ego[:2]).T).argmin())

    def note_collision(self, frame: int | None) -> None:
        """An event counts by its own frame, whenever it comes."""
        if frame is not None and frame <= self._now.frame:
            self._collision_frame = frame

    @property
    def outcome(self) -> Outcome:
        steps = self._now.frame - self._first_frame
        if self._collision_frame is not None:
            return Outcome.CRASH if self._collision_frame > self._first_frame else Outcome.INVALID
        if steps and self._distance < ARRIVAL_DISTANCE:
            return Outcome.PASS
        return Outcome.CRASH if steps >= self._horizon else Outcome.RUNNING

    def step(self) -> Step:
        now, outcome = self._now, self.outcome
        offsets = now.as_ego_sees(now.npcs[:, :2] - now.ego[:2])
        state = [*now.ego, self._commands[self._passed], *self._target[:2], *_mask(offsets)]
        bonus = self._rules.arrival_bonus * (outcome == Outcome.PASS)
        return Step(
            outcomes=np.array([outcome], dtype=np.int8),
            observations=self._observe(offsets),
            states=np.array([state], dtype=np.float32),
            rewards=np.array([self._reward + bonus]),
        )

    def extras(self) -> dict[str, float]:
        frame = self._collision_frame
        return {
            "collision_step": np.nan if frame is None else frame - self._first_frame,
            "distance_left": self._distance,
        }

    @property
    def _distance(self) -> float:
        return float(np.linalg.norm(self._now.ego[:3] - self._target))

    def _observe(self, offsets: Array) -> Arrays:
        now = self._now
        ahead = self._points[self._passed + 1 :][: driving.ROUTE_POINTS]
        nearest = np.argsort(np.hypot(*offsets.T))[: driving.NEAREST_VEHICLES]
        vehicles = np.zeros((driving.NEAREST_VEHICLES, 5), dtype=np.float32)
        vehicles[: len(nearest)] = np.column_stack(
            [offsets[nearest], now.as_ego_sees(now.npcs[nearest, 2:]), np.ones(len(nearest))]
        )
        return {
            driving.FRAME: np.array([[now.frame]], dtype=np.int64),
            driving.ROUTE: now.as_ego_sees(ahead - now.ego[:2]).astype(np.float32)[None],
            driving.SPEED: np.array([[now.speed]], dtype=np.float32),
            driving.VEHICLES: vehicles[None],
        }


def refused() -> Step:
    return Step(
        outcomes=np.array([Outcome.INVALID], dtype=np.int8),
        observations={
            s.name: np.zeros((1, *s.shape), s.dtype) for s in driving.SPACES.observations
        },
        states=np.zeros((1, STATE_SIZE), dtype=np.float32),
        rewards=np.zeros(1),
    )


def _extended(route: Array) -> Array:
    """Goes straight on beyond the end, so that a driver always has enough points ahead."""
    yaw = np.radians(route[-1, 4])
    beyond = _ROUTE_SPACING * np.arange(1, driving.ROUTE_POINTS + 1)[:, None]
    return np.vstack([route[:, :2], route[-1, :2] + beyond * (np.cos(yaw), np.sin(yaw))])


def _mask(offsets: Array) -> list[float]:
    """The mean row, mean column and sum/1e5 of the cars' pixels around the ego, which faces up."""
    pixels = _MASK / 2 + _PIXELS_PER_METRE * offsets * (-1, 1)
    inside = pixels[((pixels >= 0) & (pixels < _MASK)).all(axis=1)]
    return [*inside.mean(axis=0), len(inside) * _CAR_PIXELS / 1e5] if len(inside) else [0, 0, 0]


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
        rules: CarlaArguments,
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
