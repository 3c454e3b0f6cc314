"""Actors with the kinematics of a bicycle, and their form on the wire."""

import importlib.metadata
import math
import struct
from dataclasses import dataclass

# 0.9.16 has one more type of sensor and of attribute, ahead of those used here.
_SHIFT = int(importlib.metadata.version("carla") != "0.9.15")
WORLD_STATE, COLLISION = 16 + _SHIFT, 0
_INTEGER, _TEXT = 1 + _SHIFT, 3 + _SHIFT
_LENGTH, _WIDTH, _WHEELBASE = 4.6, 1.9, 2.85

BOX = [[0.0, 0.0, 0.7], [_LENGTH / 2, _WIDTH / 2, 0.7], [0.0, 0.0, 0.0]]


def _blueprint(uid, name, wheels=None):
    attributes = [["role_name", _TEXT, "none", [], True, False]]
    if wheels:
        attributes.append(["number_of_wheels", _INTEGER, str(wheels), [], False, False])
    return [uid, name, name.replace(".", ","), attributes]


BLUEPRINTS = [
    _blueprint(1, "vehicle.lincoln.mkz_2017", 4),
    _blueprint(2, "vehicle.test.van", 4),
    _blueprint(3, "vehicle.test.coupe", 4),
    _blueprint(4, "vehicle.test.bicycle", 2),
    _blueprint(5, "sensor.other.collision"),
]


def token(stream, port):
    return struct.pack("<IHB17x", stream, port, 1)


@dataclass
class Actor:
    id: int
    description: list
    x: float = 0.0
    y: float = 0.0
    yaw: float = 0.0
    parent: int = 0
    token: bytes = b""
    speed: float = 0.0
    push: float = 0.0
    control: tuple = (0.0, 0.0, 0.0)
    """Throttle, steer and brake."""
    age: int = 0

    @property
    def kind(self):
        return self.description[1]

    @property
    def is_vehicle(self):
        return self.kind.startswith("vehicle.")

    @property
    def is_ego(self):
        return any(value == "hero" for _, _, value in self.description[2])

    def move(self, seconds, throttle_delay):
        throttle, steer, brake = self.control
        if self.age * seconds < throttle_delay:
            throttle = 0.0
        speed = max(0.0, self.speed + (8 * throttle - 10 * brake - 0.3 * self.speed) * seconds)
        self.push, self.speed = (speed - self.speed) / seconds, speed
        self.yaw += math.degrees(speed * seconds * math.tan(1.2 * steer) / _WHEELBASE)
        cos, sin = self._heading
        self.x += speed * seconds * cos
        self.y += speed * seconds * sin
        self.age += 1

    def touches(self, other):
        (cos, sin), x, y = self._heading, other.x - self.x, other.y - self.y
        near = abs(x * cos + y * sin) < _LENGTH and abs(y * cos - x * sin) < _WIDTH
        return near and other.is_vehicle and other is not self

    def record(self):
        return [self.id, self.parent, self.description, BOX, b"", self.token]

    def state(self):
        cos, sin = self._heading
        pose = (self.x, self.y, 0, 0, self.yaw, 0)
        velocity = (self.speed * cos, self.speed * sin, 0)
        acceleration = (self.push * cos, self.push * sin, 0)
        motion = struct.pack("<IB15f", self.id, 1, *pose, *velocity, 0, 0, 0, *acceleration)
        speed_limit = 30
        return motion + struct.pack("<3f7xf31x", *self.control, speed_limit)

    @property
    def _heading(self):
        return math.cos(math.radians(self.yaw)), math.sin(math.radians(self.yaw))
