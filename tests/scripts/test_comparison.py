"""`check --against`: planted mistakes are each named once, and correct files have none."""

import copy
import functools
import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.comparison.log import record_log
from policyfuzz_services.robot.scripts.comparison.recording import record_script
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.wiring.against import DeclaredRobot
from tests.scripts.catalogue import STYLES

pytestmark = pytest.mark.slow

M20_WHEELS = [f"{leg}_wheel_joint" for leg in ("fl", "fr", "hl", "hr")]
G1_PARTS = ["hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll"]
G1_BY_LEG = [f"{side}_{part}_joint" for side in ("left", "right") for part in G1_PARTS]
G1_BY_DEPTH = [f"{side}_{part}_joint" for part in G1_PARTS for side in ("left", "right")]


@pytest.fixture(scope="module")
def recording(robots):
    @functools.cache
    def record(name):
        style = STYLES[name]
        robot = RobotSpec(task="locomotion" if style.command else "manipulation")
        return record_script(ScriptSpec(**style.script(robots)), robot, print)

    return record


@pytest.fixture(scope="module")
def declared(robots):
    adapter = functools.cache(lambda name: STYLES[name].adapter(robots))

    def load(name, *changes, agent=None):
        robot = copy.deepcopy(adapter(name))
        for change in changes:
            change(robot)
        options = {"env": {"name": "robot", "robot": robot}, "agent": agent and str(agent)}
        return DeclaredRobot(Setup.of(None, options, trust_code=True))

    return load


def facts(findings, code="adapter-differs"):
    return [f.notice.facts for f in findings if f.notice and f.notice.code == code]


def mistakes(findings):
    assert len(facts(findings)) == sum(not finding.passed for finding in findings)
    return [(f["key"].removeprefix("env.robot."), f["script"]) for f in facts(findings)]


def keys(**values):
    return lambda robot: robot.update(values)


def without(key):
    return lambda robot: robot.pop(key)


def one(key, place, value):
    return lambda robot: robot[key].__setitem__(place, value)


def term(place, **values):
    def change(robot):
        old = robot["observation"][place]
        robot["observation"][place] = (old if isinstance(old, dict) else {"term": old}) | values

    return change


def swap(first, second):
    def change(robot):
        terms = robot["observation"]
        terms[first], terms[second] = terms[second], terms[first]

    return change


def drop(place):
    return lambda robot: robot["observation"].pop(place)


def insert(place, new):
    return lambda robot: robot["observation"].insert(place, new)


def by_depth(robot):
    robot["joints"] = G1_BY_DEPTH
    for key in ("default_pose", "kp", "kd"):
        robot[key] = [robot[key][G1_BY_LEG.index(name)] for name in G1_BY_DEPTH]


def by_term(robot):
    for place in range(len(robot["observation"])):
        term(place, history=robot["history"])(robot)
    del robot["history"]


G1_ORDER = (
    "[angular_velocity, gravity, command, joint_positions, joint_velocities, last_action, phase]"
)
G1_JOINTS = f"[{', '.join(G1_BY_LEG)}]"
# For each mistake: the change to a correct file, the key that is named, and the script's value.
G1_MISTAKES = {
    "scale": (term(0, scale=1), "observation[0].scale", "0.25"),
    "one scale": (term(2, scale=[2, 2, 1]), "observation[2].scale", "[2, 2, 0.25]"),
    "sign": (term(1, scale=-1), "observation[1].scale", "1"),
    "swap": (swap(0, 1), "observation", G1_ORDER),
    "swap of unlike terms": (swap(2, 6), "observation", G1_ORDER),
    "missing term": (drop(4), "observation", "{term: joint_velocities, scale: 0.05}"),
    "extra term": (insert(0, "linear_velocity"), "observation[0]", "none"),
    "other term": (one("observation", 1, "euler_angles"), "observation[1]", "gravity"),
    "whole angles": (one("observation", 3, "joint_angles"), "observation[3]", "joint_positions"),
    "period": (term(6, period="0.7s"), "observation[6].period", "0.8s"),
    "waves": (term(6, order=["cos", "sin"]), "observation[6].order", "[sin, cos]"),
    "rest": (term(6, zero_below=0.1), "observation[6].zero_below", "never"),
    "age": (term(5, age=1), "observation[5].age", "0 policy steps"),
    "term's clip": (term(4, clip=2), "observation[4].clip", "none"),
    "history": (keys(history=3), "history", "1 frame"),
    "joints": (keys(joints=G1_BY_DEPTH), "joints", G1_JOINTS),
    "joints with lists": (by_depth, "joints", G1_JOINTS),
    "pose": (one("default_pose", 3, 0.4), "default_pose", "0.3"),
    "kp": (one("kp", 9, 100), "kp", "150"),
    "kd": (one("kd", 4, 1), "kd", "2"),
    "action scale": (keys(action_scale=0.5), "action_scale", "0.25"),
    "action clip": (keys(action_clip=1), "action_clip", "none"),
    "decimation": (keys(decimation=5), "decimation", "10 (50 actions a second)"),
    "offset": (keys(action_offset=0), "action_offset", "[-0.1, 0.3, -0.2, -0.1, 0.3, -0.2]"),
    "relative": (keys(actions="relative"), "actions", "position"),
    "filter": (keys(actions={"term": "position", "smoothing": 0.2}), "actions.smoothing", "0"),
    "target clip": (keys(target_clip=[[-0.6, 0.6]]), "target_clip", "none"),
    "torque limit": (keys(torque_limit={"left_knee_joint": 40}), "torque_limit", "139"),
    "timestep": (keys(timestep=0.005, decimation=4), "timestep", "0.002 s with 10"),
    "armature": (keys(armature={"left_knee_joint": 0.05}), "armature", "0.01"),
    "integrator": (keys(integrator="rk4"), "integrator", "euler"),
    "height": (keys(start={"height": 1.2}), "start.height", "0.793 m"),
}
# Several are planted at once, so each must be named exactly once beside the others.
SEEN_IN_A_LOG = [
    ("scale", "swap", "kp"),
    ("joints", "kd", "one scale"),
    ("pose", "action scale", "waves"),
    ("sign", "missing term", "decimation"),
    ("period", "history", "action clip"),
    ("rest", "extra term", "joints with lists"),
    ("other term", "age", "offset"),
]
SEEN_IN_A_SCRIPT = [
    ("whole angles", "relative", "armature"),
    ("swap of unlike terms", "filter", "height"),
    ("term's clip", "target clip", "timestep", "integrator", "torque limit"),
]


def plant(names):
    """Returns the changes of some mistakes, and what should be found."""
    changes, *expected = zip(*map(G1_MISTAKES.get, names), strict=True)
    return changes, unnumbered(zip(*expected, strict=True))


def unnumbered(found):
    """Returns mistakes without the numbers of their terms, which other mistakes shift."""
    return sorted((re.sub(r"\d+", "", key), value) for key, value in found)


@pytest.mark.parametrize("name", [name for name in STYLES if name != "estimator"])
def test_a_correct_file_has_no_mistake(name, declared, recording, robots):
    # That script changes its policy's weights.
    agent = STYLES[name].policy(robots) if name != "history" else None
    findings = declared(name, agent=agent).compare(recording(name))
    assert mistakes(findings) == []
    assert [gap["subject"] for gap in facts(findings, "not-compared")] == ["the agent"] * (
        not agent
    )


@pytest.mark.parametrize("names", SEEN_IN_A_LOG + SEEN_IN_A_SCRIPT, ids=", ".join)
def test_each_mistake_is_named_once(names, declared, recording):
    changes, expected = plant(names)
    findings = declared("legged_gym", *changes).compare(recording("legged_gym"))
    assert unnumbered(mistakes(findings)) == expected


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        (
            "history",
            [keys(history_order="newest_first", history_start="repeat"), without("action_clip")],
            {"history_order": "oldest_first", "history_start": "zeros", "action_clip": "1"},
        ),
        (
            "history",
            [by_term, term(5, scale=0.05)],
            {"history": "whole frames", "observation[5].scale": "0.1"},
        ),
        (
            "playground",
            [keys(kp=20, kd=0), term(0, scale=2)],
            {"kp": "35", "observation[0].scale": "1"},
        ),
        (
            "playground",
            [keys(clip=5), term(6, names=["forward", "turn"])],
            {"clip": "none", "observation[6]": "command"},
        ),
        (
            "gamepad_class",
            [one("observation", 3, "joint_positions"), one("kd", ".*_wheel_joint", 1)],
            {"observation[3].zeroed": f"[{', '.join(M20_WHEELS)}]", "kd": "0.6"},
        ),
        (
            "hand",
            [keys(actions={"term": "relative", "scale": 0.5}), term(2, scale=-1)],
            {"actions": "incremental", "observation[2].scale": "1"},
        ),
    ],
)
def test_mistakes_in_other_styles(name, changes, expected, declared, recording):
    found = mistakes(declared(name, *changes).compare(recording(name)))
    assert sorted(found) == sorted(expected.items())


def test_the_joint_and_the_body_that_differ_are_named(declared, recording):
    traced = recording("playground")
    model = copy.copy(traced.traces[0].model)
    model.body("trunk").mass += 2
    model.body("trunk").inertia *= 1.2
    model.geom("floor").friction[0] = 0.3
    heavier = replace(traced, traces=[replace(trace, model=model) for trace in traced.traces])
    robot = declared("playground", keys(kp={".*": 35, "RL_calf_joint": 30}, kd=0))
    # The trace's states are still those of the lighter robot, which is a difference without names.
    named = [f for f in facts(robot.compare(heavier)) if f["names"]]
    assert [(f["names"], f["file"], f["script"]) for f in named] == [
        (["RL_calf_joint"], "30", "35"),
        (["trunk"], "5.204", "7.204"),
        (["the floor"], "[0.6, 0.005, 0.0001]", "[0.3, 0.005, 0.0001]"),
    ]


def test_a_command_that_cannot_be_set_is_not_called_equal(declared, robots):
    script = ScriptSpec(**STYLES["playground"].script(robots) | {"command": []})
    traced = record_script(script, RobotSpec(task="manipulation"), print)
    findings = declared("playground", term(6, scale=2)).compare(traced)
    assert [gap["subject"] for gap in facts(findings, "not-compared")] == [
        *("the term command", "the agent")
    ]


def test_old_sensors_a_pausing_clock_and_a_later_start_are_harmless(declared, recording):
    findings = declared("humanoid_gym", term(3, pauses=True)).compare(recording("humanoid_gym"))
    assert {
        found["key"].removeprefix("env.robot.") for found in facts(findings, "harmless-difference")
    } == {
        *(
            "observation[0].stale",
            "observation[1].stale",
            "observation[3].pauses",
            "start.physics_steps",
        )
    }


def test_a_term_that_no_adapter_expresses_differs(declared, recording):
    findings = declared("playground").compare(recording("estimator"))
    assert [key for key, _ in mistakes(findings)] == ["observation[0]"]


def test_another_robot_is_one_difference(declared, recording):
    assert [key for key, _ in mistakes(declared("hand").compare(recording("playground")))] == [
        "scene"
    ]


def test_another_checkpoint_is_named(declared, recording, robots, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(STYLES["playground"].policy(robots))
    weights = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    changed = onnx.numpy_helper.to_array(weights) * np.float32(1.02)
    weights.CopyFrom(onnx.numpy_helper.from_array(changed, weights.name))
    onnx.save(model, tmp_path / "other.onnx")
    findings = declared("playground", agent=tmp_path / "other.onnx").compare(
        recording("playground")
    )
    assert [key for key, _ in mistakes(findings)] == ["agent"]


def log_fields(trace, first=37):
    """Returns what a deployment of the G1 would log from some step on, computed by plain NumPy."""
    qpos, qvel = trace.at_calls["qpos"], trace.at_calls["qvel"]
    targets = np.tile([-0.1, 0, 0, 0.3, -0.2, 0], 2) + 0.25 * trace.actions
    kp, kd = np.tile([100, 100, 100, 150, 40, 40], 2), np.tile([2, 2, 2, 4, 2, 2], 2)
    fields = {
        "time": trace.at_calls["time"].reshape(-1, 1),
        "q": qpos[:, 7:],
        "dq": qvel[:, 6:],
        "quat": qpos[:, 3:7],
        "gyro": qvel[:, 3:6],
        "cmd": trace.commands,
        "obs": trace.networks[0].inputs["0"][:, 0],
        "action": trace.actions,
        "target": targets,
        "tau": kp * (targets - qpos[:, 7:]) - kd * qvel[:, 6:],
    }
    return {name: values[first:] for name, values in fields.items()}


def write_csv(path, fields, digits="%g", delimiter=","):
    labels = {"time": [""], "quat": ["_w", "_x", "_y", "_z"]}
    header = [
        name + label
        for name, values in fields.items()
        for label in labels.get(name, [f"_{column}" for column in range(values.shape[1])])
    ]
    table = np.hstack(list(fields.values()))
    np.savetxt(path, table, digits, delimiter, header=delimiter.join(header), comments="")
    return path


@pytest.fixture(scope="module")
def fields(recording):
    return log_fields(recording("legged_gym").traces[0])


def against_log(robot, path):
    return robot.compare(record_log(path, robot.robot.robot))


@pytest.mark.parametrize("digits", ["%g", "%.3f"])
def test_a_correct_file_agrees_with_a_log(digits, declared, fields, robots, tmp_path):
    robot = declared("legged_gym", agent=STYLES["legged_gym"].policy(robots))
    findings = against_log(robot, write_csv(tmp_path / "log.csv", fields, digits))
    assert [finding.detail for finding in findings if finding.notice] == []


@pytest.mark.parametrize("names", SEEN_IN_A_LOG, ids=", ".join)
def test_a_log_with_four_decimals_names_each_mistake(names, declared, fields, tmp_path):
    changes, expected = plant(names)
    log = write_csv(tmp_path / "log.csv", fields, "%.4f")
    found = unnumbered(mistakes(against_log(declared("legged_gym", *changes), log)))
    # So few digits show what a term is like, but not that it is exactly that.
    vaguer = {
        "{term: joint_velocities, scale: 0.05}": "12 values like joint_velocities",
        "gravity": "3 values like gravity",
    }
    assert found == [(key, vaguer.get(value, value)) for key, value in expected]


@pytest.mark.parametrize(
    ("mistake", "lacks"),
    [
        ("joints", ("target", "tau")),
        ("joints with lists", ("target", "tau")),
        ("pose", ("target", "tau")),
        ("action scale", ("tau",)),
        ("kd", ("target",)),
        ("joints", ("target",)),
    ],
)
def test_a_smaller_log_names_a_mistake(mistake, lacks, declared, fields, tmp_path):
    change, *expected = G1_MISTAKES[mistake]
    np.savez(tmp_path / "log.npz", **{name: fields[name] for name in fields.keys() - lacks})
    assert mistakes(against_log(declared("legged_gym", change), tmp_path / "log.npz")) == [
        (*expected,)
    ]


def test_what_a_log_lacks_or_never_varies_is_not_called_equal(declared, fields, tmp_path):
    kept = {
        name: values[: 20 + 3]
        for name, values in fields.items()
        if name not in ("time", "gyro", "tau")
    }
    kept = {name: values[3:] for name, values in kept.items()}
    np.savez(tmp_path / "log.npz", **kept)
    findings = against_log(declared("legged_gym"), tmp_path / "log.npz")
    assert mistakes(findings) == []
    assert {gap["subject"] for gap in facts(findings, "not-compared")} == {
        *(
            "the rate of control",
            "kp and kd",
            "the term angular_velocity",
            "the term command",
            "the agent",
        )
    }


def test_a_term_that_is_only_close_to_a_logs_is_not_called_equal(declared, fields, tmp_path):
    earlier = 0.9 * fields["gyro"] + 0.1 * np.roll(fields["gyro"], 1, axis=0)
    np.savez(tmp_path / "log.npz", **fields | {"gyro": earlier})
    findings = against_log(declared("legged_gym"), tmp_path / "log.npz")
    gaps = [gap["subject"] for gap in facts(findings, "not-compared")]
    assert (mistakes(findings), gaps) == ([], ["the term angular_velocity", "the agent"])


def test_a_log_written_before_the_policys_call_is_refused(declared, fields, tmp_path):
    np.savez(tmp_path / "log.npz", **fields | {"action": fields["obs"][:, 33:45]})
    with pytest.raises(SetupError, match="after the policy's call"):
        against_log(declared("legged_gym"), tmp_path / "log.npz")


def test_a_log_shows_the_layout_of_a_history_under_a_fixed_command(declared, fields, tmp_path):
    frames = fields["obs"].copy()
    frames[:, 6:9] = [1, 0, 0]
    ages = [frames[age : len(frames) - 2 + age] for age in range(3)]
    by_terms = [old[:, a:b] for a, b in pairwise([0, 3, 6, 9, 21, 33, 45, 47]) for old in ages]
    log = {name: values[2:] for name, values in fields.items()} | {"obs": np.hstack(by_terms)}
    np.savez(tmp_path / "log.npz", **log | {"cmd": np.tile([0.5, 0, 0], (len(log["obs"]), 1))})
    findings = against_log(declared("legged_gym", keys(history=3)), tmp_path / "log.npz")
    assert mistakes(findings) == [("history", "each term apart")]


def test_a_log_as_people_save_it_reads_the_same(declared, fields, tmp_path):
    robot = declared("legged_gym").robot.robot
    clean = record_log(write_csv(tmp_path / "clean.csv", fields), robot).traces[0]
    # A motor loop at twice the policy's rate, with the time in milliseconds.
    doubled = {name: np.repeat(values, 2, axis=0) for name, values in fields.items()}
    doubled["time"] = 1_000 * doubled["time"] + np.arange(len(doubled["time"]))[:, None] % 2 * 10
    header, *lines = (
        write_csv(tmp_path / "log.csv", doubled, delimiter=";").read_text().splitlines()
    )
    for number, name in reversed(list(enumerate(G1_BY_LEG))):
        header = header.replace(f";q_{number};", f";Joint Pos {name} (rad);")
    lines = [f"{line.replace('.', ',')};walking" for line in lines[:-2]]
    text = "\r\n".join(["G1, run 7", "", f"{header};mode", *lines, lines[0][:40]])
    (tmp_path / "log.csv").write_text(text, "utf-8-sig")
    saved = record_log(tmp_path / "log.csv", robot)
    assert np.array_equal(saved.traces[0].at_calls["qpos"], clean.at_calls["qpos"])
    assert np.array_equal(saved.traces[0].actions, clean.actions)
    assert np.diff(saved.times) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("obs_3,", "spare,", "obs_3"),
        ("action_", "output_", "no `action`"),
        ("quat_w", "spare", "quat_w"),
        ("q_11,dq_0", "q_10,dq_0", "twice"),
        ("\n0.8,", "\nnan,", "Line 4"),
    ],
)
def test_a_damaged_log_is_refused(old, new, message, declared, fields, tmp_path):
    log = write_csv(tmp_path / "log.csv", fields)
    log.write_text(log.read_text().replace(old, new))
    with pytest.raises(SetupError, match=message):
        record_log(log, declared("legged_gym").robot.robot)


def test_the_command_fails_on_a_mistake(cli, robots, tmp_path):
    style = STYLES["playground"]
    robot = style.adapter(robots) | {"action_scale": 0.25}
    drop(2)(robot)
    file = tmp_path / "go1.yaml"
    file.write_text(
        json.dumps({"env": {"name": "robot", "robot": robot}, "agent": str(style.policy(robots))})
    )
    arguments = ["check", file, "--against", style.file, "--json"]
    assert "--trust-code" in cli(*arguments, "--", *style.args(robots), status=2).json["error"]
    result = cli(*arguments, "--trust-code", "--", *style.args(robots), status=2)
    found = [
        (d["key"], d["file"], d["script"]) for d in result.json["differences"] if not d["harmless"]
    ]
    assert not result.json["passed"]
    assert [difference[0] for difference in found] == [
        "env.robot.action_scale",
        "env.robot.observation",
    ]
    assert found[0][1:] == ("0.25", "0.5")
