"""A simulation that can put a little noise on an agent's actions."""

from pathlib import Path

import numpy as np

from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.domain.actions import Actions
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.noise import Noise
from policyfuzz_services.domain.services import Agent, PolicySession, PolicyStart
from policyfuzz_services.domain.spaces import ACTION_MASK, TensorSpec
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.simulation.service import LocalSimulation


def default_noise(action: TensorSpec) -> float:
    """A choice cannot change a little, so it changes seldom, yet often enough to be felt."""
    return 0.001 if action.kind == "box" else 0.01


class ShakenPolicy(PolicySpec):
    """A policy with noise on its actions. Only a `shaking_simulation` knows what that means."""

    noise: float
    """The deviation, as a share of a real action's range; or the chance of a random choice."""


def shaking_simulation(policies: Path, code: CodeAccess) -> LocalSimulation:
    return LocalSimulation(ShakingAgent(LocalAgent(PolicyFolder(policies).get_policy, code)), code)


class ShakingAgent:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def open(self, start: PolicyStart) -> PolicySession:
        session = self._agent.open(start)
        if isinstance(start.policy, ShakenPolicy):
            return _ShakenSession(session, start, start.policy.noise)
        return session


class _ShakenSession:
    def __init__(self, session: PolicySession, start: PolicyStart, size: float) -> None:
        self._session, self._size = session, size
        self._spec = start.spaces.action
        self._actions = Actions(self._spec)
        # Apart from the noise that a stochastic policy takes from the same seeds.
        self._noise = Noise(~start.seeds)
        low, high = self._spec.bounds()
        self._span = np.where(np.isfinite(high - low), high - low, 1.0)

    def act(self, rows: Array, observations: Arrays) -> Array:
        actions, spec = self._session.act(rows, observations), self._spec
        if spec.kind == "box":
            shift = self._noise.normal(rows, spec.size).reshape(actions.shape)
            return self._actions.from_values(actions + self._size * self._span * shift)
        if self._actions.is_choice:
            scores = self._noise.uniform(rows, sum(spec.choices))
            drawn = self._actions.from_scores(scores, observations.get(ACTION_MASK))
        else:
            drawn = self._actions.from_values(self._noise.uniform(rows, spec.size).round())
        slips = self._noise.uniform(rows, spec.size).reshape(actions.shape) < self._size
        return np.where(slips, drawn, actions)

    def close(self) -> None:
        self._session.close()
