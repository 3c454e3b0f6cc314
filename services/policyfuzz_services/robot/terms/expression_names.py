"""What the names in an expression stand for: parts of the scene, commands, terms and signals."""

from collections.abc import Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.robot.rotations import rotation_matrices
from policyfuzz_services.robot.state import Pose, RobotState
from policyfuzz_services.robot.terms.joints import JOINT_VALUES, read_joints
from policyfuzz_services.robot.terms.links import LINK_VALUES, read_link
from policyfuzz_services.robot.terms.registry import OBSERVATIONS, SIGNALS

_FRAME_PARTS = ("position", "quaternion", "rotation", "linear_velocity", "angular_velocity")
# In an observation, a robot computes these from its sensors. Other signals need the true state.
_ESTIMATED_SIGNALS = (
    *("tilt", "forward_speed", "sideways_speed", "turn_speed", "speed_error", "turn_error"),
    *("anchor_position_error", "anchor_orientation_error", "gravity_error", "joint_error"),
    "joint_limit_share",
)
_PARTS = {
    "body": (*_FRAME_PARTS, *LINK_VALUES),
    "site": _FRAME_PARTS,
    "joint": ("angle", "velocity", *JOINT_VALUES),
}
_NAMED_ONLY = ("sensor", "command")
_PLAIN_NAMES = ("time", "pi", "qpos", "qvel")


def path_length(first: str) -> int:
    """Returns how many words a whole name has that begins with this one."""
    return 3 if first in _PARTS else 2 if first in _NAMED_ONLY else 1


def reserved_names() -> set[str]:
    """Returns the first words that already have a meaning in an expression."""
    return {*_PARTS, *_NAMED_ONLY, *_PLAIN_NAMES, *OBSERVATIONS.built_in, *SIGNALS.built_in}


def read(path: Sequence[str], state: RobotState) -> Array:
    """Returns the value in each episode of a name such as ("body", "cube", "position")."""
    first, robot = path[0], state.robot
    if first in _PARTS and (len(path) < 3 or path[2] not in _PARTS[first]):
        raise SetupError(
            f'Write {first}.NAME, or {first}["NAME"] for a name that is not just letters, '
            f"digits and _, and then one of .{', .'.join(_PARTS[first])}."
        )
    match path:
        case ["time"]:
            return state.time
        case ["pi"]:
            return np.array([np.pi])
        case ["qpos" | "qvel"]:
            return state.level_coordinates()[first == "qvel"]
        case ["sensor", name]:
            return _squeezed(state.sensor(name))
        case ["command", name]:
            return state.commands([name])[:, 0]
        case ["joint", name, value]:
            is_sensed = value not in JOINT_VALUES
            return _squeezed(read_joints(state if is_sensed else state.true, name, value))
        case ["body", name, value] if value in LINK_VALUES:
            return read_link(state.true, robot.body_named(name, "an expression"), value)
        case ["body", name, part]:
            return _frame_part(state, robot.body_named(name, "an expression"), None, part)
        case ["site", name, part]:
            site = robot.site_named(name)
            place = (state.model_field(key)[:, site.id] for key in ("site_pos", "site_quat"))
            return _frame_part(state, int(site.bodyid[0]), Pose(*place), part)
    return _term_value(first, state)


def _frame_part(state: RobotState, body: int, offset: Pose | None, part: str) -> Array:
    """Returns one of the `_FRAME_PARTS` of a body, or of a frame within it, in the world."""
    if part.endswith("velocity"):
        velocity = state.body_velocity(body, offset)
        return velocity.linear if part == "linear_velocity" else velocity.angular
    pose = state.body_pose(body, offset)
    if part == "rotation":
        return rotation_matrices(pose.quaternion)
    return pose.position if part == "position" else pose.quaternion


def _term_value(name: str, state: RobotState) -> Array:
    """Returns the value of a signal, or of an observation term with its default parameters."""
    signals = state.batch.setup.signal_names
    if name in signals:
        return SIGNALS.find(name).function(state if name in _ESTIMATED_SIGNALS else state.true)
    if name not in OBSERVATIONS.built_in and name not in OBSERVATIONS.names():
        known = [*reserved_names(), *signals, *state.batch.setup.expressions.quantities]
        raise SetupError(f"There is no {name!r:.60}; {suggest(name, sorted(known))}")
    return _squeezed(OBSERVATIONS.find(name).bind({}, f"The term {name}")(state))


def _squeezed(values: Array) -> Array:
    """Returns rows of one value as single numbers, and longer rows as they are."""
    return values[:, 0] if values.shape[1] == 1 else values
