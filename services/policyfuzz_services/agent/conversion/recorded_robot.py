"""Fills in a robot's keys from a policy's ONNX metadata, and finds where the two contradict."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord
from policyfuzz_services.agent.conversion.recorded_terms import (
    Difference,
    agree,
    left_open,
    term_differences,
    with_recorded_terms,
)
from policyfuzz_services.agent.conversion.target import Describe, Target
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import (
    OBSERVATION_GUESSED,
    RECORD_APPLIED,
    RECORD_CONTRADICTED,
    RECORD_NOT_CHECKED,
)
from policyfuzz_services.domain.robot import ROBOT, RobotInfo, RobotSpec
from policyfuzz_services.domain.spec import EnvironmentSpec

# With these a scene can be described before anything is known about the policy.
_BARE = {"kp": 0, "kd": 0, "default_pose": 0, "action_scale": 1, "observation": ["gravity"]}


def with_recorded_robot(
    robot: RobotSpec, record: RobotRecord, actions: int | None, describe: Describe, source: str
) -> tuple[RobotSpec, list[Notice]]:
    """What the campaign file states wins. `actions` is the size of the graph's action."""
    own = {key: getattr(robot, key) for key in ("stored_scene", "timestep", "joints")}
    bare = EnvironmentSpec(name=ROBOT, robot=RobotSpec.model_validate(_BARE | own))
    # A file that cannot run without the metadata should be refused for what is wrong with it.
    is_complete = robot.action_scale and robot.observation
    info = Target(bare, describe).info if is_complete else describe(bare)
    if not (info and info.robot):
        return robot, []
    joints, unset = info.robot.joints, dict[str, Any]()
    ordered = _in_recorded_order(joints, record)
    if not robot.joints and len(ordered) == (actions or len(joints)):
        unset["joints"] = joints = ordered
    for key, entry in record.numbers.items():
        if not getattr(robot, key) and (values := _for_joints(entry.value, joints, record)):
            unset[key] = values
    if record.action_clip and not robot.action_clip:
        unset["action_clip"] = record.action_clip.value
    if record.step_seconds and not robot.decimation:
        unset["decimation"] = max(1, round(record.step_seconds.value / info.robot.timestep))
    checked = RobotSpec.parse(unset, source)
    filled = robot.replace(**{key: getattr(checked, key) for key in unset})
    filled = with_recorded_terms(filled, record, source)
    changed = [f"robot.{key}" for key, value in filled if value != getattr(robot, key)]
    notices = [RECORD_APPLIED(record=source, settings=changed)] if changed else []
    if record.terms and not robot.observation and (missing := left_open(record)):
        terms, both = record.terms.value, ", nor ".join(missing)
        notices.append(OBSERVATION_GUESSED(record=source, terms=terms, missing=both))
    return filled, notices


def contradictions(target: Target, record: RobotRecord, source: str) -> list[Notice]:
    if not target.robot:
        unchecked = RECORD_NOT_CHECKED(record=source, env=target.env.name)
        return [unchecked] if record.describes_robot else []
    if not record.describes_robot or not (target.info and target.info.robot):
        return []
    differences = [
        *_differences(target.robot, target.info.robot, record),
        *term_differences(target.robot, record),
    ]
    return [
        RECORD_CONTRADICTED(
            record=source, key=key, recorded=_shown(recorded), setting=setting, given=_shown(given)
        )
        for key, recorded, setting, given in differences
    ]


def _differences(robot: RobotSpec, info: RobotInfo, record: RobotRecord) -> Iterator[Difference]:
    order = record.driven or record.joints
    if order and _in_recorded_order(info.joints, record) != info.joints:
        yield Difference(order.key, order.value, "robot.joints", info.joints)
    for term in robot.observation:
        if record.joints and term.joints:
            places = {_stem(name): place for place, name in enumerate(record.joints.value)}
            own = [places[stem] for stem in map(_stem, term.joints) if stem in places]
            if own != sorted(own):
                setting = f"the joints of {term.label} in robot.observation"
                yield Difference(record.joints.key, record.joints.value, setting, term.joints)
    for key, entry in record.numbers.items():
        due = _for_joints(entry.value, info.joints, record) or entry.value
        if not (given := getattr(robot, key)):
            yield Difference(entry.key, due, f"robot.{key}", "left to the scene")
        elif not agree(due, given):
            yield Difference(entry.key, due, f"robot.{key}", given)
        elif key == "default_pose" and not agree(due, robot.action_offset or given):
            yield Difference(entry.key, due, "robot.action_offset", robot.action_offset)
    if (clip := record.action_clip) and not agree([-clip.value, clip.value], robot.action_clip):
        yield Difference(clip.key, clip.value, "robot.action_clip", robot.action_clip or "unset")
    seconds = info.decimation * info.timestep
    if (period := record.step_seconds) and not np.isclose(seconds, period.value, 0.01):
        yield Difference(period.key, period.value, "robot.decimation times the timestep", seconds)


def _stem(joint: str) -> str:
    """The same for one joint as a URDF, an MJCF file and mjlab's scene name it."""
    return joint.rpartition("/")[2].lower().removesuffix("_joint")


def _in_recorded_order(joints: Sequence[str], record: RobotRecord) -> list[str]:
    """Returns those of the scene's `joints` that the record names, in the policy's order."""
    order, by_stem = record.driven or record.joints, {_stem(joint): joint for joint in joints}
    return [by_stem[stem] for stem in map(_stem, order.value if order else ()) if stem in by_stem]


def _for_joints(values: list[float], joints: Sequence[str], record: RobotRecord) -> list[float]:
    """Returns one number, or one for each of `joints`; none if it is unknown which are theirs."""
    stems = list(map(_stem, joints))
    lists = [entry.value for entry in (record.joints, record.driven) if entry]
    # A list of all joints may be longer than that of the gains, which only motors have.
    for names in (*lists, _in_recorded_order(joints, record)):
        by_stem = dict(zip(map(_stem, names), values, strict=False))
        if len(names) == len(values) and by_stem.keys() >= set(stems):
            return [by_stem[stem] for stem in stems]
    return values if len(values) in (1, len(joints)) else []


def _shown(value: Any) -> str:
    if not isinstance(value, list):
        return f"{value:g}" if isinstance(value, float) else str(value)
    parts = list(map(_shown, value))
    return parts[0] if len(set(parts)) == 1 else f"[{', '.join(parts)}]"
