"""Drafts a robot's campaign file from the ONNX metadata of mjlab, BeyondMimic or holosoma."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.init.draft import Draft, compact_term
from policyfuzz_services.init.layouts import placeholder
from policyfuzz_services.init.policy_sizes import PolicySizes
from policyfuzz_services.init.scene_survey import SceneSurvey
from policyfuzz_services.init.template import guess_gains, guess_observation, guess_pose
from policyfuzz_services.robot.importers import onnx_holosoma, onnx_settings, onnx_terms
from policyfuzz_services.robot.importers.deployment_file import (
    collapse_if_equal,
    command_keys,
    implied_armatures,
    timing_keys,
)
from policyfuzz_services.robot.importers.onnx_graph import read_record
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.importers.onnx_terms import RecordedTerm
from policyfuzz_services.robot.spec import ROBOT
from policyfuzz_services.robot.values import name_stem

_USUAL_RATE = 50
# mjlab's robots have their IMUs' sensors under these names.
_MJLAB_SENSORS = {"angular_velocity": "imu_ang_vel", "linear_velocity": "imu_lin_vel"}
# mjlab and BeyondMimic scale a motor's action to this share of its largest torque.
_TORQUE_SHARE = 0.25
_G1_FEET = ".*_foot[1-7]_collision"


def find_record(model: onnx.ModelProto) -> RobotRecord | None:
    """Returns what a file records, if that includes the policy's joints.

    An early file of holosoma's lacks the terms, and gets those of holosoma's controller.
    """
    record = read_record(model)
    if record.is_holosoma and record.joints and not record.terms:
        defaults = onnx_holosoma.controller_defaults(record.joints.value, record.is_tracking)
        record = read_record(model, defaults=defaults)
    return record if record.joints else None


def recorded_draft(
    policy: Path,
    model: onnx.ModelProto,
    record: RobotRecord,
    sizes: PolicySizes,
    scene: SceneSurvey,
) -> Draft:
    """Drafts the keys of a robot whose policy has this record and these sizes."""
    draft = Draft({"name": ROBOT}, policy)
    draft.remarks.append(f"The robot's keys come from the metadata of {policy.name}.")
    if record.is_holosoma and onnx_holosoma.CONFIG not in (e.key for e in model.metadata_props):
        draft.guesses[onnx_holosoma.CONFIG] = (
            "The file lacks holosoma's training settings, so the default pose, the action's scale, "
            "the terms, their scales and the rate are the defaults of holosoma's controller."
        )
    joints, others = _split_joints(record, sizes.actions, scene, draft)
    robot: dict[str, Any] = {}
    if record.is_tracking:
        robot |= _tracking_keys(record, scene, draft)
    elif not scene.can_fall:
        robot["task"] = "manipulation"
    robot |= timing_keys(1 / _control_rate(record, draft), scene.timestep) | {"joints": joints}
    robot |= _control_keys(record, joints, scene, draft) | _held_joints(record, others, draft)
    terms = onnx_terms.recorded_terms(record, joints)
    if any(term.kind == "command" for term in terms) or not (terms or "task" in robot):
        robot["command"] = command_keys(record.command_ranges, draft)
    elif "task" not in robot:
        draft.guesses["task"] = (
            "The policy sees no speed command, so it is only asked to stay on its feet. If it "
            "should do more, set robot.task or robot.success."
        )
    if terms:
        robot["observation"] = _observation(record, terms, scene, draft)
    else:
        robot |= guess_observation(
            robot.get("task", "locomotion"), len(joints), sizes, scene, draft
        )
    draft.env["robot"] = robot | onnx_terms.observation_settings(record)
    draft.scene_defaults = _scene_defaults(record, joints + others, scene)
    if record.unused:
        draft.remarks.append(
            f"The metadata also has {', '.join(record.unused):.300}, which policyfuzz cannot use. "
            "No gate decides until that is listed under the agent's `ignore`."
        )
    return draft


def _split_joints(
    record: RobotRecord, actions: int | None, scene: SceneSurvey, draft: Draft
) -> tuple[list[str], list[str]]:
    """Returns the scene's joints that the policy drives, in its order, and the other motors'."""
    listed = record.driven or record.joints
    assert listed
    joints = onnx_settings.joints_in_recorded_order(scene.joints, record)
    count = actions or len(listed.value)
    if len(joints) < count:
        stems = set(map(name_stem, joints))
        if missing := [name for name in listed.value if name_stem(name) not in stems]:
            raise SetupError(
                f"The policy drives {count} joints, but the scene has a motor for {len(joints)} of "
                f"them, and none for {missing[0]!r:.60}; {suggest(missing[0], scene.joints)}"
            )
        raise SetupError(f"The policy has {count} actions, but names {len(joints)} joints.")
    if len(joints) > count:
        draft.guesses["joints"] = (
            f"The policy has {count} actions for {len(joints)} joints, and the metadata does not "
            "say which it drives. The first ones are taken, and the others are held."
        )
    return joints[:count], [joint for joint in scene.joints if joint not in joints[:count]]


def _held_joints(record: RobotRecord, others: list[str], draft: Draft) -> dict[str, Any]:
    """Returns the keys that hold the motors which the policy does not drive."""
    if not others:
        return {}
    assert record.joints
    recorded, held = set(map(name_stem, record.joints.value)), {}
    for joint in (joint for joint in others if name_stem(joint) in recorded):
        keys = onnx_settings.control_keys(record, [joint])
        if keys.keys() >= {"kp", "kd", "default_pose"}:
            held[joint] = {
                "kp": keys["kp"][0],
                "kd": keys["kd"][0],
                "angle": keys["default_pose"][0],
            }
    keys = {"held_joints": held} if held else {}
    if unknown := [joint for joint in others if joint not in held]:
        keys["other_joints"] = {"kp": 20, "kd": 1}
        draft.guesses["other_joints"] = (
            f"The metadata has no gains for {', '.join(unknown):.200}, which the policy does not "
            "drive. They are held at 0. The robot of training may not have had them."
        )
    return keys


def _tracking_keys(record: RobotRecord, scene: SceneSurvey, draft: Draft) -> dict[str, Any]:
    """Returns the task and the motion's keys of a tracking policy."""
    if not record.anchor:
        draft.guesses["anchor"] = (
            "The metadata does not name the body whose pose the policy follows, so the base is "
            "taken. Name any other as robot.motion.anchor."
        )
    anchor = record.anchor.value if record.anchor else scene.base
    return {"task": "tracking", "motion": {"anchor": anchor}}


def _control_rate(record: RobotRecord, draft: Draft) -> float:
    """Returns the policy's actions a second, and says in the draft where that comes from."""
    if record.step_seconds:
        return 1 / record.step_seconds.value
    if record.motion_rate:
        draft.guesses["decimation"] = (
            f"The motion's velocities fit {record.motion_rate:g} frames a second, so the policy is "
            f"taken to act that often. If the motion was not resampled, it is {_USUAL_RATE}."
        )
        return record.motion_rate
    if record.holds_motion:
        draft.guesses["decimation"] = (
            f"The policy is taken to act {_USUAL_RATE} times a second. The motion's velocities do "
            "not fit its angles, so they cannot confirm that."
        )
    else:
        draft.remarks.append(
            f"The policy acts {_USUAL_RATE} times a second, as in all of the exporter's tasks."
        )
    return _USUAL_RATE


def _control_keys(
    record: RobotRecord, joints: list[str], scene: SceneSurvey, draft: Draft
) -> dict[str, Any]:
    """Returns the gains, the pose and the action's scale, with a guess for any that is missing."""
    recorded = onnx_settings.control_keys(record, joints)
    keys = {k: collapse_if_equal(v) if isinstance(v, list) else v for k, v in recorded.items()}
    if not keys.keys() >= {"kp", "kd"}:
        keys = guess_gains(scene, draft) | keys
    if "default_pose" not in keys:
        keys |= guess_pose(scene, draft)
    if "action_scale" not in keys:
        keys["action_scale"] = 0.25
        draft.guesses["action_scale"] = (
            "The metadata has no scale of the action, so a usual one is taken."
        )
    return keys


def _observation(
    record: RobotRecord, terms: list[RecordedTerm], scene: SceneSurvey, draft: Draft
) -> list[Any]:
    """Returns the terms as a campaign file has them, with zeros in place of any unknown one."""
    details = onnx_terms.unrecorded_details(record, terms)
    sensors = _imu_sensors(record, scene, details)
    draft.guesses |= {key: f"The metadata does not give {words}." for key, words in details.items()}
    unknown = [term for term in terms if not term.kind]
    size = onnx_terms.observation_size(record, terms)
    left = (record.input_size - size) // onnx_terms.whole_history_length(record)
    if unknown:
        draft.guesses["observation"] = (
            f"policyfuzz does not know the terms {', '.join(term.name for term in unknown):.200}, "
            f"which have {left} values in all. Zeros stand in their place; write each as a term "
            "or an expression."
        )
    elif record.input_size and left:
        draft.guesses["observation"] = (
            f"The recorded terms have {size} values, but the policy takes {record.input_size}. "
            "A term has a history or other joints, or is not the usual one of its name."
        )
    observation = []
    for term in terms:
        keys = term.as_keys()
        if not term.kind:
            count = max(1, left - len(unknown) + 1) if term is unknown[0] else 1
            history = keys.get("history", 1)
            keys = placeholder(max(1, count // history)) | {"history": history}
        elif term.kind in sensors:
            keys = {"term": "sensor", "name": sensors[term.kind]} | keys | {"term": "sensor"}
        observation.append(compact_term(keys))
    return observation


def _imu_sensors(
    record: RobotRecord, scene: SceneSurvey, details: dict[str, str]
) -> dict[str, str]:
    """Returns the scene's sensors that stand for the base's velocities, and updates `details`.

    mjlab reads its robot's IMU, and the controllers of BeyondMimic and holosoma read the base.
    """
    order = onnx_settings.joints_in_recorded_order(scene.joints, record)
    lengths = record.term_settings.get("history")
    is_beyond_mimic = order != [joint for joint in scene.tree_order if joint in order] or (
        lengths and lengths.key == "observation_history_lengths"
    )
    if record.is_holosoma or (is_beyond_mimic and record.is_tracking):
        details.pop("linear_velocity", None)
        return {}
    sensors = {kind: name for kind, name in _MJLAB_SENSORS.items() if name in scene.sensors}
    if "linear_velocity" in sensors:
        details.pop("linear_velocity", None)
    is_imu_elsewhere = scene.imus and not any(scene.imus.values())
    if sensors.get("angular_velocity") in scene.base_gyros:
        # The built-in term reads the same, and disturbances of the IMU know it.
        del sensors["angular_velocity"]
    elif "angular_velocity" not in sensors and is_imu_elsewhere:
        details["angular_velocity"] = (
            "where the angular velocity is measured, which is taken to be the base, though the "
            f"scene's IMU {next(iter(scene.imus))} is elsewhere or turned"
        )
    return sensors


def _scene_defaults(record: RobotRecord, joints: list[str], scene: SceneSurvey) -> dict[str, Any]:
    """Returns the physical settings of training, which its framework adds to a scene in Python."""

    def by_joint(values: list[float]) -> dict[str, float]:
        """Returns recorded values by the scene's names of the joints that have one."""
        names = record.joints.value if record.joints else []
        if len(names) != len(values):
            return {}
        by_stem = dict(zip(map(name_stem, names), values, strict=True))
        return {joint: by_stem[stem] for joint in joints if (stem := name_stem(joint)) in by_stem}

    keys: dict[str, Any] = {key: by_joint(entry.value) for key, entry in record.motors.items()}
    numbers = {key: entry.value for key, entry in record.numbers.items()}
    kp, kd, scales = (numbers.get(key, []) for key in ("kp", "kd", "action_scale"))
    if not keys and (armatures := implied_armatures(kp, kd)):
        keys["armature"] = by_joint(armatures)
        if len(scales) == len(kp) and len(set(scales)) > 1:
            limits = np.multiply(scales, kp) / _TORQUE_SHARE
            keys["torque_limit"] = by_joint([float(f"{limit:.3g}") for limit in limits])
    keys["integrator"] = "implicitfast"
    if any(re.fullmatch(_G1_FEET, geom) for geom in scene.geoms):
        feet = {"geoms": _G1_FEET, "condim": 3, "priority": 1, "friction": 0.6}
        keys["contacts"] = [{"geoms": ".*_collision", "condim": 1}, feet]
    return {key: value for key, value in keys.items() if value}
