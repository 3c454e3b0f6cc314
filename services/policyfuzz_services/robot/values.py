"""The kinds of value that a robot's keys take, and the matching of names by patterns."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.model import Real, as_list

EVERY_NAME = ".*"
_LONGEST_PATTERN = 200


def _clip_bounds(clip: list[float]) -> list[float]:
    """Returns a clip as [low, high]; a single number is a symmetric bound."""
    bounds = [-clip[0], clip[0]] if len(clip) == 1 else clip
    if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        raise ValueError(f"should be a number above 0, or [low, high], not {clip}")
    return bounds


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    """Returns the validator of a type, which is built once."""
    return TypeAdapter(annotation)


def _list_or_mapping_of(number: Any) -> BeforeValidator:
    """Returns a validator of numbers by joint, which complains only about the form it is given."""

    def validate(value: Any) -> Any:
        if isinstance(value, dict):
            return _adapter(dict[str, number]).validate_python(value)
        return _adapter(list[number]).validate_python(as_list(value))

    return BeforeValidator(validate)


def _parse_amount(value: Any) -> Any:
    """Reads a number that is fixed or varies, and explains the usual mistakes."""
    if isinstance(value, list):
        raise ValueError(f"is a list; write {{range: {value!r:.60}}}")
    if isinstance(value, Varying):
        return value
    if not isinstance(value, dict):
        return _adapter(Real).validate_python(value)
    choices = value.get("choices")
    if isinstance(choices, list) and not all(type(choice) in (int, float) for choice in choices):
        raise ValueError("should have numbers as its choices")
    return Varying.model_validate(value)


Gain = Annotated[Real, Field(ge=0)]
Numbers = Annotated[list[Real], BeforeValidator(as_list)]
"""One number for all elements, or one for each."""
GainList = Annotated[list[Gain], BeforeValidator(as_list)]
Clip = Annotated[Numbers, AfterValidator(_clip_bounds)]
Names = Annotated[Sequence[str], BeforeValidator(as_list)]
"""Names, or regular expressions that match whole names."""
PerJoint = Annotated[list[float] | dict[str, float], _list_or_mapping_of(Real)]
"""One number for all joints, a list with one for each, or numbers by name or pattern."""
Gains = Annotated[list[float] | dict[str, float], _list_or_mapping_of(Gain)]
"""Like `PerJoint`, for numbers that cannot be negative."""
Amount = Annotated[float | Varying, BeforeValidator(_parse_amount)]
"""A number that is fixed, or that varies between episodes."""


def largest_magnitude(amount: float | Varying) -> float:
    """Returns the largest absolute value that a fixed or varying amount can take."""
    if not isinstance(amount, Varying):
        return abs(amount)
    return float(np.abs(np.array(amount.choices or amount.bounds, float)).max())


def name_stem(name: str) -> str:
    """Returns a name without the prefix and the suffix by which URDF, MJCF and mjlab differ."""
    return name.rpartition("/")[2].lower().removesuffix("_joint")


def match_names(patterns: Sequence[str], names: Sequence[str], key: str, noun: str) -> list[int]:
    """Returns the indices of the names that the patterns select, pattern by pattern.

    A pattern is a name, or else a regular expression for whole names. One that selects nothing is
    refused, as a mistake in the setting `key`.
    """
    selected: list[int] = []
    for pattern in patterns:
        if pattern in names:
            selected.append(names.index(pattern))
            continue
        if len(pattern) > _LONGEST_PATTERN:
            raise SetupError(
                f"{key} has a pattern of more than {_LONGEST_PATTERN} characters; split it up."
            )
        try:
            expression = re.compile(pattern)
        except re.error:
            raise SetupError(
                f"{key} has {pattern!r:.60}, which is neither the name of a {noun} nor a regular "
                f"expression; write {EVERY_NAME} for any text."
            ) from None
        if not (matches := [i for i, name in enumerate(names) if expression.fullmatch(name)]):
            advice = suggest(pattern, filter(None, names))
            if any(pattern in name for name in names):
                advice = f"a pattern matches whole names, so write '.*{pattern:.60}.*'."
            raise SetupError(f"The robot has no {noun} {pattern!r:.60} for {key}; {advice}")
        selected += [index for index in matches if index not in selected]
    return selected


def per_joint(
    values: Sequence[float] | Mapping[str, float],
    joints: Sequence[str],
    key: str,
    default: Array | float = np.nan,
    others: Sequence[str] = (),
) -> Array:
    """Returns the setting `robot.key` with one number for each of the joints.

    In a mapping a joint's own name comes first, then a pattern, then `.*`, and then `default`,
    where NaN means that there is none. A pattern may also match only `others`, and is then unused.
    """
    if not isinstance(values, Mapping):
        if len(values) not in (1, len(joints)):
            raise SetupError(
                f"robot.{key} has {len(values)} numbers, but the policy drives {len(joints)} "
                "joints; give one number, or one for each. If it drives only some, list those "
                "under robot.joints."
            )
        return np.resize(np.array(values, dtype=np.float64), len(joints))
    numbers = np.full(len(joints), values.get(EVERY_NAME, default), dtype=np.float64)
    matched_by: dict[int, str] = {}
    for pattern in sorted(values.keys() - {EVERY_NAME, *joints}):
        for index in match_names([pattern], [*joints, *others], f"robot.{key}", "joint"):
            if index >= len(joints) or joints[index] in values:
                continue
            if values[first := matched_by.setdefault(index, pattern)] != values[pattern]:
                raise SetupError(
                    f"In robot.{key}, {first!r:.60} and {pattern!r:.60} both match the joint "
                    f"{joints[index]!r}, and give it different numbers."
                )
            numbers[index] = values[pattern]
    numbers[:] = [values.get(joint, number) for joint, number in zip(joints, numbers, strict=True)]
    if np.isnan(numbers).any():
        missing = joints[int(np.isnan(numbers).argmax())]
        raise SetupError(f"robot.{key} gives no number for the joint {missing!r}.")
    return numbers
