"""Notes which of a script's loops have run out, and prolongs a main loop that is too short."""

from collections.abc import Iterable, Iterator
from typing import Any

from policyfuzz_services.robot.scripts.harness.child.places import Stack
from policyfuzz_services.robot.scripts.harness.messages import LoopExit


class Loops:
    """The hooks at the exits of loops, which compiled code names by plain tuples."""

    def __init__(self) -> None:
        self.ignored_exits: frozenset[LoopExit] = frozenset()
        self._exits: dict[LoopExit, int] = {}

    def goes_on(self, loop: LoopExit) -> bool:
        """Whether a loop that is about to end is to go on."""
        self._exits[loop] = self._exits.get(loop, 0) + 1
        return loop in self.ignored_exits

    def count(self, loop: LoopExit, numbers: Iterable[Any]) -> Iterator[Any]:
        """Yields the numbers of a loop over a range, and further ones if it is to go on."""
        number = stride = 0
        for following in numbers:
            number, stride = following, following - number
            yield number
        while self.goes_on(loop):
            number += stride
            yield number

    def ended_around(self, stack: Stack) -> LoopExit | None:
        """Returns the first loop that has ended only once, and that encloses a line of `stack`."""
        for loop, count in self._exits.items():
            file, _, _, (first, last), _ = loop
            if count == 1 and any(file == name and first <= line <= last for name, line in stack):
                return LoopExit(*loop)
        return None
