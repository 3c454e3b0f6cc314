"""Converts a user's own ONNX file."""

import re
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from policyfuzz_services.agent.bundle import Bundle, BundleDescription
from policyfuzz_services.agent.conversion import (
    embedded_motion,
    onnx_ports,
    onnx_stage,
    robot_metadata,
)
from policyfuzz_services.agent.conversion.formats import refuse_large, refuse_on_error
from policyfuzz_services.agent.conversion.onnx_batching import add_batch_axis
from policyfuzz_services.agent.conversion.onnx_history import find_history_inputs
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure
from policyfuzz_services.agent.conversion.onnx_pruning import needed_values, prune
from policyfuzz_services.agent.conversion.pipeline_builder import PipelineBuilder
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize_search import check_unused_statistics
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.agent.notices import RECORD_UNUSED
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.robot.importers.onnx_graph import read_record
from policyfuzz_services.robot.importers.onnx_metadata import RobotRecord
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT

# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


def read_onnx(
    path: Path,
    policy: PolicySource,
    target: TargetEnvironment | None,
    has_statistics: bool,
    builder: PipelineBuilder,
) -> tuple[Bundle, list[Notice]]:
    """Converts a user's ONNX file, and returns its bundle and the notices about it.

    The target is described only if the graph alone leaves something open. `has_statistics` says
    that normalisation statistics are named or recorded for the policy.
    `builder` holds its encoders.
    """
    model, stated, label = load_model(path), policy.onnx or Ports(), _metadata_label(path)
    structure, record = GraphStructure(model.graph), _read_robot_record(model, policy)
    motion_notices = []
    if target and embedded_motion.holds_motion(structure):
        motion_notices = embedded_motion.check_motion(path, target, policy.ignore)

    def spaces() -> Spaces | None:
        """Returns the environment's spaces, with the outputs of any encoders as observations."""
        if builder.is_required:
            return onnx_stage.feeding_spaces(builder)
        return target.spaces if target else None

    stated = onnx_stage.with_stated_inputs(stated, policy.inputs)
    ports = onnx_ports.find_ports(structure, stated, spaces, path)
    used = [str(ports.action), *ports.state.values()]
    unneeded = structure.inputs.keys() - needed_values(model.graph, used)
    if not builder.is_required and TIME_INPUT in unneeded - {*stated.inputs, *stated.constants}:
        prune(model.graph, used)
        structure = GraphStructure(model.graph)
    notices = robot_metadata.check_robot(target, record, label) if target else []
    notices += motion_notices
    if record.unused:
        notices.append(RECORD_UNUSED(record=label, keys=record.unused))
    frames, plain_target = policy.frame_stack or 1, None if builder.is_required else target
    if plain_target and (
        history := find_history_inputs(structure, ports, plain_target, frames, path.name)
    ):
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

    # A robot takes the clip as its own key, which the campaign file may override.
    clip = None if target and target.robot else record.action_clip
    description = BundleDescription(
        algorithm="ONNX",
        deterministic_because="an ONNX file has no distribution over actions",
        rescale_actions=rescale,
        action_clip=clip.value if clip else None,
    )
    if builder.is_required or onnx_stage.needs_pipeline(structure, ports, builder):
        actor = onnx_stage.convert_onnx_stage(path, model, ports, policy.inputs, builder)
        bundle, pipeline_notices = builder.finish(actor, description, unneeded)
        return bundle, notices + pipeline_notices
    batched = add_batch_axis(model, ports)
    if not onnx_ports.are_default_ports(ports, structure):
        # A batched graph has its states under the bundle's own names.
        description = description.replace(ports=ports.replace(state={}) if batched else ports)
    return Bundle(description, batched or model.SerializeToString()), notices


def fill_robot_from_file(
    robot: RobotSpec, path: Path, policy: PolicySource, describe: Describe
) -> tuple[RobotSpec, list[Notice]]:
    """Fills in a robot's unset keys from the metadata of the ONNX file `path`."""
    model = load_model(path)
    record = _read_robot_record(model, policy)
    if not record.describes_robot:
        return robot, []
    outputs = GraphStructure(model.graph).outputs
    shape = outputs.get((policy.onnx and policy.onnx.action) or default_output(list(outputs)))
    actions = shape[-1] if shape else None
    return robot_metadata.fill_robot(robot, record, actions, describe, _metadata_label(path))


def add_time_group(robot: RobotSpec, path: Path, policy: PolicySource) -> RobotSpec:
    """Returns a tracking robot with a group for the time input, if the action depends on that."""
    stated = onnx_stage.with_stated_inputs(policy.onnx or Ports(), policy.inputs)
    if robot.task_name != "tracking" or TIME_INPUT in {*stated.inputs, *stated.constants}:
        return robot
    graph = load_model(path).graph
    structure = GraphStructure(graph)
    action = stated.action or default_output(list(structure.outputs))
    if embedded_motion.holds_motion(structure) and TIME_INPUT in needed_values(graph, [action]):
        return embedded_motion.with_time_group(robot)
    return robot


def _read_robot_record(model: onnx.ModelProto, policy: PolicySource) -> RobotRecord:
    """Returns what a model's metadata records about a robot, without the ignored keys."""
    return read_record(model, policy.ignore)


def _metadata_label(path: Path) -> str:
    """Returns the words that stand for a file's metadata in notices."""
    return f"The metadata of {path.name}"


def load_model(path: Path) -> onnx.ModelProto:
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
