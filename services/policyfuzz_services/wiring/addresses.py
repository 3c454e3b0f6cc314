"""The services, and where each listens unless it is told otherwise."""

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import split_address

_SERVICES = ("campaign", "simulation", "agent", "validation", "fuzzer", "metrics")

DEFAULT_ADDRESSES = {name: f"127.0.0.1:{50051 + index}" for index, name in enumerate(_SERVICES)}
"""The default address of each service that a campaign needs."""

ALL = "all"
LISTENING = {**DEFAULT_ADDRESSES, "monitor": "127.0.0.1:50057", ALL: DEFAULT_ADDRESSES["campaign"]}
"""The default address for each argument of `policyfuzz serve`."""


def consecutive_addresses(listen: str) -> dict[str, str]:
    """Returns each service's address for `serve all`: loopback ports in a row from `listen`'s."""
    _, port = split_address(listen)
    if not 0 < port <= 65_536 - len(_SERVICES):
        raise SetupError(
            f"All services need {len(_SERVICES)} ports in a row, which {port} cannot start."
        )
    return {name: f"127.0.0.1:{port + index}" for index, name in enumerate(_SERVICES)}
