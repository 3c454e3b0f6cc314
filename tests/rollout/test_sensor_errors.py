"""Jitter, drift, encoders' offsets and a tilted IMU on Gymnasium's tasks, against plain loops."""

import gymnasium
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.rollout import pilots
from tests.rollout.test_disturbances import (
    AT,
    HOPPER,
    SEED,
    SETUPS,
    STEADY,
    WINDOW,
    ByHand,
    disturbed,
)
from tests.support.draws import Draws

HOPPER_STEP = 0.008


def late_observation(loop, _):
    """Shows the moment 1 to 4 steps ago, or the one shown last if that is newer."""
    moment = loop.step - 1 - int(4 * loop.uniform())
    loop.shown = max(moment, getattr(loop, "shown", 0))
    return loop.seen[loop.shown]


def late_action(by, first):
    def act(loop, action):
        """Sends the action off, and returns the last to be sent of those that have arrived."""
        arrivals = vars(loop).setdefault("arrivals", [])
        arrivals.append(loop.step + by + int(4 * loop.uniform()))
        arrived = [sent for sent, arrival in enumerate(arrivals) if arrival <= loop.step]
        return loop.chosen[max(arrived)] if arrived else first(loop)

    return act


def drifting(loop, seen):
    if loop.step:
        change = 2 * HOPPER_STEP + 0.5 * HOPPER_STEP**0.5 * loop.normal(2)
    loop.error = loop.error + change if loop.on and loop.step > AT else np.zeros(2)
    return seen + np.r_[np.zeros(5), loop.error, np.zeros(4)]


def offset_legs(loop, seen):
    return seen + np.r_[0, 0, 0.05 + 0.1 * Draws("it", SEED).spread("by", 6)[3:], np.zeros(6)]


def tilted_torso(loop, seen):
    tilt, seen = Rotation.from_euler("xyz", [10, -5, 20], degrees=True), seen.copy()
    mujoco.mju_mulQuat(seen[1:5], seen[1:5].copy(), tilt.as_quat(scalar_first=True))
    seen[16:19] = tilt.inv().apply(seen[16:19])
    return seen


KINDS = [
    (HOPPER, "observation_delay", {"by": 1, "jitter": "24ms"}, {"observe": late_observation}),
    (
        HOPPER,
        "action_delay",
        {"by": 2, "jitter": 3},
        {"act": late_action(2, lambda loop: 0 * loop.chosen[0])},
    ),
    (
        "CartPole-v1",
        "action_delay",
        {"jitter": 3},
        {"act": late_action(0, lambda loop: loop.chosen[0])},
    ),
    (
        HOPPER,
        "observation_drift",
        {"rate": 2, "deviation": 0.5, "only": "measured_linear_velocity", **WINDOW},
        {"observe": drifting},
    ),
    (HOPPER, "encoder_offset", {"by": 0.05, "spread": 0.1}, {"observe": offset_legs}),
    (
        HOPPER,
        "imu_tilt",
        {"pitch": 4},
        {"observe": lambda loop, seen: seen + np.radians(4) * np.eye(11)[1]},
    ),
    ("Ant-v5", "imu_tilt", {"roll": 10, "pitch": -5, "yaw": 20}, {"observe": tilted_torso}),
]


@pytest.mark.parametrize(
    ("name", "kind", "keys", "hooks"), KINDS, ids=[f"{k[1]}-{k[0]}" for k in KINDS]
)
def test_a_kind_gives_the_episode_of_a_plain_loop(local, monkeypatch, name, kind, keys, hooks):
    if name != "CartPole-v1":
        monkeypatch.setitem(SETUPS, name, (pilots.sway, STEADY))
    states = disturbed(local, name, {"it": {"kind": kind, **keys}})
    np.testing.assert_allclose(states, ByHand(name, **hooks).states(), atol=1e-5)
    usual = ByHand(name).states()
    assert states.shape != usual.shape or np.abs(states - usual).max() > 1e-2


def first_observation(local, name, disturbances):
    env = EnvironmentSpec(name=name, crash={"return_below": 0}, disturbances=disturbances)
    episode = local.simulation.reset(env, Cases.of(np.array([[SEED]], float)))
    (values,) = episode.first.observations.values()
    episode.close()
    return values[0]


@pytest.mark.parametrize(
    ("name", "joint"),
    [
        *(("Walker2d-v5", "leg_left_joint"), ("HalfCheetah-v5", "fshin"), ("Ant-v5", "ankle_2")),
        *(("Swimmer-v5", "motor1_rot"), ("Humanoid-v5", "left_knee"), ("Reacher-v5", "joint1")),
        *(("Pusher-v5", "r_elbow_flex_joint"), ("InvertedPendulum-v5", "hinge")),
        ("InvertedDoublePendulum-v5", "hinge2"),
    ],
)
def test_an_offset_shows_as_if_that_joint_had_turned(local, name, joint):
    offset = {"it": {"kind": "encoder_offset", "by": 0.3, "only": joint}}
    with gymnasium.make(name) as env:
        env.reset(seed=SEED)
        env.unwrapped.data.joint(joint).qpos += 0.3
        due = env.unwrapped._get_obs()
    np.testing.assert_allclose(first_observation(local, name, offset), due, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "axis", "column"),
    [(HOPPER, "y", 1), ("HalfCheetah-v5", "y", 1), ("Swimmer-v5", "z", 0)],
)
def test_a_planar_robot_s_angle_turns_about_the_axis_that_is_named(local, name, axis, column):
    with gymnasium.make(name) as env:
        assert env.unwrapped.model.jnt_axis[2].tolist() == [each == axis for each in "xyz"]
    tilt = {"it": {"kind": "imu_tilt", {"y": "pitch", "z": "yaw"}[axis]: 3}}
    change = first_observation(local, name, tilt) - first_observation(local, name, {})
    assert change == pytest.approx(np.radians(3) * np.eye(len(change))[column])


NORMALISED = {"wrappers": [{"name": "gymnasium.wrappers:NormalizeObservation"}]}


@pytest.mark.parametrize(
    ("name", "keys", "more", "said"),
    [
        (HOPPER, {"kind": "imu_tilt", "roll": 2}, {}, "only `pitch`"),
        ("InvertedPendulum-v5", {"kind": "imu_tilt", "roll": 2}, {}, "no IMU"),
        ("CartPole-v1", {"kind": "imu_tilt", "pitch": 2}, {}, "unknown where"),
        ("CartPole-v1", {"kind": "encoder_offset", "by": 2}, {}, "unknown where"),
        (HOPPER, {"kind": "encoder_offset", "by": 2}, NORMALISED, "unknown where"),
        (HOPPER, {"kind": "encoder_offset", "by": 2, "only": "rooty"}, {}, "shows no angle"),
        (HOPPER, {"kind": "encoder_offset", "by": 2, "at": 3}, {}, "takes no 'at'"),
        (HOPPER, {"kind": "action_delay", "by": 1, "jitter": "3ms"}, {}, "rounded to 8 ms"),
        (HOPPER, {"kind": "observation_drift", "rate": 1, "only": "heading"}, {}, "Only the"),
        (HOPPER, {"kind": "observation_bias", "by": 1, "units": "rad"}, {}, "scaled or physical"),
        ("CartPole-v1", {"kind": "observation_bias", "by": 1, "units": "physical"}, {}, "unknown"),
    ],
)
def test_what_cannot_work_is_refused(local, name, keys, more, said):
    with pytest.raises(SetupError, match=said):
        local.simulation.describe(EnvironmentSpec(name=name, disturbances={"it": keys}, **more))
