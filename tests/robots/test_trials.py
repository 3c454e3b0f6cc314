"""Each task's trial names a planted mistake, and lets a policy through that is only weak."""

import json
from pathlib import Path

import pytest

from policyfuzz_services.campaign import baselines
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.robot.preflight import observation_mistakes
from policyfuzz_services.robot.quadruped import AGENT, SETTINGS
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks import success_preflight
from tests.support.robots import trial_finding, try_only

pytestmark = pytest.mark.slow
FOLDED = [0, 1.3, -2.6] * 4
STANDING = {"command": {"forward": 0}}
GET_UP = STANDING | {"task": "get_up", "start": {"pose": FOLDED}}


def quadruped(local, robot, **env):
    env = {"name": "quadruped", "robot": robot, **env}
    return CampaignSpec(env=env, agent=local.bundled(AGENT))


def changed(spec, robot, **keys):
    env = spec.env.model_dump() | keys
    return spec.replace(env=spec.env.parse(env | {"robot": env["robot"] | robot}, ""))


def outcome(finding):
    """Returns whether the work goes on, the notice's code, and the change that it names."""
    notice = finding.notice
    change = notice and notice.facts.get("change", "").partition(" (")[0]
    return finding.passed, notice and notice.code, change or None


@pytest.fixture(scope="module")
def spin_kick(local, robots):
    robot = {"scene": str(robots / "g1_spinkick/scene.xml"), "decimation": 4, "task": "tracking"}
    given = {"env": {"name": "robot", "robot": robot}, "agent": robots / "g1_spinkick/policy.onnx"}
    return Setup.of(None, given, False).spec(local.metrics.put_policy, local.simulation.describe)


@pytest.mark.parametrize(
    ("robot", "motion", "expected"),
    [
        ({}, {}, (True, None, None)),
        ({}, {"anchor": "pelvis"}, (True, "adapter-improvable", "motion.anchor: torso_link")),
        ({}, {"quaternion": "xyzw"}, (False, "adapter-suspect", "motion.quaternion: wxyz")),
        ({}, {"fps": 30}, (False, "adapter-suspect", "motion.fps: 50")),
        (
            {"default_pose": 0},
            {},
            (False, "adapter-suspect", "the angles at the start as the default_pose"),
        ),
        # Weak motors miss the kick, and still stand at its end. Soft gains never stand.
        ({"torque_limit": 30}, {}, (True, "performs-badly", None)),
        ({"kp": 5}, {}, (False, "performs-badly", None)),
    ],
)
def test_the_spin_kick(local, spin_kick, monkeypatch, robot, motion, expected):
    try_only(monkeypatch, r"^motion\.(anchor|quaternion|fps: 50)|^the angles")
    motion = spin_kick.env.robot.motion.model_dump() | motion
    assert outcome(trial_finding(local, changed(spin_kick, robot | {"motion": motion}))) == expected


def wheels_in_their_legs(robot, info):
    return {"joints": [name for _, name in sorted(zip(info.joint_ids, info.joints, strict=True))]}


def wheels_with_angles(robot, info):
    terms = robot["observation"]
    return {"observation": [*terms[:3], "joint_positions", *terms[4:]]}


def wheels_with_angle_targets(robot, info):
    legs, wheels = robot["actions"]
    return {"actions": [legs, wheels | {"term": "position"}]}


@pytest.mark.parametrize(
    ("mistake", "change"),
    [
        (wheels_in_their_legs, "the joint order by leg, with the wheels last"),
        (wheels_with_angles, "zeroed: [fl_wheel_joint"),
        (wheels_with_angle_targets, "the action term speed in place of position"),
    ],
)
def test_the_wheeled_robot(local, example, monkeypatch, mistake, change):
    try_only(monkeypatch, "wheel|in place of")
    spec = example("deeprobotics_m20")
    info = local.simulation.describe(spec.env).robot
    # Through all checks, since the angles of the wheels make every episode blow up.
    findings = local.campaigns.check(changed(spec, mistake(spec.env.robot.model_dump(), info)))
    passed, code, named = outcome(findings[-1])
    assert (passed, code) == (False, "adapter-suspect") and named.startswith(change)


def test_a_hand_with_absolute_targets(local, example, monkeypatch):
    try_only(monkeypatch, "incremental in place")
    # An easier goal, which takes the hand less time.
    robot = {"actions": {"term": "position", "scale": 0.5}, "success": "goal_angle < 1"}
    finding = trial_finding(local, changed(example("leap_hand"), robot, horizon_seconds=7))
    change = "the action term incremental in place of position"
    assert outcome(finding) == (True, "adapter-suspect", change)


@pytest.mark.parametrize(
    ("robot", "expected"),
    [
        (GET_UP, (True, None, None)),
        (
            GET_UP | {"action_offset": FOLDED},
            (True, "adapter-suspect", "no action_offset, which is then the default pose"),
        ),
        (GET_UP | {"kp": 1}, (True, "performs-badly", None)),
        (STANDING | {"motion": {"duration": 2}}, (True, None, None)),
        (STANDING | {"motion": {"duration": 2}, "kp": 1}, (False, "performs-badly", None)),
    ],
)
def test_getting_up_and_a_phase_clock(local, monkeypatch, robot, expected):
    try_only(monkeypatch, "action_offset")
    assert outcome(trial_finding(local, quadruped(local, robot, horizon="2s"))) == expected


@pytest.mark.parametrize(("after", "is_confirmed"), [(0.6, False), (0.3, True)])
def test_a_fix_that_may_have_been_lucky_is_not_blamed(local, monkeypatch, after, is_confirmed):
    try_only(monkeypatch, "no action_offset")
    monkeypatch.setattr(
        success_preflight.SuccessTrial,
        "_fresh_score",
        lambda _, robot: 0.8 if robot.action_offset else after,
    )
    spec = quadruped(local, GET_UP | {"action_offset": FOLDED}, horizon="2s")
    assert trial_finding(local, spec).notice.is_blocking == is_confirmed


@pytest.mark.parametrize(
    ("scale", "change"), [(0.05, None), (1, "the scale 0.05 on the term joint_velocities")]
)
def test_a_walk_has_the_usual_values_of_other_commands_and_starts(
    local, monkeypatch, scale, change
):
    try_only(monkeypatch, "0.05 on the term joint_velocities")
    terms = list(SETTINGS["observation"])
    terms[2], terms[5] = {"expression": "gravity * command.gain"}, terms[5] | {"scale": scale}
    robot = {
        "observation": terms,
        # The robot would fall at either end of these ranges.
        "command": {"forward": 0.5, "gain": {"range": [-40, 20], "nominal": 1}},
        "start": {"bodies": {"trunk": {"roll": {"range": [-2, 2]}}}},
        "kp": {".*": 20},
    }
    assert outcome(trial_finding(local, quadruped(local, robot)))[2] == change


def test_a_fix_changes_an_observation_and_its_history_alike():
    terms = ["gravity", "angular_velocity", {"term": "command", "names": ["turn", "height"]}]
    groups = {"now": terms, "past": {"terms": terms, "history": 3}, "other": ["last_action"]}
    robot = RobotSpec(observation_groups=groups)
    fixes = {
        fix.advice: fix.robot
        for kind in ("term_scale_fixes", "term_order_fixes", "history_fixes")
        for fix in getattr(observation_mistakes, kind)(robot)
    }
    swapped = fixes["the terms gravity and angular_velocity swapped in 'now'"]
    labels = ["angular_velocity", "gravity", "command"]
    assert [term.label for term in swapped.terms] == [*labels, *labels, "last_action"]
    scaled = fixes["the scale [0.25, 1] on the term command"]
    assert [term.scale for term in scaled.terms] == [*[[1], [1], [0.25, 1]] * 2, [1]]
    orders = [
        g.history_order for g in fixes["history_order: newest_first in 'past'"].groups.values()
    ]
    assert orders == ["oldest_first", "newest_first", "oldest_first"]


@pytest.mark.parametrize(
    ("push", "cases", "errors"),
    [
        ({"range": [0, 1]}, 12, False),
        ({"range": [900, 1000]}, 200, False),
        ({"choices": [0, 1e14], "weights": [9999, 1]}, 12, True),
    ],
)
def test_a_small_sample_grows_after_a_doubt_and_meets_the_strongest_disturbances(
    local, monkeypatch, push, cases, errors
):
    try_only(monkeypatch, "^$")
    monkeypatch.setattr(baselines, "_SAMPLE_SECONDS", 0)
    shove = {"shove": {"kind": "push", "force_y": push}}
    spec = quadruped(local, STANDING, horizon=30, disturbances=shove, requirements={})
    findings = {finding.name: finding for finding in local.campaigns.check(spec)}
    assert f"of {cases} random cases" in findings["agent baseline"].detail
    assert ("agent errors" in findings) == errors


def test_check_shows_each_step_on_standard_error(cli, monkeypatch):
    try_only(monkeypatch, "^action_scale")
    Path("dog.json").write_text(
        json.dumps({"env": {"name": "quadruped", "horizon": "1s", "disturbances": {}}})
    )
    ran = cli("check", "dog.json", "--workers=1", "--json")
    steps = [line.split(": ")[1] for line in ran.stderr.splitlines()]
    shown = [finding["name"] for finding in ran.json["findings"] if finding["name"] in steps]
    assert shown == ["agent spaces", "walking", "repeatability", "agent baseline"]
