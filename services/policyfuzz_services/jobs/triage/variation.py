"""Makes cases that tell whether a crash depends on its seed, circumstances or a coordinate."""

from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage.boxes import Box
from policyfuzz_services.jobs.triage.holdout import moved_into


class Variation:
    def __init__(
        self,
        space: InputSpace,
        nominal: Array,
        random: Cases,
        crashing: Array,
        passing: Array,
        rng: np.random.Generator,
    ) -> None:
        """The `random` cases supply seeds and values. None of them may serve to confirm a rule."""
        self.space, self.rng, self._random = space, rng, random
        self.passing = passing
        """Inputs that the campaign found to pass."""
        self.nominal = np.where(space.mutable, nominal, np.nan)
        """NaN for the circumstances, and for all else that cannot be shrunk."""
        self.circumstances: Array = np.isnan(self.nominal) & (space.low != space.high)
        self.seeds = np.array([coordinate.kind == "seed" for coordinate in space.coordinates])
        seen = np.vstack([random.inputs, crashing])
        self.low = np.where(np.isfinite(space.low), space.low, seen.min(axis=0))
        self.high = np.where(np.isfinite(space.high), space.high, seen.max(axis=0))
        self.scale, self.discrete = space.scale, space.discrete
        self.categorical = np.array([own.kind == "categorical" for own in space.coordinates])

    def sides(self, point: Array) -> Array:
        """Returns -1 or 1 for each coordinate below or above nominal, and else 0."""
        sides = np.sign(np.nan_to_num(point - self.nominal))
        return np.asarray(np.where(self.categorical, np.abs(sides), sides))

    def strongest(self, point: Array) -> Array:
        """Moves each disturbance that is off nominal to the end of its range on that side."""
        disturbed = [own.role == "disturbance" for own in self.space.coordinates]
        sides = self.sides(point) * disturbed * ~self.categorical
        return np.asarray(np.select([sides < 0, sides > 0], [self.low, self.high], point))

    def redrawn(self, inputs: Array, columns: Array) -> Cases:
        """Gives the inputs the environment seeds of random cases, and their values in `columns`."""
        drawn = self._draw(len(inputs))
        return replace(drawn, inputs=np.where(columns, drawn.inputs, inputs))

    def within(self, box: Box, count: int) -> Cases:
        drawn = self._draw(count)
        return replace(drawn, inputs=moved_into(box.rule, drawn.inputs, self.space, self.rng))

    def allowed(self, inputs: Array) -> Array:
        rounded = np.where(self.discrete, np.round(inputs), inputs)
        return np.asarray(np.clip(rounded, self.low, self.high))

    def _draw(self, count: int) -> Cases:
        return self._random[self.rng.integers(len(self._random), size=count)]
