"""Moves a crashing input toward a nominal one, for as long as it still fails."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.events import OCCURS, place_of
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage.episodes import Failure, Search
from policyfuzz_services.jobs.triage.events import EventColumns
from policyfuzz_services.jobs.triage.rules import column_of, is_sequence, label_codes, label_mask

_SLIDE_POINTS = 7
_SLIDE_ROUNDS = 3


def parse_nominal_option(space: InputSpace, stated: Mapping[str, object]) -> dict[int, float]:
    """Returns the nominal values that a user gave by name, as numbers or labels, by column."""
    names = [c.name for c, mutable in zip(space.coordinates, space.mutable, strict=True) if mutable]
    values = {}
    for name, value in stated.items():
        if name not in names:
            advice = suggest(name, names) if names else "this campaign has none."
            raise SetupError(f"There is no input coordinate {name!r} to shrink; {advice}")
        column = column_of(name, space)
        values[column] = _parse_coordinate_value(space.coordinates[column], str(value))
    return values


def nominal_input(space: InputSpace, random: Array, crashing: Array, passing: Array) -> Array:
    """Returns the input that crashes are shrunk toward.

    A coordinate has its declared nominal value, or else its mean, or the label that crashes least.
    A circumstance has no nominal value, and gets NaN; but an event's switch is off.
    """
    with np.errstate(invalid="ignore"):
        middle = (space.low + space.high) / 2
    middle = np.where(np.isfinite(middle), middle, np.median(random, axis=0))
    nominal = np.where(space.discrete, np.floor(middle), _round_to(middle, space.scale * 1e-9))
    # One label for a whole sequence, so that what remains of a crash stands out.
    everywhere = slice(None) if is_sequence(space) else None

    def crash_odds(label: str, column: int) -> float:
        """Returns how often a label occurs in crashes against passes, with add-one smoothing."""
        crashes, passes = (
            label_mask(label, inputs, space)[:, everywhere or column].sum()
            for inputs in (crashing, passing)
        )
        return float((crashes + 1) / (passes + 1))

    for column, coordinate in enumerate(space.coordinates):
        if coordinate.nominal is not None:
            nominal[column] = coordinate.nominal
        elif coordinate.role == "circumstance":
            nominal[column] = 0 if place_of(coordinate).key == OCCURS else np.nan
        elif not coordinate.is_uniform:
            nominal[column] = float(f"{coordinate.usual:.9g}")
        elif coordinate.kind == "categorical":
            codes = label_codes(coordinate)
            odds = {label: crash_odds(label, column) for label in codes}
            nominal[column] = codes[min(odds, key=odds.__getitem__)]
    return nominal


class Shrinker:
    """The search for an input near nominal that fails as a given case does.

    Args:
        budget: The most episodes that it asks for.
        allowed: Returns a mask of the inputs that it may try.
    """

    def __init__(
        self,
        space: InputSpace,
        case: Cases,
        nominal: Array,
        failure: Failure,
        budget: int,
        allowed: Callable[[Array], Array] | None = None,
    ) -> None:
        self.best: Array = case.inputs[0]
        """The failing input nearest to nominal so far."""
        # A time or a command has no neutral value to shrink toward.
        self._nominal = np.where(space.mutable & ~np.isnan(nominal), nominal, self.best)
        self._columns = EventColumns(space, np.where(space.mutable, nominal, np.nan))
        self._space, self._env_seed, self._failure = space, int(case.env_seeds[0]), failure
        self._budget, self._allowed = budget, allowed

    @property
    def off_nominal(self) -> Array:
        """The columns in which `best` still differs from nominal."""
        return np.flatnonzero(self.best != self._nominal)

    def reset_coordinates(self) -> Search[None]:
        """Puts as much as it can back at nominal: disturbances, then events, then coordinates.

        Each kind of group goes in ever smaller blocks, so that the few that matter among many are
        found in few episodes.
        """
        columns, settled = self._columns, 0
        for labels in (columns.disturbances, columns.events, np.arange(self._space.dim)):
            groups = self._off_nominal_groups(labels)
            # The coarser groups that are left are each needed, and so are all together.
            if len(groups) == settled:
                continue
            size = math.ceil(len(groups) / (2 * settled)) if settled else len(groups)
            while size:
                yield from self._reset_blocks(groups, size)
                groups = self._off_nominal_groups(labels)
                size = min((size + 1) // 2, len(groups)) if size > 1 else 0
            settled = len(groups)

    def renumber_events(self) -> Search[None]:
        """Moves each sequence's remaining events to its front, if the input then still fails.

        Two kicks are then the same cause, whichever two of a sequence they were.
        """
        for name in self._columns.sequences:
            inputs = self._columns.renumbered(self.best, name)
            if len(failing := (yield from self._failing_rows(inputs))):
                self.best = inputs[failing[len(failing) // 2]]
                is_circumstance = np.isnan(self._columns.nominal)
                self._nominal = np.where(is_circumstance, self.best, self._nominal)

    def slide_coordinates(self, columns: Array, rounds: int = _SLIDE_ROUNDS) -> Search[None]:
        """Moves each numeric one of these coordinates in turn as near to nominal as still fails."""
        for column in columns.tolist():
            if self._space.coordinates[column].kind != "categorical":
                yield from self._slide_coordinate(column, rounds)

    def _off_nominal_groups(self, labels: Array) -> list[Array]:
        """Returns the columns that are off nominal, grouped by their labels, the last first."""
        # From the end, where a sequence is least likely to have been reached.
        columns = self.off_nominal[::-1]
        return [columns[labels[columns] == label] for label in dict.fromkeys(labels[columns])]

    def _reset_blocks(self, groups: list[Array], size: int) -> Search[None]:
        """Puts blocks of `size` groups back at nominal, where the input then still fails."""
        resets = np.zeros((math.ceil(len(groups) / size), self._space.dim), dtype=bool)
        for index, columns in enumerate(groups):
            resets[index // size, columns] = True
        alone = resets[(yield from self._failing_rows(np.where(resets, self._nominal, self.best)))]
        # Blocks that can each go may not all go together.
        jointly = np.where(np.logical_or.accumulate(alone), self._nominal, self.best)
        if len(jointly) > 1 and len((yield from self._failing_rows(jointly[-1:]))):
            self.best = jointly[-1]
        elif len(jointly):
            failing = yield from self._failing_rows(jointly[1:-1])
            self.best = jointly[np.max(1 + failing, initial=0)]

    def _slide_coordinate(self, column: int, rounds: int) -> Search[None]:
        """Moves one number as near to nominal as still fails, on a finer grid in each round."""
        limit = self._nominal[column]
        for _ in range(rounds):
            current = self.best[column]
            points, gap = np.linspace(limit, current, _SLIDE_POINTS + 2, retstep=True)
            points = _round_to(points, max(abs(gap), self._space.discrete[column]))
            points = np.unique(points[(points - limit) * (current - points) > 0])
            points = points if limit < current else points[::-1]
            inputs = np.where(np.arange(self._space.dim) == column, points[:, None], self.best)
            first = np.min((yield from self._failing_rows(inputs)), initial=len(points))
            if first < len(points):
                self.best = inputs[first]
            if first:
                limit = points[first - 1]

    def _failing_rows(self, inputs: Array) -> Search[Array]:
        """Tries the inputs that are allowed and within the budget, and returns those that fail."""
        rows = np.flatnonzero(self._allowed(inputs)) if self._allowed else np.arange(len(inputs))
        rows = rows[: self._budget]
        self._budget -= len(rows)
        if len(rows):
            rows = rows[(yield Cases.of(inputs[rows], self._env_seed)).has_failure(self._failure)]
        return rows


def _parse_coordinate_value(coordinate: Coordinate, text: str) -> float:
    """Returns the number, or the label's code, that `text` names; refuses one out of range."""
    if coordinate.kind == "categorical":
        codes = label_codes(coordinate)
        if text not in codes:
            raise SetupError(f"{coordinate.name!r} has no choice {text!r}; {suggest(text, codes)}")
        return codes[text]
    try:
        value = float(text)
    except ValueError:
        value = np.nan
    alone = InputSpace(coordinates=[coordinate])
    if not alone.contains(np.array([[value]]))[0]:
        raise SetupError(
            f"The nominal {coordinate.name!r} should be {'a whole' if alone.discrete[0] else 'a'} "
            f"number from {alone.low[0]:g} to {alone.high[0]:g}, not {text!r:.60}."
        )
    return value


def _round_to(values: Array, precision: Array | float) -> Array:
    """Returns the values without the decimal digits that are finer than `precision`."""
    digits = -np.floor(np.log10(np.maximum(precision, 1e-300))).astype(int)
    pairs = zip(values.tolist(), np.broadcast_to(digits, values.shape).tolist(), strict=True)
    return np.array([round(value, places) + 0.0 for value, places in pairs])
