"""The export's numeric columns, computed from as few stored ones as possible."""

import numpy as np
import pyarrow as pa

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.margins import margin_name
from policyfuzz_services.metrics.store.checkpoints import Segment
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import empty_table, inputs_of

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
        space, inputs = self._info.input_space, inputs_of(table, self._info)
        if name not in self._places:
            return space.severity(inputs)
        column = inputs[:, self._places[name]]
        amounts = space.coordinates[self._places[name]].amounts(column)
        return column if amounts is None else amounts


def scanned(directory: CampaignDirectory, segment: Segment, columns: list[str]) -> pa.Table:
    """Outcomes and verdicts stay codes, which are much quicker to read and compare than words."""
    return directory.read(segment, columns, as_dictionary=("outcome", "verdict"))


def marks(table: pa.Table, column: str, word: str) -> Array:
    """Marks the tests of a scanned table that have this outcome or verdict."""
    codes = table[column].combine_chunks()
    words = codes.dictionary.to_pylist()
    indices = codes.indices.fill_null(-1).to_numpy()
    return np.asarray(indices == (words.index(word) if word in words else len(words)))
