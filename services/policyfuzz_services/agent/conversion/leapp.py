"""Converts a LEAPP export, by joining its graphs into one with an action and recurrent state."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import refuse_on_error
from policyfuzz_services.agent.conversion.networks import read_networks
from policyfuzz_services.agent.conversion.onnx_file import load_model
from policyfuzz_services.agent.conversion.onnx_pruning import prune
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.importers.deployment_file import errors_naming
from policyfuzz_services.robot.importers.leapp_export import TARGET_KINDS, Export, Tensor
from policyfuzz_services.robot.values import name_stem, per_joint
from policyfuzz_services.runtime.yaml_files import read_yaml

_ACTION = "action"
_FLOAT = onnx.TensorProto.FLOAT


def read_leapp(
    path: Path, policy: PolicySource, target: TargetEnvironment | None
) -> tuple[Bundle, list[Notice]]:
    """Returns the bundle of the export that the YAML file `path` describes, and its notices.

    Its action is the joints' targets minus the robot's default pose, so that an action of 0, which
    a delay begins with, holds that pose.
    """
    document = read_yaml(path)
    with errors_naming(path):
        export = Export(path, document)
        model, state = _JoinedGraph(export).build(_target_offsets(export, target))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"{path.stem}.onnx")).write_bytes(model.SerializeToString())
        stated = policy.replace(onnx=Ports(action=_ACTION, state=state))
        return read_networks(file, stated, False, target, has_statistics=True)


def _target_offsets(export: Export, target: TargetEnvironment | None) -> Array:
    """Returns what the robot adds to each element of the action, and refuses another set-up."""
    robot = target.robot if target else None
    is_plain = robot and not (robot.action_offset or any(term.offset for term in robot.actions))
    if not (robot and is_plain and robot.default_pose and robot.joints):
        raise SetupError(
            "a LEAPP export needs a robot with `joints` and `default_pose`, and with no offsets; "
            "let `policyfuzz init` write the campaign file from it."
        )
    if list(map(name_stem, robot.joints)) != list(map(name_stem, export.joints)):
        raise SetupError(f"it drives {', '.join(export.joints):.400}; list those as robot.joints.")
    pose = per_joint(robot.default_pose, robot.joints, "default_pose", 0)
    kinds = [TARGET_KINDS[str(t.kind)] for t in export.targets.values() for _ in t.elements]
    return np.where(np.equal(kinds, "position"), pose, 0)


class _JoinedGraph:
    """Builds one graph from those of an export. Its inputs and outputs are rows of floats."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self._graph = helper.make_graph([], "leapp", [], [])

    def build(self, offsets: Array) -> tuple[onnx.ModelProto, dict[str, str]]:
        """Returns the model whose action is the targets minus `offsets`, and its state's ports."""
        export, graph, initial = self._export, self._graph, self._export.initial_states()
        models = {name: load_model(export.graph_file(name)) for name in export.nodes}
        opsets = {(o.domain, o.version) for model in models.values() for o in model.opset_import}
        if len(dict(opsets)) < len(opsets):
            raise SetupError("its graphs have different opsets; export them with the same method.")
        # A bundle's state starts at zero, so it holds the difference from the initial value.
        starts = {key: value.reshape(1, -1).astype(np.float32) for key, value in initial.items()}
        states = {key: f"feedback_{index}" for index, key in enumerate(export.states)}
        for name, model in models.items():
            for tensor in export.nodes[name].inputs:
                if (key := f"{name}/{tensor.name}") in export.links:
                    self._add("Identity", export.links[key], output=key)
                elif key in states:
                    self._feed(
                        key, self._add("Add", self._row(states[key], tensor), starts[key]), tensor
                    )
                else:
                    self._feed(key, self._row(export.input_name(key), tensor), tensor)
            inner = compose.add_prefix(model, f"{name}/").graph
            graph.node.extend(inner.node)
            graph.initializer.extend(inner.initializer)
        rows = [self._flat(key, tensor) for key, tensor in export.targets.items()]
        joined = self._add("Concat", *rows, axis=1)
        self._output(_ACTION, joined, offsets[None].astype(np.float32))
        for key, name in states.items():
            row = self._flat(export.feedback[key], export.states[key])
            self._output(f"next_{name}", row, starts[key])
        inputs = list(graph.input)
        prune(graph, [output.name for output in graph.output])
        # An input that the graphs ignore still has its observation group.
        del graph.input[:]
        graph.input.extend(inputs)
        joined_model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*opset) for opset in sorted(opsets)],
            ir_version=max(model.ir_version for model in models.values()),
            functions=[function for model in models.values() for function in model.functions],
        )
        with refuse_on_error("its graphs do not fit together"):
            onnx.checker.check_model(joined_model)
        return joined_model, {name: f"next_{name}" for name in states.values()}

    def _add(
        self, operator: str, *operands: str | Array, output: str = "", **attributes: Any
    ) -> str:
        """Appends a node, whose operands are names or constants, and returns its output's name."""
        output = output or f"joined {len(self._graph.node)}"
        names = [o if isinstance(o, str) else f"{output} constant" for o in operands]
        for name, operand in zip(names, operands, strict=True):
            if not isinstance(operand, str):
                self._graph.initializer.append(numpy_helper.from_array(operand, name))
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _row(self, name: str, tensor: Tensor) -> str:
        """Declares an input with as many values as the tensor, and returns its name."""
        self._graph.input.append(helper.make_tensor_value_info(name, _FLOAT, [1, tensor.size]))
        return name

    def _feed(self, key: str, row: str, tensor: Tensor) -> None:
        """Gives a row the shape and the type of a graph's input, and feeds it to that."""
        if tensor.shape != [1, tensor.size]:
            row = self._add("Reshape", row, np.array(tensor.shape, np.int64))
        self._add(
            "Cast", row, output=key, to=helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        )

    def _flat(self, key: str, tensor: Tensor) -> str:
        """Returns the name of a graph's output as a row of floats."""
        if tensor.shape != [1, tensor.size]:
            key = self._add("Reshape", key, np.array([1, tensor.size], np.int64))
        return self._add("Cast", key, to=_FLOAT)

    def _output(self, name: str, row: str, subtracted: Array) -> None:
        """Declares an output that is a row minus constants."""
        self._add("Sub", row, subtracted, output=name)
        self._graph.output.append(helper.make_tensor_value_info(name, _FLOAT, subtracted.shape))
