"""The commands that a robot is given: three speeds, and any others by name."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.values import Amount

_PREFIX = "command."
_COMMAND_REFERENCE = re.compile(r"""\b(\w+)_command\b|\bcommand\s*(?:\.|\[\s*["'])\s*(\w+)""")
_FIRST_WORD = re.compile(r"""(?<![\w."'])\w+""")


def command_names(spec: RobotSpec) -> list[str]:
    """Returns the names of a robot's commands: the speeds, and then the others by the alphabet."""
    return [*SPEED_COMMANDS, *sorted(spec.command.keys() - set(SPEED_COMMANDS))]


def command_amounts(spec: RobotSpec) -> dict[str, Amount]:
    """Returns each command's declared amount, under the name of its coordinate."""
    return {_PREFIX + name: spec.command.get(name, 0.0) for name in command_names(spec)}


def has_speed_commands(spec: RobotSpec) -> bool:
    """Whether a robot is given a speed to follow, or observes one."""
    observed = (
        term.parameters.get("names", SPEED_COMMANDS)
        for term in spec.terms
        if term.term == "command"
    )
    return any(not set(SPEED_COMMANDS).isdisjoint(names) for names in (spec.command, *observed))


def commands_read(formulas: Sequence[str], definitions: Mapping[str, str]) -> set[str]:
    """Returns the commands that formulas read, themselves or through names that are defined."""
    texts, unused = list(formulas), dict(definitions)
    for text in texts:
        texts.extend(unused.pop(word) for word in _FIRST_WORD.findall(text) if word in unused)
    return {"".join(groups) for groups in _COMMAND_REFERENCE.findall(" ".join(texts))}


class Commands:
    """The present commands of each episode of a batch."""

    def __init__(self, names: Sequence[str], amounts: Arrays) -> None:
        self.names = names
        self.values = np.column_stack([amounts[_PREFIX + name] for name in names])
        """A row for each episode, which disturbances may change."""
        self.names_read: set[str] = set()
        self._rests: dict[float, Array] = {}

    def rests(self, threshold: float) -> Array:
        """Returns how many steps each episode has taken with a speed command this small.

        They are counted from the first call with a threshold on.
        """
        return self._rests.setdefault(threshold, np.zeros(len(self.values), np.int64))

    def count_step(self, rows: Array) -> None:
        """Notes that these episodes take a step with their present commands."""
        for threshold, counts in self._rests.items():
            speeds = self.values[rows, : len(SPEED_COMMANDS)]
            counts[rows] += np.linalg.norm(speeds, axis=1) <= threshold

    def columns(self, names: Sequence[str]) -> list[int]:
        """Returns the columns of the named commands in `values`, and refuses an unknown name."""
        for name in names:
            if name not in self.names:
                raise SetupError(
                    f"There is no command {name!r:.60} under robot.command; "
                    f"{suggest(name, self.names)}"
                )
        return list(map(self.names.index, names))

    def read(self, rows: Array, names: Sequence[str]) -> Array:
        """Returns the named commands of these episodes, as columns."""
        self.names_read.update(names)
        return np.asarray(self.values[rows[:, None], self.columns(names)])
