"""How a policy is connected to a robot in a MuJoCo scene."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import model
from policyfuzz_services.domain.errors import suggest
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.model import Count, Model, Real, Seconds, omitted_unless_set

ROBOT, QUADRUPED = "robot", "quadruped"
COMMANDS = ("forward", "sideways", "turn")
FALLEN_TILT = math.radians(60)
JOINT_TERMS = ("joint_positions", "joint_velocities", "last_action")
_TAKE_JOINTS = ("joint_positions", "joint_velocities", "joint_angles")
# The keys of each kind of term, beside `scale`, `clip` and `history`. The first is required.
_TERM_KEYS = {
    "phase": ("period", "order", "offsets", "zero_below"),
    "sensor": ("name",),
    "constant": ("value",),
    "function": ("function",),
}
TERMS = (
    *("angular_velocity", "linear_velocity", "gravity", "euler_angles", "quaternion", "height"),
    *("command", *JOINT_TERMS, "joint_angles", *_TERM_KEYS),
)
# An empty value of these keys replaces the built-in quadruped's own, so it is not the same as none.
_EMPTY_VALUES: dict[str, Any] = {
    **{key: [] for key in ("default_pose", "kp", "kd", "action_clip")},
    **{key: {} for key in ("start", "command")},
}
_MAX_HISTORY, _MAX_TERMS, _MAX_DECIMATION = 256, 256, 1_000


def _parse_command(command: Any) -> Any:
    """Reads a velocity command from a list or a mapping, and explains the usual mistakes."""
    if isinstance(command, list) and len(command) == len(COMMANDS):
        command = dict(zip(COMMANDS, command, strict=True))
    if not isinstance(command, dict):
        return command
    for name, value in command.items():
        if name not in COMMANDS:
            raise ValueError(f"has no {name!r:.60}; {suggest(str(name), COMMANDS)[:-1]}")
        if isinstance(value, list):
            raise ValueError(f"has a list as {name}; write {{range: {value!r:.60}}}")
        choices = value.get("choices") if isinstance(value, dict) else None
        if isinstance(choices, list) and not all(type(c) in (int, float) for c in choices):
            raise ValueError(f"should have numbers as the choices of {name}")
    # Here, since a union would report what is wrong with a mapping as "not a number".
    return {k: Varying.model_validate(v) if isinstance(v, dict) else v for k, v in command.items()}


def _clip_bounds(clip: list[float]) -> list[float]:
    """Returns a clip as [low, high]; a single number is a symmetric bound."""
    bounds = [-clip[0], clip[0]] if len(clip) == 1 else clip
    if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        raise ValueError(f"should be a number above 0, or [low, high], not {clip}")
    return bounds


Numbers = Annotated[list[Real], BeforeValidator(model.as_list)]
"""One number for all elements, or one for each."""
Gains = Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(model.as_list)]
_Command = Annotated[dict[str, Real | Varying], BeforeValidator(_parse_command)]
Clip = Annotated[Numbers, AfterValidator(_clip_bounds)]


class Term(Model):
    """One part of a robot's observation, such as its joint positions or a phase clock."""

    term: str
    scale: Numbers = omitted_unless_set([1.0])
    clip: Clip = omitted_unless_set([])
    history: Count = omitted_unless_set(1, le=_MAX_HISTORY)
    period: Seconds | None = omitted_unless_set(None)
    order: list[Literal["sin", "cos"]] = omitted_unless_set(["sin", "cos"], min_length=1)
    offsets: Numbers = omitted_unless_set([0.0])
    zero_below: Real | None = omitted_unless_set(None)
    name: str | None = omitted_unless_set(None)
    value: Numbers = omitted_unless_set([])
    function: str | None = omitted_unless_set(None)
    joints: list[str] = omitted_unless_set([])

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        """Reads a bare name as a term or a function, and bare numbers as a constant."""
        if isinstance(value, str):
            return {"term": "function", "function": value} if ":" in value else {"term": value}
        if isinstance(value, int | float | list):
            return {"term": "constant", "value": value}
        if isinstance(value, dict) and "term" not in value and "function" in value:
            return value | {"term": "function"}
        return value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        """Refuses an unknown term, a missing key, or a key that belongs to another kind of term."""
        if self.term not in TERMS:
            raise ValueError(f"is no term: {self.term!r:.60}; {suggest(self.term, TERMS)[:-1]}")
        term_keys = _TERM_KEYS.get(self.term, ())
        if term_keys and not getattr(self, term_keys[0]):
            raise ValueError(f"is a {self.term}, so it needs `{term_keys[0]}`")
        if self.term in _TAKE_JOINTS:
            term_keys = ("joints",)
        if unexpected := self.model_fields_set - {"term", "scale", "clip", "history", *term_keys}:
            raise ValueError(f"is the term {self.term}, which takes no `{min(unexpected)}`")
        return self

    @property
    def label(self) -> str:
        """The term's short name in messages."""
        return self.name or (self.function or self.term).rpartition(":")[2]


class StartPose(Model):
    """How the robot is placed at the start of an episode."""

    height: Real | None = omitted_unless_set(None)
    keyframe: str | None = omitted_unless_set(None)
    noise: Real = omitted_unless_set(0.0, ge=0)


class JointGains(Model):
    """The gains of the PD controller that holds a joint."""

    kp: Real = Field(ge=0)
    kd: Real = Field(ge=0)


class HeldJoint(JointGains):
    """A joint that the policy does not drive, held at an angle."""

    angle: Real = omitted_unless_set(0.0)


class RobotSpec(Model):
    """A robot's scene, and the adapter that connects a policy to it."""

    scene: str | None = omitted_unless_set(None)
    """An MJCF file with a floor, and a robot with a free joint."""
    assets: str | None = omitted_unless_set(None)
    """A folder with the meshes and textures that are not where the scene says."""
    # The SHA-256 of the packed scene. Services read this, and never the path.
    stored_scene: str | None = omitted_unless_set(None, pattern="^[0-9a-f]{64}$")
    timestep: Seconds | None = omitted_unless_set(None)
    """The length of a physics step; by default the scene's."""
    decimation: Count | None = omitted_unless_set(None, le=_MAX_DECIMATION)
    """Physics steps for each action; without it 50 Hz is assumed, and no gate decides."""
    joints: list[str] = omitted_unless_set([])
    """Joints or actuators in the policy's order; by default the scene's actuators."""
    default_pose: Numbers = omitted_unless_set([])
    """The joints' angles at rest; by default those of `start.keyframe`."""
    kp: Gains = omitted_unless_set([])
    """The stiffness in the torque `kp*(target-q) - kd*dq`, which stays within the scene's limits.
    The default comes from the scene's position and velocity actuators. With 0, a wheel's target is
    its speed.
    """
    kd: Gains = omitted_unless_set([])
    """The damping in that torque; see `kp`."""
    other_joints: JointGains | None = omitted_unless_set(None)
    """The gains `{kp, kd}` that hold the motors which the policy does not drive. Else they are
    limp.
    """
    held_joints: dict[str, HeldJoint] = omitted_unless_set({})
    """The `{kp, kd, angle}` of single joints that the policy does not drive, by name."""
    action_scale: Numbers = omitted_unless_set([])
    """The factor on the clipped action, which is added to the offset to give the target."""
    action_offset: Numbers = omitted_unless_set([])
    """The target at a zero action; by default `default_pose`, and 0 for wheels."""
    action_clip: Clip = omitted_unless_set([])
    """The bounds on the action: one number, or `[low, high]`."""
    target_clip: list[Annotated[Clip, Field(min_length=2)]] = omitted_unless_set([])
    """Bounds on the targets in radians: a list of one `[low, high]`, or of one for each joint."""
    start: StartPose = omitted_unless_set(StartPose())
    """The base's `height` (its z) or a `keyframe`, and `noise` on each joint."""
    command: _Command = omitted_unless_set({})
    """The commanded `forward`, `sideways` and `turn`, each fixed or varying; by default zeros."""
    observation: list[Term] = omitted_unless_set([], max_length=_MAX_TERMS)
    """The terms of the observation, in order."""
    clip: Clip = omitted_unless_set([])
    """The bounds on the whole observation, after the terms' scales."""
    history: Count = omitted_unless_set(1, le=_MAX_HISTORY)
    """The number of whole observations to stack."""
    history_order: Literal["oldest_first", "newest_first"] = omitted_unless_set("oldest_first")
    """The order of the stack: `oldest_first` or `newest_first`."""
    history_start: Literal["repeat", "zeros"] = omitted_unless_set("repeat")
    """What fills the stack at the start: `repeat` the first observation, or `zeros`."""

    @model_validator(mode="before")
    @classmethod
    def _flatten_observation(cls, values: Any) -> Any:
        """Reads `observation: {terms: [...], history: 5}` as if those keys stood beside it."""
        observation = values.get("observation") if isinstance(values, dict) else None
        if not (isinstance(observation, dict) and "terms" in observation):
            return values
        other_keys = {key: value for key, value in observation.items() if key != "terms"}
        return values | other_keys | {"observation": observation["terms"]}

    @model_serializer(mode="wrap")
    def _keep_explicit_empty_values(self, serialize: Callable[[Self], Any]) -> Any:
        """Serialises the spec with the empty values that the user stated to override defaults."""
        values = serialize(self)
        for key, empty in _EMPTY_VALUES.items():
            if key in self.model_fields_set and getattr(self, key) in (empty, StartPose()):
                values.setdefault(key, empty.copy())
        return values


class RobotInfo(Model):
    """How a robot's policy is connected to its scene. environment.proto specifies each field."""

    joints: list[str]
    joint_ids: list[int]
    actuator_ids: list[int]
    depths: list[int]
    term_sizes: list[int]
    decimation: int
    timestep: float
    fallen_height: float
    is_flat: bool
