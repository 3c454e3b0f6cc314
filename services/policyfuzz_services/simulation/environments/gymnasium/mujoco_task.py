"""The physics of a Gymnasium environment that is built on MuJoCo."""

import functools
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Vector
from policyfuzz_services.simulation.environments.gymnasium.first_observation import (
    find_observer,
    record_observers,
)
from policyfuzz_services.simulation.physics.mujoco_physics import MujocoPhysics

_PLANAR_FREEDOM = 3


class TaskPhysics(MujocoPhysics):
    """The disturbances of a Gymnasium environment that is built on MuJoCo."""

    @property
    def hides_slopes(self) -> bool:
        """Whether the base moves freely, so that a real slope would show in its observations.

        An arm or a cart on a rail has only its joints to sense, and those read the same.
        """
        return bool(self.layout.body_dofnum[self.base] >= _PLANAR_FREEDOM)

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        if not any(velocity):
            return
        # On the innermost environment, so that wrappers see the observation after the kick.
        core, name = self.root, "reset" if after_reset else "step"
        original, was_hooked = getattr(core, name), name in vars(core)

        @functools.wraps(original)
        def call_then_kick(*arguments: Any, **keywords: Any) -> Any:
            """Resets or steps once, kicks, and returns the observation after the kick."""
            if was_hooked:
                vars(core)[name] = original
            else:
                del vars(core)[name]
            with record_observers(core) as recorded:
                observation, *other_results = original(*arguments, **keywords)
            if not (observe := find_observer(core, recorded, observation)):
                raise SetupError(
                    f"A kick needs a new observation, and {type(core).__name__} has no method "
                    "that gives one, such as _get_obs. Use a push instead."
                )
            self.add_velocity(velocity)
            return observe(), *other_results

        vars(core)[name] = call_then_kick
