"""The program of a worker process: runs one job after another until its parent goes away."""

import logging
import os
import pickle
import sys

from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.errors import PolicyfuzzError
from policyfuzz_services.core.logs import current_campaign
from policyfuzz_services.core.records import Prefixes
from policyfuzz_services.core.tasks import complete, throttled
from policyfuzz_services.simulation.pipes import Pipes

HEARTBEAT_SECONDS = 0.2


def main() -> None:
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What an environment reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Leaving at once also ends a hung episode when the parent has been killed.
    pipes = Pipes(incoming, outgoing, on_close=lambda: os._exit(0))
    sys.path[:], log_level, pickled_factory = pipes.receive()
    logging.basicConfig()
    logging.getLogger("policyfuzz_services").setLevel(log_level)
    simulation = pickle.loads(pickled_factory)()

    def judge(prefixes: Prefixes) -> Array:
        pipes.send(prefixes)
        stop: Array = pipes.receive()
        return stop

    while True:
        campaign, job = pipes.receive()
        current_campaign.set(campaign)
        try:
            simulation.describe(job.env)
            pipes.send(None)
            task = throttled(simulation.rollout(job), HEARTBEAT_SECONDS)
            pipes.send(complete(task, judge, on_heartbeat=lambda: pipes.send(None)))
        except PolicyfuzzError as error:
            pipes.send(error)


if __name__ == "__main__":
    main()
