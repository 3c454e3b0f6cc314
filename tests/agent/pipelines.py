"""A small robot whose policies have several inputs, and networks to give it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.bundle import Bundle, validate_upload
from policyfuzz_services.domain.services import PolicyStart
from tests.agent.test_onnx_metadata import ROBOT, SCENE

TERMS = ["gravity", "joint_velocities"]
GROUPS = {"obs": TERMS, "history": {"terms": TERMS, "history": 3}}
EPISODES = 3


def with_robot(prepare, folder, keys, **agent):
    (scene := folder / "scene.xml").write_text(SCENE)
    adapter = {key: value for key, value in ROBOT.items() if key != "observation"}
    env = {"name": "robot", "robot": {"scene": str(scene), **adapter, **keys}}
    return prepare(env=env, agent=agent, trust_code=True)


def stored_bundle(made):
    return Bundle.from_bytes(made.services.metrics.get_policy(made.spec.agent.policy))


def assert_acts_as(made, new_episode, steps=2, on_server=True):
    """`new_episode()` returns a function of one episode's observations, as keyword arguments."""
    if on_server:
        validate_upload(stored_bundle(made).to_bytes())
    spaces, rng = made.services.simulation.describe(made.spec.env).spaces, np.random.default_rng(1)
    start = PolicyStart(policy=made.spec.agent, spaces=spaces, seeds=np.zeros(EPISODES, np.uint64))
    session, plain = made.services.agent.open(start), [new_episode() for _ in range(EPISODES)]
    for step in range(steps):
        rows = np.arange(EPISODES)[:: 1 + step % 2]
        seen = {s.name: rng.normal(size=(len(rows), *s.shape)) for s in spaces.observations}
        # A single value is taken for a time index.
        seen = {k: rng.integers(8, size=v.shape) if v[0].size == 1 else v for k, v in seen.items()}
        seen = {name: batch.astype("f4") for name, batch in seen.items()}
        due = [plain[row](**{k: seen[k][i] for k in seen}) for i, row in enumerate(rows)]
        np.testing.assert_allclose(session.act(rows, seen), np.reshape(due, (-1, 2)), atol=1e-4)


def write_graph(file, nodes, inputs, outputs, weights, opset=17):
    """An input whose name has "index" in it is an integer."""

    def declared(shapes):
        kinds = {True: onnx.TensorProto.INT64, False: onnx.TensorProto.FLOAT}
        return [helper.make_tensor_value_info(n, kinds["index" in n], s) for n, s in shapes.items()]

    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    nodes = [helper.make_node(kind, given, [made], **keys) for kind, given, made, keys in nodes]
    graph = helper.make_graph(nodes, "network", declared(inputs), declared(outputs), tensors)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    return file


def write_layer(file, inputs, outputs=None, size=None, opset=17):
    """Each output is the flat inputs, joined, times weights. Returns that function of arrays."""
    outputs = outputs or {"actions": 2}
    size = size or sum(np.prod([axis or 1 for axis in shape]) for shape in inputs.values())
    rng = np.random.default_rng(list(file.name.encode()))
    weights = {f"{n} weights": rng.normal(size=(size, w)).astype("f4") for n, w in outputs.items()}
    nodes = [("Reshape", [name, "row"], f"flat {name}", {}) for name in inputs]
    nodes.append(("Concat", [f"flat {name}" for name in inputs], "all", {"axis": 1}))
    nodes += [("MatMul", ["all", f"{name} weights"], name, {}) for name in outputs]
    shapes = {name: [1, width] for name, width in outputs.items()}
    write_graph(file, nodes, inputs, shapes, weights | {"row": [1, -1]}, opset)

    def layer(*parts, output=None):
        flat = np.concatenate([np.ravel(part) for part in parts])
        return flat @ weights[f"{output or next(iter(outputs))} weights"]

    return layer
