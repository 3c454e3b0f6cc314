"""Scenes that lack a floor, motors or settings, and the keys that complete them."""

import re
from xml.etree import ElementTree

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scene.compiling import compile_scene
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import RobotSpec
from tests.robots.stool import PLANE, SEAT, Stool, legs, plain_loop, scene

WHOLE = scene()
BARE = re.sub(r'<actuator>.*</actuator>|armature=".02"', "", scene(ground=""))
G1_KEYS = {
    "integrator": "implicitfast",
    "timestep": 0.005,
    "solver": {"iterations": 10, "ls_iterations": 20},
    "armature": {
        ".*": 0.00360982,
        ".*_hip_(pitch|yaw)_joint|waist_yaw_joint": 0.0101775,
        ".*_(hip_roll|knee)_joint": 0.0251018,
        ".*_ankle_.*|waist_(roll|pitch)_joint": 0.00721939,
        ".*_wrist_(pitch|yaw)_joint": 0.00424992,
    },
    "torque_limit": {
        ".*": 25,
        ".*_hip_(pitch|yaw)_joint|waist_yaw_joint": 88,
        ".*_(hip_roll|knee)_joint": 139,
        ".*_ankle_.*|waist_(roll|pitch)_joint": 50,
        ".*_wrist_(pitch|yaw)_joint": 5,
    },
    "contacts": [{"geoms": ".*", "condim": 1}, {"geoms": r".*_foot\d_collision", "friction": 0.6}],
}


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path)


@pytest.fixture
def build(tmp_path):
    def completed(text, **keys):
        (tmp_path / "a.xml").write_text(text)
        return compile_scene(pack_scene(tmp_path / "a.xml"), RobotSpec(**keys))

    return completed


def servos(completed, **keys):
    spec = RobotSpec(**{"kp": 40, "kd": 2, "default_pose": 0, "action_scale": 1} | keys)
    return RobotModel(completed.model, spec, completed.added_actuators)


def contacts(model, height=0.29):
    data = mujoco.MjData(model)
    data.qpos[2] = height
    mujoco.mj_forward(model, data)
    return {frozenset(model.geom(g).name for g in c.geom): c.friction[0] for c in data.contact}


def test_g1_without_floor_motors_or_settings_is_completed_to_the_same_physics(robots, build):
    root = ElementTree.parse(robots / "g1_spinkick/scene.xml").getroot()
    whole = servos(build(ElementTree.tostring(root, "unicode")))
    root[:] = [child for child in root if child.tag not in ("option", "actuator")]
    root.find("worldbody").remove(root.find("worldbody/geom"))
    for element in root.iter():
        for key in ("armature", "condim", "priority", "friction"):
            element.attrib.pop(key, None)
    completed = build(ElementTree.tostring(root, "unicode"), **G1_KEYS)
    robot = servos(completed, timestep=0.005)
    assert [notice.code for notice in completed.notices] == ["scene-completed"]
    np.testing.assert_array_equal(robot.torque_limits, whole.torque_limits)
    for each in (whole, robot):
        each.start.ctrl[:] = np.random.default_rng(0).uniform(-2, 2, 29)
        mujoco.mj_step(each.model, each.start, 400)
    assert whole.start.ncon
    np.testing.assert_array_equal(robot.start.qpos, whole.start.qpos)


def test_a_completed_scene_runs_as_a_plain_loop_on_the_edited_file(stool):
    edited = scene(
        parts=SEAT + legs().replace("armature", 'damping=".3" frictionloss=".1" armature')
    )
    expected = plain_loop(edited.replace("<motor", '<motor ctrlrange="-2 2"'), action=0.6, steps=30)
    keys = {"armature": 0.02, "torque_limit": 2, "joint_damping": 0.3, "joint_friction": 0.1}
    actual = stool.run(BARE, action=0.6, steps=30, start={"height": 0.3}, **keys)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_what_a_bare_scene_leaves_open_blocks_a_gate_until_it_is_stated(stool):
    def blocking(text=BARE, **keys):
        return {code for code, notice in stool.notices(text, **keys).items() if notice.can_block}

    keys = {"armature": 0.02, "torque_limit": 9}
    assert blocking() == {"armature-missing", "torque-limit-missing"}
    assert blocking(armature={"[ab]": 0.02}, torque_limit=9) == {"armature-missing"}
    assert not blocking(**keys)
    assert not blocking(WHOLE)
    assert blocking(**keys, joints=["a", "b"]) == {"limp-joints"}
    assert not blocking(**keys, joints=["a", "b"], other_joints={"kp": 9, "kd": 1})
    untimed = BARE.replace('timestep=".004"', "")
    assert blocking(untimed, **keys) == {"timestep-guessed"}
    assert not blocking(untimed, **keys, timestep=0.002)


def test_an_unstable_integrator_is_replaced_unless_somebody_chose_it(stool):
    keys = {"armature": 0, "torque_limit": 1000, "kd": 10, "start": {"height": 5}, "steps": 20}
    assert np.abs(np.diff(stool.run(BARE, action=0.1, **keys)[:, 7:], axis=0)).max() < 0.02
    steps = keys.pop("steps")
    assert "integrator-changed" in stool.notices(BARE, **keys)
    assert "unstable-gains" in stool.notices(BARE, **keys, integrator="euler", steps=steps)
    assert "unstable-gains" not in stool.notices(BARE, **keys | {"kd": 2}, integrator="euler")


@pytest.mark.parametrize(
    "actuator", ['motor gear="3" ctrlrange="-1 1"', 'position kp="9" forcerange="-1 1"']
)
def test_a_torque_limit_replaces_every_limit_of_the_scene(build, actuator):
    text = scene(actuator=actuator).replace("armature", 'actuatorfrcrange="-2 2" armature')
    completed = build(text, torque_limit=[5, 6, 7, 8], joints=list("dcba"))
    robot = servos(completed, kp=1000)
    robot.start.ctrl[:] = 1
    mujoco.mj_forward(robot.model, robot.start)
    np.testing.assert_allclose(robot.start.qfrc_actuator[6:], [8, 7, 6, 5])


def test_a_scene_with_some_actuators_gets_motors_only_for_the_joints_that_are_named(build):
    text = scene(more='<keyframe><key ctrl="1"/></keyframe>')
    text = re.sub(r'<motor joint="[bcd]"/>', "", text)
    assert build(text).model.nu == 1
    keys = {"joints": ["c", "a"], "held_joints": {"b": {"kp": 1, "kd": 1}}}
    completed = build(text, armature=0.5, **keys)
    assert servos(completed, **keys).names == ["c", "a"]
    assert completed.model.dof_armature[6:].tolist() == [0.5, 0.5, 0.5, 0.02]
    assert build(text, actions={"term": "position", "joints": "[ad]"}).bare_joints == ["d"]


def test_a_stated_friction_is_that_of_the_contact(build):
    paired = scene(more='<contact><pair geom1="floor" geom2="a foot" friction="2 2"/></contact>')
    rules = [{"geoms": ".* foot", "friction": 0.4}, {"bodies": "d", "friction": 0.2}]
    found = contacts(build(paired, contacts=rules).model)
    assert [found[frozenset({"floor", f"{leg} foot"})] for leg in "abcd"] == [0.4, 0.4, 0.4, 0.2]
    assert set(contacts(build(BARE, floor={"friction": 0.3}).model).values()) == {0.3}
    assert not contacts(build(BARE, floor={"height": -1}).model)


def test_a_file_may_pair_its_feet_with_the_floor_that_it_lacks(build):
    pair = '<contact><pair geom1="floor" geom2="a foot"/></contact>'
    text = scene("", SEAT + legs('contype="0" conaffinity="0"'), more=pair)
    assert list(contacts(build(text).model)) == [{"floor", "a foot"}]


def test_a_later_rule_lets_some_geoms_collide_again(build):
    paired = scene(more='<contact><pair geom1="floor" geom2="a foot"/></contact>')
    rules = [{"geoms": ".*", "collides": False}, {"geoms": "b foot", "collides": True}]
    assert list(contacts(build(paired, contacts=rules).model, 0)) == [{"floor", "b foot"}]


@pytest.mark.parametrize("masks", ["", 'contype="0"'])
@pytest.mark.parametrize("collides", [True, False])
def test_self_collision_leaves_the_contacts_with_the_ground(build, masks, collides):
    text = scene(parts=SEAT + legs(masks, 'pos="0 0 -.15" size=".15"'))
    found = contacts(build(text, self_collision=collides).model)
    assert sum("floor" in pair for pair in found) == 4
    assert ({"a foot", "b foot"} in list(found)) == collides


def test_the_base_is_fixed_or_freed_and_keyframes_keep_their_joints(build):
    key = '<keyframe><key name="k" qpos="{} 1 2 3 4"/></keyframe>'
    fixed = build(scene(more=key.format("0 0 9 1 0 0 0")), base="fixed").model
    assert (fixed.nv, fixed.key_qpos.tolist()) == (4, [[1, 2, 3, 4]])
    freed = build(scene(more=key.format("")).replace("<freejoint/>", ""), base="free").model
    assert freed.key_qpos.tolist() == [[0, 0, 0.3, 1, 0, 0, 0, 1, 2, 3, 4]]


def test_keys_that_are_stated_as_empty_leave_the_scene_alone(build):
    assert not build(WHOLE, command={}, start={}, kp=[], armature=[], solver={}).notices


def test_the_centre_of_mass_of_a_manipulated_object_can_be_moved(build):
    cube = '<body name="cube" pos="0 0 1"><freejoint/><geom size=".1"/></body>'
    assert not build(scene(ground=cube), task="manipulation").model.body("cube").simple


def test_terrain_is_laid_on_an_added_floor(stool):
    rough = [{"kind": "rough_ground", "height": 0.05}]
    keys = {"armature": 0.02, "self_collision": False}
    np.testing.assert_allclose(stool.run(BARE, rough, **keys), stool.run(WHOLE, rough), atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"armature": {"knee": 1}}, "no joint 'knee' for robot.armature"),
        ({"joint_damping": [1, 2]}, "2 numbers, but the policy drives 4"),
        ({"contacts": {"geoms": "foot", "condim": 1}}, r"write '\.\*foot\.\*'"),
        ({"floor": {"friction": 0.5}}, "floor of its own"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(build, keys, message):
    with pytest.raises(SetupError, match=message):
        build(scene(ground=PLANE), **keys)
