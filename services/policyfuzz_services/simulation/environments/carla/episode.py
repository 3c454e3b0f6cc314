"""One episode on one server: the client's reports become observations, rewards and an outcome."""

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
from policyfuzz_services.simulation.environments.carla import FOLLOW_LANE, driving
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

EXTRAS = ["collision_step", "distance_left", "npcs"]
# One more comes with the spawning.
_SETTLING_TICKS = 4


class CarlaArguments(Model):
    """The `arguments` of the environment `carla`."""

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
    """The client's report on the world after one tick."""

    frame: int
    ego: Array
    """The ego's position, forward vector, velocity and acceleration."""
    npcs: Array
    """The x, y and velocity of each other car."""
    corners_astray: int
    """How many of the ego's corners are outside its lane."""
    collision_frame: int | None
    """The frame of the ego's first collision, if it has had one."""

    @classmethod
    def of(cls, report: dict[str, Any]) -> "Snapshot":
        """Builds a snapshot from the dictionary that the client sent."""
        ego, npcs = np.array(report["ego"]), np.array(report["npcs"]).reshape(-1, 4)
        return replace(cls(**report), ego=ego, npcs=npcs)

    @property
    def speed(self) -> float:
        """The ego's speed in metres per second."""
        return float(np.linalg.norm(self.ego[VELOCITY]))

    def to_ego_frame(self, vectors: Array) -> Array:
        """Rotates world vectors so that x points ahead of the ego and y to its right."""
        cos, sin = self.ego[3:5] / (np.hypot(*self.ego[3:5]) or 1.0)
        return np.asarray(vectors @ np.array([[cos, -sin], [sin, cos]]))


class Trip:
    """Tracks the ego's progress, reward and outcome along its route, from the settled world on."""

    def __init__(
        self, route: Array, target: Array, first: Snapshot, horizon: int, arguments: CarlaArguments
    ) -> None:
        self._commands = route[:, 6]
        self._points = _extend_route(route)
        self._target = target
        self._horizon = horizon
        self._arguments = arguments
        self._first_frame = first.frame
        self._passed = 0
        self._latest = first
        self._reward = 0.0
        self._collision_frame = first.collision_frame

    def advance(self, snapshot: Snapshot) -> None:
        """Updates the reward and the progress along the route from the snapshot after a step."""
        before, distance = self._latest, self._distance_to_target
        self._latest = snapshot
        self.note_collision(snapshot.collision_frame)
        has_invaded = snapshot.corners_astray != before.corners_astray
        penalty = snapshot.speed if has_invaded and self._arguments.lane_invasion else 0.0
        progress = np.clip(distance - self._distance_to_target, -_MOST_PROGRESS, _MOST_PROGRESS)
        self._reward = progress + _SPEED_WEIGHT * (snapshot.speed - before.speed) - penalty
        # Only a little way ahead, since a route may pass near itself.
        near = self._points[self._passed : len(self._commands)][: driving.ROUTE_POINTS // 2]
        self._passed += int(np.hypot(*(near - snapshot.ego[:2]).T).argmin())

    def note_collision(self, frame: int | None) -> None:
        """Records a collision at its own frame, unless that is after the latest snapshot."""
        if frame is not None and frame <= self._latest.frame:
            self._collision_frame = frame

    @property
    def outcome(self) -> Outcome:
        """The outcome so far: a crash on a collision or at the horizon, and a pass on arrival."""
        steps = self._latest.frame - self._first_frame
        if self._collision_frame is not None:
            return Outcome.CRASH if self._collision_frame > self._first_frame else Outcome.INVALID
        if steps and self._distance_to_target < ARRIVAL_DISTANCE:
            return Outcome.PASS
        return Outcome.CRASH if steps >= self._horizon else Outcome.RUNNING

    def step(self) -> Step:
        """Returns the outcome, observation, recorded state and reward as of the latest snapshot."""
        latest, outcome = self._latest, self.outcome
        offsets = latest.to_ego_frame(latest.npcs[:, :2] - latest.ego[:2])
        command = self._commands[self._passed]
        state = [*latest.ego, command, *self._target[:2], *_mask_statistics(offsets)]
        bonus = self._arguments.arrival_bonus if outcome == Outcome.PASS else 0.0
        return Step(
            outcomes=np.array([outcome], dtype=np.int8),
            observations=self._observe(offsets),
            states=np.array([state], dtype=np.float32),
            rewards=np.array([self._reward + bonus]),
        )

    def extras(self) -> dict[str, float]:
        """Returns the step of the collision, or NaN, and the distance left to the target."""
        frame = self._collision_frame
        step = np.nan if frame is None else frame - self._first_frame
        return {"collision_step": step, "distance_left": self._distance_to_target}

    @property
    def _distance_to_target(self) -> float:
        """The ego's straight distance to the target, in metres."""
        return float(np.linalg.norm(self._latest.ego[:3] - self._target))

    def _observe(self, offsets: Array) -> Arrays:
        """Returns the policy's observation, given the other cars' `offsets` in the ego's frame."""
        latest = self._latest
        ahead = self._points[self._passed + 1 :][: driving.ROUTE_POINTS]
        nearest = np.argsort(np.hypot(*offsets.T))[: driving.NEAREST_VEHICLES]
        vehicles = np.zeros((driving.NEAREST_VEHICLES, 5), dtype=np.float32)
        vehicles[: len(nearest)] = np.column_stack(
            [offsets[nearest], latest.to_ego_frame(latest.npcs[nearest, 2:]), np.ones(len(nearest))]
        )
        return {
            driving.FRAME: np.array([[latest.frame]], dtype=np.int64),
            driving.ROUTE: latest.to_ego_frame(ahead - latest.ego[:2]).astype(np.float32)[None],
            driving.SPEED: np.array([[latest.speed]], dtype=np.float32),
            driving.VEHICLES: vehicles[None],
        }


class Episode(Episodes):
    """One episode on one CARLA server, as a batch of one."""

    def __init__(
        self,
        server: Server,
        arguments: CarlaArguments,
        horizon: int,
        step_seconds: float,
        on_close: Callable[[Server], None] = lambda _: None,
    ) -> None:
        self._server = server
        self._arguments = arguments
        self._horizon = horizon
        self._step_seconds = step_seconds
        self._on_close = on_close
        self._trip: Trip | None = None
        self._npcs = 0
        self._closed = False

    def begin(self, scene: Scene | None, seed: int, moving: bool = True) -> None:
        """Plans the scene's route and spawns its cars; the others stay parked unless `moving`.

        The episode is invalid if it has no scene, no route, or no room for the ego.
        """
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
            poses = poses_outside_junctions(self._route)
            self.worlds = [World(address=self._server.address, actor=actor, route=poses)]

    @cached_property
    def first(self) -> Step:  # type: ignore[override]
        """The first step, taken once the world has settled.

        The settling ticks also show the world to a client that has only just joined.
        """
        if not self.worlds:
            return _invalid_step()
        settled = Snapshot.of(self._server.call("settle", ticks=_SETTLING_TICKS))
        self._trip = Trip(self._route, self._target, settled, self._horizon, self._arguments)
        return self._trip.step()

    def step(self, rows: Array, actions: Array) -> Step:
        """Sends the car's controls to CARLA for one step, and returns the new state."""
        assert self._trip
        report = self._server.call("step", self._step_seconds, control=actions[0].tolist())
        self._trip.advance(Snapshot.of(report))
        if self._trip.outcome != Outcome.RUNNING:
            self._trip.note_collision(self._server.call("late_collision", self._step_seconds))
        return self._trip.step()

    def extras(self) -> Arrays:
        """Returns the trip's measurements and the number of other vehicles; NaN if unknown."""
        values = {"npcs": self._npcs, **(self._trip.extras() if self._trip else {})}
        return {name: np.array([values.get(name, np.nan)], dtype=np.float64) for name in EXTRAS}

    def stop_watching(self) -> None:
        """Removes the episode's sensor from the world, ignoring a failure to do so."""
        self._call_ignoring_failure("remove_sensor")

    def close(self) -> None:
        """Removes the episode's actors, and gives its server back."""
        if not self._closed:
            self._closed = True
            try:
                self._call_ignoring_failure("clear")
                if self._arguments.reload and self._server.connected:
                    self._server.disconnect()
            finally:
                self._on_close(self._server)

    def _call_ignoring_failure(self, method: str) -> None:
        """Calls one of the client's clean-up methods, and ignores its failure."""
        # The outcome stands. If this fails, the next client loads the town afresh.
        with suppress(EpisodeError):
            self._server.call(method)


def poses_outside_junctions(route: Array) -> Array:
    """Returns the poses of a route, without those in or next to a junction, but with both its ends.

    PCLA plans again between each two. Lanes overlap in a junction, and from the wrong one the way
    to the next pose leads round the block.
    """
    kept = np.convolve(route[:, 6] != FOLLOW_LANE, [1, 1, 1])[1:-1] == 0
    kept[[0, -1]] = True
    return np.asarray(route[kept, :6])


def _invalid_step() -> Step:
    """Returns the first and only step of a case that could not be set up."""
    specs = driving.SPACES.observations
    return Step(
        outcomes=np.array([Outcome.INVALID], dtype=np.int8),
        observations={spec.name: np.zeros((1, *spec.shape), spec.dtype) for spec in specs},
        states=np.zeros((1, STATE_SIZE), dtype=np.float32),
        rewards=np.zeros(1),
    )


def _extend_route(route: Array) -> Array:
    """Returns a route's x and y, continued straight so that points always lie ahead."""
    yaw = np.radians(route[-1, 4])
    beyond = _ROUTE_SPACING * np.arange(1, driving.ROUTE_POINTS + 1)[:, None]
    return np.vstack([route[:, :2], route[-1, :2] + beyond * (np.cos(yaw), np.sin(yaw))])


def _mask_statistics(offsets: Array) -> list[float]:
    """Returns the mean row, the mean column and the area / 1e5 of the cars in a top-down mask.

    The mask is centred on the ego, which faces up.
    """
    pixels = _MASK / 2 + _PIXELS_PER_METRE * offsets * (-1, 1)
    inside = pixels[((pixels >= 0) & (pixels < _MASK)).all(axis=1)]
    return [*inside.mean(axis=0), len(inside) * _CAR_PIXELS / 1e5] if len(inside) else [0, 0, 0]
