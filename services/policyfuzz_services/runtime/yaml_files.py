"""Reads YAML that a trainer wrote, with its types, and builds nothing that its tags name.

Reads a YAML or JSON file that a user or an exporter wrote.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError, describe

_MOST_VALUES = 100_000


class _ExportedConstructor(SafeConstructor):
    """Reads the tags that PyYAML writes for tuples, slices and names, and imports nothing."""


_PYTHON_TAG = "tag:yaml.org,2002:python/"
_ExportedConstructor.add_constructor(
    f"{_PYTHON_TAG}tuple", lambda loader, node: loader.construct_sequence(node, deep=True)
)
_ExportedConstructor.add_constructor(
    f"{_PYTHON_TAG}object/apply:builtins.slice",
    lambda loader, node: slice(*loader.construct_sequence(node, deep=True)),
)
_ExportedConstructor.add_multi_constructor(f"{_PYTHON_TAG}name:", lambda loader, name, node: name)


def read_yaml(path: Path, is_exported: bool = False) -> dict[str, Any]:
    """Returns the file's keys and values. An exported file may hold a few of Python's tags."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.CAMPAIGN_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limits.CAMPAIGN_FILE_BYTES:
        raise LimitError(
            f"{path} is over {limits.CAMPAIGN_FILE_BYTES // limits.MIB} MiB, the limit."
        )
    document = _parse(data, path, is_exported)
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds {document!r:.40}"
        raise SetupError(f"{path} {found}; it should hold keys and values, such as `tests: 1000`.")
    _refuse_endless(document, path)
    return document


def _parse(data: bytes, path: Path, is_exported: bool) -> Any:
    loader = YAML(typ="safe", pure=True)
    if is_exported:
        loader.Constructor = _ExportedConstructor
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_without_repeats)
        return loader.load(data)
    except (UnicodeError, ReaderError) as error:
        raise SetupError(
            f"{path} is not plain UTF-8 text, or holds a control character; save it as UTF-8."
        ) from error
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if "character '\\t'" in problem:
            problem = "indent with spaces, not tabs"
        elif "\N{NO-BREAK SPACE}".encode() in data:
            problem += " (the file holds a no-break space, which YAML does not take for a space)"
        raise SetupError(f"{path}{line}: {problem:.300}.") from error
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: {error.msg}, as JSON requires.") from error
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"{path}: {error!s:.200}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"found duplicate key {key!r}")
    return dict(pairs)


def _refuse_endless(document: Any, path: Path) -> None:
    """YAML's aliases let a few lines stand for billions of values, or for a loop."""
    waiting, count = [document], 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            count += len(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
        if count > _MOST_VALUES:
            raise LimitError(f"{path} holds over {_MOST_VALUES:,} values, the limit.")


TAG = "!!python/object/apply:collections.OrderedDict"
_MOST_SETTINGS = 100_000


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a Python object."""

    name: str
    content: Any = None

    def __repr__(self) -> str:
        return self.name


def read_settings(path: Path, kind: str = "RL Zoo configuration") -> dict[str, Any]:
    loader = YAML(typ="safe", pure=True)
    loader.Constructor = _Constructor
    loader.allow_duplicate_keys = True
    try:
        document = loader.load(path) or {}
        _refuse_endless_settings(document)
        return dict(document[0] if isinstance(document, list) else document)
    except (YAMLError, OSError, TypeError, ValueError, LookupError, RecursionError) as error:
        raise SetupError(f"{path} is no {kind} ({describe(error):.200}).") from error


class _Constructor(SafeConstructor):
    def tagged(self, tag: str, node: Any) -> Any:
        content: Any = None
        if isinstance(node, SequenceNode):
            content = self.construct_sequence(node, deep=True)
        elif isinstance(node, MappingNode):
            content = self.construct_mapping(node, deep=True)
        name = tag.rpartition(":")[2]
        match name.rpartition(".")[2], content:
            case "tuple", list():
                return content
            case "OrderedDict", [list() as pairs]:
                return dict(pairs)
            case "OrderedDict", []:
                return {}
            # Its own text has dashes for the slashes of the id.
            case "EnvironmentName", {"state": {"gym_id": str() as env_id}} | {"args": [env_id]}:
                return env_id
            case "scalar", [Unreadable(content={"args": [str() as kind, *_]}), bytes() as data]:
                return np.frombuffer(data, kind).item()
        return Unreadable(name, content)


_Constructor.add_multi_constructor("tag:yaml.org,2002:python/", _Constructor.tagged)
_Constructor.add_multi_constructor("!", _Constructor.tagged)


def _refuse_endless_settings(document: Any) -> None:
    """YAML's aliases let a few lines stand for billions of values, or for a loop."""
    waiting, count = [document], 0
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            count += len(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
        if count > _MOST_SETTINGS:
            raise ValueError(f"it holds over {_MOST_SETTINGS:,} values")
