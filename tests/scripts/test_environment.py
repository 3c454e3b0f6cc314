"""The environment `script`, compared with scripts that run alone and with plain loops."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass

import mujoco
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import psutil
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.dashboard.uploads import uploaded_spec
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scripts.harness.live import LiveEpisodes
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.registry import make_environment
from tests.scripts.catalogue import STYLES
from tests.support.services import rollout

pytestmark = pytest.mark.slow

WALKER = """
import os, sys, time
import mujoco, numpy as np, onnxruntime

model = mujoco.MjModel.from_xml_path(sys.argv[1])
data = mujoco.MjData(model)
mujoco.mj_resetDataKeyframe(model, data, 0)
mujoco.mj_forward(model, data)
policy = onnxruntime.InferenceSession("policy.onnx")
home, action, cmd = data.qpos[7:].copy(), np.zeros(12), np.array([0.5, 0.0, 0.0])
while True:
    # The tests give the trunk these masses to set the faults off.
    mass = round(model.body("trunk").mass[0], 2)
    if data.time > 0.1:
        if mass == 6:
            sys.exit()
        if mass == 7:
            os.abort()
        if mass == 8:
            1 / 0
        while mass == 9:
            pass
        if mass == 10 and data.time > 0.5:
            mujoco.mj_resetDataKeyframe(model, data, 0)
    sensors = [data.sensor("local_linvel").data, data.sensor("gyro").data]
    gravity = -data.site("imu").xmat[6:]
    obs = np.hstack([*sensors, gravity, data.qpos[7:] - home, data.qvel[6:], action, cmd])
    action = policy.run(None, {"obs": obs[None].astype(np.float32)})[0][0]
    data.ctrl[:] = home + 0.5 * action
    mujoco.mj_step(model, data, nstep=5)
"""
# An encoder of three frames, and a recurrent actor. The script clips the action that it keeps.
TWO_NETWORKS = """
import sys
import mujoco, numpy as np, onnxruntime

model = mujoco.MjModel.from_xml_path(sys.argv[1])
data = mujoco.MjData(model)
mujoco.mj_resetDataKeyframe(model, data, 0)
encoder, actor = map(onnxruntime.InferenceSession, ("encoder.onnx", "actor.onnx"))
home, action = data.qpos[7:].copy(), np.zeros(12)
history, memory = np.zeros((1, 72), np.float32), np.zeros((1, 5), np.float32)
while True:
    frame = np.float32([[*(data.qpos[7:] - home), *(2 * action)]])
    history = np.hstack([history[:, 24:], frame])
    (latent,) = encoder.run(None, {"history": history})
    feed = {"obs": np.hstack([history, latent]), "memory": memory}
    action, memory = actor.run(None, feed)
    action = action[0].clip(-0.2, 0.2)
    data.ctrl[:] = home + 0.5 * action
    mujoco.mj_step(model, data, nstep=5)
"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: (0.05 * RANDOM.standard_normal(shape)).astype(np.float32)
    for name, shape in {"E": (72, 4), "A": (76, 12), "M": (76, 5), "R": (5, 12)}.items()
}


@dataclass
class Bench:
    """Runs campaign files that lie in one folder with a script, in this process."""

    services: object
    folder: object
    scene: object

    def spec(self, agent=None, script=None, **env):
        keys = {"file": "sim2sim.py", "args": [str(self.scene)], "command": "cmd"} | (script or {})
        env = {"name": "script", "script": keys, "horizon": 40, "step_timeout": 2} | env
        (file := self.folder / "campaign.yaml").write_text(json.dumps({"env": env}))
        setup = Setup.of(file, {"agent": agent}, trust_code=True)
        return setup.spec(self.services.metrics.put_policy, self.services.simulation.describe)

    def run(self, inputs=((0,),), **keys):
        """Returns the results of some cases, and the signals of the first by name."""
        spec, cases = self.spec(**keys), Cases.of(np.array(inputs, float))
        needs = {"trajectories": "all", "signals": True}
        results = rollout(self.services, spec.env, spec.agent, cases, **needs)
        names = self.services.simulation.describe(spec.env).recorded_signals
        first = results.trajectories.signals[1 : results.steps[0] + 1]
        return results, dict(zip(names, first.T, strict=True))

    def notices(self, **keys):
        findings = self.services.simulation.examine(self.spec(**keys).env)
        return {finding.notice.code for finding in findings if finding.notice}


@pytest.fixture(scope="module")
def walker(local, robots, tmp_path_factory):
    folder = tmp_path_factory.mktemp("walker")
    (folder / "sim2sim.py").write_text(WALKER)
    shutil.copy(robots / "playground_go1" / "policy.onnx", folder)
    return Bench(local, folder, robots / "playground_go1" / "scene.xml")


@pytest.fixture(scope="module")
def two_networks(local, robots, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    (folder / "sim2sim.py").write_text(TWO_NETWORKS)
    graphs = {
        "encoder": "(float[1,72] history) => (float[1,4] z) { z = MatMul(history, E) }",
        "actor": """(float[1,76] obs, float[1,5] memory) => (float[1,12] action, float[1,5] next) {
            a = MatMul(obs, A) b = MatMul(memory, R) action = Add(a, b) next = MatMul(obs, M) }""",
    }
    for name, text in graphs.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {name} {text}')
        used = [key for key in WEIGHTS if f"{key})" in text]
        model.graph.initializer.extend(onnx.numpy_helper.from_array(WEIGHTS[k], k) for k in used)
        onnx.save(model, folder / f"{name}.onnx")
    return Bench(local, folder, robots / "playground_go1" / "scene.xml")


def plain_walk(walker, command=lambda step: (0.5, 0, 0), prepare=None, delay=0.0, kick_at=None):
    """Returns the actions of the walker's loop, and its number of contacts after each."""
    model = mujoco.MjModel.from_xml_path(str(walker.scene))
    data, probe = mujoco.MjData(model), mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    mujoco.mj_forward(model, data)
    if prepare:
        prepare(model, data)
    policy = onnxruntime.InferenceSession(walker.folder / "policy.onnx")
    home, actions, contacts = data.qpos[7:].copy(), [np.zeros(12, np.float32)] * 3, []
    given = np.zeros(12)
    for step in range(40):
        if step == 30:
            data.xfrc_applied[:] = 0
        if step == kick_at:
            data.qvel[1] += 0.5
        parts = [data.sensor("local_linvel").data, data.sensor("gyro").data]
        parts += [-data.site("imu").xmat[6:], data.qpos[7:] - home, data.qvel[6:]]
        obs = np.float32([np.hstack([*parts, actions[-1], command(step)])])
        actions.append(policy.run(None, {"obs": obs})[0][0])
        newer, older = np.float64(actions[-1 - int(delay)]), actions[-2 - int(delay)]
        share = delay % 1
        given = older + (1 - share) / (1 + share) * (newer - given) if share else newer
        data.ctrl[:] = home + 0.5 * np.float32(given)
        mujoco.mj_step(model, data, nstep=5)
        probe.qpos[:] = data.qpos
        mujoco.mj_forward(model, probe)
        contacts.append(probe.ncon)
    return np.array(actions[3:]), contacts


@pytest.mark.parametrize("name", ["playground", "tracking", "hand"])
def test_undisturbed_episode_is_the_scripts_own(local, robots, alone, tmp_path, name):
    bench = Bench(local, tmp_path, None)
    keys = {"script": STYLES[name].script(robots), "step_timeout": 60}
    results, _ = bench.run(**keys)
    expected = alone(name)
    assert np.array_equal(results.trajectories.actions[1:], expected["actions"][:40])
    task = local.simulation.describe(bench.spec(**keys).env).robot.task
    assert task == {"tracking": "tracking", "hand": "manipulation"}.get(name, "locomotion")


def test_physical_disturbances_and_commands_match_a_plain_loop(walker):
    def prepare(model, data):
        model.geom_friction[:, 0] = 0.4
        model.body("trunk").mass += 0.25
        mujoco.mj_setConst(model, mujoco.MjData(model))
        data.xfrc_applied[model.body("trunk").id, 0] = 5

    disturbances = {
        "floor": {"kind": "friction", "value": 0.4},
        "load": {"kind": "mass", "add": 0.25},
        "wind": {"kind": "push", "force_x": 5, "lasts": 30},
        "shove": {"kind": "kick", "velocity_y": 0.5, "at": 12},
        "swerve": {"kind": "command", "turn": 0.4, "at": 20},
    }
    robot = {"command": {"forward": {"range": [0, 1]}}}
    results, signals = walker.run([[0.7]], disturbances=disturbances, robot=robot)
    actions, contacts = plain_walk(
        walker, lambda step: (0.7, 0, 0.4 * (step >= 20)), prepare, kick_at=12
    )
    assert np.array_equal(results.trajectories.actions[1:], actions)
    assert signals["ground_contacts"].tolist() == contacts and len(set(contacts)) > 1


@pytest.mark.parametrize(("by", "steps"), [("20ms", 1), ("8ms", 0.4), ("32ms", 1.6)])
def test_policy_sees_its_own_last_action_under_a_delay(walker, by, steps):
    results, _ = walker.run(disturbances={"lag": {"kind": "action_delay", "by": by}})
    expected, _ = plain_walk(walker, delay=steps)
    assert np.allclose(results.trajectories.actions[1:21], expected[:20], atol=1e-4)
    assert not np.allclose(expected[:20], plain_walk(walker)[0][:20], atol=0.05)


def test_observation_delay_of_part_of_a_step_lies_between_whole_steps(walker):
    def seen(by):
        lag = {"kind": "observation_delay", "by": by, "only": "joint_positions"}
        env, case = walker.spec(disturbances={"lag": lag}).env, Cases.of(np.zeros((1, 1)))
        with closing(walker.services.simulation.reset(env, case)) as run:
            steps = [run.step(np.arange(1), np.full((1, 12), t / 50)) for t in range(20)]
        return np.array([(s.observations["observation"][0, 10], s.states[0, 10]) for s in steps]).T

    (whole, true), (part, _) = seen("20ms"), seen("12ms")
    assert np.array_equal(whole[1:], true[:-1])
    assert np.mean((true - part)[10:] / (true - whole)[10:]) == pytest.approx(0.6, abs=0.05)


def test_disturbed_values_stay_the_same_in_a_history_and_in_a_second_network(two_networks):
    disturbances = {
        "noise": {"kind": "observation_noise", "deviation": 0.1, "only": "joint_positions"},
        "jitter": {"kind": "action_noise", "deviation": 0.1},
    }
    env = two_networks.spec(script={"command": []}, disturbances=disturbances).env
    actions = np.float32(np.linspace(-0.4, 0.4, 5 * 12).reshape(5, 1, 12))
    with closing(two_networks.services.simulation.reset(env, Cases.of(np.zeros((1, 1))))) as run:
        steps = [run.step(np.arange(1), action) for action in actions]
    seen = np.vstack([step.observations["observation"] for step in steps])
    true = np.vstack([step.states for step in steps])
    assert seen.shape == (5, 76)
    assert np.array_equal(seen[1:, :48], seen[:-1, 24:72])
    assert 0.07 < np.std(seen[:, 48:60] - true[:, 48:60]) < 0.13
    assert np.allclose(seen[:, 60:72], 2 * actions[:, 0].clip(-0.2, 0.2), atol=1e-5)
    assert np.allclose(seen[:, 72:], seen[:, :72] @ WEIGHTS["E"], atol=1e-5)


def test_running_ahead_changes_no_episode(two_networks, monkeypatch):
    disturbances = {
        "lag": {"kind": "action_delay", "by": {"range": ["0ms", "50ms"]}, "at": 5},
        "loss": {"kind": "action_dropout", "chance": 0.2, "only": [0, 1]},
        "wind": {"kind": "push", "force_y": 20, "at": 15, "lasts": 10},
        "weak": {"kind": "motor_strength", "scale": 0.8},
        "shove": {"kind": "kick", "velocity_x": 0.5, "at": 20},
    }
    keys = {"script": {"command": []}, "disturbances": disturbances, "horizon": 70}
    setup = two_networks.services.simulation.environment(two_networks.spec(**keys).env)._inner.setup
    with monkeypatch.context() as patched:
        patched.delattr(LiveEpisodes, "step")
        ahead, _ = two_networks.run([[0], [0.012], [0.048]], **keys)
    setup.can_run_ahead = False
    in_lockstep, _ = two_networks.run([[0], [0.012], [0.048]], **keys)
    assert ahead.trajectory_hashes.tolist() == in_lockstep.trajectory_hashes.tolist()
    assert len(set(ahead.trajectory_hashes)) == 3 and ahead.complete.all()


def test_another_agent_acts_in_place_of_the_scripts(walker):
    own, _ = walker.run()
    shutil.copy(walker.folder / "policy.onnx", copy := walker.folder / "copy.onnx")
    assert walker.run(agent=copy)[0].trajectory_hashes == own.trajectory_hashes
    model = onnx.load(copy)
    model.doc_string = "Another file"
    onnx.save(model, copy)
    assert walker.spec(agent=copy).agent.policy != walker.spec().agent.policy
    converted = walker.run(agent=copy)[0].trajectories.actions
    assert np.allclose(converted[:10], own.trajectories.actions[:10], atol=1e-3)


@pytest.mark.parametrize(
    ("agent", "broken"),
    [(None, None), ("StandsStill", "follows_command"), ("Chatters", "no_shaking")],
)
def test_default_requirements_tell_a_bad_policy(walker, agent, broken):
    results, _ = walker.run(agent=agent and f"tests.support.robots:{agent}", horizon=200)
    assert results.crashed[0] == bool(broken)
    assert not broken or results.extras[f"margin_{broken}"][0] < 0


def test_notices_name_what_is_not_judged(walker):
    assert walker.notices() == set()
    assert walker.notices(script={"command": []}) == {"script-speed-unjudged"}
    # Targets that are no scaled actions, and a band.
    other = WALKER.replace("0.5 * action", "np.tanh(0.5 * action); data.xfrc_applied[1, 2] = 20")
    (walker.folder / "other.py").write_text(other)
    expected = {"script-targets-unknown", "script-holds-robot"}
    assert walker.notices(script={"file": "other.py"}) == expected
    lifted = WALKER.replace("0.5 * action", "0.5 * action; data.qfrc_applied[2] = 20")
    (walker.folder / "lifted.py").write_text(lifted)
    assert walker.notices(script={"file": "lifted.py"}) == {"script-holds-robot"}


@pytest.mark.parametrize("pin", ["qpos[2] = 0.3", "qpos[3:7] = 1, 0, 0, 0", "qvel[3:6] = 0"])
def test_a_script_that_pins_its_robot_passes_no_gate(walker, pin):
    (walker.folder / "pinned.py").write_text(
        WALKER.replace("0.5 * action", f"0.5 * action; data.{pin}")
    )
    assert "script-holds-robot" in walker.notices(script={"file": "pinned.py"})


def test_a_fault_is_the_error_of_one_episode_and_a_stop_is_its_failure(walker):
    mass = {"kind": "attribute", "path": "model.body_mass[1]", "value": {"range": [5, 10]}}
    before = walker.run([[5]], disturbances={"mass": mass})[0]
    children = len(psutil.Process().children(recursive=True))
    results, _ = walker.run([[5], [6], [7], [8], [9], [10]], disturbances={"mass": mass})
    assert (results.outcomes == Outcome.ERROR).tolist() == [False, False, True, True, True, False]
    assert np.flatnonzero(results.extras["script_stop_margin"] < 0).tolist() == [1, 5]
    assert results.crashed[[1, 5]].all()
    assert results.trajectory_hashes[0] == before.trajectory_hashes[0]
    assert "ZeroDivisionError" in results.errors[3]
    alive = [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]
    assert len(alive) <= children


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"robot": {"kp": 20}}, "robot.kp"),
        ({"disturbances": {"bumps": {"kind": "rough_ground", "height": 0.1}}}, "bumps"),
        ({"robot": {"command": {"forward": 1}}}, "script.command"),
        ({"disturbances": {"stop": {"kind": "command", "forward": 0}}}, "script.command"),
        ({"robot": {"command": {"height": 1}}}, "height"),
    ],
)
def test_keys_that_a_script_cannot_honour_are_refused(keys, named):
    env = EnvironmentSpec.model_validate({"name": "script", "script": {"file": "x.py"}} | keys)
    with pytest.raises(SetupError, match=named):
        make_environment(env, CodeAccess(trusted=True))


def test_untrusted_script_never_starts(local, tmp_path):
    (script := tmp_path / "x.py").write_text("raise SystemExit('It has run.')")
    env = {"name": "script", "script": {"file": str(script)}}
    with pytest.raises(SetupError, match="--trust-code"):
        make_environment(EnvironmentSpec.model_validate(env), CodeAccess())
    with pytest.raises(SetupError, match="server"):
        make_environment(EnvironmentSpec.model_validate(env), CodeAccess(True, on_server=True))
    (file := tmp_path / "campaign.yaml").write_text(json.dumps({"env": env}))
    with pytest.raises(SetupError, match="uploaded"):
        uploaded_spec(file, None, local.campaigns)


def test_campaign_needs_trust_repeats_and_notices_an_edit(cli, walker, tmp_path):
    folder = shutil.copytree(walker.folder, tmp_path / "robot")
    script = {"file": "sim2sim.py", "args": [str(walker.scene)], "command": "cmd"}
    shove = {"kind": "kick", "velocity_y": {"range": [-6, 6]}, "at": 5}
    env = {"name": "script", "script": script, "horizon": 25, "disturbances": {"shove": shove}}
    env["robot"] = {"action_scale": 0.5}
    keys = {"env": env | {"requirements": {}}, "tests": 8, "strategy": "random", "force": True}
    (file := folder / "campaign.yaml").write_text(json.dumps(keys))
    assert "--trust-code" in cli("run", file, status=2).stderr
    first, second = (
        cli("run", file, "--trust-code", "--json", "--out", count, "--workers", count).json
        for count in (1, 2)
    )
    assert first["digest"] == second["digest"]
    assert "--trust-code" in cli("replay", "1", "0", status=2).stderr
    with (folder / "policy.onnx").open("ab") as policy:
        policy.write(b"\x32\x01!")
    (stale,) = [
        notice
        for notice in cli("resume", "1", "--trust-code", "--json").json["notices"]
        if notice["code"] == "stale-campaign"
    ]
    assert stale["facts"]["changed"] == ["policy.onnx"]


def test_a_tracking_script_is_delayed_by_whole_steps_exactly(local, robots, tmp_path):
    bench, script = Bench(local, tmp_path, None), STYLES["tracking"].script(robots)
    lag = {"lag": {"kind": "action_delay", "by": "40ms"}}
    actions = np.float32(np.linspace(-0.2, 0.2, 6 * 29).reshape(6, 1, 29))

    def angles(given, **keys):
        env = bench.spec(script=script, step_timeout=60, **keys).env
        with closing(local.simulation.reset(env, Cases.of(np.zeros((1, 1))))) as run:
            states = [run.step(np.arange(1), action).states[0] for action in given]
        # The policy's own last action and its frame come last.
        return np.array(states)[:, :-30]

    late = np.concatenate([np.zeros_like(actions[:2]), actions[:-2]])
    assert np.array_equal(angles(actions, disturbances=lag), angles(late))


def test_a_scripts_rms_torque_is_that_of_every_physics_step(walker):
    results, _ = walker.run(robot={"continuous_torque": {"FR_calf_joint": 5}})
    model, squares = mujoco.MjModel.from_xml_path(str(walker.scene)), []
    mujoco.mj_resetDataKeyframe(model, data := mujoco.MjData(model), 0)
    home = data.qpos[7:].copy()
    for action in results.trajectories.actions[1:].repeat(5, axis=0):
        data.ctrl[:] = home + 0.5 * action
        mujoco.mj_step(model, data)
        squares.append(data.qfrc_actuator[8] ** 2)
    margin = results.extras["margin_no_overload"][0]
    with pytest.raises(SetupError, match="every physics step"):
        walker.run(requirements={"soft": "always(impact_force < 500)"})
    assert 5 * (1 - margin) == pytest.approx(np.sqrt(np.mean(squares)), rel=1e-3)
