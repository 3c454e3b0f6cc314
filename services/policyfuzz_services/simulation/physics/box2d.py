"""Disturbances of Gymnasium's lander and walker, whose worlds are Box2D's."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, Undo
from policyfuzz_services.simulation.physics.attributes import AttributePhysics
from policyfuzz_services.simulation.physics.planar import GROUND, WALKER_BODIES, Mass, PlanarPhysics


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
