"""Checks the motion that a tracking policy holds against the one that its set-up follows."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure
from policyfuzz_services.agent.conversion.pipeline_builder import FRAME_TERM
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.notices import MOTION_DIFFERS
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT, read_motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.terms.spec import ObservationGroup
from policyfuzz_services.robot.values import name_stem

MOTION_KEY = "motion"
"""The entry of a policy's `ignore` that lets it follow another motion than its own."""
# Exporters resample a motion, which may add or drop a frame at its end.
_FRAME_TOLERANCE, _ANGLE_TOLERANCE = 3, 0.02


def holds_motion(graph: GraphStructure) -> bool:
    """Whether a graph returns a reference motion for its time input."""
    return TIME_INPUT in graph.inputs and "joint_pos" in graph.outputs


def check_motion(path: Path, target: TargetEnvironment, ignored: list[str]) -> list[Notice]:
    """Returns a notice if the graph in `path` holds another motion than the target follows.

    A robot that follows no motion is refused.
    """
    if not (robot := target.robot) or MOTION_KEY in ignored:
        return []
    if robot.task_name != "tracking":
        raise SetupError(
            f"{path} follows a recorded motion, but the set-up has none; write `task: tracking` "
            f"under env.robot, or let `policyfuzz init {path.name} --scene SCENE` write the file."
        )
    spec = robot.motion
    if not (spec and spec.stored and target.info and target.info.robot):
        return []
    try:
        own = read_motion(path, MotionSpec() if spec.file else spec)
    except SetupError:
        # A graph that returns only part of a motion is the usual reason for naming a file.
        if spec.file:
            return []
        raise
    if _is_stored(own, spec):
        return []
    difference = "the set-up's motion is another policy's"
    if spec.file:
        difference = f"{Path(spec.file).name} has moved or changed, and cannot be compared with it"
        with suppress(SetupError):
            if _is_stored(followed := read_motion(Path(spec.file), spec), spec):
                difference = _difference(own, followed, spec, target.info.robot)
    return [MOTION_DIFFERS(policy=path.name, difference=difference)] if difference else []


def with_time_group(robot: RobotSpec) -> RobotSpec:
    """Returns the robot with an observation group that gives the time input the motion's frame."""
    if not robot.groups or TIME_INPUT in robot.groups:
        return robot
    groups = {name or OBSERVATION: group for name, group in robot.groups.items()}
    groups[TIME_INPUT] = ObservationGroup.model_validate([FRAME_TERM])
    plain = ("observation", "history", "history_order", "history_start")
    defaults = {key: RobotSpec.model_fields[key].default for key in plain}
    return robot.replace(observation_groups=groups, **defaults)


def _is_stored(motion: Motion, spec: MotionSpec) -> bool:
    """Whether a motion is the very one that the set-up has stored."""
    return hashlib.sha256(motion.to_bytes()).hexdigest() == spec.stored


def _difference(own: Motion, followed: Motion, spec: MotionSpec, robot: RobotInfo) -> str:
    """Returns words for how two motions differ in length or joint angles; none if they agree."""
    file, angles = Path(spec.file or "").name, followed.joint_angles
    stride = followed.fps * robot.decimation * robot.timestep if followed.fps else 1
    steps, own_steps = round((len(angles) - 1) / stride) + 1, len(own.joint_angles)
    if abs(steps - own_steps) > _FRAME_TOLERANCE:
        return f"it has {own_steps} frames, and {file} has {steps} at the policy's rate"
    own_columns = dict(
        zip(map(name_stem, own.joints or robot.joints), own.joint_angles.T, strict=False)
    )
    frames, errors = np.arange(min(steps, own_steps)), {}
    unnamed = robot.joints
    if followed.is_in_scene_order:
        unnamed = [name for _, name in sorted(zip(robot.joint_ids, robot.joints, strict=True))]
    for name, column in zip(spec.joints or followed.joints or unnamed, angles.T, strict=False):
        if name_stem(name) in own_columns:
            resampled = np.interp(frames * stride, np.arange(len(column)), column)
            gaps = resampled - own_columns[name_stem(name)][frames]
            errors[name] = float(np.sqrt(np.mean(gaps**2)))
    if not errors:
        return f"it shares no joint's name with {file}"
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= _ANGLE_TOLERANCE:
        return ""
    return f"{worst} differs from {file} by {errors[worst]:.2f} rad (root mean square)"
