"""Long work as a generator, so that it crosses a pipe or a gRPC stream without extra threads.

A task yields None as a sign of life, or `Prefixes`, to which the caller sends back a mask of the
episodes to stop. Closing the generator cancels the work.
"""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeAlias, TypeVar

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Prefixes

T = TypeVar("T")
Task: TypeAlias = Generator[Prefixes | None, Array | None, T]


def stop_none(prefixes: Prefixes) -> Array:
    return np.zeros(len(prefixes), dtype=bool)


def complete(
    task: Task[T],
    judge: Callable[[Prefixes], Array] = stop_none,
    on_heartbeat: Callable[[], None] = lambda: None,
) -> T:
    """Runs a task to its end. An exception from either callback cancels it."""
    with closing(task):
        answer = None
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            if event is None:
                answer = None
                on_heartbeat()
            else:
                answer = judge(event)


def throttled(task: Task[T], seconds: float) -> Task[T]:
    """Passes on at most one heartbeat in `seconds`."""
    with closing(task):
        answer = None
        last = time.monotonic()
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = None
            if event is not None or time.monotonic() - last >= seconds:
                answer = yield event
                last = time.monotonic()
