"""Paths, and writing files so that a reader sees each one whole or not at all.

Reads the JSON documents that policyfuzz stores, each of which names its `format`.

Temporary folders, which a later run removes if their process was killed.

The agents that ship with policyfuzz.

Names for campaigns and jobs whose user gives none.
"""

import json
import os
import re
import secrets
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock, Timeout

from policyfuzz_services.domain.errors import (
    InfrastructureError,
    NewerFormatError,
    SetupError,
    describe,
)
from policyfuzz_services.domain.model import Model

PARTIAL = ".partial-"


def partial_path(path: Path) -> Path:
    """Returns an unused name beside `path`, with the same suffix."""
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")


def is_partial(path: Path) -> bool:
    return bool(re.fullmatch(rf"{re.escape(PARTIAL)}[0-9a-f]{{32}}(\.\w+)?", path.name))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, and renames it to `path` once it is written and on disk."""
    partial = partial_path(path)
    try:
        # A rename would replace a device or a named pipe, not write to it.
        if path.is_char_device() or path.is_fifo():
            yield path
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise InfrastructureError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def refuse_unwritable(file: Path) -> None:
    """For use before long work whose result goes to `file`."""
    nearest = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SetupError(
            f"Cannot write {file}; it should be a file in a folder that you may change."
        )


def expand_user_path(path: Path | str) -> Path:
    """Returns a path from the command line or from Python: as written, but for a leading ~."""
    # Path.expanduser raises for a name such as ~draft, which the shell leaves as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_in_folder(folder: Path, path: str) -> str:
    """Returns a path from a campaign file as an absolute one."""
    if not os.path.lexists(folder / expand_user_path(path)):
        # A campaign file written on Windows should work everywhere.
        path = path.replace("\\", "/")
    return str((folder / expand_user_path(path)).absolute())


ModelT = TypeVar("ModelT", bound=Model)


def read_document(file: Path, model: type[ModelT], remedy: str) -> ModelT:
    try:
        return parse_document(file.read_bytes(), model, str(file))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged_file_error(file, error, remedy) from error


def parse_document(data: bytes, model: type[ModelT], name: str) -> ModelT:
    """The default of the model's `format` is the latest that this version reads."""
    document = json.loads(data)
    # First, since a later format may have keys that this one would take for damage.
    if document["format"] > model.model_fields["format"].default:
        raise NewerFormatError(f"{name} was written by a newer policyfuzz; upgrade to use it.")
    return model.model_validate(document)


def damaged_file_error(file: Path | str, error: Exception, remedy: str) -> SetupError:
    return SetupError(f"{file} is missing or damaged ({describe(error):.200}); {remedy}.")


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


BUNDLED_AGENTS_FOLDER = Path(__file__).parent.parent / "training" / "agents"


def bundled_agents() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED_AGENTS_FOLDER.glob("*.safetensors"))}


def generate_name(subject: str, strategy: str | None = None) -> str:
    words = [
        subject.rpartition(":")[2],
        strategy,
        f"{datetime.now():%Y%m%d-%H%M%S}",
        secrets.token_hex(4),
    ]
    return re.sub(r"[^\w.-]+", "_", "-".join(word[:60] for word in words if word))
