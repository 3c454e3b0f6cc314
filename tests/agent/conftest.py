from dataclasses import dataclass

import numpy as np
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import CampaignSpec
from tests.support.services import rollout

SEEDS = (3, 4, 5)
HORIZON = 12


@dataclass
class Prepared:
    services: object
    spec: CampaignSpec

    @property
    def cautions(self):
        """The severity of each of the agent's notices that is more than information, by code."""
        return {each.code: each.severity for each in self.spec.agent.notices if each.is_caution}

    def facts(self, code):
        return [notice.facts for notice in self.spec.agent.notices if notice.code == code]

    def returns(self):
        env = self.spec.env.with_wrappers_of(self.spec.agent)
        cases = Cases.of(np.array(SEEDS, dtype=float)[:, None])
        return pytest.approx(rollout(self.services, env, self.spec.agent, cases).returns, abs=1e-3)


@pytest.fixture
def prepare(local):
    """Sets up a campaign from the options of `run`, with the services in this process."""

    def prepared(file=None, trust_code=False, **options):
        setup = Setup.of(file, {"horizon": HORIZON} | options, trust_code)
        return Prepared(local, setup.spec(local.metrics.put_policy, local.simulation.describe))

    return prepared


def plain_returns(env, act, start=lambda: None, seeds=SEEDS):
    returns = []
    for seed in seeds:
        start()
        observation, total = env.reset(seed=seed)[0], 0.0
        for _ in range(HORIZON):
            observation, reward, terminated, *_ = env.step(act(observation))
            total += float(reward)
            if terminated:
                break
        returns.append(total)
    return np.array(returns)


def greedy(model, normaliser=None):
    seen = normaliser.normalize_obs if normaliser else np.asarray
    return lambda observation: model.predict(seen(observation), deterministic=True)[0]
