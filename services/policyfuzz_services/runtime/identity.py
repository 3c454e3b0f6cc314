"""The code and the libraries that a spec runs with now, and how they differ from a manifest's."""

import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from policyfuzz_services.domain.spec import LIVE_PREFIX, PolicySpec, ResolvedSpec, looks_like_code
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.user_code import CodeAccess, module_location

# The product records the versions of these itself.
_RECORDED = {"policyfuzz", "policyfuzz_services", "gymnasium", "numpy", "torch", "mujoco"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Gymnasium's `register` names the class of an environment so, and imports it only later.
_ENTRY_POINT = re.compile(r"([A-Za-z_]\w*(?:\.\w+)*):[A-Za-z_][\w.]*")

_LIBRARIES = (
    "policyfuzz",
    "numpy",
    "onnxruntime",
    "gymnasium",
    "torch",
    "box2d",
    "numba",
    "mujoco",
    "cmaes",
)


class CodeHashes:
    """Hashes of the user's code and of all that it imports, found without running any of it.

    The code is named as `module:name`, `path/file.py:name` or `live:key`.
    """

    def __init__(self, names: Iterable[str], live: Mapping[str, Any]) -> None:
        """Hashes the modules and the live objects that `names` refer to."""
        self.code: dict[str, str] = {}
        """A hash for each of the user's modules and live objects, by name."""
        self.libraries: dict[str, str] = {}
        """The version of each installed library that those import."""
        self._folders: list[str] = []
        self._named_packages: set[str] = set()
        self._seen: set[str] = set()
        for name in names:
            if name in live:
                self.code[name] = _short_hash("\n".join(self._fingerprint(live[name], set())))
            elif not name.startswith(LIVE_PREFIX):
                self._add_named_module(name.rpartition(":")[0])

    def _add_named_module(self, module: str) -> None:
        """Hashes a module that the user has named, by name or by path, with what it imports."""
        if module.endswith(".py"):
            root, module = module_location(Path(module).resolve())
            self._folders.insert(0, str(root))
        # An installed package that the user names is theirs, and may change under one version.
        self._named_packages.add(module.partition(".")[0])
        self._add_module(module)

    def _add_module(self, module: str) -> None:
        """Hashes a module with its packages and its imports, or notes a library's version."""
        top = module.partition(".")[0]
        if top in _RECORDED or top in sys.stdlib_module_names:
            return
        for spec in self._module_specs(module):
            if spec.name in self._seen or not (spec.has_location and spec.origin):
                continue
            file = Path(spec.origin)
            if _LIBRARY_FOLDERS & set(file.parts) and top not in self._named_packages:
                with suppress(importlib.metadata.PackageNotFoundError):
                    self.libraries[top] = self.libraries.get(top) or importlib.metadata.version(top)
                    return
                self.libraries[top] = _short_hash(file.read_bytes())
                return
            self._seen.add(spec.name)
            # A checkout on Windows has other line endings.
            source = file.read_bytes().replace(b"\r\n", b"\n")
            self.code[spec.name] = _short_hash(source)
            for imported in _imported_modules(source, spec.parent):
                self._add_module(imported)

    def _module_specs(self, module: str) -> Iterator[ModuleSpec]:
        """Yields the import specs from a module's top package down, as far as they exist."""
        top, *remaining = module.split(".")
        spec = PathFinder.find_spec(top, self._folders)
        if not (spec and spec.has_location):
            with suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(top) or spec
        while spec:
            yield spec
            if not (remaining and spec.submodule_search_locations):
                return
            folders, part = list(spec.submodule_search_locations), remaining.pop(0)
            # By its last part, since the finder would look for the parent among imported modules.
            parent, spec = spec.name, PathFinder.find_spec(part, folders)
            if spec:
                spec.name = f"{parent}.{part}"
                if not spec.has_location:
                    spec.submodule_search_locations = [str(Path(f, part)) for f in folders]

    def _fingerprint(self, item: Any, seen: set[int]) -> Iterator[str]:
        """Yields texts that stand for a live object's code and for the constants that it uses."""
        if isinstance(item, bool | int | float | str | bytes | None):
            yield repr(item)
            return
        if id(item) in seen:
            return
        seen.add(id(item))
        inner: list[Any] = []
        if isinstance(item, tuple):
            inner = list(item)
        elif isinstance(item, CodeType):
            yield f"{item.co_code.hex()} {item.co_names}"
            inner = list(item.co_consts)
        elif isinstance(item, functools.partial):
            inner = [item.func, *item.args, *item.keywords.values()]
        elif isinstance(item, MethodType):
            inner = [item.__func__, item.__self__]
        elif isinstance(item, type | FunctionType):
            yield item.__qualname__
            if item.__module__ != "__main__":
                self._add_module(item.__module__ or "builtins")
            if item.__module__ == "__main__" or "<" in item.__qualname__:
                inner = _code_and_values(item)
        else:
            inner = [type(item)]
        for part in inner:
            yield from self._fingerprint(part, seen)


def library_versions() -> dict[str, str]:
    """Returns the CPU type, and the versions of Python and of the libraries that affect results."""
    versions = {"python": platform.python_version(), "machine": platform.machine()}
    for library in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


def with_current_versions(manifest: Manifest, access: CodeAccess) -> Manifest:
    """Returns the manifest with the versions and the code that its spec would run with now."""
    # A server runs no code of its clients, so it opens no file that they name either.
    hashes = CodeHashes([] if access.on_server else _code_names(manifest.spec), access.live)
    code = hashes.code | ({} if access.on_server else _script_hashes(manifest))
    return manifest.replace(versions=hashes.libraries | library_versions(), code=code)


def changed_code(manifest: Manifest, access: CodeAccess, agent_only: bool = False) -> list[str]:
    """Returns the user's modules and live objects that differ from those in the manifest.

    A script's files count as the agent's too. A release that recorded no code shows no change.
    """
    if not manifest.code or access.on_server:
        return []
    spec = manifest.spec
    names = policy_code_names(spec.agent) if agent_only else _code_names(spec)
    current = CodeHashes(names, access.live).code | _script_hashes(manifest)
    return _changed_names(manifest.code, current)


def changed_dependencies(manifest: Manifest, access: CodeAccess) -> list[str]:
    """Returns the names of the code and the libraries that differ from those in the manifest."""
    current = with_current_versions(manifest, access)
    before, after = manifest.versions, current.versions
    libraries = [name for name in before if name in after and after[name] != before[name]]
    return [*_changed_names(manifest.code, current.code), *libraries]


def policy_code_names(policy: PolicySpec) -> list[str]:
    """Returns the names of the Python code that a policy runs: its function and its wrappers."""
    source = [policy.source] if looks_like_code(policy.source) else []
    return [*source, *(wrapper.name for wrapper in policy.wrappers)]


def _script_hashes(manifest: Manifest) -> dict[str, str]:
    """Returns a hash of the files that the manifest's script reads, for each of their names."""
    script, hashes = manifest.environment.script, dict[str, str]()
    for file in map(Path, script.files if script else ()):
        content = b""
        with suppress(OSError):
            content = file.read_bytes()
        hashes[file.name] = _short_hash(hashes.get(file.name, "").encode() + content)
    return hashes


def _code_and_values(item: type | FunctionType) -> list[Any]:
    """Returns the code and the values of a class or a function that no file defines by name."""
    if isinstance(item, type):
        members = [v for k, v in vars(item).items() if callable(v) or not k.startswith("__")]
        return [*item.__bases__, *members]
    used = [item.__globals__.get(name) for name in item.__code__.co_names]
    for cell in item.__closure__ or ():
        with suppress(ValueError):
            used.append(cell.cell_contents)
    return [item.__code__, item.__defaults__, *used]


def _imported_modules(source: bytes, package: str | None) -> Iterator[str]:
    """Yields the modules that a source may import. A native module or a broken one has none."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(module=module, level=level):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                yield entry_point[1]
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                called = getattr(function, "attr", getattr(function, "id", ""))
                if called == "import_module" and name[:1].isidentifier():
                    yield name


def _short_hash(data: str | bytes) -> str:
    """Returns the first 16 hexadecimal digits of the data's SHA-256."""
    encoded = data if isinstance(data, bytes) else data.encode(errors="backslashreplace")
    return hashlib.sha256(encoded).hexdigest()[:16]


def _changed_names(stored: dict[str, str], current: dict[str, str]) -> list[str]:
    """Returns the names whose hashes differ; none if no hashes were stored."""
    return [name for name in current if stored.get(name) != current[name]] if stored else []


def _code_names(spec: ResolvedSpec) -> list[str]:
    """Returns the names of all the Python code that a spec runs."""
    policy_names = [name for policy in spec.policies for name in policy_code_names(policy)]
    return [name for name in (*spec.env.code_names, *policy_names) if ":" in name]
