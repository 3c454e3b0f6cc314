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

from policyfuzz_services.robot.importers.onnx_holosoma import CONFIG, flatten_config

Value = TypeVar("Value")

# The metadata's names for each of a robot's keys that holds numbers; the first one found counts.
_NUMBER_KEYS = {
    "kp": ("joint_stiffness", "kp"),
    "kd": ("joint_damping", "kd"),
    "default_pose": ("default_joint_pos", "default_dof_pos", f"{CONFIG}.default_joint_angles"),
    "action_scale": ("action_scale", f"{CONFIG}.action_scale"),
}
_MOTOR_KEYS = {
    "armature": (f"{CONFIG}.dof_armature_list",),
    "torque_limit": (f"{CONFIG}.dof_effort_limit_list",),
}
_COMMAND_RANGES = ("lin_vel_x", "lin_vel_y", "ang_vel_yaw")
_TERM_NAMES = ("observation_names", f"{CONFIG}.observation_names")
# The names for each key of a term.
_TERM_SETTING_KEYS = {
    "scale": ("observation_terms_scale", f"{CONFIG}.observation_scales"),
    "clip": ("observation_terms_clip",),
    "history": (
        "observation_history_lengths",
        "observation_terms_history_length",
        f"{CONFIG}.history_length",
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
    # The lowest and highest forward, sideways and turning speeds of training.
    command_ranges: list[list[float]] | None = None
    observation_clip: MetadataEntry[float] | None = None
    gait_period: MetadataEntry[float] | None = None
    # The body whose pose a tracking policy follows, and the bodies of its motion, base first.
    anchor: MetadataEntry[str] | None = None
    bodies: MetadataEntry[list[str]] | None = None
    # Training's `armature` and `torque_limit`, which serve a scene that has none.
    motors: dict[str, MetadataEntry[list[float]]] = field(default_factory=dict)
    is_holosoma: bool = False
    # These come from the graph. A size of 0 is unknown.
    holds_motion: bool = False
    motion_rate: float | None = None
    input_size: int = 0
    input_deviations: list[float] = field(default_factory=list)
    # The keys that were neither used nor known to be irrelevant.
    unused: list[str] = field(default_factory=list)

    @property
    def describes_robot(self) -> bool:
        """Whether the metadata records anything that a robot's keys are compared with."""
        entries = (self.joints, self.driven, self.action_clip, self.step_seconds, self.terms)
        return bool(self.numbers) or any(entries)

    @property
    def is_tracking(self) -> bool:
        """Whether the policy follows a reference motion, which its file need not hold."""
        return self.holds_motion or bool(self.anchor) or "motion" in self.commands


def read_metadata(metadata: Mapping[str, str], ignored: Collection[str] = ()) -> RobotRecord:
    """Parses ONNX metadata into a robot's settings, and passes over the `ignored` keys."""
    remaining = {key: _decode_value(text) for key, text in metadata.items() if key not in ignored}
    with suppress(LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError):
        remaining |= flatten_config(remaining[CONFIG])
        del remaining[CONFIG]
    remaining = {key: remaining[key] for key in remaining if key not in ignored}
    remaining = {key: value for key, value in remaining.items() if value not in (None, [])}

    def take(keys: tuple[str, ...], read: Callable[[Any], Value]) -> MetadataEntry[Value] | None:
        """Parses the first of `keys` that is present, and marks it and equal synonyms as used.

        A value that cannot be read, or that contradicts its synonym, is left to be reported.
        """
        entries: list[MetadataEntry[Value]] = []
        for key in (key for key in keys if key in remaining):
            with suppress(TypeError, ValueError):
                entries.append(MetadataEntry(key, read(remaining[key])))
                if key.startswith(CONFIG) or entries[-1].value == entries[0].value:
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
    ranges = None
    with suppress(LookupError, TypeError, ValueError):
        ranges = [_parse_range(remaining["command_ranges"][name]) for name in _COMMAND_RANGES]
    return RobotRecord(
        joints=take(("joint_names", "dof_names"), _parse_names),
        driven=take(("action_joint_names",), _parse_names),
        numbers=numbers,
        action_clip=take(("clip_actions", f"{CONFIG}.action_clip_value"), _parse_positive),
        step_seconds=take((f"{CONFIG}.control_period", "control_dt", "step_dt"), _parse_positive),
        terms=terms,
        term_settings={name: entry for name, entry in term_settings.items() if entry},
        commands=commands.value if commands else [],
        command_ranges=ranges,
        observation_clip=take((f"{CONFIG}.clip_observations",), _parse_positive),
        gait_period=take((f"{CONFIG}.gait_period",), _parse_positive),
        anchor=take(("anchor_body_name", f"{CONFIG}.body_name_ref"), _parse_name),
        bodies=take(("body_names",), _parse_names),
        motors={
            name: entry
            for name, keys in _MOTOR_KEYS.items()
            if (entry := take(keys, _parse_numbers))
        },
        is_holosoma="dof_names" in metadata,
        unused=[key for key in remaining if not _IRRELEVANT.fullmatch(key)],
    )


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
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError("Names should be text.")
    return names


def _parse_name(value: Any) -> str:
    """Returns a metadata value as one name, and raises an error if it is not one."""
    (name,) = _parse_names(value)
    return name


def _parse_range(value: Any) -> list[float]:
    """Returns a metadata value as its lower and upper bound, and raises ValueError otherwise."""
    low, high = sorted(_parse_numbers(value))
    return [low, high]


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
