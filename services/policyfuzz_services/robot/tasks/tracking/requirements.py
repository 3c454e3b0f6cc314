"""The default requirements of a robot that follows a recorded motion."""

from collections.abc import Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import FOLLOWS_MOTION
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.notices import MOTION_TOO_SMALL
from policyfuzz_services.robot.rotations import rotation_angles
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.requirements import ACTION_RATE_LIMIT, DefaultRequirements
from policyfuzz_services.robot.tasks.tracking.reference import Reference
from policyfuzz_services.robot.tasks.tracking.terms import uprightness

# Beyond these, BeyondMimic and mjlab end an episode of training.
_HEIGHT_LIMIT, _GRAVITY_LIMIT = 0.25, 0.8
# These bound means over a second, and catch a robot that keeps its height and does something else.
_JOINT_LIMIT, _ORIENTATION_LIMIT, _AVERAGING_SECONDS = 0.35, 1.0, 1.0
# A take-off or a landing jolts the joints for a moment, which is not yet shaking.
_BURST_FACTOR = 2
_USUAL_SHARE_AT_LIMITS = 0.1
_MOST_STILL_PASSES = 0.9


class TrackingRequirements(DefaultRequirements):
    """Adds `follows_motion`, and lets the joints' targets move as fast as the motion needs."""

    def __init__(
        self,
        robot: RobotModel,
        settings: RobotSpec,
        spec: EnvironmentSpec,
        reference: Reference,
        starts: Sequence[int],
    ) -> None:
        """Writes the formulas for this motion, and notes if they would let a still robot pass.

        `starts` is an even sample of the frames in which episodes start.
        """
        super().__init__(robot, spec)
        self._robot, self._reference = robot, reference
        self._window = min(self.to_steps(_AVERAGING_SECONDS), self.horizon - 1, len(reference) - 2)
        # Only a policy that sees how it is turned from the reference can correct that.
        self._sees_heading = any(t.term == "motion_anchor_orientation" for t in settings.terms)
        speeds = reference.qvel[:, robot.velocities]
        fastest = np.sqrt(self._running_means((speeds**2).mean(axis=1)).max())
        rate = self._always_in_windows("rms", "action_rate", round(ACTION_RATE_LIMIT + fastest, 1))
        limit = round(self.shaking_limits.shaking, 2)
        shaking = self._always_in_windows("mean", "joint_shaking", limit)
        self.add(
            "no_shaking", f"{self.no_vibration_formula(_BURST_FACTOR)} and {shaking} and {rate}"
        )
        if self._share_beyond_limits() > _USUAL_SHARE_AT_LIMITS:
            self.withdraw("off_joint_limits")
        # First, since a triage files a failure under the first requirement that it breaks.
        self.requirements = {FOLLOWS_MOTION: self._follows_motion_formula()} | self.requirements
        episodes = [slice(start, start + self.horizon + 1) for start in starts]
        if self.is_default(FOLLOWS_MOTION) and (
            self._passes_standing_still(slice(None))
            or np.mean(list(map(self._passes_standing_still, episodes))) > _MOST_STILL_PASSES
        ):
            self.notices.append(MOTION_TOO_SMALL())

    def _follows_motion_formula(self) -> str:
        """Returns the formula that the robot stays near the reference, as shares of the limits."""
        parts = [
            f"always(anchor_height_error / {_HEIGHT_LIMIT} < 1 and limb_height_error / "
            f"{_HEIGHT_LIMIT} < 1 and gravity_error / {_GRAVITY_LIMIT} < 1)",
            self._always_in_windows("mean", "joint_error", _JOINT_LIMIT),
        ]
        if self._sees_heading:
            heading = "anchor_orientation_error"
            parts.append(self._always_in_windows("mean", heading, _ORIENTATION_LIMIT))
        return " and ".join(parts)

    def _always_in_windows(self, average: str, signal: str, limit: float) -> str:
        """Returns the formula that a signal's average stays below a limit in every whole window.

        A window that the horizon or the motion's end cuts short would judge a mere moment.
        """
        last_start = self.format_time(self.horizon - 1 - self._window)
        latest = (len(self._reference) - 0.5 - self._window) * self.step_seconds
        value = f"{average}[0, {self.format_time(self._window)}]({signal})"
        return f"always[0, {last_start}]((motion_time < {latest:.8g}) * {value} / {limit:g} < 1)"

    def _share_beyond_limits(self) -> float:
        """Returns the share of the frames in which the motion itself has a joint at its limit."""
        model, joints = self._robot.model, self._robot.joints
        angles, (lows, highs) = (
            self._reference.qpos[:, self._robot.positions],
            model.jnt_range[joints].T,
        )
        is_beyond = ((angles <= lows) | (angles >= highs)) & model.jnt_limited[joints].astype(bool)
        return float(is_beyond.any(axis=1).mean())

    def _running_means(self, values: Array) -> Array:
        """Returns the means of values for each frame over all whole windows."""
        return np.convolve(values, np.full(self._window + 1, 1 / (self._window + 1)), "valid")

    def _passes_standing_still(self, frames: slice) -> bool:
        """Whether a robot that stays in the first of the frames would meet `follows_motion`."""
        reference, quaternions = self._reference, self._reference.anchor_quaternions[frames]
        heights = np.column_stack(
            [reference.anchor_positions[frames, 2], reference.limb_heights[frames]]
        )
        upright, angles = uprightness(quaternions), reference.qpos[frames, self._robot.positions]
        joint_errors = np.sqrt(((angles - angles[0]) ** 2).mean(axis=1))
        turns = self._running_means(rotation_angles(quaternions, quaternions[0]))
        return bool(
            np.abs(heights - heights[0]).max() < _HEIGHT_LIMIT
            and np.abs(upright - upright[0]).max() < _GRAVITY_LIMIT
            and self._running_means(joint_errors).max() < _JOINT_LIMIT
            and (turns.max() < _ORIENTATION_LIMIT or not self._sees_heading)
        )
