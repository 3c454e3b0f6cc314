"""Paths, atomic writes, temporary folders, generated names and the bundled agents."""

import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from policyfuzz_services.domain.errors import (
    InfrastructureError,
    NewerFormatError,
    SetupError,
    describe,
)
from policyfuzz_services.domain.model import Model

if TYPE_CHECKING:
    from filelock import BaseFileLock

ModelT = TypeVar("ModelT", bound=Model)

PARTIAL = ".partial-"
"""Starts the name of a file or folder that is still being written."""
_SCRATCH_PREFIX = "policyfuzz-scratch-"
BUNDLED_AGENTS_FOLDER = Path(__file__).parent.parent / "training" / "agents"


def is_partial(path: Path) -> bool:
    """Returns whether a path is the temporary name of a file that was not finished."""
    return bool(re.fullmatch(rf"{re.escape(PARTIAL)}[0-9a-f]{{32}}(\.\w+)?", path.name))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, and renames it to `path` once it is written and on disk."""
    partial = path.with_name(f"{PARTIAL}{secrets.token_hex(16)}{path.suffix}")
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
    """Writes a file so that a reader sees it whole or not at all."""
    with atomic_path(path) as partial:
        partial.write_bytes(data)


def refuse_unwritable(file: Path) -> None:
    """Raises `SetupError` if the file could not be written. Call it before long work."""
    nearest = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SetupError(
            f"Cannot write {file}; it should be a file in a folder that you may change."
        )


def expand_user_path(path: Path | str) -> Path:
    """Returns a path that a user gave, with a leading ~ expanded and nothing else changed."""
    # Path.expanduser raises for a name such as ~draft, which the shell leaves as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_in_folder(folder: Path, path: str) -> str:
    """Returns a path from a campaign file as an absolute one, relative to the file's folder."""
    if not os.path.lexists(folder / expand_user_path(path)):
        # A campaign file written on Windows should work everywhere.
        path = path.replace("\\", "/")
    return str((folder / expand_user_path(path)).absolute())


def read_document(file: Path, model: type[ModelT], remedy: str) -> ModelT:
    """Reads a stored JSON file as a model. `remedy` ends the message if the file is damaged."""
    try:
        return parse_document(file.read_bytes(), model, str(file))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged_file_error(file, error, remedy) from error


def parse_document(data: bytes, model: type[ModelT], name: str) -> ModelT:
    """Parses a stored JSON document as a model, and first upgrades one of an older format.

    The default of the model's `format` is today's. Messages call the document `name`.
    """
    document = json.loads(data)
    latest = model.model_fields["format"].default
    # First, since a later format may have keys that this one would take for damage.
    refuse_newer_format(document["format"], latest, name)
    if document["format"] < latest:
        # Late, since every worker imports this module and few read an old document.
        from policyfuzz_services.runtime.upgrade import upgrade_document

        upgrade_document(document)
    return model.model_validate(document)


def refuse_newer_format(stored: int, latest: int, name: str) -> None:
    """Raises NewerFormatError if the named file's format is later than this version reads."""
    if stored > latest:
        raise NewerFormatError(f"{name} was written by a newer policyfuzz; upgrade to use it.")


def damaged_file_error(file: Path | str, error: Exception, remedy: str) -> SetupError:
    """Returns the error for a stored file that is missing or cannot be read."""
    return SetupError(f"{file} is missing or damaged ({describe(error):.200}); {remedy}.")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, which a later run removes if this process is killed."""
    try:
        _remove_abandoned_folders()
        folder, lock = _make_locked_folder()
    except OSError as error:
        raise InfrastructureError(
            f"Cannot make a temporary folder: {error.strerror}; set TMPDIR to a folder with room."
        ) from error
    try:
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def bundled_agents() -> dict[str, Path]:
    """Returns the files of the agents that ship with policyfuzz, by name."""
    return {path.stem: path for path in sorted(BUNDLED_AGENTS_FOLDER.glob("*.safetensors"))}


def generate_name(subject: str, strategy: str | None = None) -> str:
    """Returns a unique name from `subject` (an environment or a job's kind), strategy and time."""
    unique = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
    words = [subject.rpartition(":")[2], strategy, unique]
    return re.sub(r"[^\w.-]+", "_", "-".join(word[:60] for word in words if word))


def _folder_lock(folder: Path) -> "BaseFileLock":
    """Returns the lock that marks a scratch folder as in use."""
    # Late, since it loads asyncio, which would slow the start of every worker.
    from filelock import FileLock

    # Unlike a process id, a lock means the same in every container that shares the folder.
    return FileLock(folder / ".lock", timeout=0, thread_local=False)


def _make_locked_folder() -> tuple[Path, "BaseFileLock"]:
    """Creates a scratch folder, and returns it with its acquired lock."""
    # Until a folder is locked, another run may take it for abandoned.
    while True:
        lock = _folder_lock(folder := Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX)))
        with suppress(TimeoutError, FileNotFoundError):
            lock.acquire()
            if Path(lock.lock_file).exists():
                return folder, lock
            lock.release()


def _remove_abandoned_folders() -> None:
    """Removes the scratch folders whose processes have gone."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*"):
        # Another user's folder cannot be locked, and neither can one in use.
        with suppress(OSError):
            if folder.is_dir() and not folder.is_symlink():
                with _folder_lock(folder):
                    shutil.rmtree(folder, ignore_errors=True)
