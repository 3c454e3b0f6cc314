"""One walker in a Box2D world of its own.

Results depend on the order in which bodies are made, so it is Gymnasium's: blocks, the ground line
cell by cell, the hull, then each leg. The hot paths call the wheel's C functions directly, since
its Python classes cost more than the physics.
"""

import itertools
import threading
from types import SimpleNamespace
from typing import Any

import Box2D
from Box2D import _Box2D as native

from policyfuzz_services.simulation.environments.walker.course import (
    CELL,
    LEVEL,
    SCALE,
    START_CELLS,
    Course,
)
from policyfuzz_services.simulation.physics.box2d import WalkerPhysics

FPS = 50
_VELOCITY_ITERATIONS, _POSITION_ITERATIONS = 180, 60
_GROUND_FRICTION = 2.5
_HULL_CORNERS = [(-30, 9), (6, 9), (34, 1), (34, -8), (-30, -8)]
_HIP_HEIGHT, _LEG_WIDTH, _LEG_LENGTH = -8 / SCALE, 8 / SCALE, 34 / SCALE
_START_X, _START_Y = CELL * START_CELLS / 2, LEVEL + 2 * _LEG_LENGTH

_step = native.b2World_Step
_set_speed = native.b2RevoluteJoint___SetMotorSpeed
_set_torque = native.b2RevoluteJoint___SetMaxMotorTorque
_joint_angle = native.b2RevoluteJoint___GetJointAngle
_joint_speed = native.b2RevoluteJoint___GetJointSpeed
_angle, _spin = native.b2Body___GetAngle, native.b2Body___GetAngularVelocity
_x, _y = native.b2Vec2_x_get, native.b2Vec2_y_get
_fixture_a, _fixture_b = native.b2Contact___GetFixtureA, native.b2Contact___GetFixtureB
_address = native.b2Fixture___hash__


class _Definitions(threading.local):
    """Box2D copies from these, so each thread makes them once and reuses them."""

    def __init__(self) -> None:
        self.static = Box2D.b2BodyDef()
        self.block = Box2D.b2PolygonShape()
        self.edge = Box2D.b2EdgeShape()
        self.block_fixture = Box2D.b2FixtureDef(shape=self.block, friction=_GROUND_FRICTION)
        self.edge_fixture = Box2D.b2FixtureDef(shape=self.edge, friction=_GROUND_FRICTION)
        corners = [(x / SCALE, y / SCALE) for x, y in _HULL_CORNERS]
        self.shapes = [
            Box2D.b2PolygonShape(vertices=corners),
            Box2D.b2PolygonShape(box=(_LEG_WIDTH / 2, _LEG_LENGTH / 2)),
            Box2D.b2PolygonShape(box=(0.8 * _LEG_WIDTH / 2, _LEG_LENGTH / 2)),
        ]
        self.hull, self.thigh, self.shin = (
            # The parts collide with the ground and not with each other.
            Box2D.b2FixtureDef(shape=shape, categoryBits=0x20, maskBits=0x1, **material)
            for shape, material in zip(
                self.shapes,
                ({"density": 5.0, "friction": 0.1}, {"density": 1.0}, {"density": 1.0}),
                strict=True,
            )
        )


_definitions = _Definitions()


class _Touches(Box2D.b2ContactListener):  # type: ignore[misc]
    """As in Gymnasium, a foot's last event counts, even if it still touches another edge."""

    def __init__(self) -> None:
        super().__init__()
        self.fell = False
        self.hull = 0
        self.feet: dict[int, bool] = {}

    def BeginContact(self, contact: Any) -> None:  # noqa: N802
        for fixture in (_address(_fixture_a(contact)), _address(_fixture_b(contact))):
            if fixture in self.feet:
                self.feet[fixture] = True
            elif fixture == self.hull:
                self.fell = True

    def EndContact(self, contact: Any) -> None:  # noqa: N802
        for fixture in (_address(_fixture_a(contact)), _address(_fixture_b(contact))):
            if fixture in self.feet:
                self.feet[fixture] = False


class WalkerWorld:
    """Its parts have Gymnasium's names, so that a path to an attribute suits both."""

    _physics: WalkerPhysics | None = None

    def __init__(self, course: Course) -> None:
        self.world = Box2D.b2World()
        self._touches = self.world.contactListener = _Touches()
        self._lay(course)
        self.hull, self._touches.hull = self._part(_definitions.hull, _START_Y, 0.0)
        self.hull.ApplyForceToCenter((course.push, 0), True)
        self.legs: list[Any] = []
        self.joints = [joint for side in (-1, 1) for joint in self._leg(side)]
        # These two are views of the body's own vectors, and follow it.
        position = native.b2Body___GetPosition(self.hull)
        velocity = native.b2Body___GetLinearVelocity(self.hull)
        # Bare pointers save each call a look-up. The world owns what they point to.
        self._pointers = [
            part.this for part in (self.world, self.hull, position, velocity, *self.joints)
        ]

    def make_physics(self) -> WalkerPhysics:
        parts = SimpleNamespace(
            world=self.world, hull=self.hull, legs=self.legs, joints=self.joints
        )
        self._physics = WalkerPhysics(parts)
        return self._physics

    def step(self, motors: list[float]) -> tuple[float, ...]:
        """Takes four speeds and four torques. Returns 14 raw sensors, x, y and whether it fell."""
        world, hull, position, velocity, hip0, knee0, hip1, knee1 = self._pointers
        _set_speed(hip0, motors[0])
        _set_speed(knee0, motors[1])
        _set_speed(hip1, motors[2])
        _set_speed(knee1, motors[3])
        _set_torque(hip0, motors[4])
        _set_torque(knee0, motors[5])
        _set_torque(hip1, motors[6])
        _set_torque(knee1, motors[7])
        if self._physics:
            self._physics.before_step()
        _step(world, 1.0 / FPS, _VELOCITY_ITERATIONS, _POSITION_ITERATIONS)
        if self._physics:
            self._physics.after_step()
        foot0, foot1 = self._touches.feet.values()
        # fmt: off
        return (
            _angle(hull), _spin(hull), _x(velocity), _y(velocity),
            _joint_angle(hip0), _joint_speed(hip0), _joint_angle(knee0), _joint_speed(knee0), foot0,
            _joint_angle(hip1), _joint_speed(hip1), _joint_angle(knee1), _joint_speed(knee1), foot1,
            _x(position), _y(position), self._touches.fell,
        )
        # fmt: on

    def _lay(self, course: Course) -> None:
        world, made = self.world, _definitions
        static, edge, edge_fixture = made.static, made.edge, made.edge_fixture
        create_body, create_fixture = native.b2World___CreateBody, native.b2Body___CreateFixture
        for corners in course.blocks:
            made.block.vertices = corners
            create_fixture(create_body(world, static), made.block_fixture)
        points = [(cell * CELL, height) for cell, height in enumerate(course.heights)]
        for left, right in itertools.pairwise(points):
            native.b2EdgeShape___Set(edge, left, right)
            create_fixture(create_body(world, static), edge_fixture)

    def _part(self, fixture: Any, height: float, angle: float) -> tuple[Any, int]:
        """Returns a new body, and the address by which contacts name it."""
        body = self.world.CreateDynamicBody(position=(_START_X, height), angle=angle)
        return body, _address(native.b2Body___CreateFixture(body, fixture))

    def _leg(self, side: int) -> tuple[Any, Any]:
        tilt = side * 0.05
        thigh, _ = self._part(_definitions.thigh, _START_Y - _LEG_LENGTH / 2 - _HIP_HEIGHT, tilt)
        hip = self._joint(self.hull, thigh, _HIP_HEIGHT, -0.8, 1.1)
        height = _START_Y - _LEG_LENGTH * 3 / 2 - _HIP_HEIGHT
        shin, foot = self._part(_definitions.shin, height, tilt)
        self._touches.feet[foot] = False
        self.legs += [thigh, shin]
        return hip, self._joint(thigh, shin, -_LEG_LENGTH / 2, -1.6, -0.1)

    def _joint(self, upper: Any, lower: Any, anchor: float, least: float, most: float) -> Any:
        definition = Box2D.b2RevoluteJointDef(
            bodyA=upper,
            bodyB=lower,
            localAnchorA=(0, anchor),
            localAnchorB=(0, _LEG_LENGTH / 2),
            enableMotor=True,
            enableLimit=True,
            lowerAngle=least,
            upperAngle=most,
        )
        return self.world.CreateJoint(definition)
