"""Measures how much a robot's joints shake."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.rotations import last_axis_sums

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

JOLT_SECONDS = 0.3
"""The time in which the measure of one jolt, such as a landing, shrinks to a third."""
_CUTOFF_HERTZ, _HIGHEST_CUTOFF_SHARE = 10.0, 0.4
_SHAKING_SECONDS, _CHATTER_SECONDS = 0.3, 1.0
# Turns a speed into the angle that it moves a joint by at 16 Hz.
_SPEED_TO_ANGLE = 0.01
_USUAL_STEP_SECONDS = 0.02
# Below this frequency lie a gait and its strongest harmonics.
_LOWEST_HERTZ, _RESOLUTION_HERTZ = 5.0, 0.25


@dataclass(frozen=True)
class ShakingLimits:
    """The sizes from which a joint counts as shaking."""

    shaking: float
    chatter: float
    vibration: float

    @classmethod
    def at(cls, step_seconds: float) -> "ShakingLimits":
        """Returns the limits for a policy whose steps are this long."""
        # The longer a step, the more of a gait looks like a jump from one step to the next.
        widening = max(1, float(step_seconds) / _USUAL_STEP_SECONDS)
        return cls(shaking=0.11 * widening, chatter=0.03 * widening, vibration=3 * widening)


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

    def by_joint(self) -> tuple[Array, Array]:
        """Returns the shaking and the chatter after the last `update`, as (episodes, joints)."""
        shaking, chatter = (
            np.maximum(*np.split(np.abs(measure), 2)).T for measure in self._running[3:5]
        )
        return shaking, chatter


def dominant_frequencies(speeds: Array, seconds: float) -> Array:
    """Returns the frequency in Hz of the strongest shaking along the last axis of joint speeds.

    The speeds are `seconds` apart. Frequencies are weighted as by the meter's filter.
    """
    count = speeds.shape[-1]
    size = 2 * max(count, round(0.5 / (_RESOLUTION_HERTZ * seconds)))
    hertz = np.fft.rfftfreq(size, seconds)
    weights = hertz**2 / np.hypot(hertz**2, _CUTOFF_HERTZ**2)
    weights[hertz < min(_LOWEST_HERTZ, hertz[-1] / 2)] = 0
    # Without its mean, since a wheel's steady speed would leak into the lowest frequencies.
    swings = (speeds - last_axis_sums(speeds)[..., None] / count) * np.hanning(count)
    return np.asarray(hertz[(np.abs(np.fft.rfft(swings, size)) * weights).argmax(axis=-1)])
