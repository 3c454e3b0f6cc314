"""Reads a user's own ONNX file."""

import re
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from policyfuzz_services.agent.bundle import Bundle, Description, Ports
from policyfuzz_services.agent.conversion.formats import refuse_large
from policyfuzz_services.agent.conversion.onnx_batching import batched
from policyfuzz_services.agent.conversion.onnx_history import history_inputs
from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord, read_metadata
from policyfuzz_services.agent.conversion.onnx_ports import find_ports, is_default
from policyfuzz_services.agent.conversion.onnx_structure import Structure
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.recorded_robot import contradictions, with_recorded_robot
from policyfuzz_services.agent.conversion.statistics_search import unused_beside
from policyfuzz_services.agent.conversion.target import Describe, Target
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import RECORD_UNUSED
from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.spaces import Spaces

# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


class OnnxFile:
    def __init__(self, path: Path, policy: PolicySource, target: Target | None) -> None:
        """The target is described only where the graph alone leaves something open."""
        model, stated = _load(path), policy.onnx or Ports()
        self._path, self._structure = path, Structure(model.graph)

        def spaces() -> Spaces | None:
            return target.spaces if target else None

        record = _record(model, policy)
        self._refuse_tracking(model, stated, target)
        self._ports = find_ports(self._structure, stated, spaces, path)
        self.notices = contradictions(target, record, _source(path)) if target else []
        if record.unused:
            self.notices.append(RECORD_UNUSED(record=_source(path), keys=record.unused))
        frames = policy.frame_stack or 1
        if target and (
            history := history_inputs(self._structure, self._ports, target, frames, path.name)
        ):
            history.join(model.graph)
            self._structure, self._ports = Structure(model.graph), self._ports.replace(inputs={})
            self.notices += history.notices
        ports = None if is_default(self._ports, self._structure) else self._ports
        graph = batched(model, self._ports)
        if graph and ports:
            ports = ports.replace(state={})
        # A robot takes the clip as its own key, which the campaign file may override.
        clip = None if target and target.robot else record.action_clip
        description = Description(
            algorithm="ONNX",
            deterministic_because="an ONNX file has no distribution over actions",
            ports=ports,
            action_clip=clip.value if clip else None,
        )
        self.bundle = Bundle(description, graph or model.SerializeToString())

    def rescaling(self, target: Target | None) -> tuple[bool, list[Notice]]:
        """Whether to rescale actions where the user has not said, and the notices about that."""
        assert self._ports.action
        if not (target and self._structure.ends_in_tanh(self._ports.action)):
            return False, []
        if any(re.fullmatch(_LIBRARY_ACTOR, name) for name in self._structure.weights):
            return target.unfilled_bounds() is not None, []
        return False, target.check_tanh(self._path.name)

    def _refuse_tracking(
        self, model: onnx.ModelProto, stated: Ports, target: Target | None
    ) -> None:
        has_anchor = any(entry.key == "anchor_body_name" for entry in model.metadata_props)
        is_open = "time_step" in self._structure.inputs.keys() - {*stated.inputs, *stated.constants}
        if has_anchor and is_open and target and target.env.is_robot:
            raise SetupError(
                f"{self._path} follows a recorded motion (its metadata has anchor_body_name, and "
                "it takes time_step), but policyfuzz's robots follow a commanded speed; test it in "
                "a Gymnasium environment of your own."
            )

    def unused_statistics(self) -> list[Notice]:
        """Notices about statistics beside the file that fit an input and are not in the graph."""
        sizes = {shape[-1] for shape in self._structure.inputs.values() if shape}
        return unused_beside(self._path, sizes, self._structure.holds)


def with_metadata(
    robot: RobotSpec, path: Path, policy: PolicySource, describe: Describe
) -> tuple[RobotSpec, list[Notice]]:
    """Fills in the keys that a campaign file leaves unset, as far as the metadata has them."""
    model = _load(path)
    record = _record(model, policy)
    if not record.describes_robot:
        return robot, []
    outputs = Structure(model.graph).outputs
    shape = outputs.get((policy.onnx and policy.onnx.action) or default_output(list(outputs)))
    actions = shape[-1] if shape else None
    return with_recorded_robot(robot, record, actions, describe, _source(path))


def _record(model: onnx.ModelProto, policy: PolicySource) -> RobotRecord:
    return read_metadata({each.key: each.value for each in model.metadata_props}, policy.ignore)


def _source(path: Path) -> str:
    return f"The metadata of {path.name}"


def _load(path: Path) -> onnx.ModelProto:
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
