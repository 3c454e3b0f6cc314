"""Converts a user's own ONNX file, which may take a history as a second input."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from policyfuzz_services.agent.bundle import Bundle, BundleDescription, Ports
from policyfuzz_services.agent.conversion import onnx_ports
from policyfuzz_services.agent.conversion.formats import refuse_large, refuse_on_error
from policyfuzz_services.agent.conversion.onnx_batching import add_batch_axis
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure, Shape
from policyfuzz_services.agent.conversion.onnx_pruning import needed_values, prune
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize_search import check_unused_statistics
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.agent.notices import HISTORY_INPUT_GUESSED, RECORD_UNUSED
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.importers import onnx_settings
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord, read_metadata
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT

_STACKED_INPUT = "stacked_observations"
_HISTORY_NAME = re.compile(r"hist|prev|past", re.IGNORECASE)


# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


def read_onnx(
    path: Path, policy: PolicySource, target: TargetEnvironment | None, has_statistics: bool
) -> tuple[Bundle, list[Notice]]:
    """Converts a user's ONNX file, and returns its bundle and the notices about it.

    The target is described only if the graph alone leaves something open. `has_statistics` says
    that normalisation statistics are named or recorded for the policy.
    """
    model, stated, label = _load_model(path), policy.onnx or Ports(), _metadata_label(path)
    structure, record = GraphStructure(model.graph), _read_robot_record(model, policy)
    takes_time = TIME_INPUT in structure.inputs.keys() - {*stated.inputs, *stated.constants}
    robot = target.robot if target else None
    if takes_time and robot and robot.task_name != "tracking" and "joint_pos" in structure.outputs:
        raise SetupError(
            f"{path} follows a recorded motion, but the set-up has none; write `task: tracking` "
            f"under env.robot, or let `policyfuzz init {path.name} --scene SCENE` write the file."
        )
    ports = onnx_ports.find_ports(
        structure, stated, lambda: target.spaces if target else None, path
    )
    used = [str(ports.action), *ports.state.values()]
    if takes_time and TIME_INPUT not in needed_values(model.graph, used):
        prune(model.graph, used)
        structure = GraphStructure(model.graph)
    notices = onnx_settings.check_robot(target, record, label) if target else []
    if record.unused:
        notices.append(RECORD_UNUSED(record=label, keys=record.unused))
    frames = policy.frame_stack or 1
    if target and (history := _find_history_inputs(structure, ports, target, frames, path.name)):
        history.merge_inputs(model.graph)
        structure, ports = GraphStructure(model.graph), ports.replace(inputs={})
        notices += history.notices
    if not has_statistics:
        sizes = {shape[-1] for shape in structure.inputs.values() if shape}
        notices += check_unused_statistics(path, sizes, structure.has_constant)
    rescale = False
    if target and policy.rescale_actions is None and structure.ends_in_tanh(str(ports.action)):
        if any(re.fullmatch(_LIBRARY_ACTOR, name) for name in structure.weights):
            rescale = target.non_unit_action_bounds() is not None
        else:
            notices += target.check_tanh(path.name)

    batched = add_batch_axis(model, ports)
    # A batched graph has its states under the bundle's own names.
    stored_ports = ports.replace(state={}) if batched else ports
    # A robot takes the clip as its own key, which the campaign file may override.
    clip = None if target and target.robot else record.action_clip
    description = BundleDescription(
        algorithm="ONNX",
        deterministic_because="an ONNX file has no distribution over actions",
        ports=None if onnx_ports.are_default_ports(ports, structure) else stored_ports,
        rescale_actions=rescale,
        action_clip=clip.value if clip else None,
    )
    return Bundle(description, batched or model.SerializeToString()), notices


@dataclass(frozen=True)
class HistoryInputs:
    """A graph's two inputs for the newest observation and its history.

    `positions` holds, for each input, the indices into the stacked observation that fill it.
    """

    positions: dict[str, Array]
    size: int
    notices: list[Notice]

    def merge_inputs(self, graph: onnx.GraphProto) -> None:
        """Rewrites `graph` in place, so that one input for the stacked observation feeds both."""
        replaced = [value for value in graph.input if value.name in self.positions]
        others = [value for value in graph.input if value.name not in self.positions]
        first = replaced[0].type.tensor_type
        rows = [first.shape.dim[0].dim_value or "batch"]
        has_rows = len(first.shape.dim) > self.positions[replaced[0].name].ndim
        shape = [*rows, self.size] if has_rows else [self.size]
        stacked = helper.make_tensor_value_info(_STACKED_INPUT, first.elem_type, shape)
        nodes, indices = [], []
        for name, positions in self.positions.items():
            indices.append(numpy_helper.from_array(positions, f"{name}/places"))
            operands = [_STACKED_INPUT, indices[-1].name]
            nodes.append(helper.make_node("Gather", operands, [name], axis=len(shape) - 1))
        nodes, inputs = [*nodes, *graph.node], [stacked, *others]
        weights = [*graph.initializer, *indices]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, graph.output, weights))


def _find_history_inputs(
    graph: GraphStructure, ports: Ports, target: TargetEnvironment, frame_stack: int, policy: str
) -> HistoryInputs | None:
    """Recognises a graph whose two inputs take the newest observation and a history of several.

    The result is None for any other graph. `policy` names the file in messages.
    """
    names = ports.observation_inputs(graph.inputs)
    if len(names) != 2 or not target.spaces or target.spaces.is_dict:
        return None
    (observation,) = target.spaces.observations
    has_rows = all(len(graph.inputs[name]) > 1 for name in names)
    shapes = {name: graph.inputs[name][int(has_rows) :] for name in names}
    if len(observation.shape) != 1 or not all(shape and all(shape) for shape in shapes.values()):
        return None
    sizes = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    ranks = {name: (sizes[name], bool(_HISTORY_NAME.search(name))) for name in names}
    newest, history = sorted(names, key=ranks.__getitem__)
    count, remainder = divmod(sizes[history], sizes[newest])
    if remainder or ranks[newest] == ranks[history]:
        return None

    all_positions = np.arange(observation.size * frame_stack, dtype=np.int64)
    ages = _element_ages(target, observation.size, frame_stack)
    if (ages == 0).sum() != sizes[newest]:
        return None
    if sizes[history] not in (len(all_positions), len(all_positions) - sizes[newest]):
        key = "robot.history" if target.env.is_robot else "the policy's `frame_stack`"
        raise SetupError(
            f"{policy} takes one observation as {newest} and {count} as {history}, but the set-up "
            f"has {ages.max() + 1}; set {key} to {count} if that history includes the newest "
            f"observation, or to {count + 1} if it does not."
        )
    if sizes[history] == len(all_positions):
        past, frames = all_positions, f"the last {ages.max() + 1} observations, with the newest,"
    else:
        past, frames = all_positions[ages > 0], f"the {ages.max()} before it"
    positions = {
        newest: all_positions[ages == 0].reshape(shapes[newest]),
        history: _arrange_history(past, ages, shapes[history], sizes[newest], policy),
    }
    guess = HISTORY_INPUT_GUESSED(policy=policy, newest=newest, history=history, frames=frames)
    return HistoryInputs(positions, len(all_positions), [] if history in ports.inputs else [guess])


def fill_robot_from_file(
    robot: RobotSpec, path: Path, policy: PolicySource, describe: Describe
) -> tuple[RobotSpec, list[Notice]]:
    """Fills in a robot's unset keys from the metadata of the ONNX file `path`."""
    model = _load_model(path)
    record = _read_robot_record(model, policy)
    if not record.describes_robot:
        return robot, []
    outputs = GraphStructure(model.graph).outputs
    shape = outputs.get((policy.onnx and policy.onnx.action) or default_output(list(outputs)))
    actions = shape[-1] if shape else None
    return onnx_settings.fill_robot(robot, record, actions, describe, _metadata_label(path))


def _element_ages(target: TargetEnvironment, size: int, frame_stack: int) -> Array:
    """Returns how many steps old each element of the stacked observation is."""
    ages = np.zeros(size, np.int64)
    if (robot := target.robot) and target.info and target.info.robot:
        order = -1 if robot.history_order == "oldest_first" else 1
        terms = zip(robot.observation, target.info.robot.term_sizes, strict=True)
        term_ages = [np.arange(term.history)[::order].repeat(width) for term, width in terms]
        ages = (np.arange(robot.history)[::order, None] + np.concatenate(term_ages)).ravel()
    return np.asarray((np.arange(frame_stack)[::-1, None] + ages).ravel())


def _arrange_history(positions: Array, ages: Array, shape: Shape, frame: int, policy: str) -> Array:
    """Arranges the positions of a history in the shape of the graph's input.

    An input with an axis for time takes one whole observation at each step of that axis.
    """
    axes = [size for size in shape if size != 1]
    if len(axes) > 1:
        history_ages = ages[positions]
        steps = [positions[history_ages == age] for age in dict.fromkeys(history_ages.tolist())]
        if len(axes) > 2 or frame not in axes or any(len(step) != frame for step in steps):
            raise SetupError(
                f"{policy} takes a history of the shape {shape}, which has no axis for one "
                f"observation of {frame} numbers; fill its inputs in a Python function, and name "
                "that as module:name."
            )
        positions = np.stack(steps, axis=0 if axes[1] == frame else 1)
    return positions.reshape(shape)


def _read_robot_record(model: onnx.ModelProto, policy: PolicySource) -> RobotRecord:
    """Returns what a model's metadata records about a robot, without the ignored keys."""
    return read_metadata({entry.key: entry.value for entry in model.metadata_props}, policy.ignore)


def _metadata_label(path: Path) -> str:
    """Returns the words that stand for a file's metadata in notices."""
    return f"The metadata of {path.name}"


def _load_model(path: Path) -> onnx.ModelProto:
    """Loads and checks an ONNX file with any weights in files beside it, within the size limit."""
    with refuse_on_error(f"{path} is damaged, or is no ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        tensors = filter(uses_external_data, model.graph.initializer)
        outside = {path.parent / ExternalDataInfo(tensor).location for tensor in tensors}
        if missing := sorted(file.name for file in outside if not file.is_file()):
            raise SetupError(f"{path} keeps its weights in {missing[0]}; put that file beside it.")
        refuse_large(path, sum(file.stat().st_size for file in {path, *outside}))
        onnx.load_external_data_for_model(model, str(path.parent))
        onnx.checker.check_model(model)
    return model
