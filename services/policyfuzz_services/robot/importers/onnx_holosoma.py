"""Reads the training settings that holosoma keeps as JSON in an ONNX file's metadata."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

CONFIG = "experiment_config"
"""The metadata's key of holosoma's settings. Its parts are named `experiment_config.PART`."""
_OWN_TERMS = "holosoma.managers.observation.terms."
_WALKING_TERMS = (
    *("actions", "base_ang_vel", "command_ang_vel", "command_lin_vel", "cos_phase", "dof_pos"),
    *("dof_vel", "projected_gravity", "sin_phase"),
)
_TRACKING_TERMS = (
    *("actions", "base_ang_vel", "dof_pos", "dof_vel", "motion_command", "motion_ref_ori_b"),
)
# What holosoma's own controller assumes, for the robots that it knows by their first joint.
_POSES = {
    "left_hip_pitch_joint": {
        ".*hip_pitch": -0.312,
        ".*knee": 0.669,
        ".*ankle_pitch": -0.363,
        ".*elbow": 0.6,
        ".*shoulder_pitch": 0.2,
        "left_shoulder_roll": 0.2,
        "right_shoulder_roll": -0.2,
    },
    "AAHead_yaw": {
        ".*Hip_Pitch": -0.2,
        ".*Knee": 0.4,
        ".*Ankle_Pitch": -0.25,
        ".*Shoulder_Pitch": 0.2,
        "Left_Shoulder_Roll": -1.35,
        "Right_Shoulder_Roll": 1.35,
        "Left_Elbow_Yaw": -0.5,
        "Right_Elbow_Yaw": 0.5,
    },
}
_WALKING_SCALES = {
    "left_hip_pitch_joint": {"base_ang_vel": 0.25, "dof_vel": 0.05},
    "AAHead_yaw": {"dof_vel": 0.1},
}


def flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of holosoma's config that change how a policy acts, as flat keys."""
    robot = config.get("robot", {})
    settings = _control_settings(robot) | _observation_settings(config.get("observation", {}))
    if simulation := config.get("simulator", {}).get("config", {}).get("sim"):
        settings["control_period"] = simulation["control_decimation"] / simulation["fps"]
    for term in ((config.get("command") or {}).get("setup_terms") or {}).values():
        parameters = term.get("params") or {}
        if term.get("func", "").endswith(":LocomotionGait"):
            settings["gait_period"] = parameters.get("gait_period", 1)
        if motion := parameters.get("motion_config"):
            settings["body_name_ref"] = motion["body_name_ref"]
            # A motion may have been trained with a box or on a slope, which the file does not hold.
            settings["object"] = (robot.get("object") or {}).get("object_urdf_path")
            terrain = (config.get("terrain") or {}).get("terrain_term") or {}
            settings["terrain"] = terrain.get("obj_file_path") or None
    return {f"{CONFIG}.{key}": value for key, value in settings.items()}


def controller_defaults(joints: Sequence[str], is_tracking: bool) -> dict[str, str]:
    """Returns what holosoma's controller assumes of a file without a config, as more metadata.

    Of a robot other than its G1 and T1, the result has no pose and no scales.
    """
    terms, first = _TRACKING_TERMS if is_tracking else _WALKING_TERMS, joints[0]
    scales = {} if is_tracking else _WALKING_SCALES.get(first, {})
    settings: dict[str, Any] = {
        "observation_names": terms,
        "observation_scales": [scales.get(term, 1) for term in terms],
        # The early tracking policy that holosoma ships falls with today's scale for each joint.
        "action_scale": 1 if is_tracking else 0.25,
        "control_period": 0.02,
        "gait_period": 1,
    }
    if first in _POSES:
        settings["default_joint_angles"] = _by_pattern(_POSES[first], joints)
    if is_tracking and first == "left_hip_pitch_joint":
        settings["body_name_ref"] = ["torso_link"]
    return {f"{CONFIG}.{key}": json.dumps(value) for key, value in settings.items()}


def _by_pattern(values: Mapping[str, float], joints: Sequence[str]) -> list[float]:
    """Returns for each joint the value of the first pattern that its name starts with, or 0."""
    return [next((values[key] for key in values if re.match(key, name)), 0) for name in joints]


def _control_settings(robot: dict[str, Any]) -> dict[str, Any]:
    """Returns the pose, the action's scale and clip, and the motors' limits."""
    control, settings = robot.get("control", {}), dict[str, Any]()
    if angles := robot.get("init_state", {}).get("default_joint_angles"):
        settings["default_joint_angles"] = [angles[name] for name in robot["dof_names"]]
    settings["action_scale"] = scale = control.get("action_scale")
    if control.get("action_scales_by_effort_limit_over_p_gain"):
        # The keys of the gains are parts of the joints' names.
        gains = [
            [gain for part, gain in control["stiffness"].items() if part in name][-1]
            for name in robot["dof_names"]
        ]
        limits = zip(robot["dof_effort_limit_list"], gains, strict=True)
        settings["action_scale"] = [scale * limit / gain for limit, gain in limits]
    if control.get("clip_actions"):
        settings["action_clip_value"] = control["action_clip_value"]
    if control.get("control_type", "P") != "P":
        settings["control_type"] = control["control_type"]
    return settings | {
        key: robot.get(key) for key in ("dof_armature_list", "dof_effort_limit_list")
    }


def _observation_settings(observation: dict[str, Any]) -> dict[str, Any]:
    """Returns the actor's terms, in the alphabetical order in which holosoma joins them."""
    if not (group := observation.get("groups", {}).get("actor_obs")):
        return {}
    terms, names = dict(sorted(group["terms"].items())), []
    settings: dict[str, Any] = {"clip_observations": observation.get("clip_observations")}
    for label, term in terms.items():
        function = term.get("func") or label
        names.append(function.rpartition(":")[2] if function.startswith(_OWN_TERMS) else label)
        settings |= {f"{label}.{key}": term.get(key) or None for key in ("clip", "params")}
    return settings | {
        "observation_names": names,
        "observation_scales": [term.get("scale", 1) for term in terms.values()],
        "history_length": [group.get("history_length", 1)] * len(terms),
    }
