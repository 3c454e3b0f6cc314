"""A ring road, with spawn points laid out so that each of the benchmark's routes is drivable."""

import functools
from pathlib import Path

import carla

from policyfuzz_services.simulation.environments.carla.scenes import ROUTES, SPAWN_POINTS

OPENDRIVE = Path(__file__).with_name("ring.xodr").read_text()
_STRAIGHT, _HALF_RING = 400, 525.66
# Near the least that `check` accepts, since every step of a test's episode is dear.
_ROUTE_LENGTH = 34


@functools.cache
def spawn_points():
    """Some coincide, so that a server's refusal of an NPC is an everyday event."""
    roads, places = carla.Map("ring", OPENDRIVE), {}

    def place(point, lane, along):
        if point not in places:
            places[point] = lane, along
            # Traffic in lane -1 follows the road's own direction.
            for target in ROUTES[ROUTES[:, 0] == point, 1]:
                place(target, lane, along - lane * _ROUTE_LENGTH)
            for start in ROUTES[ROUTES[:, 1] == point, 0]:
                place(start, lane, along + lane * _ROUTE_LENGTH)

    points = []
    for point in range(SPAWN_POINTS):
        place(point, 1 if point % 2 else -1, 41.0 * point)
        lane, along = places[point]
        half, s = divmod(along % (2 * _HALF_RING), _HALF_RING)
        bend, s = divmod(s, _STRAIGHT)
        pose = roads.get_waypoint_xodr(int(1 + 2 * half + bend), lane, s).transform
        points.append([[pose.location.x, pose.location.y, 0.3], [0.0, pose.rotation.yaw, 0.0]])
    return points
