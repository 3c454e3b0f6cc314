"""Filters and sorts a campaign's tests, holding one segment and one page at a time.

The export's numeric columns, computed from as few stored ones as possible.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import NotFoundError, SetupError, suggest
from policyfuzz_services.domain.failures import margin_name
from policyfuzz_services.domain.summary import Query, QueryPage
from policyfuzz_services.metrics.store.checkpoints import Segment
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.export import to_export_columns
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    empty_table,
    inputs_from_table,
)

_PLAIN = ("id", "env_seed", "steps", "return", "margin", "seconds", "generation", "root", "parent")


class NumericColumns:
    def __init__(self, directory: CampaignDirectory) -> None:
        self._info = info = directory.manifest.environment
        stored = directory.columns() or empty_table(info).column_names
        margins = {f"extra_{name}": name for name in map(margin_name, info.requirements)}
        self._places = {f"input_{c.name}": i for i, c in enumerate(info.input_space.coordinates)}
        self._sources = {
            **{margins.get(n, n): n for n in stored if n in _PLAIN or n.startswith("extra_")},
            **dict.fromkeys(
                [*self._places, *["severity"] * info.input_space.is_disturbed], "input"
            ),
        }

    def source(self, name: str) -> str:
        """Returns the stored column that it needs."""
        if name not in self._sources:
            raise SetupError(
                f"There is no numeric column {name!r:.80}; {suggest(name, self._sources)}"
            )
        return self._sources[name]

    def values(self, table: pa.Table, name: str) -> Array:
        """NaN stands for no value."""
        if (source := self.source(name)) != "input":
            return np.asarray(table[source].to_numpy(), dtype=np.float64)
        space, inputs = self._info.input_space, inputs_from_table(table, self._info)
        if name not in self._places:
            return space.severity(inputs)
        column = inputs[:, self._places[name]]
        amounts = space.coordinates[self._places[name]].amounts(column)
        return column if amounts is None else amounts


def scan_segment(directory: CampaignDirectory, segment: Segment, columns: list[str]) -> pa.Table:
    """Outcomes and verdicts stay codes, which are much quicker to read and compare than words."""
    return directory.read(segment, columns, as_dictionary=("outcome", "verdict"))


def rows_with_word(table: pa.Table, column: str, word: str) -> Array:
    """Marks the tests of a scanned table that have this outcome or verdict."""
    codes = table[column].combine_chunks()
    words = codes.dictionary.to_pylist()
    indices = codes.indices.fill_null(-1).to_numpy()
    return np.asarray(indices == (words.index(word) if word in words else len(words)))


def query_page(directory: CampaignDirectory, query: Query) -> QueryPage:
    segments, scan = directory.verify(), _Scan(directory, query)
    after = (-math.inf, -1) if query.after is None else scan.place_of(query.after, segments)
    keys, ids = np.zeros(0), np.zeros(0, dtype=np.int64)
    total = skipped = 0
    for segment in filter(scan.may_match, segments):
        own_keys, own_ids = scan.matches(segment)
        later = (own_keys > after[0]) | ((own_keys == after[0]) & (own_ids > after[1]))
        total, skipped = total + len(later), skipped + int((~later).sum())
        if len(keys) == query.limit:
            later &= own_keys < keys[-1]
        keys, ids = np.append(keys, own_keys[later]), np.append(ids, own_ids[later])
        # Stable, so that ties stay in the order of their ids.
        first = np.argsort(keys, kind="stable")[: query.limit]
        keys, ids = keys[first], ids[first]
    return QueryPage(
        tests=_rows(directory, segments, ids),
        total=total,
        skipped=skipped,
        next_after=int(ids[-1]) if skipped + len(ids) < total else None,
    )


class _Scan:
    def __init__(self, directory: CampaignDirectory, query: Query) -> None:
        self._directory, self._query = directory, query
        self._numbers = NumericColumns(directory)
        names = [query.sort, *(own.column for own in query.ranges)]
        if query.broken is not None:
            requirements = directory.manifest.environment.requirements
            if query.broken not in requirements:
                advice = suggest(query.broken, requirements) if requirements else "it has none."
                raise SetupError(f"The campaign has no requirement {query.broken!r:.80}; {advice}")
            names.append(margin_name(query.broken))
        self._words = query.model_dump(include={"outcome", "verdict"}, exclude_none=True)
        self._columns = sorted({*map(self._numbers.source, names), *self._words})

    def may_match(self, segment: Segment) -> bool:
        return all(
            (own.low is None or own.low < segment.first_id + segment.rows)
            and (own.high is None or own.high >= segment.first_id)
            for own in self._query.ranges
            if own.column == "id"
        )

    def matches(self, segment: Segment) -> tuple[Array, Array]:
        """Returns the sorting keys and the ids of its tests that match."""
        table = scan_segment(self._directory, segment, self._columns)
        matching = np.ones(segment.rows, dtype=bool)
        for column, word in self._words.items():
            matching &= rows_with_word(table, column, word)
        if self._query.broken:
            matching &= self._numbers.values(table, margin_name(self._query.broken)) < 0
        for own in self._query.ranges:
            values = self._numbers.values(table, own.column)
            matching &= values >= (-math.inf if own.low is None else own.low)
            matching &= values <= (math.inf if own.high is None else own.high)
        return self._keys(table)[matching], segment.first_id + np.flatnonzero(matching)

    def place_of(self, test: int, segments: list[Segment]) -> tuple[float, int]:
        for segment in (s for s in segments if 0 <= test - s.first_id < s.rows):
            keys = self._keys(scan_segment(self._directory, segment, self._columns))
            return keys[test - segment.first_id], test
        raise NotFoundError(f"There is no test {test} for the page to begin after.")

    def _keys(self, table: pa.Table) -> Array:
        values = self._numbers.values(table, self._query.sort)
        # Infinities become the largest floats, which leaves infinity for what has no value.
        signed = np.nan_to_num(-values if self._query.descending else values)
        return np.where(np.isnan(values), math.inf, signed)


def _rows(
    directory: CampaignDirectory, segments: list[Segment], ids: Array
) -> list[dict[str, Any]]:
    columns = [name for name in directory.columns() if name not in TRAJECTORY_COLUMNS]
    places = np.searchsorted([segment.first_id for segment in segments], ids, side="right") - 1
    tables = [
        directory.read(segments[place], columns).take(
            ids[places == place] - segments[place].first_id
        )
        for place in np.unique(places)
    ]
    if not tables:
        return []
    rows = to_export_columns(pa.concat_tables(tables), directory.manifest.environment).to_pylist()
    by_id = {row["id"]: {name: _finite(value) for name, value in row.items()} for row in rows}
    return [by_id[test] for test in ids.tolist()]


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
