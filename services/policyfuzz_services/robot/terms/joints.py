"""The values of single joints, which a formula reads as `joint.NAME.VALUE`.

Each function returns a column for each of the policy's joints.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import last_axis_sums
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms import shaking
from policyfuzz_services.robot.values import per_joint

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

SUSTAINED_SECONDS = 3.0
"""Several strides, and longer than the recovery from a push."""
_VIBRATION_SECONDS, _SPECTRUM_SECONDS = 0.3, 0.5


def target(state: RobotState) -> Array:
    """The newest target: an angle, or a wheel's speed, or a torque."""
    return state.joint_targets


def torque(state: RobotState) -> Array:
    """The motor's torque in the last physics step, in N m."""
    return state.joint_torques


def rms_torque(state: RobotState) -> Array:
    """The root mean square torque over all the physics steps of this step, in N m.

    The last physics step alone would not do, since the PD law's torque jumps with each new target
    and then settles.
    """
    return np.asarray(np.sqrt(state.batch.mean_square_torques(state)))


def sustained_torque(state: RobotState) -> Array:
    """The root mean square torque over the last 3 s, in N m. It rises from 0 at the start."""
    batch, setup = state.batch, state.batch.setup
    steps = sustained_steps(state.robot.step_seconds, setup.task.longest_steps(setup.horizon))

    def advance(now: RobotState, sums: Array) -> Array:
        squares = rms_torque(now) ** 2
        return np.asarray(sums + squares - batch.memory.exchange("squares", now, squares, steps))

    if not state.steps.any():
        # So that the torques are recorded from the first step on.
        rms_torque(state)
    sums = batch.memory.advanced("sustained", state, state.robot.joints.shape, advance)
    return np.asarray(np.sqrt(np.maximum(sums, 0) / steps))


def sustained_torque_share(state: RobotState) -> Array:
    """The sustained torque as a share of the joint's `continuous_torque`; 0 if it has none."""
    ratings = state.batch.setup.continuous_torques
    if not np.isfinite(ratings).any():
        raise SetupError(
            "No joint has a continuous rating; state the motors' as robot.continuous_torque, in "
            "N m."
        )
    return np.asarray(sustained_torque(state) / ratings)


def power(state: RobotState) -> Array:
    """The size of the motor's mechanical power, as the mean over this step, in watts."""
    powers = _substeps(state, "qfrc_actuator") * _substeps(state, "qvel")
    return _mean_over_substeps(np.abs(powers))


def shaking_size(state: RobotState) -> Array:
    """The mean size of the movement above 10 Hz, in rad."""
    return np.asarray(_shaking_and_chatter(state)[0])


def chatter(state: RobotState) -> Array:
    """The amplitude of the movement that reverses at every step, in rad."""
    return np.asarray(_shaking_and_chatter(state)[1])


def vibration(state: RobotState) -> Array:
    """The mean size of the speed's swings within a step, in rad/s.

    This shows an oscillation near the policy's rate or above it, which one sample a step misses.
    """
    weight = -np.expm1(-state.robot.step_seconds / _VIBRATION_SECONDS)

    def advance(now: RobotState, last: Array) -> Array:
        speeds = _substeps(now, "qvel")
        first = now.batch.memory.exchange("speeds", now, speeds[..., -1], 1)
        is_start = (now.steps == 1)[:, None]
        first = np.where(is_start, now.batch.start_state.joint_velocities[now.rows], first)
        shares = np.arange(1, speeds.shape[-1] + 1) / speeds.shape[-1]
        line = first[..., None] + shares * (speeds[..., -1] - first)[..., None]
        return np.asarray(last + weight * (_mean_over_substeps(np.abs(speeds - line)) - last))

    if not state.steps.any():
        _substeps(state, "qvel")
    return state.batch.memory.advanced("vibration", state, state.robot.joints.shape, advance)


def shaking_share(state: RobotState) -> Array:
    """The largest of shaking, chatter and vibration, each as a share of its usual limit."""
    limits = shaking.ShakingLimits.at(state.robot.step_seconds)
    shares = np.maximum(shaking_size(state) / limits.shaking, chatter(state) / limits.chatter)
    if state.batch.setup.sees_substeps:
        shares = np.maximum(shares, vibration(state) / limits.vibration)
    return np.asarray(shares)


def shaking_frequency(state: RobotState) -> Array:
    """The frequency at which the joint has shaken most in the last 0.5 s, in Hz.

    It comes from the speeds at every physics step, and means little unless the joint shakes.
    """
    robot, timestep = state.robot, state.robot.model.opt.timestep
    shape = len(robot.joints), max(robot.decimation, round(_SPECTRUM_SECONDS / timestep))

    def advance(now: RobotState, speeds: Array) -> Array:
        return np.concatenate([speeds[..., robot.decimation :], _substeps(now, "qvel")], axis=-1)

    if not state.steps.any():
        _substeps(state, "qvel")
    speeds = state.batch.memory.advanced("recent speeds", state, shape, advance)
    return shaking.dominant_frequencies(speeds, timestep)


JOINT_VALUES: dict[str, Callable[[RobotState], Array]] = {
    "target": target,
    "torque": torque,
    "rms_torque": rms_torque,
    "sustained_torque": sustained_torque,
    "sustained_torque_share": sustained_torque_share,
    "power": power,
    "shaking": shaking_size,
    "chatter": chatter,
    "vibration": vibration,
    "shaking_share": shaking_share,
    "shaking_frequency": shaking_frequency,
}
"""The values that only the policy's joints have. Every joint has an `angle` and a `velocity`."""


def read_joints(state: RobotState, name: str, value: str) -> Array:
    """Returns a column of one value for each joint that a name or a pattern selects."""
    robot = state.robot
    joints = robot.joints_named([name], f"joint.NAME.{value}")
    if value == "angle":
        return state.qpos[:, robot.model.jnt_qposadr[joints]]
    if value == "velocity":
        return state.qvel[:, robot.model.jnt_dofadr[joints]]
    _, columns = np.nonzero(joints[:, None] == robot.joints)
    if not len(columns):
        raise SetupError(
            f"The policy does not drive {name!r:.60}, so it has only .angle and .velocity."
        )
    state = state.true
    if (key := f"joints' {value}") not in state.values:
        state.values[key] = JOINT_VALUES[value](state)
    is_rating = value == "sustained_torque_share"
    if is_rating and np.isinf(state.batch.setup.continuous_torques[columns]).all():
        raise SetupError(f"robot.continuous_torque gives no number for {name!r:.60}.")
    return state.values[key][:, columns]


def continuous_torques(spec: RobotSpec, robot: "RobotModel") -> Array:
    """Returns the rating of each of the policy's joints; infinite where none is stated.

    A rating that selects only other joints is refused, since nothing would judge it.
    """
    ratings = spec.continuous_torque or [np.inf]
    torques = per_joint(ratings, robot.names, "continuous_torque", np.inf, robot.joint_names)
    for pattern in ratings if isinstance(ratings, dict) else ():
        if not np.isin(robot.joints_named([pattern], "continuous_torque"), robot.joints).any():
            raise SetupError(
                f"robot.continuous_torque rates {pattern!r:.60}, but only the joints that the "
                "policy drives are judged; remove it."
            )
    return torques


def sustained_steps(step_seconds: float, longest: int) -> int:
    """Returns over how many steps a sustained torque is taken, if no episode exceeds `longest`."""
    return max(1, min(round(SUSTAINED_SECONDS / step_seconds), longest))


def worst_shaking_and_chatter(state: RobotState) -> Array:
    """Returns both measures of the worst joint as rows, and advances their filters once a step."""
    now = state.batch.state
    if "shaking" not in now.values:
        meter = now.batch.shaking_meter
        measures = meter.update(now.rows, now.target_changes, now.joint_velocities)
        now.values["shaking"] = np.array(measures)
    worst = now.values["shaking"]
    return worst if state is now else worst[:, now.rows.searchsorted(state.rows)]


def _shaking_and_chatter(state: RobotState) -> Array:
    """Returns both measures of each joint, as (2, episodes, joints)."""
    worst_shaking_and_chatter(state)
    places = state.batch.state.rows.searchsorted(state.rows)
    return np.array(state.batch.shaking_meter.by_joint())[:, places]


def _substeps(state: RobotState, name: str) -> Array:
    """Returns a field of the policy's joints as (episodes, joints, physics steps of this step)."""
    return state.batch.substeps(name, state)[..., state.robot.velocities].swapaxes(1, 2)


def _mean_over_substeps(values: Array) -> Array:
    """Returns the means along the last axis."""
    return np.asarray(last_axis_sums(values) / values.shape[-1])
