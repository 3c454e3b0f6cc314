"""Converts a TorchScript policy, and makes explicit any state that it keeps inside.

State is found by what changes from call to call, in buffers and plain attributes. It starts as
after reset_memory() or reset(), or else as saved.
"""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as trees

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.formats import OTHER_WAYS
from policyfuzz_services.agent.conversion.torch_steps import bundle_of
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe

_RESETS = ("reset_memory", "reset")
_LONGEST_GUESS, _SETTLING_STEPS = 128, 4


def read_torchscript(path: Path, size: int | None) -> Bundle:
    """`size` is that of the environment's observation, if it is known."""
    source = _Source(path)
    shape = source.input_shape(size)
    with torch.no_grad():
        before, after, later = source.snapshots(shape)
    names = [n for n in after if not (_same(before[n], after[n]) and _same(after[n], later[n]))]
    carried = [name for name in names if any(map(torch.is_tensor, trees.tree_leaves(after[name])))]
    for name in (name for name in names if _layout(after[name]) != _layout(later[name])):
        raise SetupError(
            f"{path} keeps state that is no tensor of a fixed size ({name}), which cannot be "
            f"converted; {OTHER_WAYS}."
        )
    tensors, structure = trees.tree_flatten({name: after[name] for name in carried})
    starts_alike = all(_layout(before[name]) == _layout(after[name]) for name in names)

    def run(observation: torch.Tensor, values: dict[str, Any]) -> list[torch.Tensor]:
        module = source.fresh()
        for name in names:
            setattr(*_place(module, name), values[name])
        action = _action(module(observation.reshape(shape)))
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
        return lambda seen: _action(module(torch.from_numpy(seen).reshape(shape))).detach().numpy()

    states = [torch.zeros(()), *map(torch.zeros_like, tensors)] if names else []
    source.prepare(3)
    with torch.no_grad():
        return bundle_of(
            step, [torch.zeros(shape[-1]), *states], new_episode, "TorchScript", str(path)
        )


class _Source:
    def __init__(self, path: Path) -> None:
        self._path, self._data, self._spare = path, path.read_bytes(), list[Any]()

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
        for shape in itertools.chain.from_iterable(((1, n), (n,)) for n in sizes):
            with suppress(RuntimeError, torch.jit.Error), torch.no_grad():
                # Anew, since a failed call may spoil the state.
                self._load()(torch.zeros(shape))
                return shape
        raise SetupError(f"{self._path} runs on no flat observation of float32; {OTHER_WAYS}.")

    def snapshots(self, shape: tuple[int, ...]) -> list[dict[str, Any]]:
        """Returns its attributes at the start, after one step, and after some more."""
        module, generator = self._load(), torch.Generator().manual_seed(0)
        snapshots = [dict(_attributes(module))]
        for count in (1, _SETTLING_STEPS):
            for _ in range(count):
                module(torch.randn(shape, generator=generator))
            snapshots.append(dict(_attributes(module)))
        return snapshots

    def _load(self) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = torch.jit.load(io.BytesIO(self._data), "cpu").eval()
            _ = module.forward
        except Exception as error:
            raise SetupError(f"{self._path} is damaged ({describe(error):.200}).") from error
        # It may have been saved in the middle of an episode.
        for reset in (getattr(module, name) for name in _RESETS if hasattr(module, name)):
            if len(reset.schema.arguments) == 1:
                with torch.no_grad():
                    reset()
        return module


def _attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields a copy of each but the parameters; `state_dict` would leave out the plain ones."""
    for prefix, part in module.named_modules():
        dumped = part._c.dump_to_str(False, False, False).partition("attributes {")[2]
        own = re.findall(r"^    (\w+) = ", dumped.partition("\n  }")[0], re.MULTILINE)
        parts = {
            name for name, _ in [*part.named_children(), *part.named_parameters(recurse=False)]
        }
        for name in (name for name in own if name not in parts and name != "_flat_weights"):
            value = trees.tree_map_only(
                torch.Tensor, lambda each: each.detach().clone(), part._c.getattr(name)
            )
            yield f"{prefix}.{name}".lstrip("."), value


def _place(module: Any, name: str) -> tuple[Any, str]:
    *path, last = name.split(".")
    for step in path:
        module = getattr(module, step)
    return module, last


def _action(returned: Any) -> torch.Tensor:
    """Some return their latent vector or an estimate after the action."""
    action: torch.Tensor = returned[0] if isinstance(returned, tuple | list) else returned
    return action.flatten()


def _layout(value: Any) -> Any:
    """All but the contents of its tensors."""
    leaves, structure = trees.tree_flatten(value)
    return structure, [(e.shape, e.dtype) if torch.is_tensor(e) else e for e in leaves]


def _same(first: Any, second: Any) -> bool:
    pairs = zip(trees.tree_leaves(first), trees.tree_leaves(second), strict=False)
    return _layout(first) == _layout(second) and all(
        torch.equal(a, b) for a, b in pairs if torch.is_tensor(a)
    )
