"""Retries of work that has met a passing failure."""

import time
from collections.abc import Callable
from typing import Any

import tenacity

from policyfuzz_services.domain.errors import OverloadedError, UnavailableError
from policyfuzz_services.runtime.logs import events

PATIENCE_SECONDS = 120.0


def make_retrier(
    patience: float,
    sleep: Callable[[float], Any] = time.sleep,
    *,
    unless: type[UnavailableError] | tuple[()] = (),
    progress: Callable[[], int] = lambda: 0,
) -> tenacity.Retrying:
    """Returns a retrier that repeats one piece of work after an `UnavailableError`.

    The retrier gives up after `patience` seconds of waiting, however long its attempts take.
    Waiting for an overloaded service spends none, and a change in `progress` restores it all.
    """
    waited, last_progress = 0.0, progress()

    def is_spent(state: tenacity.RetryCallState) -> bool:
        """Counts the coming wait, and returns whether the patience has run out."""
        nonlocal waited, last_progress
        if last_progress != (latest := progress()):
            waited, last_progress = 0.0, latest
        assert state.outcome
        if isinstance(error := state.outcome.exception(), OverloadedError):
            return False
        if waited >= patience:
            return True
        if not waited:
            events.info("%s Retrying for %g s.", error, patience)
        waited += state.upcoming_sleep
        return False

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnavailableError)
        & tenacity.retry_if_not_exception_type(unless),
        wait=tenacity.wait_random_exponential(multiplier=0.1, min=0.05, max=3),
        stop=is_spent,
        sleep=sleep,
        reraise=True,
    )
