"""Converts a TorchScript policy, and makes explicit any state that it keeps inside.

State is found by what a call writes, in buffers and plain attributes. It starts as after
reset_memory() or reset(), or else as saved. A module that cannot be converted is bundled as it is.
"""

import itertools
from collections.abc import Callable, Iterator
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
from policyfuzz_services.agent.conversion.formats import OTHER_WAYS
from policyfuzz_services.agent.conversion.onnx_ports import Structure
from policyfuzz_services.agent.conversion.torch_export import (
    NO_DISTRIBUTION,
    NotConvertibleError,
    bundle_of,
)
from policyfuzz_services.agent.conversion.vec_normalize_search import unused_beside
from policyfuzz_services.agent.notices import RUNS_UNCONVERTED
from policyfuzz_services.agent.torchscript_policy import action_in, last_line
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spaces import OBSERVATION

_LONGEST_GUESS, _SETTLING_STEPS = 128, 4
_PROBES, _HUGE = 32, 100


def read_torchscript(path: Path, size: int | None) -> tuple[Bundle, list[Notice]]:
    """`size` is that of the environment's observation, if it is known."""
    source = _Source(path)
    shape = source.input_shape(size)
    try:
        return _converted(source, shape), []
    except NotConvertibleError as error:
        notice = RUNS_UNCONVERTED(policy=path.name, reason=error)
    description = BundleDescription(
        algorithm="TorchScript", function=UNCONVERTED, deterministic_because=NO_DISTRIBUTION
    )
    arrays = {TORCHSCRIPT_FILE: np.frombuffer(source.data, np.uint8), INPUT_SHAPE: np.array(shape)}
    return Bundle(description, arrays=arrays), [notice]


def ends_in_tanh(bundle: Bundle) -> bool:
    """Without a graph, the sign is that actions reach 1 on huge observations, and never pass it."""
    if bundle.graph:
        graph = _structure(bundle)
        return graph.ends_in_tanh(next(iter(graph.outputs)))
    module = torchscript_policy.load(bundle.arrays[TORCHSCRIPT_FILE].tobytes())
    shape = (_PROBES, *bundle.arrays[INPUT_SHAPE].tolist())
    probes = _HUGE * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            return 0.999 < max(action_in(module(each)).abs().max().item() for each in probes) <= 1
    except (RuntimeError, torch.jit.Error):
        return False


def unused_statistics(bundle: Bundle, path: Path) -> list[Notice]:
    if not bundle.graph:
        return unused_beside(path, bundle.arrays[INPUT_SHAPE][-1:].tolist(), lambda _: False)
    graph = _structure(bundle)
    return unused_beside(path, graph.inputs[OBSERVATION][-1:], graph.holds)


def _structure(bundle: Bundle) -> Structure:
    return Structure(onnx.load_from_string(bundle.graph).graph)


def _converted(source: "_Source", shape: tuple[int, ...]) -> Bundle:
    try:
        with torch.no_grad():
            (before, after, later), written = source.snapshots(shape)
    except (RuntimeError, torch.jit.Error) as error:
        raise NotConvertibleError("it fails on random observations") from error
    names = [
        name
        for name in after
        if name in written
        or not (_same(before[name], after[name]) and _same(after[name], later[name]))
    ]
    carried = [name for name in names if any(map(torch.is_tensor, trees.tree_leaves(after[name])))]
    if unsteady := [name for name in names if _layout(after[name]) != _layout(later[name])]:
        raise NotConvertibleError(f"its state {unsteady[0]} is no tensor of a fixed size")
    tensors, structure = trees.tree_flatten({name: after[name] for name in carried})
    starts_alike = all(_layout(before[name]) == _layout(after[name]) for name in names)

    def run(observation: torch.Tensor, values: dict[str, Any]) -> list[torch.Tensor]:
        module = source.fresh()
        for name in names:
            setattr(*_place(module, name), values[name])
        action = action_in(module(observation.reshape(shape)))
        return [action, *trees.tree_leaves({n: getattr(*_place(module, n)) for n in carried})]

    def step(observation: torch.Tensor, *states: torch.Tensor) -> list[torch.Tensor]:
        if not names:
            return run(observation, {})
        has_begun, own = states[0] > 0, list(states[1:])
        first = trees.tree_map_only(
            torch.Tensor, lambda each: each + 0 * states[0].to(each.dtype), before
        )
        if starts_alike:
            initial = trees.tree_leaves({name: first[name] for name in carried})
            own = [torch.where(has_begun, *pair) for pair in zip(own, initial, strict=True)]
        results = run(observation.clone(), after | trees.tree_unflatten(own, structure))
        if not starts_alike:
            # Its first call takes another branch, as to fill a history.
            pairs = zip(results, run(observation, first), strict=True)
            results = [torch.where(has_begun, *pair) for pair in pairs]
        return [results[0], states[0] * 0 + 1, *results[1:]]

    def new_episode() -> Callable[[Array], Any]:
        module = source.fresh()
        return lambda seen: (
            action_in(module(torch.from_numpy(seen).reshape(shape))).detach().numpy()
        )

    states = [torch.zeros(()), *map(torch.zeros_like, tensors)] if names else []
    source.prepare(3)
    with torch.no_grad():
        return bundle_of(step, [torch.zeros(shape[-1]), *states], new_episode, "TorchScript")


class _Source:
    def __init__(self, path: Path) -> None:
        self._path, self._spare = path, list[Any]()
        try:
            self.data = torchscript_policy.on_cpu(path.read_bytes())
            self._load()
        except Exception as error:
            raise SetupError(f"{path} is damaged ({last_line(error):.200}).") from error

    def prepare(self, count: int) -> None:
        """Loads some ahead, since loading must not be traced."""
        self._spare = [self._load() for _ in range(count)]

    def fresh(self) -> Any:
        return self._spare.pop() if self._spare else self._load()

    def input_shape(self, size: int | None) -> tuple[int, ...]:
        """The file does not say, so sizes are tried; the preflight compares it with the terms."""
        module = self._load()
        if (
            len(arguments := module.forward.schema.arguments) > 2
            and not arguments[2].has_default_value()
        ):
            names = ", ".join(argument.name for argument in arguments[1:])
            raise SetupError(f"{self._path} takes several arguments ({names}); {OTHER_WAYS}.")
        widths = [each.shape[-1] for each in module.state_dict().values() if each.ndim]
        # A history inside multiplies the size, and a size of 1 may be broadcast.
        parts = [
            width // count for width in widths[:4] for count in range(1, width) if not width % count
        ]
        sizes = dict.fromkeys([*filter(None, [size]), *parts, *range(2, _LONGEST_GUESS)])
        problems = []
        for shape in itertools.chain.from_iterable(((1, n), (n,)) for n in sizes):
            try:
                with torch.no_grad():
                    # Anew, since a failed call may spoil the state.
                    action_in(self._load()(torch.zeros(shape)))
                return shape
            except (RuntimeError, TypeError, IndexError, torch.jit.Error) as error:
                problems.append(last_line(error))
        raise SetupError(
            f"{self._path} runs on no flat observation of float32 ({problems[0]:.200}); "
            f"{OTHER_WAYS}."
        )

    def snapshots(self, shape: tuple[int, ...]) -> tuple[list[dict[str, Any]], set[str]]:
        """Returns its attributes at the start, after one step and after some more.

        Also returns those that were written, since a latch keeps its value until a rare input.
        """
        module, generator = self._load(), torch.Generator().manual_seed(0)
        # Held until the end, so that no later tensor gets the address of one of these.
        first = dict(_attributes(module))
        marks = {name: _marks(value) for name, value in first.items()}
        snapshots = [_copied(first)]
        for count in (1, _SETTLING_STEPS):
            for _ in range(count):
                module(torch.randn(shape, generator=generator))
            snapshots.append(_copied(dict(_attributes(module))))
        return snapshots, {n for n, value in _attributes(module) if _marks(value) != marks[n]}

    def _load(self) -> Any:
        return torchscript_policy.load(self.data)


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    for path, owner, name in torchscript_policy.attributes(module):
        yield path, owner._c.getattr(name)


def _copied(values: dict[str, Any]) -> Any:
    return trees.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), values)


def _marks(value: Any) -> list[tuple[int, int]]:
    """Returns what changes if a tensor in `value` is replaced or written, whatever the data."""
    return [(e.data_ptr(), e._version) for e in trees.tree_leaves(value) if torch.is_tensor(e)]


def _place(module: Any, name: str) -> tuple[Any, str]:
    *path, last = name.split(".")
    for step in path:
        module = getattr(module, step)
    return module, last


def _layout(value: Any) -> Any:
    """All but the contents of its tensors."""
    leaves, structure = trees.tree_flatten(value)
    return structure, [(e.shape, e.dtype) if torch.is_tensor(e) else e for e in leaves]


def _same(first: Any, second: Any) -> bool:
    pairs = zip(trees.tree_leaves(first), trees.tree_leaves(second), strict=False)
    return _layout(first) == _layout(second) and all(
        torch.equal(a, b) for a, b in pairs if torch.is_tensor(a)
    )
