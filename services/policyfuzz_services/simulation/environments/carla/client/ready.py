"""A readiness check that disturbs no episode: `python -m` this module with a HOST:PORT."""

import sys

from policyfuzz_services.simulation.environments.carla.client import connection

_WORLD_SECONDS = 20.0


def main(address: str) -> None:
    """Exits with an error unless the server at `address` has the right version and a world."""
    try:
        client = connection.connect(address)
        # A server tells its version long before it has a world.
        client.set_timeout(_WORLD_SECONDS)
        client.get_world()
    except (RuntimeError, connection.RefusalError) as error:
        sys.exit(f"CARLA is not ready: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
