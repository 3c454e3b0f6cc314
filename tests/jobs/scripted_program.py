"""A job's child program that does no work, and behaves as its settings say."""

import os
import threading

from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.runtime.child_program import pipes_to_parent


def main():
    pipes = pipes_to_parent(on_close=lambda: None)
    behaviour, _ = pipes.receive()
    pipes.send(JobProgress(stage="started"))
    if behaviour == "die":
        os._exit(7)
    if behaviour == "hang":
        threading.Event().wait()
    pipes.send('{"answer": 42}')
