"""Reads the `deploy.yaml` of Isaac Lab and mjlab: its motors, its action and its commands."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Positive
from policyfuzz_services.robot.importers import deployment_file, isaac_lab_observations
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import (
    DeploymentSection,
    broadcast,
    collapse_if_equal,
)
from policyfuzz_services.robot.importers.isaac_lab_observations import Articulation, JointSelection
from policyfuzz_services.robot.values import GainList, Numbers

_POSITION_ACTION = "JointPositionAction"
# The second is the usual name of such a term in Isaac Lab's and mjlab's own tasks.
_POSITION_KINDS = (_POSITION_ACTION, "joint_pos")
_OTHER_KINDS = {"vel": "sets joint speeds", "effort|torque": "sets joint torques"}


def _as_list_of_pairs(clip: Any) -> Any:
    """Wraps a single [low, high] in a list, and returns any other value as it is."""
    return [clip] if isinstance(clip, list) and clip and not isinstance(clip[0], list) else clip


class _Action(JointSelection):
    """One term under `actions`: its joints, and the scale, offset and clip of their targets."""

    IRRELEVANT = ("asset_name", "debug_vis")

    class_type: deployment_file.PythonName | None = None
    scale: Numbers | None = None
    offset: Numbers | None = None
    use_default_offset: bool | None = None
    clip: Annotated[list[deployment_file.Bounds], BeforeValidator(_as_list_of_pairs)] | None = None


class _Ranges(DeploymentSection):
    """The ranges of the three speed commands."""

    # A heading reaches the policy as a rate of turn within ang_vel_z.
    IRRELEVANT = ("heading",)

    lin_vel_x: deployment_file.Bounds | None = None
    lin_vel_y: deployment_file.Bounds | None = None
    ang_vel_z: deployment_file.Bounds | None = None


class _Command(DeploymentSection):
    """One term under `commands`."""

    # These say where commands come from, on the robot or in training. A campaign draws its own.
    IRRELEVANT = (
        *("input_source", "fixed_command", "keyboard", "class_type", "asset_name", "debug_vis"),
        *("resampling_time_range", "rel_standing_envs", "rel_heading_envs", "heading_command"),
        "heading_control_stiffness",
    )

    ranges: _Ranges | None = None
    limit_ranges: _Ranges | None = None
    """The ranges at the end of a curriculum."""


class IsaacLabFile(DeploymentSection):
    """The keys of an Isaac Lab or mjlab deployment file."""

    joint_ids_map: deployment_file.Motors
    """The number of each joint's motor, with the joints in the order of training."""
    step_dt: Positive
    stiffness: GainList
    damping: GainList
    default_joint_pos: Numbers
    commands: dict[str, _Command] | None = None
    actions: dict[str, _Action] = Field(min_length=1)
    observations: dict[str, Any] = Field(min_length=1)

    @field_validator("actions", mode="before")
    @classmethod
    def _require_position_actions(cls, actions: Any) -> Any:
        """Refuses any action that is not a target for joint angles.

        This check comes first, since that action's keys would otherwise be blamed.
        """
        if not isinstance(actions, dict):
            return actions
        for name, keys in actions.items():
            class_type = keys.get("class_type") if isinstance(keys, dict) else None
            kind = re.split("[.:]", str(class_type or name))[-1]
            if kind in _POSITION_KINDS:
                continue
            effects = [text for key, text in _OTHER_KINDS.items() if re.search(key, kind.lower())]
            effect = effects[0] if effects else f"is not known to be a {_POSITION_ACTION}"
            raise ValueError(
                f"has {name!r:.60}, which {effect}; policyfuzz runs only actions that are targets "
                f"for joint angles ({_POSITION_ACTION})"
            )
        return actions


def isaac_lab_robot(
    file: IsaacLabFile, scene: RobotInfo, assumptions: Assumptions
) -> dict[str, Any]:
    """Translates an Isaac Lab file into the keys under `robot`, and adds its guesses to the assumptions.

    A key that is None or empty is unset.
    """
    motors = file.joint_ids_map
    joints = deployment_file.joints_of_motors(motors, scene, "joint_ids_map")
    pose = broadcast(file.default_joint_pos, len(motors), "default_joint_pos", "joints")
    robot = Articulation([joints[motor] for motor in motors], pose)
    driven, action_keys = _read_actions(file, robot, assumptions)
    names = [robot.names[index] for index in driven]
    listed = [name for action in file.actions.values() for name in action.joint_names or ()]
    if listed != robot.names:
        assumptions.guesses["joints"] = (
            "The scene's actuators are taken to be in the order of the motors that joint_ids_map "
            f"counts, which makes {', '.join(names[:3])} the policy's first joints."
        )
    kp, kd = (_gains_by_motor(file, key, assumptions) for key in ("stiffness", "damping"))
    angles = dict(zip(motors, pose, strict=True))
    held = {
        name: deployment_file.held_joint_keys(kp[motor], kd[motor], angles.get(motor, 0))
        for motor, name in joints.items()
        if name not in names and motor in kp and motor in kd
    }
    if stiff := [name for name, keys in held.items() if keys["kp"]]:
        assumptions.guesses["held_joints"] = (
            f"The policy does not drive {', '.join(stiff)}. The deployment file gives them no "
            "target, so they are held at their default angles, or at 0 if they have none."
        )
    terms, actions = file.observations, list(file.actions)
    observations = isaac_lab_observations.Observations(terms, robot, driven, actions, assumptions)
    return {
        **deployment_file.timing_keys(file.step_dt, scene.timestep),
        "joints": names,
        "default_pose": [pose[index] for index in driven],
        "kp": collapse_if_equal([kp[motors[index]] for index in driven]),
        "kd": collapse_if_equal([kd[motors[index]] for index in driven]),
        "held_joints": held,
        **action_keys,
        "command": _read_commands(file.commands or {}, observations.commands, assumptions),
        **observations.robot_keys,
    }


def _gains_by_motor(file: IsaacLabFile, key: str, assumptions: Assumptions) -> dict[int, float]:
    """Returns each motor's stiffness or damping, which the file lists in the motors' order."""
    motors, gains = file.joint_ids_map, getattr(file, key)
    if len(gains) > max(motors):
        return dict(enumerate(gains))
    gains = broadcast(gains, len(motors), key, "motors in joint_ids_map")
    by_motor = dict(zip(sorted(motors), gains, strict=True))
    if by_motor != dict(zip(motors, gains, strict=True)):
        assumptions.guesses["kp" if key == "stiffness" else "kd"] = (
            f"{key} has no entry for the motors that joint_ids_map skips. It is read in the order "
            "of the remaining motors, and not in the policy's order."
        )
    return by_motor


def _read_actions(
    file: IsaacLabFile, robot: Articulation, assumptions: Assumptions
) -> tuple[list[int], dict[str, Any]]:
    """Returns the indices of the joints that the policy drives, and the robot's action keys."""
    driven: list[int] = []
    scales, offsets, clips = list[float](), list[float](), list[list[float]]()
    for name, action in file.actions.items():
        place = f"actions.{name}"
        ids = action.resolve(robot, place)
        pose = [robot.default_pose[index] for index in ids]
        unclipped = [[float("-inf"), float("inf")]]
        driven += ids
        scales += broadcast(action.scale or [1], len(ids), f"{place}.scale", "joints")
        clips += broadcast(action.clip or unclipped, len(ids), f"{place}.clip", "joints")
        offsets += _action_offsets(name, action, pose, assumptions)
    if len(set(driven)) < len(driven):
        raise SetupError(f"the actions ({', '.join(file.actions)}) drive a joint twice.")
    bounds = [deployment_file.finite_bounds(pair) for pair in clips]
    if all(pair == bounds[0] for pair in bounds):
        bounds = bounds[:1]
    is_default = offsets == [robot.default_pose[index] for index in driven]
    return driven, {
        "action_scale": collapse_if_equal(scales),
        "action_offset": None if is_default else collapse_if_equal(offsets),
        "target_clip": None if all(map(deployment_file.is_unbounded, clips)) else bounds,
    }


def _action_offsets(
    name: str, action: _Action, pose: list[float], assumptions: Assumptions
) -> list[float]:
    """Returns the joint targets for an action of 0, and notes a guess if they are not stated."""
    offsets = broadcast(action.offset or [0], len(pose), f"actions.{name}.offset", "joints")
    if action.use_default_offset is not None:
        return pose if action.use_default_offset else offsets
    # The exporter works out the offsets only for a term named JointPositionAction. Under another
    # name it writes the configured 0, and drops the flag that replaces this by the default pose.
    if action.offset and (name == _POSITION_ACTION or action.offset != [0]):
        return offsets
    if any(pose):
        assumptions.guesses["action_offset"] = (
            f"actions.{name} lists no offset for each joint, so an action of 0 is taken for the "
            "default pose. If it was trained without use_default_offset, add action_offset: 0."
        )
    return pose


def _read_commands(
    commands: dict[str, _Command], observed: set[str], assumptions: Assumptions
) -> dict[str, Any]:
    """Returns the keys under `command` for the file's one speed command.

    `observed` holds the names of the commands that the policy sees, or "" for the only one.
    """
    names = sorted((commands.keys() | observed) - {""})
    if len(names) > 1:
        raise SetupError(
            f"there are the commands {', '.join(names)}, but policyfuzz has one, of three speeds."
        )
    command = commands.get(names[0]) if names else None
    ranges = command and (command.limit_ranges or command.ranges)
    if not ranges:
        return deployment_file.command_keys(None, assumptions) if observed else {}
    speeds = [ranges.lin_vel_x, ranges.lin_vel_y, ranges.ang_vel_z]
    return deployment_file.command_keys(speeds, assumptions)
