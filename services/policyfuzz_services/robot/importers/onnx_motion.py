"""Tabulates the reference motion that the graph of a tracking policy returns beside its action."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.errors import LimitError, SetupError, describe
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT

# Those of BeyondMimic and mjlab, and then holosoma's.
_OUTPUTS = (
    *("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w"),
    *("ref_pos_xyz", "ref_quat_xyzw"),
)
_LEAST_AGREEMENT, _ROUNDING = 0.95, 0.03


def holds_motion(graph: onnx.GraphProto) -> bool:
    """Whether a graph returns the joints' angles of a reference for a `time_step`."""
    takes_time = any(value.name == TIME_INPUT for value in graph.input)
    return takes_time and any(value.name == "joint_pos" for value in graph.output)


def tabulate_motion(model: onnx.ModelProto, names: tuple[str, ...] = _OUTPUTS) -> Arrays:
    """Returns those of the named outputs that the graph has, with a row for each frame.

    The length is that of the tables which the graph looks up. Its outputs cannot tell it, since a
    motion may repeat a frame, end standing still, or start again after its end.
    """
    graph = model.graph
    if not holds_motion(graph):
        return {}
    outputs = [value for value in graph.output if value.name in names]
    needed, nodes = {value.name for value in outputs}, list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    shapes = {tensor.name: tensor.dims for tensor in weights}
    shapes |= {n.output[0]: n.attribute[0].t.dims for n in nodes if n.op_type == "Constant"}
    inputs = [value for value in graph.input if value.name in needed - shapes.keys()]
    tables = [list(shapes.get(node.input[0], [])) for node in nodes if node.op_type == "Gather"]
    lengths = {shape[0] for shape in tables if len(shape) > 1}
    if len(lengths) != 1 or [value.name for value in inputs] != [TIME_INPUT]:
        raise SetupError(
            f"Its motion is not one table that {TIME_INPUT} alone looks up; name an .npz or a CSV "
            "as robot.motion.file, or with init's --motion."
        )
    if (length := lengths.pop()) > limits.MOTION_FRAMES:
        raise LimitError(
            f"Its motion has {length:,} frames; the limit is {limits.MOTION_FRAMES:,}."
        )
    part = helper.make_graph(nodes, "motion", inputs, outputs, weights)
    pruned = helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)
    return _run_each_step(pruned, length)


def frame_rate(arrays: Arrays) -> float | None:
    """Returns the frames a second at which a motion's angles change at its own velocities.

    It is None if the motion has no velocities, stands still, or has velocities that do not fit.
    """
    angles, velocities = arrays.get("joint_pos"), arrays.get("joint_vel")
    if angles is None or velocities is None or angles.shape != velocities.shape:
        return None
    changes, speeds = (angles[2:] - angles[:-2]).ravel() / 2, velocities[1:-1].ravel()
    changes, speeds = changes.astype(np.float64), speeds.astype(np.float64)
    product = changes @ speeds
    if not product > _LEAST_AGREEMENT * np.linalg.norm(changes) * np.linalg.norm(speeds):
        return None
    rate = float(product / (changes @ changes))
    # Velocities may be forward differences, or smoothed, which is a few percent off.
    usual = 5 * round(rate / 5)
    return float(usual if abs(rate - usual) < _ROUNDING * rate else f"{rate:.3g}")


def _run_each_step(model: onnx.ModelProto, length: int) -> Arrays:
    """Returns the outputs of a graph whose only input is the step, for each of so many steps."""
    declared = model.graph.input[0].type.tensor_type
    shape = [dim.dim_value or 1 for dim in declared.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        frames = [session.run(None, {TIME_INPUT: np.full(shape, i, dtype)}) for i in range(length)]
    # ONNX Runtime's errors have no common base.
    except Exception as error:
        raise SetupError(f"Its motion cannot be computed ({describe(error):.200}).") from error
    arrays = {}
    for output, values in zip(model.graph.output, zip(*frames, strict=True), strict=True):
        axes = 2 if output.name.startswith("body") else 1
        arrays[output.name] = np.reshape(values, (length, *values[0].shape[-axes:]))
    return arrays
