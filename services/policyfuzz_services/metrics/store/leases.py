"""Shuts out a write that arrives after its sender has given up on it and begun again."""

import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from policyfuzz_services.domain.errors import UnavailableError


class Leases:
    """Each campaign has one valid lease, and one writer at a time."""

    def __init__(self) -> None:
        self._valid: dict[str, str] = {}
        self._turns = weakref.WeakValueDictionary[str, threading.Semaphore]()
        self._lock = threading.Lock()

    @contextmanager
    def granting(self, campaign: str) -> Iterator[str]:
        """Yields a lease that becomes the valid one if the block succeeds."""
        with self._turn(campaign):
            yield (lease := secrets.token_hex(8))
            self._valid[campaign] = lease

    @contextmanager
    def writing(self, campaign: str, lease: str) -> Iterator[None]:
        with self._turn(campaign):
            if lease and lease != self._valid.get(campaign):
                raise UnavailableError(f"The lease on {campaign!r} is void; reopen the campaign.")
            yield

    def _turn(self, campaign: str) -> threading.Semaphore:
        with self._lock:
            return self._turns.setdefault(campaign, threading.Semaphore())
