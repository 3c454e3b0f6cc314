"""Reads YAML that a trainer wrote, with its types, and builds nothing that its tags name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from policyfuzz_services.domain.errors import SetupError, describe

TAG = "!!python/object/apply:collections.OrderedDict"
_MOST_VALUES = 100_000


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
        _refuse_endless(document)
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


def _refuse_endless(document: Any) -> None:
    """YAML's aliases let a few lines stand for billions of values, or for a loop."""
    waiting, count = [document], 0
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            count += len(value)
            waiting.extend(value.values() if isinstance(value, dict) else value)
        if count > _MOST_VALUES:
            raise ValueError(f"it holds over {_MOST_VALUES:,} values")
