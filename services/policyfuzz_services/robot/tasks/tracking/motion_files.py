"""Reads a reference motion from an ONNX file, an `.npz` or a CSV."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec

TIME_INPUT = "time_step"
_NEEDED = ("joint_pos", "body_pos_w", "body_quat_w")
_OPTIONAL = ("joint_vel", "body_lin_vel_w", "body_ang_vel_w")


def read_motion(path: Path, spec: MotionSpec) -> Motion:
    """Returns the motion in a file, whose suffix tells its format."""
    if not path.is_file():
        raise SetupError(f"There is no motion file {path}.")
    try:
        if path.suffix.lower() == ".onnx":
            return _read_onnx(path, spec)
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                return _from_arrays(dict(arrays), spec)
        return _read_csv(path, spec)
    except SetupError as error:
        raise type(error)(f"{path}: {error}") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} holds no motion ({describe(error):.200}).") from error


def _read_onnx(path: Path, spec: MotionSpec) -> Motion:
    """Tabulates the motion that a tracking policy's graph returns for each `time_step`."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    inputs = {i.name: np.zeros([1, *i.shape[1:]], np.float32) for i in session.get_inputs()}
    names = [output.name for output in session.get_outputs() if output.name in _NEEDED + _OPTIONAL]
    if TIME_INPUT not in inputs or not names:
        raise SetupError("It holds no motion; name an .npz or a CSV as robot.motion.file.")

    def frame(step: int) -> list[Array]:
        """Returns the reference at one step."""
        inputs[TIME_INPUT][:] = step
        return list(session.run(names, inputs))

    last, frames = frame(limits.MOTION_FRAMES), [frame(0)]
    while not all(map(np.array_equal, frames[-1], last)):
        frames.append(frame(len(frames)))
    arrays = dict(zip(names, map(np.concatenate, zip(*frames, strict=True)), strict=True))
    metadata = session.get_modelmeta().custom_metadata_map
    for key in {"joint_names", "body_names"} & metadata.keys():
        arrays[key] = np.array(metadata[key].split(","))
    return replace(_from_arrays(arrays, spec), anchor=metadata.get("anchor_body_name"))


def _from_arrays(arrays: Arrays, spec: MotionSpec) -> Motion:
    """Returns the motion in arrays that have BeyondMimic's names. The first body is the base."""
    if missing := [name for name in _NEEDED if name not in arrays]:
        raise SetupError(f"It lacks {', '.join(missing)}.")
    quaternions = arrays["body_quat_w"]
    if spec.quaternion == "xyzw":
        quaternions = np.roll(quaternions, 1, axis=-1)
    linear, angular = (arrays[name][:, 0] if name in arrays else None for name in _OPTIONAL[1:])
    return Motion(
        fps=spec.fps or (float(arrays["fps"].item()) if "fps" in arrays else None),
        joint_angles=arrays["joint_pos"],
        joint_velocities=arrays.get("joint_vel"),
        base_positions=arrays["body_pos_w"][:, 0],
        base_quaternions=quaternions[:, 0],
        base_linear_velocities=linear,
        base_angular_velocities=angular,
        body_positions=arrays["body_pos_w"],
        body_quaternions=quaternions,
        joints=arrays.get("joint_names", np.array([])).tolist(),
        bodies=arrays.get("body_names", np.array([])).tolist(),
    )


def _read_csv(path: Path, spec: MotionSpec) -> Motion:
    """Reads rows of the base's position, its quaternion, and the joints' angles."""
    if not spec.fps:
        raise SetupError("A CSV does not say how fast it plays; give robot.motion.fps.")
    table = np.loadtxt(path, delimiter=",", ndmin=2, encoding="utf-8-sig")
    quaternions = table[:, 3:7] if spec.quaternion == "wxyz" else np.roll(table[:, 3:7], 1, axis=1)
    return Motion(
        fps=spec.fps,
        joint_angles=table[:, 7:],
        base_positions=table[:, :3],
        base_quaternions=quaternions,
    )
