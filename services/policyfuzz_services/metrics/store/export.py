"""A campaign's tests as users take them away: an Arrow table, JSON lines, CSV or Parquet."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    empty_table,
    trajectories_of,
)

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def exported_tables(
    directory: CampaignDirectory, crashes: bool, actions: bool
) -> Iterator[pa.Table]:
    """Yields at least one table, so that an export of nothing still has its columns."""
    info = directory.manifest.environment
    unwanted = () if actions else TRAJECTORY_COLUMNS
    columns = [name for name in directory.columns() if name not in unwanted]
    tables = directory.tables(columns, IS_CRASH if crashes else None)
    first = next(tables, None)
    if first is None:
        first = empty_table(info).drop_columns(list(unwanted))
    for table in itertools.chain([first], tables):
        hashes = pa.array([f"{h:016x}" for h in table["trajectory_hash"].to_pylist()], pa.string())
        position = table.column_names.index("trajectory_hash")
        table = table.set_column(position, "trajectory_hash", hashes)
        if actions:
            nested = _actions(table, info)
            table = table.drop_columns(list(TRAJECTORY_COLUMNS)).append_column("actions", nested)
        yield table


def write(tables: Iterator[pa.Table], format_name: str, file: IO[bytes]) -> int:
    """Returns the number of rows written."""
    rows = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal rows
        for table in tables:
            rows += len(table)
            yield table

    WRITERS[format_name](counted(), file)
    return rows


def as_cell(value: Any) -> Any:
    """Makes a value safe for a CSV cell: a spreadsheet must not take text for a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _actions(table: pa.Table, info: EnvironmentInfo) -> pa.Array:
    """One list of actions for each test, without the placeholder of the reset."""
    paths = trajectories_of(table, info)
    kind = pa.from_numpy_dtype(paths.actions.dtype)
    for _ in range(paths.actions.ndim):
        kind = pa.list_(kind)
    episodes = (paths.actions[span] for span in paths.spans())
    return pa.array([episode[1:].tolist() if len(episode) else None for episode in episodes], kind)


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(max_chunksize=4_096):
        yield from batch.to_pylist()


def _write_jsonl(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        file.writelines(json.dumps(row).encode() + b"\n" for row in _rows(table))


def _write_csv(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for index, table in enumerate(tables):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if not index:
            writer.writerow(table.column_names)
        writer.writerows(map(as_cell, row.values()) for row in _rows(table))
        file.write(text.getvalue().encode())


def _write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    first = next(tables)
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


WRITERS: dict[str, Callable[[Iterator[pa.Table], IO[bytes]], None]] = {
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "parquet": _write_parquet,
}
