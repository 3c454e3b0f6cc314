"""Walkers side by side: their observations, rewards and endings.

Each expression keeps Gymnasium's order of operations and its float widths.
"""

from collections.abc import Callable
from dataclasses import replace

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Episodes, Step
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.simulation.environments.walker.course import (
    FINISH,
    SCALE,
    Course,
    make_course,
)
from policyfuzz_services.simulation.environments.walker.lidar import RAYS, Lidar
from policyfuzz_services.simulation.environments.walker.mechanics.state import FPS
from policyfuzz_services.simulation.environments.walker.worlds import (
    FELL,
    HIP_SPEED,
    KNEE_SPEED,
    SENSORS,
    TORQUE,
    Worlds,
    X,
)

_VIEW_WIDTH, _VIEW_HEIGHT = 600 / SCALE, 400 / SCALE
_FALL_REWARD = -100
_PASS, _CRASH = Outcome.PASS.value, Outcome.CRASH.value
_PROGRESS = np.dtype(
    [("shaping", "f8"), ("distance", "f8"), ("furthest", "f8"), ("steps_left", "i8")]
)


class Walkers(Episodes):
    def __init__(
        self, cases: Cases, horizon: int, make_worlds: Callable[[list[Course]], Worlds]
    ) -> None:
        count = len(cases)
        courses = list(
            map(make_course, cases.inputs.astype(int).tolist(), cases.env_seeds.tolist())
        )
        self._worlds = make_worlds(courses)
        self._lidar = Lidar(courses)
        self._progress = np.zeros(count, _PROGRESS)
        # The reset ends with one step in which no motor acts.
        self._progress["steps_left"] = horizon + 1
        first = self.step(np.arange(count), np.zeros((count, 4), dtype=np.float32))
        self.first = replace(first, rewards=np.zeros(count))

    def step(self, rows: Array, actions: Array) -> Step:
        # Copies, since Numba would compile again for read-only arrays.
        rows, actions = rows.astype(np.int64), actions.astype(np.float32, order="C")
        readings = self._worlds.step(rows, actions)
        states = _observe(readings)
        self._lidar.cast(rows, readings[:, X:FELL], states[:, SENSORS:])
        rewards, outcomes = _score(readings, actions, rows, self._progress)
        return Step(
            outcomes=outcomes, observations={OBSERVATION: states}, states=states, rewards=rewards
        )

    def extras(self) -> Arrays:
        return {name: self._progress[name].copy() for name in ("distance", "furthest")}


@numba.njit(inline="always")
def _effort(action: np.float32) -> np.float32:
    return min(np.abs(action), np.float32(1))


@numba.njit(cache=True)
def _observe(readings: Array) -> Array:
    """Leaves the lidar's part of each observation to be filled."""
    states = np.empty((len(readings), SENSORS + RAYS), dtype=np.float32)
    for index, reading in enumerate(readings):
        state = states[index]
        state[0] = reading[0]
        state[1] = 2.0 * reading[1] / FPS
        state[2] = 0.3 * reading[2] * _VIEW_WIDTH / FPS
        state[3] = 0.3 * reading[3] * _VIEW_HEIGHT / FPS
        for leg in (4, 9):
            state[leg] = reading[leg]
            state[leg + 1] = reading[leg + 1] / HIP_SPEED
            state[leg + 2] = reading[leg + 2] + 1.0
            state[leg + 3] = reading[leg + 3] / KNEE_SPEED
            state[leg + 4] = reading[leg + 4]
    return states


@numba.njit(cache=True)
def _score(readings: Array, actions: Array, rows: Array, progress: Array) -> tuple[Array, Array]:
    """Returns the rewards and the outcomes, and brings `progress` up to date."""
    rewards, outcomes = np.empty(len(rows)), np.zeros(len(rows), dtype=np.int8)
    for index, row in enumerate(rows):
        episode, x, fell = progress[row], readings[index, X], readings[index, FELL] > 0
        shaping = 130 * x / SCALE - 5.0 * abs(readings[index, 0])
        reward = np.float32(shaping - episode.shaping)
        for action in actions[index]:
            reward -= np.float32(0.00035 * TORQUE) * _effort(action)
        rewards[index] = _FALL_REWARD if fell or x < 0 else reward
        episode.shaping, episode.distance, episode.furthest = shaping, x, max(x, episode.furthest)
        episode.steps_left -= 1
        if fell:
            outcomes[index] = _CRASH
        elif x < 0 or x > FINISH or episode.steps_left == 0:
            outcomes[index] = _PASS
    return rewards, outcomes
