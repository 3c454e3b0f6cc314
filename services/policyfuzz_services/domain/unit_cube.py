"""The coordinates that can vary, each scaled to run from 0 to 1."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import InputSpace


class UnitCube:
    """A logarithmic coordinate is scaled in its logarithm, and an unbounded one by its steps."""

    def __init__(self, space: InputSpace) -> None:
        self._columns = np.flatnonzero(space.mutable)
        own = [space.coordinates[column] for column in self._columns]
        self.dim = len(own)
        self.categorical = np.array([c.kind == "categorical" for c in own], dtype=bool)
        self.disturbances = np.array([c.role == "disturbance" for c in own], dtype=bool)
        self.circumstances = np.array([c.role == "circumstance" for c in own], dtype=bool)
        self._whole = space.discrete[self._columns]
        self._log = np.array([c.log for c in own], dtype=bool)
        self._bounds = space.low[self._columns], space.high[self._columns]
        low, high = map(self._straightened, self._bounds)
        self._origin = np.where(np.isfinite(low), low, 0)
        self._span = np.where(np.isfinite(high - low), high - low, space.scale[self._columns])
        self.low, self.high = (np.array([low, high]) - self._origin) / self._span
        self.steps = self._whole * ~self._log / self._span
        """The distance between two neighbouring values of an integer or a choice; else 0."""
        usual = np.array([c.usual for c in own], dtype=np.float64)
        self._nominal = np.where(self.circumstances, np.nan, usual)
        self.nominal = (self._straightened(self._nominal) - self._origin) / self._span
        """NaN where there is none."""

    def points(self, inputs: Array) -> Array:
        straight = self._straightened(inputs[:, self._columns])
        return np.asarray((straight - self._origin) / self._span)

    def inputs(self, points: Array, like: Array) -> Array:
        """Returns inputs of the space. Their other coordinates are those of the inputs `like`."""
        values = self._origin + points * self._span
        values[:, self._log] = np.exp(values[:, self._log])
        values = np.clip(np.where(self._whole, np.rint(values), values), *self._bounds)
        # Rounding must not move a value that is at an end, at nominal or as it was.
        before = like[:, self._columns]
        values = np.where(points <= self.low, self._bounds[0], values)
        values = np.where(points >= self.high, self._bounds[1], values)
        values = np.where(points == self.nominal, self._nominal, values)
        inputs = like.copy()
        inputs[:, self._columns] = np.where(points == self.points(like), before, values)
        return inputs

    def gaps(self, first: Array, second: Array, columns: Array | slice = slice(None)) -> Array:
        """Returns the distance along each of the columns. Different choices are 1 apart."""
        gaps = np.abs(first[..., columns] - second[..., columns])
        return np.asarray(np.where(self.categorical[columns], gaps > 0, gaps))

    def _straightened(self, values: Array) -> Array:
        return np.asarray(np.log(values, out=values.astype(np.float64), where=self._log))
