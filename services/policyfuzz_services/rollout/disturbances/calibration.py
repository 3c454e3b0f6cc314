"""Sensors that are badly calibrated for a whole episode: encoders' offsets, and a tilted IMU."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.sensors import IMU_AXES
from policyfuzz_services.rollout.disturbances.base import SPREAD, Disturbance, Parameter


class EncoderOffset(Disturbance):
    """Adds an offset to the joints' measured angles, for the policy and for the motors' PD law."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter(), **SPREAD}
    takes_only = needs_physics = True
    takes_window = False

    def prepare(self) -> None:
        """Draws the offset of each selected joint in each episode."""
        self._sensors = sensors = self.context.sensors
        self._joints = sensors.encoders(self.only)
        is_selected = np.isin(np.arange(sensors.joint_count), self._joints)
        is_on = (self.starts == 0)[:, None] & is_selected
        self._offsets = np.where(is_on, self.spread_out("by", sensors.joint_count), 0)

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks once that the offsets have an effect."""
        if not row:
            self._sensors.check_encoders(self._joints)

    def before_reset(self, row: int, physics: Physics) -> None:
        """Gives a simulator that models its sensors the episode's offsets."""
        self._sensors.offset_encoders(physics, self._offsets[row])

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns the observations with the offsets, unless the simulator has added them."""
        return self._sensors.show_offsets(observations, self._offsets[rows])


class ImuTilt(Disturbance):
    """Turns the IMU in its mounting, and so all that it measures."""

    parameters: ClassVar[Mapping[str, Parameter]] = dict.fromkeys(
        IMU_AXES, Parameter(least=-180, most=180)
    )
    needs_physics, takes_window = True, False

    def prepare(self) -> None:
        """Converts each episode's angles to radians."""
        self._sensors = self.context.sensors
        degrees = np.column_stack([self.values[axis] for axis in IMU_AXES])
        self._angles = np.where((self.starts == 0)[:, None], np.radians(degrees), 0)

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks once that the policy sees an IMU."""
        if not row:
            self._sensors.check_imu([axis for axis in IMU_AXES if axis in self.given])

    def before_reset(self, row: int, physics: Physics) -> None:
        """Gives a simulator that models its sensors the episode's tilt."""
        self._sensors.tilt_imu(physics, self._angles[row])

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns the observations with the tilt, unless the simulator has applied it."""
        return self._sensors.show_tilt(observations, self._angles[rows])
