"""Temporary folders, which a later run removes if their process was killed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from policyfuzz_services.domain.errors import InfrastructureError

_PREFIX = "policyfuzz-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        _remove_abandoned()
        folder, lock = _new_locked()
    except OSError as error:
        raise InfrastructureError(
            f"Cannot make a temporary folder: {error.strerror}; set TMPDIR to a folder with room."
        ) from error
    try:
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _lock_of(folder: Path) -> BaseFileLock:
    # Unlike a process id, a lock means the same in every container that shares the folder.
    return FileLock(folder / ".lock", timeout=0, thread_local=False)


def _new_locked() -> tuple[Path, BaseFileLock]:
    # Until a folder is locked, another run may take it for abandoned.
    while True:
        lock = _lock_of(folder := Path(tempfile.mkdtemp(prefix=_PREFIX)))
        with suppress(Timeout, FileNotFoundError):
            lock.acquire()
            if Path(lock.lock_file).exists():
                return folder, lock
            lock.release()


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        # Another user's folder cannot be locked, and neither can one in use.
        with suppress(OSError):
            if folder.is_dir() and not folder.is_symlink():
                with _lock_of(folder):
                    shutil.rmtree(folder, ignore_errors=True)
