"""Turns what both kinds of deployment file state into the keys under `robot`.

The base of the models of deployment files, in which every key is used, listed or refused.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model, Whole, explain_validation_error
from policyfuzz_services.domain.robot import COMMANDS, RobotInfo
from policyfuzz_services.init.draft import Draft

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
                f"in {place}, {explain_validation_error(error)}"
                if place
                else explain_validation_error(error)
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


_MILD_COMMANDS = ([0, 0.8], [-0.2, 0.2], [-0.3, 0.3])
# A campaign file holds only finite numbers, so this stands for an open end of a clip.
_UNBOUNDED = 1e9


def short(values: Sequence[Any]) -> Any:
    """Returns the one value of a list whose values are all equal, and otherwise the list."""
    return values[0] if all(each == values[0] for each in values) else list(values)


def one_for_each(values: Sequence[Any], count: int, key: str, things: str) -> list[Any]:
    if len(values) not in (1, count):
        raise SetupError(f"{key} has {len(values)} entries, but there are {count} {things}.")
    return list(values) * (count // len(values))


def finite(bounds: Sequence[float]) -> list[float]:
    return [min(max(each, -_UNBOUNDED), _UNBOUNDED) for each in bounds]


def is_open(bounds: Sequence[float]) -> bool:
    return all(map(math.isinf, bounds))


def term(name: str, scale: Sequence[float] | None = None, /, **more: Any) -> Any:
    """Returns an observation term in its shortest form."""
    keys = {key: each for key, each in more.items() if each}
    if scale and set(scale) != {1}:
        keys = {"scale": short(scale), **keys}
    return {"term": name, **keys} if keys else name


def timing(step_seconds: float, longest_timestep: float) -> dict[str, Any]:
    """Returns the longest physics step that divides the policy's step."""
    decimation = max(1, math.ceil(step_seconds / longest_timestep - 1e-9))
    return {"timestep": round(step_seconds / decimation, 12), "decimation": decimation}


def commands(ranges: Sequence[Sequence[float] | None] | None, draft: Draft) -> dict[str, Any]:
    """Returns the commands for the ranges of the three speeds, or mild ones for None."""
    if ranges is None:
        draft.remarks.append(
            "The commands lie in modest ranges; set those that the robot will get."
        )
        ranges = _MILD_COMMANDS
    return {
        name: bounds[0] if bounds[0] == bounds[1] else {"range": list(bounds)}
        for name, bounds in zip(COMMANDS, ranges, strict=True)
        if bounds
    }


def joints_of_motors(motors: Sequence[int], scene: RobotInfo, key: str) -> dict[int, str]:
    """Returns each motor's joint, for a scene whose actuators are in the order of the motors."""
    if max(motors) < len(scene.joints):
        return dict(enumerate(scene.joints))
    if len(motors) == len(scene.joints):
        # The numbering has gaps for motors that this model of the robot lacks.
        return dict(zip(sorted(motors), scene.joints, strict=True))
    raise SetupError(
        f"{key} has {len(motors)} motors, up to number {max(motors) + 1}, but the scene has "
        f"{len(scene.joints)} actuators; name the scene of this very robot with --scene."
    )


def held(kp: float, kd: float, angle: float) -> dict[str, float]:
    return {"kp": kp, "kd": kd} | ({"angle": angle} if angle else {})
