"""The files as a script sees them: the real ones, under a layer with its own changes."""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

_DEVICES = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/shm/", "/dev/fd/", "/proc/", "/sys/")
Function = Callable[..., Any]


class _Depth(threading.local):
    """Whether a thread is within the overlay's own code, which sees the real files."""

    is_inside = False


this_thread = _Depth()


def sees_real_files(function: Function) -> Function:
    """Returns a function within which no path is redirected."""

    @wraps(function)
    def inside(*args: Any, **keywords: Any) -> Any:
        was_inside, this_thread.is_inside = this_thread.is_inside, True
        try:
            return function(*args, **keywords)
        finally:
            this_thread.is_inside = was_inside

    return inside


class Overlay:
    """A layer over the real files. Each fork adds one, so that episodes stay apart."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.read: dict[str, None] = {}
        """The user's files that the script has opened for reading."""
        self._changed: dict[Path, Path | None] = {}
        """The file or the empty folder in place of each changed path; None if it is deleted."""
        self._count = 0

    def add_layer(self, scratch: Path) -> None:
        """Sends all further changes to another folder."""
        self.scratch = scratch

    @sees_real_files
    def is_written(self, path: Any) -> bool:
        """Whether a path is that of a file that the script has written."""
        key = self._key(path)
        return key is None or self._changed.get(key) is not None

    @sees_real_files
    def for_reading(self, path: Any) -> Any:
        """Returns the path at which native code finds a file."""
        key = self._key(path)
        return str(self._find(key)) if key in self._changed else path

    @sees_real_files
    def among_neighbours(self, path: Any) -> Any:
        """Returns a path of a written file from which relative paths, as to meshes, still work."""
        if (key := self._key(path)) is None:
            return path
        root = view = self._new_path()
        for folder, following in zip(key.parents[::-1], key.parts[1:], strict=True):
            view.mkdir()
            for name in set(self._names(folder)) - {following}:
                with suppress(OSError):
                    (view / name).symlink_to(self._find(folder / name))
            view /= following
        shutil.copyfile(self._find(key), view)
        return str(root.joinpath(*key.parts[1:]))

    def _key(self, path: Any) -> Any:
        """Returns a path made absolute; None for what is no path, a device or in the scratch."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        text = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        is_scratch = text.startswith(f"{self.scratch.parent}{os.sep}")
        return None if is_scratch or text.startswith(_DEVICES) else Path(text)

    def _find(self, key: Path) -> Path:
        """Returns where a path's contents are, or raises `FileNotFoundError` if it is deleted."""
        if key in self._changed:
            if found := self._changed[key]:
                return found
        elif not self._changed or self._changed.keys().isdisjoint(key.parents):
            return key
        raise os_error(errno.ENOENT, key)

    def _exists(self, key: Path) -> bool:
        """Whether the script sees something at a path."""
        try:
            return os.path.lexists(self._find(key))
        except FileNotFoundError:
            return False

    def _names(self, key: Path) -> list[str]:
        """Returns the names that the script sees in a folder."""
        names = dict.fromkeys(os.listdir(self._find(key)), True)  # noqa: PTH208
        names |= {p.name: bool(found) for p, found in self._changed.items() if p.parent == key}
        return [name for name, exists in names.items() if exists]

    def _new_path(self) -> Path:
        """Returns an unused path in this process's scratch folder."""
        self._count += 1
        self.scratch.mkdir(exist_ok=True)
        return self.scratch / str(self._count)

    def _for_writing(self, path: Any, *, keeps_contents: bool = True) -> Any:
        """Returns the path to write to: a copy of the file that is this process's own."""
        if (key := self._key(path)) is None:
            return path
        if not self._find(key.parent).is_dir():
            raise os_error(errno.ENOENT, key)
        old = self._find(key) if self._exists(key) else None
        if old and old.is_dir():
            raise os_error(errno.EISDIR, key)
        if old and old.parent.parent == self.scratch:
            return old
        # The name stays, since some formats store it.
        (folder := self._new_path()).mkdir()
        new = self._changed[key] = folder / key.name
        if old and keeps_contents and old.is_file():
            shutil.copyfile(old, new)
        elif old:
            new.touch()
        return new

    def _copy(self, source: Any, target: Any) -> None:
        """Copies a file or a folder as the script sees it."""
        key = self._key(source)
        found = self._find(key) if key else Path(source)
        if not found.is_dir():
            found.stat()
            shutil.copyfile(found, self._for_writing(target, keeps_contents=False))
            return
        names = self._names(key or found)
        Path(self._for_writing(target)).mkdir()
        for name in names:
            self._copy(Path(source, name), Path(target, name))


def os_error(number: int, path: Path) -> OSError:
    """Returns the error that the system would give."""
    return OSError(number, os.strerror(number), str(path))
