"""The keys that name a robot's scene, and those that supply what its file leaves out."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import (
    Count,
    Model,
    Positive,
    Real,
    Seconds,
    Whole,
    as_list,
    omitted_unless_set,
)
from policyfuzz_services.robot.values import GainList, Gains, Names, Numbers

HASH_PATTERN = "^[0-9a-f]{64}$"
_MAX_ITERATIONS, _MAX_CONTACT_RULES, _MAX_PRIORITY = 1_000, 64, 1_000


def _refuse_zero(limits: list[float] | dict[str, float]) -> list[float] | dict[str, float]:
    """Refuses a torque limit of 0, which some formats write for none."""
    if 0 in (limits.values() if isinstance(limits, dict) else limits):
        raise ValueError("should be above 0; for no limit, give a large number")
    return limits


# MJCF spells `Euler` and `RK4` with capitals.
_IN_ANY_CASE = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)
Integrator = Annotated[Literal["euler", "implicitfast", "implicit", "rk4"], _IN_ANY_CASE]


class Solver(Model):
    """Options of MuJoCo's constraint solver, by their names in MJCF."""

    iterations: Count | None = omitted_unless_set(None, le=_MAX_ITERATIONS)
    """The most iterations in one physics step."""
    ls_iterations: Count | None = omitted_unless_set(None, le=_MAX_ITERATIONS)
    """The most iterations of each line search."""
    cone: Literal["pyramidal", "elliptic"] | None = omitted_unless_set(None)
    """The friction cone: `pyramidal` or `elliptic`."""
    impratio: Positive | None = omitted_unless_set(None)
    """How much harder friction is than the normal force."""


class ContactRule(Model):
    """Contact settings for some geoms, by their names in MJCF."""

    geoms: Names = omitted_unless_set([])
    """Geoms by name or pattern. A pattern selects only geoms that collide, if it matches any."""
    bodies: Names = omitted_unless_set([])
    """Bodies or URDF links by name or pattern, each standing for its geoms."""
    collides: bool | None = omitted_unless_set(None)
    """Whether the geoms collide at all."""
    friction: GainList = omitted_unless_set([], max_length=3)
    """Sliding friction, or a list of sliding, torsional and rolling friction."""
    priority: Whole | None = omitted_unless_set(None, le=_MAX_PRIORITY)
    """The geom of higher priority decides a contact. With `friction`, the default is the highest,
    since MuJoCo would otherwise take the larger friction of the two.
    """
    condim: Literal[1, 3, 4, 6] | None = omitted_unless_set(None)
    """1 for no friction, 3 for sliding, 4 also for torsional, and 6 also for rolling friction."""
    solref: Numbers = omitted_unless_set([], max_length=2)
    """The contact's time constant and damping ratio."""
    solimp: Numbers = omitted_unless_set([], max_length=5)
    """The contact's impedance."""

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        """Refuses a rule that selects nothing, or sets nothing."""
        if not (self.geoms or self.bodies):
            raise ValueError("should name `geoms` or `bodies`")
        if self.model_dump().keys() <= {"geoms", "bodies"}:
            raise ValueError("should set something, such as `friction` or `collides`")
        return self


class Floor(Model):
    """A level plane named `floor`, for a scene that has none."""

    height: Real = omitted_unless_set(0.0)
    """The plane's z in the world."""
    friction: Real | None = omitted_unless_set(None, ge=0)
    """The sliding friction of the floor and of the robot's geoms; by default the scene's, or 1."""


def _parse_floor(value: Any) -> Any:
    """Reads `true` as the default floor, and complains only about the form that it is given."""
    if value is None or value is False or isinstance(value, Floor):
        return value
    if value is not True and not isinstance(value, dict):
        raise ValueError(f"should be true, false or {{height, friction}}, not {value!r:.60}")
    return Floor.model_validate({} if value is True else value)


class SceneSpec(Model):
    """A robot's scene. A key that is stated replaces the file's value."""

    scene: str | None = omitted_unless_set(None)
    """An MJCF or URDF file. A floor, motors and a URDF's free joint are added if it lacks them."""
    assets: str | list[str] | None = omitted_unless_set(None)
    """A folder, or several, with the meshes and textures that are not where the scene says."""
    # The SHA-256 of the packed scene. Services read this, and never the path.
    stored_scene: str | None = omitted_unless_set(None, pattern=HASH_PATTERN)
    timestep: Seconds | None = omitted_unless_set(None)
    """The length of a physics step; by default the scene's."""
    integrator: Integrator | None = omitted_unless_set(None)
    """`euler`, `implicitfast`, `implicit` or `rk4`; by default the scene's, and `implicitfast` for
    a URDF.
    """
    solver: Solver = omitted_unless_set(Solver())
    """Options of the constraint solver; by default the scene's."""
    armature: Gains = omitted_unless_set([])
    """Each joint's rotor inertia times its gear ratio squared, in kg m²."""
    torque_limit: Annotated[Gains, AfterValidator(_refuse_zero)] = omitted_unless_set([])
    """The largest torque of each joint's motor, in N m; by default the scene's, or a URDF's
    `effort`.
    """
    joint_damping: Gains = omitted_unless_set([])
    """Each joint's passive damping, in N m s/rad. It acts beside `kd`, and has no limit."""
    joint_friction: Gains = omitted_unless_set([])
    """Each joint's dry friction in N m, which MJCF calls `frictionloss`."""
    contacts: Annotated[list[ContactRule], BeforeValidator(as_list)] = omitted_unless_set(
        [], max_length=_MAX_CONTACT_RULES
    )
    """Contact settings by geom or body. A later entry overrides an earlier one."""
    self_collision: bool | None = omitted_unless_set(None)
    """Whether the robot's links collide with each other; by default as in the scene."""
    base: Literal["free", "fixed"] | None = omitted_unless_set(None)
    """`free` or `fixed`; by default as in the scene, but a URDF's base is free unless the task is
    `manipulation`.
    """
    floor: Annotated[Floor | Literal[False] | None, BeforeValidator(_parse_floor)] = (
        omitted_unless_set(None)
    )
    """`true`, `false` or `{height, friction}`. By default a scene with no ground gets a floor,
    unless its task is `manipulation`.
    """
