"""Keeps NumPy's matrix products on one thread while any strategy is at work.

More threads would take cores from the workers, and would round differently on each machine.
"""

import threading
from contextlib import ExitStack

import numpy  # noqa: F401 (the controller finds only the libraries that are loaded)
from threadpoolctl import ThreadpoolController


class _SharedLimit:
    """The limit holds for the whole process, so only the last campaign to leave may lift it."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._users = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._blas.limit(limits=1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


one_blas_thread = _SharedLimit()
