"""How a policy is connected to a robot in a MuJoCo scene, and what its task is."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import (
    Count,
    Model,
    Real,
    Whole,
    as_list,
    is_off,
    omitted_unless_set,
)
from policyfuzz_services.robot.scene.spec import SceneSpec
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.terms.spec import (
    MAX_HISTORY,
    MAX_TERMS,
    ActionTerm,
    HistoryOrder,
    HistoryStart,
    ObservationGroup,
    Term,
)
from policyfuzz_services.robot.values import Amount, Clip, Gains, PerJoint

ROBOT, QUADRUPED = "robot", "quadruped"
SPEED_COMMANDS = ("forward", "sideways", "turn")
TaskName = Literal["locomotion", "tracking", "manipulation", "get_up"]
# An empty value of these keys replaces the built-in quadruped's own, so it is not the same as none.
_EMPTY_VALUES: dict[str, Any] = {
    **{key: [] for key in ("default_pose", "kp", "kd", "action_clip")},
    **{key: {} for key in ("start", "command")},
}
_MAX_DECIMATION, _MAX_START_STEPS, _MAX_NAMED = 1_000, 10_000, 64


def _name_speed_commands(command: Any) -> Any:
    """Reads a list of three commands as the forward, sideways and turning speeds."""
    if isinstance(command, list) and len(command) == len(SPEED_COMMANDS):
        return dict(zip(SPEED_COMMANDS, command, strict=True))
    return command


def _check_name(name: str) -> str:
    """Refuses a name that a formula could not refer to."""
    if not re.fullmatch(r"[A-Za-z]\w{0,47}", name, re.ASCII):
        raise ValueError("should be up to 48 letters, digits and _, and start with a letter")
    return name


def _check_ratings(ratings: list[float] | dict[str, float]) -> list[float] | dict[str, float]:
    """Refuses a continuous rating of 0."""
    if 0 in (ratings.values() if isinstance(ratings, dict) else ratings):
        raise ValueError("should be above 0; to leave joints out, name the others")
    return ratings


_Name = Annotated[str, AfterValidator(_check_name)]
_Commands = Annotated[dict[_Name, Amount], BeforeValidator(_name_speed_commands)]
_ConditionOrOff = Annotated[
    str | None, BeforeValidator(lambda text: None if is_off(text) else text)
]


class BodyOffset(Model):
    """How far a body starts from its place in the scene, along and about the world's axes."""

    x: Amount = omitted_unless_set(0.0)
    y: Amount = omitted_unless_set(0.0)
    z: Amount = omitted_unless_set(0.0)
    roll: Amount = omitted_unless_set(0.0)
    pitch: Amount = omitted_unless_set(0.0)
    yaw: Amount = omitted_unless_set(0.0)


class StartPose(Model):
    """How the robot and the objects around it are placed at the start of an episode."""

    height: Real | None = omitted_unless_set(None)
    """The base's z in the world; by default the robot just touches the ground."""
    keyframe: str | None = omitted_unless_set(None)
    """The name of the scene's keyframe to start from."""
    noise: Real = omitted_unless_set(0.0, ge=0)
    """The most by which each joint starts off its angle."""
    pose: PerJoint = omitted_unless_set([])
    """The joints' angles; by default the keyframe's, or `default_pose`."""
    bodies: dict[str, BodyOffset] = omitted_unless_set({}, max_length=_MAX_NAMED)
    """Offsets of the base, of free objects and of mocap bodies, by name: `x`, `y` and `z` in
    metres, and `roll`, `pitch` and `yaw` in radians, each fixed or varying.
    """
    physics_steps: Whole = omitted_unless_set(0, le=_MAX_START_STEPS)
    """Physics steps that are taken before the episode's time starts, as with a zero action. Many
    scripts take some before they first call their policy.
    """


class JointGains(Model):
    """The gains of the PD controller that holds a joint."""

    kp: Real = Field(ge=0)
    kd: Real = Field(ge=0)


class HeldJoint(JointGains):
    """A joint that the policy does not drive, held at an angle."""

    angle: Real = omitted_unless_set(0.0)


class RobotSpec(SceneSpec):
    """A robot's scene, the adapter that connects a policy to it, and its task."""

    decimation: Count | None = omitted_unless_set(None, le=_MAX_DECIMATION)
    """Physics steps for each action; without it 50 Hz is assumed, and no gate decides."""
    joints: list[str] = omitted_unless_set([])
    """Joints or actuators in the policy's order; by default those of `actions` if each term names
    some, and else the scene's actuators.
    """
    default_pose: PerJoint = omitted_unless_set([])
    """The joints' angles at rest; by default those of `start.keyframe`."""
    kp: Gains = omitted_unless_set([])
    """The stiffness in the torque `kp*(target-q) - kd*dq`, which stays within the scene's limits.
    The default comes from the scene's position and velocity actuators. With 0, a wheel's target is
    its speed.
    """
    kd: Gains = omitted_unless_set([])
    """The damping in that torque; see `kp`."""
    continuous_torque: Annotated[Gains, AfterValidator(_check_ratings)] = omitted_unless_set([])
    """The torque that each joint's motor is rated to give without a pause, at the joint, in N m.
    The requirement `no_overload` holds the RMS torque over any 3 s below it.
    """
    other_joints: JointGains | None = omitted_unless_set(None)
    """The gains `{kp, kd}` that hold the motors which the policy does not drive. Else they are
    limp.
    """
    held_joints: dict[str, HeldJoint] = omitted_unless_set({})
    """The `{kp, kd, angle}` of single joints that the policy does not drive, by name."""
    action_scale: PerJoint = omitted_unless_set([])
    """The factor on the clipped action, which is added to the offset to give the target."""
    action_offset: PerJoint = omitted_unless_set([])
    """The target at a zero action; by default `default_pose`, and 0 for wheels."""
    action_clip: Clip = omitted_unless_set([])
    """The bounds on the action: one number, or `[low, high]`."""
    target_clip: list[Annotated[Clip, Field(min_length=2)]] = omitted_unless_set([])
    """Bounds on the targets in radians: a list of one `[low, high]`, or of one for each joint."""
    target_delay: Whole = omitted_unless_set(0, le=1)
    """1 if new targets act one physics step late, as in a script that sets its torques before it
    calls its policy.
    """
    actions: Annotated[list[ActionTerm], BeforeValidator(as_list)] = omitted_unless_set(
        [], max_length=MAX_TERMS
    )
    """The action terms; by default `position` for all joints."""
    start: StartPose = omitted_unless_set(StartPose())
    """Where the robot and any objects start."""
    command: _Commands = omitted_unless_set({}, max_length=_MAX_NAMED)
    """The commands by name, each fixed or varying. `forward`, `sideways` and `turn` are speeds,
    and 0 by default.
    """
    observation: list[Term] = omitted_unless_set([], max_length=MAX_TERMS)
    """The terms of the observation, in order."""
    clip: Clip = omitted_unless_set([])
    """The bounds on the whole observation, after the terms' scales."""
    history: Count = omitted_unless_set(1, le=MAX_HISTORY)
    """The number of whole observations to stack."""
    history_order: HistoryOrder = omitted_unless_set("oldest_first")
    """The order of the stack: `oldest_first` or `newest_first`."""
    history_start: HistoryStart = omitted_unless_set("repeat")
    """What fills the stack at the start: `repeat` the first observation, or `zeros`."""
    observation_groups: dict[str, ObservationGroup] = omitted_unless_set({}, max_length=16)
    """In place of `observation`, the terms for each input of a policy that has several."""
    task: TaskName | None = omitted_unless_set(None)
    """`locomotion`, `tracking`, `manipulation` or `get_up`; by default `tracking` if there is a
    `motion`, and else `locomotion`.
    """
    motion: MotionSpec | None = omitted_unless_set(None)
    """The reference motion to follow: a file, or the keys below."""
    object: str | None = omitted_unless_set(None)
    """The body that is manipulated; by default the scene's only free object."""
    quantities: dict[_Name, str] = omitted_unless_set({}, max_length=_MAX_NAMED)
    """Expressions by name, for terms, endings and requirements to use."""
    endings: dict[_Name, _ConditionOrOff] = omitted_unless_set({}, max_length=_MAX_NAMED)
    """Conditions that end an episode as a failure, by name; `off` removes one of the task's."""
    success: str | None = omitted_unless_set(None)
    """The condition that the task is done, which the requirement `succeeds` demands."""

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

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Refuses keys that contradict each other, or that would have no effect."""
        stacking = {"observation", "history", "history_order", "history_start"}
        if self.observation_groups and (unused := stacking & self.model_dump().keys()):
            raise ValueError(f"has observation_groups, so `{min(unused)}` belongs in a group")
        for key, task in (("motion", "tracking"), ("object", "manipulation")):
            if getattr(self, key) and self.task_name != task:
                raise ValueError(f"has `{key}`, so its task should be {task}")
        return self

    @property
    def task_name(self) -> TaskName:
        """The kind of task: the stated one, or else the default."""
        return self.task or ("tracking" if self.motion else "locomotion")

    @property
    def groups(self) -> dict[str, ObservationGroup]:
        """The terms of each of the policy's inputs. A plain `observation` has the name ""."""
        if self.observation_groups or not self.observation:
            return self.observation_groups
        keys = {key: getattr(self, key) for key in ("history", "history_order", "history_start")}
        return {"": ObservationGroup.model_construct(terms=self.observation, **keys)}

    @property
    def terms(self) -> list[Term]:
        """The observation terms of all the policy's inputs, in order."""
        return [term for group in self.groups.values() for term in group.terms]

    @property
    def stored_files(self) -> list[str]:
        """The hashes of the scene and of the motion, as far as they are stored."""
        hashes = (self.stored_scene, self.motion.stored if self.motion else None)
        return [stored for stored in hashes if stored]

    def map_terms(self, change: Callable[[Term], Term]) -> Self:
        """Returns a copy in which `change` has been applied to each observation term."""
        groups = {
            name: group.replace(terms=list(map(change, group.terms)))
            for name, group in self.observation_groups.items()
        }
        observation = list(map(change, self.observation))
        return self.replace(observation=observation, observation_groups=groups)
