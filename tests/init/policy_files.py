"""Small ONNX files in the shapes that mjlab, BeyondMimic and holosoma export."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def write_policy(file, size, actions, metadata=(), tables=(), wraps=False, deviations=None):
    """Writes a linear policy, which also looks up the `tables` by `time_step` if there are any."""

    def value(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, *shape])

    weights, seen, nodes = {"weights": np.zeros((size, actions), "f4")}, "obs", []
    if deviations is not None:
        weights |= {"mean": np.zeros(size, "f4"), "deviations": np.full(size, deviations, "f4")}
        nodes.append(helper.make_node("Sub", ["obs", "mean"], ["centred"]))
        nodes.append(helper.make_node("Div", ["centred", "deviations"], [seen := "normalised"]))
    nodes.append(helper.make_node("MatMul", [seen, "weights"], ["actions"]))
    inputs, outputs = [value("obs", [size])], [value("actions", [actions])]
    if tables:
        inputs.append(value("time_step", [1]))
        length = len(tables["joint_pos"])
        weights |= {"end": np.array(length - (not wraps)), "axis": np.array([1])}
        nodes.append(helper.make_node("Cast", ["time_step"], ["whole"], to=onnx.TensorProto.INT64))
        nodes.append(helper.make_node("Squeeze", ["whole", "axis"], ["step"]))
        nodes.append(helper.make_node("Mod" if wraps else "Min", ["step", "end"], ["frame"]))
        for name, table in tables.items():
            weights[f"all {name}"] = table.astype("f4")
            nodes.append(helper.make_node("Gather", [f"all {name}", "frame"], [name]))
            outputs.append(value(name, table.shape[1:]))
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "policy", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, dict(metadata))
    onnx.save(model, file)
    return file


def swaying(pose, frames, fps=50):
    """Returns BeyondMimic's arrays of a base that drifts and turns while the joints swing."""
    times = np.arange(frames)[:, None] / fps
    angles = pose + 0.3 * np.sin(5 * times + np.arange(len(pose)))
    half_yaw, zeros = 0.1 + 0.05 * times, np.zeros_like(times)
    return {
        "joint_pos": angles,
        "joint_vel": np.gradient(angles, 1 / fps, axis=0),
        "body_pos_w": np.hstack([0.1 * np.sin(times), zeros, zeros + 0.3])[:, None],
        "body_quat_w": np.hstack([np.cos(half_yaw), zeros, zeros, np.sin(half_yaw)])[:, None],
    }
