"""Exports a torch module to ONNX without a word on the terminal."""

import io
import warnings
from typing import Any
from unittest import mock

import torch


def exported(module: Any, examples: tuple[torch.Tensor, ...], **options: Any) -> bytes:
    graph = io.BytesIO()
    # On an error the exporter prints its whole graph from C++, whatever `verbose` says.
    silent = mock.patch.object(torch._C, "_jit_onnx_log", lambda *_: None, create=True)
    with warnings.catch_warnings(), silent, torch.no_grad():
        # The warnings concern branches on data, for which the callers test the result.
        warnings.simplefilter("ignore")
        torch.onnx.export(module, examples, graph, dynamo=False, **options)  # type: ignore[arg-type]
    return graph.getvalue()
