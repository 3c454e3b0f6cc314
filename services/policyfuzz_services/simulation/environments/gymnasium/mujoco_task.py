"""The physics of a Gymnasium environment that is built on MuJoCo."""

from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Vector
from policyfuzz_services.physics.mujoco_physics import MujocoPhysics
from policyfuzz_services.simulation.environments.gymnasium import first_observation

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
        """Makes the next reset or step end with a kick, which its observation then shows."""
        if not any(velocity):
            return
        # On the innermost environment, so that wrappers see the observation after the kick.
        core = self.root

        def call_then_kick(original: Any, *arguments: Any, **keywords: Any) -> Any:
            """Resets or steps once, kicks, and returns the observation after the kick."""
            with first_observation.record_observers(core) as recorded:
                observation, *other_results = original(*arguments, **keywords)
            if not (observe := first_observation.find_observer(core, recorded, observation)):
                raise SetupError(
                    f"A kick needs a new observation, and {type(core).__name__} has no method "
                    "that gives one, such as _get_obs. Use a push instead."
                )
            self.add_velocity(velocity)
            return observe(), *other_results

        first_observation.intercept_next_call(
            core, "reset" if after_reset else "step", call_then_kick
        )
