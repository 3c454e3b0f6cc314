"""Reads YAML and JSON files: campaign files, robots' deployment files and trainers' configurations.

No code runs while a file is read, whatever its tags name.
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
from policyfuzz_services.domain.errors import LimitError, SetupError

_MAX_VALUES = 100_000


@dataclass(frozen=True)
class PythonObject:
    """A placeholder for a Python object that a YAML tag names. The object is never built."""

    name: str
    content: Any = None

    def __repr__(self) -> str:
        return self.name


def read_yaml(path: Path, python_tags: bool = False) -> dict[str, Any]:
    """Returns the keys and values of a YAML or JSON file, and refuses a key that is repeated.

    With `python_tags`, the tags that PyYAML writes are read as plain data or as a `PythonObject`.
    Otherwise they are refused.
    """
    return _require_mapping(_load(path, python_tags), path)


def read_training_config(path: Path) -> dict[str, Any]:
    """Returns the settings in a YAML file that a trainer, such as RL Zoo or rsl_rl, has written.

    The file is read as by `read_yaml` with `python_tags`, but may be empty or a list of pairs.
    """
    document = _load(path, python_tags=True) or {}
    match document:
        # An OrderedDict without its tag.
        case [[*pairs]] if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            document = {str(key): value for key, value in pairs}
    return _require_mapping(document, path)


class _PythonTagConstructor(SafeConstructor):
    """Reads the tags that PyYAML writes for Python objects, and imports nothing."""

    def construct_python_tag(self, tag: str, node: Any) -> Any:
        """Returns the data behind a tag of a known kind, and a `PythonObject` for any other."""
        content: Any = None
        if isinstance(node, SequenceNode):
            content = self.construct_sequence(node, deep=True)
        elif isinstance(node, MappingNode):
            content = self.construct_mapping(node, deep=True)
        name = tag.rpartition(":")[2]
        match name.rpartition(".")[2], content:
            case "tuple", list():
                return content
            case "slice", list():
                return slice(*content)
            case "OrderedDict", [list() as pairs]:
                return dict(pairs)
            case "OrderedDict", []:
                return {}
            # The Hub's name for an environment has dashes for slashes, so its id is taken.
            case "EnvironmentName", {"state": {"gym_id": str() as env_id}} | {"args": [env_id]}:
                return env_id
            case "scalar", [PythonObject(content={"args": [str() as dtype, *_]}), bytes() as data]:
                return np.frombuffer(data, dtype).item()
        return PythonObject(name, content)


for _prefix in ("tag:yaml.org,2002:python/", "!"):
    _PythonTagConstructor.add_multi_constructor(_prefix, _PythonTagConstructor.construct_python_tag)


def _load(path: Path, python_tags: bool) -> Any:
    """Reads and parses a file, within the limits on its size and its number of values."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.CAMPAIGN_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limits.CAMPAIGN_FILE_BYTES:
        raise LimitError(
            f"{path} is over {limits.CAMPAIGN_FILE_BYTES // limits.MIB} MiB, the limit."
        )
    loader = YAML(typ="safe", pure=True)
    if python_tags:
        loader.Constructor = _PythonTagConstructor
    document = _parse(data, path, loader)
    _refuse_too_many_values(document, path)
    return document


def _parse(data: bytes, path: Path, loader: YAML) -> Any:
    """Parses JSON or YAML according to the file's suffix, and words any error for the user."""
    try:
        if path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_dict_without_repeats)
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
    except (YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise SetupError(f"{path}: {error!s:.200}.") from error


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds the dictionary of a JSON object, and raises ValueError if a key is repeated."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"found duplicate key {key!r}")
    return dict(pairs)


def _require_mapping(document: Any, path: Path) -> dict[str, Any]:
    """Returns a parsed document if it holds keys and values, and raises SetupError otherwise."""
    if not isinstance(document, dict):
        content = "is empty" if document is None else f"holds {document!r:.40}"
        raise SetupError(
            f"{path} {content}; it should hold keys and values, such as `tests: 1000`."
        )
    return document


def _refuse_too_many_values(document: Any, path: Path) -> None:
    """Raises LimitError if a document holds more values than the limit.

    YAML's aliases let a few lines stand for billions of values, or for a loop.
    """
    waiting, count = [document], 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            count += len(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
        if count > _MAX_VALUES:
            raise LimitError(f"{path} holds over {_MAX_VALUES:,} values, the limit.")
