"""Observation terms, expressions, groups and plug-ins, against MuJoCo's own numbers."""

from importlib.metadata import EntryPoint

import mujoco
import numpy as np
import pytest

from policyfuzz.plugins import RobotState, observation_term
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms import registry
from tests.robots.stool import SEAT, Stool, legs, plain_loop, scene, wiggle

TAIL = (
    '<body name="tail" pos="-.2 0 .1"><joint name="tail hinge" axis="0 1 0" stiffness="2"/>'
    '<geom size=".03" pos="-.1 0 0" mass=".1"/><site name="tip" pos="-.1 0 .02" euler="10 20 30"/>'
    "</body>"
)
SENSORS = (
    '<sensor><framepos name="at" objtype="site" objname="tip"/>'
    '<framequat name="turn" objtype="site" objname="tip"/>'
    '<framelinvel name="speed" objtype="site" objname="tip"/>'
    '<frameangvel name="spin" objtype="site" objname="tip"/></sensor>'
)
TAILED = scene(parts=SEAT + legs() + TAIL, more=SENSORS)
KICK = [{"kind": "kick", "velocity_y": 0.5}]


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start={"height": 0.3})


def servo(model, data, targets):
    return 80 * (targets - data.qpos[7:11]) - 2 * data.qvel[6:10]


def rotation(frame):
    return frame.xmat.reshape(3, 3)


def angle_between(data):
    difference = np.zeros(3)
    mujoco.mju_subQuat(difference, data.body("base").xquat, data.body("tail").xquat)
    return [np.linalg.norm(difference)]


EXPRESSIONS = {
    "site.tip.position": lambda d: d.site("tip").xpos,
    "site.tip.quaternion - sensor.turn": lambda d: np.zeros(4),
    "site.tip.linear_velocity": lambda d: d.sensor("speed").data,
    "site.tip.angular_velocity": lambda d: d.sensor("spin").data,
    "(body.base.rotation.T @ site.tip.rotation)[1:, :2]": lambda d: (
        rotation(d.body("base")).T @ rotation(d.site("tip"))
    )[1:, :2].ravel(),
    "rotate(inverse(quaternion), sensor.at - body.base.position)": lambda d: (
        rotation(d.body("base")).T @ (d.site("tip").xpos - d.qpos[:3])
    ),
    "body.base.rotation.T @ body.base.linear_velocity - linear_velocity": lambda d: np.zeros(3),
    "angle(body.base.quaternion, body.tail.quaternion)": angle_between,
    '[joint["tail hinge"].angle, joint.b.velocity * 2, -1]': lambda d: [
        d.qpos[11],
        2 * d.qvel[7],
        -1,
    ],
    "[norm(qvel[:3]), max(joint_angles), min(joint_angles, 0)[-1], time ** 2]": lambda d: [
        *(np.linalg.norm(d.qvel[:3]), d.qpos[7:11].max(), min(d.qpos[10], 0), d.time**2)
    ],
    "(time > 0.09 and not time > 0.21) * cross([0, 0, 1], gravity)[0]": lambda d: [
        (0.09 < d.time < 0.21) * rotation(d.body("base"))[2, 1]
    ],
}


def test_expressions_give_mujocos_own_numbers(stool):
    terms = [{"expression": text} for text in EXPRESSIONS]
    actual = stool.run(TAILED, KICK, wiggle, observation=terms)

    def read(data):
        return np.concatenate([value(data) for value in EXPRESSIONS.values()])

    expected = plain_loop(TAILED, wiggle, servo, velocity=(0, 0.5), read=read)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "disturbance",
    [{"kind": "slope", "degrees": 10, "heading": 30}, {"kind": "observation_delay", "by": "8ms"}],
)
def test_a_site_reads_as_its_sensors_do_under_a_slope_or_a_delay(stool, disturbance):
    parts = ("position", "quaternion", "linear_velocity", "angular_velocity")
    terms = [{"expression": f"site.tip.{part}"} for part in parts]
    terms += [{"term": "sensor", "name": name} for name in ("at", "turn", "speed", "spin")]
    seen = stool.run(TAILED, [disturbance], wiggle, observation=terms)
    np.testing.assert_allclose(*np.hsplit(seen, 2), atol=1e-5)
    assert np.abs(seen - stool.run(TAILED, action=wiggle, observation=terms)).max() > 0.01


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os')", "no function"),
        ("gravity.__class__", "no meaning"),
        ("body.bse.position", "'base'"),
        ("body.base", "position"),
        ("sensor.att", "'at'"),
        ("gravty", "'gravity'"),
        ("gravity + quaternion", "broadcast"),
        ("gravity[7]", "out of bounds"),
        ("gravity < 1", "single numbers"),
        ("matrix(gravity)", "4 numbers"),
        ("norm(1, 2)", "argument"),
        ("1 +", "no expression"),
        ("-" * 1_990 + "1", "nested too deeply"),
        ("1+" * 1_001 + "1", "2,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_expression_is_refused_with_its_cause(stool, text, cause):
    with pytest.raises(SetupError, match=cause):
        stool.run(TAILED, observation=[{"expression": text}])


@pytest.mark.parametrize(
    ("quantities", "cause"),
    [
        ({"p": "q + 1", "q": "p"}, "by itself"),
        ({"tilt": "1"}, "taken"),
        ({"q0": "[1, 1]"} | {f"q{i + 1}": f"[q{i}, q{i}]" for i in range(60)}, "4,096 numbers"),
    ],
)
def test_quantities_that_cannot_be_computed_are_refused(stool, quantities, cause):
    with pytest.raises(SetupError, match=cause):
        stool.run(TAILED, quantities=quantities)


def test_an_ending_that_is_not_a_number_is_an_error_and_no_pass(stool):
    with pytest.raises(EpisodeError, match="not a number"):
        stool.run(TAILED, endings={"odd": "sqrt(0.1 - time) > 1"})


def test_a_term_may_observe_joints_that_nothing_drives(stool):
    terms = [{"term": "joint_positions", "joints": ["tail.*", "[ab]"], "zeroed": "a"}]
    actual = stool.run(TAILED, action=wiggle, observation=terms)
    expected = plain_loop(TAILED, wiggle, servo, read=lambda d: [d.qpos[11], 0, d.qpos[8]])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_each_group_has_its_own_history_of_one_noisy_frame(stool):
    groups = {
        "now": ["step_count", "gravity"],
        "past": {"terms": ["gravity", "step_count"], "history": 3, "age": 1},
        "recent": {
            "terms": [{"term": "step_count", "history": 2}],
            "history_order": "newest_first",
        },
    }
    noise = [{"kind": "observation_noise", "deviation": 0.1, "only": "gravity"}]
    stool.run(TAILED, noise, steps=6, observation=None, observation_groups=groups)
    now, past, recent = (
        np.array([s.observations[name][0] for s in stool.steps]) for name in groups
    )
    assert past.shape == (7, 3, 4)
    assert past[:, :, 3].tolist() == [[max(0, t - age) for age in (3, 2, 1)] for t in range(7)]
    assert (past[6, :, :3] == now[3:6, 1:]).all()
    assert recent[5].tolist() == [5, 4]


def test_a_term_with_an_age_shows_only_the_past(stool):
    terms = ["step_count", {"term": "step_count", "age": 1, "history": 2}]
    seen = stool.run(TAILED, steps=4, observation=terms, history_start="zeros")
    assert seen[[1, 4]].tolist() == [[1, 0, 0], [4, 2, 3]]


def test_commands_may_have_any_name(stool):
    command = {"forward": 0.5, "posture": {"choices": [3, 7]}, "lift": {"range": [0, 1]}}
    terms = [{"term": "command", "names": ["posture", "forward"]}, {"expression": "command.lift"}]
    judged = {"obeys": "always(lift_command < 0.5 and posture_command > 0)"}
    keys = {"command": command, "observation": terms}
    seen = stool.run(TAILED, inputs=(0.25, 1), requirements=judged, steps=2, **keys)
    assert seen[0].tolist() == [7, 0.5, 0.25]
    assert stool.extras["margin_obeys"] == 0.25
    assert not any("command" in code for code in stool.notices(TAILED, requirements=judged, **keys))
    assert not stool.notices(TAILED, **keys)["command-unjudged"].can_block


def test_a_misspelt_speed_is_refused_and_other_names_for_speeds_cannot_pass(stool):
    with pytest.raises(SetupError, match="'forward'"):
        stool.run(TAILED, command={"foward": 1}, observation=["command"])
    keys = {"command": {"vx": 1}, "observation": [{"term": "command", "names": "vx"}]}
    assert stool.notices(TAILED, **keys)["no-command-judged"].can_block


@pytest.mark.parametrize(
    ("formula", "is_judged"),
    [
        ("always(tilt < 1)", False),
        ("always(deep_crouch_command < 1)", False),
        ("always(gap < 1)", True),
        ("always(size < 1)", True),
    ],
)
def test_a_command_is_judged_only_if_a_requirement_leads_to_it(stool, formula, is_judged):
    notices = stool.notices(
        TAILED,
        command={"crouch": 0.1, "deep_crouch": 0.2},
        quantities={"gap": "height - command.crouch", "size": "abs(gap)"},
        observation=[{"expression": "[gap, command.deep_crouch]"}],
        requirements={"own": formula},
    )
    unjudged = notices.get("no-command-judged") or notices["command-unjudged"]
    assert ("crouch" not in unjudged.facts["commands"]) == is_judged


@observation_term("xy")
def base_position(state: RobotState, *, factor: float = 1.0):
    return factor * state.base_pose.position[:, :2]


def sideways_place(state):
    return state.base_pose.position[:, 1]


def half(state, values, columns):
    return values / 2


def test_plug_ins_add_observation_terms_action_terms_and_signals(stool, monkeypatch):
    keys = {"observation": [{"term": "where", "factor": 2}], "actions": "half"}
    # A stored campaign opens without the plug-in, and only running it is refused.
    assert RobotSpec.model_validate(keys).observation[0].parameters == {"factor": 2}
    with pytest.raises(SetupError, match="no action term"):
        stool.run(TAILED, **keys)
    installed = {
        "policyfuzz.observation_terms": ("where", "base_position"),
        "policyfuzz.action_terms": ("half", "half"),
        "policyfuzz.signals": ("place", "sideways_place"),
    }

    def list_plugins(group, built_in):
        name, function = installed[group]
        return {name: EntryPoint(name, f"{__name__}:{function}", group)}

    monkeypatch.setattr(registry, "list_plugins", list_plugins)
    actual = stool.run(TAILED, KICK, wiggle, requirements={"near": "always(place < 1)"}, **keys)
    expected = plain_loop(TAILED, lambda step: wiggle(step) / 2, servo, velocity=(0, 0.5))
    np.testing.assert_allclose(actual, 2 * expected[:, :2], atol=1e-6)
    assert stool.extras["margin_near"] == pytest.approx(1 - expected[1:, 1].max())
    with pytest.raises(SetupError, match="factor"):
        stool.run(TAILED, observation=[{"term": "where", "factr": 2}])
