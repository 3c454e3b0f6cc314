"""What disturbances may change, and requirements may read, in one episode's simulator."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from policyfuzz_services.domain.errors import SetupError, suggest

Undo: TypeAlias = Callable[[], None]
Vector: TypeAlias = tuple[float, float, float]
Only: TypeAlias = Sequence[int | str]
"""The indices and names that a disturbance is limited to. An empty sequence means all."""
_NO_TERRAIN = "Only the environment `robot` has ground that policyfuzz can shape."


class Physics:
    """Access to one episode's simulator. A method that a subclass omits raises `SetupError`.

    A change holds until the function that it returns is called. Changes to one quantity are undone
    in reverse order. `body` is a name, or None for the trunk.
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
        """Returns a function that reads the current value of the signal at `path`."""
        raise NotImplementedError

    def signal_of_all(self, path: Sequence[int | str]) -> Callable[[Any], Any] | None:
        """Returns a function that reads a signal for many rows of the batch at once, or None."""
        return None

    def attribute(self, path: str) -> Any:
        """Returns the value of the environment's attribute at `path`."""
        raise _unsupported_error("attributes")

    def set_attribute(self, path: str, value: Any) -> Undo:
        """Sets the environment's attribute at `path`."""
        raise _unsupported_error("attributes")

    def push(self, body: str | None, force: Vector) -> Undo:
        """Applies a constant force to a body, in newtons in the world's frame."""
        raise _unsupported_error("bodies")

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Adds to the base's velocity at the end of the reset or of the next step."""
        raise _unsupported_error("bodies")

    def friction(self, only: Only = ()) -> float:
        """Returns the sliding friction of the feet on the ground, or of the contacts of `only`."""
        raise _unsupported_error("friction")

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        """Maps the friction of the contacts of `only` from old values to new ones with `change`."""
        raise _unsupported_error("friction")

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        """Adds to a body's mass or scales it, and shifts its centre."""
        raise _unsupported_error("bodies")

    def scale_motors(self, scale: float, only: Only) -> Undo:
        """Multiplies the forces of the motors, and their limits, by `scale`."""
        raise _unsupported_error("motors")

    def scale_damping(self, scale: float, only: Only) -> Undo:
        """Multiplies the damping of the joints by `scale`."""
        raise _unsupported_error("damping")

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        """Tilts gravity, in radians. A positive angle makes the ground rise along the heading."""
        raise _unsupported_error("gravity")

    def set_command(self, changes: Mapping[str, float]) -> Undo:
        """Changes the velocities that a robot is commanded to follow."""
        raise SetupError("Only the environment `robot` has commands.")

    def roughen(self, height: float, seed: int) -> Undo:
        """Makes the ground uneven, with random bumps up to `height`."""
        raise SetupError(_NO_TERRAIN)

    def add_steps(self, height: float, count: int, distance: float, depth: float) -> Undo:
        """Lays `count` stair steps on the ground, beginning `distance` ahead of the robot."""
        raise SetupError(_NO_TERRAIN)


def as_identifier(name: str) -> str:
    """Returns a name as a formula writes it, such as "torso_pitch" for "torso pitch"."""
    return re.sub(r"\W+", "_", name).strip("_")


def select_indices(
    only: Sequence[int | str], count: int, names: Mapping[str, Sequence[int]], noun: str
) -> list[int]:
    """Returns the sorted indices of the elements that a user picks by index or by name.

    If `only` is empty, all `count` elements are picked. `noun` names an element in errors.
    """
    by_identifier = {as_identifier(name): indices for name, indices in names.items()}
    indices: set[int] = set()
    for pick in only:
        if isinstance(pick, str):
            group = names.get(pick, by_identifier.get(as_identifier(pick)))
            if group is None:
                advice = suggest(pick, names) if names else f"give an index below {count}."
                raise SetupError(f"There is no {noun} {pick!r:.60}; {advice}")
            indices.update(group)
        elif -count <= pick < count:
            indices.add(pick % count)
        else:
            raise SetupError(f"There is no {noun} {pick}; give an index below {count}.")
    return sorted(indices) if only else list(range(count))


def _unsupported_error(what: str) -> SetupError:
    """Returns the error for a disturbance of something that this environment does not have."""
    advice = "" if what == "attributes" else " The kind `attribute` can change a constant by name."
    return SetupError(f"This environment has no {what} that policyfuzz can change.{advice}")
