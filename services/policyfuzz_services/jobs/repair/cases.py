"""A repair's cases: the held-out and selection sets, the stored tests, and rounds of training."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import pyarrow.compute as pc

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.records import Cases, Needs, Results, Trajectories
from policyfuzz_services.domain.services import Agent, PolicyStore
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.jobs.repair.exploration import ExplorationPolicy
from policyfuzz_services.metrics.store.directory import IS_COUNTED_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_from_table
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.random_cases import draw_env_seeds

_TYPICAL_EPISODES = 64
_MOST_DRAWS = 20
_MOST_STORED_CASES = 20_000
_ROUND_SIZE, _LEAST_ROUNDS = 200, 10
_HARD_SHARE = 0.6
_FIRST_CRASH_RATE, _LEAST_CRASH_RATE, _CRASH_RATE_STEP = 0.4, 0.01, 0.3


@dataclass(frozen=True, kw_only=True)
class CaseSplits:
    """The held-out, selection and training cases of a repair, and runs of policies on them."""

    evaluator: Evaluator
    policies: PolicyStore
    """The store from which workers load policies."""
    agent: Agent
    """The service that runs policies in this process."""
    seed: int
    held_out_size: int
    reseeds_crashes: bool = False
    """Whether the stored crashes share one environment seed, which training must not learn."""

    @property
    def spec(self) -> ResolvedSpec:
        """The agent and the environment that are being repaired."""
        return self.evaluator.manifest.spec

    @property
    def info(self) -> EnvironmentInfo:
        """The description of the environment."""
        return self.evaluator.info

    @cached_property
    def held_out(self) -> Cases:
        """Random cases that decide nothing and are never trained on."""
        rng = stream_rng(self.seed, RandomStream.REPAIR_HELD_OUT)
        return self._draw_unique(self.held_out_size, rng)

    @cached_property
    def selection(self) -> Cases:
        """Random cases on which the best weights are chosen."""
        rng = stream_rng(self.seed, RandomStream.REPAIR_SELECTION)
        return self.draw_training_cases(max(1, self.held_out_size // 2), rng)

    @cached_property
    def baseline(self) -> Results:
        """The original agent's results on the held-out cases."""
        results = self.run(self.spec.agent, self.held_out)
        if not results.complete.any():
            raise SetupError(f"The environment refused all {len(results)} held-out cases.")
        return results

    @cached_property
    def typical_episodes(self) -> Trajectories:
        """Some episodes of the original agent, from which a method takes its scales."""
        return self.record(self.spec.agent, self.selection[:_TYPICAL_EPISODES])

    def is_trainable(self, cases: Cases) -> Array:
        """Returns a mask of the cases that are not held out."""
        return np.isin(cases.hashes(), self.held_out.hashes(), invert=True)

    def draw_training_cases(self, count: int, rng: np.random.Generator) -> Cases:
        """Returns up to `count` random cases outside the held-out set."""
        for _ in range(_MOST_DRAWS):
            drawn = self._draw_unique(count, rng)
            if len(cases := drawn[self.is_trainable(drawn)]):
                return cases
        raise SetupError(
            "The held-out cases cover nearly all that this environment has, which leaves none to "
            "train on; lower --held-out, or run the campaign with --env-seed vary."
        )

    def reseed_crashes(self, crashes: Cases, rng: np.random.Generator) -> Cases:
        """Returns stored crashes to train on, with new environment seeds if they share one."""
        if not self.reseeds_crashes:
            return crashes
        cases = replace(crashes, env_seeds=draw_env_seeds(self.spec, len(crashes), rng))
        return cases[self.is_trainable(cases)]

    def upload_policy(self, bundle: Bundle) -> PolicySpec:
        """Makes a bundle available to the workers, and returns the agent's spec with it."""
        return self.spec.agent.replace(policy=self.policies.put_policy(bundle.to_bytes()))

    def run(
        self,
        policy: PolicySpec,
        cases: Cases,
        trajectories: Literal["none", "all"] = "none",
        rerun: int = 0,
        cached: bool = True,
    ) -> Results:
        """Runs a policy on cases. Trajectories hold what it saw, after any disturbances."""
        needs = Needs(trajectories=trajectories, seen=bool(self.spec.env.disturbances))
        return self.evaluator.run(cases, policy=policy, needs=needs, rerun=rerun, cached=cached)

    def record(self, policy: PolicySpec, cases: Cases) -> Trajectories:
        """Runs a policy on cases, and returns the trajectories."""
        trajectories = self.run(policy, cases, "all").trajectories
        assert trajectories is not None
        return trajectories

    def _draw_unique(self, count: int, rng: np.random.Generator) -> Cases:
        """Draws `count` random cases, and drops the repeats, which a paired test would miscount."""
        cases = self.evaluator.draw_cases(count, rng)
        kept = cases[np.sort(np.unique(cases.hashes(), return_index=True)[1])]
        return replace(kept, ids=np.arange(len(kept)))


@dataclass(frozen=True)
class Dataset:
    """The stored tests that a repair learns from, in the order in which they were found.

    None is held out, and no two have the same episode.
    """

    crashes: Cases
    passes: Cases

    @classmethod
    def read(cls, campaigns: Sequence[CampaignDirectory], splits: CaseSplits) -> "Dataset":
        """Reads the crashes that count against the agent, and the passes, of some campaigns."""
        crashes = _read_distinct(campaigns, IS_COUNTED_CRASH, splits)
        return cls(crashes, _read_distinct(campaigns, IS_PASS, splits))


class HardCases:
    """The campaign's crashes and those met in training, each with its recent crash rate."""

    saved = ("cases", "crash_rates")

    def __init__(self, crashes: Cases) -> None:
        self.cases = crashes
        self.crash_rates = np.full(len(crashes), _FIRST_CRASH_RATE)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Returns the rows of `count` cases, drawn in proportion to their crash rates.

        No row comes twice, since a case gets the same noise throughout a round.
        """
        keys = np.log(self.crash_rates + _LEAST_CRASH_RATE) + rng.gumbel(size=len(self.cases))
        return np.argsort(-keys)[:count]

    def update(self, drawn: Array, cases: Cases, crashed: Array) -> None:
        """Updates the rates of the `drawn` rows from a round, and adds its new crashes.

        `cases` and `crashed` hold the drawn cases first, and then fresh ones.
        """
        rates = self.crash_rates
        rates[drawn] += _CRASH_RATE_STEP * (crashed[: len(drawn)] - rates[drawn])
        new = cases[crashed & np.isin(cases.hashes(), self.cases.hashes(), invert=True)]
        self.cases = Cases.concatenate([self.cases, new])
        self.crash_rates = np.append(rates, np.full(len(new), _FIRST_CRASH_RATE))


class TrainingRounds:
    """Spends a budget of episodes in rounds, each on hard cases and on fresh ones."""

    saved: ClassVar = {"finished": "_finished", "rng": "_rng", "hard_cases": "_hard"}

    def __init__(self, splits: CaseSplits, crashes: Cases, episodes: int) -> None:
        """Divides a budget of episodes into rounds, and takes the crashes as hard cases."""
        self._splits, self._episodes, self._tracks_crashes = splits, episodes, bool(crashes)
        self._rng = stream_rng(splits.seed, RandomStream.REPAIR_TRAINING)
        self._hard = HardCases(splits.reseed_crashes(crashes, self._rng))
        self._total = max(math.ceil(episodes / _ROUND_SIZE), min(_LEAST_ROUNDS, episodes))
        self._finished = 0

    def run(self, explorer: ExplorationPolicy, cached: bool) -> Iterator[tuple[Results, float]]:
        """Runs the remaining rounds, each with the policy's weights as they are by then.

        Yields:
            A round's complete episodes, and the share of the budget that has been spent.
        """
        splits, hard, episodes, total = self._splits, self._hard, self._episodes, self._total
        for number in range(self._finished + 1, total + 1):
            size = episodes * number // total - episodes * (number - 1) // total
            drawn = hard.draw(int(size * _HARD_SHARE), self._rng)
            fresh = splits.draw_training_cases(size - len(drawn), self._rng)
            cases = Cases.concatenate([hard.cases[drawn], fresh])
            policy = splits.upload_policy(explorer.to_bundle()).replace(stochastic=True)
            results = splits.run(policy, cases, "all", rerun=number, cached=cached)
            if self._tracks_crashes:
                hard.update(drawn, cases, results.crashed)
            self._finished = number
            if results.complete.any():
                yield results[results.complete], number / total


def _read_distinct(
    campaigns: Sequence[CampaignDirectory], where: pc.Expression, splits: CaseSplits
) -> Cases:
    """Returns a case for each different episode among the stored tests that `where` selects."""
    columns = ["id", "input", "env_seed", "trajectory_hash"]
    parts = [splits.held_out[:0]]
    seen = np.zeros(0, dtype=np.uint64)
    for table in itertools.chain.from_iterable(c.tables(columns, where) for c in campaigns):
        cases, hashes = cases_from_table(table, splits.info), table["trajectory_hash"].to_numpy()
        first = np.sort(np.unique(hashes, return_index=True)[1])
        # Another input may give a held-out case's very episode, and so would teach its answer.
        taken = np.append(seen, splits.baseline.trajectory_hashes)
        rows = first[splits.is_trainable(cases[first]) & ~np.isin(hashes[first], taken)]
        parts.append(cases[rows])
        seen = np.append(seen, hashes[rows])
        if len(seen) >= _MOST_STORED_CASES:
            break
    return Cases.concatenate(parts)[:_MOST_STORED_CASES]
