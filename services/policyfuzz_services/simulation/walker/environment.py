"""The walker as an `Environment`: physics one world at a time, and all else for the whole batch."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from policyfuzz_services.core.batches import Array, Arrays
from policyfuzz_services.core.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.core.records import Cases, Outcome, Trajectories
from policyfuzz_services.core.spaces import OBSERVATION, Coordinate, InputSpace, Spaces, TensorSpec
from policyfuzz_services.core.spec import EnvironmentSpec
from policyfuzz_services.simulation.benchmark import refuse_changes, with_ranges
from policyfuzz_services.simulation.walker.course import FINISH, PIT, SCALE, STUMP, make_course
from policyfuzz_services.simulation.walker.lidar import RAYS, Lidar
from policyfuzz_services.simulation.walker.world import FPS, START_X, TORQUE, WalkerWorld

HORIZON = 300
_OBSTACLES = 15
_SENSORS = 14
_FALL_REWARD = -100
_HIP_ANGLES, _KNEE_ANGLES, _JOINT_SPEEDS = [4, 9], [6, 11], [5, 7, 10, 12]
_TOP_SPEEDS = np.array([4.0, 6.0, 4.0, 6.0])
_VIEW = np.array([600 / SCALE, 400 / SCALE])

_LEG_HIGH = [math.pi, 5.0, math.pi, 5.0]
_LEG_LOW = [-bound for bound in _LEG_HIGH]
_HIGH = [math.pi, 5.0, 5.0, 5.0, *[*_LEG_HIGH, 5.0] * 2, *[1.0] * RAYS]
_LOW = [-math.pi, -5.0, -5.0, -5.0, *[*_LEG_LOW, 0.0] * 2, *[-1.0] * RAYS]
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
            low=STUMP,
            high=PIT,
            labels=["stump", "stairs", "pit"],
        )
        for number in range(1, _OBSTACLES + 1)
    ],
    cyclic=True,
)


class BipedalWalker(Environment):
    """The input is the kind of each obstacle; a crash is the hull touching the ground."""

    def __init__(self, spec: EnvironmentSpec) -> None:
        refuse_changes(spec, "BipedalWalkerHardcore-v3")
        widest = {coordinate.name: (STUMP, PIT) for coordinate in _INPUTS.coordinates}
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
            parallel_episodes=32,
            initial_size=1_000,
            nominal_rate=60,
            default_agent="bipedal-walker-tqc",
            default_validator="bipedal-walker-sac",
        )

    def start(self, cases: Cases) -> Episodes:
        return _Walkers(cases, self.info.horizon)

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """The mean size of each hip's angle, after the reset."""
        angles = np.abs(trajectories.states[:, _HIP_ANGLES], dtype=np.float64)
        angles[trajectories.starts] = 0
        sums = np.add.reduceat(angles, trajectories.starts)
        return np.asarray(sums / np.maximum(trajectories.lengths - 1, 1)[:, None])

    def film(self, inputs: Array, env_seed: int, actions: Array) -> Iterator[Array]:
        from policyfuzz_services.simulation.walker.stock import stock_walker

        with stock_walker(inputs.tolist(), env_seed, "rgb_array") as stock:
            stock.reset()
            yield np.asarray(stock.render())
            for action in actions:
                stock.step(action)
                yield np.asarray(stock.render())

    @property
    def frames_per_second(self) -> float:
        return FPS


class _Walkers(Episodes):
    """Each expression keeps Gymnasium's order of operations and its float widths."""

    def __init__(self, cases: Cases, horizon: int) -> None:
        count = len(cases)
        courses = list(
            map(make_course, cases.inputs.astype(int).tolist(), cases.env_seeds.tolist())
        )
        self._worlds = [WalkerWorld(course) for course in courses]
        self._lidar = Lidar(courses)
        self._shaping = np.zeros(count)
        self._x, self._furthest = np.zeros(count), np.zeros(count)
        # The reset ends with one step in which no motor acts.
        self._steps_left = np.full(count, horizon + 1)
        first = self.step(np.arange(count), np.zeros((count, 4), dtype=np.float32))
        self.first = replace(first, rewards=np.zeros(count))

    def step(self, rows: Array, actions: Array) -> Step:
        efforts = np.minimum(np.abs(actions), 1)
        motors = np.hstack([_TOP_SPEEDS * np.sign(actions), TORQUE * efforts]).tolist()
        worlds = self._worlds
        readings = np.array(
            [worlds[row].step(m) for row, m in zip(rows.tolist(), motors, strict=True)]
        )
        x, fell = readings[:, _SENSORS], readings[:, -1] > 0
        states = self._observe(rows, readings)

        shaping = 130 * x / SCALE - 5.0 * np.abs(readings[:, 0])
        rewards = (shaping - self._shaping[rows]).astype(np.float32)
        for costs in (0.00035 * TORQUE * efforts).T:
            rewards -= costs
        failed = fell | (x < 0)
        rewards[failed] = _FALL_REWARD

        self._shaping[rows], self._x[rows] = shaping, x
        self._furthest[rows] = np.maximum(self._furthest[rows], x)
        self._steps_left[rows] -= 1
        ended = failed | (x > FINISH) | (self._steps_left[rows] == 0)
        return Step(
            outcomes=np.where(fell, Outcome.CRASH, ended * Outcome.PASS).astype(np.int8),
            observations={OBSERVATION: states},
            states=states,
            rewards=rewards.astype(np.float64),
        )

    def extras(self) -> Arrays:
        return {"distance": self._x - START_X, "furthest": self._furthest - START_X}

    def close(self) -> None:
        self._worlds.clear()

    def _observe(self, rows: Array, readings: Array) -> Array:
        sensors = readings[:, :_SENSORS].copy()
        sensors[:, 1] = 2.0 * sensors[:, 1] / FPS
        sensors[:, 2:4] = 0.3 * sensors[:, 2:4] * _VIEW / FPS
        sensors[:, _JOINT_SPEEDS] /= _TOP_SPEEDS
        sensors[:, _KNEE_ANGLES] += 1.0
        fractions = np.empty((len(rows), RAYS), dtype=np.float32)
        self._lidar.cast(rows, readings[:, _SENSORS : _SENSORS + 2].copy(), fractions)
        return np.concatenate([sensors, fractions], axis=1, dtype=np.float32)
