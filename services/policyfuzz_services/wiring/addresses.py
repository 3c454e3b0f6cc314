"""The services, and where each listens unless it is told otherwise."""

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import split_address

_NAMES = ("campaign", "simulation", "agent", "validation", "fuzzer", "metrics")

DEFAULT_ADDRESSES = {name: f"127.0.0.1:{50051 + index}" for index, name in enumerate(_NAMES)}
"""The services that run a campaign."""

ALL = "all"
LISTENING = {**DEFAULT_ADDRESSES, "monitor": "127.0.0.1:50057", ALL: DEFAULT_ADDRESSES["campaign"]}


def consecutive_addresses(listen: str) -> dict[str, str]:
    """Places the other services on the loopback ports after that of the campaign service."""
    _, port = split_address(listen)
    if not 0 < port <= 65_536 - len(_NAMES):
        raise SetupError(
            f"All services need {len(_NAMES)} ports in a row, which {port} cannot start."
        )
    return {name: f"127.0.0.1:{port + index}" for index, name in enumerate(_NAMES)}
