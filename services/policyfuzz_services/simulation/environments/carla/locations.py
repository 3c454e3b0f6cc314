"""What belongs to a machine rather than to a campaign: its CARLA servers and its PCLA checkout.

No spec holds these, so a campaign directory moves between machines, and the client of a service
cannot point it at a host or at code. Whoever starts the process sets them in its environment.
"""

import os
from pathlib import Path

from policyfuzz_services.domain.model import split_address

CARLA, PCLA = "POLICYFUZZ_CARLA", "POLICYFUZZ_PCLA"
DEFAULT_CARLA = "127.0.0.1:2000"


def carla_servers() -> tuple[str, ...]:
    """Returns the HOST:PORT of each CARLA server that this process's environment names."""
    named = os.environ.get(CARLA, "").replace(",", " ").split() or [DEFAULT_CARLA]
    parts = (split_address(address, DEFAULT_CARLA) for address in named)
    return tuple(dict.fromkeys(f"{host}:{port}" for host, port in parts))


def pcla_checkout() -> Path | None:
    """Returns the folder of PCLA that this process's environment names, or None."""
    return Path(named).expanduser().absolute() if (named := os.environ.get(PCLA)) else None
