"""Errors of sensors on robots that other people trained, against plain loops."""

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.sim2sim import PlainRobot
from benchmarks.sim2sim_tasks import PlainHand, PlainSpinKick, PlainWheeledRobot
from tests.robots.test_public_robots import COMMAND, one_episode
from tests.robots.test_public_tasks import play, spin_kick  # noqa: F401 (a fixture)
from tests.support.draws import Draws

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
TILT = {"kind": "imu_tilt", "roll": 3, "pitch": -2, "yaw": 4}
TURN = Rotation.from_euler("xyz", [3, -2, 4], degrees=True)
OFFSET = {"kind": "encoder_offset", "spread": 0.03}
STEPS = 30


def offsets(joints):
    return 0.03 * Draws("offset").spread("by", max(joints) + 1)[list(joints)]


def assert_is_the_disturbed_episode(actual, expected, undisturbed, tolerance=2e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert np.abs(actual - undisturbed).max() > 20 * tolerance


def test_all_errors_together_on_a_humanoid(local, example, robots):
    physical = {"units": "physical"}
    disturbances = {
        "late": {"kind": "observation_delay", "only": "measured", "by": "4ms", "jitter": "22ms"},
        "noise": {"kind": "observation_noise", "only": "measured_joint_velocities", **physical},
        "drift": {"kind": "observation_drift", "only": "measured_angular_velocity", **physical},
        "lag": {"kind": "action_delay", "by": "6ms", "jitter": "30ms"},
        "offset": OFFSET,
        "tilt": TILT,
    }
    disturbances["noise"]["deviation"], disturbances["drift"]["rate"] = 0.5, 0.2
    plain, errors = PlainRobot(robots / "unitree_g1"), offsets(range(1, 13))
    plain.reset(list(COMMAND.values()))
    late, noise, lag = map(Draws, ("late", "noise", "lag"))
    expected, moments, packets, shown = [], [plain.observe()], [(0, plain.pose)], 0
    for step in range(STEPS + 1):
        expected.append(seen := plain.observe())
        shown = max(shown, 10 * step - 2 - late.up_to(11))
        spin, down, _, angles, speeds, _ = np.split(moments[shown], [3, 6, 9, 21, 33])
        spin = TURN.inv().apply(spin) + 0.25 * 0.2 * 0.02 * step
        sensed = [spin, TURN.inv().apply(down), seen[6:9], angles + errors]
        sensed += [speeds + 0.05 * 0.5 * noise.normal(12), seen[33:]]
        targets = plain.decide(np.concatenate(sensed).astype(np.float32))
        packets.append((10 * step + 3 + lag.up_to(15), targets))
        for substep in range(10 * step, 10 * step + 10):
            plain.physics_step([sent for at, sent in packets if at <= substep][-1] - errors)
            moments.append(plain.observe())
    actual, undisturbed = (
        one_episode(local, example("unitree_g1"), horizon=STEPS, disturbances=each)
        for each in (disturbances, {})
    )
    assert_is_the_disturbed_episode(
        actual.trajectories.states, expected, undisturbed.trajectories.states
    )


def test_a_tilt_is_that_of_a_turned_site(local, example, robots):
    plain = PlainRobot(robots / "playground_go1")
    plain.model.site("imu").quat, plain.model.site_sameframe = TURN.as_quat(scalar_first=True), 0
    plain.reset(list(COMMAND.values()))
    expected = []
    for _ in range(STEPS + 1):
        seen = plain.observe()
        expected.append(seen[6:].copy())
        seen[6:9] = -plain.data.site("imu").xmat[6:]
        targets = plain.decide(seen)
        for _ in range(plain.decimation):
            plain.physics_step(targets)
    actual, undisturbed = (
        one_episode(local, example("playground_go1"), horizon=STEPS, disturbances=each)
        for each in ({"tilt": TILT}, {})
    )
    assert_is_the_disturbed_episode(
        actual.trajectories.states[:, 6:], expected, undisturbed.trajectories.states[:, 6:]
    )


def episode_with_errors(plain, joints, is_servo=True, mislead=lambda data, step: None):
    """Returns the true observations, while the policy's are read from a state with errors."""
    data, places, errors = plain.data, plain.model.jnt_qposadr[joints], offsets(joints)
    expected = []
    for step in range(STEPS + 1):
        expected.append(plain.observe())
        qpos, qvel = data.qpos.copy(), data.qvel.copy()
        data.qpos[places] += errors
        mislead(data, step)
        seen = plain.observe()
        data.qpos, data.qvel = qpos, qvel
        targets = plain.decide(seen)
        for _ in range(plain.decimation):
            plain.physics_step(targets - errors * is_servo)
    return expected


def tilt_and_drift(data, step):
    attitude = Rotation.from_quat(data.qpos[3:7], scalar_first=True)
    heading = Rotation.from_rotvec([0, 0, 0.3 * 0.02 * step])
    data.qpos[3:7] = (heading * attitude * TURN).as_quat(scalar_first=True)
    data.qvel[3:6] = TURN.inv().apply(data.qvel[3:6])


def test_a_motion_s_anchor_is_where_the_imu_and_the_encoders_put_it(local, spin_kick, robots):  # noqa: F811
    plain = PlainSpinKick(robots / "g1_spinkick")
    plain.reset(60)
    expected = episode_with_errors(plain, np.arange(1, 30), mislead=tilt_and_drift)
    drift = {"kind": "observation_drift", "only": "heading", "rate": 0.3}
    motion = spin_kick.env.robot.motion.model_dump() | {"start_frame": 60}
    actual, undisturbed = (
        play(local, spin_kick, [[0]], {"motion": motion}, horizon=STEPS, disturbances=each)[0]
        for each in ({"offset": OFFSET, "tilt": TILT, "drift": drift}, {})
    )
    assert_is_the_disturbed_episode(
        actual.trajectories.states, expected, undisturbed.trajectories.states
    )


def test_offsets_move_a_wheeled_robot_s_legs_and_not_its_wheels(local, example, robots):
    plain = PlainWheeledRobot(robots / "deeprobotics_m20")
    plain.reset(list(COMMAND.values()))
    expected = episode_with_errors(plain, np.add(plain._ORDER, 1), np.arange(16) < 12)
    actual, undisturbed = (
        one_episode(local, example("deeprobotics_m20"), horizon=STEPS, disturbances=each)
        for each in ({"offset": OFFSET}, {})
    )
    assert_is_the_disturbed_episode(
        actual.trajectories.states, expected, undisturbed.trajectories.states
    )


def test_a_hand_s_offsets_are_those_of_joints_with_another_zero(local, example, robots):
    plain, errors = PlainHand(robots / "leap_hand"), offsets(range(16))
    model, data = plain.model, plain.data
    # A hinge turns its body by `qpos - qpos0`, so `qpos` is then what the encoder reads.
    model.qpos0[:16] += errors
    model.jnt_range[:16] += errors[:, None]
    plain.reset([1, 0.5, -2])
    data.qpos[:16] += errors
    data.ctrl = data.qpos[:16]
    mujoco.mj_forward(model, data)
    expected = np.array([plain.step() for _ in range(11)])
    expected[:, :32] -= np.tile(errors, 2)
    actual, undisturbed = (
        play(local, example("leap_hand"), [[1, 0.5, -2]], horizon=10, disturbances=each)[0]
        for each in ({"offset": OFFSET}, {})
    )
    assert_is_the_disturbed_episode(
        actual.trajectories.states, expected, undisturbed.trajectories.states
    )
