"""Recorded episodes as a policy saw them, and what any policy would have done in them."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.services import Agent, PolicyStart
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import PolicySpec


def decisions(paths: Trajectories) -> Array:
    """The rows of states in which the policy acted; its action and reward are in the next row."""
    return np.delete(np.arange(len(paths.states)), paths.starts + paths.lengths - 1)


def network_inputs(paths: Trajectories, spaces: Spaces, bundle: Bundle) -> Arrays:
    """Each state's observation after the bundle's normalisation and frame stack."""
    assert bundle.description.spaces
    due = {spec.name: spec.shape for spec in bundle.description.spaces.observations}
    prepare = [Preprocessor(s, bundle, due[s.name]) for s in spaces.observations if s.name in due]
    inputs = {p.name: np.zeros((len(paths.states), *p.shape), dtype=np.float32) for p in prepare}
    for episodes, rows, observations in _ticks(paths, spaces):
        for each in prepare:
            inputs[each.name][rows] = each(episodes, observations[each.name], len(paths))
    return inputs


def actions_along(paths: Trajectories, spaces: Spaces, agent: Agent, policy: PolicySpec) -> Array:
    """The action that `policy` prefers in each state, having seen the episode up to there."""
    seeds = np.zeros(len(paths), dtype=np.uint64)
    start = PolicyStart(policy=policy.replace(stochastic=False), spaces=spaces, seeds=seeds)
    actions = np.zeros_like(paths.actions)
    with closing(agent.open(start)) as session:
        for episodes, rows, observations in _ticks(paths, spaces):
            actions[rows] = session.act(episodes, observations)
    return actions


def _ticks(paths: Trajectories, spaces: Spaces) -> Iterator[tuple[Array, Array, Arrays]]:
    """Yields, tick by tick, the episodes still under way, their rows and their observations."""
    specs = spaces.observations
    edges = np.cumsum([spec.size for spec in specs])[:-1]
    for tick in range(paths.lengths.max(initial=0)):
        episodes = np.flatnonzero(paths.lengths > tick)
        rows = paths.starts[episodes] + tick
        parts = zip(specs, np.split(paths.states[rows], edges, axis=1), strict=True)
        yield episodes, rows, {s.name: p.reshape(-1, *s.shape).astype(s.dtype) for s, p in parts}
