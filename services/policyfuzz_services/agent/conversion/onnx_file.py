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
from policyfuzz_services.agent.conversion.formats import refuse_large
from policyfuzz_services.agent.conversion.onnx_batching import add_batch_axis
from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord, read_metadata
from policyfuzz_services.agent.conversion.onnx_ports import (
    GraphStructure,
    Shape,
    are_default_ports,
    find_ports,
)
from policyfuzz_services.agent.conversion.onnx_robot_settings import (
    check_robot_against_metadata,
    fill_robot,
)
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize_search import check_unused_statistics
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.agent.notices import HISTORY_INPUT_GUESSED, RECORD_UNUSED
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.spaces import Spaces

_STACKED_INPUT = "stacked_observations"
_HISTORY_NAME = re.compile(r"hist|prev|past", re.IGNORECASE)


# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


class OnnxFile:
    """A user's ONNX file as a `bundle`, with the `notices` about its conversion."""

    def __init__(self, path: Path, policy: PolicySource, target: TargetEnvironment | None) -> None:
        """Reads and converts the file.

        The target is described only if the graph alone leaves something open.
        """
        model, stated = _load_model(path), policy.onnx or Ports()
        self._path, self._structure = path, GraphStructure(model.graph)

        def spaces() -> Spaces | None:
            """Returns the target's spaces, for which the environment is created on first use."""
            return target.spaces if target else None

        record = _read_robot_record(model, policy)
        self._refuse_motion_tracking(model, stated, target)
        self._ports = find_ports(self._structure, stated, spaces, path)
        label = _metadata_label(path)
        self.notices = check_robot_against_metadata(target, record, label) if target else []
        if record.unused:
            self.notices.append(RECORD_UNUSED(record=label, keys=record.unused))
        frames = policy.frame_stack or 1
        if target and (
            history := _find_history_inputs(self._structure, self._ports, target, frames, path.name)
        ):
            history.merge_inputs(model.graph)
            self._structure = GraphStructure(model.graph)
            self._ports = self._ports.replace(inputs={})
            self.notices += history.notices
        ports = None if are_default_ports(self._ports, self._structure) else self._ports
        graph = add_batch_axis(model, self._ports)
        if graph and ports:
            ports = ports.replace(state={})
        # A robot takes the clip as its own key, which the campaign file may override.
        clip = None if target and target.robot else record.action_clip
        description = BundleDescription(
            algorithm="ONNX",
            deterministic_because="an ONNX file has no distribution over actions",
            ports=ports,
            action_clip=clip.value if clip else None,
        )
        self.bundle = Bundle(description, graph or model.SerializeToString())

    def decide_rescaling(self, target: TargetEnvironment | None) -> tuple[bool, list[Notice]]:
        """Returns whether to rescale the actions by default, and the notices about that."""
        assert self._ports.action
        if not (target and self._structure.ends_in_tanh(self._ports.action)):
            return False, []
        if any(re.fullmatch(_LIBRARY_ACTOR, name) for name in self._structure.weights):
            return target.non_unit_action_bounds() is not None, []
        return False, target.check_tanh(self._path.name)

    def _refuse_motion_tracking(
        self, model: onnx.ModelProto, stated: Ports, target: TargetEnvironment | None
    ) -> None:
        """Refuses a policy that follows a recorded motion if the environment is a robot."""
        has_anchor = any(entry.key == "anchor_body_name" for entry in model.metadata_props)
        is_open = "time_step" in self._structure.inputs.keys() - {*stated.inputs, *stated.constants}
        if has_anchor and is_open and target and target.env.is_robot:
            raise SetupError(
                f"{self._path} follows a recorded motion (its metadata has anchor_body_name, and "
                "it takes time_step), but policyfuzz's robots follow a commanded speed; test it in "
                "a Gymnasium environment of your own."
            )

    def unused_statistics(self) -> list[Notice]:
        """Returns a notice if statistics beside the file fit an input and are not built in."""
        sizes = {shape[-1] for shape in self._structure.inputs.values() if shape}
        return check_unused_statistics(self._path, sizes, self._structure.has_constant)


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
        indices = [
            numpy_helper.from_array(value, f"{name}/places")
            for name, value in self.positions.items()
        ]
        nodes = [
            helper.make_node(
                "Gather", [_STACKED_INPUT, f"{name}/places"], [name], axis=len(shape) - 1
            )
            for name in self.positions
        ]
        graph.CopyFrom(
            helper.make_graph(
                [*nodes, *graph.node],
                graph.name,
                [stacked, *others],
                graph.output,
                [*graph.initializer, *indices],
            )
        )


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
    return fill_robot(robot, record, actions, describe, _metadata_label(path))


def _element_ages(target: TargetEnvironment, size: int, frame_stack: int) -> Array:
    """Returns how many steps old each element of the stacked observation is."""
    ages = np.zeros(size, np.int64)
    if (robot := target.robot) and target.info and target.info.robot:
        order = -1 if robot.history_order == "oldest_first" else 1
        terms = zip(robot.observation, target.info.robot.term_sizes, strict=True)
        frame_ages = np.concatenate(
            [np.arange(term.history)[::order].repeat(term_size) for term, term_size in terms]
        )
        ages = (np.arange(robot.history)[::order, None] + frame_ages).ravel()
    return np.asarray((np.arange(frame_stack)[::-1, None] + ages).ravel())


def _arrange_history(positions: Array, ages: Array, shape: Shape, frame: int, policy: str) -> Array:
    """Arranges the positions of a history in the shape of the graph's input.

    An input with an axis for time takes one whole observation at each step of that axis.
    """
    axes = [size for size in shape if size != 1]
    if len(axes) > 1:
        steps = [
            positions[ages[positions] == age] for age in dict.fromkeys(ages[positions].tolist())
        ]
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
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        outside = {
            path.parent / ExternalDataInfo(tensor).location
            for tensor in model.graph.initializer
            if uses_external_data(tensor)
        }
        if missing := sorted(file.name for file in outside if not file.is_file()):
            raise SetupError(f"{path} keeps its weights in {missing[0]}; put that file beside it.")
        refuse_large(path, sum(file.stat().st_size for file in {path, *outside}))
        onnx.load_external_data_for_model(model, str(path.parent))
        onnx.checker.check_model(model)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged, or is no ONNX file ({describe(error):.200})."
        ) from error
    return model
