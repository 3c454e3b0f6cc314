"""Questions to the road map, which needs no server."""

import itertools
import math
from collections import deque

import carla

from policyfuzz_services.simulation.environments.carla.route_commands import (
    FOLLOW_LANE,
    LEFT,
    RIGHT,
    STRAIGHT,
)

SPACING = 2.0
_TURN_DEGREES = 35.0


def plan(roads: carla.Map, start: carla.Location, target: carla.Location) -> list[list[float]]:
    """Returns the shortest way without a change of lane, or nothing if there is none.

    A row holds x, y, z, pitch, yaw, roll and the route command.
    """
    end = roads.get_waypoint(target)
    goal = end.transform
    waiting, seen = deque([[roads.get_waypoint(start)]]), set()
    while waiting:
        way = waiting.popleft()
        here = way[-1].transform
        aligned = abs(_turn(here, goal)) < 45
        if len(way) > 1 and aligned and here.location.distance(goal.location) <= SPACING:
            # It must not end in a junction, where a place has several lanes.
            return _with_commands([*way, end] if way[-1].is_junction else way)
        for step in way[-1].next(SPACING):
            if (place := (step.road_id, step.section_id, step.lane_id, int(step.s))) not in seen:
                seen.add(place)
                waiting.append([*way, step])
    return []


def corners_astray(roads: carla.Map, pose: carla.Transform, extent: carla.Vector3D) -> int:
    """Counts a vehicle's corners beyond the lines of its lane. A junction has no lines."""
    lane = roads.get_waypoint(pose.location)
    if lane.is_junction:
        return 0
    middle, right = lane.transform.location, lane.transform.get_right_vector()
    corners = [
        pose.transform(carla.Location(x * extent.x, y * extent.y, 0))
        for x, y in itertools.product((-1, 1), repeat=2)
    ]
    offsets = [(c.x - middle.x) * right.x + (c.y - middle.y) * right.y for c in corners]
    return sum(abs(offset) > lane.lane_width / 2 for offset in offsets)


def _with_commands(way: list[carla.Waypoint]) -> list[list[float]]:
    rows = []
    for in_junction, group in itertools.groupby(way, lambda waypoint: waypoint.is_junction):
        poses = [waypoint.transform for waypoint in group]
        turn = _turn(poses[0], poses[-1])
        # CARLA's axes are left-handed, so yaw grows to the right.
        choice = STRAIGHT if abs(turn) < _TURN_DEGREES else RIGHT if turn > 0 else LEFT
        for pose in poses:
            at, facing = pose.location, pose.rotation
            command = choice if in_junction else FOLLOW_LANE
            rows.append([at.x, at.y, at.z, facing.pitch, facing.yaw, facing.roll, command])
    return rows


def _turn(first: carla.Transform, second: carla.Transform) -> float:
    return math.remainder(second.rotation.yaw - first.rotation.yaw, 360)
