"""Measures how much a robot's joints shake."""

import math
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

_CUTOFF_HERTZ, _HIGHEST_CUTOFF_SHARE = 10.0, 0.4
_SHAKING_SECONDS, _CHATTER_SECONDS = 0.3, 1.0
# Turns a speed into the angle that it moves a joint by at 16 Hz.
_SPEED_TO_ANGLE = 0.01


class ShakingMeter:
    """Measures how much the joints shake, by high-pass filtering their targets and speeds.

    A gait has little above the cutoff, except for a moment as a foot lands, which the moving
    averages smooth away. The speeds show shaking that comes from the gains and not the policy.
    """

    def __init__(self, robot: "RobotModel", start_speeds: Array) -> None:
        """Computes the filter's coefficients for the control rate, and allocates its memory."""
        step, joints = robot.step_seconds, len(robot.joints)
        # A second-order Butterworth filter, by the bilinear transform.
        k = math.tan(math.pi * min(_CUTOFF_HERTZ * step, _HIGHEST_CUTOFF_SHARE))
        self._gain = gain = 1 / (1 + math.sqrt(2) * k + k * k)
        self._feedback = 2 * (k * k - 1) * gain, (1 - math.sqrt(2) * k + k * k) * gain
        self._weights = [
            1 - math.exp(-step / seconds) for seconds in (_SHAKING_SECONDS, _CHATTER_SECONDS)
        ]
        self._target_scales = np.where(robot.wheels, _SPEED_TO_ANGLE, robot.has_angle_target)
        self._speeds = start_speeds.copy()
        self._memory = np.zeros((5, len(start_speeds), 2 * joints))

    def update(self, rows: Array, target_changes: Array, speeds: Array) -> tuple[Array, Array]:
        """Takes one step, and returns the shaking and the chatter of the worst joint, in rad.

        Shaking is the mean size of what passes the filter. Chatter is the amplitude of the part
        that reverses at every step. A gait has almost none, so far less of it can be told.
        """
        speed_changes = (speeds - self._speeds[rows]) * _SPEED_TO_ANGLE
        self._speeds[rows] = speeds
        changes = np.hstack([target_changes * self._target_scales, speed_changes])
        last_changes, last, second_last, shaking, chatter = self._memory[:, rows]
        passed = self._gain * (changes - last_changes)
        passed -= self._feedback[0] * last + self._feedback[1] * second_last
        shaking += self._weights[0] * (np.abs(passed) - shaking)
        chatter = self._weights[1] * (passed + chatter) - chatter
        self._memory[:, rows] = changes, passed, last, shaking, chatter
        return shaking.max(axis=1), np.abs(chatter).max(axis=1)
