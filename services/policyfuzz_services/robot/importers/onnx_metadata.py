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
_NUMBER_KEYS = {
    "kp": ("joint_stiffness", "kp"),
    "kd": ("joint_damping", "kd"),
    "default_pose": ("default_joint_pos", "default_dof_pos", f"{_CONFIG}.default_joint_angles"),
    "action_scale": ("action_scale", f"{_CONFIG}.action_scale"),
}
_TERM_NAMES = ("observation_names", f"{_CONFIG}.observation_names")
# The names for each key of a term.
_TERM_SETTING_KEYS = {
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
class MetadataEntry(Generic[Value]):
    """A value in ONNX metadata, with the key under which it was found."""

    key: str
    value: Value


@dataclass(frozen=True)
class RobotRecord:
    """A robot's settings as ONNX metadata records them. What it lacks is None or empty."""

    # All the robot's joints in the policy's order, and those that it drives if they are fewer.
    joints: MetadataEntry[list[str]] | None = None
    driven: MetadataEntry[list[str]] | None = None
    # One number, or one for each joint, under the name of the robot's key.
    numbers: dict[str, MetadataEntry[list[float]]] = field(default_factory=dict)
    action_clip: MetadataEntry[float] | None = None
    step_seconds: MetadataEntry[float] | None = None
    terms: MetadataEntry[list[str]] | None = None
    # The numbers of every term, under the name of the term's key, such as `scale`.
    term_settings: dict[str, MetadataEntry[list[list[float]]]] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    # The keys that were neither used nor known to be irrelevant.
    unused: list[str] = field(default_factory=list)

    @property
    def describes_robot(self) -> bool:
        """Whether the metadata records anything that a robot's keys are compared with."""
        entries = (self.joints, self.driven, self.action_clip, self.step_seconds, self.terms)
        return bool(self.numbers) or any(entries)


def read_metadata(metadata: Mapping[str, str], ignored: Collection[str]) -> RobotRecord:
    """Parses ONNX metadata into a robot's settings, and passes over the `ignored` keys."""
    remaining = {key: _decode_value(text) for key, text in metadata.items() if key not in ignored}
    with suppress(LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError):
        remaining |= _flatten_holosoma_config(remaining[_CONFIG])
        del remaining[_CONFIG]
    remaining = {key: remaining[key] for key in remaining if key not in ignored}
    remaining = {key: value for key, value in remaining.items() if value is not None}

    def take(keys: tuple[str, ...], read: Callable[[Any], Value]) -> MetadataEntry[Value] | None:
        """Parses the first of `keys` that is present, and marks it and equal synonyms as used.

        A value that cannot be read, or that contradicts its synonym, is left to be reported.
        """
        entries: list[MetadataEntry[Value]] = []
        for key in (key for key in keys if key in remaining):
            with suppress(TypeError, ValueError):
                entries.append(MetadataEntry(key, read(remaining[key])))
                if key.startswith(_CONFIG) or entries[-1].value == entries[0].value:
                    del remaining[key]
        return entries[0] if entries else None

    terms = take(_TERM_NAMES, _parse_names)

    def parse_per_term(value: Any) -> list[list[float]]:
        """Parses a value into one list of numbers for each observation term."""
        parts = [_parse_numbers(part, ";", finite=False) for part in _split_items(value, ",")]
        # Whoever ignores the terms' names ignores all about them.
        fits = len(parts) == len(terms.value) if terms else not set(ignored).isdisjoint(_TERM_NAMES)
        if not fits:
            raise ValueError("There should be one for each term.")
        return parts

    numbers = {
        name: entry for name, keys in _NUMBER_KEYS.items() if (entry := take(keys, _parse_numbers))
    }
    if "kp" in numbers and "kd" in numbers:
        # The exporters read the simulator's servos, so a PD law in Python is recorded as 0 or 1.
        gains = set(zip(numbers["kp"].value, numbers["kd"].value, strict=False))
        if gains <= {(0, 0), (1, 0)}:
            del numbers["kp"], numbers["kd"]
    term_settings = {name: take(keys, parse_per_term) for name, keys in _TERM_SETTING_KEYS.items()}
    commands = take(("command_names",), _parse_names)
    return RobotRecord(
        joints=take(("joint_names", "dof_names"), _parse_names),
        driven=take(("action_joint_names",), _parse_names),
        numbers=numbers,
        action_clip=take(("clip_actions", f"{_CONFIG}.action_clip_value"), _parse_positive),
        step_seconds=take((f"{_CONFIG}.control_period",), _parse_positive),
        terms=terms,
        term_settings={name: entry for name, entry in term_settings.items() if entry},
        commands=commands.value if commands else [],
        unused=[key for key in remaining if not _IRRELEVANT.fullmatch(key)],
    )


def _flatten_holosoma_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the action, timing and observation settings of holosoma's config as flat keys."""
    robot, settings = config.get("robot", {}), dict[str, Any]()
    control = robot.get("control", {})
    if angles := robot.get("init_state", {}).get("default_joint_angles"):
        settings["default_joint_angles"] = [angles[name] for name in robot["dof_names"]]
    if control.get("action_scales_by_effort_limit_over_p_gain"):
        # The keys of the gains are parts of the joints' names.
        gains = [
            [gain for part, gain in control["stiffness"].items() if part in name][-1]
            for name in robot["dof_names"]
        ]
        limits = zip(robot["dof_effort_limit_list"], gains, strict=True)
        scale = control["action_scale"]
        settings["action_scale"] = [scale * limit / gain for limit, gain in limits]
    else:
        settings["action_scale"] = control.get("action_scale")
    if control.get("clip_actions"):
        settings["action_clip_value"] = control["action_clip_value"]
    if control.get("control_type", "P") != "P":
        settings["control_type"] = control["control_type"]
    if simulation := config.get("simulator", {}).get("config", {}).get("sim"):
        settings["control_period"] = simulation["control_decimation"] / simulation["fps"]
    if group := config.get("observation", {}).get("groups", {}).get("actor_obs"):
        # holosoma joins its terms in alphabetical order.
        terms = dict(sorted(group["terms"].items()))
        settings["observation_names"] = list(terms)
        settings["observation_scales"] = [term.get("scale", 1) for term in terms.values()]
        settings["history_length"] = [group.get("history_length", 1)] * len(terms)
        settings |= {f"{name}.clip": term.get("clip") for name, term in terms.items()}
    return {f"{_CONFIG}.{key}": value for key, value in settings.items()}


def _decode_value(text: str) -> Any:
    """Returns a metadata value parsed as JSON, or None if it is empty, or else its text.

    holosoma writes JSON, and the other exporters write text with commas.
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text.strip() in ("", "None") else text


def _split_items(value: Any, separator: str) -> list[Any]:
    """Returns a value as a list: text is split at `separator`, and a single value is wrapped."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(separator)]
    return value if isinstance(value, list) else [value]


def _parse_names(value: Any) -> list[str]:
    """Returns a metadata value as a list of names, and raises TypeError if it is not one."""
    names = _split_items(value, ",")
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Names should be text.")
    return names


def _parse_numbers(value: Any, separator: str = ",", finite: bool = True) -> list[float]:
    """Returns a metadata value as a list of numbers, or raises ValueError if it is not one.

    Infinities are refused too if `finite` is set.
    """
    numbers = [float(item) for item in _split_items(value, separator)]
    if not numbers or any(map(math.isnan, numbers)) or (finite and any(map(math.isinf, numbers))):
        raise ValueError("A number is missing, or is not finite.")
    return numbers


def _parse_positive(value: Any) -> float:
    """Returns a metadata value as one number above 0, and raises ValueError otherwise."""
    (number,) = _parse_numbers(value)
    if number <= 0 or isinstance(value, bool):
        raise ValueError("It should be a number above 0.")
    return number
