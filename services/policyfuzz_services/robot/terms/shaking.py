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
        # The episodes are on the last axis, along which NumPy finds the worst joint much faster.
        self._memory = np.zeros((6, 2 * joints, len(start_speeds)))
        self._memory[-1, :joints] = start_speeds.T
        self._rows = np.arange(len(start_speeds))
        self._running = self._memory.copy()
        """The memory of the episodes `_rows`, which is written back only when those change."""

    def update(self, rows: Array, target_changes: Array, speeds: Array) -> tuple[Array, Array]:
        """Takes one step, and returns the shaking and the chatter of the worst joint, in rad.

        Shaking is the mean size of what passes the filter. Chatter is the amplitude of the part
        that reverses at every step. A gait has almost none, so far less of it can be told.
        """
        if not np.array_equal(rows, self._rows):
            self._memory[..., self._rows] = self._running
            self._rows, self._running = rows, self._memory.take(rows, axis=-1)
        last_changes, last, second_last, shaking, chatter, last_speeds = self._running
        last_speeds = last_speeds[: speeds.shape[1]]
        changes = np.empty_like(last_changes)
        changes[: len(last_speeds)] = (target_changes * self._target_scales).T
        changes[len(last_speeds) :] = (speeds.T - last_speeds) * _SPEED_TO_ANGLE
        passed = self._gain * (changes - last_changes)
        passed -= self._feedback[0] * last + self._feedback[1] * second_last
        shaking += self._weights[0] * (np.abs(passed) - shaking)
        chatter[:] = self._weights[1] * (passed + chatter) - chatter
        second_last[:] = last
        last_changes[:], last[:], last_speeds[:] = changes, passed, speeds.T
        return shaking.max(axis=0), np.abs(chatter).max(axis=0)
