"""Makes an ONNX graph a stage of a pipeline: feeds its inputs, and gives it a batch axis."""

from pathlib import Path

import numpy as np
import onnx

from policyfuzz_services.agent.conversion import onnx_ports
from policyfuzz_services.agent.conversion.formats import refuse_on_error
from policyfuzz_services.agent.conversion.input_layouts import (
    fit_declared_shape,
    join_parts,
    stated_history_axis,
)
from policyfuzz_services.agent.conversion.onnx_batching import batch_inputs
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure, Shape
from policyfuzz_services.agent.conversion.onnx_pruning import prune
from policyfuzz_services.agent.conversion.pipeline_builder import (
    Assignment,
    ConvertedStage,
    PipelineBuilder,
    history_axis_error,
)
from policyfuzz_services.agent.conversion.policy_source import EncoderSource
from policyfuzz_services.agent.graph import Graph, RowByRowNetwork
from policyfuzz_services.agent.pipeline import ONLY_INPUT, Feed, InputPart, Stage
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces


def convert_onnx_encoder(
    path: Path, model: onnx.ModelProto, encoder: EncoderSource, builder: PipelineBuilder
) -> ConvertedStage:
    """Converts the graph of an encoder, whose output must be named unless it has only one."""
    graph, stated, output = GraphStructure(model.graph), encoder.onnx or Ports(), encoder.output
    if isinstance(output, int):
        output = dict(enumerate(graph.outputs)).get(output, str(output))
    stated = with_stated_inputs(stated.replace(action=output or stated.action), encoder.inputs)
    ports = onnx_ports.find_state(graph, stated, lambda: feeding_spaces(builder), path)
    outputs = [name for name in graph.outputs if name not in ports.state.values()]
    if not ports.action and len(outputs) != 1:
        raise SetupError(
            f"{path.name} has the outputs {', '.join(graph.outputs):.300}; name the one that "
            "goes to the actor as the encoder's `output`."
        )
    ports = ports.replace(action=ports.action or outputs[0])
    return convert_onnx_stage(path, model, ports, encoder.inputs, builder)


def convert_onnx_stage(
    path: Path, model: onnx.ModelProto, ports: Ports, stated: Assignment, builder: PipelineBuilder
) -> ConvertedStage:
    """Converts a graph whose output and recurrent state are known. `model` is pruned in place."""
    unpruned = GraphStructure(model.graph).inputs
    prune(model.graph, [str(ports.action), *ports.state.values()])
    declared = GraphStructure(model.graph).inputs
    stated = {name: [InputPart(name=key)] for name, key in ports.inputs.items()} | stated
    stated = {name: stated[name] for name in stated if name in declared or name not in unpruned}
    ports = Ports(
        action=ports.action,
        state={name: output for name, output in ports.state.items() if name in declared},
        constants={name: value for name, value in ports.constants.items() if name in declared},
    )
    labels = {name: _label(name, declared[name]) for name in ports.observation_inputs(declared)}
    if not labels:
        raise SetupError(f"The output {ports.action} of {path.name} depends on no observation.")

    def fits(name: str, parts: list[InputPart]) -> list[tuple[Array, tuple[int, ...]]]:
        """Returns the orders and shapes in which the parts fit an input."""
        vector = join_parts(parts, builder.vectors)
        return fit_declared_shape(vector, stated_history_axis(parts), declared[name])

    assignment = builder.assign(
        path, labels, stated, lambda choice: all(fits(*pair) for pair in choice.items())
    )
    feeds, orders = {}, {}
    for name, parts in assignment.items():
        if not (fitting := fits(name, parts)):
            given = " and ".join(part.name for part in parts)
            size = join_parts(parts, builder.vectors)
            problem = f"{path.name} takes {labels[name]}, which {given} ({size}) does not fit"
            raise builder.misfit_error(problem, list(labels))
        if len(fitting) > 1:
            raise history_axis_error(path, name, parts)
        orders[name], shape = fitting[0]
        feeds[name] = Feed(parts=parts, shape=shape)

    shapes, original = {name: feed.shape for name, feed in feeds.items()}, model.SerializeToString()
    with refuse_on_error(f"{path.name} does not run on inputs of the shapes {shapes}"):
        network = RowByRowNetwork(Graph(original), ports, str(ports.action), shapes, 1)
        output = network(np.arange(1), {name: np.zeros((1, *shapes[name])) for name in shapes})
    batched = batch_inputs(model, ports, shapes)
    # A batched graph has its states under the bundle's own names.
    stored_ports = ports.replace(state={}) if batched else ports
    stage = Stage(feeds=feeds, ports=stored_ports, is_batched=bool(batched))
    return ConvertedStage(stage, batched or original, orders, output.size)


def needs_pipeline(graph: GraphStructure, ports: Ports, builder: PipelineBuilder) -> bool:
    """Whether a graph cannot take one plain observation as it is.

    Its only input may have axes for a history that comes flat. A robot's may also have more inputs,
    and the pipeline then says what they lack.
    """
    inputs = ports.observation_inputs(graph.inputs)
    if len(inputs) != 1:
        return builder.is_robot and any(ports.inputs.get(n, n) != OBSERVATION for n in inputs)
    if len(declared := graph.inputs[inputs[0]]) < 2:
        return False
    # The environment is described only if the input's shape leaves the question open.
    if (len(declared) == 2 and (declared[0] or 1) == 1) or not (history := builder.plain_history):
        return False
    fitting = fit_declared_shape(history, None, declared)
    return declared[-1] not in (None, history.size) and any(len(s) > 1 for _, s in fitting)


def with_stated_inputs(ports: Ports, inputs: Assignment) -> Ports:
    """Returns the ports with the stated inputs marked, so that none is taken for a state."""
    named = {name: parts[0].name for name, parts in inputs.items() if name != ONLY_INPUT}
    return ports.replace(inputs=ports.inputs | named)


def feeding_spaces(builder: PipelineBuilder) -> Spaces:
    """Returns the environment's spaces with the encoders' outputs among the observations."""
    spaces = builder.spaces
    like = spaces.observations[0]
    specs = [like.replace(name=name, shape=each.shape) for name, each in builder.vectors.items()]
    return spaces.replace(observations=specs)


def _label(name: str, shape: Shape) -> str:
    """Returns an input's name and shape for a message."""
    return f"{name} [{', '.join(str(size or 'any') for size in shape)}]"
