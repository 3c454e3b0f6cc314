"""How long a passing failure is retried."""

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
    """Retries one piece of work for `patience` seconds of waiting, however long its attempts take.

    Waiting for an overloaded service spends none, and a change in `progress` restores it all.
    """
    waited, reached = 0.0, progress()

    def is_spent(state: tenacity.RetryCallState) -> bool:
        nonlocal waited, reached
        if reached != (now := progress()):
            waited, reached = 0.0, now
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
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, UnavailableError) and not isinstance(error, unless)
        ),
        wait=tenacity.wait_random_exponential(multiplier=0.1, min=0.05, max=3),
        stop=is_spent,
        sleep=sleep,
        reraise=True,
    )
