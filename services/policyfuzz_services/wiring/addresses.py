"""The services, and where each listens unless it is told otherwise."""

_NAMES = ("campaign", "simulation", "agent", "validation", "fuzzer", "metrics")

DEFAULT_ADDRESSES = {name: f"127.0.0.1:{50051 + index}" for index, name in enumerate(_NAMES)}
"""The services that run a campaign."""

LISTENING = {**DEFAULT_ADDRESSES, "monitor": "127.0.0.1:50057"}
