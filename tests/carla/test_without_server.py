"""What needs neither the carla package nor a server."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Outcome, Phase
from policyfuzz_services.domain.services import FuzzerSetup
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.fuzzer.case_factory import Mutation
from policyfuzz_services.fuzzer.registry import strategies
from policyfuzz_services.fuzzer.service import LocalSession
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.simulation.environments.carla import locations, scenes
from policyfuzz_services.simulation.environments.carla.environment import Carla
from policyfuzz_services.simulation.environments.carla.episode import CarlaArguments, Snapshot, Trip
from tests.fuzzer.scripted import case_factory_for, results, spec_for
from tests.support.services import rollout

POINTS = np.array([[4.0 * i, 0, i / 100, i] for i in range(scenes.SPAWN_POINTS)])
# Along the y axis, so that a mix-up of the ego's axes with the world's shows.
ROUTE = np.array([[0, y, 0, 0, 90, 0, 4 if y < 20 else 1] for y in range(0, 52, 2)], dtype=float)


def snapshot(frame, y=0.0, speed=0.0, npcs=(), astray=0, collision=None):
    ego = [0, y, 0, 0, 1, 0, 0, speed, 0, 0, 0.5, 0]
    report = {"frame": frame, "ego": ego, "npcs": npcs, "corners_astray": astray}
    return Snapshot.of(report | {"collision_frame": collision})


def trip(*sightings, horizon=200, **rules):
    tracked = Trip(ROUTE, np.array([0, 50, 0]), snapshot(100), horizon, CarlaArguments(**rules))
    for seen in sightings:
        tracked.advance(seen)
    return tracked


def test_a_mutation_moves_63_of_the_66_numbers_by_at_most_their_steps():
    rng = np.random.default_rng(0)
    parents = scenes.sample(POINTS, 300, rng)
    moves = np.abs(Mutation(scenes.INPUTS)(parents, rng) - parents)
    assert (moves[:, 3:] > 0).all()
    assert moves.max(axis=0) == pytest.approx([0, 0, 0, 0.15, 0.15, 5] + [0.1] * 60, rel=0.05)


def test_a_random_input_is_a_listed_route_with_npcs_on_other_spawn_points():
    assert (len(scenes.ROUTES), len(np.unique(scenes.ROUTES, axis=0))) == (102, 77)
    inputs = scenes.sample(POINTS, 200, np.random.default_rng(0))
    assert scenes.INPUTS.contains(inputs).all()
    assert set(inputs[:, 2]) == {0, 1, 2, 3}
    for row in inputs:
        assert row[:2].tolist() in scenes.ROUTES.tolist()
        assert row[3:6].tolist() == POINTS[int(row[0]), [0, 1, 3]].tolist()
        assert len(set(row[6::2]) & set(POINTS[:, 0])) == 30
        assert np.abs(row[6::2] - row[3]).min() >= 10


@pytest.mark.parametrize("strategy", strategies())
def test_every_strategy_searches_the_benchmarks_inputs_with_its_constants(strategy):
    pytest.importorskip("carla")
    info = Carla(EnvironmentSpec(name="carla")).info
    brief = {"first_steps": 2, "round_steps": 2, "examples": 20} if strategy == "gmodel" else {}
    spec = spec_for(strategy, brief, batch_size=10, initial_size=10)
    factory = case_factory_for(spec, scenes.INPUTS, functools.partial(scenes.sample, POINTS))
    session = LocalSession(FuzzerSetup(spec=spec, environment=info), factory, b"")
    states = np.random.default_rng(0).normal(size=(10, 40, info.state_size))
    for _ in range(4):
        proposals = session.ask(10)
        assert scenes.INPUTS.contains(proposals.cases.inputs).all()
        paths = states[: len(proposals)]
        session.tell(results(proposals, paths[:, 0, 0], states=paths, descriptors=paths[:, 0, :2]))
    assert set(proposals.phases) == {Phase.SEARCH}


def test_a_scene_takes_heights_from_the_nearest_point_and_drops_an_npc_beside_the_ego():
    row = np.array([10, 20, 2, 40.1, 0.1, 7, 41.9, 0.1, *[81.0, 0.2] * 29])
    scene = scenes.Scene.of(row, POINTS)
    assert (scene.weather, scene.ego) == ("HardRainNoon", [40.1, 0.1, 0.1, 7])
    assert scene.npcs == [None] + [[81, 0.2, 0.2, 20]] * 29
    row[3] = 60
    assert scenes.Scene.of(row, POINTS) is None


@pytest.mark.parametrize(
    ("seen", "rules", "reward"),
    [
        (snapshot(101, y=1, speed=3), {}, 1 + 0.6),
        (snapshot(101, y=30), {}, 10),
        (snapshot(101, y=-30), {}, -10),
        (snapshot(101, y=1, speed=3, astray=1), {}, 1 + 0.6 - 3),
        (snapshot(101, y=1, speed=3, astray=1), {"lane_invasion": False}, 1 + 0.6),
        (snapshot(101, y=46), {"arrival_bonus": 100}, 110),
        (snapshot(101, y=44), {"arrival_bonus": 100}, 10),
    ],
)
def test_the_reward(seen, rules, reward):
    assert trip(seen, **rules).step().rewards == pytest.approx([reward])


@pytest.mark.parametrize(
    ("seen", "outcome"),
    [
        (snapshot(101, y=45), Outcome.RUNNING),
        (snapshot(101, y=45.1), Outcome.PASS),
        (snapshot(103, y=45.1), Outcome.PASS),
        (snapshot(103, y=44), Outcome.CRASH),
        (snapshot(102, y=46, collision=101), Outcome.CRASH),
        (snapshot(101, collision=100), Outcome.INVALID),
    ],
)
def test_the_oracle(seen, outcome):
    assert trip(seen, horizon=3).outcome == outcome


def test_the_state_and_the_observation():
    npcs = [[-2, 32, 0, 4], [0, 300, 0, 0]]
    step = trip(snapshot(101, y=12), snapshot(102, y=22, speed=6, npcs=npcs)).step()
    motion = [0, 22, 0, 0, 1, 0, 0, 6, 0, 0, 0.5, 0]
    assert step.states[0] == pytest.approx([*motion, 1, 0, 50, 96 - 50, 96 + 10, 0.0025])
    seen = {name: batch[0] for name, batch in step.observations.items()}
    assert seen["route"] == pytest.approx(np.array([[2 * i, 0] for i in range(1, 21)]), abs=1e-6)
    assert seen["vehicles"][:3].tolist() == [[10, 2, 4, 0, 1], [278, 0, 0, 0, 1], [0] * 5]


def test_only_the_cautious_driver_brakes_for_a_car_that_is_about_to_cross():
    crossing = trip(snapshot(101, speed=9, npcs=[[8, 14, -6, 0]])).step().observations
    brakes = {}
    for name in ("carla-bold", "carla-cautious"):
        driver = Bundle.from_bytes(bundled_agents()[name].read_bytes()).description.driver
        brakes[name] = driver({key: batch[0] for key, batch in crossing.items()})[2]
    assert brakes["carla-bold"] == 0 < brakes["carla-cautious"]


def test_a_driver_is_refused_in_another_environment(local):
    with pytest.raises(SetupError, match="drives in 'carla' only"):
        rollout(local, "mountain-car", local.bundled("carla-bold"), Cases.of([[-0.5, 0]]))


def test_servers_are_named_once_each(monkeypatch):
    monkeypatch.setenv(locations.CARLA, "a:2000, b:2000 a:02000")
    assert locations.carla_servers() == ("a:2000", "b:2000")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--agent", "pcla:../../x"], "none of PCLA's Roach and CaRL agents"),
        (["--agent", "carla-bold", "--range", "start=1:2"], "takes no 'inputs'"),
        (["--carla", "a:1", "--server", "b:1"], "its operator names; leave out --carla"),
    ],
)
def test_a_wrong_option_is_refused_before_any_connection(cli, options, complaint):
    assert complaint in cli("run", "--env", "carla", "--workers", 1, *options, status=2).stderr


@pytest.mark.parametrize("answer", ["", "no\n"])
def test_pcla_is_fetched_only_once_its_licences_are_accepted(tmp_path, answer):
    script = Path(__file__).parents[2] / "scripts" / "fetch_pcla.sh"
    ran = subprocess.run(
        ["bash", script, tmp_path / "pcla", sys.executable],
        input=answer,
        capture_output=True,
        text=True,
        env=os.environ | {"PCLA_REPOSITORY": str(tmp_path / "nowhere")},
    )
    assert (ran.returncode, ran.stderr.strip()) == (2, "Nothing was fetched.")
    assert "Apache-2.0" in ran.stdout and "Civil-A" in ran.stdout
    assert not list(tmp_path.iterdir())


# Stands for every Python of the script: it notes its arguments, and makes environments of itself.
RECORDING_PYTHON = """#!/bin/sh
echo "$HOME $*" >> "$CALLS"
case "$*" in
  *importlib*) echo 0.9.77 ;;
  "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
  *download_assets*) sleep 0.1; head -c "$RASTER_BYTES" /dev/zero > pcla_agents/carl/Town01.h5 ;;
esac
"""


@pytest.mark.parametrize(("raster_bytes", "status"), [(4_096, 0), (0, 3)])
def test_pcla_gets_our_client_and_a_home_and_a_failed_download_is_noticed(
    tmp_path, raster_bytes, status
):
    (agents := tmp_path / "pcla" / "pcla_agents" / "carl").mkdir(parents=True)
    (agents / "requirements.txt").write_text("carla==0.9.15\ncarla-extras==1\n")
    (tmp_path / "pcla" / "PCLA.py").touch()
    (python := tmp_path / "python").write_text(RECORDING_PYTHON)
    python.chmod(0o755)
    variables = {"CALLS": tmp_path / "calls", "HOME": tmp_path / "none", "TMPDIR": tmp_path}
    ran = subprocess.run(
        [
            "bash",
            Path(__file__).parents[2] / "scripts" / "fetch_pcla.sh",
            tmp_path / "pcla",
            python,
        ],
        input=b"yes\n",
        env=os.environ | variables | {"RASTER_BYTES": str(raster_bytes)},
    )
    assert ran.returncode == status
    calls = (tmp_path / "calls").read_text()
    assert "carla==0.9.77" in calls
    assert (tmp_path / "pcla" / ".venv" / "wanted.txt").read_text() == "carla-extras==1\n"
    assert Path(calls.splitlines()[-1].split()[0]).is_dir()
