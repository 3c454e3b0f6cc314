"""Friction, actuators and changed geometry, against a plain loop."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError, UnstableError
from tests.robots.stool import HEIGHT, KD, KP, LEGS, PLANE, SEAT, Stool, legs, plain_loop, scene

KICK = {"kind": "kick", "velocity_y": 0.5, "at": 0}
SOFT = 'solref=".03 .8" solimp=".8 .9 .002" condim="4"'
RAMP = '<geom name="ramp" type="box" size=".1 .1 .1" pos="5 0 0"/>'
GRIPPY = RAMP.replace("/>", ' friction="1.5"/>')


@pytest.fixture
def stool(local, tmp_path):
    # Exactly the plain loop's start, since a foot that just touches may or may not make contact.
    return Stool(local, tmp_path, start={"height": HEIGHT})


def floor(attributes):
    return PLANE.replace("/>", f" {attributes}/>")


def with_pairs(text, friction, feet=LEGS):
    """Explicit pairs are the one way to state the friction of single contacts."""
    pairs = "".join(
        f'<pair geom1="floor" geom2="{name} foot" friction="{friction} {friction} .005"/>'
        for name in feet
    )
    return text.replace("</mujoco>", f"<contact>{pairs}</contact></mujoco>")


def contact_parameters(text, friction, feet):
    """Returns the model with explicit pairs like the mixed contacts, but for the friction."""
    spec = mujoco.MjSpec.from_string(text)
    data = mujoco.MjData(model := spec.compile())
    data.qpos[2] -= 0.001
    mujoco.mj_forward(model, data)
    for contact in data.contact:
        names = [model.geom(geom).name for geom in contact.geom]
        if names[1][0] in feet:
            sliding = friction(contact.friction[0])
            spec.add_pair(
                geomname1=names[0],
                geomname2=names[1],
                condim=contact.dim,
                friction=[sliding, sliding, *contact.friction[2:]],
                solref=contact.solref,
                solimp=contact.solimp,
            )
    return spec.compile()


@pytest.mark.parametrize("only", ["floor", "a foot"])
@pytest.mark.parametrize("change", [{"value": 0.1}, {"scale": 0.2}, {"value": 1.4}])
@pytest.mark.parametrize(
    ("ground", "foot", "option"),
    [
        (PLANE, "", ""),
        (PLANE + RAMP, SOFT, ""),
        (PLANE + RAMP, SOFT, 'solmix="series" fricmix="geometric"'),
        (PLANE + RAMP, f'priority="1" friction=".6" {SOFT}', ""),
        (floor('priority="2" friction=".7"'), SOFT, ""),
    ],
    ids=["plain", "soft feet", "other rules", "feet lead", "floor leads"],
)
def test_friction_changes_just_the_contacts_of_only(stool, ground, foot, option, change, only):
    text = scene(ground, SEAT + legs(foot), option=option)
    seen = stool.run(text, [{"kind": "friction", "only": only, **change}, KICK], steps=15)
    feet = LEGS if only == "floor" else "a"
    model = contact_parameters(text, lambda own: change.get("value") or own * change["scale"], feet)
    np.testing.assert_allclose(seen, plain_loop(model, velocity=(0, 0.5), steps=15), atol=1e-4)


@pytest.mark.parametrize("text", [scene(), with_pairs(scene(), 0.9)], ids=["mixed", "pairs"])
def test_the_tiles_have_the_floor_s_friction(stool, text):
    ice, down = {"kind": "friction", "value": 0.05, "only": "floor"}, {"kind": "steps"}
    flat, tiled = (stool.run(text, [ice, KICK, down | {"height": h}]) for h in (0, -0.05))
    assert tiled[-1, 2] == pytest.approx(flat[-1, 2] + 0.2, abs=0.002)
    assert tiled[-1, 1] == pytest.approx(flat[-1, 1], rel=0.05) and flat[-1, 1] > 0.2


def test_the_tiles_follow_an_attribute_of_the_floor(stool):
    ice = {"kind": "attribute", "path": "model.geom_friction[0][0]", "value": 0.05}
    down = {"kind": "steps", "height": -0.05}
    assert stool.run(scene(floor('priority="1"')), [ice, KICK, down])[-1, 1] > 0.2


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        (scene(parts=SEAT + legs('priority="1" friction=".45"')), {}, 0.45),
        (scene(parts=SEAT + legs('priority="1" friction=".45"')), {"only": "seat"}, 1),
        (scene(GRIPPY + floor('friction=".3"'), SEAT + legs('friction=".5"')), {}, 0.5),
        (scene(floor('friction=".3"'), option='fricmix="min"'), {"only": "floor"}, 0.3),
        (with_pairs(scene(), 0.35), {}, 0.35),
    ],
    ids=["priority", "only", "other ground", "rule", "pairs"],
)
def test_the_nominal_friction_is_that_of_the_feet(stool, text, keys, expected):
    env = stool.env(text, [{"kind": "friction", "value": {"range": [0.1, 2]}, **keys}])
    assert stool.simulation.describe(env).input_space.coordinates[0].nominal == pytest.approx(
        expected
    )


def test_friction_acts_through_an_override_and_is_refused_without_contacts(stool):
    override = scene().replace(
        '<option timestep=".004" />', "<option><flag override='enable'/></option>"
    )
    assert stool.run(override, [{"kind": "friction", "value": 0.05}, KICK])[-1, 1] > 0.15
    with pytest.raises(SetupError, match="no contact with friction"):
        stool.run(scene(floor('condim="1" priority="1"')), [{"kind": "friction", "value": 0.5}])


def test_a_scale_that_one_geom_cannot_give_to_all_its_contacts_is_refused(stool):
    with pytest.raises(SetupError, match="differ in friction"):
        stool.run(scene(PLANE + GRIPPY), [{"kind": "friction", "scale": 0.2, "only": "a foot"}])


@pytest.mark.parametrize("gear", [7, -3])
def test_a_geared_motor_keeps_its_rotor_and_its_limit(stool, gear):
    text = scene(actuator=f'motor gear="{gear}" armature=".003" damping=".03" ctrlrange="-1 2"')
    np.testing.assert_allclose(stool.run(text, action=0.5), plain_loop(text, 0.5), atol=1e-5)


def test_a_range_that_the_scene_does_not_clamp_to_is_no_limit(stool):
    unclamped = '<option><flag clampctrl="disable"/></option>'
    text = scene(actuator='motor ctrlrange="-.3 .3"', more=unclamped)
    np.testing.assert_allclose(stool.run(text, action=0.5), plain_loop(text, 0.5), atol=1e-5)


def test_an_attribute_that_the_pd_law_has_replaced_is_refused(stool):
    with pytest.raises(SetupError, match="motor_strength"):
        stool.run(scene(), [{"kind": "attribute", "path": "model.actuator_gear", "scale": 0.5}])


def test_a_geared_servo_holds_the_joint_s_target(stool):
    text = scene(actuator='position gear="4" kp="5" kv=".1" armature=".002" ctrlrange="-.8 .8"')
    expected = plain_loop(text, 0.6, control=lambda model, data, targets: 4 * targets)
    np.testing.assert_allclose(stool.run(text, action=0.6, kp=None, kd=None), expected, atol=1e-5)
    assert stool.notices(text, kp=None, kd=None)["geared-servos"].is_blocking
    stated = {"kp": 5 * 4**2, "kd": 0.1 * 4**2}
    assert not stool.notices(text, **stated)
    expected = plain_loop(text, 0.3, control=lambda model, data, targets: 4 * targets)
    np.testing.assert_allclose(stool.run(text, action=0.3, **stated), expected, atol=1e-5)


def test_weak_and_damped_motors_keep_their_rotors(stool):
    def text(limit, damping):
        return scene(actuator=f'motor gear="5" armature=".003" damping="{damping}" {limit}')

    def weak(model, data, targets):
        return 0.5 * (KP * (targets - data.qpos[7:]) - KD * data.qvel[6:]) / 5

    changes = [{"kind": "motor_strength", "scale": 0.5}, {"kind": "damping", "scale": 3}]
    seen = stool.run(text('ctrlrange="-2 2"', 0.02), changes, 0.4)
    np.testing.assert_allclose(
        seen, plain_loop(text('ctrlrange="-1 1"', 0.06), 0.4, weak), atol=1e-5
    )


@pytest.mark.parametrize(
    ("actuator", "gains", "control"),
    [
        ('velocity kv=".5" ctrlrange="-4 4"', (None, None), lambda m, d, targets: targets),
        ('velocity kv="9" ctrlrange="-4 4"', (0, 0.5), lambda m, d, targets: targets),
        ('motor ctrlrange="-1 1"', (0, 0.5), lambda m, d, targets: 0.5 * (targets - d.qvel[6:])),
    ],
)
def test_a_wheel_s_target_is_its_speed(stool, actuator, gains, control):
    text = scene(parts=SEAT + legs(shape='size=".1"'), base='pos="0 0 .1"', actuator=actuator)
    seen = stool.run(text, action=10, kp=gains[0], kd=gains[1], start={"height": 0.1})
    expected = plain_loop(text.replace('kv="9"', 'kv=".5"'), 10, control)
    assert expected[-1, 0] > 0.2
    np.testing.assert_allclose(seen, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("actuator", "message"),
    [("velocity", "0 as its robot.kp"), ('intvelocity actrange="-1 1"', "no motor, position")],
)
def test_an_actuator_that_cannot_hold_an_angle_is_refused(stool, actuator, message):
    with pytest.raises(SetupError, match=message):
        stool.run(scene(actuator=actuator))


@pytest.mark.parametrize(
    ("actuator", "keys", "codes"),
    [
        ("motor", {}, []),
        ("motor", {"decimation": None}, ["control-rate-guessed"]),
        ("motor", {"joints": ["a", "b"]}, ["limp-joints"]),
        ("motor", {"joints": ["a", "b"], "other_joints": {"kp": 0, "kd": 0}}, []),
        ("motor", {"kp": [0, 9, 9, 9]}, ["idle-actions"]),
        ("motor", {"kp": [0, 9, 9, 9], "action_scale": [0, 1, 1, 1]}, []),
        ('general dyntype="filter" dynprm=".02"', {}, ["torque-lag"]),
    ],
)
def test_what_is_guessed_about_the_motors_blocks_the_gate(stool, actuator, keys, codes):
    notices = stool.notices(scene(actuator=actuator), **keys)
    assert list(notices) == codes
    assert all(notice.severity == "blocks-gate" for notice in notices.values())


def test_huge_actions_saturate_a_motor_with_a_limit_and_are_otherwise_an_error(stool):
    text = scene(actuator='motor ctrlrange="-5 5"')
    seen = stool.run(text, action=1e13)
    assert stool.fell
    np.testing.assert_allclose(seen, plain_loop(text, 1e13)[: len(seen)], atol=1e-4)
    with pytest.raises(UnstableError):
        stool.run(scene(actuator='motor forcerange="-5 5"'), action=1e13)


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [("geom_size", (2, 0), 0.06), ("geom_pos", (1, 2), -0.28), ("dof_armature", (6,), 0.5)],
)
def test_changed_geometry_is_that_of_a_plain_loop(stool, field, index, value):
    model = mujoco.MjModel.from_xml_string(scene())
    getattr(model, field)[index] = value
    mujoco.mj_setConst(model, mujoco.MjData(model))
    path = f"model.{field}{''.join(f'[{i}]' for i in index)}"
    seen = stool.run(scene(), [{"kind": "attribute", "path": path, "value": value}], 0.2)
    np.testing.assert_allclose(seen, plain_loop(model, 0.2)[: len(seen)], atol=1e-5)
