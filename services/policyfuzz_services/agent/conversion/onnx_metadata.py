"""Reads what mjlab, BeyondMimic and holosoma record about a robot in an ONNX file's metadata.

Each key is used, is known to say nothing about how the policy acts, or is reported by name.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_CONFIG = "experiment_config"
# The metadata's names for each of a robot's keys that holds numbers; the first one found counts.
_NUMBERS = {
    "kp": ("joint_stiffness", "kp"),
    "kd": ("joint_damping", "kd"),
    "default_pose": ("default_joint_pos", "default_dof_pos", f"{_CONFIG}.default_joint_angles"),
    "action_scale": ("action_scale", f"{_CONFIG}.action_scale"),
}
_TERM_NAMES = ("observation_names", f"{_CONFIG}.observation_names")
# The names for each key of a term.
_OF_TERMS = {
    "scale": ("observation_terms_scale", f"{_CONFIG}.observation_scales"),
    "clip": ("observation_terms_clip",),
    "history": (
        "observation_history_lengths",
        "observation_terms_history_length",
        f"{_CONFIG}.history_length",
    ),
    "flattens": ("observation_terms_flatten_history_dim",),
}
# Where the file came from, and what the scene and the campaign state for themselves.
_IRRELEVANT = re.compile(
    # A key such as obs_normalizer_path names something that acts.
    r"(?!.*(obs|action|norm|stat(istic)?s|filter|motion))"
    r"(\w+[_.])?(authors?|licen[cs]e|version|date|timestamp|description|comments?|notes?|url|commit"
    r"|hash|sha\d*|producer|framework|library|exporter|source|checkpoint|seed|algo(rithm)?|epoch"
    r"|iterations?|timesteps|path)"
    r"|((model|policy|robot|run|task|experiment|env)_)?(name|id)|task|env|robot"
    r"|(created|exported|trained|converted|generated)(_\w+)?|(git|wandb)_\w+|(pkg|onnx)\..*"
    r"|command_ranges|robot_urdf",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Entry(Generic[Value]):
    """A value, with the key under which the metadata has it."""

    key: str
    value: Value


@dataclass(frozen=True)
class RobotRecord:
    # All the robot's joints in the policy's order, and those that it drives if they are fewer.
    joints: Entry[list[str]] | None = None
    driven: Entry[list[str]] | None = None
    # By the key of the robot: one number, or one for each joint.
    numbers: dict[str, Entry[list[float]]] = field(default_factory=dict)
    action_clip: Entry[float] | None = None
    step_seconds: Entry[float] | None = None
    terms: Entry[list[str]] | None = None
    # By the key of a term: the numbers of each term.
    of_terms: dict[str, Entry[list[list[float]]]] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    @property
    def describes_robot(self) -> bool:
        """Whether it records anything that the keys of a robot are held to."""
        entries = (self.joints, self.driven, self.action_clip, self.step_seconds, self.terms)
        return bool(self.numbers) or any(entries)


def read_metadata(metadata: Mapping[str, str], ignored: Collection[str]) -> RobotRecord:
    left = {key: _decoded(text) for key, text in metadata.items() if key not in ignored}
    with suppress(LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError):
        left |= _of_holosoma(left[_CONFIG])
        del left[_CONFIG]
    left = {key: value for key, value in left.items() if key not in ignored and value is not None}

    def take(keys: tuple[str, ...], read: Callable[[Any], Value]) -> Entry[Value] | None:
        """A value that cannot be read, or that contradicts its synonym, is left to be reported."""
        found: list[Entry[Value]] = []
        for key in (key for key in keys if key in left):
            with suppress(TypeError, ValueError):
                found.append(Entry(key, read(left[key])))
                if key.startswith(_CONFIG) or found[-1].value == found[0].value:
                    del left[key]
        return found[0] if found else None

    terms = take(_TERM_NAMES, _names)

    def for_each_term(value: Any) -> list[list[float]]:
        parts = [_numbers(part, ";", finite=False) for part in _items(value, ",")]
        # Whoever ignores the terms' names ignores all about them.
        fits = len(parts) == len(terms.value) if terms else not set(ignored).isdisjoint(_TERM_NAMES)
        if not fits:
            raise ValueError("There should be one for each term.")
        return parts

    numbers = {name: entry for name, keys in _NUMBERS.items() if (entry := take(keys, _numbers))}
    if "kp" in numbers and "kd" in numbers:
        # The exporters read the simulator's servos, so a PD law in Python is recorded as 0 or 1.
        gains = set(zip(numbers["kp"].value, numbers["kd"].value, strict=False))
        if gains <= {(0, 0), (1, 0)}:
            del numbers["kp"], numbers["kd"]
    of_terms = {name: take(keys, for_each_term) for name, keys in _OF_TERMS.items()}
    commands = take(("command_names",), _names)
    return RobotRecord(
        joints=take(("joint_names", "dof_names"), _names),
        driven=take(("action_joint_names",), _names),
        numbers=numbers,
        action_clip=take(("clip_actions", f"{_CONFIG}.action_clip_value"), _positive),
        step_seconds=take((f"{_CONFIG}.control_period",), _positive),
        terms=terms,
        of_terms={name: entry for name, entry in of_terms.items() if entry},
        commands=commands.value if commands else [],
        unused=[key for key in left if not _IRRELEVANT.fullmatch(key)],
    )


def _of_holosoma(config: dict[str, Any]) -> dict[str, Any]:
    """Returns what concerns the adapter in the configuration of a whole experiment."""
    robot, found = config.get("robot", {}), dict[str, Any]()
    control = robot.get("control", {})
    if angles := robot.get("init_state", {}).get("default_joint_angles"):
        found["default_joint_angles"] = [angles[name] for name in robot["dof_names"]]
    if control.get("action_scales_by_effort_limit_over_p_gain"):
        # The keys of the gains are parts of the joints' names.
        gains = [
            [gain for part, gain in control["stiffness"].items() if part in name][-1]
            for name in robot["dof_names"]
        ]
        limits = zip(robot["dof_effort_limit_list"], gains, strict=True)
        found["action_scale"] = [control["action_scale"] * limit / gain for limit, gain in limits]
    else:
        found["action_scale"] = control.get("action_scale")
    if control.get("clip_actions"):
        found["action_clip_value"] = control["action_clip_value"]
    if control.get("control_type", "P") != "P":
        found["control_type"] = control["control_type"]
    if simulation := config.get("simulator", {}).get("config", {}).get("sim"):
        found["control_period"] = simulation["control_decimation"] / simulation["fps"]
    if group := config.get("observation", {}).get("groups", {}).get("actor_obs"):
        # holosoma joins its terms in alphabetical order.
        terms = dict(sorted(group["terms"].items()))
        found["observation_names"] = list(terms)
        found["observation_scales"] = [term.get("scale", 1) for term in terms.values()]
        found["history_length"] = [group.get("history_length", 1)] * len(terms)
        found |= {f"{name}.clip": term.get("clip") for name, term in terms.items()}
    return {f"{_CONFIG}.{key}": value for key, value in found.items()}


def _decoded(text: str) -> Any:
    """holosoma writes JSON, and the others write text with commas."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text.strip() in ("", "None") else text


def _items(value: Any, separator: str) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(separator)]
    return value if isinstance(value, list) else [value]


def _names(value: Any) -> list[str]:
    names = _items(value, ",")
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Names should be text.")
    return names


def _numbers(value: Any, separator: str = ",", finite: bool = True) -> list[float]:
    numbers = [float(item) for item in _items(value, separator)]
    if not numbers or any(math.isnan(n) or (finite and math.isinf(n)) for n in numbers):
        raise ValueError("A number is missing, or is not finite.")
    return numbers


def _positive(value: Any) -> float:
    (number,) = _numbers(value)
    if number <= 0 or isinstance(value, bool):
        raise ValueError("It should be a number above 0.")
    return number
