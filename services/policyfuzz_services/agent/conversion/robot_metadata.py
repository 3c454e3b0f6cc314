"""Applies a policy's ONNX metadata to its robot, and gives notices about how the two agree."""

from typing import Any

from policyfuzz_services.agent import notices
from policyfuzz_services.agent.conversion.target_environment import (
    MINIMAL_ROBOT,
    Describe,
    TargetEnvironment,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.importers import onnx_settings, onnx_terms
from policyfuzz_services.robot.importers.onnx_differences import find_differences
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.spec import ROBOT, RobotSpec

# The keys that decide whether a scene loads, which joints have motors, and how long a step is.
_LOADING_KEYS = {"stored_scene", "timestep", "base", "floor", "joints", "object"}


def fill_robot(
    robot: RobotSpec, record: RobotRecord, actions: int | None, describe: Describe, source: str
) -> tuple[RobotSpec, list[Notice]]:
    """Returns the robot with its unset keys filled in from the metadata, and notices about that.

    What the campaign file states wins. `actions` is the size of the graph's action, and `source`
    names the metadata in notices.
    """
    keys: dict[str, Any] = MINIMAL_ROBOT | robot.model_dump(include=_LOADING_KEYS)
    keys["actions"] = [{"term": "position", "joints": term.joints} for term in robot.actions]
    if robot.task_name == "manipulation":
        keys["task"] = robot.task_name
    bare = EnvironmentSpec(name=ROBOT, robot=RobotSpec.model_validate(keys))
    # A file that cannot run without the metadata should be refused for what is wrong with it.
    is_complete = robot.action_scale and robot.groups
    info = TargetEnvironment(bare, describe).info if is_complete else describe(bare)
    if not (info and info.robot):
        return robot, []
    filled, joints = robot, info.robot.joints
    ordered = onnx_settings.joints_in_recorded_order(joints, record)
    if not robot.joints and len(ordered) == (actions or len(joints)):
        filled, joints = robot.replace(joints=ordered), ordered
    filled = onnx_settings.fill_keys(filled, record, joints, info.robot.timestep, source)
    changed = [f"robot.{key}" for key, value in filled if value != getattr(robot, key)]
    found = [notices.RECORD_APPLIED(record=source, settings=changed)] if changed else []
    if record.terms and not robot.groups:
        terms = onnx_terms.recorded_terms(record, joints)
        if missing := ", nor ".join(onnx_terms.unrecorded_details(record, terms).values()):
            names = record.terms.value
            found.append(notices.OBSERVATION_GUESSED(record=source, terms=names, missing=missing))
    return filled, found


def check_robot(target: TargetEnvironment, record: RobotRecord, source: str) -> list[Notice]:
    """Returns a notice for each key of the target robot that contradicts the policy's metadata."""
    if not record.describes_robot:
        return []
    if not target.robot:
        return [notices.RECORD_NOT_CHECKED(record=source, env=target.env.name)]
    if not (target.info and target.info.robot):
        return []
    return [
        notices.RECORD_CONTRADICTED(
            record=source, setting=setting, key=key, recorded=_format(value), given=_format(given)
        )
        for key, value, setting, given in find_differences(target.robot, target.info.robot, record)
    ]


def _format(value: Any) -> str:
    """Formats a value or list for a notice. A list of equal values is shown as one value."""
    if not isinstance(value, list):
        return f"{value:g}" if isinstance(value, float) else str(value)
    parts = list(map(_format, value))
    return parts[0] if len(set(parts)) == 1 else f"[{', '.join(parts)}]"
