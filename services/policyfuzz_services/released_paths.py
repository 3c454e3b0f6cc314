"""Keeps the module paths working that released plug-ins and deployment files name."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

_ROOT = "policyfuzz_services."
_DOMAIN = ("batches", "environment", "errors", "model", "records", "spaces", "spec", "summary")
MOVED = {
    **{f"core.{name}": f"domain.{name}" for name in _DOMAIN},
    "rpc.probe": "runtime.rpc.probe",
    "simulation.benchmark": "simulation.environments.benchmark",
    "simulation.carla.client.ready": "simulation.environments.carla.client.ready",
    "simulation.mountain_car": "simulation.environments.mountain_car",
}


class ReleasedPaths:
    """A finder and loader for `sys.meta_path`. A former path gives the very same module."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if any(f"{_ROOT}{path}".startswith(f"{name}.") for path in MOVED):
            return ModuleSpec(name, None, is_package=True)
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_current(module.__name__))

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        spec: Any = importlib.util.find_spec(_current(name))
        code: CodeType = spec.loader.get_code(spec.name)
        return code


def _current(name: str) -> str:
    return _ROOT + MOVED[name.removeprefix(_ROOT)]
