"""The user's Python code: loading it if it is trusted, finding plug-ins, and blaming its errors."""

import functools
import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import numpy as np

import policyfuzz_services
from policyfuzz_services.domain.errors import EpisodeError, PolicyfuzzError, SetupError, describe
from policyfuzz_services.domain.spec import LIVE_PREFIX
from policyfuzz_services.runtime.files import resolve_in_folder


@dataclass(frozen=True)
class CodeAccess:
    """Says whether named code may run, and holds the live objects of a script or notebook."""

    trusted: bool = False
    live: dict[str, Any] = field(default_factory=dict)
    on_server: bool = False
    named: tuple[str, ...] = ()
    """Code that the user has named just now, which may run even if the rest may not."""
    environments: tuple[str, ...] = ()
    """The modules and factories that a server's operator has named (--load-env)."""
    loaded: dict[str, Any] = field(default_factory=dict, init=False, compare=False)
    """What `load` has returned in this process."""

    def require_trust(self, name: str) -> None:
        """Raises `SetupError` if the named code may not run here."""
        if self.on_server:
            raise SetupError(
                f"{name!r} names Python code, which a server never runs; run this without --server."
            )
        if not (self.trusted or name in self.named):
            raise SetupError(
                f"{name!r} names Python code; if you trust the campaign, pass --trust-code."
            )

    def load(self, name: str) -> Any:
        """Returns the object named by `module:name`, `path/file.py:name` or `live:key`."""
        self.loaded[name] = self._resolve(name)
        return self.loaded[name]

    def _resolve(self, name: str) -> Any:
        """Returns the live object with this name, or imports the named code if it is trusted."""
        if name.startswith(LIVE_PREFIX) and not self.on_server:
            if name not in self.live:
                raise SetupError(
                    f"The campaign used a live Python object as its "
                    f"{name.removeprefix(LIVE_PREFIX)}, which is never stored; pass it again "
                    "through the Python API."
                )
            return self.live[name]
        self.require_trust(name)
        module, _, attribute = name.rpartition(":")
        if not module:
            raise SetupError(f"{name!r} should name Python code as module:name.")
        try:
            return functools.reduce(getattr, attribute.split("."), import_module(module))
        except (Exception, SystemExit) as error:
            raise SetupError(f"Cannot load {name!r}: {describe(error)}.") from error


def import_module(module: str) -> Any:
    """Imports a module by name, or by path after adding its root folder to the search path."""
    if not module.endswith(".py"):
        return importlib.import_module(module)
    path = Path(module).resolve(strict=True)
    root, name = module_location(path)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    imported = importlib.import_module(name)
    if Path(imported.__file__ or "").resolve() != path:
        raise ImportError(f"another module named {name!r} is already in use; rename the file")
    return imported


def module_location(file: Path) -> tuple[Path, str]:
    """Returns the folder from which a file is imported, and its module's name from there."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    return root, ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def anchor_code_name(name: str, folder: Path) -> str:
    """Turns `module:name` into an absolute `file.py:name` if the module lies in `folder`."""
    module, colon, attribute = name.rpartition(":")
    if not colon or name.startswith(LIVE_PREFIX):
        return name
    if module.endswith(".py"):
        return f"{resolve_in_folder(folder, module)}:{attribute}"
    stem = folder.joinpath(*module.split("."))
    files = [file for file in (Path(f"{stem}.py"), stem / "__init__.py") if file.is_file()]
    return f"{files[0].resolve()}:{attribute}" if files else name


def list_plugins(group: str, built_in: Mapping[str, str]) -> dict[str, EntryPoint]:
    """Returns a group's entry points by name, installed and built in. Built-in names win.

    An entry point imports nothing until it is loaded.
    """
    built_in_points = {name: EntryPoint(name, target, group) for name, target in built_in.items()}
    return {point.name: point for point in entry_points(group=group)} | built_in_points


def find_plugin(name: str, group: str, built_in: Mapping[str, str]) -> EntryPoint | None:
    """Returns the built-in or installed entry point with this name; None if there is none."""
    # Listing entry points reads a file of every installed package, which slows a busy server.
    if name in built_in:
        return EntryPoint(name, built_in[name], group)
    return list_plugins(group, built_in).get(name)


@contextmanager
def as_episode_error(subject: str = "The environment") -> Iterator[None]:
    """Turns any exception in the block into an `EpisodeError` that says whose code raised it.

    `subject` is blamed only for an exception that has passed through code of its own.
    """
    try:
        yield
    except PolicyfuzzError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        foreign = [frame for frame in frames if _is_third_party_code(Path(frame.filename))]
        frame = (foreign or frames)[-1]
        fact = f"raised {describe(error)} ({Path(frame.filename).name}, line {frame.lineno})"
        if foreign:
            raise EpisodeError(f"{subject} {fact}.") from error
        raise EpisodeError(f"policyfuzz itself {fact}; --verbose shows where.") from error


def _is_third_party_code(file: Path) -> bool:
    """Returns whether a file is neither policyfuzz's, NumPy's nor the standard library's."""
    trusted_folders = (Path(module.__file__ or "").parent for module in (policyfuzz_services, np))
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib")) or "<frozen" in file.name
    is_installed = "site-packages" in file.parts
    return not any(map(file.is_relative_to, trusted_folders)) and (is_installed or not is_standard)
