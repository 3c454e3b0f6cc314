"""The observations and actions of a driving policy, and the rule-based driver."""

import math

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model, Positive, Real
from policyfuzz_services.domain.spaces import Spaces, TensorSpec

FRAME, SPEED, ROUTE, VEHICLES = "frame", "speed", "route", "vehicles"
ROUTE_POINTS, NEAREST_VEHICLES = 20, 8

# Of the benchmark's car, in metres and radians.
_WHEELBASE, _FULL_LOCK = 2.85, math.radians(70)
_HOLDING_THROTTLE = 0.4


def _unbounded_tensor(name: str, *shape: int, dtype: str = "float32") -> TensorSpec:
    """Returns the spec of a tensor whose values have no bounds."""
    return TensorSpec(
        name=name, kind="box", dtype=dtype, shape=shape, low=[-math.inf], high=[math.inf]
    )


SPACES = Spaces(
    observations=[
        _unbounded_tensor(FRAME, 1, dtype="int64").replace(low=[0.0], high=[2.0**62]),
        _unbounded_tensor(ROUTE, ROUTE_POINTS, 2),
        _unbounded_tensor(SPEED, 1),
        _unbounded_tensor(VEHICLES, NEAREST_VEHICLES, 5),
    ],
    action=TensorSpec(
        name="action", kind="box", dtype="float32", shape=(3,), low=[-1, 0, 0], high=[1, 1, 1]
    ),
)


def require_driving(spaces: Spaces) -> None:
    """Raises `SetupError` unless the spaces are those of the CARLA benchmark."""
    if spaces != SPACES:
        raise SetupError(f"The policy drives in 'carla' only, and this environment has {spaces}.")


class Driver(Model):
    """A rule-based driver: pure pursuit of the route, slowing for bends and for traffic.

    The fields give its style, in metres and seconds.
    """

    cruise: Positive
    """The speed on a free, straight road."""
    cornering: Positive
    """The sideways acceleration that the driver accepts."""
    braking: Positive
    """The deceleration that the driver counts on."""
    gap: Positive
    """The distance from the car's centre to that of a vehicle that it stops for."""
    berth: Positive
    """How near to the route a vehicle's centre must come to be in the way."""
    foresight: Real
    """How far ahead in time the driver follows the motion of others."""

    def __call__(self, observation: Arrays) -> list[float]:
        """Returns the steering, throttle and brake for one observation."""
        route, speed = observation[ROUTE], float(observation[SPEED][0])
        legs = np.diff(route, axis=0, prepend=0)
        along = np.cumsum(np.linalg.norm(legs, axis=1))
        for_traffic = self._speed_for_traffic(route, along, observation[VEHICLES])
        wanted = min(self.cruise, self._speed_for_bends(legs[1:], along[1:-1]), for_traffic)
        push = (wanted - speed) / 2 + (_HOLDING_THROTTLE if wanted else -1)
        steering = _pure_pursuit_steering(route, along, speed)
        return [steering, min(max(push, 0), 1), min(max(-push, 0), 1)]

    def _speed_for_bends(self, legs: Array, along: Array) -> float:
        """Returns the highest speed from which the car can still slow down for every bend ahead."""
        turns = np.abs(np.diff(np.unwrap(np.arctan2(legs[:, 1], legs[:, 0]))))
        radii = np.linalg.norm(legs[1:], axis=1) / np.maximum(turns, 1e-6)
        return math.sqrt((self.cornering * radii + 2 * self.braking * along).min())

    def _speed_for_traffic(self, route: Array, along: Array, vehicles: Array) -> float:
        """Returns the highest speed from which the car can brake for every vehicle in its way."""
        ahead = vehicles[(vehicles[:, 4] > 0) & (vehicles[:, 0] > 0)]
        moments = np.linspace(0, self.foresight, 5)[:, None, None]
        places = ahead[:, :2] + moments * ahead[:, 2:4]
        near = np.linalg.norm(places[:, :, None] - route, axis=-1) < self.berth
        room = np.where(near.any(axis=0), along, np.inf).min(axis=1) - self.gap
        leaving = np.maximum(ahead[:, 2], 0)
        squares = np.maximum(leaving**2 + 2 * self.braking * room, 0)
        return math.sqrt(squares.min(initial=np.inf))


def _pure_pursuit_steering(route: Array, along: Array, speed: float) -> float:
    """Returns the steering, as a share of full lock, toward a point on the route some way ahead."""
    reach = 3 + 0.4 * speed
    x, y = (np.interp(reach, along, route[:, axis]) for axis in (0, 1))
    return math.atan2(2 * _WHEELBASE * y, x * x + y * y) / _FULL_LOCK
