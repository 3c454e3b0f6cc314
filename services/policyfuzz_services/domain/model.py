"""The base class of settings, the values that users write in them, and their error messages."""

import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.times import parse_duration


class Model(BaseModel):
    """Frozen, validated settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_inf_nan="strings",
        # A process uses few of the models, and building all their validators slows its start.
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Builds the model from a user's values, or raises `SetupError` starting with `where`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SetupError(f"{where}: {explain_validation_error(error, cls)}") from error

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Builds the model from the entries of `options` that name its fields, and removes those.

        An entry that is None counts as not given.
        """
        values = {key: options.pop(key, None) for key in cls.model_fields}
        given = {key: value for key, value in values.items() if value is not None}
        return cls.parse(given, "Invalid option")

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed, without validating them."""
        return self.model_copy(update=changes)


def omitted_unless_set(default: Any, **constraints: Any) -> Any:
    """Declares a field that is left out of the JSON while it has its default.

    Use this where a hash or a documented JSON shape must stay the same when a field is added: in a
    spec, whose JSON is a result's identity, in a bundle, and in the output of `--json`.
    """
    return Field(default=default, exclude_if=lambda value: value == default, **constraints)


def is_off(value: Any) -> bool:
    """Returns whether a user's value switches something off: `off`, `no`, `none`, false or null."""
    is_word = isinstance(value, str) and value.strip().lower() in ("off", "no", "none")
    return is_word or value is None or value is False


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def explain_validation_error(error: ValidationError, model: object = None) -> str:
    """Returns a sentence about pydantic's first complaint, with the key and what was expected."""
    # A misspelt key also makes the right one missing, and is the better thing to report.
    problem = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    path = problem["loc"]
    key = ".".join(map(str, path))
    if problem["type"] == "extra_forbidden":
        known = _known_keys(model, path[:-1])
        advice = suggest(str(path[-1]), known) if known else "none is expected here."
        return f"unknown key {key!r}; {advice}"
    if problem["type"] == "missing":
        return f"{key!r} is missing."
    if problem["type"] == "value_error":
        complaint = str(problem["ctx"]["error"])
    elif problem["type"] in ("model_type", "dict_type"):
        complaint = f"should hold keys and values, not {problem['input']!r:.60}"
    else:
        complaint = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
    sentence = complaint if complaint.endswith("?") else f"{complaint}."
    return f"{key!r} {sentence}" if key else sentence


def _parse_real(value: Any) -> float:
    """Reads a finite number, also from text such as "1e-3"."""
    return float(_parse_decimal(value, "a number such as 0.5 or 1e-3"))


def _parse_rate(value: Any) -> float:
    """Reads a rate strictly between 0 and 1, written as a number or a percentage."""
    text = str(value).strip()
    with suppress(ValueError):
        rate = _parse_decimal(text.removesuffix("%"), "") / (100 if text.endswith("%") else 1)
        if 0 < float(rate) < 1:
            return float(rate)
    raise ValueError(f"should be between 0 and 1, such as 1e-4, 0.05 or 5%, not {value!r:.60}")


def _parse_whole(value: Any) -> int:
    """Reads an integer, also from text such as "100_000" or "1e5"."""
    example = "a whole number such as 100000, 100_000 or 1e5"
    number = _parse_decimal(value, example)
    if number.copy_abs() >= 2**63 or number != number.to_integral_value():
        raise ValueError(f"should be {example}, not {value!r:.60}")
    return int(number)


def _parse_seconds(value: Any) -> float:
    """Reads a duration with units, or a bare number of seconds."""
    if (seconds := parse_duration(value)) is not None:
        return seconds
    return float(_parse_decimal(value, "a duration such as 40ms, 90s, 15m or 1h30m"))


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_parse_real)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_real)]
Rate = Annotated[float, BeforeValidator(_parse_rate)]
"""A number strictly between 0 and 1, such as 0.05 or "5%"."""
Whole = Annotated[int, Field(ge=0), BeforeValidator(_parse_whole)]
"""An integer of 0 or more."""
Count = Annotated[int, Field(gt=0), BeforeValidator(_parse_whole)]
"""An integer of 1 or more."""
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_parse_seconds)]
"""A duration above 0, such as 90, "500ms" or "1h30m"."""
Instant = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_parse_seconds)]
"""A time of 0 or more, written like `Seconds`."""


def split_address(address: str, example: str = "127.0.0.1:50051") -> tuple[str, int]:
    """Returns the host and the port of a HOST:PORT address, and refuses any other text."""
    match = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address.strip(), re.ASCII)
    if not match or int(match[2]) >= 2**16:
        raise SetupError(f"{address!r} should be HOST:PORT, such as {example}.")
    return match[1], int(match[2])


def _known_keys(annotation: Any, path: tuple[int | str, ...]) -> list[str]:
    """Returns the keys that a model accepts at a nested path."""
    if isinstance(annotation, type) and hasattr(annotation, "model_fields"):
        if not path:
            return list(annotation.model_fields)
        return _known_keys(annotation.model_fields[path[0]].annotation, path[1:])
    if typing.get_origin(annotation) in (dict, list):
        path = path[1:]
    return [key for inner in typing.get_args(annotation) for key in _known_keys(inner, path)]


def _parse_decimal(value: Any, example: str) -> Decimal:
    """Reads a finite number exactly. `example` tells the user what was expected."""
    with suppress(InvalidOperation):
        if (number := Decimal(str(value))).is_finite():
            return number
    raise ValueError(f"should be {example}, not {value!r:.60}")
