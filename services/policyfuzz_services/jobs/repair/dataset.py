"""What a repair learns from: campaigns' tests, and rounds of cases drawn from them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.jobs.repair.case_splits import CaseSplits
from policyfuzz_services.jobs.repair.exploration import Explorer
from policyfuzz_services.metrics.store.directory import COUNTS, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of

MOST_EPISODES = 20_000
_ROUND = 200
_LEAST_ROUNDS = 10
_HARD_SHARE = 0.6
_FIRST_RATE, _LEAST_RATE, _FADING = 0.4, 0.01, 0.3


@dataclass(frozen=True)
class Dataset:
    """Cases in the order they were found, none of them held out and none with another's episode."""

    crashes: Cases
    passes: Cases

    @classmethod
    def of(cls, campaigns: Sequence[CampaignDirectory], splits: CaseSplits) -> "Dataset":
        return cls(*(_distinct(campaigns, where, splits) for where in (COUNTS, IS_PASS)))

    def without_crashes(self) -> "Dataset":
        return Dataset(self.crashes[:0], self.passes)


def rounds(
    explorer: Explorer, splits: CaseSplits, crashes: Cases, episodes: int
) -> Iterator[tuple[Results, float]]:
    """Runs the explorer as it is at each turn, on hard cases and on fresh ones.

    Yields:
        The complete episodes, and the share of `episodes` that has been spent.
    """
    rng = splits.training_rng()
    hard = HardCases(splits.to_practise(crashes, rng))
    count = max(-(-episodes // _ROUND), min(_LEAST_ROUNDS, episodes))
    for number in range(1, count + 1):
        size = episodes * number // count - episodes * (number - 1) // count
        chosen = hard.draw(int(size * _HARD_SHARE), rng)
        cases = Cases.concatenate([hard.cases[chosen], splits.fresh(size - len(chosen), rng)])
        policy = splits.policy_of(explorer.bundle()).replace(stochastic=True)
        results = splits.run(policy, cases, "all", rerun=number)
        if crashes:
            hard.learn(chosen, cases, results.crashed)
        if results.complete.any():
            yield results[results.complete], number / count


class HardCases:
    """The campaign's crashes and those met in training, each with how often it crashed lately."""

    def __init__(self, crashes: Cases) -> None:
        self.cases = crashes
        self._rates = np.full(len(crashes), _FIRST_RATE)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Without repeats, since a case gets the same noise throughout a round."""
        keys = np.log(self._rates + _LEAST_RATE) + rng.gumbel(size=len(self._rates))
        return np.argsort(-keys)[:count]

    def learn(self, drawn: Array, cases: Cases, crashed: Array) -> None:
        """`cases` are those that were drawn, and then fresh ones."""
        self._rates[drawn] += _FADING * (crashed[: len(drawn)] - self._rates[drawn])
        new = cases[crashed & np.isin(cases.hashes(), self.cases.hashes(), invert=True)]
        self.cases = Cases.concatenate([self.cases, new])
        self._rates = np.append(self._rates, np.full(len(new), _FIRST_RATE))


def _distinct(
    campaigns: Sequence[CampaignDirectory], where: pc.Expression, splits: CaseSplits
) -> Cases:
    columns = ["id", "input", "env_seed", "trajectory_hash"]
    parts = [splits.held_out[:0]]
    seen = np.zeros(0, dtype=np.uint64)
    for table in itertools.chain.from_iterable(c.tables(columns, where) for c in campaigns):
        cases, hashes = cases_of(table, splits.info), table["trajectory_hash"].to_numpy()
        first = np.sort(np.unique(hashes, return_index=True)[1])
        # Another input may give a held-out case's very episode, and so would teach its answer.
        taken = np.append(seen, splits.baseline.trajectory_hashes)
        rows = first[splits.is_open(cases[first]) & ~np.isin(hashes[first], taken)]
        parts.append(cases[rows])
        seen = np.append(seen, hashes[rows])
        if len(seen) >= MOST_EPISODES:
            break
    return Cases.concatenate(parts)[:MOST_EPISODES]
