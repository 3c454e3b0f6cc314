"""The hottest joint and the first to shake, on Go1 with planted faults."""

from contextlib import ExitStack

import numpy as np
import pytest

from benchmarks.sim2sim import PlainRobot
from policyfuzz_services.campaign import service
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.joints.episodes import JointEpisode
from policyfuzz_services.jobs.joints.job import measure_joints
from policyfuzz_services.jobs.joints.report import joint_command_lines, joints_section
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.user_code import CodeAccess

SPEED, STEPS, STIFF = 0.5, 150, 8
LOAD = {"kind": "mass", "add": {"range": [0, 0.5]}}


@pytest.fixture
def measure(local, example, monkeypatch):
    """Returns the joints' result of a small campaign on Go1 at one command."""
    monkeypatch.setattr(service, "run_preflight", lambda manifest, *_, **__: manifest)
    parts = {name: getattr(local, name) for name in ("simulation", "validation", "fuzzer")}
    backends = Backends(**parts, metrics=local.metrics, workers=1)

    def run(disturbances, **keys):
        spec = example("playground_go1")
        robot = spec.env.robot.model_dump() | {"command": {"forward": SPEED}} | keys
        env = EnvironmentSpec(name="robot", robot=robot, horizon=STEPS, disturbances=disturbances)
        summary = local.run(env=env, agent=spec.agent, strategy="random", tests=10)
        with ExitStack() as opened:
            code = CodeAccess(trusted=True)
            context = JobContext("signoff", lambda: backends, code, lambda _: None, opened)
            result = measure_joints(CampaignDirectory(local.root / summary.id), context, 32)
        assert joints_section(result).blocks
        return result

    return run


def plain_loop(robots, speed=SPEED, stiffening=1):
    """Returns the joints' torques and speeds at every physics step."""
    robot, rows = PlainRobot(robots / "playground_go1"), []
    robot.model.actuator_gainprm[STIFF, 0] *= stiffening
    robot.model.actuator_biasprm[STIFF, 1] *= stiffening
    robot.reset([speed, 0, 0])
    for _ in range(STEPS):
        targets = robot.decide(robot.observe())
        for _ in range(robot.decimation):
            robot.physics_step(targets)
            rows.append([robot.data.qfrc_actuator[6:].copy(), robot.data.qvel[6:].copy()])
    return np.moveaxis(rows, 1, 0)


@pytest.mark.slow
def test_a_joint_with_a_low_rating_is_the_hottest(measure, robots):
    steer = {"kind": "command", "forward": SPEED, "at": 1}
    disturbances = {"steer": steer, "load": LOAD | {"after": "steer", "gap": 1}}
    result = measure(disturbances, continuous_torque={".*": 12, "RL_hip_joint": 1})
    assert (result.hottest.joint, result.ranked_by) == ("RL_hip_joint", "continuous_torque")
    assert result.hottest.share == result.hottest.rms_torque > 1
    for situation, speed in (("undisturbed", SPEED), ("standing", 0)):
        expected = np.sqrt((plain_loop(robots, speed)[0, 125:] ** 2).mean(axis=0))
        torques = [joint.rms_torques[situation] for joint in result.joints]
        np.testing.assert_allclose(torques, expected, rtol=0.03)
    assert not result.shakes_first and not result.shaking_cases.count
    assert 0 < result.figures(result.nearest_to_shaking).shaking_share < 1


@pytest.mark.slow
def test_a_stiff_joint_shakes_first_at_the_plain_loops_frequency(measure, robots):
    stiff = {"kind": "gains", "only": "RR_calf_joint", "kp": {"range": [1, 8]}}
    result = measure({"load": LOAD, "stiff": stiff})
    shaking = result.shakes_first
    assert result.ranked_by == "torque_limit"
    assert (shaking.joint, shaking.causes) == ("RR_calf_joint", ["stiff"])
    (size,) = shaking.sizes
    assert 1 < size.quiet_at < size.shakes_at < 6
    speeds = plain_loop(robots, stiffening=size.shakes_at)[1, :, STIFF]
    hertz, spectrum = np.fft.rfftfreq(len(speeds), 0.004), np.abs(np.fft.rfft(speeds))
    # The gait splits the peak into lines, which the signal's window of 0.5 s resolves to 2 Hz.
    assert shaking.hertz == pytest.approx(hertz[spectrum.argmax()], abs=2)
    assert f"DIR {shaking.test} " in joint_command_lines(result, "DIR")[-1]


def test_a_jolt_is_no_shaking_and_the_earlier_of_two_joints_is_first():
    shares = np.zeros((100, 3))
    shares[10:, 0] = 2 * np.exp(-np.arange(90) * 0.02 / 0.3)
    assert not JointEpisode(shares, shares, 0.02, 100).shakes
    shares[60:, 1], shares[50:, 2] = 5, 1.1
    assert JointEpisode(shares, shares, 0.02, 100).onset == (50, 2)
