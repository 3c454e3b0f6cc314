"""Finds the cases that cause an error in a batch, so that the other cases still get results."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import EpisodeError, UnstableError
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.services import Rollout, Task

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
        for part in split_rollout(replace(rollout, cases=rollout.cases[others]), 2):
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
    for part in split_rollout(rollout, 2):
        parts.append((yield from run_isolating_errors(attempt, part, info, failed=True)))
    return Results.concatenate(parts)


def split_rollout(rollout: Rollout, parts: int) -> list[Rollout]:
    """Splits a rollout into at most `parts` rollouts of about equal size."""
    return rollout.split_cases(-(-len(rollout.cases) // parts))
