"""The encoders and the IMU of Gymnasium's own MuJoCo tasks, whose observations have names."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain import sensors
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.physics.mujoco_model import select_single_axis_joints
from policyfuzz_services.robot import rotations

# A base that moves in a plane has one angle, which turns about one of an IMU's axes.
_PLANAR_ANGLES = {"torso pitch": "pitch", "front angle": "yaw"}
_BASE_QUANTITIES = {
    sensors.ORIENTATION: ("torso pitch", "torso quaternion", "front angle"),
    sensors.ANGULAR_VELOCITY: (
        "torso pitch rate",
        "torso angular velocity",
        "front angular velocity",
    ),
    sensors.LINEAR_VELOCITY: (
        *("forward velocity", "vertical velocity", "torso velocity", "x velocity", "y velocity"),
    ),
    sensors.POSITION: ("torso height",),
}


class TaskSensors(sensors.Sensors):
    """The sensors of a task. Its motors take torques, so an error changes only the observation."""

    def __init__(self, model: Any, names: Sequence[str], size: int) -> None:
        """Reads the layout from the `names` of the first of the observation's `size` elements."""
        self._model, self._names, self.joint_count = model, list(names), model.njnt
        groups = defaultdict(list, {sensors.MEASURED: list(range(size))})
        for column, name in enumerate(names):
            groups[_quantity(name)].append(column)
        groups.pop("", None)
        self.groups = dict(groups)
        self._angles = groups[sensors.JOINT_ANGLES]
        self._sines, self._cosines = (self._ending_in(word) for word in (" sine", " cosine"))
        # Each task lists its hinges in the model's order, after any that turn its base.
        hinges = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value)
        self._joints = hinges[len(hinges) - len(self._angles or self._sines) :]

    def scales(self, elements: Array) -> Array:
        is_quaternion = np.isin(elements, self._starting_with("torso quaternion"))
        return np.where(is_quaternion, sensors.QUATERNION_PER_RADIAN, 1.0)

    def encoders(self, only: Only) -> list[int]:
        if not only:
            return list(self._joints.tolist())
        joints = select_single_axis_joints(self._model, only, np.arange(self._model.nu))
        for joint in np.setdiff1d(joints, self._joints).tolist():
            name = self._model.joint(joint).name
            raise SetupError(f"The observation shows no angle that an encoder on {name!r} gives.")
        return joints

    def check_imu(self, axes: Collection[str]) -> None:
        if self._starting_with("torso quaternion"):
            return
        planar = [axis for name, axis in _PLANAR_ANGLES.items() if name in self._names]
        if not planar:
            raise SetupError("This task's base is fixed, and the policy sees no IMU.")
        if list(axes) != planar:
            raise SetupError(f"This robot moves in a plane, so give only `{planar[0]}`.")

    def show_offsets(self, observations: Arrays, offsets: Array) -> Arrays:
        values, offsets = observations[OBSERVATION].copy(), offsets[:, self._joints]
        if self._angles:
            values[:, self._angles] += offsets
        else:
            sines, cosines = values[:, self._sines], values[:, self._cosines]
            values[:, self._sines] = sines * np.cos(offsets) + cosines * np.sin(offsets)
            values[:, self._cosines] = cosines * np.cos(offsets) - sines * np.sin(offsets)
        return observations | {OBSERVATION: values}

    def show_tilt(self, observations: Arrays, angles: Array) -> Arrays:
        values = observations[OBSERVATION].copy()
        for name, axis in _PLANAR_ANGLES.items():
            if name in self._names:
                values[:, self._names.index(name)] += angles[:, sensors.IMU_AXES.index(axis)]
        if attitude := self._starting_with("torso quaternion"):
            turns, spin = rotations.euler_quaternions(*angles.T), self._starting_with("torso ang")
            values[:, attitude] = rotations.quaternion_product(values[:, attitude], turns)
            values[:, spin] = rotations.in_frame(turns, values[:, spin])
        return observations | {OBSERVATION: values}

    def _starting_with(self, words: str) -> list[int]:
        """Returns the elements whose names start with these words."""
        return [column for column, name in enumerate(self._names) if name.startswith(words)]

    def _ending_in(self, words: str) -> list[int]:
        """Returns the elements whose names end in these words."""
        return [column for column, name in enumerate(self._names) if name.endswith(words)]


def _quantity(name: str) -> str:
    """Returns the group of the element with this name; an empty string if it has none."""
    stem = name[:-2] if name[-2:] in (" w", " x", " y", " z") else name
    for group, stems in _BASE_QUANTITIES.items():
        if stem in stems:
            return group
    if name.endswith(" angle"):
        return sensors.JOINT_ANGLES
    is_joint_speed = name.endswith(" velocity") and name != "cart velocity"
    return sensors.JOINT_VELOCITIES if is_joint_speed else ""
