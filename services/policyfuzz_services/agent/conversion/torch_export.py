"""Exports torch code to ONNX, and turns a policy's step for one robot into a batched graph."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from policyfuzz_services.agent.bundle import Bundle, BundleDescription
from policyfuzz_services.agent.conversion.onnx_batching import NewEpisode, first_differing_step
from policyfuzz_services.agent.ports import STATE_PREFIX
from policyfuzz_services.agent.torchscript_policy import error_cause
from policyfuzz_services.domain.spaces import OBSERVATION

Step = Callable[..., Sequence[Tensor]]
"""A function from a flat observation and the states, at first zero, to the action and next states.
"""

# Mapping over a batch fixes its size. A pass of this many rows is near the cheapest for each.
_ROWS = 64
ACTION = "action"
aten = torch.ops.aten


# Tracing leaves these inner forms of ordinary layers, which the exporter does not know.
_COMPOSITE_OPERATORS = [
    aten._softmax,
    aten._log_softmax,
    aten.native_layer_norm,
    aten.native_group_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
]
NO_DISTRIBUTION = "it has been exported without its distribution over actions"


class NotConvertibleError(Exception):
    """A torch policy has no equal ONNX graph.

    The message completes the sentence "It cannot be converted, since".
    """


def export_onnx(module: Any, examples: tuple[Tensor, ...], **options: Any) -> bytes:
    """Traces a torch module on `examples` into a serialised ONNX model, and prints nothing."""
    graph = io.BytesIO()
    # On an error the exporter prints its whole graph from C++, whatever `verbose` says.
    silent = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
    with warnings.catch_warnings(), silent, torch.no_grad():
        # The warnings concern branches on data, for which the callers test the result.
        warnings.simplefilter("ignore")
        torch.onnx.export(module, examples, graph, dynamo=False, **options)  # type: ignore[arg-type]
    return graph.getvalue()


def export_step(
    step: Step, examples: Sequence[Tensor], new_episode: NewEpisode, algorithm: str
) -> Bundle:
    """Converts a policy's step function into a bundle with a batched graph.

    `examples` are one observation and the states. The graph is compared with episodes from
    `new_episode`, and NotConvertibleError is raised if they differ.
    """
    try:
        graph = _trace_batched(step, examples)
        difference = first_differing_step(graph, ACTION, new_episode)
    except Exception as error:
        problem = error_cause(error)
        raise NotConvertibleError(f"it has no form in ONNX ({problem:.120})") from error
    if difference is not None:
        raise NotConvertibleError(
            f"its graph acts differently from step {difference} of an episode on, as if it drew "
            "random numbers or branched on its data"
        )
    description = BundleDescription(algorithm=algorithm, deterministic_because=NO_DISTRIBUTION)
    return Bundle(description, graph)


def _slice_scatter(
    whole: Tensor,
    part: Tensor,
    axis: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Tensor:
    """Returns `whole` with a slice along `axis` replaced by `part`, in operators that ONNX has."""
    size = whole.shape[axis]
    indices = range(size)[start:end:step]
    if step == 1:
        before = whole.narrow(axis, 0, indices.start)
        after = whole.narrow(axis, indices.stop, size - indices.stop)
        return torch.cat([piece for piece in (before, part, after) if piece.shape[axis]], axis)
    order = list(range(size))
    for offset, index in enumerate(indices):
        order[index] = size + offset
    return torch.cat([whole, part], axis).index_select(axis, torch.tensor(order))


def _select_scatter(whole: Tensor, part: Tensor, axis: int, index: int) -> Tensor:
    """Returns `whole` with one entry along `axis` replaced by `part`, in operators of ONNX."""
    index %= whole.shape[axis]
    return _slice_scatter(whole, part.unsqueeze(axis), axis, index, index + 1)


# What is left of writing in place, in operations that ONNX has and that can be mapped.
_IN_PLACE_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
    aten.copy.default: lambda whole, source, *_: source.to(whole.dtype).expand_as(whole),
    aten.fill.Scalar: lambda whole, value: torch.zeros_like(whole) + value,
    aten.fill.Tensor: lambda whole, value: torch.zeros_like(whole) + value,
    aten.zero.default: torch.zeros_like,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.lift_fresh_copy.default: aten.clone.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def _replace_copy_casts(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Replaces each traced `_to_copy` by `to`, the only cast that the ONNX exporter knows."""
    for node in module.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        node.target = aten.to.dtype
        node.args, node.kwargs = (node.args[0], node.meta["val"].dtype), {}
    module.recompile()
    return module


def _trace_batched(step: Step, examples: Sequence[Tensor]) -> bytes:
    """Traces one episode's step without in-place writes, and exports it as a batched graph."""
    inputs = [OBSERVATION, *(f"{STATE_PREFIX}{index}" for index in range(len(examples) - 1))]
    batches = tuple(tensor.expand(_ROWS, *tensor.shape).clone() for tensor in examples)
    # Without oneDNN and the JIT's fusion, a recurrent layer is plain arithmetic.
    with warnings.catch_warnings(), ExitStack() as settings, torch.no_grad():
        warnings.simplefilter("ignore")
        settings.enter_context(torch.backends.mkldnn.flags(enabled=False))
        settings.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        recorded = make_fx(lambda *tensors: tuple(step(*map(torch.clone, tensors))))(*examples)
        pure = make_fx(torch.func.functionalize(recorded))(*examples)
        plain = make_fx(pure, _IN_PLACE_REWRITES)(*examples)
        # torch would warn from C++ that an operator is mapped slowly, which only tracing does.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        mapped = make_fx(torch.vmap(plain), _IN_PLACE_REWRITES)(*batches)
        outputs = [ACTION, *(f"next_{name}" for name in inputs[1:])]
        try:
            return export_onnx(mapped, batches, input_names=inputs, output_names=outputs)
        except torch.onnx.OnnxExporterError:
            # Decomposing is the fallback, since a whole operator is faster than its parts.
            parts = {**core_aten_decompositions(), **get_decompositions(_COMPOSITE_OPERATORS)}
            simple = _replace_copy_casts(make_fx(mapped, parts | _IN_PLACE_REWRITES)(*batches))
            return export_onnx(simple, batches, input_names=inputs, output_names=outputs)
