"""What disturbances may change, and requirements may read, in a simulator."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest

Rows: TypeAlias = int | Array
"""One episode of a batch, or several in ascending order."""
Number: TypeAlias = Any
"""A float for one episode. For the `Physics` of several, it may be a column with one for each."""
Vector: TypeAlias = tuple[Number, Number, Number]
Only: TypeAlias = Sequence[int | str]
"""The indices and names that a disturbance is limited to. An empty sequence means all."""
UNBOUNDED = 1e9
"""A speed, or a factor on a torque, that is too large to bound anything."""


@dataclass(frozen=True)
class PerJoint:
    """An amount that `spread` has made different for each joint."""

    draw: Callable[[int], Array]
    """Returns the amounts of the first so many joints, with any episodes as a second axis."""


Amount: TypeAlias = Number | PerJoint


def joint_amounts(amount: Amount, joints: Sequence[int] | Array) -> Array:
    """Returns the amount of each of these joints, with any episodes as a second axis."""
    if isinstance(amount, PerJoint):
        return np.asarray(amount.draw(max(joints, default=0) + 1)[list(joints)])
    return np.broadcast_to(amount, (len(joints), *np.shape(amount)))


class Physics:
    """Access to the simulator of some episodes. A method that a subclass omits raises `SetupError`.

    A change holds until `restore` puts back the values that it overwrote. A method that takes a
    `Number` also serves several episodes at once. `body` is a name, or None for the default.
    """

    rows: Rows = 0
    """The episodes that the methods act on, if the simulator runs a whole batch."""
    author: Hashable = None
    """The disturbance that makes the coming changes."""
    signal_names: Sequence[str] = ()
    """The first words of the paths that `signal` takes."""
    senses_slopes = False
    """Whether observations show a slope, which must then be there before the reset."""

    @property
    def hides_slopes(self) -> bool:
        """Whether the base can pitch, and observations give that against the ground."""
        return not self.senses_slopes

    def select(self, rows: Rows) -> "Physics":
        """Returns the physics of some episodes, if the simulator runs a whole batch."""
        raise NotImplementedError

    def restore(self, author: Hashable) -> None:
        """Puts back the values that the changes of one `author` have overwritten."""
        raise SetupError(
            f"{type(self).__name__} cannot end a change. Give it the method `restore`, which puts "
            "back what was changed while `self.author` was the given one."
        )

    def signal(self, path: Sequence[int | str]) -> Callable[[], Number]:
        """Returns a function that reads the signal at `path` in the episodes that are running."""
        raise NotImplementedError

    def attribute(self, path: str) -> Any:
        """Returns the value of the environment's attribute at `path`."""
        raise _unsupported_error("attributes")

    def set_attribute(self, path: str, value: Any) -> None:
        """Sets the environment's attribute at `path`."""
        raise _unsupported_error("attributes")

    def push(self, body: str | None, force: Vector) -> None:
        """Applies a constant force to a body, in newtons in the world's frame."""
        raise _unsupported_error("bodies")

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Adds to one episode's velocity at the end of the reset or of the next step."""
        raise _unsupported_error("bodies")

    def friction(self, only: Only = ()) -> float:
        """Returns the sliding friction of the feet on the ground, or of the contacts of `only`."""
        raise _unsupported_error("friction")

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> None:
        """Maps the friction of the contacts of `only` from old values to new ones with `change`.

        With `only`, it serves one episode at a time.
        """
        raise _unsupported_error("friction")

    def change_mass(self, body: str | None, add: Number, scale: Number, shift: Vector) -> None:
        """Adds to a body's mass or scales it, and shifts its centre."""
        raise _unsupported_error("bodies")

    def scale_motors(self, scale: Amount, only: Only) -> None:
        """Multiplies the forces of the motors, and their limits, by `scale`."""
        raise _unsupported_error("motors")

    def damping(self, only: Only = ()) -> float:
        """Returns the largest damping of the joints, or of those of `only`."""
        raise _unsupported_error("damping")

    def scale_damping(self, scale: Amount, only: Only) -> None:
        """Multiplies the damping of the joints by `scale`."""
        raise _unsupported_error("damping")

    def gains(self, only: Only = ()) -> tuple[float, float]:
        """Returns the largest stiffness and the largest damping of the joints' servos."""
        raise _unsupported_error("servos")

    def scale_gains(self, kp: Amount, kd: Amount, only: Only) -> None:
        """Multiplies the servos' stiffness by `kp`, and their damping by `kd`."""
        raise _unsupported_error("servos")

    def check_stability(self) -> None:
        """Raises `SetupError` if the changes have made the simulation's own step unstable."""

    def armature(self, only: Only = ()) -> float:
        """Returns the largest armature of the driven joints."""
        raise _unsupported_error("armature")

    def change_armature(self, scale: Amount, add: Amount, only: Only) -> None:
        """Scales the armature of the driven joints, and adds to it."""
        raise _unsupported_error("armature")

    def joint_friction(self, only: Only = ()) -> float:
        """Returns the largest dry friction of the driven joints."""
        raise _unsupported_error("joint friction")

    def change_joint_friction(
        self, scale: Amount, add: Amount, share: Amount | None, only: Only
    ) -> None:
        """Scales the driven joints' dry friction, and adds a torque and a share of their limits."""
        raise _unsupported_error("joint friction")

    def check_motor_lag(self, only: Only) -> None:
        """Raises `SetupError` unless `lag_motors` can serve these motors."""
        raise _unsupported_error("lag of motors")

    def lag_motors(self, seconds: Amount, only: Only) -> None:
        """Adds to the time constant with which the motors' torques go on from their last values."""
        raise _unsupported_error("lag of motors")

    def set_torque_curve(self, no_load_speed: Amount, stall: Amount, only: Only) -> None:
        """Bounds each torque by a line from `stall` times its limit to 0 at `no_load_speed`."""
        raise _unsupported_error("torque-speed curve")

    def soften_ground(self, sink: Number) -> None:
        """Softens the ground, so that the standing robot sinks deeper by so many metres."""
        raise _unsupported_error("softness of the ground")

    def tilt_gravity(self, angle: float, heading: float) -> None:
        """Tilts gravity, in radians. A positive angle makes the ground rise along the heading."""
        raise _unsupported_error("gravity")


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
