"""Converts a TorchScript policy, and makes explicit any state that it keeps inside.

State is found by what a call writes, in buffers and plain attributes. It starts as after
reset_memory() or reset(), or else as saved. A module that cannot be converted is bundled as it is.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as trees

from policyfuzz_services.agent.bundle import (
    INPUT_SHAPE,
    TORCHSCRIPT_FILE,
    UNCONVERTED,
    Bundle,
    BundleDescription,
)
from policyfuzz_services.agent.conversion import torch_export
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure
from policyfuzz_services.agent.conversion.pipeline_builder import ConvertedStage, PipelineBuilder
from policyfuzz_services.agent.conversion.policy_source import EncoderSource, PolicySource
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.conversion.torch_export import NO_DISTRIBUTION, NotConvertibleError
from policyfuzz_services.agent.conversion.torchscript_arguments import (
    ArgumentFinder,
    ArgumentsError,
    ModuleCall,
)
from policyfuzz_services.agent.conversion.torchscript_file import TorchScriptFile
from policyfuzz_services.agent.conversion.vec_normalize_search import check_unused_statistics
from policyfuzz_services.agent.notices import RUNS_UNCONVERTED
from policyfuzz_services.agent.pipeline import Argument, Signature, Stage
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.agent.torchscript_policy import call_module
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import OBSERVATION


def read_torchscript(
    path: Path,
    policy: PolicySource,
    target: TargetEnvironment | None,
    has_statistics: bool,
    builder: PipelineBuilder,
) -> tuple[Bundle, list[Notice]]:
    """Converts a TorchScript file into a bundle, or bundles it unconverted with a notice.

    `has_statistics` says that normalisation statistics are named or recorded for the policy.
    `builder` holds its encoders.
    """
    source = TorchScriptFile(path)
    description = BundleDescription(algorithm="TorchScript", deterministic_because=NO_DISTRIBUTION)
    if call := _find_pipeline_call(source, policy, builder):
        signature, actor = call.signature, _convert_stage(source, call)
        bundle, notices = builder.finish(actor, description)
        model = b"" if actor.stage.signature else actor.network
    else:
        spaces = target.spaces if target else None
        size = spaces.observations[0].size * (policy.frame_stack or 1) if spaces else None
        shape = source.find_input_shape(size)
        signature = Signature(arguments=[Argument(shape=shape)])
        model, notices = _try_conversion(source, signature)
        bundle = Bundle(description, model)
        if not model:
            data = np.frombuffer(source.data, np.uint8)
            arrays = {TORCHSCRIPT_FILE: data, INPUT_SHAPE: np.array(shape)}
            bundle = Bundle(description.replace(function=UNCONVERTED), arrays=arrays)
    graph = GraphStructure(onnx.load_from_string(model).graph) if model else None
    if not has_statistics:
        is_built_in = graph.has_constant if graph else lambda _: False
        notices += check_unused_statistics(path, signature.sizes, is_built_in)
    if target and policy.rescale_actions is None and (doubts := target.check_tanh(path.name)):
        has_tanh = graph.ends_in_tanh(torch_export.ACTION) if graph else source.saturates(signature)
        if has_tanh:
            notices += doubts
    return bundle, notices


def convert_torchscript_encoder(
    path: Path, encoder: EncoderSource, builder: PipelineBuilder
) -> ConvertedStage:
    """Converts the module of an encoder into a stage of the pipeline."""
    source = TorchScriptFile(path)
    finder = ArgumentFinder(path, source.load, builder, is_actor=False, output=encoder.output)
    return _convert_stage(source, finder.find_call(encoder.inputs))


def _find_pipeline_call(
    source: TorchScriptFile, policy: PolicySource, builder: PipelineBuilder
) -> ModuleCall | None:
    """Returns how the actor is called, or None if it simply takes the one flat observation."""
    finder = ArgumentFinder(source.path, source.load, builder, is_actor=True)
    if builder.is_required or len(finder.required) > 1:
        return finder.find_call(policy.inputs)
    if builder.plain_history:
        # A module that fits in no shape is refused later, with the size that it takes.
        with suppress(ArgumentsError):
            call = finder.find_call({})
            return call if call.feed.shape != call.signature.arguments[0].shape[-1:] else None
    return None


def _convert_stage(source: TorchScriptFile, call: ModuleCall) -> ConvertedStage:
    """Returns a module as a stage: as a graph if it has one, and else as it is."""
    model, notices = _try_conversion(source, call.signature)
    stage = Stage(
        feeds={OBSERVATION: call.feed},
        ports=Ports(action=torch_export.ACTION),
        signature=None if model else call.signature,
    )
    orders = {OBSERVATION: call.order}
    return ConvertedStage(stage, model or source.data, orders, call.output_size, notices)


def _try_conversion(source: TorchScriptFile, signature: Signature) -> tuple[bytes, list[Notice]]:
    """Returns the module's graph; or no bytes, and a notice that says why it has none."""
    try:
        return _convert_to_graph(source, signature).graph, []
    except NotConvertibleError as error:
        return b"", [RUNS_UNCONVERTED(policy=source.path.name, reason=error)]


def _convert_to_graph(source: TorchScriptFile, signature: Signature) -> Bundle:
    """Converts a module into a graph that takes and returns the module's inner state.

    The first state input is a flag that is 0 in an episode's first step.
    """
    if any(argument.kind == "int" for argument in signature.arguments):
        raise NotConvertibleError("it takes a Python integer")
    try:
        with torch.no_grad():
            (before, after, later), written = source.probe_state(signature)
    except (RuntimeError, torch.jit.Error) as error:
        raise NotConvertibleError("it fails on random observations") from error
    steady = {name for name in after if _are_equal(before[name], after[name])}
    steady = {name for name in steady if _are_equal(after[name], later[name])} - written
    names = [name for name in after if name not in steady]
    carried = [name for name in names if any(map(torch.is_tensor, trees.tree_leaves(after[name])))]
    if unsteady := [name for name in names if _layout(after[name]) != _layout(later[name])]:
        raise NotConvertibleError(f"its state {unsteady[0]} is no tensor of a fixed size")
    tensors, structure = trees.tree_flatten({name: after[name] for name in carried})
    starts_alike = all(_layout(before[name]) == _layout(after[name]) for name in names)

    def run(observation: torch.Tensor, values: dict[str, Any]) -> list[torch.Tensor]:
        """Calls a fresh module with the state `values`, and returns the action and new state."""
        module = source.fresh_module()
        for name in names:
            setattr(*_resolve_attribute(module, name), values[name])
        action = call_module(module, signature, observation)
        state = {name: getattr(*_resolve_attribute(module, name)) for name in carried}
        return [action, *trees.tree_leaves(state)]

    def step(observation: torch.Tensor, *states: torch.Tensor) -> list[torch.Tensor]:
        """Returns the action and next states, from the module's initial state on the first step."""
        if not names:
            return run(observation, {})
        has_begun, state_tensors = states[0] > 0, list(states[1:])
        first = trees.tree_map_only(
            torch.Tensor, lambda tensor: tensor + 0 * states[0].to(tensor.dtype), before
        )
        if starts_alike:
            initial = trees.tree_leaves({name: first[name] for name in carried})
            pairs = zip(state_tensors, initial, strict=True)
            state_tensors = [torch.where(has_begun, *pair) for pair in pairs]
        results = run(observation.clone(), after | trees.tree_unflatten(state_tensors, structure))
        if not starts_alike:
            # The module's first call takes another branch, for example to fill a history.
            pairs = zip(results, run(observation, first), strict=True)
            results = [torch.where(has_begun, *pair) for pair in pairs]
        return [results[0], states[0] * 0 + 1, *results[1:]]

    def new_episode() -> Callable[[Array], Any]:
        """Starts an episode of the original module, and returns its `act` function."""
        module = source.fresh_module()
        return lambda observation: (
            call_module(module, signature, torch.from_numpy(observation)).detach().numpy()
        )

    states = [torch.zeros(()), *map(torch.zeros_like, tensors)] if names else []
    source.preload(3)
    with torch.no_grad():
        examples = [torch.zeros(sum(signature.sizes)), *states]
        return torch_export.export_step(step, examples, new_episode, "TorchScript")


def _resolve_attribute(module: Any, name: str) -> tuple[Any, str]:
    """Returns the submodule that owns the attribute at a dotted path, and the attribute's name."""
    *path, last = name.split(".")
    return reduce(getattr, path, module), last


def _layout(value: Any) -> Any:
    """Returns the nesting, shapes, types and plain leaves of a value, without tensor contents."""
    leaves, structure = trees.tree_flatten(value)
    layouts = [(leaf.shape, leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves]
    return structure, layouts


def _are_equal(first: Any, second: Any) -> bool:
    """Whether two nested values have the same layout and equal tensors."""
    pairs = zip(trees.tree_leaves(first), trees.tree_leaves(second), strict=False)
    return _layout(first) == _layout(second) and all(
        torch.equal(one, other) for one, other in pairs if torch.is_tensor(one)
    )
