"""Filters and sorts a campaign's tests, holding one segment and one page at a time."""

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
"""The numeric columns that the export has as they are stored."""


class NumericColumns:
    """Computes the export's numeric columns from as few stored columns as possible."""

    def __init__(self, directory: CampaignDirectory) -> None:
        """Maps each name that a query may use to the stored column that it comes from."""
        self._info = info = directory.manifest.environment
        stored = directory.columns() or empty_table(info).column_names
        margins = {f"extra_{name}": name for name in map(margin_name, info.requirements)}
        self._inputs = {f"input_{c.name}": i for i, c in enumerate(info.input_space.coordinates)}
        self._sources = {
            margins.get(name, name): name
            for name in stored
            if name in _PLAIN or name.startswith("extra_")
        } | dict.fromkeys(self._inputs, "input")
        if info.input_space.is_disturbed:
            self._sources["severity"] = "input"

    def source(self, name: str) -> str:
        """Returns the stored column behind an exported one, and refuses unknown names."""
        if name not in self._sources:
            raise SetupError(
                f"There is no numeric column {name!r:.80}; {suggest(name, self._sources)}"
            )
        return self._sources[name]

    def values(self, table: pa.Table, name: str) -> Array:
        """Returns an exported numeric column of a stored table as floats, with NaN for no value."""
        if (source := self.source(name)) != "input":
            return np.asarray(table[source].to_numpy(), dtype=np.float64)
        space, inputs = self._info.input_space, inputs_from_table(table, self._info)
        if name not in self._inputs:
            return space.severity(inputs)
        column = inputs[:, self._inputs[name]]
        amounts = space.coordinates[self._inputs[name]].amounts(column)
        return column if amounts is None else amounts


def scan_segment(directory: CampaignDirectory, segment: Segment, columns: list[str]) -> pa.Table:
    """Reads columns of a segment, with outcomes and verdicts dictionary-encoded for speed."""
    return directory.read(segment, columns, as_dictionary=["outcome", "verdict"])


def rows_with_word(table: pa.Table, column: str, word: str) -> Array:
    """Returns a mask of the rows of a scanned table that have this outcome or verdict."""
    codes = table[column].combine_chunks()
    words = codes.dictionary.to_pylist()
    indices = codes.indices.fill_null(-1).to_numpy()
    return np.asarray(indices == (words.index(word) if word in words else len(words)))


def query_page(directory: CampaignDirectory, query: Query) -> QueryPage:
    """Returns one page of the tests that match a query, in the query's order."""
    segments, scan = directory.verify(), _QueryScan(directory, query)
    after = (-math.inf, -1) if query.after is None else scan.sort_position(query.after, segments)
    keys, ids = np.zeros(0), np.zeros(0, dtype=np.int64)
    total = skipped = 0
    for segment in filter(scan.may_match, segments):
        segment_keys, segment_ids = scan.matches(segment)
        later = (segment_keys > after[0]) | ((segment_keys == after[0]) & (segment_ids > after[1]))
        total, skipped = total + len(later), skipped + int((~later).sum())
        if len(keys) == query.limit:
            later &= segment_keys < keys[-1]
        keys, ids = np.append(keys, segment_keys[later]), np.append(ids, segment_ids[later])
        # Stable, so that ties stay in the order of their ids.
        first = np.argsort(keys, kind="stable")[: query.limit]
        keys, ids = keys[first], ids[first]
    return QueryPage(
        tests=_read_rows(directory, segments, ids),
        total=total,
        skipped=skipped,
        next_after=int(ids[-1]) if skipped + len(ids) < total else None,
    )


class _QueryScan:
    """Applies one query's filters and sort order to a campaign, a segment at a time."""

    def __init__(self, directory: CampaignDirectory, query: Query) -> None:
        """Checks the names in the query, and lists the stored columns that it has to read."""
        self._directory, self._query = directory, query
        self._numbers = NumericColumns(directory)
        names = [query.sort, *(bounds.column for bounds in query.ranges)]
        if query.broken is not None:
            requirements = directory.manifest.environment.requirements
            if query.broken not in requirements:
                advice = suggest(query.broken, requirements) if requirements else "it has none."
                raise SetupError(f"The campaign has no requirement {query.broken!r:.80}; {advice}")
            names.append(margin_name(query.broken))
        self._words = query.model_dump(include={"outcome", "verdict"}, exclude_none=True)
        self._columns = sorted({*map(self._numbers.source, names), *self._words})

    def may_match(self, segment: Segment) -> bool:
        """Returns whether a segment's ids overlap the query's ranges of ids."""
        return all(
            (bounds.low is None or bounds.low < segment.first_id + segment.rows)
            and (bounds.high is None or bounds.high >= segment.first_id)
            for bounds in self._query.ranges
            if bounds.column == "id"
        )

    def matches(self, segment: Segment) -> tuple[Array, Array]:
        """Returns the sort keys and the ids of a segment's tests that match the query."""
        table = scan_segment(self._directory, segment, self._columns)
        matching = np.ones(segment.rows, dtype=bool)
        for column, word in self._words.items():
            matching &= rows_with_word(table, column, word)
        if self._query.broken:
            matching &= self._numbers.values(table, margin_name(self._query.broken)) < 0
        for bounds in self._query.ranges:
            values = self._numbers.values(table, bounds.column)
            matching &= values >= (-math.inf if bounds.low is None else bounds.low)
            matching &= values <= (math.inf if bounds.high is None else bounds.high)
        return self._sort_keys(table)[matching], segment.first_id + np.flatnonzero(matching)

    def sort_position(self, test: int, segments: list[Segment]) -> tuple[float, int]:
        """Returns the sort key and the id of a test, after which the next page begins."""
        for segment in segments:
            if 0 <= test - segment.first_id < segment.rows:
                keys = self._sort_keys(scan_segment(self._directory, segment, self._columns))
                return keys[test - segment.first_id], test
        raise NotFoundError(f"There is no test {test} for the page to begin after.")

    def _sort_keys(self, table: pa.Table) -> Array:
        """Returns each row's key in ascending order, with infinity for a missing value."""
        values = self._numbers.values(table, self._query.sort)
        # Infinities become the largest floats, which leaves infinity for what has no value.
        signed = np.nan_to_num(-values if self._query.descending else values)
        return np.where(np.isnan(values), math.inf, signed)


def _read_rows(
    directory: CampaignDirectory, segments: list[Segment], ids: Array
) -> list[dict[str, Any]]:
    """Returns the tests with these ids, in that order, as rows of the export."""
    columns = [name for name in directory.columns() if name not in TRAJECTORY_COLUMNS]
    tables = []
    for segment in segments:
        rows = ids - segment.first_id
        if len(rows := rows[(rows >= 0) & (rows < segment.rows)]):
            tables.append(directory.read(segment, columns).take(rows))
    if not tables:
        return []
    table = to_export_columns(pa.concat_tables(tables), directory.manifest.environment)
    by_id = {row["id"]: row for row in table.to_pylist()}
    return [{name: _finite_or_none(value) for name, value in by_id[i].items()} for i in ids]


def _finite_or_none(value: Any) -> Any:
    """Returns the value, or None for a NaN or an infinity, which JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
