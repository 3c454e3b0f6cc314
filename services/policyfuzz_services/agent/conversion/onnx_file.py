"""Reads a user's own ONNX file.

Feeds an ONNX graph that takes the newest observation and its history as two inputs.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from policyfuzz_services.agent.bundle import (
    NOISE_INPUT,
    STATE_PREFIX,
    Bundle,
    BundleDescription,
    Ports,
)
from policyfuzz_services.agent.conversion.formats import refuse_large
from policyfuzz_services.agent.conversion.onnx_batching import batched
from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord, read_metadata
from policyfuzz_services.agent.conversion.onnx_ports import Shape, Structure, find_ports, is_default
from policyfuzz_services.agent.conversion.onnx_robot_settings import (
    contradictions,
    with_recorded_robot,
)
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe, TargetEnvironment
from policyfuzz_services.agent.conversion.vec_normalize_search import unused_beside
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.agent.notices import HISTORY_INPUT_GUESSED, RECORD_UNUSED
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.spaces import Spaces

_WHOLE = "stacked_observations"
_OF_HISTORY = re.compile(r"hist|prev|past", re.IGNORECASE)


@dataclass(frozen=True)
class HistoryInputs:
    """For each of the two inputs, the places in the stacked observation that fill it."""

    places: dict[str, Array]
    size: int
    notices: list[Notice]

    def join(self, graph: onnx.GraphProto) -> None:
        """Replaces the two inputs by one, which takes the stacked observation."""
        own = [each for each in graph.input if each.name in self.places]
        others = [each for each in graph.input if each.name not in self.places]
        first = own[0].type.tensor_type
        rows = [first.shape.dim[0].dim_value or "batch"]
        has_rows = len(first.shape.dim) > self.places[own[0].name].ndim
        shape = [*rows, self.size] if has_rows else [self.size]
        whole = helper.make_tensor_value_info(_WHOLE, first.elem_type, shape)
        indices = [numpy_helper.from_array(each, f"{n}/places") for n, each in self.places.items()]
        nodes = [
            helper.make_node("Gather", [_WHOLE, f"{name}/places"], [name], axis=len(shape) - 1)
            for name in self.places
        ]
        graph.CopyFrom(
            helper.make_graph(
                [*nodes, *graph.node],
                graph.name,
                [whole, *others],
                graph.output,
                [*graph.initializer, *indices],
            )
        )


def history_inputs(
    graph: Structure, ports: Ports, target: TargetEnvironment, frame_stack: int, policy: str
) -> HistoryInputs | None:
    """Returns None unless the sizes are those of one observation and of several."""
    others = {*ports.state, *ports.constants}
    names = [
        n for n in graph.inputs if n not in others and not n.startswith((NOISE_INPUT, STATE_PREFIX))
    ]
    if len(names) != 2 or not target.spaces or target.spaces.is_dict:
        return None
    (observation,) = target.spaces.observations
    has_rows = all(len(graph.inputs[name]) > 1 for name in names)
    shapes = {name: graph.inputs[name][int(has_rows) :] for name in names}
    if len(observation.shape) != 1 or not all(shape and all(shape) for shape in shapes.values()):
        return None
    sizes = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    ranks = {name: (sizes[name], bool(_OF_HISTORY.search(name))) for name in names}
    newest, history = sorted(names, key=ranks.__getitem__)
    count, rest = divmod(sizes[history], sizes[newest])
    if rest or ranks[newest] == ranks[history]:
        return None

    whole = np.arange(observation.size * frame_stack, dtype=np.int64)
    ages = _ages(target, observation.size, frame_stack)
    if (ages == 0).sum() != sizes[newest]:
        return None
    if sizes[history] not in (len(whole), len(whole) - sizes[newest]):
        key = "robot.history" if target.env.is_robot else "the policy's `frame_stack`"
        raise SetupError(
            f"{policy} takes one observation as {newest} and {count} as {history}, but the set-up "
            f"has {ages.max() + 1}; set {key} to {count} if that history includes the newest "
            f"observation, or to {count + 1} if it does not."
        )
    if sizes[history] == len(whole):
        past, frames = whole, f"the last {ages.max() + 1} observations, with the newest,"
    else:
        past, frames = whole[ages > 0], f"the {ages.max()} before it"
    places = {
        newest: whole[ages == 0].reshape(shapes[newest]),
        history: _arranged(past, ages, shapes[history], sizes[newest], policy),
    }
    guess = HISTORY_INPUT_GUESSED(policy=policy, newest=newest, history=history, frames=frames)
    return HistoryInputs(places, len(whole), [] if history in ports.inputs else [guess])


def _ages(target: TargetEnvironment, size: int, frame_stack: int) -> Array:
    """Returns how many steps old each element of the stacked observation is."""
    ages = np.zeros(size, np.int64)
    if (robot := target.robot) and target.info and target.info.robot:
        order = -1 if robot.history_order == "oldest_first" else 1
        terms = zip(robot.observation, target.info.robot.term_sizes, strict=True)
        once = np.concatenate([np.arange(term.history)[::order].repeat(n) for term, n in terms])
        ages = (np.arange(robot.history)[::order, None] + once).ravel()
    return np.asarray((np.arange(frame_stack)[::-1, None] + ages).ravel())


def _arranged(places: Array, ages: Array, shape: Shape, frame: int, policy: str) -> Array:
    """An input with an axis for time takes one whole observation at each step of it."""
    axes = [size for size in shape if size != 1]
    if len(axes) > 1:
        steps = [places[ages[places] == age] for age in dict.fromkeys(ages[places].tolist())]
        if len(axes) > 2 or frame not in axes or any(len(step) != frame for step in steps):
            raise SetupError(
                f"{policy} takes a history of the shape {shape}, which has no axis for one "
                f"observation of {frame} numbers; fill its inputs in a Python function, and name "
                "that as module:name."
            )
        places = np.stack(steps, axis=0 if axes[1] == frame else 1)
    return places.reshape(shape)


# The layers of the actors of SAC, TQC and CrossQ, and of TD3 and DDPG, whose `predict` rescales.
_LIBRARY_ACTOR = r"(.*\.)?(latent_pi|actor\.mu)\.\d+\.weight"


class OnnxFile:
    def __init__(self, path: Path, policy: PolicySource, target: TargetEnvironment | None) -> None:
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
        description = BundleDescription(
            algorithm="ONNX",
            deterministic_because="an ONNX file has no distribution over actions",
            ports=ports,
            action_clip=clip.value if clip else None,
        )
        self.bundle = Bundle(description, graph or model.SerializeToString())

    def rescaling(self, target: TargetEnvironment | None) -> tuple[bool, list[Notice]]:
        """Whether to rescale actions where the user has not said, and the notices about that."""
        assert self._ports.action
        if not (target and self._structure.ends_in_tanh(self._ports.action)):
            return False, []
        if any(re.fullmatch(_LIBRARY_ACTOR, name) for name in self._structure.weights):
            return target.unfilled_bounds() is not None, []
        return False, target.check_tanh(self._path.name)

    def _refuse_tracking(
        self, model: onnx.ModelProto, stated: Ports, target: TargetEnvironment | None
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
