"""Moves a crashing input toward a nominal one, for as long as it still fails."""

from collections.abc import Callable, Mapping

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage import rules
from policyfuzz_services.jobs.triage.failures import Failure
from policyfuzz_services.jobs.triage.probing import Search

_STOPS = 7
_SLIDES = 3


def stated_nominal(space: InputSpace, stated: Mapping[str, object]) -> dict[int, float]:
    """Maps columns to the values that a user gave by name, as numbers or labels."""
    names = [c.name for c, mutable in zip(space.coordinates, space.mutable, strict=True) if mutable]
    values = {}
    for name, value in stated.items():
        if name not in names:
            advice = suggest(name, names) if names else "this campaign has none."
            raise SetupError(f"There is no input coordinate {name!r} to shrink; {advice}")
        column = rules.column_of(name, space)
        values[column] = _stated_value(space.coordinates[column], str(value))
    return values


def _stated_value(coordinate: Coordinate, text: str) -> float:
    if coordinate.kind == "categorical":
        codes = rules.codes_of(coordinate)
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


def nominal_input(space: InputSpace, random: Array, crashing: Array, others: Array) -> Array:
    """Each coordinate's declared value or its mean, or else the label that crashes least.

    A circumstance has none, and gets NaN.
    """
    with np.errstate(invalid="ignore"):
        middle = (space.low + space.high) / 2
    middle = np.where(np.isfinite(middle), middle, np.median(random, axis=0))
    nominal = np.where(space.discrete, np.floor(middle), _tidy(middle, space.scale * 1e-9))
    # One label for a whole sequence, so that what remains of a crash stands out.
    everywhere = slice(None) if rules.is_sequence(space) else None

    def risk(label: str, column: int) -> float:
        crashes, rest = (
            rules.marks_of(label, inputs, space)[:, everywhere or column].sum()
            for inputs in (crashing, others)
        )
        return float((crashes + 1) / (rest + 1))

    for column, coordinate in enumerate(space.coordinates):
        if coordinate.nominal is not None:
            nominal[column] = coordinate.nominal
        elif coordinate.role == "circumstance":
            nominal[column] = np.nan
        elif not coordinate.is_uniform:
            nominal[column] = float(f"{coordinate.usual:.9g}")
        elif coordinate.kind == "categorical":
            codes = rules.codes_of(coordinate)
            risks = {label: risk(label, column) for label in codes}
            nominal[column] = codes[min(risks, key=risks.__getitem__)]
    return nominal


class Shrinker:
    """Its `best` is the case's input, or one nearer to nominal that showed the failure."""

    def __init__(
        self,
        space: InputSpace,
        case: Cases,
        nominal: Array,
        failure: Failure,
        budget: int,
        allowed: Callable[[Array], Array] | None = None,
    ) -> None:
        """It asks for at most `budget` episodes, and only on inputs that `allowed` marks."""
        self.best: Array = case.inputs[0]
        # A time or a command has no neutral value to shrink toward.
        self._nominal = np.where(space.mutable & ~np.isnan(nominal), nominal, self.best)
        self._space, self._env_seed, self._failure = space, int(case.env_seeds[0]), failure
        self._budget, self._allowed = budget, allowed

    @property
    def differing(self) -> Array:
        return np.flatnonzero(self.best != self._nominal)

    def reset(self) -> Search[None]:
        """Puts as many coordinates as it can back at nominal, in ever smaller blocks."""
        size = len(self.differing)
        while size:
            yield from self._reset_blocks(size)
            size = min((size + 1) // 2, len(self.differing)) if size > 1 else 0

    def slide(self, columns: Array, rounds: int = _SLIDES) -> Search[None]:
        """Moves these numbers part of the way, one after the other."""
        for column in columns.tolist():
            if self._space.coordinates[column].kind != "categorical":
                yield from self._slide(column, rounds)

    def _reset_blocks(self, size: int) -> Search[None]:
        # From the end, where a sequence is least likely to have been reached.
        columns = self.differing[::-1]
        resets = np.zeros((-(-len(columns) // size), self._space.dim), dtype=bool)
        resets[np.arange(len(columns)) // size, columns] = True
        alone = resets[(yield from self._try(np.where(resets, self._nominal, self.best)))]
        # Blocks that can each go may not all go together.
        jointly = np.where(np.logical_or.accumulate(alone), self._nominal, self.best)
        if len(jointly) > 1 and len((yield from self._try(jointly[-1:]))):
            self.best = jointly[-1]
        elif len(jointly):
            self.best = jointly[np.max(1 + (yield from self._try(jointly[1:-1])), initial=0)]

    def _slide(self, column: int, rounds: int) -> Search[None]:
        limit = self._nominal[column]
        for _ in range(rounds):
            here = self.best[column]
            stops, gap = np.linspace(limit, here, _STOPS + 2, retstep=True)
            stops = _tidy(stops, max(abs(gap), self._space.discrete[column]))
            stops = np.unique(stops[(stops - limit) * (here - stops) > 0])
            stops = stops if limit < here else stops[::-1]
            inputs = np.where(np.arange(self._space.dim) == column, stops[:, None], self.best)
            first = np.min((yield from self._try(inputs)), initial=len(stops))
            self.best = inputs[first] if first < len(stops) else self.best
            limit = stops[first - 1] if first else limit

    def _try(self, inputs: Array) -> Search[Array]:
        """Returns the rows that fail, of those that are allowed and within the budget."""
        rows = np.flatnonzero(self._allowed(inputs)) if self._allowed else np.arange(len(inputs))
        rows = rows[: self._budget]
        self._budget -= len(rows)
        if len(rows):
            rows = rows[(yield Cases.of(inputs[rows], self._env_seed)).show(self._failure)]
        return rows


def _tidy(values: Array, precision: Array | float) -> Array:
    """Drops the decimal digits that are finer than `precision`."""
    digits = -np.floor(np.log10(np.maximum(precision, 1e-300))).astype(int)
    pairs = zip(values.tolist(), np.broadcast_to(digits, values.shape).tolist(), strict=True)
    return np.array([round(value, places) + 0.0 for value, places in pairs])
