"""Fills in the keys that a robot leaves unset from its policy's ONNX metadata."""

from collections.abc import Sequence
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers import onnx_terms
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.importers.onnx_terms import RecordedTerm
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.terms.registry import OBSERVATIONS
from policyfuzz_services.robot.terms.spec import Term
from policyfuzz_services.robot.values import name_stem

# Terms of these kinds may compute what any name stands for, and so may a plug-in's.
_CUSTOM_KINDS = ("sensor", "function", "constant", "expression")
WITH_OWN_SCALE = ("function", "constant", "expression")
"""The kinds of term that may have a recorded scale or clip built in."""


def fill_keys(
    robot: RobotSpec, record: RobotRecord, joints: list[str], timestep: float, source: str
) -> RobotSpec:
    """Returns the robot with its unset keys taken from the record. What it states wins.

    The policy drives the `joints`. `source` names the metadata in messages.
    """
    unset = control_keys(record, joints)
    if record.step_seconds:
        unset["decimation"] = max(1, round(record.step_seconds.value / timestep))
    unset = {key: value for key, value in unset.items() if not getattr(robot, key)}
    checked = RobotSpec.parse(unset, source)
    robot = robot.replace(**{key: getattr(checked, key) for key in unset})
    if record.terms and not robot.observation_groups:
        robot = _fill_observation(robot, record, joints, source)
    sees_motion = any(term.term.startswith("motion_") for term in robot.terms)
    if record.is_tracking and (robot.task_name == "tracking" or (sees_motion and not robot.task)):
        motion = robot.motion or MotionSpec()
        if record.anchor and not (motion.anchor or motion.duration):
            motion = motion.replace(anchor=record.anchor.value)
        robot = robot.replace(motion=motion, task="tracking")
    return robot


def control_keys(record: RobotRecord, joints: list[str]) -> dict[str, Any]:
    """Returns the recorded gains, pose, and scale and clip of the action, for these joints."""
    keys: dict[str, Any] = {
        key: values
        for key, entry in record.numbers.items()
        if (values := values_for_joints(entry.value, joints, record))
    }
    return keys | ({"action_clip": record.action_clip.value} if record.action_clip else {})


def joints_in_recorded_order(joints: Sequence[str], record: RobotRecord) -> list[str]:
    """Returns those of the scene's `joints` that the record names, in the policy's order."""
    order, by_stem = record.driven or record.joints, {name_stem(joint): joint for joint in joints}
    stems = map(name_stem, order.value if order else ())
    return [by_stem[stem] for stem in stems if stem in by_stem]


def values_for_joints(values: list[float], joints: list[str], record: RobotRecord) -> list[float]:
    """Returns recorded values in the order of `joints`, or the one value that stands for all.

    The list is empty if it is unknown which values belong to those joints.
    """
    stems = list(map(name_stem, joints))
    lists = [entry.value for entry in (record.joints, record.driven) if entry]
    # A list of all joints may be longer than that of the gains, which only motors have.
    for names in (*lists, joints_in_recorded_order(joints, record)):
        by_stem = dict(zip(map(name_stem, names), values, strict=False))
        if len(names) == len(values) and by_stem.keys() >= set(stems):
            return [by_stem[stem] for stem in stems]
    return values if len(values) in (1, len(joints)) else []


def match_terms(
    stated: Sequence[Term], recorded: Sequence[RecordedTerm]
) -> list[tuple[int, RecordedTerm]] | None:
    """Returns the index of each stated term that has a recorded one, with that.

    The result is None if the stated terms cannot be the recorded ones, in the same order.
    """
    kinds, given = [term.kind for term in recorded], [term.term for term in stated]
    is_custom = [name in _CUSTOM_KINDS or name not in OBSERVATIONS.built_in for name in given]
    if len(kinds) == len(given):
        fits = (
            custom or kind == name or (kind is None and name not in kinds)
            for name, kind, custom in zip(given, kinds, is_custom, strict=True)
        )
        return list(enumerate(recorded)) if all(fits) else None
    # One side may split a term that the other does not know into several.
    shared = set(kinds) & set(given) - set(_CUSTOM_KINDS)
    if [kind for kind in kinds if kind in shared] != [name for name in given if name in shared]:
        return None
    lacks_known = any(kind and kind not in shared for kind in kinds)
    if not any(is_custom) and (None not in kinds or lacks_known):
        return None
    places = [place for place, name in enumerate(given) if name in shared]
    return list(zip(places, (term for term in recorded if term.kind in shared), strict=True))


def _fill_observation(
    robot: RobotSpec, record: RobotRecord, joints: list[str], source: str
) -> RobotSpec:
    """Returns the robot with its observation, or its terms' unset keys, taken from the record."""
    recorded, terms = onnx_terms.recorded_terms(record, joints), list(robot.observation)
    if not terms:
        if unknown := [term.name for term in recorded if not term.kind]:
            names = ", ".join(dict.fromkeys(term.name for term in recorded))
            raise SetupError(
                f"{source} has the terms {names:.400}, of which policyfuzz does not know "
                f"{', '.join(unknown):.200}; list them all under robot.observation."
            )
        terms = [Term.parse(term.as_keys(), source) for term in recorded]
    for position, counterpart in match_terms(terms, recorded) or ():
        term = terms[position]
        unset = counterpart.settings.keys() - term.model_fields_set
        if term.term in WITH_OWN_SCALE:
            unset &= {"history"}
        if robot.history > 1:
            unset -= {"history"}
        changes = {key: value for key, value in counterpart.as_keys().items() if key in unset}
        terms[position] = Term.parse(term.model_dump(exclude_unset=True) | changes, source)
    settings = onnx_terms.observation_settings(record)
    unstated = {key: settings[key] for key in settings.keys() - robot.model_fields_set}
    checked = RobotSpec.parse(unstated, source)
    return robot.replace(observation=terms, **{key: getattr(checked, key) for key in unstated})
