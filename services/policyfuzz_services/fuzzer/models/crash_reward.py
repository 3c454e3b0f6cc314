"""The bandit's reward for a test: highest for a crash that is unlike the earlier ones."""

import numpy as np
from scipy.spatial.distance import cdist

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.statistics import Reservoir, RunningMoments

_REMEMBERED = 512
# A behaviour's neighbourhood reaches this share of the usual distance between two crashes.
_REACH = 0.5


class CrashReward:
    """Rewards only a crash that counts and has a new trajectory, and a new behaviour most."""

    saved = ("_trajectories", "_moments", "_known")

    def __init__(self, behaviour_size: int, least_pay: float) -> None:
        self._least_reward = least_pay
        self._trajectories = HashSet()
        self._moments = RunningMoments()
        self._known = Reservoir(_REMEMBERED, (behaviour_size,))

    def reward(self, results: Results, rng: np.random.Generator) -> Array:
        """Returns a value from 0 to 1 for each test, and remembers the crashes."""
        assert results.descriptors is not None
        rows = np.flatnonzero(results.counted)
        rows = rows[self._trajectories.add(results.trajectory_hashes[rows])]
        reward = np.zeros(len(results))
        if len(rows):
            columns = [results.descriptors, results.final_states, results.steps, results.returns]
            behaviours = np.column_stack(columns)[rows]
            self._moments.add(behaviours)
            novelty = 1 / (1 + self._neighbours(behaviours))
            reward[rows] = self._least_reward + (1 - self._least_reward) * novelty
            self._known.add(behaviours, rng)
        return reward

    def _neighbours(self, behaviours: Array) -> Array:
        """Estimates how many earlier crashes, those of this batch included, behaved alike."""
        new, known = map(self._moments.standardise, (behaviours, self._known.rows))
        # Two standardised rows are on average twice their number of varying columns apart, squared.
        reach = _REACH**2 * 2 * max(1, np.ptp(np.vstack([new, known]), axis=0).astype(bool).sum())
        within = np.tril(cdist(new, new, "sqeuclidean") < reach, -1).sum(axis=1)
        before = (cdist(new, known, "sqeuclidean") < reach).sum(axis=1)
        return np.asarray(within + before * self._known.seen / max(1, len(known)))


def behaviour_size(descriptor_size: int, state_size: int) -> int:
    return descriptor_size + state_size + 2
