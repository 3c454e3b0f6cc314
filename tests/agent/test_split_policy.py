"""Go1's real policy, split into an encoder of a history and an actor, walks as it does whole."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.runtime.yaml_files import read_yaml
from tests.agent.pipelines import write_graph
from tests.support.services import rollout

EXAMPLE = Path(__file__).parents[2] / "examples/robots/playground_go1.yaml"
SENSED, HISTORY = 45, 4


def split(whole, folder):
    """The encoder is the first layer's sum over the newest frame. The actor adds the command's."""
    graph = onnx.load(whole).graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    centre, scale, first = graph.node[:3]
    matrix = weights[scale.input[1]].reshape(-1, 1) * weights[first.input[1]]
    bias = weights[first.input[2]] - weights[centre.input[1]].ravel() @ matrix
    width = len(bias)
    nodes = [
        ("Gather", ["past", "newest"], "frame", {"axis": 2}),
        ("MatMul", ["frame", "matrix"], "sums", {}),
    ]
    constants = {"newest": HISTORY - 1, "matrix": matrix[:SENSED]}
    shapes = {"past": [1, SENSED, HISTORY]}, {"sums": [1, width]}
    write_graph(folder / "encoder.onnx", nodes, *shapes, constants)

    actor = onnx.load(whole)
    joined = np.vstack([np.eye(width, dtype="f4"), matrix[SENSED:]])
    actor.graph.initializer.extend(map(numpy_helper.from_array, (joined, bias), ("joined", "bias")))
    del actor.graph.node[:2]
    actor.graph.node[0].input[:] = ["obs", "joined", "bias"]
    actor.graph.input[0].type.tensor_type.shape.dim[1].dim_value = len(joined)
    onnx.save(actor, folder / "actor.onnx")


@pytest.mark.slow
def test_a_split_policy_walks_as_the_whole_one(prepare, local, third_party, tmp_path):
    folder = third_party.parent / "robots/playground_go1"
    split(folder / "policy.onnx", tmp_path)
    robot = read_yaml(EXAMPLE)["env"]["robot"]
    robot |= {"scene": str(folder / "scene.xml"), "assets": None, "command": {"forward": 0.6}}
    *sensed, command = terms = robot.pop("observation")
    groups = {"history": {"terms": sensed, "history": HISTORY}, "command": [command]}
    pipeline = {
        "source": tmp_path / "actor.onnx",
        "encoders": {"latent": tmp_path / "encoder.onnx"},
        "inputs": ["latent", "command"],
    }

    def walk(keys, agent, episodes=1):
        made = prepare(env={"name": "robot", "robot": robot | keys}, agent=agent, horizon=150)
        assert not made.cautions
        cases = Cases.of(np.zeros((episodes, 1)))
        return rollout(local, made.spec.env, made.spec.agent, cases, trajectories="all")

    whole = walk({"observation": terms}, folder / "policy.onnx")
    alone, together = (walk({"observation_groups": groups}, pipeline, count) for count in (1, 5))
    assert alone.steps.tolist() == [150]
    assert alone.returns == pytest.approx(whole.returns, abs=0.02)
    actions = alone.trajectories.actions
    # Contacts amplify rounding within a second, so each step is compared on its own state.
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    due = [session.run(None, {"obs": seen[None]})[0][0] for seen in alone.trajectories.states[:-1]]
    np.testing.assert_allclose(actions[1:], due, atol=1e-4)
    np.testing.assert_array_equal(together.trajectories.actions[-len(actions) :], actions)
