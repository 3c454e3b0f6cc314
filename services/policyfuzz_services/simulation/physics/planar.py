"""Disturbances of the lander and the walker. Their world has x to the right and y up.

Disturbances of Gymnasium's lander and walker, whose worlds are Box2D's.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.physics import Only, Physics, Undo, Vector, select_indices
from policyfuzz_services.simulation.physics.attributes import AttributePhysics

GROUND = "ground"
WALKER_BODIES = ("hull", "thigh_1", "shin_1", "thigh_2", "shin_2")
WALKER_JOINTS = {name: [i] for i, name in enumerate(("hip_1", "knee_1", "hip_2", "knee_2"))}


class Mass(NamedTuple):
    mass: float
    centre: complex
    inertia: float
    """About the body's origin."""


class PlanarPhysics(Physics, ABC):
    """The owner of the world calls `before_step` and `after_step` around each of its steps."""

    bodies: Sequence[str]
    """The base comes first, and a foot last."""

    def __init__(self) -> None:
        self._before_step: dict[object, Callable[[], None]] = {}
        self._kicks: list[complex] = []

    def before_step(self) -> None:
        for change in self._before_step.values():
            change()

    def after_step(self) -> None:
        while self._kicks:
            kick = self._kicks.pop(0)
            # Joints would share a jump of the base alone among the parts.
            for body in self.bodies:
                self._add_velocity(body, kick)

    def push(self, body: str | None, force: Vector) -> Undo:
        pushed, planar = self._known(body), _to_planar(force, "force")
        return self._on_each_step(lambda: self._add_force(pushed, planar))

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        # A reset ends with a step of the world.
        if any(velocity):
            self._kicks.append(_to_planar(velocity, "velocity"))

    def friction(self, only: Only = ()) -> float:
        body = self._touching(only)[-1]
        return math.sqrt(self._ground_friction() * self._frictions(body)[0])

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        """A contact's friction is the geometric mean of its two surfaces'."""
        bodies, ground = self._touching(only), self._ground_friction()
        is_everywhere = len(bodies) == len(self.bodies)
        parts = [*bodies, GROUND] if is_everywhere else bodies
        own = {part: self._frictions(part) for part in parts}

        def on_unchanged_ground(friction: float) -> float:
            return change(math.sqrt(friction * ground)) ** 2 / ground if ground else friction

        def put(changed: Callable[[Any], Any]) -> None:
            for part, frictions in own.items():
                self._set_frictions(part, list(map(changed, frictions)))

        put(change if is_everywhere else on_unchanged_ground)
        return lambda: put(float)

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        changed, offset = self._known(body), _to_planar(shift, "shift")
        own = self._mass(changed)
        mass, centre = float(np.float32(own.mass * scale + add)), own.centre + offset
        if mass <= 0:
            raise SetupError(f"It would leave no mass; the body has {own.mass:.3g} kg.")
        about_centre = own.inertia - own.mass * _squared_length(own.centre)
        self._set_mass(
            changed, Mass(mass, centre, about_centre * scale + mass * _squared_length(centre))
        )
        return lambda: self._set_mass(changed, own)

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        if abs(math.sin(heading)) > 1e-9:
            raise SetupError("This world is flat, so the heading can only be 0 or 180.")
        own, angle = self._gravity(), angle * math.cos(heading)
        x, y, sine, cosine = own.real, own.imag, math.sin(angle), math.cos(angle)
        self._set_gravity(complex(x * cosine + y * sine, y * cosine - x * sine))
        return lambda: self._set_gravity(own)

    def _touching(self, only: Only) -> Sequence[str]:
        """Returns the bodies whose contacts `only` selects. Every contact is with the ground."""
        parts = [*self.bodies, GROUND]
        indices = select_indices(
            only, len(parts), {name: [i] for i, name in enumerate(parts)}, "body"
        )
        names = {parts[index] for index in indices}
        return [body for body in self.bodies if names & {body, GROUND}]

    def _ground_friction(self) -> float:
        """The lander's ground has one edge of another friction, beneath all the others."""
        return statistics.median(self._frictions(GROUND))

    def _weaken_joints(self, only: Only, weaken: Callable[[int], None]) -> Undo:
        """For the walker, whose action sets each joint's torque anew."""
        joints = select_indices(only, len(WALKER_JOINTS), WALKER_JOINTS, "joint")

        def weaken_all() -> None:
            for joint in joints:
                weaken(joint)

        return self._on_each_step(weaken_all)

    def _on_each_step(self, change: Callable[[], None]) -> Undo:
        self._before_step[key := object()] = change
        return lambda: self._before_step.__delitem__(key)

    def _known(self, name: str | None) -> str:
        if name is not None and name not in self.bodies:
            raise SetupError(f"There is no body {name!r:.60}; {suggest(name, self.bodies)}")
        return name or self.bodies[0]

    @abstractmethod
    def _add_force(self, body: str, force: complex) -> None: ...

    @abstractmethod
    def _add_velocity(self, body: str, velocity: complex) -> None: ...

    @abstractmethod
    def _frictions(self, part: str) -> list[float]:
        """Of each surface of a body, or of the ground."""

    @abstractmethod
    def _set_frictions(self, part: str, frictions: list[float]) -> None: ...

    @abstractmethod
    def _mass(self, body: str) -> Mass: ...

    @abstractmethod
    def _set_mass(self, body: str, mass: Mass) -> None: ...

    @abstractmethod
    def _gravity(self) -> complex: ...

    @abstractmethod
    def _set_gravity(self, gravity: complex) -> None: ...


def _squared_length(vector: complex) -> float:
    """In float32, as the simulators have it."""
    x, y = np.float32(vector.real), np.float32(vector.imag)
    return float(x * x + y * y)


def _to_planar(vector: Vector, name: str) -> complex:
    if vector[2]:
        raise SetupError(f"This world is flat, with y up, so it takes no {name}_z.")
    return complex(*vector[:2])


class Box2DPhysics(PlanarPhysics, AttributePhysics):
    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        PlanarPhysics.__init__(self)
        AttributePhysics.__init__(self, root, unshare)

    @abstractmethod
    def _base(self) -> Any: ...

    def _body(self, name: str) -> Any:
        return (self._base(), *self.root.legs)[self.bodies.index(name)]

    def _fixtures(self, part: str) -> list[Any]:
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
        return [fixture.friction for fixture in self._fixtures(part)]

    def _set_frictions(self, part: str, frictions: list[float]) -> None:
        for fixture, friction in zip(self._fixtures(part), frictions, strict=True):
            fixture.friction = friction
        # A contact keeps the friction that its fixtures had when it began.
        for contact in self.root.world.contacts:
            contact.ResetFriction()

    def _mass(self, body: str) -> Mass:
        own = self._body(body).massData
        return Mass(own.mass, complex(*own.center), own.I)

    def _set_mass(self, body: str, mass: Mass) -> None:
        new = self._body(body).massData
        new.mass, new.center, new.I = mass.mass, (mass.centre.real, mass.centre.imag), mass.inertia
        self._body(body).massData = new

    def _gravity(self) -> complex:
        return complex(*self.root.world.gravity)

    def _set_gravity(self, gravity: complex) -> None:
        self.root.world.gravity = (gravity.real, gravity.imag)


class WalkerPhysics(Box2DPhysics):
    bodies = WALKER_BODIES

    def _base(self) -> Any:
        return self.root.hull

    def scale_motors(self, scale: float, only: Only) -> Undo:
        def weaken(index: int) -> None:
            joint = self.root.joints[index]
            joint.maxMotorTorque = joint.GetMaxMotorTorque() * scale

        return self._weaken_joints(only, weaken)


class LanderPhysics(Box2DPhysics):
    bodies = ("lander", "leg_1", "leg_2")

    def _base(self) -> Any:
        return self.root.lander

    def scale_motors(self, scale: float, only: Only) -> Undo:
        if only:
            raise SetupError("The lander's engines can be scaled only together; leave out `only`.")
        lander = self.root.lander
        own = lander.ApplyLinearImpulse

        def fire(impulse: Any, *where: Any) -> None:
            own((impulse[0] * scale, impulse[1] * scale), *where)

        vars(lander)["ApplyLinearImpulse"] = fire
        return lambda: vars(lander).update(ApplyLinearImpulse=own)
