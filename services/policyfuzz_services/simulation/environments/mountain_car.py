"""The study's MountainCar: Gymnasium's MountainCar-v0 dynamics, for a whole batch at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Outcome, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.physics.saving import SavingPhysics
from policyfuzz_services.simulation.environments import benchmark

LEFT_WALL, RIGHT_WALL, GOAL = -1.2, 0.6, 0.5
TOP_SPEED = 0.07
FORCE, GRAVITY = 0.001, 0.0025
HORIZON = 200
_CONSTANTS = {"force": FORCE, "gravity": GRAVITY, "max_speed": TOP_SPEED}

_LOW, _HIGH = [LEFT_WALL, -TOP_SPEED], [RIGHT_WALL, TOP_SPEED]
_INPUTS = InputSpace(
    coordinates=[Coordinate.real("position", -0.6, -0.4, 0.05), Coordinate.real("velocity", 0, 0)]
)
_SPACES = Spaces(
    observations=[
        TensorSpec(name=OBSERVATION, kind="box", dtype="float32", shape=(2,), low=_LOW, high=_HIGH)
    ],
    action=TensorSpec(name="action", kind="discrete", dtype="int64", shape=(), low=[0], high=[2]),
)


class MountainCar(Environment):
    """The MountainCar benchmark. The input is the start, and a crash is missing the goal."""

    assumed_step_seconds = 1 / 30

    def __init__(self, spec: EnvironmentSpec) -> None:
        benchmark.refuse_gymnasium_settings(spec, "MountainCar-v0")
        widest = {"position": (LEFT_WALL, RIGHT_WALL), "velocity": (-TOP_SPEED, TOP_SPEED)}
        self.info = EnvironmentInfo(
            input_space=benchmark.with_ranges(_INPUTS, spec, widest),
            spaces=_SPACES,
            horizon=spec.horizon or HORIZON,
            state_size=2,
            state_low=_LOW,
            state_high=_HIGH,
            descriptor_size=2,
            parallel_episodes=4_096,
            initial_size=10_000,
            nominal_rate=10_000,
            default_agent="mountain-car-dqn",
            default_validator="mountain-car-ppo",
            strategy_settings={
                **benchmark.PUBLISHED_SETTINGS,
                "seqdivfuzz": {"fresh_below": 0.02, "kernel_sizes": [2, 1, 1]},
                "qdfuzz": {"bounds": [[LEFT_WALL, RIGHT_WALL], [-TOP_SPEED, TOP_SPEED]]},
            },
        )

    def start(self, cases: Cases) -> Episodes:
        """Starts a vectorised batch of cars at the cases' positions and velocities."""
        return _CarEpisodes(cases.inputs, self.info.horizon)

    def start_with_physics(
        self, cases: Cases, prepare: Callable[[Physics], None], drawn: bool = False
    ) -> Episodes:
        """Starts cars whose constants `prepare` may change; a drawn one is Gymnasium's."""
        if drawn:
            from gymnasium.envs.classic_control import MountainCarEnv

            stock = MountainCarEnv(render_mode="rgb_array")
            stock.state = cases.inputs[0].copy()
            return benchmark.start_drawn_episode(stock, lambda: (stock.state, {}), _SPACES, prepare)
        constants = np.tile(list(_CONSTANTS.values()), (len(cases), 1))
        for car_constants in constants:
            prepare(_CarPhysics(car_constants))
        return _CarEpisodes(cases.inputs, self.info.horizon, constants)

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns the final position and velocity of each episode."""
        last_rows = trajectories.starts + trajectories.lengths - 1
        return np.asarray(trajectories.states[last_rows], dtype=np.float64)


class _CarPhysics(SavingPhysics):
    """Lets disturbances read and set a car's force, gravity and top speed, by Gymnasium's names."""

    def __init__(self, values: Array) -> None:
        """Wraps `values`, the car's constants, which are changed in place."""
        self._values = values

    def attribute(self, path: str) -> float:
        """Returns this car's value of the constant that `path` names."""
        return float(self._values[self._index_of(path)])

    def set_attribute(self, path: str, value: Any) -> None:
        """Sets one of this car's constants to a number."""
        if type(value) not in (int, float):
            raise SetupError(f"{path!r} should be a number, not {value!r:.60}.")
        self.overwrite(self._values.put, self._index_of(path), old=self.attribute(path), new=value)

    def _index_of(self, path: str) -> int:
        """Returns the position of a named constant among the car's values."""
        if path not in _CONSTANTS:
            raise SetupError(f"There is no attribute {path!r:.60}; {suggest(path, _CONSTANTS)}")
        return list(_CONSTANTS).index(path)


class _CarEpisodes(Episodes):
    """A batch of MountainCar episodes, stepped together with NumPy."""

    def __init__(self, inputs: Array, horizon: int, constants: Array | None = None) -> None:
        count, self._constants = len(inputs), constants
        self._positions, self._velocities = inputs.T.copy()
        self._steps_left = np.full(count, horizon)
        self.first = _make_step(self._positions, self._velocities, 0.0, np.zeros(count, np.int8))

    def step(self, rows: Array, actions: Array) -> Step:
        """Moves the cars in `rows` by one step. The goal is a pass, and a timeout a crash."""
        # The order of the float64 operations is Gymnasium's, so the results are equal bit for bit.
        position, velocity = self._positions[rows], self._velocities[rows]
        constants = self._constants
        force, gravity, top_speed = _CONSTANTS.values() if constants is None else constants[rows].T
        velocity += (actions - 1) * force + np.cos(3 * position) * -gravity
        velocity = np.minimum(np.maximum(velocity, -top_speed), top_speed)
        position = np.minimum(np.maximum(position + velocity, LEFT_WALL), RIGHT_WALL)
        velocity[(position == LEFT_WALL) & (velocity < 0)] = 0
        steps_left = self._steps_left[rows] - 1
        self._positions[rows], self._velocities[rows] = position, velocity
        self._steps_left[rows] = steps_left

        at_goal, timed_out = position >= GOAL, steps_left == 0
        outcomes = np.zeros(len(rows), dtype=np.int8)
        outcomes[timed_out] = Outcome.CRASH
        outcomes[at_goal & (timed_out | (velocity >= 0))] = Outcome.PASS
        return _make_step(position, velocity, -1.0, outcomes)


def _make_step(position: Array, velocity: Array, reward: float, outcomes: Array) -> Step:
    """Returns the `Step` that shows the cars' positions and velocities."""
    states = np.empty((len(position), 2), dtype=np.float32)
    states[:, 0], states[:, 1] = position, velocity
    observations, rewards = {OBSERVATION: states}, np.full(len(position), reward)
    return Step(outcomes=outcomes, observations=observations, states=states, rewards=rewards)
