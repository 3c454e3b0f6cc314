"""The suite `hardware`: its frozen entries, their overrides, and what a campaign records."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import policyfuzz
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.triage.events import EventColumns, EventDescriber
from policyfuzz_services.robot.quadruped import SETTINGS
from policyfuzz_services.robot.suite import hardware_v1, record
from policyfuzz_services.robot.suite.profile import Profile
from policyfuzz_services.rollout.random_cases import draw_sample_block
from tests.robots.test_disturbed_tasks import make_env as make_env
from tests.scripts.catalogue import STYLES
from tests.support.services import rollout, slow_over_grpc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HUMANOID = Profile(
    task="locomotion",
    mass=30,
    size=0.9,
    step_seconds=0.02,
    substep_seconds=0.002,
    shortest_seconds=6,
    axes="xy",
    has_ground=True,
    has_armature=True,
    has_damping=True,
    least_torque_limit=50,
    commands={"forward": {"range": [0, 1]}},
    sensors={"measured", *(group for group, _, _ in hardware_v1._NOISE.values())},
)


def spec_of(services, file=None, env="quadruped", **options):
    options |= {} if file else {"env": env, "suite": "hardware"}
    setup = Setup.of(file, options, trust_code=False)
    return setup.spec(services.metrics.put_policy, services.simulation.describe)


def code_of(local, spec):
    info = local.simulation.describe(spec.env)
    return record.conditions_code(Manifest.model_construct(spec=spec, environment=info))


def write(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return name


def test_version_1_is_frozen():
    """A released version must never change. Add version 2 instead of changing this hash."""
    profiles = [
        HUMANOID,
        replace(HUMANOID, mass=3, size=0.3, step_seconds=0.01, has_armature=False, sensors=()),
        replace(HUMANOID, task="tracking", shortest_seconds=3, commands={}, is_script=True),
        replace(HUMANOID, task="manipulation", has_ground=False, step_seconds=0.05),
        replace(HUMANOID, task="get_up", leg_joints=["knee"], has_damping=False),
        replace(HUMANOID, task="gymnasium", axes="x", step_seconds=0.008, substep_seconds=0.008),
    ]
    entries = [
        [(name, keys) for name, keys in hardware_v1.entries(p).items() if isinstance(keys, dict)]
        for p in profiles
    ]
    assert hashlib.sha256(json.dumps(entries).encode()).hexdigest()[:16] == "69b4019b6ed43bb7"


def test_the_ranges_follow_the_mass_the_size_the_torque_limits_and_the_control_rate():
    small = replace(HUMANOID, mass=3, size=0.225, step_seconds=0.01, has_armature=False)
    usual, scaled = hardware_v1.entries(HUMANOID), hardware_v1.entries(small)

    def ends(name, key):
        return [entries[name][key]["range"][1] for entries in (usual, scaled)]

    assert ends("load", "add") == [3, 0.3] and ends("shove", "velocity_x") == [0.4, 0.2]
    assert ends("torque_speed", "no_load_speed") == [40, 80]
    assert isinstance(hardware_v1.entries(replace(HUMANOID, shortest_seconds=2))["steer"], str)
    assert ends("lag", "by") == ["15ms", "7.5ms"]
    assert scaled["armature"]["add"] == {"range": [0, 0.0075]}


@slow_over_grpc
def test_a_spec_holds_the_version_and_runs_as_its_entries_written_out_do(services):
    spec = spec_of(services, horizon="1s")
    suite = spec.env.suite
    assert (suite.version, suite.scales) == (1, {"mass": 8.22, "size": 0.54})
    assert (
        list(suite.left_out) == ["steer"]
        and spec.vary_env_seed
        and not record.describe_changes(spec.env)
    )
    plain = EnvironmentSpec(name="quadruped", horizon="1s", disturbances=suite.entries)
    unresolved = EnvironmentSpec(name="quadruped", horizon="1s", suite="hardware")
    cases, agent = (
        draw_sample_block(services.simulation, spec, 2, 0),
        services.bundled("quadruped-ppo"),
    )
    hashes = [
        rollout(services, env, agent, cases).trajectory_hashes
        for env in (spec.env, plain, unresolved)
    ]
    assert (np.array(hashes) == hashes[0]).all()


@pytest.mark.parametrize(
    "text",
    [
        "env: quadruped\nsuite: hardware",
        "suite: Hardware\nenv: {name: quadruped, disturbances: }",
        "env: {name: quadruped, suite: hardware-v1}",
        "env: {name: quadruped, suite: {name: hardware, version: 1}}",
    ],
)
def test_each_way_to_write_it_gives_the_same_spec(cli, local, text):
    assert spec_of(local, write("c.yaml", text)) == spec_of(local)


def test_entries_are_changed_key_by_key_switched_off_or_replaced_and_that_is_reported(cli, local):
    text = """
        suite: hardware
        env:
          name: quadruped
          disturbances:
            wind: {kind: push, force_x: 1}
            lag: {by: {range: [0ms, 40ms]}}
            gains: {kd: off}
            load: {scale: 1.1}
            slope: off
            floor: {kind: friction, scale: 0.5}
          requirements: {no_hopping: off}
          robot: {endings: {fall: off}}
    """
    env = spec_of(local, write("c.yaml", text), inputs={"imu.roll": {"range": [-3, 3]}}).env
    found, standard = {n: d.parameters for n, d in env.disturbances.items()}, env.suite.entries
    assert found["lag"] == {"by": {"range": ["0ms", "40ms"]}, "jitter": standard["lag"]["jitter"]}
    assert found["imu"] == {"roll": {"range": [-3, 3]}, "pitch": standard["imu"]["pitch"]}
    assert [list(found[name]) for name in ("gains", "floor")] == [["kp"], ["scale"]]
    assert "add" not in found["load"] and list(found)[-1] == "wind"
    states = {n: state for n, state in record.entry_states(env).items() if state != "unchanged"}
    changed = dict.fromkeys(["floor", "load", "gains", "lag", "imu"], "changed")
    assert states == changed | {"slope": "switched off", "wind": "added"}
    assert "no_hopping" in record.describe_changes(env)[-2]
    info = local.simulation.describe(env)
    assert "no_hopping" not in info.requirements and not info.robot.endings


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"disturbances": {"lagg": False}}, "did you mean 'lag'"),
        ({"disturbances": {"lag": {"jiter": "1ms"}}}, "did you mean 'jitter'"),
        ({"disturbances": {"lag": {"jiter": False}}}, "did you mean 'jitter'"),
        ({"disturbances": {"gains": {"kp": -1}}}, "0 or more"),
        ({"inputs": {"flor.value": {"range": [0, 1]}}}, "did you mean 'floor'"),
        ({"suite": "hardwear"}, "did you mean 'hardware'"),
        ({"suite": "hardware-v2"}, "versions up to 1"),
        ({"suite": {"name": "hardware", "entries": {}}}, "only a campaign records"),
        ({"env": "mountain-car"}, "is neither"),
        ({"env": "CartPole-v1"}, "is neither"),
        ({"env": "Hopper-v5", "disturbances": {"gains": {"kp": 2}}}, "plain motors"),
        ({"env": "Hopper-v5", "disturbances": {"slope": {"degrees": 2}}}, "cannot be changed"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(local, options, words):
    with pytest.raises(SetupError, match=words):
        setup = Setup.of(None, {"env": "quadruped", "suite": "hardware"} | options, False)
        setup.spec(local.metrics.put_policy, local.simulation.describe)


@pytest.mark.parametrize(
    ("task", "taken", "left_out"),
    [
        ("Hopper-v5", {"shove", "soft_ground", "motor_lag", "imu", "lag"}, {"gains", "slope"}),
        ("Reacher-v5", {"strength", "armature", "encoders"}, {"shove", "floor", "imu"}),
    ],
)
def test_a_mujoco_task_gets_the_entries_that_have_a_meaning(local, task, taken, left_out):
    env = spec_of(local, env=task, crash="terminated").env
    assert taken <= env.disturbances.keys() and left_out <= env.suite.left_out.keys()


def test_an_adapter_leaves_the_conditions_alike_and_any_other_change_does_not(local):
    usual = spec_of(local)
    blind = [{"term": "constant", "value": [0, 0, 0]}, *SETTINGS["observation"][1:]]
    adapter = {"kp": 30, "action_scale": 0.5, "default_pose": [0, 0.6, -1.2] * 4}
    assert spec_of(local, robot=adapter).env.disturbances == usual.env.disturbances
    assert code_of(local, spec_of(local, robot=adapter | {"observation": blind})) == code_of(
        local, usual
    )
    changes = [
        {"disturbances": {"gyro_noise": False}},
        {"disturbances": {"floor": {"value": 1}}},
        {"requirements": {"no_shaking": None}},
        {"robot": {"command": {"forward": 0.5}}},
        {"horizon": "5s"},
    ]
    specs = [usual, *(spec_of(local, **change) for change in changes)]
    assert len({code_of(local, spec) for spec in specs}) == len(specs)


@pytest.mark.slow
def test_a_client_may_leave_the_suite_to_the_campaign_service(local):
    spec = CampaignSpec(
        env={"name": "quadruped", "suite": "hardware", "horizon": "1s"}, strategy="random"
    )
    findings = {finding.name: finding for finding in local.campaigns.check(spec)}
    assert all(f.passed and not (f.notice and f.notice.can_block) for f in findings.values())
    assert findings["suite entry floor"].detail == "friction: value 0.4 to 1.2"


@pytest.mark.slow
def test_policies_with_their_own_adapters_are_compared_on_the_same_cases(cli):
    def robot_file(name, horizon="1s", **keys):
        env = {"name": "quadruped", "horizon": horizon, "suite": "hardware", "robot": keys}
        return write(name, {"env": env, "agent": "quadruped-ppo", "force": True})

    good, twin, limp = robot_file("a.yaml", kp=20), robot_file("b.yaml"), robot_file("c.yaml", kp=2)
    ranking = policyfuzz.compare(None, [good, twin, limp], tests=20, workers=1).ranking
    assert ranking[0].mean_return == ranking[1].mean_return and ranking[2].agent == limp
    assert ranking[2].worse and ranking[2].failures > 15
    policyfuzz.run(good, tests=8, strategy="random", out="old", workers=1)
    assert policyfuzz.regress("old", limp, cases=20, passes=0, workers=1).worse
    with pytest.raises(SetupError, match=r"differ in their .*horizon"):
        policyfuzz.regress("old", robot_file("d.yaml", horizon="2s"), workers=1)


def test_an_uploaded_file_may_name_the_suite(local, tmp_path):
    (file := tmp_path / "c.yaml").write_text("env: quadruped\nsuite: hardware")
    assert uploaded_spec(file, None, local.campaigns).env == spec_of(local).env


@pytest.mark.parametrize(
    ("task", "taken", "left_out"),
    [("get_up", {"floor", "load"}, {"shove"}), ("hand", {"shove", "load"}, {"imu", "tether"})],
)
def test_each_task_gets_the_entries_that_suit_it(local, make_env, task, taken, left_out):
    env = EnvironmentSpec.model_validate(make_env(task)).model_dump()
    suite = local.simulation.describe(
        EnvironmentSpec(**env | {"suite": "hardware", "horizon": 200})
    ).suite
    assert taken <= suite.entries.keys() and left_out <= suite.left_out.keys()


@pytest.mark.slow
def test_a_script_runs_under_the_entries_that_it_can_take(local, robots):
    style = next(style for style in STYLES.values() if style.robot == "playground_go1")
    env = {"name": "script", "script": style.script(robots), "horizon": "3s", "suite": "hardware"}
    env["robot"] = {"command": {"forward": {"range": [0.4, 0.8]}}}
    spec = Setup.of(None, {"env": env}, True).spec(
        local.metrics.put_policy, local.simulation.describe
    )
    assert {"steer", "shove", "gyro_noise", "soft_ground", "lag"} <= spec.env.disturbances.keys()
    assert {"slope", "motor_lag"} <= spec.env.suite.left_out.keys()
    notices = [finding.notice for finding in local.simulation.examine(spec.env) if finding.notice]
    assert not [notice.code for notice in notices if notice.can_block]
    results = rollout(local, spec.env, spec.agent, draw_sample_block(local.simulation, spec, 2, 0))
    assert (results.steps == 150).all()


def test_a_triage_describes_the_events_beside_a_delay_of_part_of_a_step(local):
    env = spec_of(local).env
    info = local.simulation.describe(env)
    space = info.input_space
    columns = EventColumns(space, np.array([c.usual for c in space.coordinates]))
    events = EventDescriber(env, info.step_seconds, columns).present_events(space.high)
    assert [event.name for event in events] == ["steer", "shove.1", "shove.2"]
