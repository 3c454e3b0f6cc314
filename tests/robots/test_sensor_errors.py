"""Jitter, drift, encoders' offsets and a tilted IMU on a small robot, against plain loops."""

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from tests.robots.stool import DECIMATION, KD, KP, SCALE, SEAT, Stool, legs, scene, wiggle
from tests.robots.test_tasks import JOINTED
from tests.robots.test_tracking import following, motion
from tests.support.draws import Draws

SENSORS = (
    '<sensor><gyro name="gyro" site="turned"/><accelerometer name="force" site="turned"/>'
    '<velocimeter name="speed" site="turned"/><jointpos name="angle" joint="b"/>'
    '<framequat name="attitude" objtype="site" objname="turned"/>'
    '<framepos name="foot" objtype="geom" objname="b foot" reftype="xbody" refname="base"/>'
    "</sensor>"
)
PARTS = SEAT + '<site name="turned" pos=".05 .02 0" euler="20 0 90"/>' + legs()
STANDING = scene(parts=PARTS, more=SENSORS)
HANGING = scene(parts=PARTS, more=SENSORS, option='gravity="0 0 0"', base='pos="0 0 1"')
SPIN = {"kind": "push", "body": "a", "force_y": 3, "force_z": 1}
TILT = {"kind": "imu_tilt", "roll": 10, "pitch": -5, "yaw": 20}
TURN = Rotation.from_euler("xyz", [10, -5, 20], degrees=True)
OFFSET = {"kind": "encoder_offset", "by": 0.05, "spread": 0.1}
OFFSETS = 0.05 + 0.1 * Draws("d0").spread("by", 5)[1:]
STEPS = 30


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start={"height": 1})


def run(stool, disturbances, text=HANGING, **keys):
    return stool.run(text, disturbances, action=wiggle, steps=STEPS, **keys)


def servo(targets, angles, speeds):
    return KP * (targets - angles) - KD * speeds


def loop(aim=lambda angles, previous, value: value, delay=lambda: 0, offsets=0, law=servo):
    """Returns `qpos` and `qvel` after each physics step, and the targets after each step.

    The PD law reads the encoders. Each target takes `delay()` physics steps to arrive.
    """
    model = mujoco.MjModel.from_xml_string(HANGING)
    data, moments = mujoco.MjData(model), []
    sent, arrivals = [aim(data.qpos[7:] + offsets, np.zeros(4) + offsets, np.zeros(4))], [0]
    for substep in range(STEPS * DECIMATION + 1):
        moments.append(np.r_[data.qpos, data.qvel])
        angles = data.qpos[7:] + offsets
        if substep % DECIMATION == 0:
            sent.append(aim(angles, sent[-1], SCALE * wiggle(substep // DECIMATION)))
            arrivals.append(substep + delay())
        newest = max(n for n, arrival in enumerate(arrivals) if arrival <= substep)
        data.ctrl = law(sent[newest], angles, data.qvel[6:])
        mujoco.mj_step(model, data)
    return np.array(moments), np.array(sent[:-1])


AIMS = {
    "position": lambda angles, previous, value: value,
    "incremental": lambda angles, previous, value: previous + value,
    "relative": lambda angles, previous, value: angles + value,
}


@pytest.mark.parametrize("term", AIMS)
@pytest.mark.parametrize(("by", "jitter", "more"), [(0, 3, 0), (7, 12, 0), (2, 9, 11)])
def test_a_jittering_action_is_the_newest_that_has_arrived(stool, term, by, jitter, more):
    late = [{"kind": "action_delay", "by": f"{4 * by}ms", "jitter": f"{4 * jitter}ms"}]
    late.append({"kind": "action_delay", "by": f"{4 * (more % DECIMATION)}ms"})
    extra, draws = more % DECIMATION + bool(more), Draws("d0")
    actual = run(stool, late, actions=term, target_delay=int(bool(more)))
    expected, _ = loop(AIMS[term], lambda: by + extra + draws.up_to(jitter))
    np.testing.assert_allclose(actual, expected[::DECIMATION, :11], atol=1e-6)
    steady, _ = loop(AIMS[term], lambda: by + extra)
    assert np.abs(expected - steady).max() > 0.01


def test_jitter_on_some_joints_leaves_the_others_on_time(stool):
    late = [{"kind": "action_delay", "jitter": "32ms", "only": "b"}]
    draws, targets = Draws("d0"), [np.zeros(4)]

    def law(late_targets, angles, speeds):
        on_time = SCALE * wiggle((len(targets) - 1) // DECIMATION)
        targets.append(np.where([0, 1, 0, 0], late_targets, on_time))
        return servo(targets[-1], angles, speeds)

    expected, _ = loop(delay=lambda: draws.up_to(8), law=law)
    np.testing.assert_allclose(run(stool, late), expected[::DECIMATION, :11], atol=1e-6)


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize(("by", "jitter"), [(0, 3), (3, 4), (6, 14)])
def test_a_jittering_observation_is_never_older_than_the_last(stool, by, jitter, stale):
    late = {"kind": "observation_delay", "by": f"{4 * by}ms", "jitter": f"{4 * jitter}ms"}
    terms = [{"term": "joint_angles", "history": 2, "stale": stale}, "step_count"]
    seen = run(stool, [OFFSET, late | {"only": "measured"}], observation=terms)
    draws, (moments, _) = Draws("d1"), loop(offsets=OFFSETS)
    times = [step * DECIMATION - by - draws.up_to(jitter) for step in range(STEPS + 1)]
    shown = np.maximum.accumulate(np.maximum(np.array(times) - stale, 0))
    expected = moments[shown, 7:11] + OFFSETS
    np.testing.assert_allclose(seen[:, 4:8], expected, atol=1e-6)
    np.testing.assert_array_equal(seen[1:, :4], seen[:-1, 4:8])
    assert seen[:, 8].tolist() == list(range(STEPS + 1))


@pytest.mark.parametrize("delay", [0, 7])
@pytest.mark.parametrize("term", AIMS)
def test_an_offset_misleads_the_policy_and_the_motor_alike(stool, term, delay):
    late = {"kind": "action_delay", "by": f"{4 * delay}ms", "jitter": 0}
    terms = ["joint_positions", "joint_targets", {"expression": "[sensor.angle, joint.c.angle]"}]
    seen = run(stool, [OFFSET, late], actions=term, observation=terms)
    moments, targets = loop(AIMS[term], lambda: delay, OFFSETS)
    angles = moments[::DECIMATION, 7:11]
    measured = angles + OFFSETS
    np.testing.assert_allclose(seen, np.c_[measured, targets, measured[:, 1:3]], atol=1e-6)
    np.testing.assert_allclose([step.states[0, :4] for step in stool.steps], angles, atol=1e-6)


def test_an_offset_moves_a_residual_target_and_a_held_joint_but_no_wheel(stool):
    actions = [{"term": "residual", "joints": "[ab]"}, {"term": "speed", "joints": "c"}]
    keys = following(stool, motion(height=1, joints=list("abcd")))
    keys |= {"actions": actions, "start": None, "endings": {"fall": None}}
    keys["held_joints"] = {"d": {"kp": KP, "kd": KD, "angle": 0.2}}
    keys["observation"] = [{"expression": "qpos[7:]"}]
    env = stool.env(HANGING, [{"kind": "encoder_offset", "by": 0.1}], **keys)
    episode = stool.simulation.reset(env, Cases.of(np.zeros((1, 1))))
    for _ in range(40):
        step = episode.step(np.arange(1), np.zeros((1, 3), np.float32))
    episode.close()
    true, measured = step.states[0], step.observations["observation"][0]
    assert measured == pytest.approx(true + 0.1, abs=1e-6)
    assert measured[[0, 1, 3]] == pytest.approx([0, 0, 0.2], abs=1e-3)
    assert true[2] == pytest.approx(0, abs=0.01)


def test_an_offset_holds_for_a_motor_that_lags(stool):
    motors = [{"kind": "gains", "kp": 0.8}, {"kind": "motor_lag", "by": "2ms"}]
    seen = stool.run(HANGING, [OFFSET, *motors], action=0.4, observation=["joint_angles"])
    assert seen[-1] == pytest.approx([0.2] * 4, abs=1e-3)


def test_a_signal_with_a_memory_is_not_advanced_by_the_sensors(stool):
    terms = ["gravity", {"expression": "[joint_shaking, joint.b.shaking]"}]
    true, seen = (run(stool, each, observation=terms)[:, 3:] for each in ([], [TILT]))
    assert true.any() and np.array_equal(seen, true)


def test_each_drift_of_a_sequence_starts_from_zero(stool):
    drift = {"kind": "observation_drift", "rate": 50, "only": "gravity", "lasts": 3}
    drifts = drift | {"times": 2, "at": 2, "gap": 5}
    true = run(stool, [], observation=["gravity"])
    seen = run(stool, [drifts], observation=["gravity"], inputs=(1, 1))
    assert (seen - true)[:11, 0] == pytest.approx([0, 0, 0, 1, 2, 0, 0, 0, 1, 2, 0], abs=1e-5)


def test_a_servo_s_range_bounds_the_measured_angle(stool):
    text = HANGING.replace("<motor", '<position kp="80" kv="2" ctrlrange="-.1 .1"')
    keys = {"kp": None, "kd": None, "observation": ["joint_angles"]}
    seen = stool.run(text, [OFFSET], action=[1, 1, -1, -1], **keys)
    assert seen[-1] == pytest.approx([0.1, 0.1, -0.1, -0.1], abs=1e-3)


def test_a_foot_is_where_the_measured_angle_puts_it(stool):
    terms = ["joint_angles", {"term": "sensor", "name": "foot"}]
    terms.append({"expression": "angle(body.b.quaternion, quaternion)"})
    seen = run(stool, [OFFSET, {"kind": "observation_delay", "by": "8ms"}], observation=terms)
    angle = seen[:, 1]
    due = np.c_[0.18 - 0.27 * np.sin(angle), 0 * angle - 0.14, -0.27 * np.cos(angle), abs(angle)]
    np.testing.assert_allclose(seen[:, 4:], due, atol=1e-6)


IMU_TERMS = [
    *("gravity", "angular_velocity", "linear_velocity", "quaternion", "euler_angles"),
    *({"term": "sensor", "name": name} for name in ("gyro", "force", "speed", "attitude")),
    {"expression": "[site.imu.rotation[2], tilt]"},
]


def as_from_a_tilted_imu(true):
    """Converts the true values of `IMU_TERMS`, each by the geometry of its own kind."""
    gravity, spin, speed, base, _, *readings, _, _ = np.split(
        true.astype(float), [3, 6, 9, 13, 16, 19, 22, 25, 29], axis=1
    )
    mount = Rotation.from_euler("XYZ", [20, 0, 90], degrees=True)
    imu = Rotation.from_quat(base, scalar_first=True) * TURN
    in_site = (TURN * mount).inv() * mount
    down = TURN.inv().apply(gravity)
    return np.c_[
        down,
        TURN.inv().apply(spin),
        TURN.inv().apply(speed),
        imu.as_quat(scalar_first=True),
        imu.as_euler("xyz"),
        np.hstack([in_site.apply(reading) for reading in readings]),
        (imu * mount).as_quat(scalar_first=True),
        -down,
        np.arccos(-down[:, 2]),
    ]


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        {"kind": "slope", "degrees": 8, "heading": 40},
        {"kind": "observation_delay", "by": "28ms", "jitter": "8ms"},
    ],
    ids=["slope", "delay"],
)
def test_a_tilt_turns_all_that_an_imu_gives(stool, other, stale):
    terms = [({"term": t} if isinstance(t, str) else t) | {"stale": stale} for t in IMU_TERMS]
    keys = {"observation": terms, "start": None, "text": STANDING}
    true = run(stool, [SPIN, other], **keys)
    states = [step.states for step in stool.steps]
    seen = run(stool, [SPIN, other, TILT], **keys)
    np.testing.assert_allclose(seen, as_from_a_tilted_imu(true), atol=1e-4)
    np.testing.assert_array_equal([step.states for step in stool.steps], states)


def test_a_height_scan_stays_true(stool):
    stairs = {"kind": "steps", "height": 0.1, "distance": 0.4}
    keys = {"observation": ["gravity", "height_scan"], "start": None, "text": STANDING}
    true, seen = (run(stool, [stairs, *tilt], **keys)[:, 3:] for tilt in ([], [TILT]))
    assert np.ptp(true[0]) > 0.05 and np.array_equal(seen, true)


def test_a_tilt_is_about_the_robot_s_own_axes_on_any_base(stool):
    keys = {"observation": ["gravity", "angular_velocity"], "start": None}
    true, seen = (run(stool, [SPIN, *tilt], JOINTED, **keys) for tilt in ([], [TILT]))
    due = TURN.inv().apply(true.reshape(-1, 3).astype(float)).reshape(-1, 6)
    np.testing.assert_allclose(seen, due, atol=1e-5)
    on_its_side = scene(
        base='pos="0 0 .3" euler="90 0 0"', parts=f'<body euler="-90 0 0">{PARTS}</body>'
    )
    (down, *_) = run(stool, [{"kind": "imu_tilt", "pitch": 10}], on_its_side, **keys)[:, :3]
    assert down == pytest.approx([np.sin(np.radians(10)), -np.cos(np.radians(10)), 0], abs=1e-6)


@pytest.mark.parametrize("degrees", [0, 8])
def test_a_drifting_heading_turns_the_yaw_and_nothing_else(stool, degrees):
    terms = ["euler_angles", "linear_velocity", "angular_velocity"]
    keys = {"observation": terms, "start": None, "text": STANDING}
    others = [SPIN, {"kind": "slope", "degrees": degrees}]
    drift = {"kind": "observation_drift", "only": "heading", "rate": 0.5, "deviation": 0.2}
    change = run(stool, [*others, drift], **keys) - run(stool, others, **keys)
    draws = Draws("d2")
    turns = [0.5 * 0.02 + 0.2 * 0.02**0.5 * draws.normal(1)[0] for _ in range(STEPS)]
    np.testing.assert_allclose(change, np.outer(np.cumsum([0, *turns]), np.eye(9)[2]), atol=1e-5)


@pytest.mark.parametrize(
    ("expression", "factor"),
    [
        ("joint_angles - joint_targets", 1),
        ("(joint_targets - joint_angles) / 4", -0.25),
        ("-joint_angles * -3 + 1", 3),
        ("joint_angles - joint_velocities", 0),
        ("joint_angles * joint_targets", 0),
    ],
)
def test_an_error_reaches_a_quantity_that_an_expression_shifts_or_scales(stool, expression, factor):
    terms = ["joint_angles", {"expression": expression}]
    bias = {"kind": "observation_bias", "by": 1, "units": "physical"}
    true, seen = (
        stool.run(scene(), each, steps=1, observation=terms)[-1]
        for each in ([], [bias | {"only": "measured_joint_angles"}])
    )
    assert seen - true == pytest.approx(np.repeat([1, factor], 4), abs=1e-5)


def test_physical_units_mean_the_same_whatever_the_terms_are(stool):
    groups = {
        "now": [{"term": "angular_velocity", "scale": 0.25}, {"term": "quaternion"}, "command"],
        "others": [
            {"term": "sensor", "name": "gyro", "scale": 2},
            {"expression": "euler_angles[:2]", "scale": 3},
            {"term": "joint_angles", "zeroed": "d", "scale": [1, 2, 3, 4]},
            {"expression": "2 * angular_velocity"},
        ],
    }

    def change(**keys):
        inputs = []
        for disturbances in ([], [keys]):
            run(stool, disturbances, observation=None, observation_groups=groups)
            inputs.append([np.hstack(list(step.observations.values()))[0] for step in stool.steps])
        return np.subtract(inputs[1], inputs[0])

    bias = {"kind": "observation_bias", "by": 1, "units": "physical"}
    spins = np.repeat([0.25, 0, 2, 0, 2], [3, 7, 3, 6, 3])
    for only, scales in {
        "measured_angular_velocity": spins,
        "measured_orientation": np.repeat([0, 0.5, 0, 3, 0], [3, 4, 6, 2, 7]),
        "measured_joint_angles": np.r_[np.zeros(15), 1, 2, 3, np.zeros(4)],
    }.items():
        assert change(**bias, only=only)[-1] == pytest.approx(scales, abs=1e-5)
    as_released = change(kind="observation_bias", by=1, only="measured")[-1]
    assert as_released == pytest.approx(np.repeat([1, 0, 1, 0, 1], [7, 3, 8, 1, 3]), abs=1e-5)
    keys = {"deviation": 0.1, "units": "physical", "only": "measured_angular_velocity"}
    draws = Draws("d0")
    noise = np.array([draws.normal(9) for _ in range(STEPS + 1)]) * 0.1 * spins[spins > 0]
    actual = change(kind="observation_noise", **keys)[:, spins > 0]
    np.testing.assert_allclose(actual, noise, atol=1e-5)
    drift = np.cumsum(0.02**0.5 * noise[:-1] + 0.02 * 3 * spins[spins > 0], axis=0)
    actual = change(kind="observation_drift", rate=3, **keys)[1:, spins > 0]
    np.testing.assert_allclose(actual, drift, atol=1e-5)


def test_no_bit_of_an_episode_depends_on_its_batch(stool):
    def up_to(most, least=0):
        return {"range": [least, most]}

    late = {"by": up_to("30ms", "0ms"), "jitter": up_to("50ms", "0ms")}
    disturbances = [
        {"kind": "encoder_offset", "spread": up_to(0.1)},
        {"kind": "imu_tilt", "roll": up_to(5)},
        {"kind": "observation_drift", "only": "heading", "deviation": up_to(1)},
        {"kind": "observation_delay", "at": up_to(9), **late},
        {"kind": "action_delay", "at": up_to(9), **late},
    ]
    terms = [*IMU_TERMS, {"term": "sensor", "name": "foot"}]
    env = stool.env(HANGING, disturbances, observation=terms)
    space = stool.simulation.describe(env).input_space
    inputs = np.vstack([space.low, space.sample(4, np.random.default_rng(0))])

    def last_observations(rows):
        episode = stool.simulation.reset(env, Cases.of(inputs[rows], rows))
        assert not episode.first.outcomes.any()
        for step in range(15):
            actions = np.tile(np.float32(wiggle(step)), (len(rows), 1))
            seen = episode.step(np.arange(len(rows)), actions).observations["observation"]
        episode.close()
        return seen

    alone = [last_observations(np.array([row]))[0] for row in range(5)]
    np.testing.assert_array_equal(last_observations(np.arange(5)), alone)


FIXED = HANGING.replace("<freejoint/>", "")
HAND = {"text": FIXED, "task": "manipulation", "start": None}
BLIND = {"observation": ["joint_velocities", "last_action"]}
HEADING = {"kind": "observation_drift", "rate": 1, "only": "heading"}


@pytest.mark.parametrize(
    ("disturbance", "keys", "said"),
    [
        (TILT, HAND | {"observation": ["gravity"]}, "no IMU"),
        (TILT, BLIND, "sees nothing that an IMU gives"),
        (HEADING, {"observation": ["gravity", "linear_velocity"]}, "depends on its heading"),
        (HEADING | {"only": ["heading", 0]}, {}, "of its own"),
        (OFFSET, BLIND | {"actions": "relative"}, "would do nothing"),
        (OFFSET, BLIND | {"actions": "speed", "kp": 0}, "would do nothing"),
        (OFFSET | {"only": "e"}, {}, "no joint 'e'"),
        ({"kind": "action_delay", "jitter": "1ms"}, {}, "rounded to 4 ms"),
        ({"kind": "observation_bias", "by": 1, "only": "measured_position"}, BLIND, "There is no"),
    ],
)
def test_what_would_do_nothing_is_refused(stool, disturbance, keys, said):
    with pytest.raises(SetupError, match=said):
        run(stool, [disturbance], **keys)


def test_a_policy_that_sees_only_a_gyro_takes_a_tilt(stool):
    assert run(stool, [TILT], observation=[{"term": "sensor", "name": "gyro"}]).any()
