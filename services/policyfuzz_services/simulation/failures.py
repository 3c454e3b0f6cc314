"""Pins a failure in a batch on the cases that cause it."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from policyfuzz_services.core.environment import EnvironmentInfo
from policyfuzz_services.core.errors import EpisodeError, HangError, PolicyfuzzError, describe
from policyfuzz_services.core.records import Results
from policyfuzz_services.core.services import Job
from policyfuzz_services.core.tasks import Task

_log = logging.getLogger(__name__)


@contextmanager
def blamed_on_environment() -> Iterator[None]:
    try:
        yield
    except PolicyfuzzError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise EpisodeError(
            f"The environment raised {describe(error)} "
            f"({Path(frame.filename).name}, line {frame.lineno})."
        ) from error


def isolating_failures(
    attempt: Callable[[Job], Task[Results]], job: Job, info: EnvironmentInfo, failed: bool = False
) -> Task[Results]:
    """Runs a job, and splits it on failure. A case that fails again, alone, ends as `ERROR`.

    Args:
        failed: Whether these cases were part of an attempt that has already failed.
    """
    count = len(job.cases)
    try:
        return (yield from attempt(job))
    except EpisodeError as error:
        _log.debug("An attempt at %d cases failed", count, exc_info=error)
        if failed and count == 1:
            return info.error_results([str(error)], job.needs)
        # Each hang costs a whole timeout, so halving would be the slow way to find one.
        size = 1 if isinstance(error, HangError) else (count + 1) // 2
    parts = []
    for start in range(0, count, size):
        part = replace(job, cases=job.cases[start : start + size])
        parts.append((yield from isolating_failures(attempt, part, info, failed=True)))
    return Results.concatenate(parts)
