"""Sends what a script writes, renames or deletes to a scratch folder, where it can read it back.

This covers Python's own file functions, and the writers of torch and MuJoCo. It is no sandbox:
other native code and subprocesses reach the real files.
"""

import builtins
import errno
import gc
import io
import os
import pathlib
import shutil
import sys
import tempfile
from contextlib import nullcontext, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import mujoco

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, patch
from policyfuzz_services.robot.scripts.harness.child.overlay import (
    Function,
    Overlay,
    os_error,
    sees_real_files,
    this_thread,
)

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


_SYSTEM_FOLDERS = ("etc", "lib", "run", "System", "Windows")


class Files(Overlay):
    """The functions that reach files, redirected to the overlay."""

    def install(self, imports: Imports) -> None:
        """Replaces the functions that reach files."""
        temporary = self.scratch / "tmp"
        temporary.mkdir(parents=True)
        tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
        real_open = io.open
        opener = self._redirected(real_open, self._open)
        patch(builtins, open=opener)
        patch(io, open=opener)
        # Modules that are already loaded, such as NumPy, hold references of their own.
        for holder in gc.get_referrers(real_open):
            if isinstance(holder, dict) and not holder.keys() & {"__wrapped__", "FileIO"}:
                holder |= {key: opener for key, value in holder.items() if value is real_open}
        handlers: dict[str, Function] = {
            "open": self._open_descriptor,
            "mkdir": self._make_folder,
            "listdir": self._list,
            "scandir": self._scan,
            **dict.fromkeys(("stat", "lstat", "access", "readlink", "chdir"), self._inspect),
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
        sys.addaudithook(self._refuse_other_writes)

    def _refuse_other_writes(self, event: str, details: tuple[Any, ...]) -> None:
        """Refuses a write that has found a way around the replaced functions."""
        is_write = (event == "open" and details[2] & _WRITING) or event == "sqlite3.connect"
        is_unseen = is_write and not this_thread.is_inside and details[0] != ":memory:"
        if is_unseen and (key := self._key(details[0])):
            raise PermissionError(f"policyfuzz cannot send this write to a scratch folder: {key}")

    def _redirected(self, real: Function, handler: Function) -> Function:
        """Returns a function that hands its calls with a path to `handler`."""
        handle = sees_real_files(handler)
        find_key = sees_real_files(self._key)
        has_two_paths = handler in (self._move, self._link)

        @wraps(real)
        def redirected(*args: Any, **keywords: Any) -> Any:
            is_relative = any(keywords.get(f"{end}dir_fd") is not None for end in ("", "dst_"))
            if this_thread.is_inside or is_relative:
                return real(*args, **keywords)
            named = [keywords.pop(n) for n in ("file", "path", "src", "dst") if n in keywords]
            path, *rest = [*args, *named] or ["."]
            if has_two_paths:
                return handle(real, path, *rest, **keywords)
            if find_key(path) is None:
                return real(path, *rest, **keywords)
            return handle(real, path, *rest, **keywords)

        return redirected

    def _open(self, real: Function, path: Any, mode: str = "r", *args: Any, **keywords: Any) -> Any:
        """Handles `open`."""
        if set(mode) & set("wax+"):
            return real(
                self._for_writing(path, keeps_contents="w" not in mode), mode, *args, **keywords
            )
        key = self._key(path)
        file = self._inspect(real, path, mode, *args, **keywords)
        is_systems = key.parts[1] in _SYSTEM_FOLDERS or {".cache", ".config"} & {*key.parts}
        if key not in self._changed and places.is_users(str(key)) and not is_systems:
            self.read[str(key)] = None
        return file

    def _open_descriptor(
        self, real: Function, path: Any, flags: int, *args: Any, **keywords: Any
    ) -> Any:
        """Handles `os.open`."""
        handle = self._modify if flags & _WRITING else self._inspect
        return handle(real, path, flags, *args, **keywords)

    def _inspect(self, real: Function, path: Any, *args: Any, **keywords: Any) -> Any:
        """Handles a function that only reads."""
        key = self._key(path)
        if real.__name__ == "access" and not self._exists(key):
            return False
        found = self._find(key)
        return real(path if found is key else found, *args, **keywords)

    def _modify(self, real: Function, path: Any, *args: Any, **keywords: Any) -> Any:
        """Handles a function that changes a file. A folder's attributes stay as they are."""
        with suppress(IsADirectoryError) if real.__name__ != "open" else nullcontext():
            return real(self._for_writing(path), *args, **keywords)

    def _list(self, real: Function, path: Any) -> list[str]:
        """Handles `os.listdir`."""
        return self._names(self._key(path))

    def _scan(self, real: Function, path: Any) -> Any:
        """Handles `os.scandir`."""
        key = self._key(path)
        if not any(key in (changed, changed.parent) for changed in self._changed):
            return self._inspect(real, path)
        return _Entries(
            _Entry(Path(path, name), self._find(key / name)) for name in self._names(key)
        )

    def _make_folder(self, real: Function, path: Any, *args: Any, **keywords: Any) -> None:
        """Handles `os.mkdir`."""
        if self._exists(key := self._key(path)):
            raise os_error(errno.EEXIST, key)
        real(self._for_writing(path))

    def _delete(self, real: Function, path: Any, **_: Any) -> None:
        """Handles the removal of a file or an empty folder."""
        if not self._exists(key := self._key(path)):
            raise os_error(errno.ENOENT, key)
        if real.__name__ == "rmdir" and self._names(key):
            raise os_error(errno.ENOTEMPTY, key)
        self._changed = {p: found for p, found in self._changed.items() if key not in p.parents}
        self._changed[key] = None

    def _delete_tree(
        self, real: Function, path: Any, ignore_errors: bool = False, *_: Any, **__: Any
    ) -> None:
        """Handles `shutil.rmtree`."""
        if not ignore_errors or self._exists(self._key(path)):
            self._delete(real, path)

    def _move(self, real: Function, source: Any, target: Any, **_: Any) -> None:
        """Handles a rename, as a copy and a removal."""
        old, new = self._key(source), self._key(target)
        if old is None and new is None:
            real(source, target)
        elif old != new:
            self._copy(source, target)
            if old:
                self._delete(real, source)

    def _link(self, real: Function, source: Any, target: Any, *_: Any, **__: Any) -> None:
        """Handles a new link, as a copy, since a write would go through it to the real file."""
        self._copy(Path(target).parent / source if real.__name__ == "symlink" else source, target)

    def _redirect_torch(self, torch: Any) -> None:
        """Redirects the functions with which torch writes files."""
        self._redirect_writer(torch, "save", 1)
        self._redirect_writer(torch.jit, "save", 1)
        self._redirect_writer(torch.jit.RecursiveScriptModule, "save", 1)

    def _redirect_writer(self, owner: Any, name: str, place: int) -> None:
        """Redirects a function of native code, whose argument at `place` is a path to write."""
        real = getattr(owner, name)
        redirect = sees_real_files(partial(self._for_writing, keeps_contents=False))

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
