"""Finds the cases that cause an error in a batch, so that the other cases still get results."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import EpisodeError, UnstableError
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Rollout, Task

_MAX_PARTS = 64
# Each error costs two new processes, and a rollout with this many is broken anyway.
_MAX_FRESH_ERRORS = 8
_log = logging.getLogger(__name__)


def run_isolating_instability(
    attempt: Callable[[Rollout], Task[Results]], rollout: Rollout, info: EnvironmentInfo
) -> Task[Results]:
    """Runs a rollout in which episodes that diverge end as `ERROR`, and the others run again."""
    try:
        return (yield from attempt(rollout))
    except UnstableError as error:
        if not error.rows:
            raise
        unstable = np.array(error.rows)
        parts = [info.error_results([str(error)] * len(unstable), rollout.needs)]
    others = np.setdiff1d(np.arange(len(rollout.cases)), unstable)
    if len(others):
        # In halves, so that many cases that diverge at different steps cost few reruns.
        for part in _split(replace(rollout, cases=rollout.cases[others]), 2):
            parts.append((yield from run_isolating_instability(attempt, part, info)))
    return Results.concatenate(parts)[np.argsort(np.concatenate([unstable, others]))]


def run_isolating_errors(
    attempt: Callable[[Rollout], Task[Results]],
    rollout: Rollout,
    info: EnvironmentInfo,
    failed: bool = False,
) -> Task[Results]:
    """Runs a rollout, and halves it after an error. A case that fails alone ends as `ERROR`.

    Args:
        failed: Whether these cases were part of an attempt that has already failed.
    """
    try:
        results: Results | None = yield from attempt(rollout)
    except EpisodeError as error:
        _log.debug("An attempt at %d cases failed", len(rollout.cases), exc_info=error)
        recurs = failed and len(rollout.cases) == 1
        results = info.error_results([str(error)], rollout.needs) if recurs else None
    if results is not None:
        if rollout.stop_on_error:
            info.refuse_errors(rollout.cases, results)
        return results
    parts = []
    for part in _split(rollout, 2):
        parts.append((yield from run_isolating_errors(attempt, part, info, failed=True)))
    return Results.concatenate(parts)


class RolloutWorker(Protocol):
    """A worker that runs rollouts, and whose process is replaced after each error."""

    @property
    def is_fresh(self) -> bool:
        """Whether the worker's process has run no episode yet."""

    def run(self, rollout: Rollout, isolate: bool) -> Task[Results]:
        """Runs a rollout. With `isolate`, the worker itself finds the failing cases."""


def run_in_fresh_workers(
    worker: RolloutWorker, rollout: Rollout, info: EnvironmentInfo
) -> Task[Results]:
    """Runs a rollout, and retries the cases of a failed part in new worker processes.

    A case ends as `ERROR` only if it fails again as the first case of a new process. What earlier
    episodes have leaked or damaged is thus never blamed on a sound case.
    """
    waiting, finished = [replace(rollout, stop_on_error=False)], []
    failures = errors = 0
    while waiting:
        part, is_fresh = waiting.pop(), worker.is_fresh
        try:
            finished.append((yield from worker.run(part, isolate=errors >= _MAX_FRESH_ERRORS)))
        except EpisodeError as error:
            recurs = failures and is_fresh and len(part.cases) == 1
            failures += 1
            if not recurs:
                # Not in halves, since each failure costs a process, and each hang a timeout.
                waiting += reversed(_split(part, _MAX_PARTS))
                continue
            finished.append(info.error_results([str(error)], rollout.needs))
            errors += 1
        if rollout.stop_on_error:
            info.refuse_errors(part.cases, finished[-1])
    results = Results.concatenate(finished)
    if failures == 1 and not errors and len(finished) > 1:
        # They failed side by side, and never alone.
        return results.flagged(Flag.RAN_ALONE)
    return results


def _split(rollout: Rollout, parts: int) -> list[Rollout]:
    """Splits a rollout into at most `parts` rollouts of about equal size."""
    return rollout.in_parts(-(-len(rollout.cases) // parts))
