"""Replaces modules that a script imports, and patches others once they have been imported."""

import ast
import dis
import linecache
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.stand_ins import (
    Missing,
    StandInModule,
    Unneeded,
)

_CATCHES_IMPORT_ERROR = re.compile(r"\b(ImportError|ModuleNotFoundError|(Base)?Exception)\b")


def patch(owner: Any, /, **attributes: Any) -> None:
    """Sets attributes of a module or a class."""
    for name, value in attributes.items():
        setattr(owner, name, value)


def do_nothing(*_: Any, **__: Any) -> None:
    """Takes the place of a function whose effect is not wanted."""


class Imports(MetaPathFinder, Loader):
    """The first finder of modules in a script's process."""

    def __init__(self, unneeded: Sequence[str]) -> None:
        self.user_folders: list[str] = []
        self._unneeded = set(unneeded)
        self._replaced: dict[str, Callable[[str], Any]] = {}
        self._optional: set[str] = set()
        self._patches: dict[str, list[Callable[[Any], None]]] = defaultdict(list)
        sys.meta_path.insert(0, self)

    def replace(self, name: str, make_attribute: Callable[[str], Any]) -> None:
        """Replaces a package, installed or not. `make_attribute` is given each full name in it."""
        self._replaced[name] = make_attribute
        for loaded in [other for other in sys.modules if name in _with_parents(other)]:
            del sys.modules[loaded]

    def after(self, name: str, change: Callable[[Any], None], *, is_optional: bool = False) -> None:
        """Has a module changed once it is imported. An optional one that is missing is unneeded."""
        if name in sys.modules:
            change(sys.modules[name])
        self._patches[name].append(change)
        if is_optional:
            self._optional.add(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._unneeded.intersection(_with_parents(name)):
            return ModuleSpec(name, self, loader_state=Unneeded, is_package=True)
        for package in self._replaced.keys() & _with_parents(name):
            # The user may have a module of the same name, such as keyboard.py.
            own = "." not in package and PathFinder.find_spec(package, self.user_folders)
            if not (own and own.origin):
                return ModuleSpec(name, self, loader_state=self._replaced[package], is_package=True)
        is_parent = any(other.startswith(f"{name}.") for other in self._unneeded)
        statements = _importing_stack()
        if not (name in self._patches or is_parent or statements):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None and (is_parent or name in self._optional):
            self._unneeded.add(name)
            return self.find_spec(name)
        if spec is None and statements and not any(_has_fallback(*place) for place in statements):
            # Scripts import their training package for a constant or two, and with it a simulator.
            return ModuleSpec(name, self, loader_state=Missing, is_package=True)
        if spec and spec.loader and name in self._patches:
            spec.loader = _PatchingLoader(spec.loader, self._patches[name])
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandInModule(spec.name, spec.loader_state)

    def exec_module(self, module: ModuleType) -> None:
        for change in self._patches.get(module.__name__, ()):
            change(module)


class _PatchingLoader(Loader):
    """Another loader, after which a module is changed."""

    def __init__(self, loader: Any, changes: list[Callable[[Any], None]]) -> None:
        self._loader, self._changes = loader, changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        for change in self._changes:
            change(sys.modules[module.__name__])


def _importing_stack() -> places.Stack:
    """Returns the user's running lines, if the innermost is the statement that is importing."""
    frame = next(
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith((__file__, "<frozen importlib"))
    )
    code = frame.f_code
    if (
        places.is_users(code.co_filename)
        and code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]
    ):
        return places.stack_of(frame)
    return ()


def _has_fallback(file: str, line: int) -> bool:
    """Whether a statement around a line would catch the error of a failed import."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Try):
            caught = [handler.type or ast.Name("Exception") for handler in node.handlers]
        elif isinstance(node, ast.With):
            caught = [item.context_expr for item in node.items]
        else:
            continue
        is_inside = node.body[0].lineno <= line <= (node.body[-1].end_lineno or line)
        if is_inside and any(_CATCHES_IMPORT_ERROR.search(ast.unparse(c)) for c in caught):
            return True
    return False


def _with_parents(name: str) -> set[str]:
    """Returns a module's name with the names of the packages that it is in."""
    parts = name.split(".")
    return {".".join(parts[: count + 1]) for count in range(len(parts))}
