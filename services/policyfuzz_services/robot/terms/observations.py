"""The observation terms that suit any task. Each returns a row of values for each episode."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.model import Real, Seconds, as_list
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import observation_term
from policyfuzz_services.robot.values import Names, Numbers
from policyfuzz_services.runtime.user_code import as_episode_error

_Offsets = Annotated[Sequence[Real], BeforeValidator(as_list)]
_Waves = Annotated[Sequence[Literal["sin", "cos"]], Field(min_length=1)]
_FUNCTION_FIELDS = (
    *("time", "sensordata", "gravity", "linear_velocity", "angular_velocity", "quaternion"),
    *("command", "joint_positions", "joint_velocities", "joint_targets", "last_action"),
)


@observation_term("xyz")
def angular_velocity(state: RobotState) -> Array:
    """The base's angular velocity in its own frame."""
    return state.angular_velocity


@observation_term("xyz")
def linear_velocity(state: RobotState) -> Array:
    """The base's linear velocity in its own frame."""
    return state.linear_velocity


@observation_term("xyz")
def gravity(state: RobotState) -> Array:
    """The direction of gravity in the base's frame."""
    return state.gravity


@observation_term(("roll", "pitch", "yaw"))
def euler_angles(state: RobotState) -> Array:
    """The base's roll and pitch against gravity, and its yaw."""
    x, y, z = state.gravity.T
    w, i, j, k = state.quaternion.T
    yaw = np.arctan2(2 * (i * j + w * k), 1 - 2 * (j * j + k * k))
    return np.column_stack([np.arctan2(-y, -z), np.arcsin(np.clip(x, -1, 1)), yaw])


@observation_term("wxyz")
def quaternion(state: RobotState) -> Array:
    """The base's orientation, with w first."""
    return state.quaternion


@observation_term()
def height(state: RobotState) -> Array:
    """The height of the base above the ground beneath it."""
    return state.base_height[:, None]


@observation_term(SPEED_COMMANDS)
def command(state: RobotState, *, names: Names = ()) -> Array:
    """The commands with these `names`; by default the forward, sideways and turning speeds."""
    return state.commands(names) if names else state.command


@observation_term(per_joint="position")
def joint_positions(state: RobotState, *, joints: Names = (), zeroed: Names = ()) -> Array:
    """The angles of the `joints` minus the default pose, with 0 for those that are `zeroed`."""
    robot, ids = state.robot, state.robot.joints_named(joints)
    places = robot.model.jnt_qposadr[ids]
    values = state.qpos[:, places] - robot.rest_qpos[places]
    if zeroed:
        values[:, np.isin(ids, robot.joints_named(zeroed))] = 0
    return np.asarray(values)


@observation_term(per_joint="angle")
def joint_angles(state: RobotState, *, joints: Names = (), zeroed: Names = ()) -> Array:
    """The angles of the `joints`, with 0 for those that are `zeroed`."""
    robot, ids = state.robot, state.robot.joints_named(joints)
    values = state.qpos[:, robot.model.jnt_qposadr[ids]]
    if zeroed:
        values[:, np.isin(ids, robot.joints_named(zeroed))] = 0
    return values


@observation_term(per_joint="velocity")
def joint_velocities(state: RobotState, *, joints: Names = ()) -> Array:
    """The velocities of the `joints`."""
    return state.qvel[:, state.robot.model.jnt_dofadr[state.robot.joints_named(joints)]]


@observation_term(per_joint="torque")
def joint_torques(state: RobotState) -> Array:
    """The motors' torques in the last physics step."""
    return state.joint_torques


@observation_term(per_joint="target")
def joint_targets(state: RobotState) -> Array:
    """The joints' newest targets, after any filter."""
    return state.joint_targets


@observation_term(per_joint="action")
def last_action(state: RobotState) -> Array:
    """The policy's previous action, after `action_clip` and before any scale."""
    return state.last_action


@observation_term()
def phase(
    state: RobotState,
    *,
    period: Seconds,
    order: _Waves = ("sin", "cos"),
    offsets: _Offsets = (0.0,),
    zero_below: Real | None = None,
    resting: Real | None = None,
    pauses: bool = False,
) -> Array:
    """The sine and cosine of a gait's clock at each offset; 0 under a small enough command.

    With `resting`, the clock then rests at that share of its period instead. With `pauses`, it goes
    on afterwards from where it stopped.
    """
    time = state.time
    if pauses:
        rests = state.batch.commands.rests(zero_below or 0.0)[state.rows]
        time = time - rests * state.robot.step_seconds
    angles = 2 * np.pi * ((time[:, None] / period + offsets) % 1)
    values = np.concatenate([getattr(np, name)(angles) for name in order], axis=1)
    if zero_below is not None:
        is_moving = np.linalg.norm(state.command, axis=1, keepdims=True) > zero_below
        values *= is_moving
        if resting is not None:
            at_rest = [getattr(np, name)(2 * np.pi * resting) for name in order]
            values = np.where(is_moving, values, np.repeat(at_rest, len(offsets)))
    return np.asarray(values)


@observation_term()
def step_count(state: RobotState) -> Array:
    """The number of steps since the start of the episode."""
    return state.steps[:, None].astype(np.float64)


@observation_term()
def sensor(state: RobotState, *, name: str) -> Array:
    """The values of the scene's sensor with this `name`."""
    return state.sensor(name)


@observation_term()
def constant(state: RobotState, *, value: Numbers) -> Array:
    """The numbers in `value`."""
    return np.tile(value, (len(state.rows), 1))


@observation_term()
def expression(state: RobotState, *, expression: str, name: str | None = None) -> Array:
    """The value of an `expression`, row by row. Disturbances can refer to it by its `name`."""
    values = state.batch.setup.expressions.evaluate(expression, state)
    return values.reshape(len(values), -1)


@observation_term()
def function(state: RobotState, *, function: str) -> Array:
    """What the Python `function` returns, which is called once for each episode."""
    columns = {key: np.array(getattr(state, key)) for key in _FUNCTION_FIELDS}
    columns["qpos"], columns["qvel"] = state.level_coordinates()
    if state.robot.base.can_fall:
        columns["height"] = state.base_height.copy()
    label, call = function.rpartition(":")[2], state.batch.setup.functions[function]
    rows = ({key: column[row] for key, column in columns.items()} for row in range(len(state.rows)))
    with as_episode_error(f"The term {label}"):
        results = [call(SimpleNamespace(model=state.robot.model, **row)) for row in rows]
        values = [np.ravel(np.asarray(result, dtype=np.float64)) for result in results]
    if len(set(map(len, values))) > 1:
        raise EpisodeError(f"The term {label} should always give {len(values[0])} numbers.")
    return np.array(values)
