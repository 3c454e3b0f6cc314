"""The Gymnasium environments in which the bundled bipedal walkers are trained."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.gym_compat import spaces_to_gymnasium
from policyfuzz_services.domain.records import Cases, Outcome, Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.walker import make_walker

_HORIZON = 400
_STOCK_FALL_REWARD = -100
_FORWARD_SPEED = 2
_ONLY_ROW = np.arange(1)


def gentle_walker(fall_reward: float) -> gymnasium.Env[Any, Any]:
    """Returns Gymnasium's hardcore walker with `fall_reward` in place of its penalty for a fall.

    The stock penalty teaches a novice to stand still.
    """

    def soften(reward: SupportsFloat) -> SupportsFloat:
        """Replaces the stock reward of a fall, and leaves any other reward as it is."""
        return fall_reward if reward == _STOCK_FALL_REWARD else reward

    env = gymnasium.make("BipedalWalkerHardcore-v3", max_episode_steps=_HORIZON)
    return gymnasium.wrappers.TransformReward(env, soften)


def forward_speeds(trajectories: Trajectories) -> Array:
    """Returns the walker's forward speed at every recorded step."""
    return trajectories.states[:, _FORWARD_SPEED].astype(np.float64)


class RacingWalker(gymnasium.Env[Array, Array]):
    """The fast walker on random courses, rewarded for distance alone until it falls.

    A share of the courses has the environment seed 0, which campaigns use by default.
    """

    def __init__(self, reward_per_metre: float, fall_reward: float, seed_0_share: float) -> None:
        self._seed_0_share = seed_0_share
        self._walker = make_walker(EnvironmentSpec(name="bipedal-walker", horizon=_HORIZON))
        self._reward_per_metre = reward_per_metre
        self._fall_reward = fall_reward
        self.observation_space, self.action_space = spaces_to_gymnasium(self._walker.info.spaces)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Starts an episode on a random course."""
        super().reset(seed=seed)
        rng = self.np_random
        inputs, env_seed = self._walker.sample(1, rng), int(rng.integers(2**31))
        case = Cases.of(inputs, 0 if env_seed < self._seed_0_share * 2**31 else env_seed)
        self._episode = self._walker.start(case)
        self._distance = self._distance_reached()
        return self._episode.first.states[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Steps the walker, and rewards the distance gained or penalises a fall."""
        step = self._episode.step(_ONLY_ROW, action[None])
        before, self._distance = self._distance, self._distance_reached()
        outcome = int(step.outcomes[0])
        fell = outcome == Outcome.CRASH
        reward = self._fall_reward if fell else self._reward_per_metre * (self._distance - before)
        return step.states[0], reward, fell, outcome == Outcome.PASS, {}

    def _distance_reached(self) -> float:
        """Returns how far the walker has come in this episode, in metres."""
        return float(self._episode.extras()["distance"][0])
