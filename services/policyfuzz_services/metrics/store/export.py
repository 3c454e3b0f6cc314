"""A campaign's tests as users take them away: an Arrow table, JSON lines, CSV or Parquet."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.failures import broken_requirement_names, margin_name
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.text import escape_spreadsheet_formula
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    actions_from_table,
    cases_from_table,
    empty_table,
)


def export_tables(directory: CampaignDirectory, crashes: bool, actions: bool) -> Iterator[pa.Table]:
    """Yields a campaign's tests with the export's columns, a segment at a time.

    With `crashes` it yields only crashes, and with `actions` it adds that column. At least one
    table comes, so that an export of nothing still has its columns.
    """
    info = directory.manifest.environment
    unwanted = () if actions else TRAJECTORY_COLUMNS
    columns = [name for name in directory.columns() if name not in unwanted]
    tables = directory.tables(columns, IS_CRASH if crashes else None)
    first = next(tables, None)
    if first is None:
        first = empty_table(info).drop_columns(list(unwanted))
    for table in itertools.chain([first], tables):
        table = to_export_columns(table, info)
        if actions:
            nested = _nested_actions(table, info)
            table = table.drop_columns(list(TRAJECTORY_COLUMNS)).append_column("actions", nested)
        yield table


def to_export_columns(table: pa.Table, info: EnvironmentInfo) -> pa.Table:
    """Returns a stored table with the export's columns: named inputs, margins and hex hashes."""
    hashes = pa.array([f"{h:016x}" for h in table["trajectory_hash"].to_pylist()], pa.string())
    position = table.column_names.index("trajectory_hash")
    return _add_named_columns(table.set_column(position, "trajectory_hash", hashes), info)


def encode_tables(tables: Iterator[pa.Table], format_name: str) -> Iterator[bytes]:
    """Returns the tables as the successive parts of one CSV, JSON lines or Parquet file.

    An unknown format is refused at once, before any part is asked for.
    """
    refuse_unknown_format(format_name)
    return ENCODERS[format_name](tables)


def refuse_unknown_format(name: str) -> None:
    """Raises SetupError unless the name is jsonl, csv or parquet."""
    if name not in ENCODERS:
        raise SetupError(f"There is no format {name!r:.80}; {suggest(name, ENCODERS)}")


def write_tables(tables: Iterator[pa.Table], format_name: str, file: IO[bytes]) -> int:
    """Writes the tables to an open file in the named format, and returns the number of rows."""
    rows = 0

    def count_rows() -> Iterator[pa.Table]:
        """Yields the tables, and adds their lengths to `rows`."""
        nonlocal rows
        for table in tables:
            rows += len(table)
            yield table

    file.writelines(encode_tables(count_rows(), format_name))
    return rows


def escape_csv_cell(value: Any) -> Any:
    """Returns a value for a CSV cell: a list as JSON, and a text that no spreadsheet would run."""
    if isinstance(value, list):
        return json.dumps(value)
    return escape_spreadsheet_formula(value) if isinstance(value, str) else value


def _add_named_columns(table: pa.Table, info: EnvironmentInfo) -> pa.Table:
    """Adds a column for each coordinate, the severity, and the requirements that were broken."""
    space, inputs = info.input_space, cases_from_table(table, info).inputs
    for coordinate, column in zip(space.coordinates, inputs.T, strict=True):
        values = _coordinate_values(coordinate, column)
        table = table.append_column(f"input_{coordinate.name}", values)
    if space.is_disturbed:
        table = table.append_column("severity", pa.array(space.severity(inputs)))
    if not info.requirements:
        return table
    renamed = {f"extra_{name}": name for name in map(margin_name, info.requirements)}
    margins = {name: table[column].to_numpy() for column, name in renamed.items()}
    broken = broken_requirement_names(info.requirements, margins, len(table))
    table = table.rename_columns([renamed.get(name, name) for name in table.column_names])
    return table.append_column("broken", pa.array(broken, pa.list_(pa.string())))


def _coordinate_values(coordinate: Coordinate, column: Array) -> pa.Array:
    """Returns one coordinate's column, with each choice as its value and not as its index."""
    if not coordinate.labels:
        return pa.array(column if coordinate.kind == "real" else column.astype(np.int64))
    places = np.arange(len(coordinate.labels)) + (coordinate.low or 0)
    amounts = coordinate.amounts(places)
    if amounts is None or not np.isfinite(amounts).all():
        choices = pa.array(coordinate.labels)
    else:
        is_whole = (amounts % 1 == 0).all() and np.abs(amounts).max() < 2**53
        choices = pa.array(amounts.astype(np.int64) if is_whole else amounts)
    return choices.take((column - places[0]).astype(np.int64))


def _nested_actions(table: pa.Table, info: EnvironmentInfo) -> pa.Array:
    """Returns a column with each test's list of actions, without the reset's placeholder."""
    action = info.spaces.action
    kind = pa.from_numpy_dtype(np.dtype(action.dtype))
    for _ in range(1 + len(action.shape)):
        kind = pa.list_(kind)
    episodes = actions_from_table(table, info)
    return pa.array([None if episode is None else episode.tolist() for episode in episodes], kind)


def _row_batches(tables: Iterable[pa.Table]) -> Iterator[list[dict[str, Any]]]:
    """Yields the rows of the tables as dictionaries, a few thousand at a time."""
    return (batch.to_pylist() for table in tables for batch in table.to_batches(4_096))


def _encode_jsonl(tables: Iterator[pa.Table]) -> Iterator[bytes]:
    """Yields the parts of a file with one JSON object for each row."""
    for rows in _row_batches(tables):
        yield "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _encode_csv(tables: Iterator[pa.Table]) -> Iterator[bytes]:
    """Yields the parts of a CSV file with a header line."""

    def encode_lines(rows: Iterable[Iterable[Any]]) -> bytes:
        """Returns rows as lines of CSV in UTF-8."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()

    first = next(tables)
    yield encode_lines([first.column_names])
    for rows in _row_batches(itertools.chain([first], tables)):
        yield encode_lines(map(escape_csv_cell, row.values()) for row in rows)


def _encode_parquet(tables: Iterator[pa.Table]) -> Iterator[bytes]:
    """Yields the parts of a compressed Parquet file."""
    first, buffer = next(tables), io.BytesIO()
    with pq.ParquetWriter(buffer, first.schema, compression="zstd") as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            yield buffer.getvalue()
            # Arrow keeps its own count of the position.
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


ENCODERS = {"jsonl": _encode_jsonl, "csv": _encode_csv, "parquet": _encode_parquet}
