"""The simulators of a batch of episodes: one for each episode, or one for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Physics, Rows


class Simulators:
    """Finds the `Physics` of any episodes of a batch, and reads the signals of all of them."""

    def __init__(self) -> None:
        self._of_each: list[Physics] = []
        self._of_all: Physics | None = None

    def add(self, physics: Physics) -> Sequence[int]:
        """Adds the physics of the next episode or of the whole batch, and returns its rows."""
        if isinstance(physics.rows, np.ndarray):
            self._of_all = physics
            return range(len(physics.rows))
        self._of_each.append(physics)
        return [len(self._of_each) - 1]

    def __getitem__(self, row: int) -> Physics:
        """Returns the physics of one episode."""
        return self._of_all.select(row) if self._of_all else self._of_each[row]

    def split(self, rows: Array, together: bool = True) -> Sequence[tuple[Rows, Physics]]:
        """Returns the episodes with their physics: `together` if possible, or else one by one."""
        if self._of_all and together and len(rows):
            return [(rows, self._of_all.select(rows))]
        return [(row, self[row]) for row in rows.tolist()]

    @property
    def signal_names(self) -> Sequence[str]:
        """The first words of the paths that `signal` takes."""
        if self._of_all:
            return self._of_all.signal_names
        return self._of_each[0].signal_names if self._of_each else ()

    def signal(self, path: Sequence[int | str]) -> Callable[[Array], Any]:
        """Returns a function from the running rows to each one's value of a signal."""
        if self._of_all:
            read_all = self._of_all.signal(path)
            return lambda rows: read_all()
        readers = [physics.signal(path) for physics in self._of_each]
        return lambda rows: [readers[row]() for row in rows.tolist()]
