"""Changes to a case that keep its events, and look for a worse timing or order of them.

Whether a second kick fells a robot depends on where in its gait and its recovery the kick lands.
Drawing each coordinate anew would lose a good timing as often as it found one.
"""

from collections import defaultdict

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import OCCURS, TIMING_KEYS, place_of
from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.domain.input_space import InputSpace

# The deviations of a shift, as shares of its coordinate's range.
_SMALLEST_SHIFT, _LARGEST_SHIFT = 0.05, 0.4
_SECOND_MOVE_SHARE = 0.5


class SequenceMoves:
    """The moves on the sequences of an input space, as points of its unit cube."""

    def __init__(self, space: InputSpace, cube: UnitCube) -> None:
        """Finds the columns of the times, and those that repeat from event to event."""
        self._cube = cube
        varied = [c for c, mutable in zip(space.coordinates, space.mutable, strict=True) if mutable]
        places = list(map(place_of, varied))
        self.has_sequences = any(p.disturbance and (p.number or p.key == "gap") for p in places)
        self._times = [n for n, p in enumerate(places) if p.disturbance and p.key in TIMING_KEYS]
        self._spans = space.scale[space.mutable]
        by_event: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
        for column, place in enumerate(places):
            if place.number and place.key != OCCURS:
                by_event[place.disturbance, place.number][place.key] = column
        self._neighbours = [
            (columns, by_event[name, number + 1])
            for (name, number), columns in by_event.items()
            if (name, number + 1) in by_event
        ]
        """The columns of the parameters of each event and of the next one."""

    def make_regular(self, points: Array) -> Array:
        """Returns the points with each sequence as one event that repeats at one gap."""
        points = points.copy()
        for first, second in self._neighbours:
            for key in first.keys() & second.keys():
                points[:, second[key]] = points[:, first[key]]
        return points

    def vary(self, parents: Array, donors: Array, rng: np.random.Generator) -> Array:
        """Returns each parent after one or two moves. `donors` supply any new values."""
        points = parents.copy()
        for point, donor in zip(points, donors, strict=True):
            for _ in range(1 + (rng.random() < _SECOND_MOVE_SHARE)):
                move = rng.integers(5)
                if move < 2 and self._times:
                    # The later events keep their gaps, and so move along.
                    point[rng.choice(self._times)] += self._draw_shift(rng)
                elif move == 2 and self._neighbours:
                    self._shift_alone(point, rng)
                elif move == 3 and self._neighbours:
                    self._copy_event(point, rng)
                elif len(others := np.flatnonzero(point != donor)):
                    column = rng.choice(others)
                    point[column] = donor[column]
        return np.asarray(points.clip(self._cube.low, self._cube.high))

    def _shift_alone(self, point: Array, rng: np.random.Generator) -> None:
        """Moves one event in time, and leaves the later ones where they are."""
        first, second = self._neighbours[rng.integers(len(self._neighbours))]
        if (column := first.get("at", first.get("gap"))) is not None:
            shift = np.clip(self._draw_shift(rng), -point[column], 1 - point[column])
            point[column] += shift
            if (gap := second.get("gap")) is not None:
                point[gap] -= shift * self._spans[column] / self._spans[gap]

    def _copy_event(self, point: Array, rng: np.random.Generator) -> None:
        """Gives one event the amounts and the gap of the event before or after it."""
        pair, side = self._neighbours[rng.integers(len(self._neighbours))], rng.integers(2)
        source, target = pair[side], pair[1 - side]
        for key in source.keys() & target.keys():
            point[target[key]] = point[source[key]]

    def _draw_shift(self, rng: np.random.Generator) -> float:
        """Returns a change of a time, which is as often fine as coarse."""
        deviation = _SMALLEST_SHIFT * (_LARGEST_SHIFT / _SMALLEST_SHIFT) ** rng.random()
        return float(rng.normal(0, deviation))
