"""What the readers of all deployment files share.

Every key of such a file is used, is listed as irrelevant, or is refused by name.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model, Whole, explain_validation_error
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.runtime.yaml_files import PythonObject

_MAX_KEYS_SHOWN = 20
_MILD_COMMANDS = ([0, 0.8], [-0.2, 0.2], [-0.3, 0.3])
# A campaign file holds only finite numbers, so this stands for an open end of a clip.
_UNBOUNDED = 1e9
# mjlab and BeyondMimic tune each motor to 10 Hz and a damping ratio of 2.
_NATURAL_FREQUENCY, _DAMPING_RATIO = 20 * math.pi, 2


class Deployment(ABC):
    """A deployment file of one format, whose keys have been read."""

    FORMAT: ClassVar[str]
    """The format's name, with the key by which it is recognised."""

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        """Reads the `document` that is in `file`, and refuses keys that it cannot use."""
        self.file = file.parent.resolve() / file.name
        self.named_files: dict[str, str | Path | None] = {}
        """Where the format's own loader finds the `scene` and the `agent`. A relative path may
        start in any folder above the file.
        """
        self.has_own_scene = False
        """Whether the scene in use is that one, and not another that the user has named."""

    @staticmethod
    @abstractmethod
    def recognises(document: dict[str, Any]) -> bool:
        """Whether a document is of this format."""

    @abstractmethod
    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        """Returns the keys under `robot`, and adds any guesses to the assumptions.

        A key that is None or empty is unset.
        """


class DeploymentSection(Model):
    """A section of a deployment file. The model's fields are the keys that are used."""

    IRRELEVANT: ClassVar[tuple[str, ...]] = ()
    """The keys that are known not to change what the policy sees or does."""

    @model_validator(mode="before")
    @classmethod
    def _drop_irrelevant_keys(cls, values: Any) -> Any:
        """Removes the keys that are known not to matter, so that they are not refused."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if not cls.is_irrelevant(key, value)}

    @classmethod
    def is_irrelevant(cls, key: Any, value: Any) -> bool:
        """Whether a key is known not to change what the policy sees or does."""
        return key in cls.IRRELEVANT

    @classmethod
    def read(cls, values: Any, place: str = "") -> Self:
        """Validates the section under the key `place`, and refuses unknown keys by name."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            prefix = [place] if place else []
            extra = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
            if unknown := [".".join(map(str, [*prefix, *problem["loc"]])) for problem in extra]:
                raise unknown_keys_error(unknown) from error
            complaint = explain_validation_error(error)
            raise SetupError(f"in {place}, {complaint}" if place else complaint) from error


def _as_slice(value: Any) -> Any:
    """Returns a slice for an empty selection or for a slice's text. Other values are unchanged."""
    if value is None or value == []:
        return slice(None)
    parts = r"slice\((None|-?\d+), ?(None|-?\d+), ?(None|-?\d+)\)"
    if isinstance(value, str) and (match := re.fullmatch(parts, value)):
        return slice(*(None if part == "None" else int(part) for part in match.groups()))
    return value


def _validate_indices(value: Any) -> list[int] | slice:
    """Returns a selection of joints as a list of indices or a slice, or raises ValueError."""
    value = _as_slice(value)
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        if value.step != 0 and all(part is None or type(part) is int for part in parts):
            return value
    elif isinstance(value, list) and all(type(index) is int and index >= 0 for index in value):
        return value
    raise ValueError(f"should be a list of indices, a slice or null, not {value!r:.60}")


def _validate_distinct(motors: list[int]) -> list[int]:
    """Returns the motors, and raises ValueError if one is listed twice."""
    if len(set(motors)) < len(motors):
        raise ValueError("lists a motor twice")
    return motors


def _validate_bounds(bounds: list[float]) -> list[float]:
    """Returns a pair [low, high], and raises ValueError if it is not one."""
    if len(bounds) != 2 or any(map(math.isnan, bounds)) or bounds[0] > bounds[1]:
        raise ValueError(f"should be [low, high], not {bounds!r:.60}")
    return bounds


Indices = Annotated[Any, AfterValidator(_validate_indices)]
"""A list of indices, or a slice."""
Motors = Annotated[list[Whole], Field(min_length=1), AfterValidator(_validate_distinct)]
Bounds = Annotated[list[float], AfterValidator(_validate_bounds)]
"""The lowest and the highest value, each of which may be infinite."""
Names = Annotated[list[str], BeforeValidator(lambda name: [name] if type(name) is str else name)]

PythonName = Annotated[
    str, BeforeValidator(lambda name: name.name if isinstance(name, PythonObject) else name)
]
"""The dotted name of a function or class, as text or as a YAML tag."""


@contextmanager
def errors_naming(file: Path) -> Iterator[None]:
    """Puts the file's name before the message of any SetupError in the block."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{file}: {error}") from error


def unknown_keys_error(keys: list[str]) -> SetupError:
    """Returns the error for keys of a deployment file whose effect on the policy is unknown."""
    listing = ", ".join(f"{key!r:.100}" for key in keys[:_MAX_KEYS_SHOWN])
    return SetupError(
        f"policyfuzz does not know {listing}, which could change what the policy sees or does. "
        "Delete what is named here from a copy of the file, and set whatever it does in the "
        "campaign file that init then writes."
    )


def selects_everything(value: Any) -> bool:
    """Returns whether a list of ids or names is unset, and so selects everything."""
    return bool(_as_slice(value) == slice(None))


def collapse_if_equal(values: Sequence[Any]) -> Any:
    """Returns the one value of a list whose values are all equal, and otherwise the list."""
    return values[0] if all(value == values[0] for value in values) else list(values)


def broadcast(values: Sequence[Any], count: int, key: str, things: str) -> list[Any]:
    """Returns `count` values, repeating a single one, and refuses any other length.

    `key` and `things` name the list and what it counts in the error message.
    """
    if len(values) not in (1, count):
        raise SetupError(f"{key} has {len(values)} entries, but there are {count} {things}.")
    return list(values) * (count // len(values))


def from_float32(number: float) -> float:
    """Returns a number without the digits that it got as a 32-bit float."""
    return float(f"{number:.7g}")


def finite_bounds(bounds: Sequence[float]) -> list[float]:
    """Returns the bounds with each infinity replaced by a very large number."""
    return [min(max(bound, -_UNBOUNDED), _UNBOUNDED) for bound in bounds]


def is_unbounded(bounds: Sequence[float]) -> bool:
    """Whether both bounds are infinite."""
    return all(map(math.isinf, bounds))


def observation_term(name: str, scale: Sequence[float] | None = None, /, **settings: Any) -> Any:
    """Returns an observation term in its shortest form: a bare name, or its keys."""
    keys = {key: value for key, value in settings.items() if value}
    if scale and set(scale) != {1}:
        keys = {"scale": collapse_if_equal(scale), **keys}
    return {"term": name, **keys} if keys else name


def stacked_by_age(terms: Sequence[Any], ages: Sequence[int]) -> list[Any]:
    """Returns the terms once for each age in steps, for a stack that `history` cannot express."""
    spelt_out = [{"term": term} if isinstance(term, str) else term for term in terms]
    return [term | ({"age": age} if age else {}) for age in ages for term in spelt_out]


def action_terms(kinds: Sequence[str], joints: Sequence[str]) -> list[Any] | None:
    """Returns the entries of `actions` for each joint's kind of target; None for only angles."""
    others = [
        {"term": kind, "joints": [j for j, k in zip(joints, kinds, strict=True) if k == kind]}
        for kind in dict.fromkeys(kinds)
        if kind != "position"
    ]
    return ["position", *others] if others and "position" in kinds else others or None


def target_clip(bounds: Sequence[Sequence[float]]) -> list[list[float]] | None:
    """Returns the key `target_clip` for each joint's bounds, which may be infinite."""
    if all(map(is_unbounded, bounds)):
        return None
    pairs = list(map(finite_bounds, bounds))
    return pairs[:1] if all(pair == pairs[0] for pair in pairs) else pairs


def timing_keys(step_seconds: float, longest_timestep: float) -> dict[str, Any]:
    """Returns `timestep` and `decimation` for the longest physics step that divides a step."""
    decimation = max(1, math.ceil(step_seconds / longest_timestep - 1e-9))
    return {"timestep": round(step_seconds / decimation, 12), "decimation": decimation}


def command_keys(
    ranges: Sequence[Sequence[float] | None] | None, assumptions: Assumptions
) -> dict[str, Any]:
    """Returns the keys under `command` for the three speeds' ranges, or mild ones for None."""
    if ranges is None:
        assumptions.remarks.append(
            "The commands lie in modest ranges; set those that the robot will get."
        )
        ranges = _MILD_COMMANDS
    return {
        name: bounds[0] if bounds[0] == bounds[1] else {"range": list(bounds)}
        for name, bounds in zip(SPEED_COMMANDS, ranges, strict=True)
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


def implied_armatures(kp: Sequence[float], kd: Sequence[float]) -> list[float]:
    """Returns the armatures from which mjlab or BeyondMimic derived these gains; else none."""
    dampings = [2 * _DAMPING_RATIO * gain / _NATURAL_FREQUENCY for gain in kp]
    # Deployment files keep as few as two digits of a gain.
    pairs = zip(kd, dampings, strict=False)
    if len(kp) != len(kd) or not all(a and math.isclose(a, b, rel_tol=0.04) for a, b in pairs):
        return []
    return [float(f"{gain / _NATURAL_FREQUENCY**2:.5g}") for gain in kp]


def anchor_body(joints: Sequence[str], assumptions: Assumptions) -> str | None:
    """Returns the body that the controllers of Unitree's G1 compare with a motion.

    For a robot with other `joints` the result is None, with a guess in the assumptions.
    """
    if {"waist_yaw_joint", "left_wrist_roll_joint", "left_hip_pitch_joint"} <= set(joints):
        return "torso_link"
    assumptions.guesses["anchor"] = (
        "The base is taken for the body that is compared with the motion. The controller may use "
        "the torso instead; then name that as motion.anchor."
    )
    return None


def held_joint_keys(kp: float, kd: float, angle: float) -> dict[str, float]:
    """Returns the gains and the target angle of a joint that the policy does not drive."""
    return {"kp": kp, "kd": kd} | ({"angle": angle} if angle else {})
