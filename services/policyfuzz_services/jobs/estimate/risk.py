"""Learns from finished tests which cases are likely to fail.

The *risk* of a case is a score that only has to rank cases. No rate or bound rests on its size.
"""

from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.jobs.estimate.network import Ensemble
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.scores import ScoredCases

_HARMONICS, _MAX_WAVY_AXES, _MAX_CHOICES = 3, 16, 32
_NEAR_MISS_LABEL, _NEAR_MISS_SHARE, _MIN_NEAR_MISSES = 0.5, 0.025, 20
_MIN_CHECK_WEIGHT = 0.15
_PREDICTED_ROWS = 1_024
_MAX_EXAMPLES = 40_000
# More threads would round the products in another way.
_THREADS = ThreadpoolController()


@dataclass(frozen=True, kw_only=True, eq=False)
class Examples(Batch):
    """Finished tests to learn from: their positions, and how near to failing they came."""

    positions: Array
    margins: Array
    broken: Array
    has_rule_margin: Array

    @classmethod
    def of(cls, scored: ScoredCases, space: NormalSpace) -> "Examples":
        """Returns the examples among scored cases, which are those that ran to their end."""
        scored = scored[scored.complete]
        return cls(
            positions=space.to_positions(scored.cases),
            margins=np.nan_to_num(scored.margins, nan=np.inf),
            broken=scored.broken,
            has_rule_margin=scored.has_rule_margin,
        )


class Features:
    """Turns the positions of cases into the inputs of a network."""

    def __init__(self, space: NormalSpace) -> None:
        self._coordinates = coordinates = space.coordinates
        self._bounded = [axis for axis, c in enumerate(coordinates) if not c.normal]
        # A gait fails in narrow windows of a push's time, and a policy in bands of its commands.
        wavy = [axis for axis in self._bounded if coordinates[axis].role != "disturbance"]
        self._wavy = wavy if len(wavy) <= _MAX_WAVY_AXES else []
        self._choices = [a for a, c in enumerate(coordinates) if 2 < len(c.labels) <= _MAX_CHOICES]
        axes = {c.name: axis for axis, c in enumerate(coordinates) if c.kind == "real"}
        self._vectors = [
            (axis, axes[f"{name[:-1]}y"])
            for name, axis in axes.items()
            if name.endswith("_x") and f"{name[:-1]}y" in axes
        ]

    def __call__(self, positions: Array) -> Array:
        """Returns the values, waves of some, a mark for each choice, and each push's polar form."""
        values = positions.copy()
        values[:, self._bounded] = 12**0.5 * (values[:, self._bounded] - 0.5)
        columns = [values]
        for axis in self._wavy:
            angles = np.outer(positions[:, axis], np.arange(1, _HARMONICS + 1, dtype=np.float32))
            columns += [np.sin(2 * np.pi * angles), np.cos(2 * np.pi * angles)]
        for axis in self._choices:
            coordinate = self._coordinates[axis]
            choices = coordinate.quantiles(positions[:, axis]) - (coordinate.low or 0)
            columns.append(choices[:, None] == np.arange(len(coordinate.labels)))
        for x, y in self._vectors:
            size = np.hypot(values[:, x], values[:, y]) + 1e-6
            columns.append(np.column_stack([2 * size - 2.6, *(values[:, [x, y]].T / size)]))
        return np.hstack(columns, dtype=np.float32)


class RiskModel:
    """Ranks cases by how near to failing the examples around them came, on any check."""

    def __init__(self, space: NormalSpace, examples: Examples, rng: np.random.Generator) -> None:
        examples = examples[-_MAX_EXAMPLES:]
        margins = examples.margins.copy()
        if examples.has_rule_margin.any():
            # Some stored tests have only the return in place of the crash rule's margin.
            margins[~examples.has_rule_margin, 0] = np.inf
        weights = _check_weights(margins, examples.broken)
        checks = np.flatnonzero(weights >= _MIN_CHECK_WEIGHT * weights.max())
        labels = np.column_stack([_labels(margins[:, c], examples.broken[:, c]) for c in checks])
        self._features, self._weights = Features(space), weights[checks].astype(np.float32)
        with _THREADS.limit(limits=1):
            self._ensemble = Ensemble(self._features(examples.positions), labels, rng)

    def risks(self, positions: Array) -> Array:
        """Returns each position's risk. Squares let one member's or one check's alarm count."""
        features = self._features(positions)
        parts = np.split(features, range(_PREDICTED_ROWS, len(features), _PREDICTED_ROWS))
        with _THREADS.limit(limits=1):
            return np.concatenate(
                [np.mean(self._ensemble.predict(p) ** 2, axis=0) @ self._weights for p in parts]
            )


def _labels(margins: Array, broken: Array) -> Array:
    """Returns 1 for a failure, and for other tests a label that falls with the margin's rank.

    A good robot's margin hardly moves until it falls. Ranks bring out its small dips, and make
    margins of any unit alike.
    """
    ranks = np.searchsorted(np.sort(margins[~broken]), margins, "right")
    near_misses = max(_MIN_NEAR_MISSES, _NEAR_MISS_SHARE * len(margins))
    return np.asarray(np.where(broken, 1, _NEAR_MISS_LABEL / (1 + ranks / near_misses)))


def _check_weights(margins: Array, broken: Array) -> Array:
    """Returns how much each check counts: by its failures, or else by how near it came to one."""
    nearness = np.zeros(margins.shape[1])
    for check, column in enumerate(margins.T):
        if len(known := column[np.isfinite(column)]) and (usual := np.median(known)):
            nearness[check] = min((usual - known.min()) / abs(usual), 1)
    return np.asarray(np.sqrt(broken.sum(axis=0) + nearness**2 + 1e-12))
