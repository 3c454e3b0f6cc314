"""Finds, validates and replays the failures of trained reinforcement-learning agents.

The names in `__all__`, here and in `policyfuzz.plugins`, are public; other modules are internal.
Each loads when it is first used, so that the command line starts without the services.
`__init__.pyi` has their signatures for editors and type checkers.
"""

import importlib
import importlib.util
from typing import Any

# Importing it turns the libraries' telemetry off.
import policyfuzz_services  # noqa: F401

_MODULES = {
    "Campaign": "policyfuzz.campaign",
    "InfrastructureError": "policyfuzz_services.domain.errors",
    "PolicyfuzzError": "policyfuzz_services.domain.errors",
    "SafetyMonitor": "policyfuzz_services.monitor.service",
    "Server": "policyfuzz.server",
    "SetupError": "policyfuzz_services.domain.errors",
    "check": "policyfuzz.api",
    "init": "policyfuzz.api",
    "resume": "policyfuzz.api",
    "run": "policyfuzz.api",
}


def __getattr__(name: str) -> Any:
    """Returns a public name: one of `_MODULES`, or the function of a job."""
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    if name == "__all__":
        return __dir__()
    # Python asks here before it imports a submodule, which must not load every job.
    if not name.startswith("_") and not importlib.util.find_spec(f"{__name__}.{name}"):
        from policyfuzz.api import JOB_FUNCTIONS

        if name in JOB_FUNCTIONS:
            return JOB_FUNCTIONS[name]
    raise AttributeError(f"module 'policyfuzz' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Returns the public names."""
    from policyfuzz_services.jobs.registry import JOBS

    return sorted([*_MODULES, *JOBS])
