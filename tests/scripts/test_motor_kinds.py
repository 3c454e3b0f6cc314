"""The kinds that change motors and joints in a script's own model, against a plain loop."""

import shutil

import mujoco
import numpy as np
import onnxruntime
import pytest

from policyfuzz_services.domain.errors import SetupError
from tests.scripts.test_environment import WALKER, Bench

pytestmark = pytest.mark.slow

STEPS = 25
# The scene's single iteration of the solver would turn rounding into visible differences.
SERVOS = WALKER.replace(
    "policy = ", "model.opt.iterations = model.opt.ls_iterations = 50\npolicy = "
)
OWN_LAW = SERVOS.replace(
    "data = mujoco.MjData(model)",
    "model.actuator_biastype = model.actuator_ctrllimited = 0\n"
    "model.actuator_gainprm[:, 0], data = 1, mujoco.MjData(model)",
).replace(
    "data.ctrl[:] = home + 0.5 * action\n    mujoco.mj_step(model, data, nstep=5)",
    "for _ in range(5):\n"
    "        data.ctrl[:] = 35 * (home + 0.5 * action - data.qpos[7:])\n"
    "        mujoco.mj_step(model, data)",
)
APPLIED = OWN_LAW.replace("data.ctrl[:] =", "data.ctrl[:], data.qfrc_applied[6:] = 0,")
JOINTS = {
    "rotors": {"kind": "armature", "scale": 1.5},
    "gears": {"kind": "joint_friction", "add": 0.2},
    "curve": {"kind": "torque_speed", "no_load_speed": 9, "stall": 0.8},
}
GAINS = {"gains": {"kind": "gains", "kp": 0.9, "kd": 1.2}}


@pytest.fixture
def bench(local, robots, tmp_path):
    def make(text):
        (tmp_path / "sim2sim.py").write_text(text)
        shutil.copy(robots / "playground_go1" / "policy.onnx", tmp_path)
        return Bench(local, tmp_path, robots / "playground_go1" / "scene.xml")

    return make


def plain_walk(bench, kp, kd):
    """Returns the actions under `JOINTS`, and the largest share of a curve after each."""
    model = mujoco.MjModel.from_xml_path(str(bench.scene))
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    model.actuator_biastype = model.actuator_ctrllimited = 0
    model.actuator_gainprm[:, 0] = 1
    model.opt.iterations = model.opt.ls_iterations = 50
    model.dof_armature *= 1.5
    model.dof_frictionloss[6:] += 0.2
    model.dof_damping *= kd
    mujoco.mj_setConst(model, mujoco.MjData(model))
    policy = onnxruntime.InferenceSession(bench.folder / "policy.onnx")
    home, limits = data.qpos[7:].copy(), model.actuator_forcerange[:, 1]
    actions, shares = [np.zeros(12)], []
    for _ in range(STEPS):
        parts = [data.sensor("local_linvel").data, data.sensor("gyro").data]
        parts += [-data.site("imu").xmat[6:], data.qpos[7:] - home, data.qvel[6:]]
        seen = np.float32([np.hstack([*parts, actions[-1], 0.5, 0, 0])])
        actions.append(policy.run(None, {"obs": seen})[0][0])
        for _ in range(5):
            reached = data.qvel[6:] / 9
            demand = 35 * kp * (home + 0.5 * actions[-1] - data.qpos[7:])
            data.ctrl = demand.clip(-0.8 * limits * (1 + reached), 0.8 * limits * (1 - reached))
            mujoco.mj_step(model, data)
        bounds = limits * np.minimum(1, 0.8 * (1 - np.sign(data.ctrl) * reached))
        shares.append(np.where(abs(reached) < 1, abs(data.ctrl) / bounds, 1).max())
    return actions[1:], shares


@pytest.mark.parametrize(
    ("text", "more", "gains"),
    [(SERVOS, GAINS, (0.9, 1.2)), (OWN_LAW, {}, (1, 1))],
    ids=["servos", "own law"],
)
def test_a_script_s_motors_are_those_of_a_plain_loop(bench, text, more, gains):
    walker = bench(text)
    results, signals = walker.run(disturbances=JOINTS | more, horizon=STEPS)
    actions, shares = plain_walk(walker, *gains)
    np.testing.assert_allclose(results.trajectories.actions[1:], actions, atol=1e-3)
    np.testing.assert_allclose(signals["torque_share"], shares, atol=1e-3)
    assert min(shares) < 0.9 < max(shares) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "disturbance", "reason"),
    [
        (OWN_LAW, GAINS["gains"], "plain motors"),
        (OWN_LAW, {"kind": "motor_lag", "by": "5ms"}, "no state for a lagging torque"),
        (APPLIED, JOINTS["curve"], "past their actuators"),
        (APPLIED, {"kind": "motor_strength", "scale": 0.5}, "past their actuators"),
    ],
    ids=["gains", "lag", "curve", "strength"],
)
def test_what_a_script_s_model_cannot_give_is_refused(bench, text, disturbance, reason):
    with pytest.raises(SetupError, match=reason):
        bench(text).run(disturbances={"it": disturbance})
