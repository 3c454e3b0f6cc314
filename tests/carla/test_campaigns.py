"""Whole campaigns and commands. Their figures say nothing about CARLA."""

import json

import pytest
from PIL import Image

from policyfuzz.campaign import Campaign
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec
from policyfuzz_services.simulation.environments.carla import locations
from tests.carla.driving import drawn, town
from tests.support.stack import Stack

pytestmark = [pytest.mark.carla, pytest.mark.slow]


def test_the_car_drives_a_mutant_of_an_initial_case(local, stand_in):
    # The preflight does not involve the strategy, and would add more episodes than the campaign.
    settings = {"strategy": "mdpfuzz", "initial_size": 1, "force": True}
    summary = local.run(env=town(1), tests=3, validator={"policy": "none"}, **settings)
    assert (summary.status, summary.tests, summary.errors) == ("finished", 3, 0)
    tests = Campaign(local.root / summary.id).tests().to_pylist()
    assert (tests[-1]["phase"], tests[-1]["outcome"]) == ("search", "pass")


class RoutedStack(Stack):
    """As in the compose file, only a route leads to the simulation service that has CARLA."""

    def start(self, name):
        route = f"--route=carla={self.addresses['simulation']}"
        super().start(name, route, f"--simulation={self.addresses['metrics']}")


def test_the_separate_services_validate_roach_with_carl(cli, unconnected, checkout, tmp_path):

    (tmp_path / "campaign.json").write_text(json.dumps({"env": town(2, horizon=100)}))
    with RoutedStack(tmp_path / "store", workers=1) as stack:
        ran = cli(
            *("run", "campaign.json", "--server", stack.server, "--tests", 2, "--force", "--json"),
            *("--agent", "pcla:carl_roach_0", "--validator", "pcla:carl_carlv11", "--workers", 2),
            "--strategy=random",
        )
        stack.processes["simulation"].terminate()
        stack.processes["simulation"].wait()
    assert (ran.json["tests"], ran.json["crashes"], ran.json["valid"]) == (2, 2, 2)
    begun = {(b["agent"], b["sampling"], b["pid"]) for b in checkout.noted("begin")}
    assert sorted(b[:2] for b in begun) == [("carl_carlv11", "mean"), ("carl_roach_0", "roach")]
    assert not unconnected.report()["synchronous"]


def test_replay_counts_the_crashes_that_recur(cli, unconnected, tmp_path, monkeypatch):
    (tmp_path / "campaign.json").write_text(json.dumps({"env": town(1)}))
    monkeypatch.delenv(locations.CARLA)
    here = ("--carla", unconnected.address, "--workers", 1)
    unconnected.inject(collide=(9, 2), spare_episodes=4)
    run = ("run", "campaign.json", "--tests", 2, "--validator=none", "--out=c", "--json")
    assert cli(*run, *here).json["crashes"] == 2

    unconnected.inject(collide=(9, 1))
    assert "1 of 2 crashes recurred" in cli("replay", "c", "--all", *here).stdout
    cli("replay", "c", "--video", "crash.gif", *here)
    with Image.open(tmp_path / "crash.gif") as film:
        assert film.n_frames > 5
    monkeypatch.setenv(locations.CARLA, unconnected.address)


def test_a_server_without_a_port_is_refused(cli, stand_in):
    ran = cli("run", "--env=carla", "--workers=1", "--carla=localhost", status=2)
    assert "should be HOST:PORT, such as 127.0.0.1:2000" in ran.stderr


def findings(cli, tmp_path, status):
    (tmp_path / "campaign.json").write_text(json.dumps({"env": town(1)}))
    ran = cli("check", "campaign.json", "--workers", 1, "--json", status=status)
    return {f["name"].split(" ", 1)[1]: f["passed"] for f in ran.json["findings"]}


def test_check_passes_each_item(cli, unconnected, tmp_path):
    items = "version, spawn points, route lengths, forced collision, spaces, agreement, baseline"
    expected = dict.fromkeys([*items.split(", "), "leftover actors"], True)
    assert findings(cli, tmp_path, status=0) == expected


@pytest.mark.parametrize(
    ("fault", "item"),
    [
        ({"version": "0.9.14"}, "connection"),
        ({"spawn_points": 200}, "spawn points"),
        ({"renumbered": True}, "route lengths"),
        ({"deaf": True}, "forced collision"),
    ],
)
def test_check_fails_the_item_that_is_wrong(cli, unconnected, tmp_path, fault, item):
    unconnected.inject(**fault)
    passed_by_item = findings(cli, tmp_path, status=3)
    assert [name for name, passed in passed_by_item.items() if not passed] == [item]


def test_check_notices_disagreement(local, unconnected):
    spec = CampaignSpec.model_validate({"env": town(), "validator": {"policy": "none"}})
    unconnected.inject(collide=(9, 2), spare_episodes=1)
    failed = [f.name for f in local.campaigns.check(spec) if not f.passed]
    assert failed == ["replay agreement"]
    # The forced collision and two runs of four cases: waiting for the server repeats none.
    assert unconnected.report()["egos"] == 9


def test_check_notices_leftovers_and_says_when_a_new_client_has_hidden_them(local, unconnected):
    env = EnvironmentSpec.model_validate(town())
    local.simulation.examine(env)
    drawn(local)
    unconnected.litter()
    (finding,) = local.simulation.examine(env, afterwards=True)
    assert not finding.passed
    assert "vehicle.test.van" in finding.detail

    local.simulation.close()
    (finding,) = local.simulation.examine(env, afterwards=True)
    assert finding.caution
    assert "unknown" in finding.detail
