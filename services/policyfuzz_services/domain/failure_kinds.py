"""Tells failures of a new kind, and milder cases of a known kind, from repeats."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import failure_masks
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments, clip_to_finite

_MAX_REMEMBERED = _MAX_STATE_VALUES = 256
_NUMBERS_AT_ONCE = 1 << 20
# As a share of a coordinate's range.
_CAUSE_RADIUS = 0.15
_MIN_SIZE_GAIN = 0.02
# The mean square of the gaps between two final states, in deviations. Two random ones have 2.
_FAR_ENDING = 4.0


class UnitCube:
    """Maps the coordinates that can vary to points from 0 to 1, and back.

    A logarithmic coordinate is scaled in its logarithm, and an unbounded one by its steps.
    """

    def __init__(self, space: InputSpace) -> None:
        """Works out the origin and the span that scale each mutable coordinate."""
        self._columns = np.flatnonzero(space.mutable)
        coordinates = [space.coordinates[column] for column in self._columns]
        self.dim = len(coordinates)
        self.categorical = np.array([c.kind == "categorical" for c in coordinates], dtype=bool)
        self.disturbances = np.array([c.role == "disturbance" for c in coordinates], dtype=bool)
        self.circumstances = np.array([c.role == "circumstance" for c in coordinates], dtype=bool)
        self._is_integer = space.discrete[self._columns]
        self._is_log = np.array([c.log for c in coordinates], dtype=bool)
        self._bounds = space.low[self._columns], space.high[self._columns]
        low, high = map(self._to_log_scale, self._bounds)
        self._origin = np.where(np.isfinite(low), low, 0)
        self._span = np.where(np.isfinite(high - low), high - low, space.scale[self._columns])
        self.low, self.high = (np.array([low, high]) - self._origin) / self._span
        self.steps = self._is_integer * ~self._is_log / self._span
        """The distance between two neighbouring values of an integer or a choice; else 0."""
        usual = np.array([c.usual for c in coordinates], dtype=np.float64)
        self._nominal = np.where(self.circumstances, np.nan, usual)
        self.nominal = (self._to_log_scale(self._nominal) - self._origin) / self._span
        """The point of the nominal input; NaN in a coordinate that has no nominal value."""

    def points(self, inputs: Array) -> Array:
        """Returns the points of the cube that correspond to the inputs."""
        values = self._to_log_scale(inputs[:, self._columns])
        return np.asarray((values - self._origin) / self._span)

    def inputs(self, points: Array, like: Array) -> Array:
        """Returns the inputs that lie at the points, with the other coordinates of `like`."""
        values = self._origin + points * self._span
        values[:, self._is_log] = np.exp(values[:, self._is_log])
        values = np.clip(np.where(self._is_integer, np.rint(values), values), *self._bounds)
        # Rounding must not move a value that is at an end, at nominal or as it was.
        before = like[:, self._columns]
        values = np.where(points <= self.low, self._bounds[0], values)
        values = np.where(points >= self.high, self._bounds[1], values)
        values = np.where(points == self.nominal, self._nominal, values)
        inputs = like.copy()
        inputs[:, self._columns] = np.where(points == self.points(like), before, values)
        return inputs

    def gaps(self, first: Array, second: Array, columns: Array | slice = slice(None)) -> Array:
        """Returns the distance between points along each column. Different choices are 1 apart."""
        gaps = np.abs(first[..., columns] - second[..., columns])
        return np.asarray(np.where(self.categorical[columns], gaps > 0, gaps))

    def _to_log_scale(self, values: Array) -> Array:
        """Returns the values with those of logarithmic coordinates replaced by their logarithms."""
        return np.asarray(np.log(values, out=values.astype(np.float64), where=self._is_log))


@dataclass(frozen=True, kw_only=True, eq=False)
class Failures(Batch):
    """Failing tests, each as a point of the unit cube and a final state."""

    ids: Array
    labels: Array
    """A hash of what broke and of the verdict."""
    points: Array
    sizes: Array
    """The number of coordinates that are off nominal, plus their distances from it."""
    endings: Array


class FailureKinds:
    """Remembers the causes and the endings of failures, to tell new kinds from repeats.

    A failure is of a known kind if, among those that broke the same thing, one has its cause and
    one its ending. A known failure's cause is the coordinates in which it is off nominal. Another
    failure has that cause if it is near in all of those, or for a disturbance farther out.
    """

    saved = stored_keys(
        causes="causes", replaced="_replaced", endings="_endings", moments="_moments"
    )

    def __init__(self, info: EnvironmentInfo) -> None:
        self._requirements = list(info.requirements)
        self._cube = UnitCube(info.input_space)
        # Of a large state, such as a picture, evenly spaced values stand for all.
        self._state_values = np.arange(0, info.state_size, 1 + info.state_size // _MAX_STATE_VALUES)
        none = np.zeros(0, dtype=np.uint64)
        self.causes = self._replaced = self._endings = Failures(
            ids=none.astype(np.int64),
            labels=none,
            points=np.zeros((0, self._cube.dim)),
            sizes=np.zeros(0),
            endings=np.zeros((0, len(self._state_values))),
        )
        """The mildest case of each cause."""
        self._moments = RunningMoments()

    def add(self, cases: Cases, results: Results) -> tuple[Array, Array]:
        """Remembers a batch's failures, and returns masks of the new kinds and the milder cases.

        The first marks failures of a new kind, and the second the mildest case so far of a known
        cause.
        """
        new, milder = np.zeros((2, len(cases)), dtype=bool)
        endings = results.final_states[:, self._state_values]
        if results.complete.any():
            self._moments.add(endings[results.complete])
        if not len(rows := np.flatnonzero(results.crashed)):
            return new, milder
        broke = np.column_stack([*failure_masks(self._requirements, results), results.counted])
        points = self._cube.points(cases.inputs[rows])
        gaps = np.nan_to_num(self._cube.gaps(points, self._cube.nominal))
        failures = Failures(
            ids=cases.ids[rows],
            labels=hash_rows(broke[rows].astype(np.float64), np.zeros(len(rows))),
            points=points,
            sizes=(gaps > 0).sum(axis=1) + gaps.sum(axis=1),
            endings=clip_to_finite(endings[rows]),
        )
        size = max(1, _NUMBERS_AT_ONCE // (_MAX_REMEMBERED * (1 + self._cube.dim)))
        for start in range(0, len(rows), size):
            part_rows, part = rows[start : start + size], failures[start : start + size]
            new[part_rows], milder[part_rows] = self._add_causes(part)
            new[part_rows] |= self._add_endings(part)
        return new, milder

    def _add_causes(self, failures: Failures) -> tuple[Array, Array]:
        """Remembers the failures' causes, and returns masks of the new and of the milder ones."""
        new, milder = np.zeros((2, len(failures)), dtype=bool)
        for row in np.flatnonzero(self._is_informative(failures)):
            if not self._is_informative(failure := failures[row : row + 1]):
                continue
            replaced = self._is_milder_case(failure, self.causes)[0]
            milder[row] = replaced.any()
            # Two milder cases of one failure may each keep what the other has dropped.
            new[row] = not (milder[row] or self._is_milder_case(failure, self._replaced).any())
            former = Failures.concatenate([self._replaced, self.causes[replaced]])
            self._replaced = former[-_MAX_REMEMBERED:]
            self.causes = Failures.concatenate([self.causes[~replaced], failure])[-_MAX_REMEMBERED:]
        return new, milder

    def _is_informative(self, failures: Failures) -> Array:
        """Returns a mask of the failures that have a new cause, or are milder cases of one."""
        covering = self._shares_cause(self.causes, failures).T
        # Most repeats end here, which saves the second comparison.
        is_milder = failures.sizes[:, None] < self.causes.sizes - _MIN_SIZE_GAIN
        rows = np.flatnonzero(~(covering & ~is_milder).any(axis=1))
        marks = np.zeros(len(failures), dtype=bool)
        is_repeat = covering[rows] & ~self._shares_cause(failures[rows], self.causes)
        marks[rows] = ~is_repeat.any(axis=1)
        return marks

    def _shares_cause(self, first: Failures, second: Failures) -> Array:
        """Returns a matrix that marks, for each of `first`, those of `second` with its cause."""
        cube, points, others = self._cube, first.points[:, None], second.points
        is_off = (points != cube.nominal) & ~cube.circumstances
        is_beyond = ((others - points) * (points - cube.nominal) > 0) & cube.disturbances
        is_near = cube.gaps(points, others) <= _CAUSE_RADIUS
        fits = is_near | (is_beyond & ~cube.categorical) | ~is_off
        return np.asarray(fits.all(axis=2) & (first.labels[:, None] == second.labels))

    def _is_milder_case(self, first: Failures, second: Failures) -> Array:
        """Returns a matrix that marks, for each of `first`, the harsher cases of it in `second`."""
        is_milder = first.sizes[:, None] < second.sizes - _MIN_SIZE_GAIN
        return np.asarray(is_milder & self._shares_cause(first, second))

    def _add_endings(self, failures: Failures) -> Array:
        """Remembers the failures' final states, and returns a mask of those unlike any before."""
        new = np.zeros(len(failures), dtype=bool)
        rows, known = np.arange(len(failures)), self._endings
        while len(rows := rows[~self._has_known_ending(failures[rows], known)]):
            new[rows[0]], known, rows = True, failures[rows[:1]], rows[1:]
        self._endings = Failures.concatenate([self._endings, failures[new]])[-_MAX_REMEMBERED:]
        return new

    def _has_known_ending(self, failures: Failures, known: Failures) -> Array:
        """Returns a mask of the failures that end near a known one that broke the same thing."""
        endings, others = (self._moments.standardise(group.endings) for group in (failures, known))
        squared_norms = (endings**2).sum(axis=1)[:, None] + (others**2).sum(axis=1)
        is_near = squared_norms - 2 * endings @ others.T <= _FAR_ENDING * endings.shape[1]
        return np.asarray((is_near & (failures.labels[:, None] == known.labels)).any(axis=1))
