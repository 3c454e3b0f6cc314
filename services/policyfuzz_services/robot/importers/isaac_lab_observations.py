"""Reads the `observations` of an Isaac Lab deployment file, and the joints that terms select."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Positive, Whole
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import (
    DeploymentSection,
    unknown_keys_error,
)
from policyfuzz_services.robot.values import Numbers

_TERMS = {
    "base_ang_vel": "angular_velocity",
    "base_lin_vel": "linear_velocity",
    "projected_gravity": "gravity",
    **dict.fromkeys(("velocity_commands", "keyboard_velocity_commands"), "command"),
    **dict.fromkeys(("generated_commands", "command"), "command"),
    "joint_pos_rel": "joint_positions",
    "joint_pos": "joint_angles",
    **dict.fromkeys(("joint_vel_rel", "joint_vel"), "joint_velocities"),
    **dict.fromkeys(("last_action", "actions"), "last_action"),
    **dict.fromkeys(("gait_phase", "phase"), "phase"),
}
_JOINT_TERMS = ("joint_positions", "joint_angles", "joint_velocities")
_PARAMETERS = {
    **dict.fromkeys(("angular_velocity", "linear_velocity"), ("asset_cfg", "sensor_name")),
    **dict.fromkeys(("gravity", *_JOINT_TERMS), ("asset_cfg",)),
    "command": ("command_name",),
    "last_action": ("action_name",),
    "phase": ("period", "command_name"),
}
_SPEED_COMMANDS = ("base_velocity", "twist")


@dataclass(frozen=True)
class Articulation:
    """The robot's joints in the order of training, which `joint_ids` count."""

    names: list[str]
    """The joints' names in the scene."""
    default_pose: list[float]


class JointSelection(DeploymentSection):
    """The keys with which an action or observation term selects joints, by index or by name."""

    joint_ids: deployment_file.Indices = slice(None)
    joint_names: deployment_file.Names | None = None
    """Regular expressions, from which Isaac Lab worked out the ids."""
    preserve_order: bool = False

    def resolve(self, robot: Articulation, place: str) -> list[int]:
        """Returns the indices of the selected joints, in the order of the selection."""
        everything, by_name = list(range(len(robot.names))), self._match_names(robot, place)
        if self.joint_ids == slice(None):
            if by_name is None and self.joint_names and self.preserve_order:
                raise SetupError(
                    f"{place}.joint_names orders joints that the scene does not have by these "
                    "names; give their joint_ids."
                )
            return by_name or everything
        ids = everything[self.joint_ids] if isinstance(self.joint_ids, slice) else self.joint_ids
        if not ids or max(ids) >= len(everything):
            raise SetupError(
                f"{place}.joint_ids should pick from the {len(everything)} joints of joint_ids_map."
            )
        is_ordered = self.preserve_order and by_name != ids
        if by_name and (set(by_name) != set(ids) or is_ordered):
            raise SetupError(
                f"{place}.joint_names and joint_ids pick different joints of the scene, so its "
                "actuators are not in the order of the motors; reorder them in the scene."
            )
        return list(ids)

    def _match_names(self, robot: Articulation, place: str) -> list[int] | None:
        """Returns the indices of the joints that `joint_names` match.

        The result is None if there are no names, or if the scene calls its joints otherwise.
        """
        try:
            matches = [
                [index for index, name in enumerate(robot.names) if re.fullmatch(pattern, name)]
                for pattern in self.joint_names or ()
            ]
        except re.error as error:
            problem = f"{place}.joint_names holds no regular expression"
            raise SetupError(f"{problem}: {error}.") from error
        if not matches or not all(matches):
            return None
        ids = list(dict.fromkeys(index for indices in matches for index in indices))
        return ids if self.preserve_order else sorted(ids)


class _Asset(JointSelection):
    """A term's `asset_cfg`, which selects joints of the robot."""

    name: Literal["robot"] = "robot"

    @classmethod
    def is_irrelevant(cls, key: Any, value: Any) -> bool:
        """Whether a key is an unset selection, as exporters write for bodies, sites and so on."""
        return str(key).endswith(("_names", "_ids")) and deployment_file.selects_everything(value)


class _Parameters(DeploymentSection):
    """The `params` of an observation term."""

    # mjlab's randomisation of the encoders in training.
    IRRELEVANT = ("biased",)

    asset_cfg: _Asset | None = None
    sensor_name: str | None = None
    command_name: str | None = None
    action_name: str | None = None
    period: Positive | None = None


class _Term(DeploymentSection):
    """One observation term of the deployment file."""

    # Noise is added only in training.
    IRRELEVANT = ("noise",)

    func: deployment_file.PythonName | None = None
    params: _Parameters | None = None
    clip: deployment_file.Bounds | None = None
    scale: Numbers | None = None
    history_length: Whole | None = None
    flatten_history_dim: Literal[True] = True
    modifiers: None = None

    @property
    def frames(self) -> int:
        """The number of steps of this term that the policy sees."""
        return self.history_length or 1

    @property
    def clips(self) -> bool:
        """Whether the term has a clip with a finite bound."""
        return self.clip is not None and not deployment_file.is_unbounded(self.clip)


class _Options(DeploymentSection):
    """The flags of Unitree's controller that stand among the terms of an observation group."""

    scale_first: bool = False
    use_gym_history: bool = False


class Observations:
    """Translates a deployment file's observation terms into `robot_keys`, the robot's keys."""

    def __init__(
        self,
        stated: dict[str, Any],
        robot: Articulation,
        driven: list[int],
        actions: list[str],
        assumptions: Assumptions,
    ) -> None:
        """Reads and translates the `stated` terms.

        `driven` holds the indices of the policy's joints, and `actions` the names of its action
        terms.
        """
        self._robot, self._driven, self._actions, self._draft = robot, driven, actions, assumptions
        self._place, group = _policy_group(stated)
        self.commands: set[str] = set()
        """The names of the commands that the terms show, or "" where a term names none."""
        flags = {key: value for key, value in group.items() if key in _Options.model_fields}
        self._options = _Options.read(flags, self._place)
        self._functions = {
            key: _function_name(key, group[key]) for key in group if key not in flags
        }
        self._refuse_unknown_terms()
        terms = {key: _Term.read(group[key], f"{self._place}.{key}") for key in self._functions}
        self._check_place_of_scale_first(list(group), terms)
        self._frames, self._clip = self._shared_history(terms), self._shared_clip(terms)
        self.robot_keys = {
            "observation": [self._translate_term(name, term) for name, term in terms.items()],
            "clip": self._clip,
            "history": self._frames,
        }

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
                "of the file, and then add it to the campaign file as {function: module:name}."
            )
        if not self._functions:
            raise SetupError(f"{self._place} lists no term.")

    def _check_place_of_scale_first(self, keys: list[str], terms: dict[str, _Term]) -> None:
        """Notes a guess if `scale_first` stands after a term that clips, and so may not apply."""
        before = keys[: keys.index("scale_first")] if self._options.scale_first else []
        if doubtful := [name for name in before if name in terms and terms[name].clips]:
            self._draft.guesses["clip"] = (
                f"scale_first is applied to all terms, though it stands after {', '.join(doubtful)}"
                ", and Unitree's controller applies it only to the terms that follow it."
            )

    def _shared_history(self, terms: dict[str, _Term]) -> int | None:
        """Returns the number of whole frames, or None if each term has its own history."""
        lengths = {term.frames for term in terms.values()}
        if not self._options.use_gym_history or lengths == {1}:
            return None
        if len(lengths) > 1:
            raise SetupError("use_gym_history needs the same history_length on every term.")
        return lengths.pop()

    def _shared_clip(self, terms: dict[str, _Term]) -> list[float] | None:
        """Returns the clip that follows the scales, if all terms have the same."""
        first = next(iter(terms.values()))
        is_shared = all(term.clip == first.clip for term in terms.values())
        if self._options.scale_first and is_shared and first.clip and first.clips:
            return deployment_file.finite_bounds(first.clip)
        return None

    def _translate_term(self, name: str, stated: _Term) -> Any:
        """Returns one term of the deployment file as an entry of `robot.observation`."""
        place, kind = f"{self._place}.{name}", _TERMS[self._functions[name]]
        parameters = stated.params or _Parameters()
        given = [key for key, value in parameters if value is not None]
        if foreign := [key for key in given if key not in _PARAMETERS[kind]]:
            raise unknown_keys_error([f"{place}.params.{key}" for key in foreign])
        asset, size = parameters.asset_cfg or _Asset(), 3
        ids, keys = asset.resolve(self._robot, f"{place}.params.asset_cfg"), dict[str, Any]()
        if kind in _JOINT_TERMS:
            size = len(ids)
            if ids != self._driven:
                keys["joints"] = [self._robot.names[index] for index in ids]
            if kind == "joint_angles" and not stated.func:
                kind = self._kind_of_joint_pos(ids)
        elif len(ids) < len(self._robot.names):
            raise unknown_keys_error([f"{place}.params.asset_cfg.joint_ids"])
        elif kind == "command":
            self._record_command(name, parameters.command_name)
        elif kind == "last_action":
            size = len(self._driven)
            if parameters.action_name and [parameters.action_name] != self._actions:
                raise SetupError(f"{place}.params.action_name is not the file's only action.")
        elif kind == "phase":
            size, keys["period"] = 2, self._phase_period(place, parameters)
        elif parameters.sensor_name:
            # mjlab puts the name of the entity before that of its sensor.
            kind, keys["name"] = "sensor", parameters.sensor_name.rpartition("/")[2]
        scale = deployment_file.broadcast(stated.scale or [1], size, f"{place}.scale", "values")
        history = stated.frames if stated.frames > 1 and not self._frames else None
        clip = self._term_clip(place, stated, scale)
        return deployment_file.observation_term(kind, scale, clip=clip, history=history, **keys)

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
            self._draft.guesses[kind] = (
                f"The term joint_pos is taken for the angles {meaning}; the deployment file does "
                f"not say. For the other meaning, write {other}."
            )
        return kind

    def _record_command(self, name: str, command: str | None) -> None:
        """Records the command that a term shows, and refuses one that is not of speeds."""
        is_speed = "velocity" in self._functions[name] or "velocity" in name
        if command and not is_speed and command not in _SPEED_COMMANDS:
            raise SetupError(
                f"{self._place}.{name} shows the command {command!r:.60}, but policyfuzz has only "
                f"a command of three speeds ({' or '.join(_SPEED_COMMANDS)})."
            )
        self.commands.add(command or "")

    def _phase_period(self, place: str, parameters: _Parameters) -> float:
        """Returns a gait phase's period, and notes the guess that it runs on while standing."""
        if not parameters.period:
            raise SetupError(f"{place}.params has no period.")
        self._draft.guesses["zero_below"] = (
            "The gait phase runs on while the robot is told to stand, as in unitree_rl_lab. In "
            "unitree_rl_mjlab it is 0 then; for that, add zero_below: 0.1 to the term phase."
        )
        return parameters.period

    def _term_clip(self, place: str, stated: _Term, scale: list[float]) -> list[float] | None:
        """Returns the bounds on a term's values before they are scaled."""
        if self._clip or not (stated.clip and stated.clips):
            return None
        if not self._options.scale_first:
            return deployment_file.finite_bounds(stated.clip)
        if len(set(scale)) > 1 or not scale[0]:
            raise SetupError(
                f"with scale_first, {place} needs one scale other than 0, or the clip of all terms."
            )
        return deployment_file.finite_bounds(sorted(bound / scale[0] for bound in stated.clip))


def _policy_group(stated: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the dotted key and the terms of the policy's observation group."""
    groups = {
        name: keys
        for name, keys in stated.items()
        if name not in _TERMS
        and isinstance(keys, dict)
        and keys
        and not keys.keys() & {"params", "scale", "clip", "func"}
        and any(isinstance(value, dict) for value in keys.values())
    }
    if len(groups) < len(stated):
        return "observations", stated
    # Only training feeds the critic.
    inputs = [name for name in groups if name != "critic"]
    if len(inputs) != 1:
        raise SetupError(
            f"observations has the groups {', '.join(groups)}, but a robot's policy gets one input."
        )
    return f"observations.{inputs[0]}", groups[inputs[0]]


def _function_name(name: str, keys: Any) -> str:
    """Returns the name of a term's function. Unitree's exporter keeps only that of the term."""
    function = keys.get("func") if isinstance(keys, dict) else None
    last = re.split("[.:]", str(function))[-1] if function else str(name)
    return name if last == "builtin_sensor" and name in ("base_ang_vel", "base_lin_vel") else last
