"""A recorded motion as one robot would perform it, with a frame for each policy step."""

from collections.abc import Sequence

import mujoco
import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError, suggest
from policyfuzz_services.robot import rotations
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.values import match_names, name_stem

_DOWN = np.array([0.0, 0.0, -1.0])
_RANGE_SLACK = 0.3


class Reference:
    """The joint coordinates of a motion in a robot's scene, and the poses that are compared.

    Heights are those of the motion's file, whose ground is at 0.
    """

    def __init__(self, motion: Motion, spec: MotionSpec, robot: RobotModel) -> None:
        """Resamples the motion to the policy's rate, and puts the robot through all its frames."""
        self._robot, model = robot, robot.model
        self._sample = sample = _Resampler(len(motion.joint_angles), motion.fps, robot.step_seconds)
        self.joints = self._find_joints(motion, spec)
        """The ids of the joints that the motion moves."""
        self.base_positions = sample.linear(motion.base_positions)
        quaternions = sample.spherical(motion.base_quaternions)
        self.qpos = np.tile(robot.start.qpos, (sample.count, 1))
        self.qpos[:, model.jnt_qposadr[self.joints]] = sample.linear(motion.joint_angles)
        if not motion.joints and motion.body_positions is None:
            # Nothing else would show that the columns are in another order.
            self._refuse_impossible_angles()
        anchor = spec.anchor or motion.anchor
        self.anchor = self._find_body(anchor, "robot.motion.anchor") if anchor else robot.base.body
        if model.body_rootid[self.anchor] != robot.base.root:
            raise SetupError(f"robot.motion.anchor is {anchor!r}, which is no part of the robot.")
        self.limbs = np.array(
            match_names(spec.limbs, robot.body_names, "robot.motion.limbs", "body")
            or _last_links(model, self.joints)
        )
        """The ids of the bodies whose heights are compared."""
        if motion.poses_anchor:
            if not anchor:
                raise SetupError("The motion has one body's pose; name it as robot.motion.anchor.")
            posed = self._find_body(motion.anchor or anchor, "robot.motion.anchor")
            self.base_positions, quaternions = self._base_poses(posed, quaternions)
        robot.base.set_pose(self.qpos, self.base_positions, quaternions)
        self.qvel = self._velocities(motion, quaternions)
        positions, orientations = self._body_poses([self.anchor, *self.limbs])
        self.misfit = self._misfit(motion, positions[:, 1:])
        """How far, in metres, the scene's limbs usually lie from where the file has them."""
        stems = list(map(name_stem, motion.bodies))
        if (
            stem := name_stem(robot.body_names[self.anchor])
        ) in stems and motion.body_quaternions is not None:
            # The policy was trained on the file's own numbers.
            assert motion.body_positions is not None
            positions[:, 0] = sample.linear(motion.body_positions[:, stems.index(stem)])
            orientations = sample.spherical(motion.body_quaternions[:, stems.index(stem)])
        self.anchor_positions, self.anchor_quaternions = positions[:, 0], orientations
        self.limb_heights = positions[:, 1:, 2]
        down = rotations.components_along(robot.axes, rotations.in_frame(quaternions, _DOWN))
        self.tilts = np.arccos(np.clip(-down[:, 2], -1, 1))
        self.trunk_heights = self.base_positions[:, 2]
        if (offset := robot.stance.offset) is not None:
            self.trunk_heights = (
                self.trunk_heights + rotations.rotate_vectors(quaternions, offset)[:, 2]
            )

    def __len__(self) -> int:
        """Returns the number of frames."""
        return len(self.qpos)

    def _find_joints(self, motion: Motion, spec: MotionSpec) -> Array:
        """Returns the ids of the joints of the motion's columns."""
        robot, columns = self._robot, motion.joint_angles.shape[1]
        names = spec.joints or _scene_names(motion.joints, robot.joint_names, "joint")
        joints = robot.joints_named(names)
        if motion.is_in_scene_order and not names:
            model = robot.model
            is_robot = model.body_rootid[model.jnt_bodyid] == robot.base.root
            hinges = np.flatnonzero(is_robot & (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE))
            joints = hinges if len(hinges) == columns else np.sort(joints)
        if len(joints) != columns:
            raise SetupError(
                f"The motion has {columns} joints, and not {len(joints)}; list those of its "
                "columns under robot.motion.joints."
            )
        if (counts := np.bincount(joints)).max() > 1:
            name = robot.joint_names[counts.argmax()]
            raise SetupError(f"The motion has two columns for {name!r}; check robot.motion.joints.")
        return joints

    def _refuse_impossible_angles(self) -> None:
        """Refuses a motion that has a joint far outside its range for most of the time."""
        model, joints = self._robot.model, self.joints
        angles, (lows, highs) = self.qpos[:, model.jnt_qposadr[joints]], model.jnt_range[joints].T
        excess = np.median(np.maximum(lows - angles, angles - highs), axis=0)
        excess *= model.jnt_limited[joints]
        if excess.max() > _RANGE_SLACK:
            raise SetupError(
                f"The motion takes {self._robot.joint_names[joints[excess.argmax()]]!r} "
                f"{excess.max():.2g} rad beyond its range. Check that its angles are radians of "
                "this robot, and list the joints of its columns under robot.motion.joints."
            )

    def _base_poses(self, body: int, quaternions: Array) -> tuple[Array, Array]:
        """Returns the base's poses that put a body at `base_positions` with these quaternions."""
        unturned = np.tile([1.0, 0.0, 0.0, 0.0], (len(self), 1))
        self._robot.base.set_pose(self.qpos, np.zeros((len(self), 3)), unturned)
        offsets, turns = self._body_poses([body])
        of_base = rotations.quaternion_product(quaternions, rotations.conjugate(turns))
        return self.base_positions - rotations.rotate_vectors(of_base, offsets[:, 0]), of_base

    def _find_body(self, name: str, key: str) -> int:
        """Returns the id of a body by its name in the motion or in the scene."""
        return self._robot.body_named(_scene_names([name], self._robot.body_names, "body")[0], key)

    def _velocities(self, motion: Motion, quaternions: Array) -> Array:
        """Returns each frame's `qvel`: the file's velocities, or else finite differences."""
        robot, seconds = self._robot, self._robot.step_seconds

        def rates(recorded: Array | None, values: Array) -> Array:
            """Returns the recorded velocities, or else the rates of change of `values`."""
            if recorded is None:
                return np.asarray(np.gradient(values, seconds, axis=0))
            return self._sample.linear(recorded)

        qvel = np.zeros((len(self), robot.model.nv))
        angles = self.qpos[:, robot.model.jnt_qposadr[self.joints]]
        qvel[:, robot.model.jnt_dofadr[self.joints]] = rates(motion.joint_velocities, angles)
        linear = rates(motion.base_linear_velocities, self.base_positions)
        angular = rates(motion.base_angular_velocities, _turned_so_far(quaternions))
        robot.base.set_velocity(qvel, quaternions, linear, angular)
        return qvel

    def _body_poses(self, bodies: list[int]) -> tuple[Array, Array]:
        """Returns the positions of some bodies in each frame, and the first one's quaternions."""
        model = self._robot.model
        data = mujoco.MjData(model)
        positions, quaternions = np.empty((len(self), len(bodies), 3)), np.empty((len(self), 4))
        for frame, qpos in enumerate(self.qpos):
            data.qpos[:] = qpos
            mujoco.mj_kinematics(model, data)
            positions[frame], quaternions[frame] = data.xpos[bodies], data.xquat[bodies[0]]
        return positions, quaternions

    def _misfit(self, motion: Motion, limbs: Array) -> float:
        """Returns the largest median distance of a limb from its body in the file; 0 if unknown.

        If the file does not name its bodies, the nearest one counts.
        """
        if motion.body_positions is None or motion.body_positions.shape[1] <= len(self.limbs):
            return 0.0
        some = slice(None, None, 1 + len(self) // 200)
        recorded = self._sample.linear(motion.body_positions, some)
        distances = np.linalg.norm(limbs[some, :, None] - recorded[:, None], axis=-1)
        medians = np.median(distances, axis=0)
        if not motion.bodies:
            return float(medians.min(axis=1).max())
        stems = [name_stem(self._robot.body_names[limb]) for limb in self.limbs]
        is_same = np.equal.outer(stems, list(map(name_stem, motion.bodies)))
        return float(medians[is_same].max(initial=0))


class _Resampler:
    """Interpolates a motion's frames at the times of the policy's steps."""

    def __init__(self, frames: int, fps: float | None, step_seconds: float) -> None:
        stride = round(fps * step_seconds, 9) if fps else 1
        self.count = int((frames - 1) / max(stride, 1e-9) + 1e-9) + 1
        if not 1 < self.count <= limits.MOTION_FRAMES:
            raise LimitError(
                f"The motion lasts {self.count - 1:,} steps; it may last from 1 to "
                f"{limits.MOTION_FRAMES:,}."
            )
        places = np.arange(self.count) * stride
        self._before = np.minimum(places.astype(int), frames - 1)
        self._after, self._shares = np.minimum(self._before + 1, frames - 1), places - self._before

    def linear(self, values: Array, steps: slice = slice(None)) -> Array:
        """Returns the values interpolated along straight lines, at all steps or at some."""
        before, after = values[self._before[steps]], values[self._after[steps]]
        return np.asarray(before + (self._shares[steps] * (after - before).T).T)

    def spherical(self, quaternions: Array) -> Array:
        """Returns the quaternions interpolated along the shortest rotations."""
        before = quaternions[self._before]
        turns = _rotation_vectors(before, quaternions[self._after]) * self._shares[:, None] / 2
        half_angles = np.linalg.norm(turns, axis=1, keepdims=True)
        partial_turns = np.hstack([np.cos(half_angles), turns * np.sinc(half_angles / np.pi)])
        return rotations.quaternion_product(partial_turns, before)


def _rotation_vectors(before: Array, after: Array) -> Array:
    """Returns the axis times the angle of each shortest rotation, in the world's frame."""
    turns = rotations.quaternion_product(after, rotations.conjugate(before))
    turns *= np.where(turns[:, :1] < 0, -1, 1)
    half_angles = np.arctan2(np.linalg.norm(turns[:, 1:], axis=1), turns[:, 0])[:, None]
    return np.asarray(2 * turns[:, 1:] / np.sinc(half_angles / np.pi))


def _turned_so_far(quaternions: Array) -> Array:
    """Returns the sums of the rotation vectors from frame to frame, whose rate is the spin."""
    turns = _rotation_vectors(quaternions[:-1], quaternions[1:])
    return np.vstack([np.zeros(3), np.cumsum(turns, axis=0)])


def _last_links(model: mujoco.MjModel, joints: Array) -> list[int]:
    """Returns the bodies of those of the joints that carry none of the others."""
    bodies, carriers = set(model.jnt_bodyid[joints].tolist()), set()
    for body in bodies:
        while body := int(model.body_parentid[body]):
            carriers.add(body)
    return sorted(bodies - carriers)


def _scene_names(recorded: Sequence[str], names: Sequence[str], noun: str) -> list[str]:
    """Returns the scene's names for those in a file, which may have another prefix or suffix."""
    by_stem = {name_stem(name): name for name in names}
    for name in recorded:
        if name not in names and name_stem(name) not in by_stem:
            advice = suggest(name, filter(None, names))
            raise SetupError(f"The scene lacks the motion's {noun} {name!r:.60}; {advice}")
    return [name if name in names else by_stem[name_stem(name)] for name in recorded]
