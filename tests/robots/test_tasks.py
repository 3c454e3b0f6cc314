"""Other bases than a free joint, free objects, endings, success and getting up."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from tests.robots.stool import PLANE, SEAT, Stool, legs, scene, wiggle

SLIDES = "".join(f'<joint type="slide" axis="{axis}"/>' for axis in ("1 0 0", "0 1 0", "0 0 1"))
JOINTED = scene().replace("<freejoint/>", SLIDES + '<joint type="ball"/>')
NESTED = (
    scene()
    .replace('<body name="base" pos="0 0 .3">', f'<body pos="0 0 .3">{SLIDES}<body name="base">')
    .replace(
        '<body name="base">',
        '<inertial pos="0 0 0" mass="1e-9" diaginertia="1e-9 1e-9 1e-9"/><body name="base">',
    )
    .replace("<freejoint/>", '<joint type="ball"/>')
    .replace("</body></worldbody>", "</body></body></worldbody>")
)
OBJECTS = (
    '<body name="ball" pos="0 0 .36"><freejoint/><geom size=".03" mass=".1"/></body>'
    '<body name="goal" mocap="true" pos="0 0 1" euler="0 0 90"/>'
)
TRAY = (
    scene(ground="").replace("<freejoint/>", "").replace("</worldbody>", f"{OBJECTS}</worldbody>")
)
BASE_TERMS = ["gravity", "angular_velocity", "linear_velocity", "quaternion", "height"]


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path)


@pytest.fixture
def tray(local, tmp_path):
    return Stool(
        local, tmp_path, task="manipulation", observation=[{"expression": "body.ball.position"}]
    )


@pytest.mark.parametrize("text", [JOINTED, NESTED], ids=["one body", "nested bodies"])
@pytest.mark.parametrize(
    "more",
    [[], [{"kind": "steps", "height": -0.05}], [{"kind": "observation_delay", "by": "8ms"}]],
    ids=["plain", "steps", "delay"],
)
def test_a_base_of_slides_and_a_ball_moves_and_senses_as_a_free_one(stool, text, more):
    disturbances = [{"kind": "kick", "velocity_x": 0.3, "velocity_y": 0.4, "at": 3}, *more]
    keys = {"observation": BASE_TERMS, "start": {"bodies": {"base": {"yaw": 1, "x": 0.1}}}}
    expected = stool.run(scene(), disturbances, wiggle, steps=20, **keys)
    np.testing.assert_allclose(
        stool.run(text, disturbances, wiggle, steps=20, **keys), expected, atol=2e-3
    )


def test_a_base_of_slides_and_a_ball_can_fall(stool):
    stool.run(JOINTED, [{"kind": "kick", "velocity_y": 4}], observation=BASE_TERMS)
    assert stool.fell and stool.crashed


def test_a_planar_base_stands_and_refuses_a_sideways_kick(stool):
    planar = '<joint type="slide" axis="1 0 0"/><joint type="slide"/><joint axis="0 1 0"/>'
    text = scene(base='pos="0 0 2"').replace("<freejoint/>", planar)
    assert stool.run(text, observation=["height"])[[0, -1], 0] == pytest.approx(0.3, abs=2e-3)
    with pytest.raises(SetupError, match="along y"):
        stool.run(text, [{"kind": "kick", "velocity_y": 1}])


def test_a_fixed_base_cannot_walk_and_has_no_height(stool):
    with pytest.raises(SetupError, match="manipulation"):
        stool.run(TRAY.replace("<worldbody>", f"<worldbody>{PLANE}"), base="fixed")
    with pytest.raises(SetupError, match="stand"):
        stool.run(TRAY, task="manipulation", observation=["height"])


def test_an_object_that_rolls_off_is_dropped_when_a_plain_loop_says_so(tray):
    actual = tray.run(TRAY, [{"kind": "kick", "velocity_x": 1}], steps=100)
    model = mujoco.MjModel.from_xml_string(TRAY)
    data, expected = mujoco.MjData(model), []
    data.joint(4).qvel[0] = 1
    while not expected or expected[-1][2] > 0.36 - 0.1:
        expected.append(data.joint(4).qpos[:3].copy())
        mujoco.mj_step(model, data, 5)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert tray.crashed and tray.extras["drop_margin"] < 0 and "fell" not in tray.extras
    tray.run(TRAY, [{"kind": "kick", "velocity_x": 1}], steps=100, endings={"drop": False})
    assert not tray.crashed


def test_each_declared_ending_has_its_own_margin_and_no_requirement_can_remove_it(tray):
    endings = {"late": "time > 0.09 and reach < 1", "far": "reach > 1"}
    tray.run(TRAY, endings=endings, quantities={"reach": "norm(body.ball.position)"})
    assert tray.crashed and len(tray.steps) == 6
    assert tray.extras["late_margin"] == pytest.approx(-0.01)
    assert tray.extras["far_margin"] == pytest.approx(0.64, abs=1e-3)


@pytest.mark.parametrize(
    ("endings", "cause"),
    [({"fall": False}, "no ending 'fall'"), ({"low": "body.ball.position[2]"}, "no condition")],
)
def test_a_wrong_ending_is_refused(tray, endings, cause):
    with pytest.raises(SetupError, match=cause):
        tray.run(TRAY, endings=endings)


@pytest.mark.parametrize(("deadline", "succeeds"), [(0.79, True), (0.81, False)])
def test_a_success_must_come_by_the_last_step(tray, deadline, succeeds):
    tray.run(TRAY, success=f"time > {deadline}", requirements=None)
    assert tray.crashed != succeeds
    assert tray.extras["margin_succeeds"] == pytest.approx(0.8 - deadline)


def test_a_hand_that_holds_still_cannot_pass_without_a_success(tray):
    assert tray.notices(TRAY, requirements=None)["success-undeclared"].can_block
    assert not tray.notices(TRAY, success="time > 0", requirements=None)
    assert not tray.notices(TRAY, requirements={"near": "always(body.ball.position[0] < 1)"})


@pytest.mark.parametrize(("reach", "is_blocked"), [(1, True), (0.8, True), (0.2, False)])
def test_a_success_that_holds_at_most_starts_cannot_pass(tray, reach, is_blocked):
    start = {"bodies": {"goal": {"x": {"range": [0, 1]}}}}
    success = f"body.goal.position[0] < {reach}"
    notices = tray.notices(TRAY, start=start, success=success, requirements=None)
    assert [code for code in notices if notices[code].can_block] == (
        ["succeeds-at-start"] if is_blocked else []
    )


def test_objects_and_goals_start_where_the_case_puts_them(tray):
    bodies = {"ball": {"x": {"range": [0, 0.1]}}, "goal": {"z": 0.5, "roll": {"range": [0, 2]}}}
    terms = [{"expression": f"[body.{n}.position, body.{n}.quaternion]"} for n in ("ball", "goal")]
    seen = tray.run(TRAY, inputs=(0.05, 1.2), start={"bodies": bodies}, observation=terms)[0]
    turned = np.zeros(4)
    mujoco.mju_euler2Quat(turned, np.array([np.pi / 2, 1.2, 0]), "ZXY")
    assert seen == pytest.approx([0.05, 0, 0.36, 1, 0, 0, 0, 0, 0, 1.5, *turned], abs=1e-6)
    with pytest.raises(SetupError, match="cannot move 'a'"):
        tray.run(TRAY, start={"bodies": {"a": {"x": 1}}})


KEYFRAME = '<keyframe><key name="back" qpos="0 0 .03 0 1 0 0 0 0 0 0"/></keyframe>'


@pytest.mark.parametrize("start", [{"bodies": {"base": {"roll": np.pi}}}, {"keyframe": "back"}])
def test_a_robot_that_should_get_up_starts_on_its_back_and_fails_if_it_stays_there(stool, start):
    text = scene(more=KEYFRAME)
    keys = {"task": "get_up", "start": start, "observation": ["height", "gravity"]}
    seen = stool.run(text, requirements=None, **keys)
    assert len(seen) == 41
    np.testing.assert_allclose(seen[[0, -1]], [[0.03, 0, 0, 1]] * 2, atol=2e-3)
    assert stool.crashed and stool.extras["margin_succeeds"] < 0
    notices = stool.notices(text, requirements=None, **keys)
    assert not any(notice.can_block for notice in notices.values())


def test_a_robot_that_should_get_up_cannot_pass_if_it_starts_standing(stool):
    keys = {"task": "get_up", "requirements": None}
    assert stool.notices(scene(), **keys)["succeeds-at-start"].facts["share"] == 1
    assert not stool.notices(scene(), start={"bodies": {"base": {"roll": np.pi}}}, **keys)


def test_a_robot_that_got_up_must_still_stand_at_the_end(stool):
    keys = {"task": "get_up", "requirements": None, "steps": 100}
    stool.run(scene(parts=SEAT + legs()), **keys)
    assert not stool.crashed
    stool.run(scene(), [{"kind": "kick", "velocity_y": 4, "at": 70}], **keys)
    assert stool.extras["margin_succeeds"] < 0


def test_an_expression_sees_a_site_where_a_disturbance_has_put_it(tray):
    moved = {"kind": "attribute", "path": "model.site_pos[0][1]", "value": 0.2, "at": 2}
    seen = tray.run(TRAY, [moved], observation=[{"expression": "site.imu.position"}])
    np.testing.assert_allclose(seen[[0, -1]], [[0.05, 0, 0.3], [0.05, 0.2, 0.3]], atol=1e-6)


def test_a_joint_is_judged_by_the_range_that_a_disturbance_has_given_it(tray):
    text = TRAY.replace('<joint name="a"', '<joint name="a" range="-90 90"')
    narrowed = {"kind": "attribute", "path": "model.jnt_range[0]", "scale": 0.5}
    keys = {"observation": [{"expression": "joint_limit_share"}], "default_pose": np.pi / 8}
    assert tray.run(text, [narrowed], **keys)[-1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"object": "goal"}, "no joint moves"),
        ({"observation": ["gravity", {"expression": "body.ball.position[3:]"}]}, "no values"),
    ],
)
def test_a_key_that_could_have_no_effect_is_refused(tray, keys, cause):
    with pytest.raises(SetupError, match=cause):
        tray.run(TRAY, **keys)


def test_keys_that_a_fixed_base_cannot_honour_do_not_pass_silently(tray):
    with pytest.raises(SetupError, match=r"start\.height"):
        tray.run(TRAY, start={"height": 1})
    assert "command-unjudged" in tray.notices(TRAY, command={"forward": 1})
