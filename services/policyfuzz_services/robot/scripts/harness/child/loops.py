"""Notes which of a script's loops have run out, and prolongs a main loop that is too short."""

from collections.abc import Iterable, Iterator
from typing import Any

from policyfuzz_services.robot.scripts.harness.child.places import Stack
from policyfuzz_services.robot.scripts.harness.messages import Loop


class Loops:
    """The hooks at the exits of loops."""

    def __init__(self) -> None:
        self.endless: Loop | None = None
        self._exits: dict[Loop, int] = {}

    def goes_on(self, loop: Loop) -> bool:
        """Whether a loop that is about to end is to go on."""
        self._exits[loop] = self._exits.get(loop, 0) + 1
        return loop == self.endless

    def count(self, loop: Loop, numbers: Iterable[Any]) -> Iterator[Any]:
        """Yields the numbers of a loop over a range, and further ones if it is to go on."""
        number = stride = 0
        for following in numbers:
            number, stride = following, following - number
            yield number
        while self.goes_on(loop):
            number += stride
            yield number

    def ended_around(self, stack: Stack) -> Loop | None:
        """Returns the first loop that has ended only once, and that encloses a line of `stack`."""
        for loop, count in self._exits.items():
            file, _, first, last = loop
            if count == 1 and any(file == name and first <= line <= last for name, line in stack):
                return loop
        return None
