"""The worlds of a batch of walkers: actions in, raw readings out. `mechanics` does the physics."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Amount, Only, Physics
from policyfuzz_services.physics.planar import GROUND, WALKER_BODIES, Mass, PlanarPhysics
from policyfuzz_services.simulation.environments.walker import mechanics
from policyfuzz_services.simulation.environments.walker.course import Course, ground_arrays
from policyfuzz_services.simulation.environments.walker.mechanics.state import HULL, JOINTS, WALKER

SENSORS = 14
X, Y, FELL = range(SENSORS, SENSORS + 3)
TORQUE = 80
HIP_SPEED, KNEE_SPEED = 4.0, 6.0


class Worlds(Protocol):
    """The physics of a batch of walkers."""

    def step(self, rows: Array, actions: Array) -> Array:
        """Steps the walkers in `rows` with their actions, and returns their readings.

        A row of readings holds the unscaled sensors, then the hull's x and y, and whether it fell.
        """


WorldsFactory = Callable[[list[Course]], Worlds]


class NumbaWorlds:
    """Implements `Worlds` with the compiled physics of `mechanics`."""

    def __init__(
        self, courses: Sequence[Course], prepare: Callable[[Physics], None] | None = None
    ) -> None:
        """Assembles a walker on each course, and hands its physics to `prepare`, if given."""
        self._walkers = walkers = np.zeros(len(courses), WALKER)
        self._workspace = mechanics.make_workspace()
        mechanics.assemble(walkers)
        walkers["heights"], walkers["blocks"] = ground_arrays(courses)
        walkers["block_count"] = [len(course.blocks) for course in courses]
        walkers["bodies"]["force"][:, HULL] = [course.push for course in courses]
        self._physics: list[_NumbaPhysics] = []
        if prepare:
            self._physics = [_NumbaPhysics(walkers[row : row + 1]) for row in range(len(courses))]
            for physics in self._physics:
                prepare(physics)

    def step(self, rows: Array, actions: Array) -> Array:
        """Steps the walkers in `rows` under their disturbances; returns what `Worlds.step` does."""
        disturbed = [self._physics[row] for row in rows.tolist()] if self._physics else []
        _set_motors(self._walkers, rows, actions)
        for physics in disturbed:
            physics.before_step()
        mechanics.step(self._walkers, rows, *self._workspace)
        for physics in disturbed:
            physics.after_step()
        return _read_sensors(self._walkers, rows)


@numba.njit(cache=True)
def _set_motors(walkers: Array, rows: Array, actions: Array) -> None:
    """Sets the target speed and the torque limit of each walker's joints from its action."""
    for index, row in enumerate(rows):
        for number in range(JOINTS):
            joint, action = walkers[row].joints[number], actions[index, number]
            joint.motor_speed = (KNEE_SPEED if number % 2 else HIP_SPEED) * np.sign(action)
            joint.motor_torque = np.float32(TORQUE) * min(np.abs(action), np.float32(1))


@numba.njit(cache=True)
def _read_sensors(walkers: Array, rows: Array) -> Array:
    """Returns the readings of the walkers in `rows`, as `Worlds.step` describes them."""
    readings = np.empty((len(rows), FELL + 1))
    for index, row in enumerate(rows):
        bodies, joints, hull = walkers[row].bodies, walkers[row].joints, walkers[row].bodies[HULL]
        readings[index, 0], readings[index, 1] = hull.angle, hull.spin
        readings[index, 2], readings[index, 3] = hull.velocity.real, hull.velocity.imag
        for number, column in enumerate((4, 6, 9, 11)):
            upper, lower = bodies[joints[number].upper], bodies[number + 1]
            readings[index, column] = lower.angle - upper.angle - joints[number].rest_angle
            readings[index, column + 1] = lower.spin - upper.spin
        readings[index, 8], readings[index, 13] = bodies[2].is_on_ground, bodies[4].is_on_ground
        readings[index, X], readings[index, Y] = hull.origin.real, hull.origin.imag
        readings[index, FELL] = hull.has_touched
    return readings


class _NumbaPhysics(PlanarPhysics):
    """Lets disturbances read and change one walker of `NumbaWorlds`."""

    bodies = WALKER_BODIES

    def __init__(self, walker: Array) -> None:
        """Wraps `walker`, a view of one row in the array of all walkers."""
        super().__init__()
        self._walker, self._bodies = walker, walker["bodies"][0]

    def scale_motors(self, scale: Amount, only: Only) -> None:
        """Scales the selected joints' torque limits on each step."""
        torques = self._walker["joints"]["motor_torque"][0]

        def weaken(joint: int, factor: float) -> None:
            """Scales one joint's torque limit for the coming step."""
            torques[joint] = float(torques[joint]) * factor

        self._weaken_joints(scale, only, weaken)

    def _get_body(self, body: str) -> Array:
        """Returns the writable record of the body with this name."""
        return self._bodies[self.bodies.index(body)]  # type: ignore[no-any-return]

    def _add_force(self, body: str, force: complex) -> None:
        self._get_body(body)["force"] += np.complex64(force)

    def _add_velocity(self, body: str, velocity: complex) -> None:
        self._get_body(body)["velocity"] = complex(self._get_body(body)["velocity"]) + velocity

    def _frictions(self, part: str) -> list[float]:
        """Returns the friction of the ground or of a body, as a list of one."""
        if part == GROUND:
            return [float(self._walker["ground_friction"][0])]
        return [float(self._get_body(part)["friction"])]

    def _set_frictions(self, part: str, frictions: list[float]) -> None:
        if part == GROUND:
            self._walker["ground_friction"] = frictions
        else:
            self._get_body(part)["friction"] = frictions[0]

    def _mass(self, body: str) -> Mass:
        """Returns the body's mass, its centre, and its inertia about the body's origin."""
        record = self._get_body(body)
        mass, centre, inertia = record["mass"], record["local_centre"], record["inertia"]
        inertia = inertia + mass * (centre.real * centre.real + centre.imag * centre.imag)
        return Mass(float(mass), complex(centre), float(inertia))

    def _set_mass(self, body: str, mass: Mass) -> None:
        rounded = np.float32(mass.mass), np.complex64(mass.centre), np.float32(mass.inertia)
        mechanics.set_mass(self._bodies, self.bodies.index(body), *rounded)

    def _gravity(self) -> complex:
        return complex(self._walker["gravity"][0])

    def _set_gravity(self, gravity: complex) -> None:
        self._walker["gravity"] = gravity
