"""The agents of a comparison, with each folder of checkpoints replaced by its files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.rl_zoo import list_checkpoints
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.runtime.files import expand_user_path

_SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors")


def listed_agents(agents: Any) -> list[tuple[str, Any]]:
    """Returns each agent with its name, which for a file is its path as the user gave it."""
    given = agents if isinstance(agents, list | tuple) else [agents]
    named = [own for number, agent in enumerate(given, 1) for own in _named(agent, number)]
    if len(named) < 2:
        raise SetupError(
            "A comparison needs two agents; repeat --agent, or name a folder of checkpoints."
        )
    if len(named) > limits.COMPARED_AGENTS:
        raise LimitError(
            f"There are {len(named):,} agents to compare; the limit is {limits.COMPARED_AGENTS}."
        )
    return named


def _named(agent: Any, number: int) -> Iterator[tuple[str, Any]]:
    keys = dict(agent) if isinstance(agent, Mapping) else {"source": agent}
    if not isinstance(source := keys.get("source"), str | Path):
        yield getattr(source, "__name__", f"agent {number}"), agent
    elif source and (folder := expand_user_path(source)).is_dir() and (found := _within(folder)):
        yield from ((str(path), keys | {"source": str(path)}) for path in found)
    else:
        yield str(source), agent


def _within(folder: Path) -> list[Path]:
    """Its checkpoints, or else those of its folders; none if it is one agent's own folder."""
    if not (found := _files(folder)):
        found = [file for part in folder.glob("[!.]*/") for file in _files(part)]
    elif len(found) == 1:
        return []
    return sorted(found, key=_by_numbers)


def _files(folder: Path) -> list[Path]:
    others = [file for file in folder.glob("*") if file.suffix.lower() in _SUFFIXES]
    return [file for file in [*list_checkpoints(folder), *others] if not file.name.startswith(".")]


def _by_numbers(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
