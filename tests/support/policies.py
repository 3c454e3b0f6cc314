"""Asking a bundle for actions, outside any episode."""

import copy

import numpy as np
from gymnasium.vector.utils import batch_space

from policyfuzz_services.domain.gym_compat import spaces_from_gymnasium
from policyfuzz_services.domain.services import PolicyStart


def sample(space, count):
    """Returns `count` seeded samples of a Gymnasium space, as one batch."""
    batched = batch_space(copy.deepcopy(space), count)
    batched.seed(0)
    return batched.sample()


def open_session(services, bundle, observation, action, count, masks=False, **settings):
    """Stores a bundle, and opens a session in which it acts for `count` episodes."""
    start = PolicyStart(
        policy=services.stored(bundle, **settings),
        spaces=spaces_from_gymnasium(observation, action, masks),
        seeds=np.arange(count, dtype=np.uint64),
    )
    return services.agent.open(start)


def act(session, observations, rows=None):
    """Returns the session's actions for a batch of observations, by default for all rows."""
    named = observations if isinstance(observations, dict) else {"observation": observations}
    return session.act(np.arange(len(next(iter(named.values())))) if rows is None else rows, named)
