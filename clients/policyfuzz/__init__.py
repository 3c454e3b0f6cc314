"""Finds, validates and replays the failures of trained reinforcement-learning agents.

The names in `__all__`, here and in `policyfuzz.plugins`, are public; other modules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

# It turns the libraries' telemetry off.
import policyfuzz_services  # noqa: F401

if TYPE_CHECKING:
    from policyfuzz.api import (
        check,
        compare,
        envelope,
        estimate,
        evaluate_monitor,
        init,
        regress,
        repair,
        replay,
        report,
        resume,
        run,
        signoff,
        study,
        train_monitor,
        triage,
    )
    from policyfuzz.campaign import Campaign
    from policyfuzz.server import Server
    from policyfuzz_services.domain.errors import InfrastructureError, PolicyfuzzError, SetupError
    from policyfuzz_services.monitor.service import SafetyMonitor

__all__ = [
    "Campaign",
    "InfrastructureError",
    "PolicyfuzzError",
    "SafetyMonitor",
    "Server",
    "SetupError",
    "check",
    "compare",
    "envelope",
    "estimate",
    "evaluate_monitor",
    "init",
    "regress",
    "repair",
    "replay",
    "report",
    "resume",
    "run",
    "signoff",
    "study",
    "train_monitor",
    "triage",
]

_MODULES = {
    "Campaign": "policyfuzz.campaign",
    "SafetyMonitor": "policyfuzz_services.monitor.service",
    "Server": "policyfuzz.server",
}


def __getattr__(name: str) -> Any:
    # Late, so that the command line answers before NumPy and Arrow have loaded.
    if name not in __all__:
        raise AttributeError(f"module 'policyfuzz' has no attribute {name!r}")
    default = "policyfuzz_services.domain.errors" if name.endswith("Error") else "policyfuzz.api"
    return getattr(importlib.import_module(_MODULES.get(name, default)), name)


def __dir__() -> list[str]:
    return __all__
