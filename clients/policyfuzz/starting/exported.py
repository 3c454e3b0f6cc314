"""The base of the models of deployment files, in which every key is used, listed or refused."""

import math
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model, Whole, explain

_MOST_KEYS_SHOWN = 20


class Exported(Model):
    """A part of a deployment file. Its fields are the keys that are used."""

    IRRELEVANT: ClassVar[tuple[str, ...]] = ()
    """The keys that are known not to change what the policy sees or does."""

    @model_validator(mode="before")
    @classmethod
    def _without_irrelevant(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: each for key, each in values.items() if not cls.is_irrelevant(key, each)}

    @classmethod
    def is_irrelevant(cls, key: Any, value: Any) -> bool:
        return key in cls.IRRELEVANT

    @classmethod
    def read(cls, values: Any, place: str = "") -> Self:
        """Validates the part of a file that lies under the key `place`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            unknown = [
                ".".join(map(str, (place, *each["loc"]) if place else each["loc"]))
                for each in error.errors()
                if each["type"] == "extra_forbidden"
            ]
            if unknown:
                raise unknown_keys(unknown) from error
            raise SetupError(
                f"in {place}, {explain(error)}" if place else explain(error)
            ) from error


def unknown_keys(keys: list[str]) -> SetupError:
    shown = ", ".join(f"{key!r:.100}" for key in keys[:_MOST_KEYS_SHOWN])
    return SetupError(
        f"policyfuzz does not know {shown}, which could change what the policy sees or does. "
        "Delete what is named here from a copy of the file, and set whatever it does in the "
        "campaign file that init then writes."
    )


def _as_slice(value: Any) -> Any:
    """Reads the ways in which exporters write a slice, and "all joints"."""
    if value is None or value == []:
        return slice(None)
    parts = r"slice\((None|-?\d+), ?(None|-?\d+), ?(None|-?\d+)\)"
    if isinstance(value, str) and (found := re.fullmatch(parts, value)):
        return slice(*(None if part == "None" else int(part) for part in found.groups()))
    return value


def is_everything(value: Any) -> bool:
    """Returns whether a list of ids or names is unset, and so selects everything."""
    return bool(_as_slice(value) == slice(None))


def _indices(value: Any) -> list[int] | slice:
    value = _as_slice(value)
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        if value.step != 0 and all(part is None or type(part) is int for part in parts):
            return value
    elif isinstance(value, list) and all(type(each) is int and each >= 0 for each in value):
        return value
    raise ValueError(f"should be a list of indices, a slice or null, not {value!r:.60}")


def _distinct(motors: list[int]) -> list[int]:
    if len(set(motors)) < len(motors):
        raise ValueError("lists a motor twice")
    return motors


def _ordered(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or any(map(math.isnan, bounds)) or bounds[0] > bounds[1]:
        raise ValueError(f"should be [low, high], not {bounds!r:.60}")
    return bounds


Indices = Annotated[Any, AfterValidator(_indices)]
"""A list of indices, or a slice."""
Motors = Annotated[list[Whole], Field(min_length=1), AfterValidator(_distinct)]
Bounds = Annotated[list[float], AfterValidator(_ordered)]
"""The lowest and the highest value, each of which may be infinite."""
Names = Annotated[
    list[str], BeforeValidator(lambda names: [names] if type(names) is str else names)
]
