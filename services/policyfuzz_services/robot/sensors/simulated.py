"""The sensors of a robot whose observation is built from terms."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import cast

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, Physics
from policyfuzz_services.domain.sensors import MEASURED, Sensors
from policyfuzz_services.physics.mujoco_model import select_single_axis_joints
from policyfuzz_services.robot.batch import Kick, RobotBatch
from policyfuzz_services.robot.physics.disturbances import RobotPhysics
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.sensors import quantities
from policyfuzz_services.robot.sensors.errors import SensorErrors
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.terms.frames import ObservationFrame

# The size of the errors and of the speeds with which an effect is looked for, and the least effect.
_PROBE, _LEAST_EFFECT = 0.1, 1e-6


def check_base_turns(robot: RobotModel) -> None:
    """Refuses an error of the orientation on a robot whose base cannot turn freely."""
    if not robot.base.turns_freely:
        raise SetupError(
            f"The base {robot.body_names[robot.base.body]!r} has no free joint or ball, so the "
            "robot has no IMU whose orientation could be wrong."
        )


class RobotSensors(Sensors):
    """The sensors of a simulated robot. Their errors change the state that its terms read."""

    def __init__(
        self, setup: RobotSetup, frame: ObservationFrame, new_batch: Callable[[], RobotBatch]
    ) -> None:
        """Finds what each term measures. `new_batch` makes one robot, to try an error on."""
        self._robot = robot = setup.robot
        self._frame, self._new_batch, self.joint_count = frame, new_batch, robot.model.njnt
        self._scales, groups = frame.scales.copy(), defaultdict[str, list[int]](list)
        for term, span in frame.term_columns:
            if span.start not in frame.measured:
                continue
            columns = np.array(span)
            if zeroed := term.parameters.get("zeroed"):
                joints = robot.joints_named(term.parameters.get("joints", ()))
                columns = columns[~np.isin(joints, robot.joints_named(zeroed))]
            groups[MEASURED] += columns.tolist()
            if quantity := quantities.of_term(term, robot, setup.spec.quantities):
                groups[quantity[0]] += columns.tolist()
                self._scales[columns] *= quantity[1]
        self.groups = {name: columns for name, columns in groups.items() if columns}

    def scales(self, elements: Array) -> Array:
        return np.asarray(self._scales[elements])

    def encoders(self, only: Only) -> list[int]:
        """Returns the selected joints; by default the hinges that are driven, or observed."""
        robot, model = self._robot, self._robot.model
        if only:
            return select_single_axis_joints(model, only, robot.motors)
        on_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        is_measured = np.isin(np.arange(model.njnt), model.actuator_trnid[on_joint, 0])
        is_measured |= [name in self._frame.groups for name in robot.joint_names]
        is_hinge = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value
        return list(np.flatnonzero(is_measured & is_hinge).tolist())

    def check_encoders(self, joints: Sequence[int]) -> None:
        robot, model = self._robot, self._robot.model
        servos = model.actuator_trnid[model.actuator_biasprm[:, 1] < 0, 0]
        # Such a target begins at the measured angle, so that the offset cancels out.
        relative = robot.joints[robot.actions.follows_angle]
        if np.isin(joints, np.setdiff1d(servos, relative)).any():
            return
        offsets = np.zeros(model.njnt)
        offsets[list(joints)] = _PROBE
        if not self._is_seen(lambda errors: errors.offset_encoders(0, offsets)):
            raise SetupError(
                "It would do nothing: the policy sees none of these joints' angles, and no motor "
                "aims at one."
            )

    def check_imu(self, axes: Collection[str]) -> None:
        check_base_turns(self._robot)
        if not self._is_seen(lambda errors: errors.tilt_imu(0, np.full(3, _PROBE))):
            raise SetupError("It would do nothing: the policy sees nothing that an IMU gives.")

    def check_heading(self) -> None:
        check_base_turns(self._robot)
        if not self._is_seen(lambda errors: errors.turn_heading(np.arange(1), np.array([_PROBE]))):
            raise SetupError(
                "It would do nothing: the policy sees nothing that depends on its heading."
            )

    def offset_encoders(self, physics: Physics, offsets: Array) -> None:
        cast(RobotPhysics, physics).sensor_errors.offset_encoders(int(physics.rows), offsets)

    def tilt_imu(self, physics: Physics, angles: Array) -> None:
        cast(RobotPhysics, physics).sensor_errors.tilt_imu(int(physics.rows), angles)

    def turn_heading(self, physics: Physics, angles: Array) -> None:
        cast(RobotPhysics, physics).sensor_errors.turn_heading(np.asarray(physics.rows), angles)

    def _is_seen(self, make_error: Callable[[SensorErrors], None]) -> bool:
        """Returns whether an error changes the observation of a robot that is on the move."""
        with closing(self._new_batch()) as batch:
            speeds = _PROBE * (2 + np.sin(np.arange(self._robot.model.nv)))
            batch.kicks.append(Kick(0, dict(enumerate(speeds))))
            state = batch.reset()
            true = self._frame.read(state)
            make_error(batch.sensor_errors)
            sensed = self._frame.read(batch.sensor_errors.sense(state))
        return bool(np.abs(sensed - true).max() > _LEAST_EFFECT)
