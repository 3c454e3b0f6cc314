"""Action terms and gains by pattern, against plain loops."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from tests.robots.stool import DECIMATION, KD, KP, SCALE, Stool, plain_loop, scene, wiggle

HANGING = scene(option='gravity="0 0 0"', base='pos="0 0 1"')
START = {"height": 1}


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start=START)


def loop(next_targets, torque=None, text=HANGING, lag=0):
    """Returns `qpos` at each step, under the targets of `next_targets(data, previous, action)`."""
    model = mujoco.MjModel.from_xml_string(text)
    data, targets, rows = mujoco.MjData(model), np.zeros(4), []
    pending = [targets] * lag
    for step in range(41):
        rows.append(data.qpos.copy())
        targets = next_targets(data, targets, SCALE * wiggle(step))
        pending += [targets] * DECIMATION
        for _ in range(DECIMATION):
            due = pending.pop(0)
            servo = KP * (due - data.qpos[7:]) - KD * data.qvel[6:]
            data.ctrl[:] = torque(data, due, servo) if torque else servo
            mujoco.mj_step(model, data)
    return np.array(rows)


@pytest.mark.parametrize(
    ("term", "next_targets"),
    [
        ("position", lambda data, previous, action: action),
        ("incremental", lambda data, previous, action: previous + action),
        ("relative", lambda data, previous, action: data.qpos[7:] + action),
        (
            {"term": "position", "smoothing": 0.7},
            lambda data, previous, action: 0.7 * previous + 0.3 * action,
        ),
        (
            {"term": "position", "max_change": 0.02},
            lambda data, previous, action: action.clip(previous - 0.02, previous + 0.02),
        ),
    ],
)
def test_an_angle_term_gives_the_targets_of_a_plain_loop(stool, term, next_targets):
    actual = stool.run(HANGING, action=wiggle, actions=term)
    np.testing.assert_allclose(actual, loop(next_targets), atol=1e-6)


def test_terms_mix_over_the_joints(stool):
    terms = [{"term": "speed", "joints": "b"}, "position", {"term": "torque", "joints": "[cd]"}]

    def torque(data, targets, servo):
        return [servo[0], KD * (targets[1] - data.qvel[7]), *targets[2:]]

    expected = loop(lambda data, previous, action: action, torque)
    np.testing.assert_allclose(
        stool.run(HANGING, action=wiggle, actions=terms), expected, atol=1e-6
    )


def test_terms_that_all_name_joints_give_the_policys_order_and_their_own_scales(stool):
    terms = [
        {"term": "position", "joints": ["d", "b"], "scale": [1, 2], "offset": {"b": 0.1}},
        {"term": "position", "joints": "[ac]"},
    ]
    keys = {"actions": terms, "observation": ["joint_targets"], "default_pose": {"[bc]": 0.2}}
    targets = stool.run(HANGING, action=[1, 2, 3, 4], steps=1, **keys)[1]
    assert targets == pytest.approx([1, 4.1, 1.5, 2.2])


def test_torques_need_no_gains_and_stay_within_the_motors_limits(stool):
    text = HANGING.replace("<motor", '<motor ctrlrange="-.1 .1"')
    actual = stool.run(text, action=wiggle, actions="torque", kp=None, kd=None)
    expected = loop(lambda data, previous, action: action, lambda d, due, _: due, text)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_incremental_targets_stay_within_the_joints_range(stool):
    text = HANGING.replace('armature=".02"', 'armature=".02" range="-30 30"')
    targets = stool.run(text, action=1, actions="incremental", observation=["joint_targets"])
    assert targets[:3, 0] == pytest.approx([0, 0.5, np.radians(30)])


def test_a_delay_holds_back_incremental_targets_and_loses_none(stool):
    lag = [{"kind": "action_delay", "by": "28ms"}]
    actual = stool.run(HANGING, lag, action=wiggle, actions="incremental")
    expected = loop(lambda data, previous, action: previous + action, lag=7)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("lag", [3, 5, 12])
def test_a_delayed_relative_target_is_that_of_the_moment_of_its_action(stool, lag):
    late = [{"kind": "action_delay", "by": f"{4 * lag}ms"}]
    actual = stool.run(HANGING, late, action=wiggle, actions="relative")
    expected = loop(lambda data, previous, action: data.qpos[7:] + action, lag=lag)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_delay_of_some_joints_leaves_the_others_on_time(stool):
    lag = [{"kind": "action_delay", "by": "12ms", "only": "b"}]
    calls = iter(range(10**6))

    def control(model, data, targets):
        targets[1] = late_target(next(calls))
        return KP * (targets - data.qpos[7:]) - KD * data.qvel[6:]

    def late_target(substep):
        return SCALE * wiggle((substep - 3) // DECIMATION)[1] if substep >= 3 else 0

    expected = plain_loop(HANGING, wiggle, control)
    np.testing.assert_allclose(stool.run(HANGING, lag, action=wiggle), expected, atol=1e-6)


def test_gains_by_pattern_are_those_by_list(stool):
    by_pattern = stool.run(HANGING, action=wiggle, kp={".*": 80, "[ab]": 40, "b": 20})
    assert (by_pattern == stool.run(HANGING, action=wiggle, kp=[40, 20, 80, 80])).all()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kp": {"[abc]": 80}}, "no number for the joint 'd'"),
        ({"kp": {"[abc]": 80, "[cd]": 40}}, "both match the joint 'c'"),
        ({"kp": {".*": 80, "knee": 40}}, "no joint 'knee'"),
        ({"default_pose": {"a|" * 100 + "b": 1}}, "more than 200 characters"),
        ({"kp": {"*a": 80}}, "nor a regular expression"),
        ({"actions": [{"term": "speed", "joints": "a"}, "position"], "kp": [1] * 4}, "give 0"),
        ({"actions": ["speed", "position"]}, "'a' has 2 terms"),
        ({"actions": {"term": "speed", "joints": "a"}, "joints": list("abcd")}, "'b' has 0 terms"),
        ({"actions": "positon"}, "'position'"),
    ],
)
def test_a_mistake_in_gains_or_terms_is_refused_with_its_cause(stool, keys, cause):
    with pytest.raises(SetupError, match=cause):
        stool.run(HANGING, **keys)
