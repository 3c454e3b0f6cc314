"""The description of a pipeline: encoders and an actor that run in turn, and what feeds each."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.model import Count, Model, Whole, as_list, omitted_unless_set
from policyfuzz_services.robot.values import Clip, Numbers

MAX_ENCODERS, _MAX_PARTS = 8, 64
ONLY_INPUT = "*"
"""Stands for the input of a network that has only one."""


class InputPart(Model):
    """An observation group or an encoder's output, as all or part of a network's input."""

    name: str
    """The name of the group or of the encoder; `observation` if there are no groups."""
    start: Whole = omitted_unless_set(0)
    """The index of the first value to take."""
    stop: Count | None = omitted_unless_set(None)
    """The index after the last value to take; by default the end."""
    normalise: bool = omitted_unless_set(False)
    """Whether those values are divided by their Euclidean length, as by `F.normalize`."""
    clip: Clip = omitted_unless_set([])
    """The bounds on the values after that: one number, or `[low, high]`."""
    scale: Numbers = omitted_unless_set([1.0])
    """The factor on the clipped values: one number, or one for each."""
    history_axis: Literal["first", "last"] | None = omitted_unless_set(None)
    """`first` for (history, frame) and `last` for (frame, history), where shapes leave it open."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        """Reads bare text as the name."""
        return {"name": value} if isinstance(value, str) else value


def _by_input_name(inputs: Any) -> Any:
    """Reads one part, or a list of parts, as those of a network's only input."""
    is_mapping = isinstance(inputs, dict) and "name" not in inputs
    return inputs if is_mapping else {ONLY_INPUT: inputs}


Parts = Annotated[
    list[InputPart], BeforeValidator(as_list), Field(min_length=1, max_length=_MAX_PARTS)
]
Inputs = Annotated[dict[str, Parts], BeforeValidator(_by_input_name)]
"""The parts that are joined into each input of a network, by the input's name."""


class Feed(Model):
    """The parts that are joined into one input, and the input's shape for one episode."""

    parts: list[InputPart]
    shape: tuple[int, ...]


class Argument(Model):
    """One argument of a TorchScript module, with any batch axis of 1 in its shape."""

    # An argument without a name is passed by position.
    name: str = ""
    shape: tuple[int, ...]
    # A tensor of float32, a tensor of int64, or a Python integer.
    kind: Literal["float", "long", "int"] = "float"


class Signature(Model):
    """How a TorchScript module is called with one flat vector, which its arguments share."""

    arguments: list[Argument]
    # The position or key of the wanted tensor in what the module returns; None for the action.
    output: int | str | None = None

    @property
    def sizes(self) -> list[int]:
        """The number of values that each argument takes."""
        return [math.prod(argument.shape) for argument in self.arguments]


class Stage(Model):
    """One network of a pipeline."""

    # The name by which later stages refer to the output; the actor's is empty.
    name: str = ""
    feeds: dict[str, Feed]
    # For an ONNX graph, `ports.action` is the stage's output.
    ports: Ports = Ports()
    is_batched: bool = True
    # Set only for a TorchScript module that runs unconverted.
    signature: Signature | None = None


class Pipeline(Model):
    """The networks of a policy in the order in which they run. The last one is the actor."""

    # The shape of each observation tensor that is read, after any frame stack.
    observed: dict[str, tuple[int, ...]]
    # The observations that count frames. They are rounded, or the least noise would shift them.
    indices: list[str] = Field(default_factory=list)
    stages: list[Stage] = Field(min_length=1, max_length=MAX_ENCODERS + 1)


def network_key(stage: int) -> str:
    """Returns the name of the bundle's array that holds a stage's graph or TorchScript file."""
    return f"stages/{stage}/network"


def order_key(stage: int, feed: str) -> str:
    """Returns the name of the bundle's array of indices that rearranges a feed, if one does."""
    return f"stages/{stage}/order/{feed}"
