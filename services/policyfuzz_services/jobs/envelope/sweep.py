"""The coordinates that an envelope sweeps, as rays from nominal, and the tests along them.

A test has some coordinates set, the other swept ones at nominal, and the rest drawn at random.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

_MAX_STEPS = 50
_KEPT_FAILURES = 32


@dataclass(frozen=True, eq=False)
class Ray:
    """One side of a coordinate: a grid of values from nominal to one end of its range."""

    column: int
    coordinate: Coordinate
    values: Array
    """A grid that starts at nominal, and ends at the end of the range."""
    direction: int
    """The side of nominal: -1 below and 1 above; 0 for a choice that is no number."""

    @property
    def is_single_value(self) -> Array:
        """Marks the points whose tests all have the same value."""
        return np.asarray(self._step_ends == self.values)

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """Returns a random value for each grid point, between that point and the next.

        So no value between two points is beyond the tests' reach, and their episodes differ even
        where nothing else varies.
        """
        starts, ends = self.values[points], self._step_ends[points]
        shares = rng.random(len(points))
        if self.coordinate.kind == "real":
            return np.asarray(starts + shares * (ends - starts))
        return np.asarray(starts + self.direction * np.floor(shares * (abs(ends - starts) + 1)))

    def window_width(self, points: int, limit: int) -> float | None:
        """Returns the widest range that `points` grid steps cover, if they begin by `limit`.

        None if there is no limit, or the values have no order.
        """
        if limit < 0 or not self.direction:
            return None
        firsts = np.arange(limit + 1)
        ends = self._step_ends[np.minimum(firsts + points - 1, len(self.values) - 1)]
        starts = self.values[firsts]
        if not self.coordinate.labels:
            # A window may begin just after the point before.
            after = self.direction if self.coordinate.kind != "real" else 0
            starts = np.append(self.values[0], self.values[:limit] + after)
        amounts = self.coordinate.amounts(np.append(starts, ends))
        assert amounts is not None
        return float(np.abs(np.diff(amounts.reshape(2, -1), axis=0)).max())

    @property
    def _step_ends(self) -> Array:
        """The last value of each point's step. Nominal, the end and choices stand alone."""
        ends = self.values.copy()
        if not self.coordinate.labels:
            ends[1:-1] = self.values[2:] - (self.direction if self.coordinate.kind != "real" else 0)
        return ends

    def is_on_side(self, values: Array) -> Array:
        """Marks the values that lie on this side of nominal."""
        if self.coordinate.labels:
            return np.isin(values, self.values[1:])
        return np.asarray(self.direction * (values - self.values[0]) > 0)

    def values_at_severity(self, severities: Array) -> Array:
        """Returns, for each severity, the farthest value on the ray that does not exceed it."""
        if self.coordinate.kind == "real":
            ends = self.values[[0, -1]]
            return np.asarray(np.clip(ends[0] + severities * (ends[1] - ends[0]), *sorted(ends)))
        on_grid = self.coordinate.severity(self.values)
        return np.asarray(self.values[np.searchsorted(on_grid, severities, "right") - 1])


def swept_columns(space: InputSpace) -> list[int]:
    """Returns the columns of the coordinates that an envelope sweeps.

    Those are the disturbances and the inputs with a stated nominal, or all inputs if there are
    none.
    """
    ranged = {
        column: c
        for column, c in enumerate(space.coordinates)
        if c.kind != "seed" and c.role != "circumstance" and c.usual is not None and c.low != c.high
    }
    stated = [column for column, c in ranged.items() if c.role != "input" or c.nominal is not None]
    return stated or list(ranged)


def build_rays(space: InputSpace) -> list[Ray]:
    """Returns the rays of all the swept coordinates of an input space."""
    return [ray for n in swept_columns(space) for ray in _coordinate_rays(n, space.coordinates[n])]


def _coordinate_rays(column: int, coordinate: Coordinate) -> list[Ray]:
    """Returns one coordinate's rays: one for each side of nominal on which it has a range."""
    nominal, low, high = coordinate.usual, coordinate.low, coordinate.high
    assert nominal is not None and low is not None and high is not None
    if coordinate.labels:
        return _choice_rays(column, coordinate, nominal, np.arange(low, high + 1))
    rays = []
    for direction, end in ((-1, low), (1, high)):
        values = (np.geomspace if coordinate.log else np.linspace)(nominal, end, _MAX_STEPS + 1)
        if coordinate.kind != "real":
            values = np.unique(np.rint(values))[::direction]
        if end != nominal:
            rays.append(Ray(column, coordinate, values, direction))
    return rays


def _choice_rays(column: int, coordinate: Coordinate, nominal: float, every: Array) -> list[Ray]:
    """Returns the rays of a categorical coordinate.

    Choices that are numbers get one ray for each side of nominal, and other choices one each.
    """
    others = every[every != nominal]
    if (amounts := coordinate.amounts(np.append(others, nominal))) is None:
        return [Ray(column, coordinate, np.array([nominal, other]), 0) for other in others]
    shifts = amounts[:-1] - amounts[-1]
    order = np.argsort(np.abs(shifts), kind="stable")
    sides = {direction: others[order][direction * shifts[order] > 0] for direction in (-1, 1)}
    return [
        Ray(column, coordinate, np.append(nominal, values), direction)
        for direction, values in sides.items()
        if len(values)
    ]


class Sweep:
    """Runs an envelope's tests, and keeps their totals and their mildest failures.

    `draw` returns so many independent random cases.
    """

    def __init__(
        self,
        space: InputSpace,
        draw: Callable[[int], Cases],
        score: ScoreFunction,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.rng, self.columns = space, rng, swept_columns(space)
        self.rays = build_rays(space)
        self.chosen = self.rays
        """The rays on which limits are sought: all of them, unless a screening chooses."""
        self.nominal = np.array([c.usual for c in space.coordinates], dtype=np.float64)
        self.tests = self.invalid = 0
        self.broken: Array = np.array(0)
        self.mildest: list[ScoredCases] = []
        """The mildest failures so far, in order, as one batch."""
        self._draw, self._score = draw, score

    def draw_nominal_cases(self, count: int) -> Cases:
        """Returns new random cases with every swept coordinate at nominal.

        The caller may change their inputs.
        """
        cases = self._draw(count)
        inputs = cases.inputs.copy()
        inputs[:, self.columns] = self.nominal[self.columns]
        return Cases.of(inputs, cases.env_seeds)

    def test(self, cases: Cases) -> ScoredCases:
        """Scores cases, and adds them to the totals and to the mildest failures."""
        scored = self._score(cases)
        self.tests += len(cases)
        self.broken = self.broken + scored.broken.sum(axis=0)
        self.invalid += int(np.sum(~scored.complete))
        if failing := ScoredCases.concatenate([*self.mildest, scored[scored.failed]]):
            severities = self.severities(failing.cases.inputs)
            order = np.lexsort([np.count_nonzero(severities, axis=1), severities.max(axis=1)])
            self.mildest = [failing[order[:_KEPT_FAILURES]]]
        return scored

    def test_at(self, columns: Sequence[Sequence[int]] | Array, values: Array) -> ScoredCases:
        """Tests one new case for each row of `values`, which are set in that row's `columns`."""
        cases = self.draw_nominal_cases(len(values))
        cases.inputs[np.arange(len(values))[:, None], columns] = values
        return self.test(cases)

    def severities(self, inputs: Array) -> Array:
        """Returns each swept coordinate's severity in each input: 0 at nominal, 1 at its end."""
        coordinates = self.space.coordinates
        return np.column_stack([coordinates[n].severity(inputs[:, n]) for n in self.columns])


def nearness_ranks(scored: ScoredCases) -> Array:
    """Returns each case's rank from 0 to 1 by how near it came to failing; a failure has 0.

    A case counts with the margin on which it ranks lowest.
    """
    from scipy.stats import rankdata

    margins = np.nan_to_num(scored.margins, nan=np.inf)
    ranks = rankdata(margins, "max", axis=0).min(axis=1) / len(scored)
    return np.asarray(np.where(scored.failed, 0, np.where(scored.complete, ranks, 1)))
