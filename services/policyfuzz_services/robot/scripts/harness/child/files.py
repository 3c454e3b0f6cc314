"""Sends what a script writes, renames or deletes to a scratch folder, where it can read it back.

This covers Python's own file functions, and the writers of torch and MuJoCo. It is no sandbox:
other native code and subprocesses reach the real files.
"""

import builtins
import errno
import io
import os
import pathlib
import shutil
import tempfile
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import mujoco

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, patch

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/shm/", "/dev/fd/", "/proc/", "/sys/")
_Function = Callable[..., Any]


class _Depth(threading.local):
    """Whether a thread is within the overlay's own code, which sees the real files."""

    is_inside = False


_thread = _Depth()


def _sees_real_files(function: _Function) -> _Function:
    """Returns a function within which no path is redirected."""

    @wraps(function)
    def inside(*args: Any, **keywords: Any) -> Any:
        was_inside, _thread.is_inside = _thread.is_inside, True
        try:
            return function(*args, **keywords)
        finally:
            _thread.is_inside = was_inside

    return inside


class Files:
    """An overlay over the real files. Each fork adds a layer, so that episodes stay apart."""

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

    def install(self, imports: Imports) -> None:
        """Replaces the functions that reach files."""
        temporary = self.scratch / "tmp"
        temporary.mkdir(parents=True)
        tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
        opener = self._redirected(io.open, self._open)
        patch(builtins, open=opener)
        patch(io, open=opener)
        handlers: dict[str, _Function] = {
            "open": self._open_descriptor,
            "mkdir": self._make_folder,
            "listdir": self._list,
            "scandir": self._scan,
            **dict.fromkeys(("stat", "lstat", "access", "readlink"), self._inspect),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._delete),
            **dict.fromkeys(("rename", "replace"), self._move),
            **dict.fromkeys(("link", "symlink"), self._link),
            **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), self._modify),
            "listxattr": self._inspect,
        }
        for name in handlers.keys() & vars(os).keys():
            real = getattr(os, name)
            setattr(os, name, redirected := self._redirected(real, handlers[name]))
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if real in supported:
                    supported.add(redirected)
        patch(shutil, rmtree=self._redirected(shutil.rmtree, self._delete_tree))
        # Python 3.10 holds references of its own.
        if accessor := getattr(pathlib, "_normal_accessor", None):
            own = {name: getattr(os, name) for name in handlers if hasattr(accessor, name)}
            patch(accessor, **own | {"open": opener})
        for name, place in (
            ("mj_saveLastXML", 0),
            ("mj_saveModel", 1),
            ("mj_printModel", 1),
            ("mj_printData", 2),
        ):
            self._redirect_writer(mujoco, name, place)
        self._redirect_writer(mujoco.MjSpec, "to_file", 1)
        imports.after("torch", self._redirect_torch)

    @_sees_real_files
    def is_written(self, path: Any) -> bool:
        """Whether a path is that of a file that the script has written."""
        key = self._key(path)
        return key is None or self._changed.get(key) is not None

    @_sees_real_files
    def for_reading(self, path: Any) -> Any:
        """Returns the path at which native code finds a file."""
        key = self._key(path)
        return str(self._find(key)) if key in self._changed else path

    @_sees_real_files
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

    def _redirected(self, real: _Function, handler: _Function) -> _Function:
        """Returns a function that hands its calls with a path to `handler`."""
        handle = _sees_real_files(handler)
        find_key = _sees_real_files(self._key)
        has_two_paths = handler in (self._move, self._link)

        @wraps(real)
        def redirected(*args: Any, **keywords: Any) -> Any:
            is_relative = any(keywords.get(f"{end}dir_fd") is not None for end in ("", "dst_"))
            if _thread.is_inside or is_relative:
                return real(*args, **keywords)
            named = [keywords.pop(n) for n in ("file", "path", "src", "dst") if n in keywords]
            path, *rest = [*args, *named] or ["."]
            if has_two_paths:
                return handle(real, path, *rest, **keywords)
            if find_key(path) is None:
                return real(path, *rest, **keywords)
            return handle(real, path, *rest, **keywords)

        return redirected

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
        raise _error(errno.ENOENT, key)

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
            raise _error(errno.ENOENT, key)
        old = self._find(key) if self._exists(key) else None
        if old and old.is_dir():
            raise _error(errno.EISDIR, key)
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

    def _open(
        self, real: _Function, path: Any, mode: str = "r", *args: Any, **keywords: Any
    ) -> Any:
        """Handles `open`."""
        if set(mode) & set("wax+"):
            return real(
                self._for_writing(path, keeps_contents="w" not in mode), mode, *args, **keywords
            )
        key = self._key(path)
        file = self._inspect(real, path, mode, *args, **keywords)
        if key not in self._changed and places.is_users(str(key)):
            self.read[str(key)] = None
        return file

    def _open_descriptor(
        self, real: _Function, path: Any, flags: int, *args: Any, **keywords: Any
    ) -> Any:
        """Handles `os.open`."""
        handle = self._modify if flags & _WRITING else self._inspect
        return handle(real, path, flags, *args, **keywords)

    def _inspect(self, real: _Function, path: Any, *args: Any, **keywords: Any) -> Any:
        """Handles a function that only reads."""
        key = self._key(path)
        if real.__name__ == "access" and not self._exists(key):
            return False
        found = self._find(key)
        return real(path if found is key else found, *args, **keywords)

    def _modify(self, real: _Function, path: Any, *args: Any, **keywords: Any) -> Any:
        """Handles a function that changes a file. A folder's attributes stay as they are."""
        with suppress(IsADirectoryError) if real.__name__ != "open" else nullcontext():
            return real(self._for_writing(path), *args, **keywords)

    def _list(self, real: _Function, path: Any) -> list[str]:
        """Handles `os.listdir`."""
        return self._names(self._key(path))

    def _scan(self, real: _Function, path: Any) -> Any:
        """Handles `os.scandir`."""
        key = self._key(path)
        if not any(key in (changed, changed.parent) for changed in self._changed):
            return self._inspect(real, path)
        return _Entries(
            _Entry(Path(path, name), self._find(key / name)) for name in self._names(key)
        )

    def _make_folder(self, real: _Function, path: Any, *args: Any, **keywords: Any) -> None:
        """Handles `os.mkdir`."""
        if self._exists(key := self._key(path)):
            raise _error(errno.EEXIST, key)
        real(self._for_writing(path))

    def _delete(self, real: _Function, path: Any, **_: Any) -> None:
        """Handles the removal of a file or an empty folder."""
        if not self._exists(key := self._key(path)):
            raise _error(errno.ENOENT, key)
        if real.__name__ == "rmdir" and self._names(key):
            raise _error(errno.ENOTEMPTY, key)
        self._changed = {p: found for p, found in self._changed.items() if key not in p.parents}
        self._changed[key] = None

    def _delete_tree(
        self, real: _Function, path: Any, ignore_errors: bool = False, *_: Any, **__: Any
    ) -> None:
        """Handles `shutil.rmtree`."""
        if not ignore_errors or self._exists(self._key(path)):
            self._delete(real, path)

    def _move(self, real: _Function, source: Any, target: Any, **_: Any) -> None:
        """Handles a rename, as a copy and a removal."""
        old, new = self._key(source), self._key(target)
        if old is None and new is None:
            real(source, target)
        elif old != new:
            self._copy(source, target)
            if old:
                self._delete(real, source)

    def _link(self, real: _Function, source: Any, target: Any, *_: Any, **__: Any) -> None:
        """Handles a new link, as a copy, since a write would go through it to the real file."""
        self._copy(Path(target).parent / source if real.__name__ == "symlink" else source, target)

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

    def _redirect_torch(self, torch: Any) -> None:
        """Redirects the functions with which torch writes files."""
        self._redirect_writer(torch, "save", 1)
        self._redirect_writer(torch.jit, "save", 1)
        self._redirect_writer(torch.jit.RecursiveScriptModule, "save", 1)

    def _redirect_writer(self, owner: Any, name: str, place: int) -> None:
        """Redirects a function of native code, whose argument at `place` is a path to write."""
        real = getattr(owner, name)
        redirect = _sees_real_files(partial(self._for_writing, keeps_contents=False))

        def moved(path: Any) -> Any:
            return str(redirect(path)) if isinstance(path, str | os.PathLike) else path

        def write(*args: Any, **keywords: Any) -> Any:
            keywords |= {n: moved(keywords[n]) for n in ("f", "file", "filename") if n in keywords}
            return real(*(moved(a) if i == place else a for i, a in enumerate(args)), **keywords)

        setattr(owner, name, write)


class _Entry:
    """An entry of `os.scandir` in a folder that the script has changed."""

    def __init__(self, path: Path, found: Path) -> None:
        self.name, self.path = path.name, str(path)
        self.is_symlink, self.is_junction = found.is_symlink, lambda: False
        self.is_dir, self.is_file = lambda **_: found.is_dir(), lambda **_: found.is_file()
        self.stat = lambda **_: found.stat()

    def __fspath__(self) -> str:
        return self.path


class _Entries:
    """The iterator that `os.scandir` returns, which is also a context."""

    def __init__(self, entries: Any) -> None:
        self._entries = iter(list(entries))

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        """Does nothing, since nothing is open."""

    __exit__ = close


def _error(number: int, path: Path) -> OSError:
    """Returns the error that the system would give."""
    return OSError(number, os.strerror(number), str(path))
