"""Feeds an ONNX graph that takes the newest observation and its history as two inputs."""

import math
import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.bundle import NOISE, STATE, Ports
from policyfuzz_services.agent.conversion.onnx_structure import Shape, Structure
from policyfuzz_services.agent.conversion.target import Target
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import HISTORY_INPUT_GUESSED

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
    graph: Structure, ports: Ports, target: Target, frame_stack: int, policy: str
) -> HistoryInputs | None:
    """Returns None unless the sizes are those of one observation and of several."""
    others = {*ports.state, *ports.constants}
    names = [n for n in graph.inputs if n not in others and not n.startswith((NOISE, STATE))]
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


def _ages(target: Target, size: int, frame_stack: int) -> Array:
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
