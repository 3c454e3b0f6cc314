"""The environment that a policy is converted for, and whether it is the one of training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.agent.notices import ACTION_BOUNDS_DIFFER, TANH_NOT_RESCALED
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.spaces import Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec, WrapperSpec
from policyfuzz_services.runtime import quadruped

Describe: TypeAlias = Callable[[EnvironmentSpec], EnvironmentInfo]
WRAPPER_CHECK = f"{__name__}:require_wrapper"


@dataclass(frozen=True)
class TargetEnvironment:
    """It is made only by `describe`, so none of its code runs here."""

    # With the policy's own wrappers.
    env: EnvironmentSpec
    describe: Describe

    @cached_property
    def info(self) -> EnvironmentInfo | None:
        """None if it cannot be made, which whoever runs it will report."""
        try:
            return self.describe(self.env)
        except SetupError:
            return None

    @property
    def spaces(self) -> Spaces | None:
        return self.info.spaces if self.info else None

    @property
    def robot(self) -> RobotSpec | None:
        """The keys of the robot, if the environment is one."""
        return quadruped.robot_settings(self.env) if self.env.is_robot else None

    def unfilled_bounds(self) -> tuple[float, float] | None:
        """Returns the actions' bounds if they are finite, and others than those of a tanh."""
        if not self.spaces or self.spaces.action.kind != "box":
            return None
        low, high = self.spaces.action.bounds()
        if not np.isfinite([low, high]).all() or (np.allclose(low, -1) and np.allclose(high, 1)):
            return None
        return float(low.min()), float(high.max())

    def check_tanh(self, subject: str) -> list[Notice]:
        """Returns the notices for a network that ends in tanh and is not rescaled."""
        # The bounds of a robot's actions are a clip, and no range to be filled.
        if self.env.is_robot or not (bounds := self.unfilled_bounds()):
            return []
        return [TANH_NOT_RESCALED(policy=subject, low=bounds[0], high=bounds[1])]

    def lacks(self, wrapper: str) -> bool:
        """A factory or a registration may add wrappers, so only the made environment can tell."""
        if not self.spaces:
            return False
        check = WrapperSpec(name=WRAPPER_CHECK, arguments={"name": wrapper})
        try:
            self.describe(self.env.replace(wrappers=[*self.env.wrappers, check]))
        except SetupError:
            return True
        return False

    def check_bounds(self, trained: TensorSpec, subject: str) -> list[Notice]:
        """Refuses action bounds other than those of training, or returns the notice for them."""
        if trained.kind != "box" or not self.spaces:
            return []
        action = self.spaces.action
        if action.kind != "box" or action.shape != trained.shape:
            return []
        own, due = np.array(trained.bounds()), np.array(action.bounds())
        # ClipAction declares no bounds, and actions are clipped here anyway.
        if (np.isclose(own, due) | np.isinf(own) | np.isinf(due)).all():
            return []
        notice = ACTION_BOUNDS_DIFFER(
            policy=subject, trained=_bounds(trained), given=_bounds(action)
        )
        # An input that is a constructor argument may change the bounds on purpose.
        if any(coordinate.argument for coordinate in self.env.inputs.values()):
            return [notice]
        raise SetupError(notice.text)


def require_wrapper(env: Any, name: str) -> Any:
    """A wrapper that changes nothing, and refuses an environment that lacks the one named."""
    layer = env
    while all(kind.__name__ != name for kind in type(layer).__mro__):
        if layer is layer.unwrapped:
            raise SetupError(f"The environment lacks the wrapper {name}.")
        layer = layer.env
    return env


def _bounds(spec: TensorSpec) -> str:
    low, high = (" ".join(f"{value:g}" for value in side[:8]) for side in (spec.low, spec.high))
    return f"[{low}, {high}]"
