"""Fills in a robot's keys from a policy's ONNX metadata, and finds where the two contradict.

Holds a robot's observation to the terms that ONNX metadata records.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.notices import (
    OBSERVATION_GUESSED,
    RECORD_APPLIED,
    RECORD_CONTRADICTED,
    RECORD_NOT_CHECKED,
)
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import ROBOT, RobotInfo, RobotSpec, Term
from policyfuzz_services.domain.spec import EnvironmentSpec

# The exporters' names for each kind of term.
_NAMES = {
    "linear_velocity": ("base_lin_vel",),
    "angular_velocity": ("base_ang_vel",),
    "gravity": ("projected_gravity",),
    "joint_positions": ("joint_pos", "joint_pos_rel", "dof_pos"),
    "joint_velocities": ("joint_vel", "joint_vel_rel", "dof_vel"),
    "last_action": ("actions", "last_action"),
    "command": ("command", "commands", "velocity_commands"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}
# Terms of these kinds may compute what any name stands for.
_OPEN = ("sensor", "function", "constant")
# The exporters write three decimals, and people who copy a value often keep three digits.
_ABSOLUTE, _RELATIVE = 5.1e-4, 0.01
_UNBOUNDED = float(np.finfo(np.float32).max)


class Difference(NamedTuple):
    key: str
    recorded: Any
    setting: str
    given: Any


def agree(recorded: Any, given: Any) -> bool:
    """Whether two lists of numbers differ by rounding at most. One number stands for all."""
    fits = len(recorded) == len(given) or 1 in (len(recorded), len(given))
    return fits and bool(np.allclose(given, recorded, _RELATIVE, _ABSOLUTE))


def with_recorded_terms(robot: RobotSpec, record: RobotRecord, source: str) -> RobotSpec:
    """Fills in the whole observation if the file has none, and else what its terms leave unset."""
    if not record.terms:
        return robot
    if not robot.observation:
        kinds = _kinds(record)
        unknown = [name for name, kind in zip(record.terms.value, kinds, strict=True) if not kind]
        if unknown:
            raise SetupError(
                f"{source} has the terms {', '.join(record.terms.value):.400}, of which policyfuzz "
                f"does not know {', '.join(unknown):.200}; list them all under robot.observation."
            )
        robot = robot.replace(observation=[Term(term=kind) for kind in kinds if kind])
    terms = list(robot.observation)
    for place, index in _pairs(robot, record):
        # A function or a constant may have its scale built in.
        own = ("history",) if terms[place].term in ("function", "constant") else None
        unset = {
            key: value
            for key, value in _settings(record, index).items()
            if key not in terms[place].model_fields_set
            and (own is None or key in own)
            and value != getattr(terms[place], key)
            and not (key == "history" and robot.history > 1)
        }
        terms[place] = Term.parse(terms[place].model_dump(exclude_unset=True) | unset, source)
    if "history" not in robot.model_fields_set:
        robot = robot.replace(history=_whole_history(record))
    return robot.replace(observation=terms)


def left_open(record: RobotRecord) -> list[str]:
    """Returns what has to be guessed if the observation is taken from the record alone."""
    missing = [] if "scale" in record.of_terms else ["their scales, which are taken to be 1"]
    if "linear_velocity" in _kinds(record):
        missing.append("where the linear velocity is measured, which is taken to be the base")
    return missing


def term_differences(robot: RobotSpec, record: RobotRecord) -> Iterator[Difference]:
    if not record.terms:
        return
    if not _same_terms(robot, record):
        labels = [term.label for term in robot.observation]
        yield Difference(record.terms.key, record.terms.value, "robot.observation", labels)
        return
    for place, index in _pairs(robot, record):
        term = robot.observation[place]
        for key, value in _settings(record, index).items():
            given = getattr(term, key)
            if key != "history" and term.term in ("function", "constant"):
                continue
            if not (value == given or (key != "history" and agree(value, given))):
                setting = f"the {key} of {term.label} in robot.observation"
                yield Difference(
                    record.of_terms[key].key, value or "none", setting, given or "none"
                )
    if lengths := record.of_terms.get("history"):
        if robot.history != _whole_history(record):
            yield Difference(lengths.key, lengths.value, "robot.history", robot.history)
        if np.max(lengths.value) > 1 and robot.history_order != "oldest_first":
            yield Difference(lengths.key, "oldest first", "robot.history_order", "newest_first")


def _kinds(record: RobotRecord) -> list[str | None]:
    """Returns the kind of each recorded term, or None for one that has no counterpart."""
    kinds = [_KINDS.get(name) for name in record.terms.value] if record.terms else []
    if record.commands and not any(re.search("twist|vel", name) for name in record.commands):
        return [None if kind == "command" else kind for kind in kinds]
    return kinds


def _same_terms(robot: RobotSpec, record: RobotRecord) -> bool:
    kinds, given = _kinds(record), [term.term for term in robot.observation]
    if len(kinds) == len(given) and all(
        own == kind or own in _OPEN or (kind is None and own not in kinds)
        for own, kind in zip(given, kinds, strict=True)
    ):
        return True
    # One side may split a term that the other does not know into several.
    shared = set(kinds) & set(given)
    if [kind for kind in kinds if kind in shared] != [own for own in given if own in shared]:
        return False
    lacks_known = any(kind and kind not in shared for kind in kinds)
    has_open = any(own in _OPEN for own in given)
    return len(kinds) != len(given) and (has_open or (None in kinds and not lacks_known))


def _pairs(robot: RobotSpec, record: RobotRecord) -> list[tuple[int, int]]:
    """Returns the place in the file and that in the record of each term that both have."""
    kinds, given = _kinds(record), [term.term for term in robot.observation]
    if not _same_terms(robot, record):
        return []
    if len(kinds) == len(given):
        return list(enumerate(range(len(kinds))))
    return [(place, kinds.index(own)) for place, own in enumerate(given) if kinds.count(own) == 1]


def _settings(record: RobotRecord, index: int) -> dict[str, Any]:
    """Returns the keys of the term at `index`, as far as they are recorded."""
    own = {key: entry.value[index] for key, entry in record.of_terms.items()}
    settings: dict[str, Any] = {"scale": own["scale"]} if "scale" in own else {}
    if "clip" in own:
        bounds = np.clip(own["clip"], -_UNBOUNDED, _UNBOUNDED).tolist()
        settings["clip"] = [] if np.isinf(own["clip"]).all() else bounds
    if "history" in own:
        settings["history"] = max(1, int(own["history"][0])) if _whole_history(record) == 1 else 1
    return settings


def _whole_history(record: RobotRecord) -> int:
    """Terms whose histories are not flattened are joined step by step, as whole observations."""
    lengths, flattens = record.of_terms.get("history"), record.of_terms.get("flattens")
    if lengths and flattens and not np.any(flattens.value):
        return max(1, int(np.max(lengths.value)))
    return 1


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
    info = TargetEnvironment(bare, describe).info if is_complete else describe(bare)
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


def contradictions(target: TargetEnvironment, record: RobotRecord, source: str) -> list[Notice]:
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
