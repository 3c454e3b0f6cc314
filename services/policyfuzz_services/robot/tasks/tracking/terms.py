"""The observation terms, the action term and the signals of motion tracking.

`ahead` lists numbers of steps into the future, and gives a term's values for each in turn.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, cast

import numpy as np
from pydantic import BeforeValidator, Field

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import as_list
from policyfuzz_services.robot import rotations
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import action_term, observation_term, signal
from policyfuzz_services.robot.values import Names

if TYPE_CHECKING:
    from policyfuzz_services.robot.tasks.tracking.task import Tracking

_Step = Annotated[int, Field(ge=-limits.MOTION_FRAMES, le=limits.MOTION_FRAMES)]
_Steps = Annotated[Sequence[_Step], BeforeValidator(as_list), Field(min_length=1, max_length=256)]


@observation_term(per_joint="reference angle")
def motion_joint_angles(state: RobotState, *, joints: Names = (), ahead: _Steps = (0,)) -> Array:
    """The reference's angles of the `joints`."""
    task, robot = _tracking(state), state.robot
    places = robot.model.jnt_qposadr[robot.joints_named(joints)]
    return _joined(task.reference.qpos[task.frames_ahead(state, ahead)[..., None], places])


@observation_term(per_joint="reference velocity")
def motion_joint_velocities(
    state: RobotState, *, joints: Names = (), ahead: _Steps = (0,)
) -> Array:
    """The reference's velocities of the `joints`."""
    task, robot = _tracking(state), state.robot
    dofs = robot.model.jnt_dofadr[robot.joints_named(joints)]
    return _joined(task.reference.qvel[task.frames_ahead(state, ahead)[..., None], dofs])


@observation_term("xyz")
def motion_anchor_position(state: RobotState, *, ahead: _Steps = (0,)) -> Array:
    """The position of the reference's anchor in the frame of the robot's."""
    task = _tracking(state)
    anchor = state.body_pose(task.reference.anchor)
    wanted = task.reference.anchor_positions[task.frames_ahead(state, ahead)]
    gaps = wanted + (task.origins(state.batch)[state.rows] - anchor.position)[:, None]
    return _joined(rotations.in_frame(anchor.quaternion[:, None], gaps))


@observation_term()
def motion_anchor_orientation(state: RobotState, *, ahead: _Steps = (0,)) -> Array:
    """The first two columns of the reference anchor's rotation in the robot's, row by row."""
    task = _tracking(state)
    inverse = rotations.conjugate(state.body_pose(task.reference.anchor).quaternion)
    wanted = task.reference.anchor_quaternions[task.frames_ahead(state, ahead)]
    turns = rotations.quaternion_product(inverse[:, None], wanted)
    return _joined(rotations.rotation_matrices(turns)[..., :2])


@observation_term()
def motion_phase(state: RobotState, *, ahead: _Steps = (0,)) -> Array:
    """The share of the motion that has passed, from 0 to 1."""
    task = _tracking(state)
    return np.asarray(np.minimum((task.frames(state)[:, None] + ahead) / task.phase_steps, 1))


@observation_term()
def motion_frame(state: RobotState) -> Array:
    """The number of the motion's frame, counted in policy steps."""
    return _tracking(state).frames(state)[:, None].astype(np.float64)


@action_term(is_relative=True)
def residual(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is added to the reference's angle of the joint."""
    return np.asarray(motion_joint_angles.function(state)[:, columns] + values)


@signal
def motion_time(state: RobotState) -> Array:
    """The time within the motion, in seconds."""
    return np.asarray(_tracking(state).frames(state) * state.robot.step_seconds)


@signal
def anchor_height_error(state: RobotState) -> Array:
    """How far the anchor is above or below the reference's, in m."""
    task = _tracking(state)
    wanted = task.reference.anchor_positions[task.frames(state), 2] + state.robot.stance.origin[2]
    return np.asarray(np.abs(state.output("xpos")[:, task.reference.anchor, 2] - wanted))


@signal
def anchor_position_error(state: RobotState) -> Array:
    """How far the anchor is from the reference's, in m."""
    return rotations.norms(motion_anchor_position.function(state))


@signal
def anchor_orientation_error(state: RobotState) -> Array:
    """The angle between the anchor's orientation and the reference's, in rad."""
    task = _tracking(state)
    wanted = task.reference.anchor_quaternions[task.frames(state)]
    return rotations.rotation_angles(state.body_pose(task.reference.anchor).quaternion, wanted)


@signal
def gravity_error(state: RobotState) -> Array:
    """How far the z of gravity in the anchor's frame is from the reference's."""
    task = _tracking(state)
    actual = state.body_pose(task.reference.anchor).quaternion
    wanted = task.reference.anchor_quaternions[task.frames(state)]
    return np.asarray(np.abs(uprightness(actual) - uprightness(wanted)))


@signal
def limb_height_error(state: RobotState) -> Array:
    """The most by which the end of a limb is above or below the reference's, in m."""
    task = _tracking(state)
    wanted = task.reference.limb_heights[task.frames(state)] + state.robot.stance.origin[2]
    return np.asarray(np.abs(state.output("xpos")[:, task.reference.limbs, 2] - wanted).max(axis=1))


@signal
def joint_error(state: RobotState) -> Array:
    """The root mean square of the driven joints' distances from the reference's angles, in rad."""
    if "joint error" not in state.values:
        errors = state.joint_angles - motion_joint_angles.function(state)
        state.values["joint error"] = rotations.norms(errors) / np.sqrt(errors.shape[1])
    return state.values["joint error"]


def uprightness(quaternions: Array) -> Array:
    """Returns the cosine of the angle between each frame's z and the world's."""
    return np.asarray(1 - 2 * (quaternions[..., 1] ** 2 + quaternions[..., 2] ** 2))


def _tracking(state: RobotState) -> "Tracking":
    """Returns the robot's task, and refuses one that follows no motion."""
    if not state.batch.setup.task.motion_steps:
        raise SetupError("A term or a signal needs a motion; name that as robot.motion.")
    return cast("Tracking", state.batch.setup.task)


def _joined(values: Array) -> Array:
    """Returns each episode's values as one row."""
    return values.reshape(len(values), -1)
