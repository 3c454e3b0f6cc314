"""Finds the keys of a robot that contradict its policy's ONNX metadata."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.robot.importers import onnx_settings, onnx_terms
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.importers.onnx_terms import RecordedTerm
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT
from policyfuzz_services.robot.terms.spec import ObservationGroup, Term
from policyfuzz_services.robot.values import PerJoint, match_names, name_stem, per_joint

# The exporters write three decimals, and people who copy a value often keep three digits.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 5.1e-4, 0.01
# Unitree's deployment files keep one or two decimals, as in 0.07 for 0.075.
_ROUNDING_SHARE = 0.08
_COMPARED_PARAMETERS = {
    "names": list(SPEED_COMMANDS),
    "order": ["sin", "cos"],
    "period": None,
    "ahead": [0],
    "age": 0,
}


class Difference(NamedTuple):
    """A metadata key whose recorded value differs from the robot's given setting."""

    key: str
    recorded: Any
    setting: str
    given: Any


def find_differences(robot: RobotSpec, info: RobotInfo, record: RobotRecord) -> list[Difference]:
    """Returns each way in which a loaded robot contradicts the record."""
    differences = [*_order_differences(robot, info, record)]
    differences += _control_differences(robot, info, record)
    groups = [group for name, group in robot.groups.items() if name != TIME_INPUT]
    if len(groups) == 1:
        differences += _observation_differences(groups[0], info, record)
    anchor = robot.motion and robot.motion.anchor
    if record.anchor and anchor and name_stem(anchor) != name_stem(record.anchor.value):
        differences.append(
            Difference(record.anchor.key, record.anchor.value, "robot.motion.anchor", anchor)
        )
    return differences


def _are_close(recorded: Any, given: Any) -> bool:
    """Whether two lists of numbers differ by rounding at most. One number stands for all."""
    if len(recorded) != len(given) and not (
        recorded and given and 1 in (len(recorded), len(given))
    ):
        return False
    gaps = np.abs(np.subtract(given, recorded))
    is_close = np.isclose(given, recorded, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
    for decimals in (1, 2):
        is_near = gaps <= 0.5 * 10.0**-decimals + _ABSOLUTE_TOLERANCE
        is_rounded = is_near & (np.round(given, decimals) == given)
        is_close |= is_rounded & (gaps <= _ROUNDING_SHARE * np.abs(recorded))
    return bool(is_close.all())


def _order_differences(
    robot: RobotSpec, info: RobotInfo, record: RobotRecord
) -> Iterator[Difference]:
    """Yields each list of joints that is not in the recorded order."""
    order = record.driven or record.joints
    if order and onnx_settings.joints_in_recorded_order(info.joints, record) != info.joints:
        yield Difference(order.key, order.value, "robot.joints", info.joints)
    if not record.joints:
        return
    positions = {name_stem(name): index for index, name in enumerate(record.joints.value)}
    for term in robot.terms:
        joints = term.parameters.get("joints", [])
        places = [positions[stem] for stem in map(name_stem, joints) if stem in positions]
        if places != sorted(places):
            setting = f"the joints of {term.label} in robot.observation"
            yield Difference(record.joints.key, record.joints.value, setting, joints)


def _control_differences(
    robot: RobotSpec, info: RobotInfo, record: RobotRecord
) -> Iterator[Difference]:
    """Yields each contradiction of the metadata in gains, pose, action or control rate."""
    joints = info.joints
    for key, entry in record.numbers.items():
        recorded = onnx_settings.values_for_joints(entry.value, joints, record) or entry.value
        given = _for_each_joint(getattr(robot, key), joints, 0.0)
        if key == "action_scale":
            given = _with_action_terms(robot, "scale", joints, given)
        if not given:
            yield Difference(entry.key, recorded, f"robot.{key}", "left to the scene")
        elif not _are_close(recorded, given):
            yield Difference(entry.key, recorded, f"robot.{key}", given)
        elif key == "default_pose":
            offsets = _for_each_joint(robot.action_offset, joints, np.array(given)) or given
            offsets = _with_action_terms(robot, "offset", joints, offsets)
            if not _are_close(recorded, offsets):
                yield Difference(entry.key, recorded, "robot.action_offset", offsets)
    clip = record.action_clip
    if clip and not _are_close([-clip.value, clip.value], robot.action_clip):
        yield Difference(clip.key, clip.value, "robot.action_clip", robot.action_clip or "unset")
    seconds = info.decimation * info.timestep
    if (period := record.step_seconds) and not np.isclose(seconds, period.value, 0.01):
        recorded_step = f"for steps of {period.value:g} s"
        yield Difference(period.key, recorded_step, "robot.decimation times the timestep", seconds)


def _for_each_joint(values: PerJoint, joints: Sequence[str], default: Any) -> list[float]:
    """Returns a setting as one number for each joint, or none if it is not stated."""
    if not values:
        return []
    if isinstance(values, dict):
        # A pattern may be for other joints of the scene alone.
        values = {key: value for key, value in values.items() if _matches_any(key, joints)}
    return list(per_joint(values, joints, "", default).tolist())


def _matches_any(pattern: str, joints: Sequence[str]) -> bool:
    """Whether a name or a pattern selects one of the joints."""
    with suppress(re.error):
        return any(pattern == joint or re.fullmatch(pattern, joint) for joint in joints)
    return False


def _with_action_terms(
    robot: RobotSpec, key: str, joints: Sequence[str], shared: list[float]
) -> list[float]:
    """Returns each joint's `scale` or `offset`: that of its action term, or else the shared one."""
    if not any(getattr(term, key) for term in robot.actions):
        return shared
    values = np.array(shared or [0.0] * len(joints))
    named = [match_names(term.joints, joints, "robot.actions", "joint") for term in robot.actions]
    others = [index for index in range(len(joints)) if not any(index in own for own in named)]
    for term, own in zip(robot.actions, named, strict=True):
        if stated := getattr(term, key):
            columns = own or others
            values[columns] = _for_each_joint(stated, [joints[i] for i in columns], values[columns])
    return list(values.tolist())


def _observation_differences(
    group: ObservationGroup, info: RobotInfo, record: RobotRecord
) -> Iterator[Difference]:
    """Yields each way in which the observation's terms contradict the recorded ones."""
    if not record.terms:
        return
    matches = onnx_settings.match_terms(group.terms, onnx_terms.recorded_terms(record, info.joints))
    if matches is None:
        labels = [term.label for term in group.terms]
        yield Difference(record.terms.key, record.terms.value, "robot.observation", labels)
        return
    for position, recorded in matches:
        yield from _term_differences(group.terms[position], recorded, record)
    if lengths := record.term_settings.get("history"):
        if group.history != onnx_terms.whole_history_length(record):
            yield Difference(lengths.key, lengths.value, "robot.history", group.history)
        if np.max(lengths.value) > 1 and group.history_order != "oldest_first":
            yield Difference(lengths.key, "oldest first", "robot.history_order", "newest_first")


def _term_differences(
    term: Term, recorded: RecordedTerm, record: RobotRecord
) -> Iterator[Difference]:
    """Yields each setting or parameter of one term that contradicts its recorded counterpart."""
    assert record.terms
    place = f"of {term.label} in robot.observation"
    for key, value in recorded.settings.items():
        given = getattr(term, key)
        if key != "history" and term.term in onnx_settings.WITH_OWN_SCALE:
            continue
        if value != given and (key == "history" or not _are_close(value, given)):
            source = record.term_settings[key].key
            yield Difference(source, value or "none", f"the {key} {place}", given or "none")
    if term.term != recorded.kind or recorded.is_guessed:
        return
    sides = (Term.model_validate(recorded.keys), term)
    for key, default in _COMPARED_PARAMETERS.items():
        value, given = (side.model_dump().get(key, default) for side in sides)
        if value != given:
            described = f"{recorded.name}, whose {key} is {value}"
            yield Difference(record.terms.key, described, f"the {key} {place}", given)
