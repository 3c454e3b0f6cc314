"""Connects the inputs of a policy's networks to observations and encoders, and bundles them.

An input is matched by what the user states, then by name, and then by size if only one choice fits.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from policyfuzz_services.agent.bundle import UNCONVERTED, Bundle, BundleDescription
from policyfuzz_services.agent.conversion.input_layouts import Vector, join_parts, observed_vector
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.notices import GROUP_UNUSED
from policyfuzz_services.agent.pipeline import (
    ONLY_INPUT,
    InputPart,
    Pipeline,
    Stage,
    network_key,
    order_key,
)
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import Spaces

Assignment = dict[str, list[InputPart]]
"""The parts of each input of a network."""

FRAME_TERM = "motion_frame"
_MAX_TRIED_ASSIGNMENTS = 120


@dataclass(frozen=True)
class ConvertedStage:
    """One network with its feeds, ready to be added to a pipeline."""

    stage: Stage
    network: bytes
    orders: Arrays
    """For each feed, the index in its joined parts of each of the input's values."""
    output_size: int
    notices: list[Notice] = field(default_factory=list)


class PipelineBuilder:
    """Collects a policy's encoders, and then makes one bundle of them and the actor."""

    def __init__(self, policy: PolicySource, target: TargetEnvironment | None) -> None:
        self._policy, self._target = policy, target
        self._encoders: dict[str, ConvertedStage] = {}
        robot = target.robot if target else None
        self._groups = robot.observation_groups if robot else {}
        self.is_robot = robot is not None

    @property
    def is_required(self) -> bool:
        """Whether the keys call for a pipeline, whatever the actor's inputs are."""
        return bool(self._policy.inputs or self._policy.encoders or self._groups)

    @property
    def plain_history(self) -> Vector | None:
        """The observation, if that is one flat history of whole frames."""
        if not (self._target and self._target.spaces) or self._target.spaces.is_dict:
            return None
        (vector,) = self._observed.values()
        return vector if len(vector.shape) == 1 and vector.steps is not None else None

    @cached_property
    def spaces(self) -> Spaces:
        """The environment's spaces. If it cannot be created, this raises the reason."""
        if not (target := self._target):
            raise SetupError(
                f"{self._policy.source} has several inputs or networks, so it can be converted "
                "only for an environment."
            )
        return target.spaces or target.describe(target.env).spaces

    @property
    def vectors(self) -> dict[str, Vector]:
        """The observation tensors and the outputs of the encoders so far, by name."""
        outputs = {name: Vector((each.output_size,)) for name, each in self._encoders.items()}
        return self._observed | outputs

    def assign(
        self,
        path: Path,
        inputs: Mapping[str, str],
        stated: Assignment,
        accepts: Callable[[Assignment], bool],
        optional: Collection[str] = (),
    ) -> Assignment:
        """Returns the parts of each input of the network in `path`, or refuses to guess them.

        `inputs` has each input's words in messages, and `accepts` tests a choice. The `optional`
        inputs are fed only if they are stated, or are named like a vector.
        """
        vectors, required = self.vectors, [name for name in inputs if name not in optional]
        if ONLY_INPUT in stated:
            if len(required) != 1:
                raise SetupError(
                    f"{path.name} has the inputs {', '.join(inputs.values())}, so its `inputs` "
                    f"should name them, as in {_example(required)}."
                )
            stated = {required[0]: stated[ONLY_INPUT]}
        for name, parts in stated.items():
            if name not in inputs:
                raise SetupError(f"{path.name} has no input {name!r:.60}; {suggest(name, inputs)}")
            join_parts(parts, vectors)
        known = {name: [InputPart(name=name)] for name in inputs if name in vectors} | stated
        unknown = [name for name in required if name not in known]
        taken = {part.name for parts in known.values() for part in parts}
        free = [name for name in vectors if name not in taken]
        count, choices = math.perm(len(free), len(unknown)), list[Assignment]()
        if count <= _MAX_TRIED_ASSIGNMENTS:
            for names in itertools.permutations(free, len(unknown)):
                pairs = zip(unknown, names, strict=True)
                choices.append(known | {key: [InputPart(name=name)] for key, name in pairs})
        # The caller can say more exactly why an only choice does not fit.
        if len(fitting := choices if count == 1 else list(filter(accepts, choices))) == 1:
            return {name: fitting[0][name] for name in inputs if name in fitting[0]}
        problem = "Sizes do not show what feeds" if fitting else "Nothing fits"
        raise self.misfit_error(
            f"{problem} {', '.join(inputs[name] for name in unknown)} of {path.name}", required
        )

    def misfit_error(self, problem: str, inputs: Sequence[str]) -> SetupError:
        """Returns the error for a network with these inputs, which lists what could feed them."""
        sizes = ", ".join(f"{name} ({vector})" for name, vector in self.vectors.items())
        groups = ""
        if self.is_robot and not self._groups:
            groups = "give each input its terms under robot.observation_groups, and "
        return SetupError(
            f"{problem}. The set-up has {sizes}; {groups}say which of those feed each input, in "
            f"order, with `inputs: {_example(inputs)}` beside the network's `source`."
        )

    def add_encoder(self, name: str, encoder: ConvertedStage) -> None:
        """Makes an encoder's output available to the later networks under `name`."""
        if name in self.vectors:
            raise SetupError(f"The encoder {name!r:.60} has an observation's name; rename it.")
        self._encoders[name] = encoder

    def finish(
        self,
        actor: ConvertedStage,
        description: BundleDescription,
        passed_over: Collection[str] = (),
    ) -> tuple[Bundle, list[Notice]]:
        """Returns the bundle of the encoders and the actor, and the notices about them.

        `passed_over` are the actor's inputs on which the action does not depend.
        """
        source, action = Path(self._policy.source).name, self.spaces.action
        if action.kind == "box" and actor.output_size != action.size:
            raise SetupError(
                f"{source} gives {actor.output_size} actions, but the environment takes {action}."
            )
        converted = [*self._encoders.values(), actor]
        pairs = zip([*self._encoders, ""], converted, strict=True)
        stages = [each.stage.replace(name=name) for name, each in pairs]
        feeds = [feed for stage in stages for feed in stage.feeds.values()]
        used = {part.name for feed in feeds for part in feed.parts}
        if unused := [name for name in self._encoders if name not in used]:
            raise SetupError(
                f"No network takes the output of the encoder {unused[0]}; list it in the `inputs` "
                f"of {source}."
            )
        arrays: dict[str, Array] = {}
        for index, each in enumerate(converted):
            arrays[network_key(index)] = np.frombuffer(each.network, np.uint8)
            for name, order in each.orders.items():
                if (order != np.arange(len(order))).any():
                    arrays[order_key(index, name)] = order.astype(np.int64)
        observed = {name: vector.shape for name, vector in self._observed.items() if name in used}
        indices = [
            name
            for name, group in self._groups.items()
            if name in used and all(t.term == FRAME_TERM and t.scale == [1] for t in group.terms)
        ]
        description = description.replace(
            pipeline=Pipeline(observed=observed, indices=indices, stages=stages),
            function=UNCONVERTED if any(stage.signature for stage in stages) else None,
        )
        notices = [notice for each in converted for notice in each.notices]
        settled = {*used, *passed_over, *self._policy.ignore}
        if self.is_robot and (groups := [name for name in self._observed if name not in settled]):
            notices.append(GROUP_UNUSED(policy=source, groups=groups))
        return Bundle(description, arrays=arrays), notices

    @cached_property
    def _observed(self) -> dict[str, Vector]:
        """The environment's observation tensors by name."""
        specs, frames = self.spaces.observations, self._policy.frame_stack or 1
        assert self._target
        return {spec.name: observed_vector(spec, self._target, frames) for spec in specs}


def history_axis_error(path: Path, name: str, parts: Sequence[InputPart]) -> SetupError:
    """Returns the error for an input that would take a history with its axes either way round."""
    return SetupError(
        f"The input {name} of {path.name} fits both (history, frame) and (frame, history); write "
        f"{{name: {parts[0].name}, history_axis: first}} in its `inputs` for the former, or `last` "
        "for the latter."
    )


def _example(inputs: Sequence[str]) -> str:
    """Returns the form of `inputs` for a network with these inputs."""
    if len(inputs) == 1:
        return "[NAME, NAME]"
    return "{" + ", ".join(f"{name}: NAME" for name in inputs) + "}"
