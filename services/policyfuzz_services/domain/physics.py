"""What disturbances may change, and requirements may read, in one episode's simulator.

Finds the elements that a user picks by index or by name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from policyfuzz_services.domain.errors import SetupError, suggest

Undo: TypeAlias = Callable[[], None]
Vector: TypeAlias = tuple[float, float, float]
Only: TypeAlias = Sequence[int | str]
"""Indices and names; if there are none, all are meant."""
_NO_TERRAIN = "Only the environment `robot` has ground that policyfuzz can shape."


class Physics:
    """It refuses all that a subclass does not implement, with a `SetupError`.

    A change holds until it is undone. Changes to one quantity are undone in reverse order.
    `body` is a name, or None for the trunk.
    """

    signal_names: Sequence[str] = ()
    """The first words of the paths that `signal` takes."""
    senses_slopes = False
    """Whether observations show a slope, which must then be there before the reset."""

    @property
    def hides_slopes(self) -> bool:
        """Whether the base can pitch, and observations give that against the ground."""
        return not self.senses_slopes

    def signal(self, path: Sequence[int | str]) -> Callable[[], float]:
        """Returns a function that reads it."""
        raise NotImplementedError

    def signal_of_all(self, path: Sequence[int | str]) -> Callable[[Any], Any] | None:
        """Returns one that reads it for the running rows of the whole batch, if there is one."""
        return None

    def attribute(self, path: str) -> Any:
        raise _lacks("attributes")

    def set_attribute(self, path: str, value: Any) -> Undo:
        raise _lacks("attributes")

    def push(self, body: str | None, force: Vector) -> Undo:
        raise _lacks("bodies")

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Adds to the base's velocity at the end of the reset or of the next step."""
        raise _lacks("bodies")

    def friction(self, only: Only = ()) -> float:
        """Returns the sliding friction of the feet on the ground, or of the contacts of `only`."""
        raise _lacks("friction")

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        """`change` maps old frictions to new ones, for the contacts of `only`."""
        raise _lacks("friction")

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        raise _lacks("bodies")

    def scale_motors(self, scale: float, only: Only) -> Undo:
        raise _lacks("motors")

    def scale_damping(self, scale: float, only: Only) -> Undo:
        raise _lacks("damping")

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        """Takes radians. A positive angle makes the ground rise along the heading."""
        raise _lacks("gravity")

    def set_command(self, changes: Mapping[str, float]) -> Undo:
        raise SetupError("Only the environment `robot` has commands.")

    def roughen(self, height: float, seed: int) -> Undo:
        raise SetupError(_NO_TERRAIN)

    def add_steps(self, height: float, count: int, distance: float, depth: float) -> Undo:
        raise SetupError(_NO_TERRAIN)


def _lacks(what: str) -> SetupError:
    advice = "" if what == "attributes" else " The kind `attribute` can change a constant by name."
    return SetupError(f"This environment has no {what} that policyfuzz can change.{advice}")


def as_identifier(name: str) -> str:
    """Gives "torso pitch" as a formula writes it."""
    return re.sub(r"\W+", "_", name).strip("_")


def select_indices(
    only: Sequence[int | str], count: int, names: Mapping[str, Sequence[int]], noun: str
) -> list[int]:
    """Returns increasing indices; all `count` of them if nothing is picked."""
    by_identifier = {as_identifier(name): indices for name, indices in names.items()}
    indices: set[int] = set()
    for each in only:
        if isinstance(each, str):
            found = names.get(each, by_identifier.get(as_identifier(each)))
            if found is None:
                advice = suggest(each, names) if names else f"give an index below {count}."
                raise SetupError(f"There is no {noun} {each!r:.60}; {advice}")
            indices.update(found)
        elif -count <= each < count:
            indices.add(each % count)
        else:
            raise SetupError(f"There is no {noun} {each}; give an index below {count}.")
    return sorted(indices) if only else list(range(count))
