"""The base of all settings, the ways people write numbers in them, and their error messages.

Addresses as users write them.
"""

import re
import typing
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError, suggest

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_DURATION_PART = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([a-z]+)\s*")


class Model(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str) -> Self:
        """Validates what a user wrote; `where` starts the message if it is wrong."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SetupError(f"{where}: {explain_validation_error(error, cls)}") from error

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> Self:
        """Removes its own keys from `options`; one that is None is not given."""
        own = {key: options.pop(key, None) for key in cls.model_fields}
        return cls.parse({k: each for k, each in own.items() if each is not None}, "Invalid option")

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def omitted_unless_set(default: Any, **constraints: Any) -> Any:
    """A field that is not written while it has its default.

    A release that lacks the field then still reads the document, and a bundle keeps its hash.
    """
    return Field(default=default, exclude_if=lambda value: value == default, **constraints)


def explain_validation_error(error: ValidationError, model: object = None) -> str:
    """Words the first problem with its key and what was expected."""
    # A misspelt key also makes the right one missing, and is the better thing to report.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path = problem["loc"]
    key = ".".join(map(str, path))
    if problem["type"] == "extra_forbidden":
        known = _keys_at(model, path[:-1])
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
    return f"{key!r} {complaint}." if key else f"{complaint}."


def _keys_at(annotation: Any, path: tuple[int | str, ...]) -> list[str]:
    if isinstance(annotation, type) and hasattr(annotation, "model_fields"):
        if not path:
            return list(annotation.model_fields)
        return _keys_at(annotation.model_fields[path[0]].annotation, path[1:])
    if typing.get_origin(annotation) in (dict, list):
        path = path[1:]
    return [key for inner in typing.get_args(annotation) for key in _keys_at(inner, path)]


def _number(value: Any, example: str) -> Decimal:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("nan")
    if not number.is_finite():
        raise ValueError(f"should be {example}, not {value!r:.60}")
    return number


def _real(value: Any) -> float:
    return float(_number(value, "a number such as 0.5 or 1e-3"))


def _rate(value: Any) -> float:
    text = str(value).strip()
    try:
        rate = _number(text.removesuffix("%"), "") / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = Decimal(0)
    if not 0 < float(rate) < 1:
        raise ValueError(f"should be between 0 and 1, such as 1e-4, 0.05 or 5%, not {value!r:.60}")
    return float(rate)


def _whole(value: Any) -> int:
    example = "a whole number such as 100000, 100_000 or 1e5"
    number = _number(value, example)
    if number.copy_abs() >= 2**63 or number != number.to_integral_value():
        raise ValueError(f"should be {example}, not {value!r:.60}")
    return int(number)


def _seconds(value: Any) -> float:
    example = "a duration such as 90s, 15m, 12h or 1h30m"
    text = str(value).lower()
    parts = _DURATION_PART.findall(text) if len(text) < 100 else []
    if parts and not _DURATION_PART.sub("", text) and all(u in _SECONDS_PER_UNIT for _, u in parts):
        return float(sum(_number(size, example) * _SECONDS_PER_UNIT[unit] for size, unit in parts))
    return float(_number(value, example))


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_real)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_real)]
Rate = Annotated[float, BeforeValidator(_rate)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]


def split_address(address: str, example: str = "127.0.0.1:50051") -> tuple[str, int]:
    found = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address.strip(), re.ASCII)
    if not found or int(found[2]) >= 2**16:
        raise SetupError(f"{address!r} should be HOST:PORT, such as {example}.")
    return found[1], int(found[2])
