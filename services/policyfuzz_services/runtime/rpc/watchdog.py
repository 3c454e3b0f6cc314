"""gRPC has deadlines only for whole calls, so one thread cancels the streams that fall silent."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import ClassVar

_ROUND_SECONDS = 0.25


class Alarm:
    """Calls `cancel` if it is still set when its time is up."""

    _all: ClassVar["weakref.WeakSet[Alarm]"] = weakref.WeakSet()
    _lock = threading.Lock()
    _watchdog: threading.Thread | None = None

    def __init__(self, cancel: Callable[[], object]) -> None:
        self._cancel = cancel
        self._deadline = math.inf
        with Alarm._lock:
            Alarm._all.add(self)
            if Alarm._watchdog is None:
                Alarm._watchdog = threading.Thread(target=Alarm._watch, daemon=True)
                Alarm._watchdog.start()

    def set(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def clear(self) -> None:
        self._deadline = math.inf

    @classmethod
    def _watch(cls) -> None:
        while True:
            time.sleep(_ROUND_SECONDS)
            with cls._lock:
                late = [alarm for alarm in cls._all if alarm._deadline < time.monotonic()]
            while late:
                late.pop()._cancel()
