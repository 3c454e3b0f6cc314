"""The environment that a policy is converted for, and checks that it matches that of training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.agent.notices import ACTION_BOUNDS_DIFFER, TANH_NOT_RESCALED
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec, WrapperSpec
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.robot.spec import RobotSpec

Describe: TypeAlias = Callable[[EnvironmentSpec], EnvironmentInfo]
"""A simulation service's function that returns the spaces and other facts of an environment."""
WRAPPER_CHECK = f"{__name__}:require_wrapper"
MINIMAL_ROBOT = {"kp": 0, "kd": 0, "default_pose": 0, "action_scale": 1, "observation": ["gravity"]}
"""The robot keys with which a scene can be described before anything is known about its policy."""


@dataclass(frozen=True)
class TargetEnvironment:
    """The environment in which a converted policy will run.

    Only `describe` creates the environment, so none of its code runs in this process.
    """

    # The spec includes the policy's own wrappers.
    env: EnvironmentSpec
    describe: Describe

    @cached_property
    def info(self) -> EnvironmentInfo | None:
        """The environment's description, or None if it cannot be created.

        Whoever runs the environment will report why.
        """
        try:
            return self.describe(self.env)
        except SetupError:
            return None

    @property
    def spaces(self) -> Spaces | None:
        """The environment's observation and action spaces, or None if it cannot be created."""
        return self.info.spaces if self.info else None

    @property
    def robot(self) -> RobotSpec | None:
        """The keys of the robot, if the environment is one with a declared adapter."""
        return robot_settings(self.env) if self.env.is_robot and not self.env.script else None

    def non_unit_action_bounds(self) -> tuple[float, float] | None:
        """Returns the lowest and highest action bound if they are finite and not [-1, 1]."""
        if not self.spaces or self.spaces.action.kind != "box":
            return None
        low, high = self.spaces.action.bounds()
        if not np.isfinite([low, high]).all() or (np.allclose(low, -1) and np.allclose(high, 1)):
            return None
        return float(low.min()), float(high.max())

    def check_tanh(self, subject: str) -> list[Notice]:
        """Returns a notice if the action bounds call for rescaling a network that ends in tanh."""
        # The bounds of a robot's actions are a clip, and no range to be filled.
        if self.env.is_robot or not (bounds := self.non_unit_action_bounds()):
            return []
        return [TANH_NOT_RESCALED(policy=subject, low=bounds[0], high=bounds[1])]

    def lacks_wrapper(self, wrapper: str) -> bool:
        """Whether the environment lacks the Gymnasium wrapper class of the given name.

        A factory or a registration may add wrappers, so the environment is created to find out.
        """
        if not self.spaces:
            return False
        check = WrapperSpec(name=WRAPPER_CHECK, arguments={"name": wrapper})
        try:
            self.describe(self.env.replace(wrappers=[*self.env.wrappers, check]))
        except SetupError:
            return True
        return False

    def check_bounds(self, trained: TensorSpec, subject: str) -> list[Notice]:
        """Refuses action bounds that differ from those of training.

        A notice is returned in place of the error if an input may change the bounds on purpose.
        """
        if trained.kind != "box" or not self.spaces:
            return []
        action = self.spaces.action
        if action.kind != "box" or action.shape != trained.shape:
            return []
        old, new = np.array(trained.bounds()), np.array(action.bounds())
        # ClipAction declares no bounds, and actions are clipped here anyway.
        if (np.isclose(old, new) | np.isinf(old) | np.isinf(new)).all():
            return []
        notice = ACTION_BOUNDS_DIFFER(
            policy=subject, trained=_format_bounds(trained), given=_format_bounds(action)
        )
        # An input that is a constructor argument may change the bounds on purpose.
        if any(coordinate.argument for coordinate in self.env.inputs.values()):
            return [notice]
        raise SetupError(notice.text)


def require_wrapper(env: Any, name: str) -> Any:
    """Returns `env` unchanged if it has a wrapper class called `name`, and raises otherwise.

    `TargetEnvironment.lacks_wrapper` applies this function as a wrapper.
    """
    layer = env
    while all(kind.__name__ != name for kind in type(layer).__mro__):
        if layer is layer.unwrapped:
            raise SetupError(f"The environment lacks the wrapper {name}.")
        layer = layer.env
    return env


def _format_bounds(spec: TensorSpec) -> str:
    """Returns the first few lower and upper bounds of a space as text."""
    low, high = (" ".join(f"{value:g}" for value in side[:8]) for side in (spec.low, spec.high))
    return f"[{low}, {high}]"
