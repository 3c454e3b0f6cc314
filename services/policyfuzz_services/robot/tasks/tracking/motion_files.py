"""Reads a reference motion from an ONNX file, an `.npz` or a CSV, and refuses a misread one."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe, size_limit_error
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.motion_csv import read_table
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec, QuaternionOrder

TIME_INPUT = "time_step"
"""The input of a tracking policy's graph that selects a frame of its motion."""
_LARGEST_BYTES = limits.MODEL_BYTES
# A base's position and quaternion, which come before the joints in MuJoCo's `qpos`.
_POSE_SIZE, _VELOCITY_SIZE = 7, 6
_USED_ARRAYS = {
    *("fps", "joint_names", "dof_names", "body_names", "joint_pos", "joint_vel", "qpos"),
    *("body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w", "object_pos_w"),
    *("root_pos", "root_rot", "dof_pos"),
}
_HIGHEST_BASE = 10.0
# Differences between mean cosines of the base's tilt: of a doubt, and of a motion on its head.
_MORE_UPRIGHT, _OVERTURNED = 0.25, 1.5


def read_motion(path: Path, spec: MotionSpec) -> Motion:
    """Returns the motion in a file, whose suffix tells its format."""
    if not path.is_file():
        raise SetupError(f"There is no motion file {path}.")
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise SetupError(
            f"{path} is no .npz, .csv or .onnx file. A pickle is not opened, since it can run "
            "code; save its fps, root_pos, root_rot and dof_pos with numpy.savez."
        )
    with _naming(path):
        motion = _READERS[suffix](path, spec)
        _refuse_other_units(motion)
        return motion.between(*spec.between) if spec.between else motion


def lacks_rate(path: Path) -> bool:
    """Whether a motion's file is a CSV without a column for the time in seconds."""
    if not path.is_file() or _READERS.get(path.suffix.lower()) is not _read_csv:
        return False
    with _naming(path):
        return read_table(path).fps is None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Refuses a file that is too large or a pointer, and names it in any error of the block."""
    try:
        _refuse_large(path.stat().st_size, "It is")
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise SetupError("Only its Git LFS pointer is here; run `git lfs pull`.")
        yield
    except SetupError as error:
        raise type(error)(f"{path}: {error}") from error
    except (OSError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise SetupError(f"{path} holds no motion ({describe(error):.200}).") from error


def _read_onnx(path: Path, spec: MotionSpec) -> Motion:
    """Returns the motion that a tracking policy's graph gives for its `time_step`."""
    # Late, since most commands need no ONNX library.
    import onnx
    from google.protobuf.message import DecodeError

    from policyfuzz_services.robot.importers.onnx_metadata import read_metadata
    from policyfuzz_services.robot.importers.onnx_motion import tabulate_motion

    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise SetupError(f"It is damaged, or is no ONNX file ({describe(error):.100}).") from error
    if not (arrays := tabulate_motion(model)):
        raise SetupError(
            "It holds no motion; name an .npz or a CSV as robot.motion.file, or with init's "
            "--motion."
        )
    record = read_metadata({entry.key: entry.value for entry in model.metadata_props})
    if record.joints:
        arrays["joint_names"] = np.array(record.joints.value)
    if record.bodies and "body_pos_w" in arrays:
        arrays["body_names"] = np.array(record.bodies.value)
    anchor = record.anchor.value if record.anchor else None
    return replace(_from_arrays(arrays, spec), anchor=anchor)


def _read_npz(path: Path, spec: MotionSpec) -> Motion:
    """Returns the motion in NumPy's archive."""
    return _from_arrays(read_arrays(path, _USED_ARRAYS.__contains__), spec)


def read_arrays(path: Path, is_used: Callable[[str], object]) -> dict[str, Array]:
    """Returns the arrays of an `.npz` that are used, by name. The others may be pickled."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            _refuse_large(sum(member.file_size for member in archive.infolist()), "It unpacks to")
            for member in archive.namelist():
                if not is_used(name := member.removesuffix(".npy")):
                    continue
                try:
                    with archive.open(member) as file:
                        arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
                except ValueError as error:
                    raise SetupError(
                        f"Its {name} is damaged, or is pickled, which could run code; save it as "
                        "a plain array of numbers or text."
                    ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SetupError(f"It is damaged, or is no .npz file ({describe(error):.100}).") from error
    return arrays


def _read_csv(path: Path, spec: MotionSpec) -> Motion:
    """Returns the motion in rows of the base's position, its quaternion and the joints' angles."""
    table = read_table(path)
    if not (fps := spec.fps or table.fps):
        raise SetupError(
            "It does not say how fast it plays; give robot.motion.fps, which is 30 for LAFAN1."
        )
    if spec.quaternion and table.quaternion and spec.quaternion != table.quaternion:
        raise SetupError(f"Its header has {table.quaternion}; delete robot.motion.quaternion.")
    positions, quaternions, angles = np.split(table.values, [3, _POSE_SIZE], axis=1)
    quaternions, order = _with_w_first(quaternions, spec.quaternion or table.quaternion, "xyzw")
    return Motion(
        fps=fps,
        joint_angles=angles,
        base_positions=positions,
        base_quaternions=quaternions,
        quaternion_order=order,
        joints=table.joints,
        is_in_scene_order=True,
    )


_READERS = {".onnx": _read_onnx, ".npz": _read_npz, ".csv": _read_csv, ".txt": _read_csv}


def _from_arrays(arrays: Mapping[str, Array], spec: MotionSpec) -> Motion:
    """Returns the motion in arrays that are named as by BeyondMimic, mjlab, holosoma or GMR."""
    if "object_pos_w" in arrays:
        raise SetupError("It moves an object too, and only a robot's own motion can be followed.")
    fps = spec.fps or (float(arrays["fps"].item()) if "fps" in arrays else None)
    joints = _names(arrays, "joint_names") or _names(arrays, "dof_names")
    if arrays.keys() >= {"joint_pos", "body_pos_w", "body_quat_w"}:
        return _from_body_poses(arrays, spec.quaternion, fps, joints)
    if arrays.keys() >= {"joint_pos", "ref_pos_xyz", "ref_quat_xyzw"}:
        return Motion(
            fps=fps,
            joint_angles=arrays["joint_pos"],
            joint_velocities=arrays.get("joint_vel"),
            base_positions=arrays["ref_pos_xyz"],
            base_quaternions=np.roll(arrays["ref_quat_xyzw"], 1, axis=-1),
            joints=joints,
            poses_anchor=True,
            quaternion_order="xyzw",
        )
    if arrays.keys() >= {"root_pos", "root_rot", "dof_pos"}:
        positions, angles = arrays["root_pos"], arrays["dof_pos"]
        quaternions, order = _with_w_first(arrays["root_rot"], spec.quaternion, "xyzw")
    elif "qpos" in arrays:
        positions, quaternions, angles = np.split(arrays["qpos"], [3, _POSE_SIZE], axis=1)
        quaternions, order = _with_w_first(quaternions, spec.quaternion, "wxyz")
    else:
        raise SetupError(
            "It should have the arrays joint_pos, body_pos_w and body_quat_w; or root_pos, "
            "root_rot and dof_pos; or qpos."
        )
    if fps is None:
        raise SetupError("It does not say how fast it plays; give robot.motion.fps.")
    return Motion(
        fps=fps,
        joint_angles=angles,
        base_positions=positions,
        base_quaternions=quaternions,
        quaternion_order=order,
        joints=joints,
        is_in_scene_order=True,
    )


def _from_body_poses(
    arrays: Mapping[str, Array], order: QuaternionOrder | None, fps: float | None, joints: list[str]
) -> Motion:
    """Returns a motion that has the poses of its bodies. The first but the world is the base."""
    angles, velocities = arrays["joint_pos"], arrays.get("joint_vel")
    bodies = _names(arrays, "body_names")
    first = int(bodies[:1] == ["world"])
    positions, quaternions = (arrays[name][:, first:] for name in ("body_pos_w", "body_quat_w"))
    linear, angular = (
        arrays[name][:, first] if name in arrays else None
        for name in ("body_lin_vel_w", "body_ang_vel_w")
    )
    if joints and angles.shape[1] == len(joints) + _POSE_SIZE:
        # holosoma keeps all of `qpos` and `qvel`, and a body's velocity is its centre of mass's.
        angles, linear = angles[:, _POSE_SIZE:], None
        velocities = None if velocities is None else velocities[:, _VELOCITY_SIZE:]
    quaternions, order = _with_w_first(quaternions, order, "wxyz")
    return Motion(
        fps=fps,
        joint_angles=angles,
        joint_velocities=velocities,
        base_positions=positions[:, 0],
        base_quaternions=quaternions[:, 0],
        base_linear_velocities=linear,
        base_angular_velocities=angular,
        body_positions=positions,
        body_quaternions=quaternions,
        quaternion_order=order,
        joints=joints,
        bodies=bodies[first:],
    )


def _names(arrays: Mapping[str, Array], key: str) -> list[str]:
    """Returns an array of names as a list, which is empty if there is no such array."""
    return list(arrays[key].astype(str).ravel().tolist()) if key in arrays else []


def _with_w_first(
    quaternions: Array, stated: QuaternionOrder | None, usual: QuaternionOrder
) -> tuple[Array, QuaternionOrder]:
    """Returns quaternions as w, x, y, z, and their order in the file: `stated`, or else `usual`.

    It refuses an order in which the base is clearly less upright than in the other. A stated one is
    refused only if it has the robot upside down.
    """
    if quaternions.shape[-1:] != (4,) or not quaternions.size:
        raise SetupError(f"Its quaternions have the shape {quaternions.shape}.")
    readings: dict[QuaternionOrder, Array] = {
        "wxyz": quaternions,
        "xyzw": np.roll(quaternions, 1, axis=-1),
    }
    order, other = sorted(readings, key=lambda name: name != (stated or usual))

    def uprightness(name: QuaternionOrder) -> float:
        """Returns the mean cosine of the base's tilt, if the quaternions have this order."""
        _, x, y, _ = readings[name].reshape(len(quaternions), -1)[:, :4].T
        return float(np.mean(1 - 2 * (x**2 + y**2)))

    is_unit = np.allclose(np.linalg.norm(quaternions, axis=-1), 1, atol=0.01)
    gain = uprightness(other) - uprightness(order)
    if is_unit and gain > (_OVERTURNED if stated else _MORE_UPRIGHT):
        raise SetupError(
            f"Read as {order}, its quaternions lay the robot on its side or head, and as {other} "
            "they do so less; give the right order as robot.motion.quaternion."
        )
    return readings[order], order


def _refuse_other_units(motion: Motion) -> None:
    """Refuses a motion whose numbers cannot be radians and metres."""
    # A wheel passes a full turn too, but not in the first frame, nor on most of the joints.
    is_past_turn = np.abs(motion.joint_angles) > 2 * np.pi
    if is_past_turn[0].any() or is_past_turn.any(axis=0).mean() > 0.5:
        raise SetupError(
            f"Its joints reach {np.abs(motion.joint_angles).max():.3g}, so they seem to be in "
            "degrees; convert them to radians."
        )
    if (height := np.median(motion.base_positions[:, 2])) > _HIGHEST_BASE:
        raise SetupError(f"Its base is at a height of {height:.3g}; convert it to metres.")


def _refuse_large(size: int, subject: str) -> None:
    """Raises `LimitError` if a motion's file has too many bytes."""
    if size > _LARGEST_BYTES:
        raise size_limit_error(subject, size, _LARGEST_BYTES)
