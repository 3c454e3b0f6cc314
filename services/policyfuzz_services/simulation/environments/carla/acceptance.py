"""The checks that `policyfuzz check` makes of each server, before and after agents drive."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import InfrastructureError
from policyfuzz_services.domain.notices.environments import ACTORS_UNCHECKED
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.simulation.environments.carla import scenes
from policyfuzz_services.simulation.environments.carla.episode import CarlaArguments, Episode
from policyfuzz_services.simulation.environments.carla.servers import CALL_SECONDS, Server, Servers

# The study kept routes of 40 to 70 m; its planner cuts the ends a little differently.
_SHORTEST, _LONGEST = 30.0, 80.0
_OBSTACLE_WAYPOINT = 6
_RAMMING = np.array([[0.0, 0.7, 0.0]], dtype=np.float32)
_RAMMING_STEPS = 200


def examine(servers: Servers, afterwards: bool) -> list[Finding]:
    """Checks each CARLA server's fitness before agents drive, or its leftovers `afterwards`."""
    findings: list[Finding] = []
    check = _check_leftover_actors if afterwards else _check_before_driving
    for server in servers.all:
        servers.take_this(server)
        try:
            # One by one, to keep those from before a failure.
            findings.extend(check(server))
        except InfrastructureError as error:
            findings.append(_finding(server, "connection", False, str(error)))
        finally:
            servers.give_back(server)
    return findings


def check_spawn_points(server: Server) -> Finding:
    """Returns a finding on whether the server's town has all the routes' spawn points."""
    count = len(server.spawn_points)
    passed = count >= scenes.SPAWN_POINTS
    detail = f"Town01 at {server.address} has {count} spawn points"
    advice = f", but the routes need {scenes.SPAWN_POINTS}; use the town of CARLA 0.9.15."
    return _finding(server, "spawn points", passed, detail + ("." if passed else advice))


def _check_before_driving(server: Server) -> Iterator[Finding]:
    """Yields findings on a server's version, spawn points, routes and collision sensor."""
    server.connect()
    server.loads = 0
    yield _finding(server, "version", True, f"Server and client are both {server.version}.")
    yield (points := check_spawn_points(server))
    if points.passed:
        routes = {
            (start, target): np.array(server.call("route", start=start, target=target))
            for start, target in np.unique(scenes.ROUTES, axis=0).tolist()
        }
        yield (lengths := _check_route_lengths(server, routes))
        if lengths.passed:
            yield _check_collision_sensor(server, routes)


def _check_route_lengths(server: Server, routes: dict[tuple[int, int], Array]) -> Finding:
    """Returns a finding on whether all the planned routes are about as long as the study's."""
    lengths = {
        ends: np.hypot(*np.diff(route[:, :2], axis=0).T).sum() if len(route) else np.inf
        for ends, route in routes.items()
    }
    odd = [ends for ends, length in lengths.items() if not _SHORTEST <= length <= _LONGEST]
    span = f"{min(lengths.values()):.0f} to {max(lengths.values()):.0f} m"
    detail = f"The {len(routes)} routes are {span} long."
    if odd:
        detail = (
            f"{len(odd)} of {len(routes)} routes are not {_SHORTEST:g} to {_LONGEST:g} m long, "
            f"first {odd[0][0]}>{odd[0][1]} with {lengths[odd[0]]:.0f} m; the spawn points are "
            "probably not numbered as in CARLA 0.9.15."
        )
    return _finding(server, "route lengths", not odd, detail)


def _check_collision_sensor(server: Server, routes: dict[tuple[int, int], Array]) -> Finding:
    """Drives into a parked car, and returns a finding on whether the collision was reported."""

    def bend(ends: tuple[int, int]) -> float:
        """Returns how many degrees a route turns before the place of the parked car."""
        yaws = routes[ends][: _OBSTACLE_WAYPOINT + 1, 4]
        return float(np.ptp(np.unwrap(yaws, period=360)))

    start, target = min(routes, key=bend)
    ego = server.spawn_points[start].tolist()
    x, y, *_ = routes[start, target][_OBSTACLE_WAYPOINT].tolist()
    scene = scenes.Scene(
        start=start, target=target, weather=scenes.WEATHERS[0], ego=ego, npcs=[[x, y, *ego[2:]]]
    )
    with closing(Episode(server, CarlaArguments(), _RAMMING_STEPS, CALL_SECONDS)) as episode:
        episode.begin(scene, seed=0, moving=False)
        step = episode.first
        while not step.outcomes.any():
            step = episode.step(np.arange(1), _RAMMING)
        (reported,) = episode.extras()["collision_step"]
    detail = f"Driving into a parked car was reported at step {reported:.0f}."
    if not (passed := bool(reported > 0)):
        detail = (
            "Driving into a parked car was not reported as a collision; check that the server's "
            "streaming port, one above its own, can be reached."
        )
    return _finding(server, "forced collision", passed, detail)


def _check_leftover_actors(server: Server) -> Iterator[Finding]:
    """Yields a finding on whether any vehicle or sensor is left on the server."""
    server.connect()
    finding = _finding(server, "leftover actors", True, "No vehicle or sensor is left.")
    if actors := server.call("list_actors"):
        detail = (
            f"{len(actors)} actors are left, first a {actors[0]}; "
            "make sure that no other client uses this server."
        )
        finding = finding.replace(passed=False, detail=detail)
    elif server.loads:
        finding = Finding.of(finding.name, ACTORS_UNCHECKED())
    yield finding


def _finding(server: Server, item: str, passed: bool, detail: str) -> Finding:
    """Builds an infrastructure finding about one item of one server."""
    name = f"{server.address} {item}"
    return Finding(name=name, passed=passed, detail=detail, infrastructure=True)
