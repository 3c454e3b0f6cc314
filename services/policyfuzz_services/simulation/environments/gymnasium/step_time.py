"""Finds how much simulated time one step of a Gymnasium environment takes."""

from contextlib import suppress
from typing import Any

from policyfuzz_services.domain.errors import RestartError
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.rollout.trial import idle_action
from policyfuzz_services.simulation.environments.gymnasium import api
from policyfuzz_services.simulation.environments.gymnasium.episodes import Stepper
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.inputs import Start
from policyfuzz_services.simulation.environments.gymnasium.physics import box2d_physics, uses_mujoco

_BOX2D_SECONDS = 1 / 50


def step_seconds(env: Env, spaces: Spaces, start: Start) -> float | None:
    """Takes one step, since a wrapper may repeat each action. `env` is of no use afterwards."""
    core: Any = env.unwrapped
    is_mujoco = uses_mujoco(core)
    if spaces.action_mask or not (is_mujoco or _own_seconds(core)):
        return _own_seconds(core)
    api.reset(env, start.seed, start.options)
    own, actions, began = core.step, [], core.data.time if is_mujoco else 0

    def counted(action: Any) -> Any:
        actions.append(action)
        return own(action)

    core.step = counted
    with suppress(RestartError):
        Stepper(wants_numpy=True)([env], idle_action(spaces))
    seconds = core.data.time - began if is_mujoco else len(actions) * (_own_seconds(core) or 0)
    return round(float(seconds), 12) if seconds > 0 else None


def _own_seconds(core: Any) -> float | None:
    """A user's `dt` may be that of a part of the step, so only Gymnasium's own is believed."""
    if box2d_physics(core):
        return _BOX2D_SECONDS
    is_stock = type(core).step.__module__.startswith("gymnasium.envs.")
    return getattr(core, "dt", None) or getattr(core, "tau", None) if is_stock else None
