"""The built-in quadruped as a vector environment for training, with rewards for a calm trot."""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.environment import RobotEnvironment
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import QUADRUPED
from policyfuzz_services.robot.terms.signals import speed_error
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.user_code import CodeAccess

_EPISODE_STEPS, _GAIT_PERIOD = 300, 0.4
_KICK_PROBABILITY, _MAX_KICK_SPEED = 0.008, 0.9
_MAX_ACTION_DELAY = 4
# Diagonal legs swing together. A foot rises when its thigh and its knee fold.
_LEG_PHASES = np.array([0, 0.5, 0.5, 0])
_LIFT = np.array([0, 0.22, -0.44])


class QuadrupedTask(VecEnv):
    """A vector environment of quadrupeds with random friction, load, action delay and kicks.

    All robots start together. One that has fallen earns nothing until they all start again.
    """

    env = EnvironmentSpec(name=QUADRUPED)

    def __init__(self, count: int, seed: int) -> None:
        env, robot = self.env, robot_settings(self.env)
        self._environment = RobotEnvironment(env, robot, pack_scene(quadruped.SCENE), CodeAccess())
        self._rng, self._rows = np.random.default_rng(seed), np.arange(count)
        spaces = self._environment.info.spaces
        observation, action = (
            gymnasium.spaces.Box(spec.low[0], spec.high[0], spec.shape, np.float32)
            for spec in (spaces.observations[0], spaces.action)
        )
        super().__init__(count, observation, action)

    def reset(self) -> Array:
        """Starts all robots anew with random commands and physics, and returns the observations."""
        rng, count = self._rng, self.num_envs
        cases = Cases.of(self._draw_commands(), rng.integers(2**31, size=count))
        self._robots = self._environment.start_with_physics(cases, self._prepare)
        frictions, loads = rng.uniform((0.3, -1), (1.2, 2), (count, 2)).T
        self._physics.change_friction(lambda _: frictions, ())
        self._physics.change_mass(None, loads, 1, (0, 0, 0))
        self._action_delays, self._steps = rng.integers(_MAX_ACTION_DELAY + 1, size=count), 0
        self._fallen = np.zeros(count, dtype=bool)
        return self._robots.first.observations[OBSERVATION]

    def step_async(self, actions: Array) -> None:
        """Keeps the actions for `step_wait`, which does the work."""
        self._actions = actions

    def step_wait(self) -> Any:
        """Kicks some robots and steps them all, and starts them all anew at the time limit."""
        robots, rows, rng = self._robots, self._rows, self._rng
        for row in np.flatnonzero(rng.random(len(rows)) < _KICK_PROBABILITY).tolist():
            forward, sideways = rng.uniform(-_MAX_KICK_SPEED, _MAX_KICK_SPEED, 2).tolist()
            self._physics.select(row).kick((forward, sideways, 0.0), False)
        robots.note_actions(rows, self._actions)
        robots.delay_actions(rows, np.arange(self._actions.shape[1]), self._action_delays)
        observations = robots.step(rows, self._actions).observations[OBSERVATION]
        self._steps += 1
        self._fallen |= robots.extras()["fell"] > 0
        rewards, is_over = self._rewards() * ~self._fallen, self._steps == _EPISODE_STEPS
        infos: list[dict[str, Any]] = [{} for _ in rows]
        if is_over:
            for row in np.flatnonzero(~self._fallen).tolist():
                infos[row]["TimeLimit.truncated"] = True
                infos[row]["terminal_observation"] = observations[row]
            robots.close()
            return self.reset(), rewards, np.ones(len(rows), dtype=bool), infos
        return observations, rewards, self._fallen.copy(), infos

    def _draw_commands(self) -> Array:
        """Returns random commands for all robots, some of them 0."""
        count, rng = self.num_envs, self._rng
        return np.asarray(self._environment.sample(count, rng) * (rng.random((count, 3)) < 0.85))

    def _prepare(self, physics: Physics) -> None:
        """Keeps the robots' physics, before the reset."""
        self._physics = physics

    def _gait_angles(self, swing: Array) -> Array:
        """Returns the rewarded angles of each leg, given how far it is into its swing."""
        return np.asarray(swing[..., None] * _LIFT)

    def _rewards(self) -> Array:
        """Returns each robot's reward for following its command in a trot, less its penalties."""
        state = self._robots.batch.state
        turn_error = state.angular_velocity[:, 2] - state.command[:, 2]
        phases = state.time[:, None] / _GAIT_PERIOD + _LEG_PHASES
        swing = np.maximum(np.sin(2 * np.pi * phases), 0)
        off_gait = state.joint_positions.reshape(-1, 4, 3) - self._gait_angles(swing)
        bonuses = (
            np.exp(-(speed_error.function(state) ** 2) / 0.15)
            + 0.5 * np.exp(-(turn_error**2) / 0.25)
            + 0.6 * np.exp(-(off_gait**2 * [1.5, 0.3, 3]).sum(axis=(1, 2)))
        )
        costs = (
            3 * state.tilt**2
            + 0.02 * (state.angular_velocity[:, :2] ** 2).sum(axis=1)
            + 0.5 * state.linear_velocity[:, 2] ** 2
            + 0.4 * (state.target_changes**2).sum(axis=1)
            + 0.0005 * (state.joint_torques**2).sum(axis=1)
        )
        return np.asarray(0.05 * bonuses * np.exp(-costs / 2))

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Returns None for each robot, since there are no separate environments to ask."""
        return [None] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Not supported, since the robots are one batch and not separate environments."""
        raise NotImplementedError

    def env_method(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Not supported, since the robots are one batch and not separate environments."""
        raise NotImplementedError

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """Returns False for each robot, since none has a wrapper."""
        return [False] * self.num_envs
