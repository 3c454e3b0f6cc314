"""Ports that stay free until a test's process listens on them, also across its restarts."""

import itertools
import os
import random
import socket

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
# Below those that the system hands to outgoing connections, and apart from other workers'.
_OWN = range(10_000 + _WORKER, 32_768, _WORKERS)
# Shuffled, so that two test runs on one machine seldom meet.
_ports = itertools.cycle(random.SystemRandom().sample(_OWN, len(_OWN)))


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in itertools.islice(filter(_is_free, _ports), count)]


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True
