"""Finds, validates and replays the failures of trained reinforcement-learning agents.

The names in `__all__` are public; every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from policyfuzz.api import check, estimate, replay, report, resume, run, study
    from policyfuzz.campaign import Campaign
    from policyfuzz.server import Server
    from policyfuzz_services.core.errors import InfrastructureError, PolicyfuzzError, SetupError

__all__ = [
    "Campaign",
    "InfrastructureError",
    "PolicyfuzzError",
    "Server",
    "SetupError",
    "check",
    "estimate",
    "replay",
    "report",
    "resume",
    "run",
    "study",
]

_MODULES = {"Campaign": "policyfuzz.campaign", "Server": "policyfuzz.server"}


def __getattr__(name: str) -> Any:
    # Late, so that the command line answers before NumPy and Arrow have loaded.
    if name not in __all__:
        raise AttributeError(f"module 'policyfuzz' has no attribute {name!r}")
    default = "policyfuzz_services.core.errors" if name.endswith("Error") else "policyfuzz.api"
    return getattr(importlib.import_module(_MODULES.get(name, default)), name)


def __dir__() -> list[str]:
    return __all__
