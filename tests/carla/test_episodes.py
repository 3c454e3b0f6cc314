"""Single episodes, with the real client against the stand-in."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.carla.driving import drawn, drive, town

pytestmark = [pytest.mark.carla, pytest.mark.slow]


def test_an_episode_in_full_traffic(local, stand_in):
    cases = drawn(local)
    cases.inputs[0, 2] = 2
    # As on a real server, where a car ignores the throttle for its first two seconds.
    stand_in.inject(throttle_delay=2)
    results = drive(local, cases, "carla-cautious", town(30), trajectories="all", descriptors=True)
    report, states = stand_in.report(), results.trajectories.states
    assert results.passed.all()
    assert results.extras["distance_left"] < 5
    assert report["synchronous"] and report["green"] and report["rain"] > 50
    npcs = report["spawned"][2:]
    assert 20 < len(npcs) == results.extras["npcs"]
    assert len(set(npcs)) == 3 and "vehicle.test.bicycle" not in npcs
    assert states[0, :2] == pytest.approx(cases.inputs[0, 3:5])
    speeds = np.linalg.norm(states[1:, 6:9], axis=1)
    steering = results.trajectories.actions[1:, 0]
    assert results.descriptors[0] == pytest.approx([speeds.mean(), steering.std()])


def test_the_seed_of_a_case_chooses_the_npcs_models(local, stand_in):
    def models(seed):
        stand_in.inject()
        drive(local, replace(drawn(local), env_seeds=np.array([seed])), env=town(12, horizon=1))
        return stand_in.report()["spawned"]

    assert models(1) == models(1) != models(2)


def test_the_traffic_manager_drives_an_npc_out_of_the_way(local, stand_in):
    cases = drawn(local)
    x, y, yaw = cases.inputs[0, 3:6]
    cases.inputs[0, 6:8] = x + 12 * np.cos(np.radians(yaw)), y + 12 * np.sin(np.radians(yaw))
    results = drive(local, cases, env=town(1), trajectories="all")
    assert results.trajectories.states[0, -1] > 0
    assert results.passed.all()


def test_no_arrival_is_a_crash(local, stand_in):
    results = drive(local, env=town(horizon=10))
    assert (results.outcomes[0], results.steps[0]) == (Outcome.CRASH, 10)
    assert np.isnan(results.extras["collision_step"])


def test_a_late_collision_counts_by_its_own_frame(local, stand_in):
    steps_to_arrive = int(drive(local).steps[0])
    for step in (3, steps_to_arrive):
        stand_in.inject(collide_late=(step, 1))
        results = drive(local)
        assert (results.outcomes[0], results.extras["collision_step"][0]) == (Outcome.CRASH, step)
    stand_in.inject(collide=(steps_to_arrive + 1, 1))
    assert drive(local).passed.all()


@pytest.mark.parametrize("fault", ["collide", "collide_late"])
def test_a_collision_while_settling_is_invalid(local, stand_in, fault):
    stand_in.inject(**{fault: (0, 1)})
    assert drive(local).outcomes[0] == Outcome.INVALID


@pytest.mark.parametrize(("refusals", "steps"), [(1, 3), (2, 0)])
def test_a_refused_ego_is_tried_once_more(local, stand_in, refusals, steps):
    stand_in.inject(refuse_ego=refusals)
    results = drive(local, drawn(local, 2), env=town(horizon=3), descriptors=True)
    assert results.steps.tolist() == [steps, 3]
    assert (results.outcomes == Outcome.INVALID).tolist() == [steps == 0, False]


def test_a_stopped_episode_leaves_nothing(local, stand_in):
    stop_all = {"pause_step": 4, "judge": lambda prefixes: np.ones(len(prefixes), dtype=bool)}
    results = drive(local, env=town(5), **stop_all)
    assert (results.outcomes[0], results.steps[0]) == (Outcome.STOPPED, 4)


def test_reloading_gives_each_episode_a_new_world(local, stand_in):
    cases = drawn(local, 3)
    stand_in.inject()
    results = drive(local, cases, env=town(arguments={"reload": True}, horizon=2))
    assert results.complete.all()
    assert stand_in.report()["loads"] >= 2


def test_an_address_is_no_argument(local, stand_in):
    env = EnvironmentSpec.model_validate(town(arguments={"address": stand_in.address}))
    with pytest.raises(SetupError, match="unknown key 'address'"):
        local.simulation.describe(env)


@pytest.mark.parametrize(("target", "command"), [((70, 2), 3), ((42, -30), 1), ((38, 30), 2)])
def test_a_route_takes_the_right_way_through_a_junction(target, command):
    carla = pytest.importorskip("carla")
    from policyfuzz_services.simulation.environments.carla.client.program import (
        count_corners_astray,
        plan_route,
    )

    roads = carla.Map("crossing", Path(__file__).with_name("crossing.xodr").read_text())
    start, end = carla.Location(5, 2, 0), carla.Location(*target, 0)
    route = np.array(plan_route(roads, start, end))
    assert np.hypot(*(route[-1, :2] - target)) <= 2
    assert set(route[:, 6]) == {4, command}
    assert plan_route(roads, end, start) == []
    poses = [carla.Transform(carla.Location(10, y, 0)) for y in (2, 3.5)]
    assert [count_corners_astray(roads, pose, carla.Vector3D(2, 1, 1)) for pose in poses] == [
        0,
        2,
    ]


def test_planning_again_between_the_poses_that_agents_get_makes_no_detour(third_party):
    carla = pytest.importorskip("carla")
    from policyfuzz_services.simulation.environments.carla.client.program import plan_route
    from policyfuzz_services.simulation.environments.carla.episode import poses_outside_junctions

    def lane(waypoint):
        return waypoint.road_id, waypoint.lane_id

    def has_detour(poses):
        """Whether a pose's lane on the map fails to lead to the next one's within 40 m."""
        waypoints = [roads.get_waypoint(carla.Location(*pose[:3])) for pose in poses]
        return any(
            lane(following)
            not in {
                lane(waypoint) for metres in range(1, 40) for waypoint in [here, *here.next(metres)]
            }
            for here, following in itertools.pairwise(waypoints)
        )

    roads = carla.Map("Town01", (third_party.parent / "maps" / "Town01.xodr").read_text())
    starts = [waypoint for waypoint in roads.generate_waypoints(40) if not waypoint.is_junction]
    ends = [
        (waypoint, end) for waypoint in starts for end in waypoint.next(60) if not end.is_junction
    ]
    routes = [
        np.array(plan_route(roads, *(waypoint.transform.location for waypoint in pair)))
        for pair in ends
    ]
    assert sum(map(has_detour, routes)) > 20
    assert not any(has_detour(poses_outside_junctions(route)) for route in routes)
