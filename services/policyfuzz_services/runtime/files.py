"""Paths, and writing files so that a reader sees each one whole or not at all."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyfuzz_services.domain.errors import InfrastructureError, SetupError

PARTIAL = ".partial-"


def partial_path(path: Path) -> Path:
    """Returns an unused name beside `path`, with the same suffix."""
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")


def is_partial(path: Path) -> bool:
    return bool(re.fullmatch(rf"{re.escape(PARTIAL)}[0-9a-f]{{32}}(\.\w+)?", path.name))


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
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
    with atomically(path) as partial:
        partial.write_bytes(data)


def refuse_unwritable(file: Path) -> None:
    """For use before long work whose result goes to `file`."""
    nearest = next(parent for parent in file.absolute().parents if parent.exists())
    if file.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SetupError(
            f"Cannot write {file}; it should be a file in a folder that you may change."
        )


def user_path(path: Path | str) -> Path:
    """Returns a path from the command line or from Python: as written, but for a leading ~."""
    # Path.expanduser raises for a name such as ~draft, which the shell leaves as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def within(folder: Path, path: str) -> str:
    """Returns a path from a campaign file as an absolute one."""
    if not os.path.lexists(folder / user_path(path)):
        # A campaign file written on Windows should work everywhere.
        path = path.replace("\\", "/")
    return str((folder / user_path(path)).absolute())
