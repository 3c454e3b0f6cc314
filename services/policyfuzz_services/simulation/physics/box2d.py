"""Disturbances of Box2D's lander and walker. Their world has x to the right and y up."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.physics import Only, Undo, Vector
from policyfuzz_services.domain.selection import selected
from policyfuzz_services.simulation.physics.attributes import AttributePhysics

WALKER_JOINTS = {name: [i] for i, name in enumerate(("hip_1", "knee_1", "hip_2", "knee_2"))}


class Box2DPhysics(AttributePhysics):
    """The owner of the world calls `before_step` and `after_step` around each of its steps."""

    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        super().__init__(root, unshare)
        self._before_step: dict[object, Callable[[], None]] = {}
        self._kicks: list[tuple[float, float]] = []

    @property
    def bodies(self) -> Mapping[str, Any]:
        """The base comes first."""
        raise NotImplementedError

    def before_step(self) -> None:
        for change in self._before_step.values():
            change()

    def after_step(self) -> None:
        while self._kicks:
            x, y = self._kicks.pop(0)
            # Joints would share a jump of the base alone among the parts.
            for body in self.bodies.values():
                body.linearVelocity = (body.linearVelocity.x + x, body.linearVelocity.y + y)

    def push(self, body: str | None, force: Vector) -> Undo:
        pushed, planar = self._body(body), _planar(force, "force")
        return self._on_each_step(lambda: pushed.ApplyForceToCenter(planar, True))

    def kick(self, velocity: Vector, after_reset: bool) -> None:
        # A reset ends with a step of the world.
        if any(velocity):
            self._kicks.append(_planar(velocity, "velocity"))

    def friction(self) -> float:
        ground = max(fixture.friction for fixture in self._ground())
        feet = list(self.bodies.values())[-1].fixtures[0].friction
        return math.sqrt(ground * feet)

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        parts = {name: body.fixtures for name, body in self.bodies.items()}
        parts["ground"] = self._ground()
        groups, names = list(parts.values()), {name: [i] for i, name in enumerate(parts)}
        fixtures = [f for i in selected(only, len(groups), names, "body") for f in groups[i]]
        own = [fixture.friction for fixture in fixtures]

        def put(frictions: list[float]) -> None:
            for fixture, friction in zip(fixtures, frictions, strict=True):
                fixture.friction = friction
            # A contact keeps the friction that its fixtures had when it began.
            for contact in self.root.world.contacts:
                contact.ResetFriction()

        put(list(map(change, own)))
        return lambda: put(own)

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        changed, (x, y) = self._body(body), _planar(shift, "shift")
        own, new = changed.massData, changed.massData
        new.mass = own.mass * scale + add
        if new.mass <= 0:
            raise SetupError(f"It would leave no mass; the body has {own.mass:.3g} kg.")
        new.center = (own.center.x + x, own.center.y + y)
        # Box2D gives the inertia about the body's origin.
        about_centre = own.I - own.mass * own.center.lengthSquared
        new.I = about_centre * scale + new.mass * new.center.lengthSquared
        changed.massData = new
        return lambda: setattr(changed, "massData", own)

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        if abs(math.sin(heading)) > 1e-9:
            raise SetupError("This world is flat, so the heading can only be 0 or 180.")
        world, angle = self.root.world, angle * math.cos(heading)
        x, y = own = tuple(world.gravity)
        sine, cosine = math.sin(angle), math.cos(angle)
        world.gravity = (x * cosine + y * sine, y * cosine - x * sine)
        return lambda: setattr(world, "gravity", own)

    def _on_each_step(self, change: Callable[[], None]) -> Undo:
        self._before_step[key := object()] = change
        return lambda: self._before_step.__delitem__(key)

    def _body(self, name: str | None) -> Any:
        bodies = self.bodies
        if name is not None and name not in bodies:
            raise SetupError(f"There is no body {name!r:.60}; {suggest(name, bodies)}")
        return bodies[name or next(iter(bodies))]

    def _ground(self) -> list[Any]:
        static = (body for body in self.root.world.bodies if not body.mass)
        return [fixture for body in static for fixture in body.fixtures]


class WalkerPhysics(Box2DPhysics):
    @property
    def bodies(self) -> Mapping[str, Any]:
        names = ("hull", "thigh_1", "shin_1", "thigh_2", "shin_2")
        return dict(zip(names, (self.root.hull, *self.root.legs), strict=True))

    def scale_motors(self, scale: float, only: Only) -> Undo:
        indices = selected(only, len(WALKER_JOINTS), WALKER_JOINTS, "joint")
        joints = [self.root.joints[index] for index in indices]

        def weaken() -> None:
            for joint in joints:
                joint.maxMotorTorque = joint.GetMaxMotorTorque() * scale

        return self._on_each_step(weaken)


class LanderPhysics(Box2DPhysics):
    @property
    def bodies(self) -> Mapping[str, Any]:
        names = ("lander", "leg_1", "leg_2")
        return dict(zip(names, (self.root.lander, *self.root.legs), strict=True))

    def scale_motors(self, scale: float, only: Only) -> Undo:
        if only:
            raise SetupError("The lander's engines can be scaled only together; leave out `only`.")
        lander = self.root.lander
        own = lander.ApplyLinearImpulse

        def fire(impulse: Any, *where: Any) -> None:
            own((impulse[0] * scale, impulse[1] * scale), *where)

        vars(lander)["ApplyLinearImpulse"] = fire
        return lambda: vars(lander).update(ApplyLinearImpulse=own)


def _planar(vector: Vector, name: str) -> tuple[float, float]:
    if vector[2]:
        raise SetupError(f"This world is flat, with y up, so it takes no {name}_z.")
    return vector[:2]
