"""The torque limits that are in force in each episode, as disturbances have left them."""

from operator import attrgetter

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.physics import mujoco_dc_motors, mujoco_joints
from policyfuzz_services.robot.state import RobotState

_LIMIT_FIELDS = ("actuator_forcerange", "actuator_gear", "jnt_actfrcrange")


def torque_limits(state: RobotState) -> Array:
    """Returns the limit on each policy joint's torque in the last physics step; infinite if none.

    Under a torque-speed curve it is that of the torque's direction, at the joint's speed.
    """
    robot, physics = state.robot, state.batch.physics
    if all(physics.varied_field(name) is None for name in _LIMIT_FIELDS):
        return robot.torque_limits

    def read(name: str) -> Array:
        """Returns a field of the model, with the running episodes as its last axis."""
        if (varied := physics.varied_field(name)) is not None:
            return np.moveaxis(varied[state.rows], 0, -1)
        return np.asarray(attrgetter(name)(robot.model)[..., None].repeat(len(state.rows), -1))

    limits = mujoco_joints.torque_limits(read, robot.model, robot.motors)
    if "actuator_velocity" not in state.last_substep:
        return limits.T
    gears = read("actuator_gear")[robot.motors, 0]
    speeds = state.last_substep["actuator_velocity"][:, robot.motors].T / gears
    torques = state.joint_torques.T
    curves = mujoco_dc_motors.curve_limits(read, robot.motors, speeds, torques)
    # A torque that lags may for a moment lie beyond its curve, and is then at its limit.
    return np.asarray(np.minimum(limits, np.maximum(curves, np.abs(torques))).T)
