"""The default requirements that suit every task, and how a task adds its own."""

import numpy as np

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.terms.shaking import JOLT_SECONDS, ShakingLimits

ACTION_RATE_LIMIT = 10


class DefaultRequirements:
    """The formulas of the requirements that a robot has unless a spec removes them.

    They start as those on the joints: no shaking, no saturation, off their limits, and no overload.
    """

    def __init__(self, robot: RobotModel, spec: EnvironmentSpec) -> None:
        """Writes the formulas for the horizon of `spec`, which is in steps."""
        assert spec.horizon
        self.step_seconds, self.horizon, self._spec = float(robot.step_seconds), spec.horizon, spec
        self.shaking_limits = ShakingLimits.at(self.step_seconds)
        self.requirements: dict[str, str] = {}
        self.signals: dict[str, str] = {}
        """The signals that the formulas name, beside the robot's own."""
        self.notices: list[Notice] = []
        self.add("no_shaking", f"{self.no_vibration_formula()} and {self._action_rate_formula()}")
        has_torque_limits = np.isfinite(robot.torque_limits).any()
        self.add("no_saturation", self._recovery_formula("torque_share", 0.5), has_torque_limits)
        has_ranges = robot.model.jnt_limited[robot.joints].any()
        self.add("off_joint_limits", self._recovery_formula("joint_limit_share", 2), has_ranges)
        has_ratings = spec.robot and spec.robot.continuous_torque
        self.add("no_overload", "always(sustained_torque_share < 1)", has_ratings)

    def add(self, name: str, formula: str, applies: object = True) -> None:
        """Adds a requirement, if it applies to this robot."""
        declared = self._spec.requirements or {}
        # One that does not apply can be removed all the same, so that a file suits any scene.
        if applies or (name in declared and declared[name] is None):
            self.requirements[name] = formula

    def withdraw(self, name: str) -> None:
        """Takes back a requirement that does not suit the task."""
        self.add(name, self.requirements.pop(name, "true"), applies=False)

    def is_default(self, name: str) -> bool:
        """Whether a requirement is in force with its default formula."""
        return name in self.in_force and name not in (self._spec.requirements or {})

    @property
    def has_own_requirement(self) -> bool:
        """Whether the spec declares a requirement beside the defaults."""
        return not self.in_force.keys() <= self.requirements.keys()

    @property
    def in_force(self) -> dict[str, str]:
        """The formulas that will be judged: the spec's, and the defaults that it leaves."""
        declared = self._spec.requirements
        merged = {} if declared == {} else self.requirements | (declared or {})
        return {name: formula for name, formula in merged.items() if formula}

    def to_steps(self, seconds: float) -> int:
        """Converts seconds to the nearest number of policy steps."""
        return round(seconds / self.step_seconds)

    def format_time(self, steps: int) -> str:
        """Formats a number of steps as a time in a formula, such as "0.5s"."""
        return f"{steps * self.step_seconds:.8g}s"

    def no_vibration_formula(self, burst_factor: float = 1) -> str:
        """Returns the formula that bounds chatter, any burst of shaking, and lasting vibration."""
        limits = self.shaking_limits
        shaking, chatter = burst_factor * limits.shaking, limits.chatter
        formula = f"always(joint_shaking / {shaking:.2g} < 1 and joint_chatter / {chatter:.2g} < 1)"
        # A script is seen only at its policy's steps.
        if self._spec.script:
            return formula
        window = self.format_time(min(self.to_steps(JOLT_SECONDS), self.horizon // 2))
        vibration = f"joint_vibration / {limits.vibration:.2g}"
        return f"{formula} and always(eventually[0, {window}]({vibration} < 1))"

    def _action_rate_formula(self) -> str:
        """Returns the formula that bounds how fast the targets move over any second."""
        window = min(self.to_steps(1), self.horizon - 1)
        last_start = self.format_time(self.horizon - 1 - window)
        thrashing = f"rms[0, {self.format_time(window)}](action_rate) / {ACTION_RATE_LIMIT}"
        return f"always[0, {last_start}]({thrashing} < 1)"

    def _recovery_formula(self, share: str, seconds: float) -> str:
        """Returns the formula that the signal `share` stays at its limit for `seconds` at most."""
        window = self.format_time(min(self.to_steps(seconds), self.horizon // 2))
        return f"always(eventually[0, {window}]({share} < 0.99))"
