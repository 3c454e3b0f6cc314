"""Three public robots, against a plain loop."""

import mujoco
import numpy as np
import pytest

from benchmarks.sim2sim import ROBOTS, PlainRobot
from policyfuzz_services.domain.records import Cases
from tests.support.robots import trial_finding, try_only
from tests.support.services import rollout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
COMMAND = {"forward": 0.5, "sideways": 0.1, "turn": -0.2}


def changed(spec, robot=(), **env):
    own = spec.env.model_dump(exclude={"horizon", "horizon_seconds"})
    return own | {"disturbances": {}, "robot": own["robot"] | dict(robot)} | env


def one_episode(local, spec, robot=(), **env):
    env = changed(spec, {"command": COMMAND} | dict(robot), **env)
    return rollout(
        local, env, spec.agent, Cases.of(np.zeros((1, 1))), trajectories="all", signals=True
    )


@pytest.mark.parametrize("name", ROBOTS)
def test_the_first_second_is_that_of_a_plain_loop(local, example, robots, name):
    plain = PlainRobot(robots / name)
    plain.reset(list(COMMAND.values()))
    expected = [plain.step() for _ in range(51)]
    actual = one_episode(local, example(name), horizon="1s").trajectories.states
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(("name", "metres"), [*zip(ROBOTS, (9.2, 7.6, 9.9), strict=True)])
def test_it_walks_as_far_as_in_a_plain_loop(local, example, name, metres):
    far = {"far": "eventually(qpos[0] > 0)"}
    results = one_episode(
        local, example(name), {"command": {"forward": 0.5}}, horizon="20s", requirements=far
    )
    assert results.passed[0]
    assert results.extras["margin_far"][0] == pytest.approx(metres, rel=0.1)


def test_disturbances_on_a_robot_are_those_of_a_plain_loop(local, example, robots):

    disturbances = {
        "shove": {"kind": "kick", "velocity_y": 0.4, "at": 10},
        "push": {"kind": "push", "force_x": 60, "at": 20, "lasts": 5},
        "floor": {"kind": "friction", "value": 0.4},
        "load": {"kind": "mass", "add": 3},
        "lag": {"kind": "action_delay", "by": "26ms"},
        "late": {"kind": "observation_delay", "by": "6ms", "only": "joint_velocities"},
        "stop": {"kind": "command", "forward": 0, "at": 30},
    }
    plain = PlainRobot(robots / "unitree_g1")
    model, data = plain.model, plain.data
    model.geom_friction[:, 0] = 0.4
    model.body_mass[1] += 3
    mujoco.mj_setConst(model, data)
    plain.reset(list(COMMAND.values()))
    expected, pending, speeds = [], [plain.pose] * 13, [data.qvel[6:].copy()] * 4
    for step in range(41):
        data.qvel[1] += 0.4 * (step == 10)
        data.xfrc_applied[1, 0] = 60 * (20 <= step < 25)
        plain.command[0] *= step < 30
        expected.append(plain.observe())
        seen = expected[-1].copy()
        seen[21:33] = 0.05 * speeds[-4]
        pending += [plain.decide(seen)] * 10
        for _ in range(10):
            plain.physics_step(pending.pop(0))
            speeds.append(data.qvel[6:].copy())
    actual = one_episode(local, example("unitree_g1"), horizon=40, disturbances=disturbances)
    np.testing.assert_allclose(actual.trajectories.states, expected, atol=2e-3)


def test_signals_are_those_of_a_plain_loop(local, example, robots):

    names = ["tilt", "height", "speed_error", "turn_error", "torque_share", "joint_limit_share"]
    names += ["action_rate", "power", "foot_slip"]
    requirements = {"all": f"always({' + '.join(names)} < 1e9)"}
    spec = example("booster_t1")
    actual = one_episode(local, spec, horizon=40, requirements=requirements)
    info = local.simulation.describe(
        spec.env.parse(changed(spec, horizon=40, requirements=requirements), "")
    )
    plain = PlainRobot(robots / "booster_t1")
    plain.reset(list(COMMAND.values()))
    model, data, before, expected = plain.model, plain.data, None, []
    for _ in range(40):
        targets = plain.decide(plain.observe())
        for _ in range(10):
            plain.physics_step(targets)
        turned, slips = np.zeros(9), {0: (0, 0)}
        mujoco.mju_quat2Mat(turned, data.qpos[3:7])
        for index, contact in enumerate(data.contact):
            body, jacobian, force = (
                model.geom_bodyid[contact.geom2],
                np.zeros((3, model.nv)),
                np.zeros(6),
            )
            mujoco.mj_jac(model, data, jacobian, None, contact.pos, body)
            mujoco.mj_contactForce(model, data, index, force)
            speed = np.hypot(*(jacobian @ (data.qvel - 0.002 * data.qacc))[:2])
            slips[body] = max(slips.get(body, (0, 0)), (np.linalg.norm(force[:3]), speed))
        velocity, (low, high) = turned.reshape(3, 3).T @ data.qvel[:3], model.jnt_range[1:].T
        torques = data.actuator_force
        expected.append(
            [
                *(
                    np.arccos(turned[8]),
                    data.qpos[2],
                    np.hypot(velocity[0] - 0.5, velocity[1] - 0.1),
                ),
                abs(data.qvel[5] + 0.2),
                np.abs(torques / model.actuator_ctrlrange[:, 1]).max(),
                np.abs((2 * data.qpos[7:] - low - high) / (high - low)).max(),
                0 if before is None else np.sqrt(np.mean((targets - before) ** 2)) / 0.02,
                np.abs(torques * data.qvel[6:]).sum(),
                max(speed for _, speed in slips.values()),
            ]
        )
        before = targets
    columns = [info.recorded_signals.index(name) for name in names]
    np.testing.assert_allclose(
        actual.trajectories.signals[1:, columns], expected, rtol=5e-3, atol=2e-3
    )


def no_mistake(robot, joints):
    return {}


def by_depth(robot, joints):
    return {"joints": [joints[leg + depth] for depth in range(6) for leg in (0, 6)]}


def without_scale(robot, joints):
    return {
        "observation": [*robot["observation"][:4], "joint_velocities", *robot["observation"][5:]]
    }


def swapped(robot, joints):
    first, second, *rest = robot["observation"]
    return {"observation": [second, first, *rest]}


@pytest.mark.parametrize(
    ("mistake", "code", "change"),
    [
        (no_mistake, None, None),
        (by_depth, "adapter-suspect", "the joint order by leg"),
        (without_scale, "adapter-suspect", "the scale 0.05 on the term joint_velocities"),
        (swapped, "adapter-suspect", "the terms gravity and angular_velocity swapped"),
        (lambda *_: {"decimation": 2}, "adapter-suspect", "decimation: 10"),
        (lambda *_: {"decimation": 20}, "adapter-improvable", "decimation: 10"),
    ],
)
def test_the_preflight_names_a_mistake(local, example, monkeypatch, mistake, code, change):
    # Each fix costs a walk. The right adapter and one mistake still meet all of them.
    if mistake not in (no_mistake, swapped):
        try_only(monkeypatch, "^the joint order" if mistake is by_depth else f"^{change}", 20)
    spec = example("unitree_g1")
    joints = local.simulation.describe(spec.env).robot.joints
    wrong = mistake(spec.env.robot.model_dump(), joints)
    spec = spec.replace(env=spec.env.parse(changed(spec, wrong), ""))
    finding = trial_finding(local, spec)
    assert [notice.code for notice in finding.notices] == ([code] if code else [])
    assert not code or finding.notice.facts["change"].startswith(change)
    assert finding.passed == ("falls" not in finding.detail) and "ground" not in finding.detail
