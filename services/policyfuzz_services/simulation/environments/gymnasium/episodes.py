"""Steps several Gymnasium environments as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Episodes, Step
from policyfuzz_services.domain.errors import RestartError, SetupError
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, Spaces
from policyfuzz_services.rollout.stages.crash_rule import Oracle
from policyfuzz_services.simulation.environments.gymnasium import api
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.states import States


@dataclass
class Stepper:
    """Hands each environment its action.

    A choice goes as a plain integer, until an environment treats one as NumPy's, which is what
    Stable-Baselines3 would have given it.
    """

    wants_numpy: bool = False

    def __call__(self, envs: Sequence[Env], actions: Array) -> list[Any]:
        is_plain = actions.ndim == 1 and actions.dtype.kind == "i" and not self.wants_numpy
        # A copy, since some environments write into their action.
        each = actions.tolist() if is_plain else actions.copy()
        try:
            return [env.step(action) for env, action in zip(envs, each, strict=True)]
        except AttributeError as error:
            if not (is_plain and type(error.obj) is int and hasattr(np.int64, error.name or "")):
                raise
            self.wants_numpy = True
            raise RestartError("The environment needs NumPy's integers; reset it.") from error


class GymnasiumEpisodes(Episodes):
    def __init__(
        self,
        envs: list[Env],
        resets: list[tuple[Any, dict[str, Any]]],
        oracle: Oracle,
        spaces: Spaces,
        states: States,
        stepper: Stepper,
    ) -> None:
        self._envs = envs
        self._oracle = oracle
        self._spaces = spaces
        self._is_dict = spaces.is_dict
        self._states = states
        self._stepper = stepper
        observations, self.infos = zip(*resets, strict=True)
        """Those of the latest reset or step."""
        refused = np.array([bool(info.get("invalid")) for info in self.infos])
        outcomes = (refused * Outcome.INVALID).astype(np.int8)
        self.first = self._gather(envs, observations, np.zeros(len(envs)), outcomes)

    def step(self, rows: Array, actions: Array) -> Step:
        envs = [self._envs[row] for row in rows.tolist()]
        steps = self._stepper(envs, actions)
        observations, paid, terminations, truncations, self.infos = api.columns(steps)
        rewards = api.scalars(paid, np.float64, "the reward")
        terminated = api.scalars(terminations, bool, "terminated")
        truncated = api.scalars(truncations, bool, "truncated")
        outcomes = self._oracle.outcomes(rows, steps, rewards, terminated, truncated)
        return self._gather(envs, observations, rewards, outcomes)

    def flags(self) -> Array:
        return self._oracle.flags

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _gather(self, envs: list[Env], seen: Sequence[Any], rewards: Array, ended: Array) -> Step:
        observations = {
            spec.name: api.tensors(_under(spec.name, seen) if self._is_dict else seen, spec)
            for spec in self._spaces.observations
        }
        states = self._states(observations)
        if self._spaces.action_mask:
            masks = [np.ravel(env.get_wrapper_attr("action_masks")()) for env in envs]
            observations[ACTION_MASK] = np.array(masks, dtype=bool)
        return Step(outcomes=ended, observations=observations, states=states, rewards=rewards)


def _under(key: str, observations: Sequence[Any]) -> list[Any]:
    try:
        return [observation[key] for observation in observations]
    except (KeyError, IndexError, TypeError) as error:
        raise SetupError(
            f"The environment declares the observation {key!r}, but does not give it."
        ) from error
