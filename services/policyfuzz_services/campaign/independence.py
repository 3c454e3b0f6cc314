"""Tests whether a case gives one episode, whatever runs before it or beside it."""

import time
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases, Flag, Outcome, Results
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.rollout.runner import Runner

_ROUND = 8
_STEPS_PER_CASE, _SECONDS_PER_CASE = 40, 0.04


@dataclass(frozen=True)
class Independence:
    shares_state: bool = False
    """Episodes repeat, but only if they run one at a time."""
    unrepeatable: Cases | None = None


def examine_independence(
    runner: Runner, env: EnvironmentSpec, policy: PolicySpec, cases: Cases
) -> Independence:
    """Takes the cases round by round, and fewer of them if their episodes are long or slow."""
    steps_left = _STEPS_PER_CASE * len(cases)
    deadline = time.monotonic() + _SECONDS_PER_CASE * len(cases)
    shares_state, alone = False, env.replace(one_at_a_time=True)
    for start in range(0, len(cases), _ROUND):
        part = cases[start : start + _ROUND]
        # In one rollout, since spreading them over the workers would keep them apart.
        together = runner.rollout(env, policy, part)
        if len(rows := np.flatnonzero(together.outcomes != Outcome.ERROR)):
            first = runner.run(alone, policy, part[rows[::-1]])[::-1]
            if not same_episodes(together[rows], first).all():
                repeats = same_episodes(first, runner.run(alone, policy, part[rows]))
                if not repeats.all():
                    return Independence(unrepeatable=part[rows[~repeats]])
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
