"""The kinds that change motors, joints and the ground in Gymnasium's MuJoCo tasks."""

import copy

import mujoco
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.gymnasium.physics import make_physics
from tests.rollout.test_disturbances import HOPPER, SEED, ByHand, declared, disturbed, scaled

GEAR, STEP = 200, 0.002


def draws(parameter, count):
    seeds = splitmix64(splitmix64(np.array([SEED], np.uint64)) ^ xxh3_64_intdigest(b"it"))
    noise = EpisodeNoise(seeds ^ xxh3_64_intdigest(parameter.encode()))
    return 2 * noise.uniform(np.arange(1), count)[0] - 1


def rubbing(loop, _):
    loop.core.model.dof_frictionloss[3:] = loop.on * (1 + 0.02 * GEAR)


def lagging(loop, action):
    core, kept = loop.core, loop.on * np.exp(-STEP / 0.005) * np.array([1, 0, 1])

    def simulate(demand, count):
        for _ in range(count):
            core.data.ctrl[:] = demand + kept * (core.data.ctrl - demand)
            mujoco.mj_step(core.model, core.data)

    core.do_simulation = simulate
    return action


def slow(loop, action):
    """Bounds the torques in each evaluation, of which Hopper's integrator has four in a step."""

    def control(model, data):
        reached, stall = loop.on * data.qvel[3:] / 0.2, 0.1 if loop.on else 1
        data.ctrl[:] = np.clip(action, -stall * (1 + reached), stall * (1 - reached))

    mujoco.set_mjcb_control(control)
    return action


KINDS = [
    ("armature", {"scale": 3}, {"switch": scaled("dof_armature", ..., 3, constants=True)}),
    ("joint_friction", {"add": 1, "share": 0.02}, {"switch": rubbing}),
    ("motor_lag", {"by": "5ms", "only": [0, "foot_joint"]}, {"act": lagging}),
    ("torque_speed", {"no_load_speed": 0.2, "stall": 0.1}, {"act": slow}),
    (
        "damping",
        {"scale": 9, "spread": 5},
        {"switch": scaled("dof_damping", ..., 9 + 5 * draws("scale", 6))},
    ),
    (
        "motor_strength",
        {"spread": 0.5},
        {"switch": scaled("actuator_gear", ..., 1 + 0.5 * draws("scale", 3)[:, None])},
    ),
    (
        "action_scale",
        {"by": 0.5, "spread": 0.2},
        {"act": lambda loop, a: a * np.float32(0.5 + 0.2 * draws("by", 3)) ** loop.on},
    ),
]


@pytest.mark.parametrize(("kind", "keys", "hooks"), KINDS, ids=[each[0] for each in KINDS])
def test_a_kind_gives_the_episode_of_a_plain_loop(local, kind, keys, hooks):
    states = disturbed(local, HOPPER, declared(kind, keys))
    try:
        expected = ByHand(HOPPER, **hooks).states()
    finally:
        mujoco.set_mjcb_control(None)
    np.testing.assert_allclose(states, expected, atol=1e-6)
    assert np.abs(states - ByHand(HOPPER).states()).max() > 0.01


def test_gains_scale_a_task_s_own_servos():
    core = ByHand(HOPPER).core
    model = core.model
    model.actuator_biastype[:2] = mujoco.mjtBias.mjBIAS_AFFINE
    model.actuator_biasprm[:2, 1:3] = [[-1, -0.1], [0, -1]]
    make_physics(core).scale_gains(2, 3, ())
    np.testing.assert_allclose(model.actuator_gainprm[:, 0], [2, 3, 1])
    np.testing.assert_allclose(model.actuator_biasprm[:, 1:3], [[-2, -0.3], [0, -3], [0, 0]])


def test_soft_ground_gives_the_episode_of_a_plain_loop(local):
    def depth(model):
        """Returns how low the torso comes to rest while only it can move, and only down."""
        model = copy.copy(model)
        model.dof_armature[[0, 2, 3, 4, 5]] = 1e10
        model.opt.tolerance = 0
        data = mujoco.MjData(model)
        mujoco.mj_step(model, data, 600)
        return -data.qpos[1]

    def soften(model, factor):
        impedance = 0.8 / (0.8 + factor * 0.2)
        model.geom_solimp[:, :2] = impedance
        model.geom_solref[:] = 0.02 * 0.8 / impedance, np.sqrt(impedance / 0.8)
        model.opt.cone, model.opt.impratio = int(factor > 1), factor
        return model

    # Hopper's contacts have one impedance at all depths, so the sink is linear in the factor.
    model = ByHand(HOPPER).core.model
    hard, soft, softer = (depth(soften(model, factor)) for factor in (1, 10, 20))
    factor = 10 + 10 * (hard + 0.01 - soft) / (softer - soft)

    def switch(loop, _):
        soften(loop.core.model, factor if loop.on else 1)

    states = disturbed(local, HOPPER, declared("soft_ground", {"sink": 0.01}))
    np.testing.assert_allclose(states, ByHand(HOPPER, switch=switch).states(), atol=1e-4)
    assert np.abs(states - ByHand(HOPPER).states()).max() > 0.01


@pytest.mark.parametrize(
    ("name", "disturbance", "reason"),
    [
        (HOPPER, {"kind": "gains", "kp": 2}, "plain motors"),
        ("InvertedPendulum-v5", {"kind": "soft_ground", "sink": 0.01}, "Nothing stands"),
        ("BipedalWalker-v3", {"kind": "motor_lag", "by": 1}, "no lag of motors"),
        ("LunarLander-v3", {"kind": "motor_strength", "spread": 0.1}, "only together"),
    ],
)
def test_a_kind_with_no_meaning_is_refused(local, name, disturbance, reason):
    with pytest.raises(SetupError, match=reason):
        local.simulation.describe(EnvironmentSpec(name=name, disturbances={"it": disturbance}))
