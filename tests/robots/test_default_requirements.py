"""A robot's default requirements pass good policies, and catch those that nobody would ship."""

import json
import shutil
from pathlib import Path

import mujoco
import numpy as np
import pytest

import policyfuzz
from benchmarks.sim2sim import ROBOTS
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.failures import (
    MET_CRASH_RULE,
    UNBOUNDED,
    broken_requirement_names,
    margin_name,
)
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.robot.quadruped import AGENT, SETTINGS
from policyfuzz_services.robot.scene.compiling import compile_scene
from policyfuzz_services.robot.scene.contacts import ContactCounters, body_geoms
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.runtime import quadruped
from tests.support.robots import trial_finding, try_only
from tests.support.services import rollout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
COMMAND = {"forward": 0.7, "sideways": -0.25, "turn": 0.3}
SHOVE = {"kind": "kick", "velocity_y": 0.4}
EVERY_SECOND = "1s 2s 3s 4s 5s"
MILD = {
    "shove": {"kind": "kick", "velocity_y": {"range": [-0.4, 0.4]}, "at": {"range": ["1s", "4s"]}},
    "floor": {"kind": "friction", "value": {"range": [0.5, 1]}},
    "lag": {"kind": "action_delay", "by": {"range": ["0ms", "12ms"]}},
}
RELEASED = Path(__file__).parents[1] / "released/format-1-store/campaigns/robot"


def env_of(spec, command=COMMAND, **env):
    own = spec.env.model_dump(exclude={"horizon", "horizon_seconds"})
    return own | {"disturbances": {}, "robot": own["robot"] | {"command": command}} | env


def bad_policy(local, name):
    return local.stored(function_bundle(f"tests.support.robots:{name}"))


def broken(local, env, agent):
    """Returns the requirements that one episode breaks, in which the robot must not fall."""
    results = rollout(local, env, agent, Cases.of(np.zeros((1, 1))))
    assert results.errors == [""] and not results.extras[MET_CRASH_RULE][0]
    names = local.simulation.describe(EnvironmentSpec(**env)).requirements
    return broken_requirement_names(names, results.extras, 1)[0]


@pytest.mark.parametrize(
    "name", ["quadruped", *(pytest.param(name, marks=pytest.mark.slow) for name in ROBOTS)]
)
@pytest.mark.parametrize(("horizon", "disturbances"), [("1s", {}), ("6s", MILD)])
def test_a_good_policy_meets_every_requirement(local, request, name, horizon, disturbances):
    command = {"forward": {"range": [0.4, 1]}, "turn": {"range": [-0.5, 0.5]}}
    if name == "quadruped":
        env, agent = {"name": name, "robot": {"command": command}}, local.bundled(AGENT)
    else:
        spec = request.getfixturevalue("example")(name)
        env, agent = env_of(spec, command), spec.agent
    env |= {"horizon": horizon, "disturbances": disturbances}
    cases = Cases.of(local.simulation.sample(EnvironmentSpec(**env), 4, 0))
    results = rollout(local, env, agent, cases)
    assert results.passed.all()
    for requirement in local.simulation.describe(EnvironmentSpec(**env)).requirements:
        assert (results.extras[margin_name(requirement)] < UNBOUNDED).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "expected", "env"),
    [
        ("Go1", [], {}),
        ("StandsStill", ["follows_command"], {}),
        ("StandsStill", ["follows_command"], {"horizon": "1s"}),
        ("StandsStill", ["follows_command"], {"horizon": "3s", "shove": "1.5s"}),
        ("HalfSpeed", ["follows_command"], {}),
        ("IgnoresSideways", ["follows_command"], {}),
        ("IgnoresTurning", ["follows_command"], {}),
        ("DriftsSideways", ["follows_command"], {}),
        ("Veers", ["follows_command"], {}),
        ("Wobbles", ["follows_command"], {}),
        ("Go1", [], {"shove": EVERY_SECOND}),
        ("IgnoresTurning", ["follows_command"], {"shove": EVERY_SECOND}),
        ("Hops", ["no_hopping"], {"shove": EVERY_SECOND}),
        ("StandsStill", ["follows_command"], {"command": {"forward": 0.1}}),
        ("Pauses", ["follows_command"], {}),
        ("QuitsAfter5s", ["follows_command"], {}),
        ("QuitsAfter5s", ["follows_command"], {"shove": "4.5s"}),
        ("Go1", [], {"shove": "4.5s"}),
        ("KeepsFirstCommand", ["follows_command"], {"reverse": {"at": "5s"}}),
        ("KeepsFirstCommand", ["follows_command"], {"reverse": {"at": "1s", "lasts": "1s"}}),
        ("Go1", [], {"reverse": {"at": "1s", "lasts": "1s"}}),
        ("Hops", ["no_hopping"], {}),
        ("Chatters", ["no_shaking"], {}),
        ("ShakesAt12Hz", ["no_shaking"], {"horizon": "1s"}),
        ("ShakesOnce", ["no_shaking"], {"horizon": "30s"}),
    ],
)
def test_a_bad_policy_breaks_just_its_requirement(local, example, policy, expected, env):
    env, disturbances = dict(env), {}
    for count, at in enumerate(env.pop("shove", "").split()):
        disturbances[f"shove_{count}"] = SHOVE | {"at": at}
    if window := env.pop("reverse", None):
        disturbances["reverse"] = {"kind": "command", "turn": -0.5, **window}
    env = env_of(example("playground_go1"), disturbances=disturbances, **env)
    assert broken(local, env, bad_policy(local, policy)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "forward", "code"),
    [
        ("Pauses", 0.8, "walks-badly"),
        ("HalfSpeed", 0.8, "adapter-suspect"),
        ("Go1", 0.13, "walks-badly"),
    ],
)
def test_the_adapter_is_blamed_only_if_a_change_makes_the_robot_good(
    local, example, monkeypatch, policy, forward, code
):
    # Each fix costs a walk, and these are the ones that can hide a slow or a tiring policy.
    try_only(monkeypatch, "scale .* command$|^decimation")
    spec = example("playground_go1")
    env = env_of(spec, {"forward": forward})
    spec = spec.replace(env=EnvironmentSpec(**env), agent=bad_policy(local, policy))
    finding = trial_finding(local, spec)
    assert finding.passed and finding.notice.code == code
    assert finding.notice.is_blocking == (code == "adapter-suspect")


@pytest.mark.parametrize(
    ("forward", "horizon", "is_blocked"),
    [
        (0.5, "0.2s", True),
        (0.05, "6s", True),
        (0.5, "1s", False),
        (0.1, "6s", False),
        (0, "1s", False),
    ],
)
def test_no_gate_passes_if_standing_still_would(local, forward, horizon, is_blocked):
    env = EnvironmentSpec(name="quadruped", robot={"command": [forward, 0, 0]}, horizon=horizon)
    codes = [n.code for finding in local.simulation.examine(env) for n in finding.notices]
    assert ("standing-passes" in codes) == is_blocked


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "expected"), [("StandsStill", []), ("Hops", ["no_hopping"])])
def test_a_robot_without_commands_may_not_hop(local, example, policy, expected):
    env = env_of(example("playground_go1"), {}, horizon="4s")
    env["robot"]["observation"][-1] = [0, 0, 0]
    assert broken(local, env, bad_policy(local, policy)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "expected"),
    [("Pauses", "follows_command"), ("Veers", "follows_command"), ("Hops", "no_hopping")],
)
def test_the_suites_events_leave_time_to_catch_a_bad_policy(local, example, policy, expected):
    env = EnvironmentSpec(**env_of(example("playground_go1"), suite="hardware"))
    cases = Cases.of(local.simulation.sample(env, 3, 0))
    results = rollout(local, env, bad_policy(local, policy), cases)
    assert (results.extras[margin_name(expected)] < 0).all()


def test_the_longest_formula_fits_many_events(local):
    change = {"kind": "command", "forward": 0.1, "sideways": 0.1, "turn": 0.1, "lasts": 50}
    changes = {f"change_{count}": change | {"at": 200 * count} for count in range(1, 21)}
    env = EnvironmentSpec(
        name="quadruped", robot={"command": {}}, horizon=4500, disturbances=changes
    )
    formula = local.simulation.describe(env).requirements["follows_command"]
    assert "briefly_steady_ahead" in formula and "settled_ahead" in formula


def solid_quadruped(folder, more=""):
    """Returns the packed quadruped, with legs that collide with the ground and each other."""
    text = quadruped.SCENE.read_text().replace('contype="0" conaffinity="0"', 'conaffinity="1"')
    (folder / "scene.xml").write_text(text.replace("</worldbody>", f"{more}</worldbody>"))
    return pack_scene(folder / "scene.xml")


@pytest.mark.parametrize(
    ("legs", "expected"), [([0, 0.75, -1.5], []), ([0, 0, -1.7], ["no_body_contact"])]
)
def test_a_robot_on_its_knees_breaks_no_body_contact(local, tmp_path, legs, expected):
    scene = local.metrics.put_policy(solid_quadruped(tmp_path))
    robot = SETTINGS | {"stored_scene": scene, "command": {}, "action_offset": legs * 4}
    env = {"name": "robot", "robot": robot, "horizon": "3s"}
    env["disturbances"] = {"still": {"kind": "action_scale", "by": 0}}
    assert broken(local, env, local.bundled(AGENT)) == expected


BLOCKS = "".join(
    f'<body pos="{x} 0 0"><geom type="box" size=".05 1 .06"/></body>' for x in (-0.2, 0.3, 0.6)
)
BALL = '<body pos="0 0 .3"><freejoint/><geom size=".1"/></body>'


@pytest.mark.parametrize("more", ["", BLOCKS, BLOCKS + BALL])
def test_contacts_are_counted_as_in_a_plain_loop(tmp_path, more):
    packed, settings = solid_quadruped(tmp_path, more), RobotSpec(**SETTINGS)
    robot = RobotModel(compile_scene(packed, settings).model, settings, 0)
    counters = ContactCounters(robot, ["ground_contacts + body_contacts"])
    model = RobotModel(
        compile_scene(packed, settings, counters=len(counters)).model, settings, 0
    ).model
    counters.attach(model)
    data, rng, seen = mujoco.MjData(model), np.random.default_rng(0), set()
    # A shin ends in its foot, so the two count as one.
    is_shin = [model.body(body).name.endswith("shin") for body in model.geom_bodyid]
    for _ in range(60):
        data.qpos[2:19] = [rng.uniform(0.05, 0.3), 1, *rng.normal(0, 0.2, 3), *rng.normal(0, 1, 12)]
        mujoco.mj_forward(model, data)
        touching = [
            own
            for pair in data.contact.geom
            for own, other in (pair, pair[::-1])
            if model.body_rootid[model.geom_bodyid[own]] == robot.base.root
            and model.body_dofnum[model.body_weldid[model.geom_bodyid[other]]] == 0
        ]
        expected = len(touching), sum(not is_shin[geom] for geom in touching)
        sensors = data.sensordata[None]
        assert (
            tuple(counters.count(n, sensors)[0] for n in ("ground_contacts", "body_contacts"))
            == expected
        )
        seen.add(expected)
    assert len(seen) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "feet"),
    [
        ("unitree_g1", {"default_pose": [-0.1, 0, 0, 0.3, -0.2, 0] * 2}, ("ankle",)),
        (
            "unitree_g1",
            {"default_pose": [0] * 6 + [-1, 0, 0, 2, 0, 0]},
            ("ankle_roll", "left_ankle"),
        ),
        ("booster_t1", {"default_pose": [-0.2, 0, 0, 0.4, -0.25, 0] * 2}, ("foot",)),
        (
            "deeprobotics_m20",
            {"default_pose": [0, -0.6, 1, 0] * 2 + [0, 0.6, -1, 0] * 2},
            ("wheel",),
        ),
    ],
)
def test_feet_and_wheels_may_touch_the_ground(robots, name, settings, feet):
    model = mujoco.MjModel.from_xml_path(str(robots / name / "scene.xml"))
    robot = RobotModel(model, RobotSpec(kp=1, kd=1, action_scale=1, **settings), 0)
    counted = body_geoms(robot)
    for geom in robot.ground.robot_geoms:
        body = model.body(model.geom_bodyid[geom]).name
        assert (geom not in counted) == any(word in body for word in feet), body


@pytest.mark.slow
def test_a_released_campaign_keeps_its_formulas(local, tmp_path):
    stored = json.loads((RELEASED / "manifest.json").read_text())
    manifest = CampaignDirectory(RELEASED).manifest
    spec = manifest.spec
    assert [notice.code for notice in spec.agent.notices] == ["earlier-requirements"]
    info = local.simulation.describe(spec.env)
    assert list(info.requirements.items()) == list(stored["environment"]["requirements"].items())
    assert Manifest.model_validate_json(manifest.model_dump_json()).spec == spec
    copy = shutil.copytree(RELEASED, tmp_path / "robot")
    if stored["versions"]["mujoco"] == mujoco.__version__:
        assert policyfuzz.replay(copy, range(6), workers=1).identical == 6


@pytest.mark.parametrize("word", ["off", "No", False, None])
def test_each_word_for_off_removes_a_requirement(local, word):
    env = EnvironmentSpec(name="quadruped", requirements={"no_shaking": word})
    assert "no_shaking" not in local.simulation.describe(env).requirements
