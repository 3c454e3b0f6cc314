"""A case with many coordinates, abridged for a page to those that are furthest from nominal."""

from collections.abc import Mapping

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.reporting.tables import Abridged

_MOST_UNFOLDED, _MOST_NAMED, _DIGITS = 16, 4, 3


def has_many_coordinates(space: InputSpace) -> bool:
    """Returns whether a case names too many coordinates to be read at a glance."""
    varying = sum(coordinate.varies for coordinate in space.coordinates)
    return not space.cyclic and varying > _MOST_UNFOLDED


def abridge_case(text: str, values: Array, space: InputSpace) -> str | Abridged:
    """Returns a case's text, which is abridged if there are many coordinates."""
    if not has_many_coordinates(space):
        return text
    if not space.is_disturbed:
        return Abridged("The whole case", text)
    rows = [
        (float(c.severity(np.array([value]))[0]), f"{c.name}={c.show(value, _DIGITS)}")
        for c, value in zip(space.coordinates, values, strict=True)
        if c.role == "disturbance" and c.varies
    ]
    changes = [change for severity, change in sorted(rows, key=lambda row: -row[0]) if severity]
    if len(changes) <= _MOST_NAMED:
        return Abridged(f"Off nominal: {', '.join(changes) or 'nothing'}", text)
    count = f"{len(changes):,} coordinates off nominal"
    # Naming a few of many that are equally far would blame those.
    if (at_ends := sum(severity >= 1 for severity, _ in rows)) > _MOST_NAMED:
        return Abridged(f"{count}, {at_ends:,} of them at an end of their range", text)
    return Abridged(f"{count}; the furthest are {', '.join(changes[:_MOST_NAMED])}", text)


def abridge_reported_case(
    text: str, reported: Mapping[str, float | str], space: InputSpace | None
) -> str | Abridged:
    """Returns `abridge_case` of a result's case, which gives each choice by its meaning."""
    if not space or list(reported) != [c.name for c in space.coordinates]:
        return text
    values = [_stored_value(c, reported[c.name]) for c in space.coordinates]
    return abridge_case(text, np.array(values), space)


def _stored_value(coordinate: Coordinate, reported: float | str) -> float:
    """Returns the number that an input holds for a value as a result reports it."""
    if not coordinate.labels:
        return float(reported)
    codes = np.arange(len(coordinate.labels)) + (coordinate.low or 0)
    amounts = coordinate.amounts(codes)
    meanings = coordinate.labels if amounts is None else amounts.tolist()
    return float(codes[np.argmax([meaning == reported for meaning in meanings])])
