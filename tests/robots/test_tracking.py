"""Following a motion: its frames, its terms, its two failures and its notices."""

import mujoco
import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.tasks.tracking.motion import Motion
from tests.robots.stool import SCALE, Stool, scene
from tests.robots.test_tasks import JOINTED

STEP = 0.02
FLOATING = scene(option='gravity="0 0 0"')


def yawed(angles):
    return np.column_stack([np.cos(angles / 2), 0 * angles, 0 * angles, np.sin(angles / 2)])


def motion(fps=50, seconds=2, swing=0.0, height=0.3, drift=0.0, turn=0.0, **fields):
    """Returns a motion whose legs swing out, and whose base moves and turns, at steady rates."""
    times = np.arange(round(seconds * fps) + 1) / fps
    arrays = {
        "joint_angles": swing * times[:, None] * [1, 2, 3, 4],
        "base_positions": np.column_stack([5 + drift * times, 0 * times, height + 0 * times]),
        "base_quaternions": yawed(turn * times),
    }
    return Motion(fps=fps, **arrays | fields)


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, observation=["motion_frame"])


def following(stool, recorded, **keys):
    return {"motion": {"stored": stool.store(recorded.to_bytes()), **keys}}


@pytest.mark.parametrize("fps", [50, 30, 120])
@pytest.mark.parametrize("text", [FLOATING, JOINTED], ids=["free", "slides"])
def test_a_robot_starts_in_its_frame_with_the_motions_velocities(stool, text, fps):
    recorded = motion(fps, swing=0.1, height=1, drift=0.5, turn=2)
    terms = ["motion_frame", "quaternion", "joint_angles", "joint_velocities", "angular_velocity"]
    terms += [{"expression": "[body.base.position, body.base.linear_velocity]"}]
    keys = following(stool, recorded, start_frame={"range": [0, 90]})
    seen = stool.run(text, inputs=[37], steps=1, observation=terms, **keys)[0]
    time, rates = 37 * STEP, 0.1 * np.arange(1, 5)
    expected = [
        37,
        *yawed(np.array([2 * time]))[0],
        *time * rates,
        *rates,
        0,
        0,
        2,
        0,
        0,
        1,
        0.5,
        0,
        0,
    ]
    assert seen == pytest.approx(expected, abs=1e-6)
    assert stool.extras["start_frame"] == 37


def test_the_terms_are_the_references_in_the_frame_of_the_robots_anchor(stool):
    recorded = motion(swing=0.1, height=1, drift=0.5, turn=1)
    terms = [
        {"term": "motion_anchor_position", "ahead": [0, 5]},
        {"term": "motion_anchor_orientation", "ahead": [0, 5]},
        {"term": "motion_joint_angles", "joints": ["d", "a"], "ahead": 5},
        *("motion_joint_velocities", "motion_phase"),
        {"expression": "[body.b.position, body.b.rotation]"},
    ]
    keys = following(stool, recorded, anchor="b", start_frame=10)
    seen = stool.run(FLOATING, action=1, steps=20, observation=terms, **keys)[-1]
    position, rotation = seen[-12:-9], seen[-9:].reshape(3, 3)
    model = mujoco.MjModel.from_xml_string(FLOATING)
    data, gaps, turns = mujoco.MjData(model), [], []
    for frame in (30, 35):
        place = recorded.base_positions[frame] - recorded.base_positions[10] * [1, 1, 0]
        data.qpos = np.r_[place, recorded.base_quaternions[frame], recorded.joint_angles[frame]]
        mujoco.mj_kinematics(model, data)
        gaps += [*rotation.T @ (data.body("b").xpos - position)]
        turns += [*(rotation.T @ data.body("b").xmat.reshape(3, 3))[:, :2].ravel()]
    expected = [*gaps, *turns, 0.28, 0.07, 0.1, 0.2, 0.3, 0.4, 0.3]
    assert seen[:-12] == pytest.approx(expected, abs=1e-5)


def test_a_residual_action_is_added_to_the_reference(stool):
    keys = following(stool, motion(swing=0.1, height=1), start_frame=50)
    seen = stool.run(
        FLOATING, action=0.2, actions="residual", observation=["joint_targets"], **keys
    )
    assert seen[0] == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert seen[1] == pytest.approx(seen[0] + 0.2 * SCALE)


@pytest.mark.parametrize("steps", [1, 3, 70])
def test_a_delay_of_whole_steps_holds_back_the_reference_in_a_residual_target(stool, steps):
    keys = following(stool, motion(swing=0.1, height=1))
    keys |= {"actions": "residual", "observation": ["joint_angles"], "steps": 100}
    late = stool.run(FLOATING, [{"kind": "action_delay", "by": steps}], **keys)
    assert late[-1] == pytest.approx(stool.run(FLOATING, **keys)[-1 - steps], abs=1e-4)


@pytest.mark.parametrize("delay", ["20ms", "24ms"])
def test_a_robot_that_starts_amid_a_motion_holds_its_angles_until_an_action_arrives(stool, delay):
    keys = following(stool, motion(height=1, joint_angles=np.full((101, 4), 0.4)), start_frame=50)
    lag = [{"kind": "action_delay", "by": delay}]
    assert stool.run(FLOATING, lag, observation=["joint_angles"], **keys)[1] == pytest.approx(0.4)


def test_an_episode_ends_with_the_motion_and_by_default_reaches_its_end(stool):
    keys = following(stool, motion(), start_frame={"range": [10, 90]})
    assert stool.run(scene(), inputs=[90], requirements=None, **keys)[-1] == [100]
    assert not stool.crashed
    assert stool.simulation.describe(stool.env(scene(), steps=None, **keys)).horizon == 90
    dance = following(stool, motion(seconds=60), start_frame={"range": [0, 2_700]})
    assert stool.simulation.describe(stool.env(scene(), steps=None, **dance)).horizon == 300
    from_the_top = following(stool, motion(seconds=60))
    assert (
        stool.simulation.describe(stool.env(scene(), steps=None, **from_the_top)).horizon == 3_000
    )


@pytest.mark.parametrize(
    ("start", "seconds"),
    [(0, 1.2), ({"range": [20, 60]}, 0.4), ({"choices": [0, 60]}, 0.4), ({"range": [0, 60]}, 0)],
)
def test_no_gate_passes_on_a_part_of_the_motion(stool, start, seconds):
    notices = stool.notices(scene(), steps=40, **following(stool, motion(), start_frame=start))
    notice = notices.get("motion-partly-played")
    assert (notice.facts["seconds"] if notice and notice.can_block else 0) == pytest.approx(seconds)


def test_losing_the_motion_and_falling_are_separate_failures(stool):
    heights = np.where(np.arange(101) < 20, 0.3, 0.6)
    jump = motion(base_positions=np.column_stack([0 * heights, 0 * heights, heights]))
    stool.run(scene(), requirements=None, steps=100, **following(stool, jump))
    assert stool.crashed and not stool.fell and len(stool.steps) == 101
    assert stool.extras["margin_follows_motion"] == pytest.approx(1 - 0.3 / 0.25, abs=0.01)
    assert stool.extras["broken_at"] == 20
    stool.run(scene(), [{"kind": "kick", "velocity_y": 4}], **following(stool, jump))
    assert stool.fell


def test_a_robot_that_keeps_its_heights_and_ignores_the_joints_loses_the_motion(stool):
    keys = following(stool, motion(swing=0.15, height=1))
    stool.run(FLOATING, requirements=None, steps=100, **keys)
    assert stool.extras["margin_follows_motion"] < 0
    stool.run(FLOATING, requirements=None, steps=100, actions="residual", **keys)
    assert stool.extras["margin_follows_motion"] > 0


def test_a_moment_at_the_motions_end_is_not_judged_as_a_mean(stool):
    angles = np.zeros((101, 4))
    angles[-5:] = 0.5
    recorded = motion(height=1, joint_angles=angles)
    stool.run(FLOATING, requirements=None, steps=100, **following(stool, recorded, start_frame=20))
    assert not stool.crashed


@pytest.mark.parametrize(("last_step", "shakes"), [(30, False), (90, True)])
def test_a_jolt_is_not_shaking_but_a_second_of_it_is(stool, last_step, shakes):
    def jolts(step):
        return 0.5 * np.sin(2 * np.pi * 12 * STEP * step) * (10 < step < last_step)

    stool.run(
        FLOATING, action=jolts, requirements=None, steps=100, **following(stool, motion(height=1))
    )
    assert (stool.extras["margin_no_shaking"] < 0) == shakes


def test_a_joint_may_rest_at_its_limit_only_if_the_motion_does(stool):
    limited = scene().replace('armature=".02"', 'armature=".02" range="-30 30"')
    for swing, is_required in ((0.05, True), (0.1, False)):
        env = stool.env(limited, requirements=None, **following(stool, motion(swing=swing)))
        assert ("off_joint_limits" in stool.simulation.describe(env).requirements) == is_required


def test_lying_down_is_no_fall_if_the_motion_does_it(stool):
    on_its_back = motion(height=0.03, base_quaternions=np.tile([0, 1.0, 0, 0], (101, 1)))
    stool.run(scene(), requirements=None, **following(stool, on_its_back))
    assert not stool.crashed


def test_a_motion_that_a_still_robot_would_follow_cannot_pass(stool):
    small, large = (following(stool, motion(swing=swing)) for swing in (0.01, 0.5))
    assert stool.notices(scene(), requirements=None, **small)["motion-too-small"].can_block
    assert "motion-too-small" not in stool.notices(scene(), requirements=None, **large)


@pytest.mark.parametrize(("steps", "is_blocked"), [(100, True), (900, False)])
def test_episodes_too_short_to_leave_a_still_robot_behind_cannot_pass(stool, steps, is_blocked):
    slow = motion(seconds=20, swing=0.01, height=1)
    keys = following(stool, slow, start_frame={"range": [0, 1_000 - steps]})
    keys |= {"steps": steps, "requirements": None, "actions": "incremental"}
    stool.run(FLOATING, inputs=[50], **keys)
    assert stool.crashed != is_blocked
    assert ("motion-too-small" in stool.notices(FLOATING, **keys)) == is_blocked


def test_a_phase_clock_counts_to_one_and_cannot_pass_unjudged(stool):
    keys = {"motion": {"duration": "0.5s"}, "observation": ["motion_phase"]}
    assert stool.run(scene(), steps=None, **keys)[:, 0] == pytest.approx(np.linspace(0, 1, 26))
    assert stool.notices(scene(), requirements=None, **keys)["motion-unjudged"].can_block
    with pytest.raises(SetupError, match="only a clock"):
        stool.run(scene(), motion={"duration": 1}, observation=["motion_joint_angles"])


def test_a_motion_of_another_robot_blocks_the_gate(stool):
    recorded = motion()
    hips = np.array(
        [[0, 0, 0], [0.18, 0.14, 0], [0.18, -0.14, 0], [-0.18, 0.14, 0], [-0.18, -0.14, 0]]
    )
    for size, is_noticed in ((1, False), (1.5, True)):
        bodies = {
            "body_positions": recorded.base_positions[:, None] + size * hips,
            "body_quaternions": np.tile([1.0, 0, 0, 0], (101, 5, 1)),
        }
        notices = stool.notices(scene(), **following(stool, motion(**bodies)))
        assert ("motion-misfit" in notices) == is_noticed


@pytest.mark.parametrize(
    ("motion_keys", "robot_keys", "cause"),
    [
        ({"start_frame": 100}, {}, "from 0 to 99"),
        ({"start_frame": 0.5}, {}, "whole numbers"),
        ({"joints": ["a", "b"]}, {}, "4 joints"),
        ({"anchor": "bass"}, {}, "'base'"),
        ({}, {"start": {"height": 1}}, "start_frame"),
    ],
)
def test_a_mistake_in_the_motions_keys_is_refused(stool, motion_keys, robot_keys, cause):
    with pytest.raises(SetupError, match=cause):
        stool.run(scene(), **following(stool, motion(), **motion_keys), **robot_keys)


def test_a_tracking_term_needs_a_motion(stool):
    with pytest.raises(SetupError, match=r"robot\.motion"):
        stool.run(scene())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"anchor": "world"}, "no part of the robot"), ({"joints": list("aabc")}, "two columns")],
)
def test_a_motion_that_would_leave_a_part_of_the_robot_unjudged_is_refused(stool, keys, cause):
    with pytest.raises(SetupError, match=cause):
        stool.run(scene(), **following(stool, motion(), **keys))
