"""The walker as an `Environment`: its input, observations, rewards and crash rule.

Each expression keeps Gymnasium's order of operations and its float widths.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numba
import numpy as np
from gymnasium.error import DependencyNotInstalled

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.domain.errors import CannotDrawError, missing_extra_error
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Outcome, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.physics.planar import WALKER_JOINTS
from policyfuzz_services.rollout.disturbances.declared import is_built_in_disturbance
from policyfuzz_services.simulation.environments.benchmark import (
    PUBLISHED_SETTINGS,
    refuse_gymnasium_settings,
    start_drawn_episode,
    with_ranges,
)
from policyfuzz_services.simulation.environments.walker import course, worlds
from policyfuzz_services.simulation.environments.walker.mechanics.state import FPS

HORIZON = 300
_OBSTACLES = 15
_HIP_ANGLES = [4, 9]

_LEG_HIGH = [math.pi, 5.0, math.pi, 5.0]
_LEG_LOW = [-bound for bound in _LEG_HIGH]
_HIGH = [math.pi, 5.0, 5.0, 5.0, *[*_LEG_HIGH, 5.0] * 2, *[1.0] * course.RAYS]
_LOW = [-math.pi, -5.0, -5.0, -5.0, *[*_LEG_LOW, 0.0] * 2, *[-1.0] * course.RAYS]
_SPACES = Spaces(
    observations=[
        TensorSpec(name=OBSERVATION, kind="box", dtype="float32", shape=(24,), low=_LOW, high=_HIGH)
    ],
    action=TensorSpec(name="action", kind="box", dtype="float32", shape=(4,), low=[-1], high=[1]),
)
_INPUTS = InputSpace(
    coordinates=[
        Coordinate(
            name=f"obstacle_{number}",
            kind="categorical",
            low=course.STUMP,
            high=course.PIT,
            labels=["stump", "stairs", "pit"],
        )
        for number in range(1, _OBSTACLES + 1)
    ],
    cyclic=True,
)

_VIEW_WIDTH, _VIEW_HEIGHT = 600 / course.SCALE, 400 / course.SCALE
_FALL_REWARD = -100
_PASS, _CRASH = Outcome.PASS.value, Outcome.CRASH.value
_PROGRESS = np.dtype(
    [("shaping", "f8"), ("distance", "f8"), ("furthest", "f8"), ("steps_left", "i8")]
)


class BipedalWalker(Environment):
    """The hardcore walker. An input is the obstacles' kinds; a crash is the hull touching down."""

    step_seconds = 1 / FPS
    action_groups = WALKER_JOINTS

    def __init__(self, spec: EnvironmentSpec) -> None:
        """Describes the benchmark, and starts trial episodes so that Numba compiles now."""
        refuse_gymnasium_settings(spec, "BipedalWalkerHardcore-v3")
        widest = {coordinate.name: (course.STUMP, course.PIT) for coordinate in _INPUTS.coordinates}
        self.info = EnvironmentInfo(
            input_space=with_ranges(_INPUTS, spec, widest),
            spaces=_SPACES,
            horizon=spec.horizon or HORIZON,
            state_size=len(_LOW),
            state_low=_LOW,
            state_high=_HIGH,
            descriptor_size=2,
            extras=["distance", "furthest"],
            progress_extra="furthest",
            # About half the hull's length.
            progress_margin=1.0,
            low_return=10,
            parallel_episodes=256,
            initial_size=1_000,
            nominal_rate=300,
            default_agent="bipedal-walker-tqc",
            default_validator="bipedal-walker-fast",
            strategy_settings={**PUBLISHED_SETTINGS, "gmodel": {"state_bounds": [-5, 5]}},
        )
        kinds = {disturbance.kind for disturbance in spec.disturbances.values()}
        self._needs_box2d = "attribute" in kinds or not all(map(is_built_in_disturbance, kinds))
        # Numba compiles on first use, which within a rollout could be taken for a hang.
        # The arrays of one episode have another layout than those of several.
        for count in (1, 2):
            self.start(Cases.of(np.ones((count, _OBSTACLES))))

    def start(self, cases: Cases) -> Episodes:
        """Starts one walker for each case's obstacle course, in the Numba simulator."""
        return WalkerEpisodes(cases, self.info.horizon, worlds.NumbaWorlds)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> Episodes:
        """Starts episodes whose physics `prepare` may disturb, in Box2D if they must be drawn.

        A plug-in's disturbance and one that names an attribute need Box2D too.
        """
        if not (drawn or self._needs_box2d):
            make_worlds = functools.partial(worlds.NumbaWorlds, prepare=prepare)
            return WalkerEpisodes(cases, self.info.horizon, make_worlds)
        try:
            from policyfuzz_services.simulation.environments.walker import stock
        except DependencyNotInstalled as error:
            purpose = "Drawing the walker" if drawn else "This disturbance"
            missing = missing_extra_error(purpose, "box2d")
            raise (CannotDrawError(str(missing)) if drawn else missing) from error
        if not drawn:
            return WalkerEpisodes(
                cases, self.info.horizon, lambda _: stock.Box2dWorlds(cases, prepare)
            )
        env = stock.make_gymnasium_walker(cases.inputs[0], int(cases.env_seeds[0]), "rgb_array")
        return start_drawn_episode(env, env.reset, _SPACES, prepare)

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns each episode's mean absolute angle of both hips, after the reset."""
        angles = np.abs(trajectories.states[:, _HIP_ANGLES], dtype=np.float64)
        angles[trajectories.starts] = 0
        sums = np.add.reduceat(angles, trajectories.starts)
        return np.asarray(sums / np.maximum(trajectories.lengths - 1, 1)[:, None])

    @property
    def frames_per_second(self) -> float:
        return FPS


class WalkerEpisodes(Episodes):
    """The episodes of a batch of walkers, which step side by side."""

    def __init__(self, cases: Cases, horizon: int, make_worlds: worlds.WorldsFactory) -> None:
        """Builds each course, and takes one step without action, as Gymnasium's reset does."""
        count = len(cases)
        obstacles = cases.inputs.astype(int).tolist()
        courses = list(map(course.make_course, obstacles, cases.env_seeds.tolist()))
        self._worlds = make_worlds(courses)
        self._lidar = course.Lidar(courses)
        self._progress = np.zeros(count, _PROGRESS)
        # The reset ends with one step in which no motor acts.
        self._progress["steps_left"] = horizon + 1
        first = self.step(np.arange(count), np.zeros((count, 4), dtype=np.float32))
        self.first = replace(first, rewards=np.zeros(count))

    def step(self, rows: Array, actions: Array) -> Step:
        """Steps the walkers `rows`, casts their lidar, and returns states and rewards."""
        # Copies, since Numba would compile again for read-only arrays.
        rows, actions = rows.astype(np.int64), actions.astype(np.float32, order="C")
        readings = self._worlds.step(rows, actions)
        states = _observe(readings)
        self._lidar.cast(rows, readings[:, worlds.X : worlds.FELL], states[:, worlds.SENSORS :])
        rewards, outcomes = _score_step(readings, actions, rows, self._progress)
        return Step(
            outcomes=outcomes, observations={OBSERVATION: states}, states=states, rewards=rewards
        )

    def extras(self) -> Arrays:
        """Returns each walker's current and furthest distance along its course."""
        return {name: self._progress[name].copy() for name in ("distance", "furthest")}


@numba.njit(inline="always")
def _motor_effort(action: np.float32) -> np.float32:
    """Returns the share of a motor's full torque that an action uses."""
    return min(np.abs(action), np.float32(1))


@numba.njit(cache=True)
def _observe(readings: Array) -> Array:
    """Scales raw sensor readings into observations, and leaves the lidar's part to be filled."""
    states = np.empty((len(readings), worlds.SENSORS + course.RAYS), dtype=np.float32)
    for index, reading in enumerate(readings):
        state = states[index]
        state[0] = reading[0]
        state[1] = 2.0 * reading[1] / FPS
        state[2] = 0.3 * reading[2] * _VIEW_WIDTH / FPS
        state[3] = 0.3 * reading[3] * _VIEW_HEIGHT / FPS
        for leg in (4, 9):
            state[leg] = reading[leg]
            state[leg + 1] = reading[leg + 1] / worlds.HIP_SPEED
            state[leg + 2] = reading[leg + 2] + 1.0
            state[leg + 3] = reading[leg + 3] / worlds.KNEE_SPEED
            state[leg + 4] = reading[leg + 4]
    return states


@numba.njit(cache=True)
def _score_step(
    readings: Array, actions: Array, rows: Array, progress: Array
) -> tuple[Array, Array]:
    """Returns the rewards and the outcomes of one step, and brings `progress` up to date."""
    rewards, outcomes = np.empty(len(rows)), np.zeros(len(rows), dtype=np.int8)
    for index, row in enumerate(rows):
        episode, x, fell = (
            progress[row],
            readings[index, worlds.X],
            readings[index, worlds.FELL] > 0,
        )
        shaping = 130 * x / course.SCALE - 5.0 * abs(readings[index, 0])
        reward = np.float32(shaping - episode.shaping)
        for action in actions[index]:
            reward -= np.float32(0.00035 * worlds.TORQUE) * _motor_effort(action)
        rewards[index] = _FALL_REWARD if fell or x < 0 else reward
        episode.shaping, episode.distance, episode.furthest = shaping, x, max(x, episode.furthest)
        episode.steps_left -= 1
        if fell:
            outcomes[index] = _CRASH
        elif x < 0 or x > course.FINISH or episode.steps_left == 0:
            outcomes[index] = _PASS
    return rewards, outcomes
