"""Turns one step of a torch policy for one robot, with its state, into a batched ONNX graph.

Exports a torch module to ONNX without a word on the terminal.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from policyfuzz_services.agent.bundle import STATE_PREFIX, Bundle, BundleDescription
from policyfuzz_services.agent.conversion.onnx_batching import NewEpisode, first_difference
from policyfuzz_services.agent.torchscript_policy import last_line
from policyfuzz_services.domain.spaces import OBSERVATION


def exported(module: Any, examples: tuple[torch.Tensor, ...], **options: Any) -> bytes:
    graph = io.BytesIO()
    # On an error the exporter prints its whole graph from C++, whatever `verbose` says.
    silent = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
    with warnings.catch_warnings(), silent, torch.no_grad():
        # The warnings concern branches on data, for which the callers test the result.
        warnings.simplefilter("ignore")
        torch.onnx.export(module, examples, graph, dynamo=False, **options)  # type: ignore[arg-type]
    return graph.getvalue()


Step = Callable[..., Sequence[torch.Tensor]]
"""From a flat observation and the states, which start at zero, to the action and next states."""

# Mapping over a batch fixes its size. A pass of this many rows is near the cheapest for each.
_ROWS = 64
_ACTION = "action"
aten = torch.ops.aten


def _slice_scatter(
    whole: torch.Tensor,
    part: torch.Tensor,
    axis: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> torch.Tensor:
    size = whole.shape[axis]
    places = range(size)[start:end:step]
    if step == 1:
        before, after = (
            whole.narrow(axis, 0, places.start),
            whole.narrow(axis, places.stop, size - places.stop),
        )
        return torch.cat([each for each in (before, part, after) if each.shape[axis]], axis)
    order = list(range(size))
    for offset, place in enumerate(places):
        order[place] = size + offset
    return torch.cat([whole, part], axis).index_select(axis, torch.tensor(order))


def _select_scatter(whole: torch.Tensor, part: torch.Tensor, axis: int, index: int) -> torch.Tensor:
    index %= whole.shape[axis]
    return _slice_scatter(whole, part.unsqueeze(axis), axis, index, index + 1)


# What is left of writing in place, in operations that ONNX has and that can be mapped.
_REWRITTEN: dict[Any, Callable[..., Any]] = {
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


# Tracing leaves these inner forms of ordinary layers, which the exporter does not know.
_COMPOSITE = [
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
    """A module has no graph. The text completes "It cannot be converted, since"."""


def bundle_of(
    step: Step, examples: Sequence[torch.Tensor], new_episode: NewEpisode, algorithm: str
) -> Bundle:
    """`examples` are an observation and the states. The result is checked with `new_episode`."""
    try:
        graph = _traced(step, examples)
        difference = first_difference(graph, _ACTION, new_episode)
    except Exception as error:
        problem = last_line(error)
        raise NotConvertibleError(f"it has no form in ONNX ({problem:.120})") from error
    if difference is not None:
        raise NotConvertibleError(
            f"its graph acts differently from step {difference} of an episode on, as if it drew "
            "random numbers or branched on its data"
        )
    return Bundle(
        BundleDescription(algorithm=algorithm, deterministic_because=NO_DISTRIBUTION), graph
    )


def _with_plain_casts(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """The exporter knows a cast only as `to`, which tracing always turns into `_to_copy`."""
    for node in module.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        node.target = aten.to.dtype
        node.args, node.kwargs = (node.args[0], node.meta["val"].dtype), {}
    module.recompile()
    return module


def _traced(step: Step, examples: Sequence[torch.Tensor]) -> bytes:
    inputs = [OBSERVATION, *(f"{STATE_PREFIX}{index}" for index in range(len(examples) - 1))]
    batches = tuple(each.expand(_ROWS, *each.shape).clone() for each in examples)
    # Without oneDNN and the JIT's fusion, a recurrent layer is plain arithmetic.
    with warnings.catch_warnings(), ExitStack() as settings, torch.no_grad():
        warnings.simplefilter("ignore")
        settings.enter_context(torch.backends.mkldnn.flags(enabled=False))
        settings.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        recorded = make_fx(lambda *given: tuple(step(*(each.clone() for each in given))))(*examples)
        pure = make_fx(torch.func.functionalize(recorded))(*examples)
        plain = make_fx(pure, _REWRITTEN)(*examples)
        # It would print from C++ that an operator is mapped slowly, which only tracing does.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
        mapped = make_fx(torch.vmap(plain), _REWRITTEN)(*batches)
        outputs = [_ACTION, *(f"next_{name}" for name in inputs[1:])]
        try:
            return exported(mapped, batches, input_names=inputs, output_names=outputs)
        except torch.onnx.OnnxExporterError:
            # Only now, since an operator is faster than its parts.
            parts = {**core_aten_decompositions(), **get_decompositions(_COMPOSITE), **_REWRITTEN}
            simple = _with_plain_casts(make_fx(mapped, parts)(*batches))
            return exported(simple, batches, input_names=inputs, output_names=outputs)
