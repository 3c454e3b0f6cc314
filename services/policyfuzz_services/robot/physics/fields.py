"""Changes fields in some episodes of a batch, and restores the values that they had."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np
from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.physics import Rows
from policyfuzz_services.physics.attributes import parse_path
from policyfuzz_services.robot.batch import RobotBatch

_FIELD_OF_PATH = {
    **{f"model.{name}": name for name in MODEL_FIELDS},
    **{f"data.{name}": name for name in DATA_FIELDS},
}


class BatchFields:
    """The arrays of a batch that disturbances change, and the values that each has overwritten.

    A name is that of a field of MuJoCo's, or the path of an array of the batch, such as
    `terrain.rise`. The episodes are on the last axis here. So an index means what it does in one
    episode's model, and a column of amounts broadcasts as one number does.
    """

    def __init__(self, batch: RobotBatch) -> None:
        self._batch = batch
        self._saved: dict[Hashable, dict[str, tuple[Array, Array]]] = defaultdict(dict)
        """By author and name, a field's original values and a mask of those to be restored."""

    def read(self, name: str, rows: Rows) -> Array:
        """Returns a copy of a field in these episodes."""
        return np.array(self._field(name)[..., rows])

    def change(
        self, author: Hashable, name: str, rows: Rows, index: Any, function: Callable[[Any], Any]
    ) -> None:
        """Maps the elements at `index` to new values in these episodes, and saves the old ones."""
        field, values, saved = self._field(name), self.read(name, rows), self._saved[author]
        if not field.flags.writeable:
            raise SetupError(f"MuJoCo computes data.{name} at every step, so it cannot be set.")
        if name not in saved:
            saved[name] = np.zeros_like(field), np.zeros_like(field, bool)
        originals, is_saved = saved[name]
        is_changed = np.array(is_saved[..., rows])
        originals[..., rows] = np.where(is_changed, originals[..., rows], values)
        values[index], is_changed[index] = function(values[index]), True
        field[..., rows], is_saved[..., rows] = values, is_changed
        self._batch.note_change(name, rows)

    def restore(self, author: Hashable, rows: Rows) -> None:
        """Puts back the elements that an author has changed in these episodes."""
        for name, (originals, is_saved) in self._saved[author].items():
            field = self._field(name)
            field[..., rows] = np.where(is_saved[..., rows], originals[..., rows], field[..., rows])
            is_saved[..., rows] = False
            self._batch.note_change(name, rows)

    def locate(self, path: str) -> tuple[str, tuple[int, ...]]:
        """Returns the field and the index that a path such as `model.geom_size[2][0]` names."""
        steps = parse_path(path)
        words = ".".join(step.text for step in steps if not step.indices)
        if words not in _FIELD_OF_PATH:
            raise SetupError(
                f"A robot has no attribute {words!r:.60}. Name a field of MuJoCo's, with numbers "
                f"as indices; {suggest(words, _FIELD_OF_PATH)}"
            )
        name, index = _FIELD_OF_PATH[words], tuple(i for step in steps for i in step.indices)
        shape = self._field(name).shape[:-1]
        is_within = all(-size <= i < size for i, size in zip(index, shape, strict=False))
        if len(index) > len(shape) or not is_within:
            raise SetupError(f"{words} has the shape {shape}, and no element {list(index)}.")
        return name, index

    def _field(self, name: str) -> Array:
        """Returns a view of a field of all the episodes."""
        if name in MODEL_FIELDS:
            field = self._batch.physics.model_field(name)
        elif name in DATA_FIELDS:
            field = self._batch.physics.state(name)
        else:
            field = attrgetter(name)(self._batch)
        return np.moveaxis(field, 0, -1)
