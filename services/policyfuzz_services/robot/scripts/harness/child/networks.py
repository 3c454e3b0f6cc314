"""Takes control at the calls of networks, and keeps them on one thread of the CPU."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.robot.scripts.harness.child.calls import NetworkCall
from policyfuzz_services.robot.scripts.harness.child.control import Control
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, do_nothing, patch
from policyfuzz_services.robot.scripts.harness.child.source import Source
from policyfuzz_services.robot.scripts.harness.messages import NO_GRADIENTS, NO_OPTIMISER

_ONNX_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}


class _Calls(threading.local):
    """Passes the outermost calls of networks to the control."""

    is_inside = False

    def __init__(self, control: Control) -> None:
        self._control = control

    def make(self, call: NetworkCall) -> Any:
        """Returns the result of a call, which is no policy's if it takes no array."""
        self.is_inside = True
        try:
            if call.inputs:
                self._control.call_network(call)
            else:
                call.run()
        finally:
            self.is_inside = False
        return call.result


def install(control: Control, imports: Imports, source: Source) -> None:
    """Patches torch and ONNX Runtime when the script imports them."""
    calls = _Calls(control)
    files: dict[Any, str | None] = {}
    imports.after("torch", partial(_patch_torch_loading, control, files))
    imports.after("torch", partial(_patch_torch_calls, control, calls, source, files))
    imports.after("onnxruntime", partial(_patch_onnx_runtime, control, calls))


def _file_of(control: Control, source: Any) -> str | None:
    """Notes and returns the user's file that a network is loaded from; None if there is none."""
    path = getattr(source, "name", None) if hasattr(source, "read") else source
    if not isinstance(path, str | os.PathLike) or control.files.is_written(path):
        return None
    control.files.read[file := str(Path(path).absolute())] = None
    return file


def _uncompiled(model: Any = None, **_: Any) -> Any:
    """Takes the place of `torch.compile`, whose work every episode would have to repeat."""
    return _uncompiled if model is None else model


def _patch_torch_loading(control: Control, files: dict[Any, str | None], torch: Any) -> None:
    """Makes torch load onto the CPU, and notes the file of each TorchScript module."""
    torch.set_num_threads(1)
    patch(torch, set_num_threads=do_nothing, compile=_uncompiled)
    patch(torch.cuda, **dict.fromkeys(("set_device", "synchronize", "empty_cache"), do_nothing))
    load, load_script = torch.load, torch.jit.load

    @wraps(load)
    def load_on_cpu(f: Any, map_location: Any = None, *args: Any, **keywords: Any) -> Any:
        return load(f, "cpu", *args, **keywords)

    @wraps(load_script)
    def load_script_on_cpu(f: Any, map_location: Any = None, *args: Any, **keywords: Any) -> Any:
        module = load_script(control.files.for_reading(f), "cpu", *args, **keywords)
        files[module._c] = _file_of(control, f)
        return module

    patch(torch, load=load_on_cpu)
    patch(torch.jit, load=load_script_on_cpu)


def _patch_torch_calls(
    control: Control, calls: _Calls, source: Source, files: dict[Any, str | None], torch: Any
) -> None:
    """Takes control at the methods of TorchScript modules, and at the outermost other modules."""
    module_type, script_type = torch.nn.Module, torch.jit.ScriptModule
    initialise, call_module = module_type.__init__, module_type.__call__
    call_method = torch.ScriptMethod.__call__
    modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call(kind: str, file: str | None, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if calls.is_inside or torch._C._get_tracing_state():
            return function(*args, **keywords)
        given = args, keywords
        made = NetworkCall(kind, file, lambda given: function(*given[0], **given[1]), given)
        if kind == "module":
            made.module = function.args[0] if isinstance(function, partial) else function.__self__
        return calls.make(made)

    @wraps(initialise)
    def initialise_noted(module: Any, /, *args: Any, **keywords: Any) -> None:
        control.has_network = True
        initialise(module, *args, **keywords)
        modules[id(module)] = module

    def freeze_weights() -> None:
        # Without this, a recurrent policy's state keeps the gradients' graph of all its steps.
        for module in list(modules.values()):
            for weights in module.parameters(recurse=False):
                weights.requires_grad_(False)

    def call_any_module(module: Any, /, *args: Any, **keywords: Any) -> Any:
        if calls.is_inside or isinstance(module, script_type):
            return call_module(module, *args, **keywords)
        return call("module", None, partial(call_module, module), *args, **keywords)

    @lru_cache
    def file_of(method: Any) -> str | None:
        return files.get(method.owner) if method.name == "forward" else None

    def call_any_method(method: Any, /, *args: Any, **keywords: Any) -> Any:
        return call("torchscript", file_of(method), partial(call_method, method), *args, **keywords)

    def watched_forward(function: Callable[..., Any]) -> Callable[..., Any]:
        is_eager = isinstance(getattr(function, "__self__", None), module_type)
        return partial(call, "module", None, function) if is_eager else function

    patch(module_type, __init__=initialise_noted, __call__=call_any_module)
    patch(torch.ScriptMethod, __call__=call_any_method)
    source.hooks.forward = watched_forward
    control.shortcuts[NO_GRADIENTS] = freeze_weights
    control.shortcuts[NO_OPTIMISER] = partial(torch._C._set_graph_executor_optimize, False)


def _patch_onnx_runtime(control: Control, calls: _Calls, runtime: Any) -> None:
    """Takes control at a session's `run`."""
    session_type = runtime.InferenceSession
    initialise, run = session_type.__init__, session_type.run

    def initialise_on_cpu(
        session: Any, path_or_bytes: Any, sess_options: Any = None, *_: Any, **__: Any
    ) -> None:
        options = sess_options or runtime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_profiling, options.optimized_model_filepath = False, ""
        is_path = not isinstance(path_or_bytes, bytes)
        model = control.files.for_reading(path_or_bytes) if is_path else path_or_bytes
        initialise(session, model, options, ["CPUExecutionProvider"])
        session.policyfuzz_file = _file_of(control, path_or_bytes)
        session.policyfuzz_outputs = [output.name for output in session.get_outputs()]
        control.has_network = True

    def run_watched(
        session: Any, output_names: Any, input_feed: Any, run_options: Any = None
    ) -> Any:
        if calls.is_inside:
            return run(session, output_names, input_feed, run_options)
        if any(isinstance(values, list) for values in input_feed.values()):
            types = {part.name: _ONNX_TYPES.get(part.type) for part in session.get_inputs()}
            input_feed = {name: np.asarray(v, types.get(name)) for name, v in input_feed.items()}
        return calls.make(
            NetworkCall(
                "onnx",
                session.policyfuzz_file,
                lambda feed: run(session, output_names, feed, run_options),
                input_feed,
                output_names or session.policyfuzz_outputs,
            )
        )

    patch(session_type, __init__=initialise_on_cpu, run=run_watched, set_providers=do_nothing)
