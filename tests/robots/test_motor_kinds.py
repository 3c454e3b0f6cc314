"""Gains, armature, joint friction, motor lag and the torque-speed curve, against a plain loop."""

from contextlib import closing

import mujoco
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from benchmarks.sim2sim import PlainRobot
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.domain.records import Cases
from tests.robots.stool import DECIMATION, HEIGHT, KD, KP, SCALE, Stool, scene, wiggle
from tests.robots.test_public_robots import COMMAND, one_episode
from tests.support.services import rollout

STEPS, STEP, LIMIT = 24, 0.004, 4
AT, LASTS = 5, 12
WINDOW = {"at": AT, "lasts": LASTS}
MOTORS = scene(actuator=f'motor ctrlrange="-{LIMIT} {LIMIT}"').replace(
    'armature=".02"', 'armature=".02" frictionloss=".1"'
)
SERVOS = MOTORS.replace("motor ctrlrange", f'position kp="{KP}" kv="{KD}" forcerange')
OWN_GAINS = {"kp": None, "kd": None}
LAG = {"kind": "motor_lag", "by": "7ms"}
CURVE = {"kind": "torque_speed", "no_load_speed": 2.5, "stall": 1.5}


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start={"height": HEIGHT}, endings={"fall": None})


def draws(parameter, name="d0", seed=0):
    """Returns each leg's share of the spread. The base is the model's first joint."""
    seeds = splitmix64(splitmix64(np.array([seed], np.uint64)) ^ xxh3_64_intdigest(name.encode()))
    noise = EpisodeNoise(seeds ^ xxh3_64_intdigest(parameter.encode()))
    return 2 * noise.uniform(np.arange(1), 5)[0, 1:] - 1


def pd_law(target, angle, speed, kp, kd):
    return KP * kp * (target - angle) - KD * kd * speed


def by_hand(text=MOTORS, law=pd_law, window=(0, STEPS), always=(), delay=0, **effects):
    """Runs plain motors under a drive in NumPy. `effects` hold in the window, and `always` too.

    Returns the poses, and the share of its limit that the last torque of each step took.
    """
    model = mujoco.MjModel.from_xml_string(text)
    model.actuator_ctrllimited[:] = False
    data, torque = mujoco.MjData(model), np.zeros(4)
    poses, shares = [data.qpos.copy()], []
    for step in range(STEPS):
        now = dict(always) | (effects if window[0] <= step < window[1] else {})
        model.dof_armature[6:], model.dof_frictionloss[6:] = (
            now.get("armature", 0.02),
            now.get("friction", 0.1),
        )
        mujoco.mj_setConst(model, mujoco.MjData(model))
        strength, lag = now.get("strength", 1), np.asarray(now.get("lag", 0))
        for substep in range(DECIMATION):
            late = (step * DECIMATION + substep - delay) // DECIMATION
            target, speed = SCALE * wiggle(late) * (late >= 0), data.qvel[6:].copy()
            demand = strength * law(
                target, data.qpos[7:], speed, now.get("kp", 1), now.get("kd", 1)
            )
            limit, reached = strength * LIMIT, speed / now.get("no_load", np.inf)
            stall = now.get("stall", 1) * limit
            demand = demand.clip(-stall * (1 + reached), stall * (1 - reached))
            kept = np.exp(-STEP / np.maximum(lag, 1e-12))
            torque = demand + kept * (torque - demand)
            applied = np.clip(torque, -limit, limit)
            data.ctrl[:] = applied / model.actuator_gear[:, 0]
            mujoco.mj_step(model, data)
        bound = np.minimum(limit, stall * (1 - np.sign(applied) * reached))
        shares.append(np.where(abs(reached) < 1, abs(applied) / bound, 1).clip(max=1).max())
        poses.append(data.qpos.copy())
    return np.array(poses), np.array(shares)


def check(stool, disturbances, expected, text=MOTORS, **keys):
    """Checks that an episode is the expected one, and not the undisturbed one."""
    seen, calm = (stool.run(text, d, wiggle, steps=STEPS, **keys) for d in (disturbances, []))
    np.testing.assert_allclose(seen, expected[0], atol=1e-5)
    assert np.abs(seen - calm).max() > 1e-3


B = np.array([0, 1, 0, 0])
EFFECTS = {
    "gains": ({"kind": "gains", "kp": 0.6, "kd": 1.4}, {"kp": 0.6, "kd": 1.4}),
    "gains of one": ({"kind": "gains", "kp": 0.5, "only": "b"}, {"kp": 1 - B / 2}),
    "gains spread": (
        {"kind": "gains", "spread": 0.3},
        {"kp": 1 + 0.3 * draws("kp"), "kd": 1 + 0.3 * draws("kd")},
    ),
    "armature": ({"kind": "armature", "scale": 2.5}, {"armature": 0.05}),
    "armature spread": (
        {"kind": "armature", "add": 0.02, "spread": 0.01, "only": [1]},
        {"armature": 0.02 + B * (0.02 + 0.01 * draws("add"))},
    ),
    "friction": ({"kind": "joint_friction", "add": 0.4, "share": 0.1}, {"friction": 0.9}),
    "friction spread": (
        {"kind": "joint_friction", "scale": 6, "spread": 4},
        {"friction": 0.6 + 0.4 * draws("scale")},
    ),
    "lag": (LAG, {"lag": 0.007}),
    "lag within a physics step": (LAG | {"by": "1.5ms"}, {"lag": 0.0015}),
    "lag of one": (LAG | {"by": 1, "only": "b"}, {"lag": 0.02 * B}),
    "lag spread": (
        {"kind": "motor_lag", "spread": "10ms"},
        {"lag": (0.01 * draws("by")).clip(min=0)},
    ),
    "curve": (CURVE, {"no_load": 2.5, "stall": 1.5}),
    "curve spread": (
        {"kind": "torque_speed", "no_load_speed": 3, "spread": 1, "only": "b"},
        {"no_load": np.where(B, 3 + draws("no_load_speed"), np.inf)},
    ),
}


@pytest.mark.parametrize(("disturbance", "effects"), EFFECTS.values(), ids=EFFECTS)
def test_a_kind_gives_the_episode_of_a_plain_loop(stool, disturbance, effects):
    check(stool, [disturbance], by_hand(**effects))
    windowed = by_hand(window=(AT, AT + LASTS), **effects)
    check(stool, [disturbance | WINDOW], windowed, SERVOS, **OWN_GAINS)


def test_the_strength_of_each_motor_is_drawn_from_the_seed(stool):
    weak = {"kind": "motor_strength", "scale": 0.7, "spread": 0.2}
    shares = [2 * EpisodeNoise(seed).uniform(np.arange(1), 4)[0] - 1 for seed in _streams("scale")]
    for seed, share in enumerate(shares):
        check(stool, [weak], by_hand(strength=0.7 + 0.2 * share), inputs=(seed,))
    assert np.abs(shares[0] - shares[1]).min() > 0


def _streams(parameter):
    seeds = splitmix64(splitmix64(np.arange(2, dtype=np.uint64)) ^ xxh3_64_intdigest(b"d0"))
    return (seeds ^ xxh3_64_intdigest(parameter.encode()))[:, None]


@pytest.mark.parametrize("order", [1, -1])
def test_the_kinds_build_on_each_other_in_any_order(stool, order):
    disturbances = [
        LAG,
        CURVE | {"stall": 1},
        {"kind": "gains", "kp": 1.3} | WINDOW,
        {"kind": "motor_strength", "scale": 0.8} | WINDOW,
        {"kind": "attribute", "path": "model.actuator_biasprm[1][2]", "scale": 0.5} | WINDOW,
        {"kind": "motor_lag", "by": "2ms"} | WINDOW,
        {"kind": "armature", "scale": 2},
        {"kind": "action_delay", "by": "12ms"},
    ]
    always = {"lag": 0.007, "no_load": 2.5, "armature": 0.04}
    effects = {"kp": 1.3, "strength": 0.8, "kd": 1 - B / 2, "lag": 0.009}
    expected = by_hand(window=(AT, AT + LASTS), always=always, delay=3, **effects)
    check(stool, disturbances[::order], expected)


ALL = [{"kind": "gains", "kd": 0.7}, LAG, CURVE, {"kind": "motor_strength", "scale": 0.9}]
OF_ALL = {"kd": 0.7, "lag": 0.007, "no_load": 2.5, "stall": 1.5, "strength": 0.9}


@pytest.mark.parametrize("gear", [8, -2])
def test_a_geared_motor_keeps_its_rotor_and_its_limit(stool, gear):
    most = LIMIT / abs(gear)
    motor = f'gear="{gear}" armature=".0003" damping=".003 .001" ctrlrange="-{most} {most}"'
    text = MOTORS.replace(f'ctrlrange="-{LIMIT} {LIMIT}"', motor)
    check(stool, ALL, by_hand(text, **OF_ALL), text)


@pytest.mark.parametrize(
    ("term", "law"),
    [
        ("speed", lambda target, angle, speed, kp, kd: KD * kd * (20 * target - speed)),
        ("torque", lambda target, angle, speed, kp, kd: 20 * target - KD * kd * speed),
    ],
)
def test_speeds_and_torques_as_targets(stool, term, law):
    keys = {"actions": [{"term": term}], "kp": None, "kd": [KD] * 4, "action_scale": 20 * SCALE}
    check(stool, ALL, by_hand(law=law, **OF_ALL), **keys)


class Wiggler:
    def __init__(self):
        self.step = -1

    def __call__(self, observation):
        self.step += 1
        return wiggle(self.step).astype(np.float32)


@pytest.mark.parametrize(("no_load", "gear"), [(2.5, 1), (9, 1), (9, 8)])
def test_saturation_is_against_the_limit_in_force(local, stool, no_load, gear):
    most = LIMIT / gear
    text = MOTORS.replace(
        f'ctrlrange="-{LIMIT} {LIMIT}"', f'gear="{gear}" ctrlrange="-{most} {most}"'
    )
    disturbances = [
        CURVE | {"no_load_speed": no_load},
        {"kind": "motor_strength", "scale": 0.9},
        {"kind": "gains", "kp": 0.3},
    ]
    env = stool.env(text, disturbances, STEPS, {"low": "always(torque_share < 2)"})
    policy, case = local.stored(function_bundle(f"{__name__}:Wiggler")), Cases.of(np.zeros((1, 1)))
    signals = rollout(
        local, env, policy, case, trajectories="all", signals=True
    ).trajectories.signals
    shares = signals[1:, local.simulation.describe(env).recorded_signals.index("torque_share")]
    _, expected = by_hand(text, no_load=no_load, stall=1.5, strength=0.9, kp=0.3)
    np.testing.assert_allclose(shares, expected, atol=1e-4)
    assert shares.min() < 0.95


def test_held_joints_are_disturbed_too(stool):
    held = {"d": {"angle": 0, "kp": KP, "kd": KD}}
    env = stool.env(MOTORS, ALL, steps=STEPS, joints=list("abc"), held_joints=held)
    with closing(stool.simulation.reset(env, Cases.of(np.zeros((1, 1))))) as episode:
        actions = (wiggle(step)[None, :3].astype(np.float32) for step in range(STEPS))
        *_, last = (episode.step(np.arange(1), action) for action in actions)
    poses, _ = by_hand(law=lambda target, *rest: pd_law(target * [1, 1, 1, 0], *rest), **OF_ALL)
    np.testing.assert_allclose(last.observations["observation"][0], poses[-1], atol=1e-5)


def test_kd_is_the_joint_s_damping_where_a_servo_has_none(stool):
    text = SERVOS.replace(f'kv="{KD}"', "").replace("frictionloss", 'damping="2" frictionloss')
    seen = stool.run(text, [{"kind": "gains", "kd": 0.25}], wiggle, **OWN_GAINS)
    expected = stool.run(text.replace('damping="2"', 'damping=".5"'), [], wiggle, **OWN_GAINS)
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
@pytest.mark.parametrize("tiny", [0, 1e-9])
def test_neutral_values_give_the_undisturbed_episode(stool, integrator, tiny):
    text = MOTORS.replace("<option", f'<option integrator="{integrator}"')
    neutral = [
        {"kind": "gains", "kp": 1 + tiny, "spread": tiny},
        {"kind": "armature", "add": tiny / 100},
        {"kind": "joint_friction", "share": tiny},
        {"kind": "motor_lag", "by": f"{tiny}s"},
        {"kind": "torque_speed", "no_load_speed": 1e9, "stall": 2},
        {"kind": "soft_ground", "sink": 0},
    ]
    seen, calm = (stool.run(text, each, wiggle, steps=STEPS) for each in (neutral, []))
    np.testing.assert_allclose(seen, calm, atol=1e-5)


def test_an_episode_does_not_depend_on_its_batch(stool):
    varied = [
        {"kind": "motor_lag", "by": {"range": ["0ms", "9ms"]}, "at": {"range": [0, 9]}},
        {"kind": "torque_speed", "no_load_speed": {"range": [2, 5]}, "spread": 1, "lasts": 11},
        {"kind": "gains", "spread": {"range": [0, 0.3]}, "at": 3},
        {"kind": "soft_ground", "sink": {"range": [0, 0.01]}},
    ]
    env = stool.env(MOTORS, varied, steps=STEPS)
    inputs = np.array([[0.009, 0, 2, 0.3, 0.01], [0, 4, 5, 0, 0], [0.002, 7, 3, 0.1, 0.002]])

    def run(rows):
        with closing(stool.simulation.reset(env, Cases.of(inputs[rows], rows))) as episode:
            for step in range(STEPS):
                actions = np.tile(wiggle(step), (len(rows), 1)).astype(np.float32)
                last = episode.step(np.arange(len(rows)), actions)
        return last.observations["observation"]

    np.testing.assert_array_equal(run(np.arange(3)), [run(np.array([i]))[0] for i in range(3)])
    nominals = [c.nominal for c in stool.simulation.describe(env).input_space.coordinates]
    assert nominals == [0, None, 5, 0, 0]


def test_a_lag_leaves_the_scene_s_own_filter_and_its_keyframe(stool):
    key = '<keyframe><key name="home" qpos="0 0 .3 1 0 0 0 0 0 0 0" act=".2"/></keyframe></mujoco>'
    text = SERVOS.replace('joint="b"', 'joint="b" timeconst=".05"').replace("</mujoco>", key)
    keys = OWN_GAINS | {"start": {"keyframe": "home"}}
    late = stool.run(text, [LAG | {"only": "a", "at": 9}], wiggle, **keys)
    np.testing.assert_array_equal(late[:10], stool.run(text, [], wiggle, **keys)[:10])
    with pytest.raises(SetupError, match="'b' has an actuator with a filter"):
        stool.run(text, [LAG], **keys)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_g1_s_drives_are_those_of_a_plain_loop(local, example, robots):
    disturbances = {
        "gains": {"kind": "gains", "kp": 1.2, "kd": 0.8},
        "rotors": {"kind": "armature", "scale": 1.5},
        "gears": {"kind": "joint_friction", "share": 0.02},
        "lag": {"kind": "motor_lag", "by": "6ms"},
        "curve": {"kind": "torque_speed", "no_load_speed": 6, "stall": 0.9},
    }
    plain = PlainRobot(robots / "unitree_g1")
    model, data, torque, expected = plain.model, plain.data, 0, []
    limits = model.jnt_actfrcrange[1:, 1]
    model.dof_armature[6:] *= 1.5
    model.dof_frictionloss[6:] += 0.02 * limits
    mujoco.mj_setConst(model, data)
    plain.reset(list(COMMAND.values()))
    kp, kd = 1.2 * np.tile([100, 100, 100, 150, 40, 40], 2), 0.8 * np.tile([2, 2, 2, 4, 2, 2], 2)
    for _ in range(51):
        expected.append(plain.observe())
        targets = plain.decide(expected[-1])
        for _ in range(10):
            demand = kp * (targets - data.qpos[7:]) - kd * data.qvel[6:]
            demand = demand.clip(*(0.9 * limits * (side - data.qvel[6:] / 6) for side in (-1, 1)))
            data.ctrl = torque = demand + np.exp(-2 / 6) * (torque - demand)
            mujoco.mj_step(model, data)
    results = one_episode(local, example("unitree_g1"), horizon="1s", disturbances=disturbances)
    np.testing.assert_allclose(results.trajectories.states, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("text", "disturbance", "reason"),
    [
        (scene(), CURVE, "'a' has no torque limit"),
        (scene(), {"kind": "joint_friction", "share": 0.1}, "no torque limit"),
        (scene(), {"kind": "joint_friction", "scale": 2}, "no friction to scale"),
        (MOTORS.replace('armature=".02"', ""), {"kind": "armature", "scale": 2}, "no armature"),
        (MOTORS, {"kind": "torque_speed", "stall": 2}, "'no_load_speed' is missing"),
        (MOTORS, {"kind": "gains", "kd": 6, "spread": 2}, "physics step of 0.004 s"),
        (MOTORS, {"kind": "motor_lag", "by": 0.005}, "a time such as"),
        (MOTORS.replace("<option", '<option integrator="RK4"'), LAG, "RK4"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_would_do_nothing_or_something_else_is_refused(stool, text, disturbance, reason):
    with pytest.raises(SetupError, match=reason):
        stool.run(text, [disturbance])
