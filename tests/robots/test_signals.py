"""The signals of joints, links and the heading, against plain loops that see every physics step."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from tests.robots.stool import (
    DECIMATION,
    HEIGHT,
    PLANE,
    SCALE,
    SEAT,
    Stool,
    legs,
    scene,
    torques,
    wiggle,
)

STEP = 0.004 * DECIMATION
WEIGHTLESS = scene(option='gravity="0 0 0"').replace('mass="4"', 'mass="4000"')
# A spring of 50 Hz on one joint, which every policy step sees in the same phase.
STIFFNESS = (2 / 0.004 * np.sin(np.pi * 50 * 0.004)) ** 2 * 0.0347
RINGING = {"kp": [STIFFNESS, 1, 1, 1], "kd": 0, "start": {"height": 0.6}, "action": 0.1}


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start={"height": HEIGHT})


def read(stool, expressions, text=None, **keys):
    """Returns the expressions' values after each step, as columns."""
    terms = [{"term": "expression", "expression": each} for each in expressions]
    return stool.run(text or scene(), observation=terms, **keys)[1:].T


def substeps(text, measure, action=wiggle, steps=40, height=HEIGHT):
    """Returns what `measure` gives after each physics step, as (steps, physics steps, ...)."""
    model = mujoco.MjModel.from_xml_string(text)
    data, values = mujoco.MjData(model), []
    data.qpos[2] = height
    for step in range(steps):
        for _ in range(DECIMATION):
            data.ctrl[:] = torques(model, data, SCALE * action(step))
            mujoco.mj_step(model, data)
            values.append(np.array(measure(model, data)))
    return np.reshape(values, (steps, DECIMATION, *values[0].shape))


def test_a_joints_values_are_those_of_every_physics_step(stool):
    names = ["target", "torque", "rms_torque", "power", "sustained_torque"]
    values = read(stool, [f"joint.b.{name}" for name in names], action=wiggle, steps=200)
    loop = substeps(scene(), lambda _, data: (data.ctrl[1], data.qvel[7]), steps=200)
    torque, speed = loop[..., 0], loop[..., 1]
    squares = (torque**2).mean(axis=1)
    expected = [
        [SCALE * wiggle(step)[1] for step in range(200)],
        torque[:, -1],
        np.sqrt(squares),
        np.abs(torque * speed).mean(axis=1),
        np.sqrt(np.convolve(squares, np.ones(150) / 150)[:200]),
    ]
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-5)
    # One sample a step would be far off.
    assert np.sqrt((torque[:, -1] ** 2).mean()) < 0.9 * np.sqrt(squares.mean())


@pytest.mark.parametrize(("factor", "fails"), [(0.97, True), (1.03, False)])
def test_a_stated_rating_is_a_default_requirement(stool, factor, fails):
    rms = np.sqrt((substeps(scene(), lambda _, data: data.ctrl[2]) ** 2).mean())
    stool.run(scene(), action=wiggle, requirements=None, continuous_torque={"c": factor * rms})
    assert stool.extras["margin_no_overload"] == pytest.approx(1 - 1 / factor, abs=1e-4)
    assert stool.crashed or not fails


def test_a_motion_that_ends_before_the_horizon_is_judged_over_its_own_length(stool):
    rms = np.sqrt((substeps(scene(), lambda _, data: data.ctrl[2], steps=30) ** 2).mean())
    keys = {"motion": {"duration": 0.6}, "continuous_torque": {"c": rms / 1.1}}
    stool.run(scene(), action=wiggle, steps=200, requirements=None, **keys)
    assert stool.extras["margin_no_overload"] == pytest.approx(-0.1, abs=1e-4)


def test_no_rating_adds_no_requirement(stool):
    stool.run(scene(), requirements=None, steps=3)
    assert "margin_no_overload" not in stool.extras


def test_a_formula_names_a_joint_with_odd_characters(stool):
    text = scene().replace('joint name="b"', 'joint name="leg/b-1"')
    text = text.replace('joint="b"', 'joint="leg/b-1"')
    formula = 'always(abs(joint["leg/b-1"].torque) < 100)'
    stool.run(text, action=wiggle, requirements={"gentle": formula})
    torque = substeps(text, lambda _, data: data.ctrl[1])[:, -1]
    assert stool.extras["margin_gentle"] == pytest.approx(100 - np.abs(torque).max())


@pytest.mark.parametrize(
    ("signal", "keys", "message"),
    [
        ("joint.e.torque", {}, "no joint 'e'"),
        ("joint.a.torq", {}, "rms_torque"),
        ("joint.d.torque", {"joints": ["a", "b", "c"]}, "does not drive"),
        ("sustained_torque_share", {}, "continuous_torque"),
        ("joint.a.sustained_torque_share", {"continuous_torque": {"b": 1}}, "no number"),
        ("tilt", {"joints": ["a", "b"], "continuous_torque": {"a": 1, "d": 1}}, "rates 'd'"),
        ("body.world.impact_force", {}, "does not move"),
        ("impact_weights", {"solver": {"iterations": 1}}, "solver.iterations"),
    ],
)
def test_a_signal_without_a_meaning_is_refused(stool, signal, keys, message):
    with pytest.raises(SetupError, match=message):
        stool.notices(scene(), requirements={"r": f"always({signal} < 1)"}, **keys)


def test_impact_is_the_peak_within_the_step(stool):
    def forces(model, data):
        mujoco.mj_rnePostConstraint(model, data)
        return np.linalg.norm(data.cfrc_ext[1:, 3:], axis=1)

    names = ["impact_force", "impact_weights", "body.a.impact_force"]
    values = read(stool, names, action=wiggle, start={"height": 0.4})
    loop = substeps(scene(), forces, height=0.4)
    peaks = loop.max(axis=(1, 2))
    expected = [peaks, peaks / (4.8 * 9.81), loop[..., 1].max(axis=1)]
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-4)
    assert peaks.max() > 1.2 * loop[:, -1].max()


@pytest.mark.parametrize(
    "shape",
    [
        'size=".03"',
        'type="capsule" size=".02 .02" euler="0 70 0"',
        'type="box" size=".04 .02 .02"',
        'type="cylinder" size=".03 .01" euler="90 0 0"',
        'type="mesh" mesh="wedge"',
    ],
)
def test_clearance_is_the_distance_to_the_ground_beneath(stool, shape):
    step = '<geom name="step" type="box" size=".15 .5 .04" pos=".2 0 0"/>'
    mesh = '<asset><mesh name="wedge" vertex="-.03 0 0 .03 0 0 0 .03 0 0 0 -.03"/></asset>'
    text = scene(PLANE + step, SEAT + legs(shape=f'pos="0 0 -.27" {shape}'), more=mesh)

    def distances(model, data):
        mujoco.mj_kinematics(model, data)
        pairs = ("a foot", "step"), ("c foot", "floor")
        ids = [[model.geom(name).id for name in pair] for pair in pairs]
        return [mujoco.mj_geomDistance(model, data, *pair, 1, None) for pair in ids]

    names = ["body.a.clearance", "body.c.clearance", "foot_clearance"]
    front, back, highest = read(stool, names, text, action=wiggle, steps=8, start={"height": 0.6})
    expected = substeps(text, distances, steps=8, height=0.6)[:, -1]
    np.testing.assert_allclose([front, back], expected.T, atol=2e-4)
    assert (highest >= back).all()


def test_clearance_follows_the_terrain(stool):
    stairs = {"kind": "steps", "height": 0.05, "count": 1, "distance": 0.4}
    names, keys = ["body.a.clearance", "body.c.clearance"], {"start": {"height": 0.5}, "steps": 2}
    front, back = read(stool, names, scene().replace("0.18", "0.5"), disturbances=[stairs], **keys)
    np.testing.assert_allclose(back - front, 0.05, atol=1e-6)


def test_air_time_counts_until_the_landing(stool):
    names = ["air_time", "foot_air_time", "body.a.air_time"]
    values = read(stool, names, start={"height": 0.515}, steps=12)
    # A fall of 0.215 m takes 0.209 s.
    np.testing.assert_allclose(values, [[*STEP * np.arange(1, 11), 0, 0]] * 3, atol=1e-6)


def test_heading_drift_counts_whole_turns_against_the_command(stool):
    text = scene(option='gravity="0 0 0"')
    spin = {"kind": "attribute", "path": "data.qvel[5]", "value": 9, "at": 1}
    keys = {"start": {"height": 0.6}, "command": {"turn": -1}, "disturbances": [spin]}
    drift, speed = read(stool, ["heading_drift", "turn_speed"], text, steps=60, **keys)
    assert drift[-1] > 3 * np.pi
    np.testing.assert_allclose(drift, STEP * np.cumsum(speed + 1), atol=0.02)


def test_an_oscillation_at_the_policys_rate_is_seen_with_its_frequency(stool):
    names = ["joint.a.shaking_frequency", "joint.a.shaking", "joint.a.shaking_share"]
    names.append("joint.b.shaking_share")
    hertz, sampled, share, other = read(stool, names, WEIGHTLESS, **RINGING)
    assert hertz[-1] == pytest.approx(50, abs=0.5)
    assert sampled[-1] < 0.01 and share[-1] > 2 and other[-1] < 0.1


@pytest.mark.parametrize(("kd", "fails"), [(0, True), (0.6, False)])
def test_a_lasting_oscillation_at_the_policys_rate_breaks_no_shaking(stool, kd, fails):
    stool.run(WEIGHTLESS, requirements=None, **RINGING | {"kd": kd})
    assert (stool.extras["margin_no_shaking"] < 0) == fails
