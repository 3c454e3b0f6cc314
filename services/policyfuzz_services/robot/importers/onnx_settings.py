"""Fills in a robot's keys from its policy's ONNX metadata, and finds contradictions."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.agent import notices as policy_notices
from policyfuzz_services.agent.conversion.target_environment import (
    MINIMAL_ROBOT,
    Describe,
    TargetEnvironment,
)
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.spec import ROBOT, RobotSpec
from policyfuzz_services.robot.terms.spec import Term

# The exporters' names for each kind of term.
_EXPORTED_NAMES = {
    "linear_velocity": ("base_lin_vel",),
    "angular_velocity": ("base_ang_vel",),
    "gravity": ("projected_gravity",),
    "joint_positions": ("joint_pos", "joint_pos_rel", "dof_pos"),
    "joint_velocities": ("joint_vel", "joint_vel_rel", "dof_vel"),
    "last_action": ("actions", "last_action"),
    "command": ("command", "commands", "velocity_commands"),
}
_KIND_BY_NAME = {name: kind for kind, names in _EXPORTED_NAMES.items() for name in names}
# Terms of these kinds may compute what any name stands for.
_CUSTOM_KINDS = ("sensor", "function", "constant")
# The exporters write three decimals, and people who copy a value often keep three digits.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 5.1e-4, 0.01
_UNBOUNDED = float(np.finfo(np.float32).max)


class _Difference(NamedTuple):
    """A metadata key whose recorded value differs from the robot's given setting."""

    key: str
    recorded: Any
    setting: str
    given: Any


def fill_robot(
    robot: RobotSpec, record: RobotRecord, actions: int | None, describe: Describe, source: str
) -> tuple[RobotSpec, list[Notice]]:
    """Returns the robot with its unset keys filled in from the metadata, and notices about that.

    What the campaign file states wins. `actions` is the size of the graph's action, and `source`
    names the metadata in notices.
    """
    scene_keys = {key: getattr(robot, key) for key in ("stored_scene", "timestep", "joints")}
    bare = EnvironmentSpec(name=ROBOT, robot=RobotSpec.model_validate(MINIMAL_ROBOT | scene_keys))
    # A file that cannot run without the metadata should be refused for what is wrong with it.
    is_complete = robot.action_scale and robot.observation
    info = TargetEnvironment(bare, describe).info if is_complete else describe(bare)
    if not (info and info.robot):
        return robot, []
    joints, unset = info.robot.joints, dict[str, Any]()
    ordered = _joints_in_recorded_order(joints, record)
    if not robot.joints and len(ordered) == (actions or len(joints)):
        unset["joints"] = joints = ordered
    for key, entry in record.numbers.items():
        if not getattr(robot, key) and (values := _values_for_joints(entry.value, joints, record)):
            unset[key] = values
    if record.action_clip and not robot.action_clip:
        unset["action_clip"] = record.action_clip.value
    if record.step_seconds and not robot.decimation:
        unset["decimation"] = max(1, round(record.step_seconds.value / info.robot.timestep))
    checked = RobotSpec.parse(unset, source)
    filled = robot.replace(**{key: getattr(checked, key) for key in unset})
    filled = _fill_observation(filled, record, source)
    changed = [f"robot.{key}" for key, value in filled if value != getattr(robot, key)]
    notices = [policy_notices.RECORD_APPLIED(record=source, settings=changed)] if changed else []
    if record.terms and not robot.observation and (missing := _observation_guesses(record)):
        terms, both = record.terms.value, ", nor ".join(missing)
        notices.append(policy_notices.OBSERVATION_GUESSED(record=source, terms=terms, missing=both))
    return filled, notices


def check_robot(target: TargetEnvironment, record: RobotRecord, source: str) -> list[Notice]:
    """Returns a notice for each key of the target robot that contradicts the policy's metadata."""
    if not target.robot:
        unchecked = policy_notices.RECORD_NOT_CHECKED(record=source, env=target.env.name)
        return [unchecked] if record.describes_robot else []
    if not record.describes_robot or not (target.info and target.info.robot):
        return []
    differences = list(_control_differences(target.robot, target.info.robot, record))
    differences += _observation_differences(target.robot, record)
    notices = []
    for key, recorded, setting, given in differences:
        facts = {"key": key, "recorded": _format_value(recorded), "given": _format_value(given)}
        notices.append(policy_notices.RECORD_CONTRADICTED(record=source, setting=setting, **facts))
    return notices


def _are_close(recorded: Any, given: Any) -> bool:
    """Whether two lists of numbers differ by rounding at most. One number stands for all."""
    fits = len(recorded) == len(given) or 1 in (len(recorded), len(given))
    return fits and bool(np.allclose(given, recorded, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE))


def _fill_observation(robot: RobotSpec, record: RobotRecord, source: str) -> RobotSpec:
    """Returns the robot with its observation, or its terms' unset keys, taken from the record."""
    if not record.terms:
        return robot
    if not robot.observation:
        kinds = _recorded_kinds(record)
        unknown = [name for name, kind in zip(record.terms.value, kinds, strict=True) if not kind]
        if unknown:
            raise SetupError(
                f"{source} has the terms {', '.join(record.terms.value):.400}, of which policyfuzz "
                f"does not know {', '.join(unknown):.200}; list them all under robot.observation."
            )
        robot = robot.replace(observation=[Term(term=kind) for kind in kinds if kind])
    terms = list(robot.observation)
    for position, index in _match_terms(robot, record):
        # A function or a constant may have its scale built in.
        term, settings = terms[position], _recorded_term_settings(record, index)
        unset = settings.keys() - term.model_fields_set
        if term.term in ("function", "constant"):
            unset &= {"history"}
        if robot.history > 1:
            unset -= {"history"}
        changes = {key: settings[key] for key in unset if settings[key] != getattr(term, key)}
        terms[position] = Term.parse(term.model_dump(exclude_unset=True) | changes, source)
    if "history" not in robot.model_fields_set:
        robot = robot.replace(history=_observation_history_length(record))
    return robot.replace(observation=terms)


def _observation_guesses(record: RobotRecord) -> list[str]:
    """Returns words for what must be guessed if the metadata alone gives the observation."""
    missing = [] if "scale" in record.term_settings else ["their scales, which are taken to be 1"]
    if "linear_velocity" in _recorded_kinds(record):
        missing.append("where the linear velocity is measured, which is taken to be the base")
    return missing


def _observation_differences(robot: RobotSpec, record: RobotRecord) -> Iterator[_Difference]:
    """Yields each way in which the robot's observation terms contradict the recorded ones."""
    if not record.terms:
        return
    if not _terms_match(robot, record):
        labels = [term.label for term in robot.observation]
        yield _Difference(record.terms.key, record.terms.value, "robot.observation", labels)
        return
    for position, index in _match_terms(robot, record):
        term = robot.observation[position]
        for key, value in _recorded_term_settings(record, index).items():
            given = getattr(term, key)
            if key != "history" and term.term in ("function", "constant"):
                continue
            if not (value == given or (key != "history" and _are_close(value, given))):
                setting = f"the {key} of {term.label} in robot.observation"
                source_key = record.term_settings[key].key
                yield _Difference(source_key, value or "none", setting, given or "none")
    if lengths := record.term_settings.get("history"):
        if robot.history != _observation_history_length(record):
            yield _Difference(lengths.key, lengths.value, "robot.history", robot.history)
        if np.max(lengths.value) > 1 and robot.history_order != "oldest_first":
            yield _Difference(lengths.key, "oldest first", "robot.history_order", "newest_first")


def _recorded_kinds(record: RobotRecord) -> list[str | None]:
    """Returns the kind of each recorded term, or None for one that has no counterpart."""
    kinds = [_KIND_BY_NAME.get(name) for name in record.terms.value] if record.terms else []
    if record.commands and not any(re.search("twist|vel", name) for name in record.commands):
        return [None if kind == "command" else kind for kind in kinds]
    return kinds


def _terms_match(robot: RobotSpec, record: RobotRecord) -> bool:
    """Whether the robot's observation terms can be the recorded ones, in the same order."""
    kinds, stated = _recorded_kinds(record), [term.term for term in robot.observation]
    if len(kinds) == len(stated) and all(
        given == kind or given in _CUSTOM_KINDS or (kind is None and given not in kinds)
        for given, kind in zip(stated, kinds, strict=True)
    ):
        return True
    # One side may split a term that the other does not know into several.
    shared = set(kinds) & set(stated)
    if [kind for kind in kinds if kind in shared] != [given for given in stated if given in shared]:
        return False
    lacks_known = any(kind and kind not in shared for kind in kinds)
    has_open = any(given in _CUSTOM_KINDS for given in stated)
    return len(kinds) != len(stated) and (has_open or (None in kinds and not lacks_known))


def _match_terms(robot: RobotSpec, record: RobotRecord) -> list[tuple[int, int]]:
    """Returns each shared term's index in the robot's observation and in the record."""
    kinds, stated = _recorded_kinds(record), [term.term for term in robot.observation]
    if not _terms_match(robot, record):
        return []
    if len(kinds) == len(stated):
        return list(enumerate(range(len(kinds))))
    unique = [kind for kind in kinds if kinds.count(kind) == 1]
    return [(place, kinds.index(kind)) for place, kind in enumerate(stated) if kind in unique]


def _recorded_term_settings(record: RobotRecord, index: int) -> dict[str, Any]:
    """Returns the scale, clip and history of the term at `index`, as far as they are recorded."""
    recorded = {key: entry.value[index] for key, entry in record.term_settings.items()}
    settings: dict[str, Any] = {"scale": recorded["scale"]} if "scale" in recorded else {}
    if "clip" in recorded:
        bounds = np.clip(recorded["clip"], -_UNBOUNDED, _UNBOUNDED).tolist()
        settings["clip"] = [] if np.isinf(recorded["clip"]).all() else bounds
    if "history" in recorded:
        has_own_history = _observation_history_length(record) == 1
        settings["history"] = max(1, int(recorded["history"][0])) if has_own_history else 1
    return settings


def _observation_history_length(record: RobotRecord) -> int:
    """Returns how many whole observations the policy sees: 1 if each term has its own history.

    Terms whose histories are not flattened are joined step by step, as whole observations.
    """
    lengths, flattens = record.term_settings.get("history"), record.term_settings.get("flattens")
    if lengths and flattens and not np.any(flattens.value):
        return max(1, int(np.max(lengths.value)))
    return 1


def _control_differences(
    robot: RobotSpec, info: RobotInfo, record: RobotRecord
) -> Iterator[_Difference]:
    """Yields each contradiction of the metadata in joints, gains, pose, action or control rate."""
    order = record.driven or record.joints
    if order and _joints_in_recorded_order(info.joints, record) != info.joints:
        yield _Difference(order.key, order.value, "robot.joints", info.joints)
    for term in robot.observation:
        if record.joints and term.parameters.get("joints", []):
            positions = {_joint_stem(name): index for index, name in enumerate(record.joints.value)}
            stems = [
                stem
                for stem in map(_joint_stem, term.parameters.get("joints", []))
                if stem in positions
            ]
            if stems != sorted(stems, key=positions.__getitem__):
                setting = f"the joints of {term.label} in robot.observation"
                yield _Difference(
                    record.joints.key,
                    record.joints.value,
                    setting,
                    term.parameters.get("joints", []),
                )
    for key, entry in record.numbers.items():
        recorded = _values_for_joints(entry.value, info.joints, record) or entry.value
        if not (given := getattr(robot, key)):
            yield _Difference(entry.key, recorded, f"robot.{key}", "left to the scene")
        elif not _are_close(recorded, given):
            yield _Difference(entry.key, recorded, f"robot.{key}", given)
        elif key == "default_pose" and not _are_close(recorded, robot.action_offset or given):
            yield _Difference(entry.key, recorded, "robot.action_offset", robot.action_offset)
    clip = record.action_clip
    if clip and not _are_close([-clip.value, clip.value], robot.action_clip):
        yield _Difference(clip.key, clip.value, "robot.action_clip", robot.action_clip or "unset")
    seconds = info.decimation * info.timestep
    if (period := record.step_seconds) and not np.isclose(seconds, period.value, 0.01):
        yield _Difference(period.key, period.value, "robot.decimation times the timestep", seconds)


def _joint_stem(joint: str) -> str:
    """Returns a joint's name without the prefix and suffix by which URDF, MJCF and mjlab differ."""
    return joint.rpartition("/")[2].lower().removesuffix("_joint")


def _joints_in_recorded_order(joints: list[str], record: RobotRecord) -> list[str]:
    """Returns those of the scene's `joints` that the record names, in the policy's order."""
    order, by_stem = record.driven or record.joints, {_joint_stem(joint): joint for joint in joints}
    stems = map(_joint_stem, order.value if order else ())
    return [by_stem[stem] for stem in stems if stem in by_stem]


def _values_for_joints(values: list[float], joints: list[str], record: RobotRecord) -> list[float]:
    """Returns recorded values in the order of `joints`, or the one value that stands for all.

    The list is empty if it is unknown which values belong to those joints.
    """
    stems = list(map(_joint_stem, joints))
    lists = [entry.value for entry in (record.joints, record.driven) if entry]
    # A list of all joints may be longer than that of the gains, which only motors have.
    for names in (*lists, _joints_in_recorded_order(joints, record)):
        by_stem = dict(zip(map(_joint_stem, names), values, strict=False))
        if len(names) == len(values) and by_stem.keys() >= set(stems):
            return [by_stem[stem] for stem in stems]
    return values if len(values) in (1, len(joints)) else []


def _format_value(value: Any) -> str:
    """Formats a value or list for a notice. A list of equal values is shown as one value."""
    if not isinstance(value, list):
        return f"{value:g}" if isinstance(value, float) else str(value)
    parts = list(map(_format_value, value))
    return parts[0] if len(set(parts)) == 1 else f"[{', '.join(parts)}]"
