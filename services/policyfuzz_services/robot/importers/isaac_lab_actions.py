"""Translates the action terms of an Isaac Lab task."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import broadcast, collapse_if_equal
from policyfuzz_services.robot.importers.isaac_lab_joints import Articulation, JointSelection
from policyfuzz_services.robot.values import Numbers

_POSITION_ACTION, _RELATIVE = "JointPositionAction", "relative"
# Each class, and the usual name of such a term in Isaac Lab's and mjlab's own tasks.
_KINDS = {
    **dict.fromkeys((_POSITION_ACTION, "joint_pos"), "position"),
    **dict.fromkeys(("JointVelocityAction", "joint_vel"), "speed"),
    **dict.fromkeys(("JointEffortAction", "joint_effort"), "torque"),
    "RelativeJointPositionAction": _RELATIVE,
}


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
    use_zero_offset: bool = False
    clip: Annotated[list[deployment_file.Bounds], BeforeValidator(_as_list_of_pairs)] | None = None


class Actions:
    """Translates action terms into `robot_keys`: the policy's joints, their gains and targets."""

    def __init__(
        self, stated: dict[str, Any], robot: Articulation, assumptions: Assumptions
    ) -> None:
        """Reads the `stated` terms, in the order in which they share the policy's action."""
        self.driven: list[int] = []
        """The indices of the policy's joints in the articulation."""
        self.columns: dict[str, range] = {}
        """The elements of the action that each term takes."""
        self._robot, self._assumptions = robot, assumptions
        rows = [row for name in stated for row in self._read_term(name, stated[name])]
        if len(set(self.driven)) < len(self.driven):
            raise SetupError(f"the actions ({', '.join(stated)}) drive a joint twice.")
        kinds, kp, scales, offsets, clips = map(list, zip(*rows, strict=True))
        names, pose, kd = (
            [values[index] for index in self.driven]
            for values in (robot.names, robot.default_pose, robot.kd)
        )
        usual = [
            angle if kind == "position" else 0 for angle, kind in zip(pose, kinds, strict=True)
        ]
        self.robot_keys: dict[str, Any] = {
            "joints": names,
            "default_pose": pose,
            "kp": collapse_if_equal(kp),
            # One number would leave out the joints whose targets are torques.
            "kd": kd if "torque" in kinds else collapse_if_equal(kd),
            "held_joints": self._held_joints(),
            "actions": deployment_file.action_terms(kinds, list(map(str, names))),
            "action_scale": collapse_if_equal(scales),
            "action_offset": None if offsets == usual else collapse_if_equal(offsets),
            "target_clip": deployment_file.target_clip(clips),
        }

    def _read_term(self, name: str, keys: Any) -> list[tuple[Any, ...]]:
        """Returns the kind of target, kp, scale, offset and bounds of each joint of one term."""
        class_type = keys.get("class_type") if isinstance(keys, dict) else None
        class_name, place = re.split("[.:]", str(class_type or name))[-1], f"actions.{name}"
        # This check comes first, since the keys of another class would otherwise be blamed.
        if not (kind := _KINDS.get(class_name)):
            known = ", ".join(key for key in _KINDS if key.endswith("Action"))
            raise SetupError(f"{place} is a {class_name:.60}, and policyfuzz knows only {known}.")
        action = _Action.read(keys, place)
        ids = action.resolve(self._robot, place)
        self.columns[name] = range(len(self.driven), len(self.driven) + len(ids))
        self.driven += ids
        scales = broadcast(action.scale or [1], len(ids), f"{place}.scale", "joints")
        unclipped = [[-math.inf, math.inf]]
        clips = broadcast(action.clip or unclipped, len(ids), f"{place}.clip", "joints")
        rows: list[tuple[str, float, float, float, list[float]]] = []
        for index, scale, offset, clip in zip(
            ids, scales, self._offsets(name, action, kind, ids), clips, strict=True
        ):
            kp = self._robot.kp[index]
            if kind == _RELATIVE:
                # Isaac Lab adds this action to the angle at every physics step, and so the PD
                # law's first part is a constant torque.
                bounds = [kp * bound if math.isfinite(bound) else bound for bound in clip]
                rows.append(("torque", 0, kp * scale, kp * offset, bounds))
            elif kp and kind != "position":
                raise SetupError(
                    f"{place} sets the {kind} of {self._robot.names[index]}, whose stiffness is "
                    f"{kp:g}; policyfuzz needs 0 there."
                )
            else:
                rows.append((kind, kp, scale, offset, clip))
        return rows

    def _offsets(self, name: str, action: _Action, kind: str, ids: list[int]) -> list[float]:
        """Returns the targets for an action of 0, and notes a guess if they are not stated."""
        stated = [0] if action.use_zero_offset else action.offset or [0]
        offsets = broadcast(stated, len(ids), f"actions.{name}.offset", "joints")
        if kind != "position":
            return [0] * len(ids) if action.use_default_offset else offsets
        pose = [self._robot.default_pose[index] for index in ids]
        if action.use_default_offset is not None:
            return pose if action.use_default_offset else offsets
        # Unitree's exporter works out the offsets only for a term named JointPositionAction. Under
        # another name it writes the configured 0, and drops the flag use_default_offset.
        if action.offset and (name == _POSITION_ACTION or action.offset != [0]):
            return offsets
        if any(pose):
            self._assumptions.guesses["action_offset"] = (
                f"actions.{name} lists no offset for each joint, so an action of 0 is taken for "
                "the default pose. If it was trained without use_default_offset, add "
                "action_offset: 0."
            )
        return pose

    def _held_joints(self) -> dict[str, Any]:
        """Returns the gains and the angle of each joint that the policy does not drive."""
        robot = self._robot
        rows = zip(robot.names, robot.kp, robot.kd, robot.default_pose, strict=True)
        return {
            name: deployment_file.held_joint_keys(*row)
            for index, (name, *row) in enumerate(rows)
            if index not in self.driven
        }


def note_held_joints(held: dict[str, Any], assumptions: Assumptions) -> None:
    """Adds the guess about the angles of the joints that are held with some stiffness."""
    if stiff := [name for name, keys in held.items() if keys["kp"]]:
        assumptions.guesses["held_joints"] = (
            f"The policy does not drive {', '.join(stiff)}. The deployment file gives them no "
            "target, so they are held at their default angles, or at 0 if they have none."
        )
