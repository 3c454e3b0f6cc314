"""What a repair learns from: campaigns' tests, and rounds of cases drawn from them.

A repair's training, selection and held-out cases, and the runs of policies on them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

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
from policyfuzz_services.jobs.repair.exploration import Explorer
from policyfuzz_services.metrics.store.directory import IS_COUNTED_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_from_table
from policyfuzz_services.rollout.random_cases import draw_cases, draw_env_seeds
from policyfuzz_services.rollout.runner import Runner

_USUAL_EPISODES = 64
_MOST_DRAWS = 20


@dataclass(frozen=True, kw_only=True)
class CaseSplits:
    spec: ResolvedSpec
    reseeds_crashes: bool = False
    """Whether the stored crashes share one environment seed, which training must not learn."""
    info: EnvironmentInfo
    runner: Runner
    policies: PolicyStore
    agent: Agent
    """Runs policies in this process."""
    seed: int
    held_out_size: int

    @cached_property
    def held_out(self) -> Cases:
        """Random cases that decide nothing and are never trained on."""
        return self._drawn(self.held_out_size, stream_rng(self.seed, RandomStream.REPAIR_HELD_OUT))

    @cached_property
    def selection(self) -> Cases:
        """Random cases on which checkpoints are chosen."""
        rng = stream_rng(self.seed, RandomStream.REPAIR_SELECTION)
        return self.fresh(max(1, self.held_out_size // 2), rng)

    @cached_property
    def baseline(self) -> Results:
        """The original agent on the held-out cases."""
        results = self.run(self.spec.agent, self.held_out)
        if not results.complete.any():
            raise SetupError(f"The environment refused all {len(results)} held-out cases.")
        return results

    @cached_property
    def usual(self) -> Trajectories:
        """Some episodes of the original agent, from which a method takes its scales."""
        return self.paths(self.spec.agent, self.selection[:_USUAL_EPISODES])

    @property
    def fuzzing_seed(self) -> int:
        return int(stream_rng(self.seed, RandomStream.REPAIR_FUZZING).integers(2**31))

    def training_rng(self) -> np.random.Generator:
        return stream_rng(self.seed, RandomStream.REPAIR_TRAINING)

    def is_open(self, cases: Cases) -> Array:
        """Marks the cases that may be trained on."""
        return np.isin(cases.hashes(), self.held_out.hashes(), invert=True)

    def fresh(self, count: int, rng: np.random.Generator) -> Cases:
        """Up to `count` random cases outside the held-out set."""
        for _ in range(_MOST_DRAWS):
            drawn = self._drawn(count, rng)
            if len(cases := drawn[self.is_open(drawn)]):
                return cases
        raise SetupError(
            "The held-out cases cover nearly all that this environment has, which leaves none to "
            "train on; lower --held-out, or run the campaign with --env-seed vary."
        )

    def to_practise(self, crashes: Cases, rng: np.random.Generator) -> Cases:
        """Returns the stored crashes. If they share a seed, each draws one as fresh cases do."""
        if not self.reseeds_crashes:
            return crashes
        cases = replace(crashes, env_seeds=draw_env_seeds(self.spec, len(crashes), rng))
        return cases[self.is_open(cases)]

    def policy_of(self, bundle: Bundle) -> PolicySpec:
        """The campaign's agent with other weights."""
        return self.spec.agent.replace(policy=self.policies.put_policy(bundle.to_bytes()))

    def run(
        self,
        policy: PolicySpec,
        cases: Cases,
        trajectories: Literal["none", "all"] = "none",
        rerun: int = 0,
    ) -> Results:
        needs = Needs(trajectories=trajectories, seen=bool(self.spec.env.disturbances))
        results = self.runner.run(self.spec.env, policy, cases, needs=needs, rerun=rerun)
        self.info.refuse_errors(cases, results)
        return results

    def paths(self, policy: PolicySpec, cases: Cases) -> Trajectories:
        paths = self.run(policy, cases, "all").trajectories
        assert paths is not None
        return paths

    def _drawn(self, count: int, rng: np.random.Generator) -> Cases:
        """Without repeats, which a paired test would count as independent."""
        sample = functools.partial(self.runner.simulation.sample, self.spec.agent_env)
        cases = draw_cases(sample, self.spec, count, rng)
        kept = cases[np.sort(np.unique(cases.hashes(), return_index=True)[1])]
        return replace(kept, ids=np.arange(len(kept)))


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
        return cls(*(_distinct(campaigns, where, splits) for where in (IS_COUNTED_CRASH, IS_PASS)))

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
        cases, hashes = cases_from_table(table, splits.info), table["trajectory_hash"].to_numpy()
        first = np.sort(np.unique(hashes, return_index=True)[1])
        # Another input may give a held-out case's very episode, and so would teach its answer.
        taken = np.append(seen, splits.baseline.trajectory_hashes)
        rows = first[splits.is_open(cases[first]) & ~np.isin(hashes[first], taken)]
        parts.append(cases[rows])
        seen = np.append(seen, hashes[rows])
        if len(seen) >= MOST_EPISODES:
            break
    return Cases.concatenate(parts)[:MOST_EPISODES]
