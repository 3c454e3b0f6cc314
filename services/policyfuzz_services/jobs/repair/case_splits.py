"""A repair's training, selection and held-out cases, and the runs of policies on them."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Needs, Results, Trajectories
from policyfuzz_services.domain.services import Agent, Policies
from policyfuzz_services.domain.spec import PolicySpec, ResolvedSpec
from policyfuzz_services.domain.streams import Stream, generator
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
    policies: Policies
    agent: Agent
    """Runs policies in this process."""
    seed: int
    held_out_size: int

    @cached_property
    def held_out(self) -> Cases:
        """Random cases that decide nothing and are never trained on."""
        return self._drawn(self.held_out_size, generator(self.seed, Stream.REPAIR_HELD_OUT))

    @cached_property
    def selection(self) -> Cases:
        """Random cases on which checkpoints are chosen."""
        rng = generator(self.seed, Stream.REPAIR_SELECTION)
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
        return int(generator(self.seed, Stream.REPAIR_FUZZING).integers(2**31))

    def training_rng(self) -> np.random.Generator:
        return generator(self.seed, Stream.REPAIR_TRAINING)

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
