"""The errors of a batch's encoders and IMUs, and the state that each robot computes from them.

A real robot knows its pose only from its IMU and its encoders. So the observation terms read a
state whose base has the IMU's orientation, whose joints have the measured angles, and whose other
bodies are where kinematics then puts them.
"""

from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot import rotations
from policyfuzz_services.robot.physics.backend import MujocoBackend
from policyfuzz_services.robot.scene.servos import LARGEST_TARGET
from policyfuzz_services.robot.state import RobotState

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

_NO_TURN = np.array([1.0, 0.0, 0.0, 0.0])
_POSES = ("xpos", "xquat")


def sensor_types(*names: str) -> list[int]:
    """Returns MuJoCo's numbers for the sensor types of these names."""
    return [getattr(mujoco.mjtSensor, f"mjSENS_{name}").value for name in names]


INERTIAL = sensor_types("GYRO", "ACCELEROMETER", "VELOCIMETER", "MAGNETOMETER")
# A real robot computes these from its pose. All others, such as forces and ranges, stay true.
KINEMATIC = sensor_types(
    *("JOINTPOS", "TENDONPOS", "ACTUATORPOS", "SUBTREECOM", "SUBTREELINVEL", "SUBTREEANGMOM"),
    *("FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS"),
    *("FRAMELINVEL", "FRAMEANGVEL"),
)


def mounting_turns(angles: Array, axes: Array | None) -> Array:
    """Returns the quaternions, in the base's frame, of (episodes, 3) rolls, pitches and yaws.

    The angles are about the robot's forward, left and up, which are the rows of `axes`.
    """
    turns = rotations.euler_quaternions(*angles.T)
    if axes is not None:
        turns[:, 1:] = rotations.components_along(axes.T, turns[:, 1:])
    return turns


def turns_at_site(turns: Array, robot: "RobotModel", site: int) -> Array:
    """Converts quaternions from the base's frame to a site's, as that lies at the start."""
    of_site, of_base = robot.start.site_xmat[site], robot.start.xmat[robot.base.body]
    site_axes = of_site.reshape(3, 3).T @ of_base.reshape(3, 3)
    return np.hstack([turns[:, :1], rotations.components_along(site_axes, turns[:, 1:])])


def bounded_servos(model: Any, motors: Array) -> Array:
    """Marks the actuators that hold an angle, and whose control range bounds it."""
    is_limited = model.actuator_ctrllimited[motors].astype(bool)
    is_limited &= model.actuator_ctrlrange[motors, 1] < LARGEST_TARGET
    return np.asarray(is_limited & (model.actuator_biasprm[motors, 1] < 0))


class SensorErrors:
    """The errors in each episode of a batch. Each is None until a disturbance declares one."""

    def __init__(self, robot: "RobotModel", physics: MujocoBackend, count: int) -> None:
        self._robot, self._physics, self._count = robot, physics, count
        self._offsets: Array | None = None
        """What each joint's encoder reads beyond the true angle, for all the model's joints."""
        self._tilts: Array | None = None
        self._headings: Array | None = None

    def offset_encoders(self, row: int, offsets: Array) -> None:
        """Adds an offset for each of the model's joints in one episode, before the reset."""
        if self._offsets is None:
            self._offsets = np.zeros((self._count, len(offsets)))
        self._offsets[row] += offsets

    def tilt_imu(self, row: int, angles: Array) -> None:
        """Turns one episode's IMU by a roll, a pitch and a yaw, before the reset."""
        if self._tilts is None:
            self._tilts = np.tile(_NO_TURN, (self._count, 1))
        turn = mounting_turns(angles[None], self._robot.axes)[0]
        self._tilts[row] = rotations.quaternion_product(self._tilts[row], turn)

    def turn_heading(self, rows: Array, angles: Array) -> None:
        """Adds to the error of the estimated heading in these episodes."""
        if self._headings is None:
            self._headings = np.zeros(self._count)
        self._headings[rows] += angles

    def calibrate_servos(self) -> Array | None:
        """Makes the servos hold their measured angles, and returns the policy's joints' offsets.

        A PD law on an angle that reads too high aims as much too low, so the offset is taken from
        the control, and from its range. `JointTargets` does the former for the policy's joints.
        """
        if self._offsets is None:
            return None
        robot, model = self._robot, self._robot.model
        on_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        holds_angle = on_joint & (model.actuator_biasprm[:, 1] < 0)
        holds_angle[robot.motors] = robot.has_angle_target
        servos = np.flatnonzero(holds_angle)
        shifts = self._offsets[:, model.actuator_trnid[servos, 0]]
        self._physics.state("ctrl")[:, servos] -= shifts
        if (is_bounded := bounded_servos(model, servos)).any():
            ranges = self._physics.model_field("actuator_ctrlrange")
            ranges[:, servos[is_bounded]] -= shifts[:, is_bounded, None]
        return np.asarray(self._offsets[:, robot.joints] * robot.has_angle_target)

    def sense(self, state: RobotState) -> RobotState:
        """Returns a state as the robots measure it; the same object if no error is declared."""
        if self._offsets is None and self._tilts is None and self._headings is None:
            return state
        qpos, qvel = state.qpos.copy(), state.qvel.copy()
        if self._headings is not None:
            self._turn_heading(state, self._headings[state.rows], qpos, qvel)
        if self._tilts is not None:
            place, dof = self._robot.base.rotation_places
            attitude, spin = qpos[:, place : place + 4], qvel[:, dof : dof + 3]
            attitude[:] = rotations.quaternion_product(attitude, self._tilts[state.rows])
            spin[:] = rotations.apply_matrices(self._base_to_imu[state.rows], spin)
        if self._offsets is not None:
            qpos += self._qpos_offsets[state.rows]
        values = {field.name: getattr(state, field.name) for field in fields(state)}
        values |= {"qpos": qpos, "qvel": qvel, "values": {}}
        values["read_output"] = partial(self._read_output, state.rows, qpos, qvel, {})
        values["read_stale"] = state.read_stale and (lambda: self.sense(state.stale))
        return SensedState(**values, errors=self, source=state)

    def turn_readings(self, state: RobotState) -> Array:
        """Returns the true state's sensor data, with those of an IMU in its tilted frame."""
        if self._tilts is None or not self._imu_turns:
            return state.sensordata
        readings = state.sensordata.copy()
        for columns, turns in self._imu_turns:
            readings[:, columns] = rotations.apply_matrices(turns[state.rows], readings[:, columns])
        return readings

    @cached_property
    def is_kinematic(self) -> Array:
        """Marks the columns of the sensor data that a robot computes from its pose."""
        model = self._robot.model
        return np.repeat(np.isin(model.sensor_type, KINEMATIC), model.sensor_dim)

    @cached_property
    def _qpos_offsets(self) -> Array:
        """The encoders' offsets, in the places of their joints in `qpos`."""
        model = self._robot.model
        offsets = np.zeros((self._count, model.nq))
        offsets[:, model.jnt_qposadr] = self._offsets
        return offsets

    @cached_property
    def _base_to_imu(self) -> Array:
        """The matrices that convert a vector from the base's frame to the tilted IMU's."""
        assert self._tilts is not None
        return np.ascontiguousarray(rotations.rotation_matrices(rotations.conjugate(self._tilts)))

    @cached_property
    def _imu_turns(self) -> list[tuple[slice, Array]]:
        """The columns of each inertial sensor on the robot, and the matrices that tilt it."""
        assert self._tilts is not None
        robot, model, turns = self._robot, self._robot.model, []
        for sensor in np.flatnonzero(np.isin(model.sensor_type, INERTIAL)).tolist():
            site, first = model.sensor_objid[sensor], model.sensor_adr[sensor]
            if model.body_rootid[model.site_bodyid[site]] == robot.base.root:
                inverse = rotations.conjugate(turns_at_site(self._tilts, robot, site))
                turns.append((slice(first, first + 3), rotations.rotation_matrices(inverse)))
        return turns

    def _turn_heading(self, state: RobotState, angles: Array, qpos: Array, qvel: Array) -> None:
        """Turns the base's orientation and velocity in `qpos` and `qvel` about the vertical."""
        base, halves = self._robot.base, angles[:, None] / 2
        place, _ = base.rotation_places
        attitude, orientation = qpos[:, place : place + 4], state.base_pose.quaternion
        turns = np.hstack([np.cos(halves), -np.sin(halves) * state.gravity])
        attitude[:] = rotations.quaternion_product(attitude, turns)
        # The velocity is estimated in the base's frame, where a wrong heading leaves it as it is.
        turns[:, 1:] = rotations.rotate_vectors(orientation, turns[:, 1:])
        velocity = rotations.rotate_vectors(turns, state.base_world_velocity)
        for dof, axis in base.slide_axes.items():
            qvel[:, dof] = rotations.last_axis_sums(velocity * axis)

    def _read_output(
        self, rows: Array, qpos: Array, qvel: Array, known: Arrays, name: str
    ) -> Array:
        """Returns a field that MuJoCo computes from these coordinates, and keeps it in `known`."""
        if name not in known:
            physics = self._physics
            true = {key: physics.state(key)[rows] for key in ("qpos", "qvel")}
            physics.take_state(rows, {"qpos": qpos, "qvel": qvel})
            for key in _POSES if name in _POSES else (name,):
                known[key] = physics.current_output(key, rows)
            physics.take_state(rows, true)
        return known[name]


@dataclass(kw_only=True)
class SensedState(RobotState):
    """A state as the robots' sensors give it, which only their policies and their motors use."""

    errors: SensorErrors
    source: RobotState

    @property
    def true(self) -> RobotState:
        return self.source

    @cached_property
    def sensordata(self) -> Array:
        return np.where(self.errors.is_kinematic, self._computed_sensors, self._readings)

    def sensor(self, name: str) -> Array:
        columns = self.robot.sensor_columns(name)
        is_computed = self.errors.is_kinematic[columns[0]]
        return (self._computed_sensors if is_computed else self._readings)[:, columns]

    @cached_property
    def _readings(self) -> Array:
        """The sensor data that instruments give directly."""
        return self.errors.turn_readings(self.source)

    @cached_property
    def _computed_sensors(self) -> Array:
        """The sensor data that follow from the measured pose."""
        sensors, frames = self.output("sensordata"), self.batch.level_frames
        return frames.level_sensors(self.rows, sensors) if frames else sensors
