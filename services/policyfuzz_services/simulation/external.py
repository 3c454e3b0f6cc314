"""Rollouts on a simulator that is a server of its own, and so needs no worker process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from policyfuzz_services.domain.errors import OverloadedError
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.services import Rollout
from policyfuzz_services.domain.tasks import Task

_POLL_SECONDS = 0.1


def in_turns(run: Callable[[Rollout], Task[Results]], rollout: Rollout) -> Task[Results]:
    """Runs the cases one by one, each once a simulator is free."""
    parts: list[Results] = []
    while len(parts) < len(rollout.cases):
        single = replace(rollout, cases=rollout.cases[len(parts) : len(parts) + 1])
        try:
            parts.append((yield from _with_heartbeats(run(single))))
        except OverloadedError:
            yield None
    return Results.concatenate(parts)


def _with_heartbeats(task: Task[Results]) -> Task[Results]:
    """Shows signs of life while the task is blocked, as in loading a town or an agent."""
    context = copy_context()
    # The thread ends first, since a generator cannot be closed while it runs.
    with closing(task), ThreadPoolExecutor(1, thread_name_prefix="external") as thread:
        answer = None
        while True:
            event: Any = thread.submit(context.run, task.send, answer)
            while not wait([event], _POLL_SECONDS).done:
                yield None
            if isinstance(end := event.exception(), StopIteration):
                results: Results = end.value
                return results
            answer = yield event.result()
