"""Converts a TorchScript policy, and makes explicit any state that it keeps inside.

State is found by what a call writes, in buffers and plain attributes. It starts as after
reset_memory() or reset(), or else as saved. A module that cannot be converted is bundled as it is.
"""

import itertools
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as trees

from policyfuzz_services.agent import torchscript_policy
from policyfuzz_services.agent.bundle import (
    INPUT_SHAPE,
    TORCHSCRIPT_FILE,
    UNCONVERTED,
    Bundle,
    BundleDescription,
)
from policyfuzz_services.agent.conversion import torch_export
from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.conversion.torch_export import NO_DISTRIBUTION, NotConvertibleError
from policyfuzz_services.agent.conversion.vec_normalize_search import check_unused_statistics
from policyfuzz_services.agent.notices import RUNS_UNCONVERTED
from policyfuzz_services.agent.torchscript_policy import error_cause, extract_action
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice

_MAX_GUESSED_SIZE, _SETTLING_STEPS = 128, 4
_PROBES, _HUGE = 32, 100


def read_torchscript(
    path: Path, policy: PolicySource, target: TargetEnvironment | None, has_statistics: bool
) -> tuple[Bundle, list[Notice]]:
    """Converts a TorchScript file into a bundle, or bundles it unconverted with a notice.

    `has_statistics` says that normalisation statistics are named or recorded for the policy.
    """
    source, spaces = _TorchScriptFile(path), target.spaces if target else None
    size = spaces.observations[0].size * (policy.frame_stack or 1) if spaces else None
    shape, notices, graph = source.find_input_shape(size), [], None
    try:
        bundle = _convert_to_graph(source, shape)
        graph = GraphStructure(onnx.load_from_string(bundle.graph).graph)
    except NotConvertibleError as error:
        notices.append(RUNS_UNCONVERTED(policy=path.name, reason=error))
        description = BundleDescription(
            algorithm="TorchScript", function=UNCONVERTED, deterministic_because=NO_DISTRIBUTION
        )
        data = np.frombuffer(source.data, np.uint8)
        bundle = Bundle(description, arrays={TORCHSCRIPT_FILE: data, INPUT_SHAPE: np.array(shape)})
    if not has_statistics:
        is_built_in = graph.has_constant if graph else lambda _: False
        notices += check_unused_statistics(path, shape[-1:], is_built_in)
    if target and policy.rescale_actions is None and (doubts := target.check_tanh(path.name)):
        has_tanh = graph.ends_in_tanh(torch_export.ACTION) if graph else source.saturates(shape)
        if has_tanh:
            notices += doubts
    return bundle, notices


def _convert_to_graph(source: "_TorchScriptFile", shape: tuple[int, ...]) -> Bundle:
    """Converts a module into a graph that takes and returns the module's inner state.

    The first state input is a flag that is 0 in an episode's first step.
    """
    try:
        with torch.no_grad():
            (before, after, later), written = source.probe_state(shape)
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
        action = extract_action(module(observation.reshape(shape)))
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
            extract_action(module(torch.from_numpy(observation).reshape(shape))).detach().numpy()
        )

    states = [torch.zeros(()), *map(torch.zeros_like, tensors)] if names else []
    source.preload(3)
    with torch.no_grad():
        examples = [torch.zeros(shape[-1]), *states]
        return torch_export.export_step(step, examples, new_episode, "TorchScript")


class _TorchScriptFile:
    """A TorchScript file, from which independent copies of its module are loaded and probed."""

    def __init__(self, path: Path) -> None:
        """Reads the file and moves its code to the CPU, and refuses a file that does not load."""
        self._path, self._spare = path, list[Any]()
        try:
            self.data = torchscript_policy.replace_gpu_with_cpu(path.read_bytes())
            self._load()
        except Exception as error:
            raise SetupError(f"{path} is damaged ({error_cause(error):.200}).") from error

    def preload(self, count: int) -> None:
        """Loads `count` copies of the module in advance, since loading must not be traced."""
        self._spare = [self._load() for _ in range(count)]

    def fresh_module(self) -> Any:
        """Returns a copy of the module that has never been called."""
        return self._spare.pop() if self._spare else self._load()

    def find_input_shape(self, size: int | None) -> tuple[int, ...]:
        """Returns the first observation shape on which the module runs, trying `size` first.

        The file does not record the shape. The preflight later compares it with the observation
        terms.
        """
        module = self._load()
        arguments = module.forward.schema.arguments
        if len(arguments) > 2 and not arguments[2].has_default_value():
            names = ", ".join(argument.name for argument in arguments[1:])
            raise SetupError(f"{self._path} takes several arguments ({names}); {EXPORT_ADVICE}.")
        widths = [tensor.shape[-1] for tensor in module.state_dict().values() if tensor.ndim]
        # A history inside multiplies the size, and a size of 1 may be broadcast.
        parts = [
            width // count for width in widths[:4] for count in range(1, width) if not width % count
        ]
        sizes = dict.fromkeys([*filter(None, [size]), *parts, *range(2, _MAX_GUESSED_SIZE)])
        problems = []
        for shape in itertools.chain.from_iterable(((1, length), (length,)) for length in sizes):
            try:
                with torch.no_grad():
                    # The module is loaded anew, since a failed call may spoil its state.
                    extract_action(self._load()(torch.zeros(shape)))
                return shape
            except (RuntimeError, TypeError, IndexError, torch.jit.Error) as error:
                problems.append(error_cause(error))
        raise SetupError(
            f"{self._path} runs on no flat observation of float32 ({problems[0]:.200}); "
            f"{EXPORT_ADVICE}."
        )

    def probe_state(self, shape: tuple[int, ...]) -> tuple[list[dict[str, Any]], set[str]]:
        """Runs the module on random observations, to find the attributes that hold its state.

        Returns copies of its attributes at the start, after one step and after some more. Also
        returns the names of those that were written, since a latch keeps its value until a rare
        input.
        """
        module, generator = self._load(), torch.Generator().manual_seed(0)
        # These tensors are kept alive, so that no later one gets the address of one of them.
        first = _attribute_values(module)
        marks = {name: _write_marks(value) for name, value in first.items()}
        snapshots = [_clone_tensors(first)]
        for count in (1, _SETTLING_STEPS):
            for _ in range(count):
                module(torch.randn(shape, generator=generator))
            snapshots.append(_clone_tensors(_attribute_values(module)))
        last = _attribute_values(module)
        return snapshots, {name for name in last if _write_marks(last[name]) != marks[name]}

    def saturates(self, shape: tuple[int, ...]) -> bool:
        """Whether the module's actions reach 1 on huge observations but no more, like a tanh."""
        module, generator = self._load(), torch.Generator().manual_seed(0)
        probes = _HUGE * torch.randn((_PROBES, *shape), generator=generator)
        try:
            with torch.no_grad():
                peak = max(extract_action(module(probe)).abs().max().item() for probe in probes)
        except (RuntimeError, torch.jit.Error):
            return False
        return 0.999 < peak <= 1

    def _load(self) -> Any:
        """Loads a new copy of the module."""
        return torchscript_policy.load_module(self.data)


def _attribute_values(module: Any) -> dict[str, Any]:
    """Returns the value of each attribute of a module but its parameters, by dotted path."""
    attributes = torchscript_policy.module_attributes(module)
    return {path: owner._c.getattr(name) for path, owner, name in attributes}


def _clone_tensors(values: dict[str, Any]) -> Any:
    """Returns a copy of nested values in which every tensor is cloned."""
    return trees.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


def _write_marks(value: Any) -> list[tuple[int, int]]:
    """Returns each tensor's address and version, which change if it is replaced or written."""
    tensors = filter(torch.is_tensor, trees.tree_leaves(value))
    return [(tensor.data_ptr(), tensor._version) for tensor in tensors]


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
