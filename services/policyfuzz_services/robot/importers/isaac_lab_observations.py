"""Translates the observation terms of an Isaac Lab task."""

import re
from dataclasses import dataclass
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import (
    unknown_keys_error,
)
from policyfuzz_services.robot.importers.isaac_lab_actions import Actions
from policyfuzz_services.robot.importers.isaac_lab_commands import Commands
from policyfuzz_services.robot.importers.isaac_lab_config import TrainingConfig
from policyfuzz_services.robot.importers.isaac_lab_joints import Articulation
from policyfuzz_services.robot.importers.isaac_lab_term_keys import (
    AssetKeys,
    GroupFlags,
    SensorKeys,
    TermKeys,
    TermParameters,
)
from policyfuzz_services.robot.importers.term_names import ISAAC_LAB_TERMS, MOTION_COMMAND
from policyfuzz_services.robot.spec import SPEED_COMMANDS

# robot_lab's term for wheeled robots.
_WITHOUT_WHEELS = "joint_pos_rel_without_wheel"
_TERMS = ISAAC_LAB_TERMS | {_WITHOUT_WHEELS: ("joint_positions",)}
_JOINT_TERMS = ("joint_positions", "joint_angles", "joint_velocities", *MOTION_COMMAND)
_PARAMETERS = {
    **dict.fromkeys(("angular_velocity", "linear_velocity"), ("asset_cfg", "sensor_name")),
    **dict.fromkeys(("gravity", "joint_angles", "joint_velocities"), ("asset_cfg",)),
    "joint_positions": ("asset_cfg", "wheel_asset_cfg"),
    "last_action": ("action_name",),
    "phase": ("period", "command_name"),
    "height_scan": ("sensor_cfg", "offset"),
}
_SIZES = {"phase": 2, "motion_anchor_orientation": 6}
_USUAL_SCAN_OFFSET = 0.5


@dataclass(frozen=True)
class TaskContext:
    """What the translation of observation terms needs to know about the rest of a task."""

    robot: Articulation
    actions: Actions
    commands: Commands
    config: TrainingConfig
    assumptions: Assumptions
    phase_stops: bool | None = None
    """Whether a gait's phase is 0 while the robot is told to stand; None if that is unknown."""


def observation_keys(stated: dict[str, Any], context: TaskContext) -> dict[str, Any]:
    """Returns the robot's keys for the terms, or groups of terms, under `observations`."""
    groups = _policy_groups(stated)
    # Unitree's controller has one such flag for all groups.
    whole_frames = any(terms.get("use_gym_history") is True for terms in groups.values())
    if len(groups) == 1:
        ((name, terms),) = groups.items()
        group = _Group(name, terms, context, whole_frames, shares_clip=True)
        return {"observation": group.terms, "clip": group.clip, "history": group.frames}
    inputs = {name: _Group(name, terms, context, whole_frames) for name, terms in groups.items()}
    return {
        "observation_groups": {
            name: {"terms": group.terms, "history": group.frames} if group.frames else group.terms
            for name, group in inputs.items()
        }
    }


def follows_motion(robot_keys: dict[str, Any]) -> bool:
    """Whether the translated observation has a term that shows a motion."""
    groups = robot_keys.get("observation_groups", {"": robot_keys.get("observation")}).values()
    terms = (t for group in groups for t in (group["terms"] if type(group) is dict else group))
    return any((t["term"] if type(t) is dict else t).startswith("motion_") for t in terms)


class _Group:
    """Translates the terms of one input of the policy."""

    def __init__(
        self,
        name: str,
        group: dict[str, Any],
        context: TaskContext,
        whole_frames: bool,
        shares_clip: bool = False,
    ) -> None:
        """Reads the group's terms. With `shares_clip`, one clip on all may become `robot.clip`."""
        self._context, self._robot = context, context.robot
        self._place, self._guesses = f"observations.{name}".rstrip("."), context.assumptions.guesses
        flags = {key: value for key, value in group.items() if key in GroupFlags.model_fields}
        self._options = GroupFlags.read(flags, self._place)
        self._functions = {
            key: _function_name(key, group[key]) for key in group if key not in flags
        }
        self._refuse_unknown_terms()
        terms = {key: TermKeys.read(group[key], f"{self._place}.{key}") for key in self._functions}
        self._check_place_of_scale_first(list(group), terms)
        self.frames = self._shared_history(terms) if whole_frames else None
        self.clip = self._shared_clip(terms) if shares_clip else None
        self.terms = [part for key in terms for part in self._translate_term(key, terms[key])]

    def _refuse_unknown_terms(self) -> None:
        """Raises SetupError if there are no terms, or if one has no counterpart in policyfuzz."""
        unknown = [
            f"{name!r:.60}" if function == name else f"{name!r:.60} ({function:.60})"
            for name, function in self._functions.items()
            if function not in _TERMS
        ]
        if unknown:
            raise SetupError(
                f"policyfuzz has no observation term {', '.join(unknown)}. Remove it from a copy "
                "of the file, and then add it to the campaign file as an expression or a function."
            )
        if not self._functions:
            raise SetupError(f"{self._place} lists no term.")

    def _check_place_of_scale_first(self, keys: list[str], terms: dict[str, TermKeys]) -> None:
        """Notes a guess if `scale_first` stands after a term that clips, and so may not apply."""
        before = keys[: keys.index("scale_first")] if self._options.scale_first else []
        if doubtful := [name for name in before if name in terms and terms[name].clips]:
            self._guesses["clip"] = (
                f"scale_first is applied to all terms, though it stands after {', '.join(doubtful)}"
                ", and Unitree's controller applies it only to the terms that follow it."
            )

    def _shared_history(self, terms: dict[str, TermKeys]) -> int | None:
        """Returns the number of whole frames, or None if each term has its own history."""
        lengths = {term.frames for term in terms.values()}
        if lengths == {1}:
            return None
        if len(lengths) > 1:
            raise SetupError("use_gym_history needs the same history_length on every term.")
        return lengths.pop()

    def _shared_clip(self, terms: dict[str, TermKeys]) -> list[float] | None:
        """Returns the clip that follows the scales, if all terms have the same."""
        first = next(iter(terms.values()))
        is_shared = all(term.clip == first.clip for term in terms.values())
        if self._options.scale_first and is_shared and first.clip and first.clips:
            return deployment_file.finite_bounds(first.clip)
        return None

    def _translate_term(self, name: str, stated: TermKeys) -> list[Any]:
        """Returns one term of the deployment file as entries of `robot.observation`."""
        place, kinds = f"{self._place}.{name}", _TERMS[self._functions[name]]
        parameters = stated.params or TermParameters()
        if kinds == ("command",) and parameters.command_name == "motion":
            kinds = MOTION_COMMAND
        allowed = _PARAMETERS.get(kinds[0], ("command_name",))
        if foreign := [
            key for key, value in parameters if value is not None and key not in allowed
        ]:
            raise unknown_keys_error([f"{place}.params.{key}" for key in foreign])
        parts = [self._term_part(name, kind, stated) for kind in kinds]
        size = sum(width for _, width, _ in parts)
        if stated.size not in (None, size):
            raise SetupError(f"{place} has {stated.size} values, but that term gives {size}.")
        scale = deployment_file.broadcast(stated.scale or [1], size, f"{place}.scale", "values")
        frames, clip = 1 if self.frames else stated.frames, self._term_clip(place, stated, scale)
        history, terms = frames if frames > 1 and len(parts) == 1 else None, []
        for kind, width, keys in parts:
            own, scale = scale[:width], scale[width:]
            terms += [
                deployment_file.observation_term(kind, own, clip=clip, history=history, **keys)
            ]
        if frames > 1 and not history:
            return deployment_file.stacked_by_age(terms, range(frames)[::-1])
        return terms

    def _term_part(self, name: str, kind: str, stated: TermKeys) -> tuple[str, int, dict[str, Any]]:
        """Returns the name, the number of values and the parameters of a term's counterpart."""
        place, parameters = f"{self._place}.{name}", stated.params or TermParameters()
        robot, actions = self._robot, self._context.actions
        ids = (parameters.asset_cfg or AssetKeys()).resolve(robot, f"{place}.params.asset_cfg")
        if kind in _JOINT_TERMS:
            keys = {"joints": [robot.names[i] for i in ids] if ids != actions.driven else None}
            if wheels := parameters.wheel_asset_cfg:
                zeroed = wheels.resolve(robot, f"{place}.params.wheel_asset_cfg")
                keys["zeroed"] = [robot.names[index] for index in zeroed]
                if ids != sorted(ids):
                    self._guesses["zeroed"] = (
                        f"{name} shows 0 for the wheels. robot_lab zeroes the places that they "
                        "have in the robot's own order, which may be other joints in this term."
                    )
            elif self._functions[name] == _WITHOUT_WHEELS:
                raise SetupError(f"{place}.params has no wheel_asset_cfg.")
            if kind == "joint_angles" and not stated.func:
                kind = self._kind_of_joint_pos(ids)
            return kind, len(ids), keys
        if len(ids) < len(robot.names):
            raise unknown_keys_error([f"{place}.params.asset_cfg.joint_ids"])
        if kind == "command":
            commands, is_speed = self._context.commands, "velocity" in name
            names = commands.names(name, parameters.command_name, stated.stated_size, is_speed)
            return kind, len(names), {"names": None if names == list(SPEED_COMMANDS) else names}
        if kind == "last_action":
            everything = range(len(actions.driven))
            columns = actions.columns.get(parameters.action_name or "")
            if parameters.action_name and not columns:
                raise SetupError(f"{place}.params.action_name is none of the file's actions.")
            if columns and columns != everything:
                text = f"last_action[{columns.start}:{columns.stop}]"
                return "expression", len(columns), {"expression": text}
            return kind, len(everything), {}
        if kind == "phase":
            return kind, _SIZES[kind], self._phase_keys(place, parameters)
        if kind == "height_scan":
            return kind, *self._scan(name, parameters)
        if parameters.sensor_name:
            # mjlab puts the name of the entity before that of its sensor.
            return "sensor", 3, {"name": parameters.sensor_name.rpartition("/")[2]}
        return kind, _SIZES.get(kind, 3), {}

    def _kind_of_joint_pos(self, ids: list[int]) -> str:
        """Guesses whether joint_pos holds relative or absolute angles, and returns that kind.

        Isaac Lab's tasks call the relative angles joint_pos; Unitree's controller does not.
        """
        has_controller_names = bool({"joint_pos_rel", "joint_vel_rel"} & self._functions.keys())
        kind, other = "joint_positions", "joint_angles"
        if has_controller_names:
            kind, other = other, kind
        if any(self._robot.default_pose[index] for index in ids):
            meaning = "as they are" if has_controller_names else "minus the default pose"
            self._guesses[kind] = (
                f"The term joint_pos is taken for the angles {meaning}; the deployment file does "
                f"not say. For the other meaning, write {other}."
            )
        return kind

    def _phase_keys(self, place: str, parameters: TermParameters) -> dict[str, Any]:
        """Returns a gait phase's keys, and notes any guess that it runs on while standing."""
        if not parameters.period:
            raise SetupError(f"{place}.params has no period.")
        if self._context.phase_stops is None:
            self._guesses["zero_below"] = (
                "The gait phase runs on while the robot is told to stand, as in unitree_rl_lab. In "
                "unitree_rl_mjlab it is 0 then; for that, add zero_below: 0.1 to the term phase."
            )
        return {"period": parameters.period, "zero_below": self._context.phase_stops and 0.1}

    def _scan(self, name: str, parameters: TermParameters) -> tuple[int, dict[str, Any]]:
        """Returns the number of points and the keys of a height scan."""
        keys = self._context.config.scan_keys((parameters.sensor_cfg or SensorKeys()).name)
        if keys is None:
            keys = {}
            self._guesses["height_scan"] = (
                f"{name} is taken for Isaac Lab's usual scan: 17 by 11 points, 0.1 m apart, around "
                "the base. A humanoid's often lies around its torso; then name that as `body`. "
                "mjlab's has an offset of 0."
            )
        if "x" in keys:
            count = len(keys["x"]) * len(keys["y"])
        else:
            sides, step = keys.get("size", (1.6, 1.0)), keys.get("resolution", 0.1)
            count = (round(sides[0] / step) + 1) * (round(sides[1] / step) + 1)
        offset = _USUAL_SCAN_OFFSET if parameters.offset is None else parameters.offset
        return count, keys | {"offset": offset}

    def _term_clip(self, place: str, stated: TermKeys, scale: list[float]) -> list[float] | None:
        """Returns the bounds on a term's values before they are scaled."""
        if self.clip or not (stated.clip and stated.clips):
            return None
        if not self._options.scale_first:
            return deployment_file.finite_bounds(stated.clip)
        if len(set(scale)) > 1 or not scale[0]:
            raise SetupError(
                f"with scale_first, {place} needs one scale other than 0, or the clip of all terms."
            )
        return deployment_file.finite_bounds(sorted(bound / scale[0] for bound in stated.clip))


def _policy_groups(stated: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the terms of each of the policy's inputs. Ungrouped terms have an empty name."""
    groups = {
        name: keys
        for name, keys in stated.items()
        if isinstance(keys, dict)
        and keys
        and not keys.keys() & {"params", "scale", "clip", "func", "noise"}
        and any(isinstance(value, dict) for value in keys.values())
    }
    if len(groups) < len(stated):
        return {"": stated}
    # Only training feeds the critic.
    return {name: terms for name, terms in groups.items() if name != "critic"} or groups


def _function_name(name: str, keys: Any) -> str:
    """Returns the name of a term's function. Unitree's exporter keeps only that of the term."""
    function = keys.get("func") if isinstance(keys, dict) else None
    last = re.split("[.:]", str(function))[-1] if function else str(name)
    parameters = keys.get("params") if isinstance(keys, dict) else None
    if not function and name not in _TERMS and re.search("commands?$", last):
        # Tasks give a term for a further command a name of their own.
        return "command" if type(parameters) is dict and parameters.get("command_name") else last
    return name if last == "builtin_sensor" and name in ("base_ang_vel", "base_lin_vel") else last
