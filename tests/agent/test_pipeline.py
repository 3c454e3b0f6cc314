"""ONNX policies with several inputs or with encoders, against plain NumPy."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

from policyfuzz_services.agent.bundle import validate_upload
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.pipeline import network_key
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from tests.agent.pipelines import (
    GROUPS,
    TERMS,
    assert_acts_as,
    stored_bundle,
    with_robot,
    write_graph,
    write_layer,
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "actor.onnx"


@pytest.fixture
def robot(prepare, tmp_path, file):
    def prepared(groups=GROUPS, keys=None, **agent):
        keys = keys or {"observation_groups": groups}
        return with_robot(prepare, tmp_path, keys, source=file, **agent)

    return prepared


@pytest.mark.parametrize(
    ("shape", "arranged"),
    [
        ([1, 15], np.ravel),
        ([15], np.ravel),
        ([None, 3, 5], np.ravel),
        ([3, 1, 5], np.ravel),
        ([1, None, 5], np.ravel),
        ([1, 5, 3], np.transpose),
    ],
)
def test_inputs_are_matched_by_size_with_the_history_on_any_axis(robot, file, shape, arranged):
    layer = write_layer(file, {"x": shape, "y": [1, 5]}, size=20)
    made = robot()
    assert not made.cautions
    assert_acts_as(made, lambda: lambda obs, history: layer(arranged(history), obs))
    assert stored_bundle(made).description.pipeline.stages[0].is_batched


def test_inputs_of_one_size_are_matched_only_by_name(robot, file):
    groups = {"up": ["gravity"], "spin": ["angular_velocity"]}
    layer = write_layer(file, {"spin": [1, 3], "up": [1, 3]})
    assert_acts_as(robot(groups), lambda: lambda up, spin: layer(spin, up))
    layer = write_layer(file, {"a": [1, 3], "b": [1, 3]})
    with pytest.raises(SetupError, match=re.escape("inputs: {a: NAME, b: NAME}")):
        robot(groups)
    for keys in ({"inputs": {"a": "spin"}}, {"onnx": {"inputs": {"a": "spin", "b": "up"}}}):
        assert_acts_as(robot(groups, **keys), lambda: lambda up, spin: layer(spin, up))


@pytest.mark.parametrize(("axis", "arranged"), [("first", np.ravel), ("last", np.transpose)])
def test_a_square_history_needs_its_axis_stated(robot, file, axis, arranged):
    groups, layer = {"past": {"terms": TERMS, "history": 5}}, write_layer(file, {"x": [1, 5, 5]})
    with pytest.raises(SetupError, match="history_axis"):
        robot(groups)
    made = robot(groups, inputs={"name": "past", "history_axis": axis})
    assert_acts_as(made, lambda: lambda past: layer(arranged(past)))


def test_one_input_with_a_history_axis_takes_a_plain_observation(robot, file):
    layer = write_layer(file, {"x": [1, 5, 3]})
    made = robot(keys={"observation": TERMS, "history": 3})
    assert_acts_as(made, lambda: lambda observation: layer(observation.reshape(3, 5).T))

    def by_frame(observation):
        return layer(np.hstack([observation[:9].reshape(3, 3), observation[9:].reshape(3, 2)]).T)

    made = robot(keys={"observation": [{"term": term, "history": 3} for term in TERMS]})
    assert_acts_as(made, lambda: by_frame)


def test_joined_histories_share_their_axis(robot, file):
    groups = {name: {"terms": [name], "history": 4} for name in TERMS}
    layer = write_layer(file, {"x": [1, 4, 5]})
    made = robot(groups, inputs=TERMS)
    assert_acts_as(made, lambda: lambda **seen: layer(np.hstack([seen[name] for name in TERMS])))
    groups["gravity"]["history"], groups["joint_velocities"]["history"] = 2, 7
    with pytest.raises(SetupError, match="does not fit"):
        robot(groups, inputs=TERMS)


def test_the_age_of_a_term_decides_what_a_second_input_takes(robot, file):
    layer = write_layer(file, {"obs": [1, 5], "past": [1, 2, 5]})
    older = [{"term": term, "age": 1, "history": 2} for term in TERMS]
    made = robot(keys={"observation": TERMS + older})

    def plain(observation):
        newest, gravity, velocities = np.split(observation, [5, 11])
        return layer(newest, np.hstack([gravity.reshape(2, 3), velocities.reshape(2, 2)]))

    assert_acts_as(made, lambda: plain)
    delayed = ["gravity", {"term": "joint_velocities", "age": 1}]
    made = robot(keys={"observation": delayed, "history": 3})
    assert_acts_as(made, lambda: lambda observation: layer(observation[10:], observation[:10]))


@pytest.mark.parametrize("shape", [[1], []])
def test_an_integer_index_and_a_state_go_beside_the_observation(robot, file, shape):
    rng = np.random.default_rng(0)
    table, weights = (rng.normal(size=(rows, 2)).astype("f4") for rows in (8, 5))
    nodes = [
        ("MatMul", ["obs", "weights"], "seen", {}),
        ("Add", ["seen", "h_in"], "h_out", {}),
        ("Gather", ["table", "index"], "row", {}),
        ("Add", ["h_out", "row"], "actions", {}),
    ]
    inputs, outputs = {"obs": [1, 5], "h_in": [1, 2], "index": shape}, ["h_out", "actions"]
    write_graph(
        file, nodes, inputs, dict.fromkeys(outputs, (1, 2)), {"table": table, "weights": weights}
    )

    def new_episode():
        state = np.zeros(2)

        def plain(obs, clock):
            state[:] += obs @ weights
            return state + table[int(clock[0])]

        return plain

    assert_acts_as(robot({"obs": TERMS, "clock": [0]}), new_episode, steps=4)


def test_a_graph_that_reads_only_its_first_row_is_not_batched(robot, file):
    weights = np.random.default_rng(0).normal(size=(5, 2)).astype("f4")
    nodes = [
        ("MatMul", ["obs", "weights"], "seen", {}),
        ("Gather", ["clock", "zero"], "first", {}),
        ("Mul", ["seen", "first"], "actions", {}),
    ]
    inputs = {"obs": [1, 5], "clock": [1, 1]}
    write_graph(file, nodes, inputs, {"actions": [1, 2]}, {"weights": weights, "zero": 0})
    made = robot({"obs": TERMS, "clock": [0]})
    assert_acts_as(made, lambda: lambda obs, clock: obs @ weights * clock)


def test_an_encoder_s_output_goes_where_the_inputs_say(robot, file, tmp_path):
    encoder = write_layer(encoder_file := tmp_path / "e.onnx", {"x": [15]}, {"z": 6}, opset=11)
    encoders, actor = {"latent": encoder_file}, write_layer(file, {"x": [1, 11]})
    with pytest.raises(SetupError, match=r"latent \(6\).*inputs: \[NAME, NAME\]"):
        robot(encoders=encoders)
    made = robot(encoders=encoders, inputs=["latent", "obs"])
    assert not made.cautions
    assert_acts_as(made, lambda: lambda obs, history: actor(encoder(history), obs))

    def plain(obs, history):
        speed, latent = np.split(encoder(history), [2])
        return actor(obs, 3 * speed.clip(-1, 1), latent / np.linalg.norm(latent))

    speed = {"name": "latent", "stop": 2, "clip": 1, "scale": 3}
    inputs = ["obs", speed, {"name": "latent", "start": 2, "normalise": True}]
    assert_acts_as(robot(encoders=encoders, inputs=inputs), lambda: plain)

    actor = write_layer(file, {"z": [1, 6], "o": [1, 5]})
    made = robot(encoders=encoders)
    assert_acts_as(made, lambda: lambda obs, history: actor(encoder(history), obs))


def test_encoders_are_chained_and_their_outputs_chosen(robot, file, tmp_path):
    trunk = write_layer(tmp_path / "trunk.onnx", {"x": [1, 15]}, {"features": 7})
    heads = write_layer(tmp_path / "heads.onnx", {"x": [1, 7]}, {"mean": 4, "log_variance": 4})
    actor = write_layer(file, {"x": [1, 9]})

    def chained(**keys):
        encoders = {
            "trunk": tmp_path / "trunk.onnx",
            "z": {"source": tmp_path / "heads.onnx"} | keys,
        }
        return robot(encoders=encoders, inputs=["obs", "z"])

    with pytest.raises(SetupError, match=r"mean, log_variance.*`output`"):
        chained()
    for stated, output in (("mean", "mean"), (1, "log_variance")):
        head = partial(heads, output=output)
        assert_acts_as(
            chained(output=stated),
            lambda head=head: lambda obs, history: actor(obs, head(trunk(history))),
        )


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"inputs": ["obs", "histroy"]}, "did you mean 'history'"),
        ({"inputs": {"y": "obs"}}, "no input 'y'"),
        ({"inputs": ["obs", "history"]}, r"x \[1, 5\], which obs and history \(20\)"),
        ({"inputs": [{"name": "obs", "stop": 6}]}, "obs has 5 values"),
        ({"inputs": [{"name": "obs", "scale": [1, 2]}]}, "its scale has 2"),
        ({"inputs": [{"name": "obs", "history_axis": "last"}]}, "no history of frames"),
        ({"encoders": {"z": "ACTOR"}}, "No network takes the output of the encoder z"),
        ({"encoders": {"obs": "ACTOR"}}, "has an observation's name"),
        ({"encoders": {"z": "missing.onnx"}}, "There is no file"),
    ],
)
def test_a_mistake_in_the_keys_is_refused(robot, file, agent, message):
    write_layer(file, {"x": [1, 5]})
    encoders = {k: file if v == "ACTOR" else v for k, v in agent.get("encoders", {}).items()}
    with pytest.raises(SetupError, match=message):
        robot(**agent | {"encoders": encoders})


def test_inputs_that_a_plain_observation_cannot_fill_are_told_to_have_groups(robot, file):
    write_layer(file, {"a": [1, 5], "b": [1, 3]})
    with pytest.raises(SetupError, match=r"robot\.observation_groups"):
        robot(keys={"observation": TERMS})


def test_a_group_that_nothing_takes_blocks_the_gate(robot, file):
    write_layer(file, {"x": [1, 5]})
    assert robot().cautions == {"group-unused": "blocks-gate"}
    assert not robot(ignore=["history"]).cautions


def test_a_server_refuses_a_stage_with_weights_in_another_file(robot, file):
    write_layer(file, {"x": [1, 5]})
    bundle = stored_bundle(robot())
    model = onnx.load_from_string(bundle.graphs[0])
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    changed = {network_key(0): np.frombuffer(model.SerializeToString(), np.uint8)}
    for arrays, message in ((changed, "in another file"), ({}, "is damaged")):
        with pytest.raises(SetupError, match=message):
            validate_upload(replace(bundle, arrays=arrays).to_bytes())


def test_an_encoder_s_path_starts_at_the_campaign_file(tmp_path):
    text = "env: robot\nagent: {source: a.onnx, encoders: {z: nets/e.onnx}}"
    (campaign := tmp_path / "campaign.yaml").write_text(text)
    agent = Setup.of(campaign, {}, False).stated.agent
    assert agent.encoders["z"].source == str(tmp_path / "nets" / "e.onnx")


@pytest.mark.parametrize(
    ("source", "encoder"),
    [("b/body_100.jit", "b/encoder_100.jit"), ("a/body_800.jit", "a/encoder_800.jit")],
)
def test_another_checkpoint_needs_its_own_encoder(tmp_path, source, encoder):
    first = PolicySource(
        source=tmp_path / "a/body_100.jit", encoders={"z": tmp_path / "a/encoder_100.jit"}
    )
    for folder in "ab":
        (tmp_path / folder).mkdir()
    (tmp_path / "a/encoder_100.jit").touch()
    for other in (source, "a/other.jit"):
        with pytest.raises(SetupError, match="needs its own"):
            PolicySource(source=tmp_path / other).set_up_like(first)
    (tmp_path / encoder).touch()
    second = PolicySource(source=tmp_path / source).set_up_like(first)
    assert second.encoders["z"].source == str(tmp_path / encoder)
