"""`python -m tests.campaign.signalled_command SIGNAL ARGUMENTS...` runs a policyfuzz command that
sends itself the signal right after its campaign's first checkpoint, however fast the machine is.
"""

import os
import signal
import sys
import threading

from policyfuzz.cli import main
from policyfuzz_services.campaign import checkpointer
from policyfuzz_services.runtime.supervisor import Run

number = signal.Signals[sys.argv.pop(1)]
stop_requested = threading.Event()
commit, request_stop = checkpointer.Checkpointer.commit, Run.request_stop


def commit_and_signal(*arguments):
    summary = commit(*arguments)
    if summary.active:
        os.kill(os.getpid(), number)
        stop_requested.wait()
    return summary


def request_stop_and_go_on(run, reason):
    request_stop(run, reason)
    stop_requested.set()


checkpointer._MIN_INTERVAL_SECONDS = 0
checkpointer.Checkpointer.commit, Run.request_stop = commit_and_signal, request_stop_and_go_on
# Under a shell's background job, the process would inherit that Ctrl-C is ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
