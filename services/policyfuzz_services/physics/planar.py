"""Disturbances of the lander and the walker, whose world has x to the right and y up.

Vectors in the plane are complex numbers.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.physics import (
    Amount,
    Only,
    PerJoint,
    Vector,
    joint_amounts,
    select_indices,
)
from policyfuzz_services.physics.attributes import AttributePhysics
from policyfuzz_services.physics.saving import SavingPhysics

GROUND = "ground"
WALKER_BODIES = ("hull", "thigh_1", "shin_1", "thigh_2", "shin_2")
WALKER_JOINTS = {name: [i] for i, name in enumerate(("hip_1", "knee_1", "hip_2", "knee_2"))}


class Mass(NamedTuple):
    """The mass of a rigid body, its centre of mass, and its moment of inertia."""

    mass: float
    centre: complex
    inertia: float
    """The moment of inertia about the body's origin."""


class PlanarPhysics(SavingPhysics, ABC):
    """The disturbances of a two-dimensional world, built on reads and writes of its bodies.

    The owner of the world calls `before_step` and `after_step` around each of its steps.
    """

    bodies: Sequence[str]
    """The names of the bodies. The base comes first, and a foot last."""

    def __init__(self) -> None:
        self._before_step: dict[Hashable, list[Callable[[], None]]] = defaultdict(list)
        """By author, the changes that must be made anew before each step."""
        self._kicks: list[complex] = []

    def restore(self, author: Hashable) -> None:
        self._before_step.pop(author, None)
        super().restore(author)

    def before_step(self) -> None:
        """Applies the pushes and the weakened motors that are in force."""
        for changes in self._before_step.values():
            for change in changes:
                change()

    def after_step(self) -> None:
        """Applies the kicks that are waiting."""
        while self._kicks:
            kick = self._kicks.pop(0)
            # Joints would share a jump of the base alone among the parts.
            for body in self.bodies:
                self._add_velocity(body, kick)

    def push(self, body: str | None, force: Vector) -> None:
        """Applies a force in the plane to a body before each step."""
        pushed, planar = self._resolve_body(body), _to_planar(force, "force")
        self._before_step[self.author].append(partial(self._add_force, pushed, planar))

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        """Queues a change of velocity in the plane, unless it is zero."""
        # A reset ends with a step of the world.
        if any(velocity):
            self._kicks.append(_to_planar(velocity, "velocity"))

    def friction(self, only: Only = ()) -> float:
        """Returns the geometric mean of the ground's and a body's friction, as Box2D does."""
        body = self._selected_bodies(only)[-1]
        return math.sqrt(self._ground_friction() * self._frictions(body)[0])

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> None:
        """Changes the friction of the selected bodies' contacts.

        A contact's friction is the geometric mean of its two surfaces'.
        """
        bodies, ground = self._selected_bodies(only), self._ground_friction()
        is_everywhere = len(bodies) == len(self.bodies)

        def on_unchanged_ground(friction: float) -> float:
            """Returns the body's friction that gives the changed contact on this ground."""
            return change(math.sqrt(friction * ground)) ** 2 / ground if ground else friction

        for part in [*bodies, GROUND] if is_everywhere else bodies:
            original = self._frictions(part)
            changed = list(map(change if is_everywhere else on_unchanged_ground, original))
            self.overwrite(self._set_frictions, part, old=original, new=changed)

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> None:
        """Changes a body's mass, centre and inertia."""
        changed, offset = self._resolve_body(body), _to_planar(shift, "shift")
        original = self._mass(changed)
        mass, centre = float(np.float32(original.mass * scale + add)), original.centre + offset
        if mass <= 0:
            raise SetupError(f"It would leave no mass; the body has {original.mass:.3g} kg.")
        about_centre = original.inertia - original.mass * _squared_length(original.centre)
        inertia = about_centre * scale + mass * _squared_length(centre)
        self.overwrite(self._set_mass, changed, old=original, new=Mass(mass, centre, inertia))

    def tilt_gravity(self, angle: float, heading: float) -> None:
        """Rotates gravity within the plane. A sideways heading raises."""
        if abs(math.sin(heading)) > 1e-9:
            raise SetupError("This world is flat, so the heading can only be 0 or 180.")
        original, angle = self._gravity(), angle * math.cos(heading)
        x, y, sine, cosine = original.real, original.imag, math.sin(angle), math.cos(angle)
        tilted = complex(x * cosine + y * sine, y * cosine - x * sine)
        self.overwrite(self._set_gravity, old=original, new=tilted)

    def _selected_bodies(self, only: Only) -> Sequence[str]:
        """Returns the bodies whose contacts `only` selects. Every contact is with the ground."""
        parts = [*self.bodies, GROUND]
        by_name = {name: [index] for index, name in enumerate(parts)}
        names = {parts[index] for index in select_indices(only, len(parts), by_name, "body")}
        return [body for body in self.bodies if names & {body, GROUND}]

    def _ground_friction(self) -> float:
        """Returns the median friction of the ground's surfaces.

        The lander's ground has one edge of another friction, beneath all the others.
        """
        return statistics.median(self._frictions(GROUND))

    def _weaken_joints(
        self, scale: Amount, only: Only, weaken: Callable[[int, float], None]
    ) -> None:
        """Calls `weaken` with each of the walker's selected joints and its scale, before each step.

        Once would not do, since each action sets the joints' torques anew.
        """
        joints = select_indices(only, len(WALKER_JOINTS), WALKER_JOINTS, "joint")
        for joint, factor in zip(joints, joint_amounts(scale, joints).tolist(), strict=True):
            self._before_step[self.author].append(partial(weaken, joint, factor))

    def _resolve_body(self, name: str | None) -> str:
        """Returns the body's name, or the base's for None, and raises if there is no such body."""
        if name is not None and name not in self.bodies:
            raise SetupError(f"There is no body {name!r:.60}; {suggest(name, self.bodies)}")
        return name or self.bodies[0]

    @abstractmethod
    def _add_force(self, body: str, force: complex) -> None:
        """Applies a force to the body's centre for the coming step."""

    @abstractmethod
    def _add_velocity(self, body: str, velocity: complex) -> None:
        """Adds to the body's linear velocity."""

    @abstractmethod
    def _frictions(self, part: str) -> list[float]:
        """Returns the friction of each surface of a body, or of the ground."""

    @abstractmethod
    def _set_frictions(self, part: str, frictions: list[float]) -> None:
        """Sets the friction of each surface of a body, or of the ground."""

    @abstractmethod
    def _mass(self, body: str) -> Mass:
        """Returns the body's mass, centre and inertia."""

    @abstractmethod
    def _set_mass(self, body: str, mass: Mass) -> None:
        """Sets the body's mass, centre and inertia."""

    @abstractmethod
    def _gravity(self) -> complex:
        """Returns the world's gravity."""

    @abstractmethod
    def _set_gravity(self, gravity: complex) -> None:
        """Sets the world's gravity."""


class Box2DPhysics(PlanarPhysics, AttributePhysics):
    """The disturbances of a Gymnasium environment whose world is Box2D's."""

    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda item: item) -> None:
        PlanarPhysics.__init__(self)
        AttributePhysics.__init__(self, root, unshare)

    def _body(self, name: str) -> Any:
        """Returns the Box2D body of this name."""
        base = getattr(self.root, self.bodies[0])
        return (base, *self.root.legs)[self.bodies.index(name)]

    def _fixtures(self, part: str) -> list[Any]:
        """Returns the Box2D fixtures of a body, or of the ground."""
        if part != GROUND:
            return list(self._body(part).fixtures)
        static = (body for body in self.root.world.bodies if not body.mass)
        return [fixture for body in static for fixture in body.fixtures]

    def _add_force(self, body: str, force: complex) -> None:
        self._body(body).ApplyForceToCenter((force.real, force.imag), True)

    def _add_velocity(self, body: str, velocity: complex) -> None:
        new = complex(*self._body(body).linearVelocity) + velocity
        self._body(body).linearVelocity = (new.real, new.imag)

    def _frictions(self, part: str) -> list[float]:
        """Returns the friction of each fixture of a body, or of the ground."""
        return [fixture.friction for fixture in self._fixtures(part)]

    def _set_frictions(self, part: str, frictions: list[float]) -> None:
        """Sets the friction of each fixture, and updates the contacts that exist already."""
        for fixture, friction in zip(self._fixtures(part), frictions, strict=True):
            fixture.friction = friction
        # A contact keeps the friction that its fixtures had when it began.
        for contact in self.root.world.contacts:
            contact.ResetFriction()

    def _mass(self, body: str) -> Mass:
        """Returns the body's mass, centre and inertia from Box2D's mass data."""
        data = self._body(body).massData
        return Mass(data.mass, complex(*data.center), data.I)

    def _set_mass(self, body: str, mass: Mass) -> None:
        new = self._body(body).massData
        new.mass, new.center, new.I = mass.mass, (mass.centre.real, mass.centre.imag), mass.inertia
        self._body(body).massData = new

    def _gravity(self) -> complex:
        return complex(*self.root.world.gravity)

    def _set_gravity(self, gravity: complex) -> None:
        self.root.world.gravity = (gravity.real, gravity.imag)


class WalkerPhysics(Box2DPhysics):
    """The disturbances of Gymnasium's BipedalWalker."""

    bodies = WALKER_BODIES

    def scale_motors(self, scale: Amount, only: Only) -> None:
        """Scales the selected joints' torque limits on each step."""

        def weaken(index: int, factor: float) -> None:
            """Scales the torque limit of the joint with this index."""
            joint = self.root.joints[index]
            joint.maxMotorTorque = joint.GetMaxMotorTorque() * factor

        self._weaken_joints(scale, only, weaken)


class LanderPhysics(Box2DPhysics):
    """The disturbances of Gymnasium's LunarLander."""

    bodies = ("lander", "leg_1", "leg_2")

    def scale_motors(self, scale: Amount, only: Only) -> None:
        """Scales the impulses of all the lander's engines together."""
        if only or isinstance(scale, PerJoint):
            raise SetupError(
                "The lander's engines can be scaled only together; leave out `only` and `spread`."
            )
        lander = self.root.lander
        apply_impulse = lander.ApplyLinearImpulse

        def apply_scaled_impulse(impulse: Any, *where: Any) -> None:
            apply_impulse((impulse[0] * scale, impulse[1] * scale), *where)

        write = vars(lander).__setitem__
        self.overwrite(write, "ApplyLinearImpulse", old=apply_impulse, new=apply_scaled_impulse)


def _squared_length(vector: complex) -> float:
    """Returns the squared length of a vector, rounded in float32 as the simulators do."""
    x, y = np.float32(vector.real), np.float32(vector.imag)
    return float(x * x + y * y)


def _to_planar(vector: Vector, name: str) -> complex:
    """Converts (x, y, z) to a complex number, and raises `SetupError` if z is not 0."""
    if vector[2]:
        raise SetupError(f"This world is flat, with y up, so it takes no {name}_z.")
    return complex(*vector[:2])
