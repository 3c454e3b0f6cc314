"""Adds to a policy's ONNX metadata what its graph shows: its motion, rate and input statistics."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.importers import onnx_motion
from policyfuzz_services.robot.importers.onnx_metadata import (
    MetadataEntry,
    RobotRecord,
    read_metadata,
)

# The output that shows the rate. It stands for that under a policy's `ignore`.
_RATE_KEY = "joint_vel"
# Every exporter steps its physics 200 times a second. Motion capture has other rates, and a motion
# that was not resampled from those is played at the policy's rate all the same.
_CONTROL_RATES = (25, 50, 100, 200)


def read_record(
    model: onnx.ModelProto, ignored: Collection[str] = (), defaults: Mapping[str, str] = {}
) -> RobotRecord:
    """Returns what an ONNX file records about a robot. `defaults` stand in for missing metadata."""
    metadata = {**defaults, **{entry.key: entry.value for entry in model.metadata_props}}
    record, graph = read_metadata(metadata, ignored), model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not inputs or not (record.describes_robot or onnx_motion.holds_motion(graph)):
        return record
    dims = inputs[0].type.tensor_type.shape.dim
    rate = None
    if _RATE_KEY not in ignored:
        # Whoever reads the motion itself reports what is wrong with it.
        with suppress(SetupError):
            motion = onnx_motion.tabulate_motion(model, ("joint_pos", _RATE_KEY))
            rate = onnx_motion.frame_rate(motion)
    if rate in _CONTROL_RATES and not record.step_seconds:
        record = replace(record, step_seconds=MetadataEntry(_RATE_KEY, 1 / rate))
    return replace(
        record,
        holds_motion=onnx_motion.holds_motion(graph),
        motion_rate=rate,
        input_size=int(np.prod([dim.dim_value for dim in list(dims)[len(dims) > 1 :]])),
        input_deviations=_input_deviations(graph, inputs[0].name),
    )


def _input_deviations(graph: onnx.GraphProto, name: str) -> list[float]:
    """Returns the standard deviations by which a graph first normalises an input, if it does."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    centred = {n.output[0] for n in graph.node if n.op_type == "Sub" and n.input[0] == name}
    for node in graph.node:
        if node.op_type == "Div" and node.input[0] in centred and node.input[1] in constants:
            return list(numpy_helper.to_array(constants[node.input[1]]).ravel().tolist())
    return []
