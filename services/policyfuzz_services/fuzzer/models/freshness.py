"""MDPFuzz's density of trajectories, and its verdict on which are fresh."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model, Positive
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.statistics import (
    OutlierDetector,
    RunningMoments,
    split_trajectories,
)
from policyfuzz_services.fuzzer.models.mixture import STARTING_POINTS, Mixture
from policyfuzz_services.fuzzer.strategy import Share

_GROUP = 64
_STEPS_PER_LEARNED_PAIR = 10


class FreshnessSettings(Model):
    components: Annotated[Count, Field(le=100)] = 10
    """Gaussians in each mixture."""
    update_rate: Annotated[Positive, Field(lt=1)] = 0.1
    """The weight of each new point."""
    fresh_below: Positive | None = None
    """The density below which a trajectory is fresh, on raw states. The published 0.02 marks
    most of the first few hundred, and hardly any later. None standardises the states, and
    uses `fresh_share`.
    """
    update_below: Positive = 0.1
    """With `fresh_below`: the density below which the mixtures learn a trajectory."""
    fresh_share: Share = 0.1
    """A trajectory is fresh, and learned, if its log density per step is in this lowest
    share of the last 1,000. They come in bursts, since an update replaces much of the model.
    """


class Freshness:
    """A trajectory's density is p(s0) times the product of min(1, p(s, s') / p(s)) over its steps.

    Without `fresh_below` it works on standardised states, and compares the density per step with
    that of recent trajectories.
    """

    saved = ("_states", "_pairs", "_moments", "_surprising")

    def __init__(self, settings: FreshnessSettings) -> None:
        self._settings = settings
        self._states = Mixture(settings.components, settings.update_rate)
        self._pairs = Mixture(settings.components, settings.update_rate)
        self._moments = RunningMoments()
        self._surprising = OutlierDetector(None, settings.fresh_share)

    def calibrate(self, paths: Trajectories) -> None:
        if self._settings.fresh_below is None:
            self._moments.add(paths.states)

    def observe(self, paths: Trajectories) -> Array:
        """Marks the fresh trajectories, and learns from the improbable ones."""
        if not self._states.started:
            self._start(paths)
        return np.concatenate(
            [self._observe_group(group) for group in split_trajectories(paths, _GROUP)]
        )

    def log_density(self, paths: Trajectories) -> Array:
        return self._score(self._moments.standardise(paths.states), paths)[0]

    def _start(self, paths: Trajectories) -> None:
        enough = self._settings.components + STARTING_POINTS + 1
        row = int(np.minimum(paths.lengths, enough).argmax())
        states = self._moments.standardise(paths[row : row + 1].states)
        self._states.start(states)
        self._pairs.start(_pairs(states)[: max(1, len(states) - 1)])

    def _observe_group(self, paths: Trajectories) -> Array:
        states = self._moments.standardise(paths.states)
        log_densities, pair_logs = self._score(states, paths)
        if self._settings.fresh_below is None:
            steps = np.maximum(paths.lengths - 1, 1)
            fresh = learned = self._surprising.observe(-log_densities / steps)
        else:
            fresh = log_densities < math.log(self._settings.fresh_below)
            learned = log_densities < math.log(self._settings.update_below)
        if learned.any():
            starts = paths.starts[learned]
            spans = zip(starts.tolist(), (paths.lengths[learned] - 1).tolist(), strict=True)
            rows = np.concatenate([start + _rarest(pair_logs[start:][:n]) for start, n in spans])
            self._states.update(states[starts])
            if len(rows):
                self._pairs.update(np.hstack([states[rows], states[rows + 1]]))
        return fresh

    def _score(self, states: Array, paths: Trajectories) -> tuple[Array, Array]:
        """Returns the log density of each trajectory, and that of the pair that each row starts."""
        # Far from all components the floor makes every ratio 1, which hides the oddest steps.
        floored = self._settings.fresh_below is not None
        state_logs = self._states.log_density(states, floored)
        pair_logs = self._pairs.log_density(_pairs(states), floored)
        ratios = np.minimum(pair_logs - state_logs, 0)
        ratios[paths.starts + paths.lengths - 1] = 0
        return state_logs[paths.starts] + np.add.reduceat(ratios, paths.starts), pair_logs


def _pairs(states: Array) -> Array:
    """Joins each row to the next. The pair that an episode's last row starts means nothing."""
    return np.hstack([states, np.roll(states, -1, axis=0)])


def _rarest(pair_logs: Array) -> Array:
    count = max(1, len(pair_logs) // _STEPS_PER_LEARNED_PAIR)
    return np.argsort(pair_logs, kind="stable")[:count]
