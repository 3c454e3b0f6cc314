"""Tests whether a case gives one episode, whatever runs before it or beside it."""

import functools
import time
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases, Flag, Outcome, Results
from policyfuzz_services.domain.services import Rollout
from policyfuzz_services.rollout.runner import Runner

ROUND = 8
_STEPS_PER_CASE, _SECONDS_PER_CASE = 40, 0.04


@dataclass(frozen=True)
class Independence:
    shares_state: bool = False
    """Episodes repeat, but only if they run one at a time."""
    unrepeatable: Cases | None = None


def examine_independence(runner: Runner, job: Rollout) -> Independence:
    """Takes the cases round by round, and fewer of them if their episodes are long or slow."""
    steps_left = _STEPS_PER_CASE * len(job.cases)
    deadline = time.monotonic() + _SECONDS_PER_CASE * len(job.cases)
    shares_state = False
    for part in job.in_parts(ROUND):
        # In one rollout, since spreading them over the workers would keep them apart.
        together = runner.finish(functools.partial(runner.simulation.rollout, part))
        rows = np.flatnonzero(together.outcomes != Outcome.ERROR)[::-1]
        if len(rows):
            alone = replace(part, env=part.env.replace(one_at_a_time=True), cases=part.cases[rows])
            first = runner.run(alone)
            if not same_episodes(together[rows], first).all():
                again = runner.run(replace(alone, cases=alone.cases[::-1]))[::-1]
                if not (repeats := same_episodes(first, again)).all():
                    return Independence(unrepeatable=alone.cases[~repeats])
                shares_state = True
        shares_state |= bool(together.has(Flag.RAN_ALONE).any())
        steps_left -= int(together.steps.sum())
        if steps_left <= 0 or time.monotonic() > deadline:
            break
    return Independence(shares_state)


def same_episodes(first: Results, second: Results) -> Array:
    return np.asarray(
        (first.trajectory_hashes == second.trajectory_hashes)
        & (first.returns == second.returns)
        & (first.outcomes == second.outcomes)
    )
