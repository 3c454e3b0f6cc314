"""Loads copies of a TorchScript module, and probes its input's size and its inner state."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as trees

from policyfuzz_services.agent import torchscript_policy
from policyfuzz_services.agent.conversion.formats import EXPORT_ADVICE
from policyfuzz_services.agent.pipeline import Signature
from policyfuzz_services.agent.torchscript_policy import call_module, error_cause, select_output
from policyfuzz_services.domain.errors import SetupError

_MAX_GUESSED_SIZE, _SETTLING_STEPS = 128, 4
_PROBES, _HUGE = 32, 100


class TorchScriptFile:
    """A TorchScript file, from which independent copies of its module are loaded and probed."""

    def __init__(self, path: Path) -> None:
        """Reads the file and moves its code to the CPU, and refuses a file that does not load."""
        self.path, self._spare = path, list[Any]()
        try:
            self.data = torchscript_policy.replace_gpu_with_cpu(path.read_bytes())
            self.load()
        except Exception as error:
            raise SetupError(f"{path} is damaged ({error_cause(error):.200}).") from error

    def preload(self, count: int) -> None:
        """Loads `count` copies of the module in advance, since loading must not be traced."""
        self._spare = [self.load() for _ in range(count)]

    def fresh_module(self) -> Any:
        """Returns a copy of the module that has never been called."""
        return self._spare.pop() if self._spare else self.load()

    def find_input_shape(self, size: int | None) -> tuple[int, ...]:
        """Returns the first observation shape on which the module runs, trying `size` first.

        The file does not record the shape. The preflight later compares it with the observation
        terms.
        """
        module = self.load()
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
                    select_output(self.load()(torch.zeros(shape)), None)
                return shape
            except (RuntimeError, TypeError, IndexError, torch.jit.Error) as error:
                problems.append(error_cause(error))
        raise SetupError(
            f"{self.path} runs on no flat observation of float32 ({problems[0]:.200}); "
            f"{EXPORT_ADVICE}."
        )

    def probe_state(self, signature: Signature) -> tuple[list[dict[str, Any]], set[str]]:
        """Runs the module on random observations, to find the attributes that hold its state.

        Returns copies of its attributes at the start, after one step and after some more. Also
        returns the names of those that were written, since a latch keeps its value until a rare
        input.
        """
        module, generator = self.load(), torch.Generator().manual_seed(0)
        # These tensors are kept alive, so that no later one gets the address of one of them.
        first = _attribute_values(module)
        marks = {name: _write_marks(value) for name, value in first.items()}
        snapshots = [_clone_tensors(first)]
        for count in (1, _SETTLING_STEPS):
            for _ in range(count):
                call_module(
                    module, signature, torch.randn(sum(signature.sizes), generator=generator)
                )
            snapshots.append(_clone_tensors(_attribute_values(module)))
        last = _attribute_values(module)
        return snapshots, {name for name in last if _write_marks(last[name]) != marks[name]}

    def saturates(self, signature: Signature) -> bool:
        """Whether the module's actions reach 1 on huge observations but no more, like a tanh."""
        module, generator = self.load(), torch.Generator().manual_seed(0)
        probes = _HUGE * torch.randn((_PROBES, sum(signature.sizes)), generator=generator)
        try:
            with torch.no_grad():
                peak = max(
                    call_module(module, signature, probe).abs().max().item() for probe in probes
                )
        except (RuntimeError, torch.jit.Error):
            return False
        return 0.999 < peak <= 1

    def load(self) -> Any:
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
