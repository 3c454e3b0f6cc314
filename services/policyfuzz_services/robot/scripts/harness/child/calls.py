"""One call of a network, seen as named arrays whatever its library."""

import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.scripts.harness.messages import Signature

_SEQUENCES, _MAPPINGS = (list, tuple), (dict, Mapping)


def is_tensor(value: Any) -> bool:
    """Whether a value is one of torch's tensors."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_array(value: Any) -> Array:
    """Returns an array or a tensor as an array that shares its memory."""
    return value if isinstance(value, np.ndarray) else value.numpy(force=True)


class NetworkCall:
    """A call that the script has asked for. It gets `result` once the call has been run."""

    result: Any
    outputs: Arrays
    module: Any = None
    """The torch module that is called, if it is built in Python."""

    def __init__(
        self,
        kind: str,
        file: str | None,
        function: Callable[[Any], Any],
        arguments: Any,
        output_names: Sequence[str] = (),
    ) -> None:
        """`function` takes `arguments`, in which arrays may be nested in lists and mappings."""
        self.kind, self.file = kind, file
        self._function, self._arguments, self._output_names = function, arguments, output_names
        self.inputs = _named_arrays(arguments, {})

    @property
    def signature(self) -> Signature:
        """The shapes of the inputs."""
        return tuple([values.shape for values in self.inputs.values()])

    def run(self, changed: Mapping[str, Array] | None = None) -> None:
        """Runs the network, with `changed` in place of the inputs that it names."""
        arguments = self._arguments
        if changed:
            new = [
                _like(old, changed[n]) if n in changed else None for n, old in self.inputs.items()
            ]
            arguments = _replaced(arguments, iter(new))
        self.result = self._function(arguments)
        self.outputs = _named_arrays(self.result, {})
        if self._output_names:
            self.outputs = dict(zip(self._output_names, self.outputs.values(), strict=False))

    def export(self) -> bytes | None:
        """Returns the module as a TorchScript file; None if there is none that torch can trace."""
        if self.module is None:
            return None
        torch, file = sys.modules["torch"], io.BytesIO()
        try:
            with torch.inference_mode(False):
                examples = tuple(argument.clone() for argument in self._arguments[0])
                torch.jit.save(torch.jit.trace(self.module, examples, check_trace=False), file)
        except Exception:
            # The user's own code runs here, and may raise anything.
            return None
        return file.getvalue()

    def replace_output(self, name: str, values: Array) -> None:
        """Gives the script other values for one output, in the output's own type and shape."""
        self.outputs[name] = new = _like(self.outputs[name], values)
        replacements = [new if other == name else None for other in self.outputs]
        self.result = _replaced(self.result, iter(replacements))


def _like(old: Array, values: Array) -> Array:
    """Returns a copy of the values with the type and the shape of `old`."""
    return values.astype(old.dtype).reshape(old.shape)


def _named_arrays(value: Any, found: Arrays, name: str = "") -> Arrays:
    """Adds the arrays within a value to `found`, by their keys or else by their places."""
    if isinstance(value, _SEQUENCES):
        for item in value:
            _named_arrays(item, found)
    elif isinstance(value, np.ndarray) or is_tensor(value):
        found[name if name and name not in found else str(len(found))] = to_array(value)
    elif isinstance(value, _MAPPINGS):
        for key, item in value.items():
            _named_arrays(item, found, str(key))
    return found


def _replaced(value: Any, replacements: Iterator[Array | None]) -> Any:
    """Returns a value with each of its arrays replaced by the next, unless that is None."""
    if isinstance(value, _SEQUENCES):
        return getattr(value, "_make", type(value))([_replaced(v, replacements) for v in value])
    if isinstance(value, np.ndarray) or is_tensor(value):
        if (new := next(replacements, None)) is None:
            return value
        return new if isinstance(value, np.ndarray) else sys.modules["torch"].from_numpy(new)
    if isinstance(value, _MAPPINGS):
        return {key: _replaced(item, replacements) for key, item in value.items()}
    return value
