"""A robot's base, which a free joint moves, or slides and a ball or hinges, or nothing."""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import conjugate, in_frame, quaternion_product

_FREE, _BALL = mujoco.mjtJoint.mjJNT_FREE.value, mujoco.mjtJoint.mjJNT_BALL.value
_SLIDE = mujoco.mjtJoint.mjJNT_SLIDE.value
_TOLERANCE = 1e-9


class Base:
    """The body that carries all the driven joints, and the passive joints that move it."""

    def __init__(self, model: Any, driven: Array) -> None:
        """Finds the base of the joints `driven`, and where it is in the scene's own pose."""
        self._model = model
        self.root = int(model.body_rootid[model.jnt_bodyid[driven[0]]])
        """The first body of the robot's tree."""
        self._joints = joints = _carrying_joints(model, driven)
        self.body = int(model.jnt_bodyid[joints[-1]]) if joints else self.root
        kinds = model.jnt_type[joints].tolist()
        is_free = kinds == [_FREE]
        self.free_position = int(model.jnt_qposadr[joints[0]]) if is_free else None
        """Where the pose lies in `qpos`, if the base has a free joint."""
        self.free_velocity = int(model.jnt_dofadr[joints[0]]) if is_free else None
        self._in_file = data = mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        self.rotation_in_file = data.xmat[self.body].reshape(3, 3)
        self.slide_axes: dict[int, Array] = {}
        """The world's axis of each degree of freedom along which the base slides."""
        self._height_index, self._height_offset = None, 0.0
        if self.free_position is not None:
            self.slide_axes = dict(enumerate(np.eye(3), model.jnt_dofadr[joints[0]]))
            self._height_index = self.free_position + 2
        for joint, kind in zip(joints, kinds, strict=True):
            # A slide that comes after a rotation turns with it.
            if kind != _SLIDE:
                break
            self.slide_axes[int(model.jnt_dofadr[joint])] = data.xaxis[joint]
            if data.xaxis[joint, 2] > 1 - _TOLERANCE:
                self._height_index = index = int(model.jnt_qposadr[joint])
                self._height_offset = float(data.xpos[self.body, 2] - model.qpos0[index])

    @property
    def can_fall(self) -> bool:
        """Whether the base is free to move up and down."""
        return self._height_index is not None

    @property
    def turns_freely(self) -> bool:
        """Whether a free joint or a ball gives the base its orientation."""
        return bool(self._joints) and self._model.jnt_type[self._joints[-1]] in (_FREE, _BALL)

    @property
    def rotation_places(self) -> tuple[int, int]:
        """Where the quaternion lies in `qpos`, and the spin in `qvel`, if the base turns freely."""
        joint, skipped = self._joints[-1], 0 if self.free_position is None else 3
        return self._model.jnt_qposadr[joint] + skipped, self._model.jnt_dofadr[joint] + skipped

    def height(self, qpos: Array) -> float:
        """Returns the z of a base that can fall, in one `qpos`."""
        return float(qpos[self._height_index] + self._height_offset)

    def set_height(self, qpos: Array, height: float) -> None:
        """Moves a base that can fall to the given z, in one `qpos`."""
        qpos[self._height_index] = height - self._height_offset

    def translate(self, qpos: Array, offsets: Array) -> None:
        """Moves the base by a vector in each row of `qpos`, as far as its slides allow."""
        if self.free_position is not None:
            qpos[:, self.free_position :][:, :3] += offsets
            return
        for dof, axis in self.slide_axes.items():
            qpos[:, self._model.jnt_qposadr[self._model.dof_jntid[dof]]] += (offsets * axis).sum(1)

    def set_pose(self, qpos: Array, positions: Array, quaternions: Array) -> None:
        """Gives the base a pose in the world in each row of `qpos`."""
        if self.free_position is not None:
            qpos[:, self.free_position :][:, :7] = np.hstack([positions, quaternions])
            return
        model, ball = self._model, self._ball_joint()
        slides = model.jnt_qposadr[self._joints[:-1]]
        qpos[:, slides] = model.qpos0[slides]
        self.translate(qpos, positions - self._in_file.xpos[self.body])
        turn = quaternion_product(conjugate(self._in_file.xquat[self.body]), quaternions)
        qpos[:, model.jnt_qposadr[ball] :][:, :4] = turn

    def set_velocity(self, qvel: Array, quaternions: Array, linear: Array, angular: Array) -> None:
        """Gives the base, which has these orientations, velocities in the world's frame."""
        for dof, axis in self.slide_axes.items():
            qvel[:, dof] = (linear * axis).sum(axis=1)
        if self.free_velocity is None:
            first = self._model.jnt_dofadr[self._ball_joint()]
        else:
            first = self.free_velocity + 3
        qvel[:, first : first + 3] = in_frame(quaternions, angular)

    def _ball_joint(self) -> int:
        """Returns the ball of a base made of three square slides and a ball, and refuses others."""
        model, axes = self._model, np.array(list(self.slide_axes.values()))
        is_complete = model.jnt_type[self._joints].tolist() == [_SLIDE] * 3 + [_BALL]
        if (
            not is_complete
            or model.jnt_pos[self._joints[-1]].any()
            or not np.allclose(axes @ axes.T, np.eye(3))
        ):
            raise SetupError(
                f"The base {model.body(self.body).name!r} cannot be given any pose, which needs a "
                "free joint, or three slides at right angles and then a ball at its origin."
            )
        return self._joints[-1]


def _carrying_joints(model: Any, driven: Array) -> list[int]:
    """Returns the joints from the world inward that have no motor, and move every driven joint."""
    root = model.body_rootid[model.jnt_bodyid[driven[0]]]
    chains = []
    for joint in driven[model.body_rootid[model.jnt_bodyid[driven]] == root]:
        dof, chain = model.jnt_dofadr[joint], set()
        while (dof := model.dof_parentid[dof]) >= 0:
            chain.add(int(model.dof_jntid[dof]))
        chains.append(chain)
    actuated = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value, 0]
    joints: list[int] = []
    for joint in sorted(set.intersection(*chains)):
        is_complete = joints and model.jnt_type[joints[-1]] in (_FREE, _BALL)
        if joint in actuated or is_complete:
            break
        joints.append(joint)
    return joints
