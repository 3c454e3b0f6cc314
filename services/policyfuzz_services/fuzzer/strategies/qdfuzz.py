"""QDFuzz, and the grid of behaviours in which it keeps its elites."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.records import Needs, Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments, clip_to_finite
from policyfuzz_services.fuzzer.entries import Entries, GrowingColumns
from policyfuzz_services.fuzzer.strategy import Context, Interval, Notes, Strategy

_AXES = 2
_PERCENTILES = (1, 99)


class QdFuzzSettings(Model):
    """The settings of `qdfuzz`."""

    bins: Annotated[Count, Field(le=1_000)] = 50
    """Along each axis. Outliers go to the edge bins."""
    bounds: Annotated[list[Interval], Field(min_length=_AXES, max_length=_AXES)] | None = None
    """None takes the 1st and 99th percentiles of the initial phase. The study's for the
    walker, [[0.1376, 0.5332], [0.5793, 1.0496]], put every episode of the bundled agent in
    one corner.
    """


class QdFuzz(Strategy[QdFuzzSettings]):
    """MAP-Elites that keeps the lowest-return input of each behaviour, and mutates all alike."""

    settings_type = QdFuzzSettings
    saved = stored_keys(corpus="_corpus", map="_behaviour_map", elites="_elites", cells="_cells")

    def __init__(self, context: Context, settings: QdFuzzSettings) -> None:
        super().__init__(context, settings)
        self._corpus = GrowingColumns()
        self._behaviour_map = BehaviourMap(settings.bins, settings.bounds)
        self._elites: Entries | None = None
        self._cells: Array = np.zeros(0, dtype=np.int64)

    @property
    def needs(self) -> Needs:
        """Results must carry each episode's behaviour descriptor."""
        return Needs(descriptors=True)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes mutants of uniformly drawn elites, once the initial phase is over."""
        if batch := self.initial.ask(count):
            return batch
        if len(self._corpus):
            corpus, self._corpus = self._corpus.take(slice(None)), GrowingColumns()
            descriptors = corpus.pop("descriptors")
            self._behaviour_map.fit(descriptors)
            self._insert(Entries(**corpus), descriptors)
        if not self._elites:
            return self.case_factory.nothing(), {}
        chosen = self.rng.integers(len(self._elites), size=count)
        return self.case_factory.mutants(self._elites[chosen]), {}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Adds complete tests to the initial corpus or, during the search, to the elites."""
        assert results.descriptors is not None
        self.initial.tell(proposals)
        entries = Entries.of(proposals, results)[results.complete]
        descriptors = results.descriptors[results.complete]
        if proposals.phases[0] == Phase.INITIAL:
            self._corpus.append(**entries.columns(), descriptors=descriptors)
        else:
            self._insert(entries, descriptors)

    def cautions(self) -> list[str]:
        """Warns if all episodes fell into one cell, which leaves one input to mutate."""
        if len(self._cells) == 1:
            return [
                "All episodes fell into one cell, so qdfuzz mutates a single input; "
                "check its bounds, or give env.descriptor."
            ]
        return []

    def _insert(self, entries: Entries, descriptors: Array) -> None:
        """Makes each entry the elite of its cell if the cell is empty or holds a higher return."""
        rivals = Entries.concatenate([self._elites, entries] if self._elites else [entries])
        cells = np.append(self._cells, self._behaviour_map.cells(descriptors))
        # The sort is stable, so of equal returns the earliest keeps the cell.
        order = np.argsort(rivals.returns, kind="stable")
        self._cells, first = np.unique(cells[order], return_index=True)
        self._elites = rivals[order[first]]


class BehaviourMap:
    """Sorts behaviour descriptors into the cells of a two-dimensional grid.

    A longer descriptor is standardised and projected on its first two principal components.
    """

    saved = stored_keys(grid="_grid", moments="_moments", projection="_projection")

    def __init__(self, bins: int, bounds: list[list[float]] | None) -> None:
        self._bins = bins
        self._bounds = bounds
        self._grid = Grid(bins)
        self._moments = RunningMoments()
        self._projection: Array | None = None

    def fit(self, descriptors: Array) -> None:
        """Fits the projection to the descriptors, and the grid's bounds too if none were given."""
        if descriptors.shape[1] > _AXES:
            self._moments.add(descriptors)
            scores = self._moments.standardise(descriptors)
            _, components = np.linalg.eigh(scores.T @ scores)
            self._projection = components[:, ::-1][:, :_AXES].copy()
        estimated = np.percentile(self._project(descriptors), _PERCENTILES, axis=0)
        self._grid.place(*(np.transpose(self._bounds) if self._bounds else estimated))

    def cells(self, descriptors: Array) -> Array:
        """Returns the number of each descriptor's cell."""
        rows, columns = self._grid.cells(self._project(descriptors)).T
        return np.asarray(rows * self._bins + columns)

    def _project(self, descriptors: Array) -> Array:
        """Returns each descriptor as a point in the grid's two dimensions."""
        if self._projection is None:
            return np.broadcast_to(clip_to_finite(descriptors), (len(descriptors), _AXES))
        return np.asarray(self._moments.standardise(descriptors) @ self._projection)


class Grid:
    """Divides a box into equal bins along each axis."""

    saved = stored_keys(low="_low", high="_high")

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._low = self._high = np.zeros(0)

    @property
    def placed(self) -> bool:
        """Whether `place` has set the bounds of the box."""
        return len(self._low) > 0

    def place(self, low: Array, high: Array) -> None:
        """Sets the bounds of the box. Equal bounds are moved half a unit apart each way."""
        margin = np.where(high > low, 0, np.maximum(0.5, np.spacing(np.abs(low))))
        self._low, self._high = low - margin, high + margin

    def cells(self, points: Array) -> Array:
        """Returns each point's bin along each axis; outliers go to the edge bins."""
        shares = (clip_to_finite(points) - self._low) / (self._high - self._low)
        return np.asarray(np.clip(shares * self._bins, 0, self._bins - 1).astype(np.int64))
