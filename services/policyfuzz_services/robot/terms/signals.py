"""The signals that suit any task. Each returns one number for each episode."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import conjugate, last_axis_sums, norms, quaternion_product
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms import joints, links
from policyfuzz_services.robot.terms.registry import signal


@signal
def tilt(state: RobotState) -> Array:
    """The angle between the robot's own up and the vertical, in rad."""
    return state.tilt


@signal
def height(state: RobotState) -> Array:
    """The height of the trunk above the ground beneath it, in m."""
    return state.height


@signal
def forward_speed(state: RobotState) -> Array:
    """The base's forward speed in its own frame."""
    return state.speeds[:, 0]


@signal
def sideways_speed(state: RobotState) -> Array:
    """The base's speed to its left."""
    return state.speeds[:, 1]


@signal
def turn_speed(state: RobotState) -> Array:
    """The base's angular speed about its own up."""
    return state.speeds[:, 2]


@signal
def vertical_speed(state: RobotState) -> Array:
    """The base's speed along the world's z."""
    return state.base_world_velocity[:, 2]


@signal
def speed_error(state: RobotState) -> Array:
    """How far the robot's horizontal velocity is from the commanded one, in m/s."""
    return np.asarray(np.hypot(*(state.speeds[:, :2] - state.command[:, :2]).T))


@signal
def turn_error(state: RobotState) -> Array:
    """How far the robot's turning speed is from the commanded one, in rad/s."""
    return np.asarray(np.abs(state.speeds[:, 2] - state.command[:, 2]))


@signal
def torque_share(state: RobotState) -> Array:
    """The largest torque of any joint, as a share of that joint's limit."""
    # Late, since the signals are listed without MuJoCo.
    from policyfuzz_services.robot.physics.torque_limits import torque_limits

    if not np.isfinite(state.robot.torque_limits).any():
        raise SetupError("The scene gives the motors no limits, so there is no torque_share.")
    limits = torque_limits(state)
    return np.asarray((np.abs(state.joint_torques) / np.maximum(limits, 1e-9)).max(axis=1))


@signal
def joint_limit_share(state: RobotState) -> Array:
    """How near the worst joint is to a limit: 0 at mid-range, and 1 at an end."""
    model, ids = state.robot.model, state.robot.joints
    low, high = np.moveaxis(state.model_field("jnt_range")[:, ids], -1, 0)
    halves = np.where(model.jnt_limited[ids], (high - low) / 2, np.inf)
    return np.asarray((np.abs(state.joint_angles - (low + high) / 2) / halves).max(axis=1))


@signal
def action_rate(state: RobotState) -> Array:
    """The root mean square speed of those targets that are angles, in rad/s."""
    is_angle = state.robot.has_angle_target
    squares = last_axis_sums(np.where(is_angle, state.target_changes**2, 0))
    return np.asarray(np.sqrt(squares / max(1, is_angle.sum())) / state.robot.step_seconds)


@signal
def joint_shaking(state: RobotState) -> Array:
    """The mean size of the worst joint's movement above 10 Hz, in rad."""
    return np.asarray(joints.worst_shaking_and_chatter(state)[0])


@signal
def joint_chatter(state: RobotState) -> Array:
    """The amplitude of the worst joint's movement that reverses at every step, in rad."""
    return np.asarray(joints.worst_shaking_and_chatter(state)[1])


@signal
def joint_vibration(state: RobotState) -> Array:
    """The mean size of the worst joint's swings of speed within a step, in rad/s."""
    return np.asarray(joints.vibration(state).max(axis=1))


@signal
def ground_contacts(state: RobotState) -> Array:
    """The number of the robot's contacts with the ground."""
    return state.batch.count_contacts("ground_contacts", state)


@signal
def body_contacts(state: RobotState) -> Array:
    """The number of contacts with the ground of all but the robot's feet."""
    return state.batch.count_contacts("body_contacts", state)


@signal
def foot_slip(state: RobotState) -> Array:
    """The fastest that a foot slides at its strongest contact, in m/s."""
    return state.batch.foot_slip(state)


@signal
def power(state: RobotState) -> Array:
    """The mechanical power over all the policy's joints, in watts."""
    return last_axis_sums(np.abs(state.joint_torques * state.joint_velocities))


@signal
def sustained_torque_share(state: RobotState) -> Array:
    """The worst joint's RMS torque over the last 3 s, as a share of its `continuous_torque`."""
    return np.asarray(joints.sustained_torque_share(state).max(axis=1))


@signal
def impact_force(state: RobotState) -> Array:
    """The largest contact force on any one link in any physics step of the step, in N."""
    state.batch.substeps("sensordata", state)
    forces = [links.impact_force(state, link) for link in state.batch.setup.links.of_robot]
    if not forces:
        raise SetupError("No link of the robot has a geom that collides, so there is no impact.")
    return np.asarray(np.max(forces, axis=0))


@signal
def impact_weights(state: RobotState) -> Array:
    """The `impact_force` in body weights, of the robot with no added load."""
    robot = state.robot
    weight = robot.model.body_subtreemass[robot.base.root] * norms(robot.model.opt.gravity)
    if not (robot.base.can_fall and weight):
        raise SetupError("The robot does not carry its own weight; use impact_force.")
    return np.asarray(impact_force.function(state) / weight)


@signal
def air_time(state: RobotState) -> Array:
    """The seconds since any part of the robot last touched the ground."""
    _ = state.robot.stance

    def advance(now: RobotState, seconds: Array) -> Array:
        is_grounded = now.batch.count_contacts("ground_contacts", now) > 0
        return np.where(is_grounded, 0, seconds + now.robot.step_seconds)

    return state.batch.memory.advanced("air time", state, (), advance)


@signal
def foot_air_time(state: RobotState) -> Array:
    """The longest that any foot has now been off the ground, in s."""
    feet = state.batch.setup.links.feet
    return np.asarray(np.max([links.air_time(state, foot) for foot in feet], axis=0))


@signal
def foot_clearance(state: RobotState) -> Array:
    """The height of the highest foot's lowest point above the ground beneath it, in m."""
    feet = state.batch.setup.links.feet
    return np.asarray(np.max([links.clearance(state, foot) for foot in feet], axis=0))


@signal
def heading_drift(state: RobotState) -> Array:
    """How far the heading is from where the turn commands so far would have led, in rad."""
    batch, _ = state.batch, state.robot.stance
    if batch.setup.spec.task_name == "tracking":
        raise SetupError("The motion decides the heading; use anchor_orientation_error.")

    def advance(now: RobotState, last: Array) -> Array:
        """Returns the turn since the start, with whole turns counted, and the commanded one."""
        start = batch.start_state.base_pose.quaternion[now.rows]
        w, _, _, z = quaternion_product(now.base_pose.quaternion, conjugate(start)).T
        change = (2 * np.arctan2(z, w) - last[:, 0] + np.pi) % (2 * np.pi) - np.pi
        return np.asarray(
            last + np.column_stack([change, now.command[:, 2] * now.robot.step_seconds])
        )

    turned, commanded = batch.memory.advanced("heading", state, (2,), advance).T
    return np.asarray(np.abs(turned - commanded))
