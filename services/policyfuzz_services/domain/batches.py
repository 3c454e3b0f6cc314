"""Records that hold many episodes as columns."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias

import numpy as np
from pydantic import ConfigDict
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError

Array: TypeAlias = np.ndarray[Any, Any]
Arrays: TypeAlias = dict[str, Array]
Rows: TypeAlias = Array | slice


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Columns of equal length: arrays, lists, named arrays or other batches, or None if absent.

    The first field is always present. Nobody writes into a batch's arrays once it is built.
    """

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)
    kinds: ClassVar[dict[str, type["Batch"]]] = {}
    """Every subclass, by its name."""

    def __init_subclass__(cls) -> None:
        """Registers the subclass by its name, which no other module's batch may have."""
        # A checkpoint finds the class by its bare name, so that modules are free to move.
        other = Batch.kinds.get(cls.__name__, cls).__module__
        if other != cls.__module__:
            raise TypeError(f"{other} has a batch named {cls.__name__}; choose another name.")
        Batch.kinds[cls.__name__] = cls

    def __post_init__(self) -> None:
        """Refuses columns of unequal length."""
        # Without names unless it fails, since this runs on every tick.
        row_counts: set[int | None] = set()
        for column in vars(self).values():
            if isinstance(column, dict):
                row_counts.update(map(_row_count, column.values()))
            elif column is not None:
                row_counts.add(_row_count(column))
        if len(row_counts) > 1 or None in row_counts:
            sizes = {name: _row_count(column) for name, column in self._flat_columns()}
            raise SetupError(f"{type(self).__name__} needs one row per episode, but has {sizes}.")

    def __len__(self) -> int:
        return len(getattr(self, self._column_names()[0]))

    def __getitem__(self, rows: Rows) -> Self:
        """Returns a batch of the same class with only the selected rows."""
        columns = {name: _select_rows(column, rows) for name, column in self.columns().items()}
        return type(self)(**columns)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Returns one batch with the rows of all the parts, in order."""
        if len(parts) == 1:
            return parts[0]
        pieces = {name: [getattr(part, name) for part in parts] for name in parts[0].columns()}
        return cls(**{name: _concatenate_columns(columns) for name, columns in pieces.items()})

    @property
    def nbytes(self) -> int:
        """The total size of the batch's arrays."""
        return sum(getattr(column, "nbytes", 0) for _, column in self._flat_columns())

    def split(self, most_bytes: int) -> Iterator[Self]:
        """Yields the batch in parts, each within `most_bytes` unless it is a single row."""
        if len(self) <= 1 or self.nbytes <= most_bytes:
            yield self
        else:
            yield from self[: len(self) // 2].split(most_bytes)
            yield from self[len(self) // 2 :].split(most_bytes)

    def columns(self) -> dict[str, Any]:
        """Returns the columns by their field names."""
        return {name: getattr(self, name) for name in self._column_names()}

    @classmethod
    @functools.cache
    def _column_names(cls) -> list[str]:
        """Returns the names of the fields, in order."""
        return [field.name for field in fields(cls)]

    def _flat_columns(self) -> Iterator[tuple[str, Any]]:
        """Yields the name and the value of each column present, with dictionaries flattened."""
        for name, column in self.columns().items():
            if isinstance(column, dict):
                yield from ((f"{name}.{key}", leaf) for key, leaf in column.items())
            elif column is not None:
                yield name, column


def _row_count(column: Any) -> int | None:
    """Returns a column's length; None for a scalar."""
    return None if getattr(column, "ndim", 1) == 0 else len(column)


def _select_rows(column: Any, rows: Rows) -> Any:
    """Returns the given rows of a column of any type."""
    if column is None:
        return None
    if isinstance(column, dict):
        return {name: leaf[rows] for name, leaf in column.items()}
    if isinstance(column, list) and not isinstance(rows, slice):
        return [column[row] for row in np.arange(len(column))[rows].tolist()]
    return column[rows]


def _concatenate_columns(columns: list[Any]) -> Any:
    """Joins the same column of several batches end to end."""
    first = columns[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: np.concatenate([column[name] for column in columns]) for name in first}
    if isinstance(first, list):
        return [item for column in columns for item in column]
    if isinstance(first, Batch):
        return first.concatenate(columns)
    return np.concatenate(columns)
