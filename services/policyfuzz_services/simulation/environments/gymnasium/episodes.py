"""Steps several Gymnasium environments as one batch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Episodes, RawStep, Step
from policyfuzz_services.domain.errors import RestartError, SetupError
from policyfuzz_services.domain.records import Flag, Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, Spaces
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
    shares_state = False
    """Whether a reset has changed what the other episodes can see."""

    def __init__(
        self,
        envs: list[Env],
        resets: list[tuple[Any, dict[str, Any]]],
        spaces: Spaces,
        states: States,
        stepper: Stepper,
    ) -> None:
        self.envs = envs
        self._spaces = spaces
        self._is_dict = spaces.is_dict
        self._states = states
        self._stepper = stepper
        self._warnings = _mujoco_warnings(envs)
        observations, infos = zip(*resets, strict=True)
        refused = np.array([bool(info.get("invalid")) for info in infos])
        self.first = Step(
            outcomes=(refused * Outcome.INVALID).astype(np.int8),
            rewards=np.zeros(len(envs)),
            **self._seen(envs, observations),
        )

    def step(self, rows: Array, actions: Array) -> Step:
        envs = [self.envs[row] for row in rows.tolist()]
        returned = self._stepper(envs, actions)
        if self._warnings:
            self._refuse_warnings(rows)
        observations, rewards, terminations, truncations, _ = api.columns(returned)
        return RawStep(
            outcomes=np.zeros(len(envs), dtype=np.int8),
            rewards=api.scalars(rewards, np.float64, "the reward"),
            terminated=api.scalars(terminations, bool, "terminated"),
            truncated=api.scalars(truncations, bool, "truncated"),
            returned=returned,
            **self._seen(envs, observations),
        )

    def flags(self) -> Array | None:
        return np.full(len(self.envs), Flag.RAN_ALONE, np.uint8) if self.shares_state else None

    def picture(self) -> Array:
        return np.asarray(self.envs[0].render())

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _refuse_warnings(self, rows: Array) -> None:
        counts = np.array([self._warnings[row] for row in rows.tolist()])
        if counts.any():
            from policyfuzz_services.simulation.physics.mujoco_warnings import refuse_warnings

            refuse_warnings(rows, counts)

    def _seen(self, envs: list[Env], seen: Sequence[Any]) -> dict[str, Any]:
        observations = {
            spec.name: api.tensors(_under(spec.name, seen) if self._is_dict else seen, spec)
            for spec in self._spaces.observations
        }
        states = self._states(observations)
        if self._spaces.action_mask:
            masks = [np.ravel(env.get_wrapper_attr("action_masks")()) for env in envs]
            observations[ACTION_MASK] = np.array(masks, dtype=bool)
        return {"observations": observations, "states": states}


def _mujoco_warnings(envs: list[Env]) -> list[Array]:
    """Returns a live view of each environment's counters of warnings, if they all use MuJoCo."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return []
    counters = []
    for env in envs:
        attributes = vars(env.unwrapped).values()
        data = next((each for each in attributes if isinstance(each, mujoco.MjData)), None)
        if data is None:
            return []
        counters.append(data.warning.number)
    from policyfuzz_services.simulation.physics.mujoco_warnings import log_warnings

    log_warnings()
    return counters


def _under(key: str, observations: Sequence[Any]) -> list[Any]:
    try:
        return [observation[key] for observation in observations]
    except (KeyError, IndexError, TypeError) as error:
        raise SetupError(
            f"The environment declares the observation {key!r}, but does not give it."
        ) from error
