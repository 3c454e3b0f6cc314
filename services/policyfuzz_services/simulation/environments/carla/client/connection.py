"""A CARLA client that is safe to use. Only child processes import this, since it can abort."""

import os
import re

import carla

from policyfuzz_services.simulation.environments.carla.client.calls import RefusalError

_STATED_RELEASE = "POLICYFUZZ_CARLA_RELEASE"
_GREETING_SECONDS = 4.0
# The parent keeps the deadlines: the client's own do not cover all the ways in which it hangs.
_CALL_SECONDS = 3_600.0


def connect(address: str) -> carla.Client:
    """A client that has found no server, or lost one, never recovers; make another."""
    host, _, port = address.rpartition(":")
    client = carla.Client(host.strip("[]"), int(port), worker_threads=2)
    ours, theirs = client.get_client_version(), greet(client)
    # The client itself only warns, and then aborts when it is asked for the world.
    release = _release(theirs) or _release(os.environ.get(_STATED_RELEASE, "").strip())
    if theirs == ours:
        return client
    if not release:
        raise RefusalError(
            f"The CARLA server at {address} gives the version {theirs:.40}, as if built from "
            f"source; set {_STATED_RELEASE} to the release that it is based on."
        )
    if release != _release(ours):
        raise RefusalError(
            f"The CARLA server at {address} is version {release}, but the carla package is "
            f"{ours}; install the same version of both (carla 0.9.15 needs Python 3.10)."
        )
    return client


def greet(client: carla.Client) -> str:
    """Returns the server's version, which a living server tells at once, however busy it is."""
    client.set_timeout(_GREETING_SECONDS)
    version: str = client.get_server_version()
    client.set_timeout(_CALL_SECONDS)
    return version


def _release(version: str) -> str:
    """Builds from source add a suffix, or give only a commit, which names no release."""
    return found[0] if (found := re.match(r"\d+\.\d+\.\d+", version)) else ""
