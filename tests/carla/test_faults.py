"""A broken client or server is never the agent's crash, and leaves no actor behind."""

import importlib.metadata
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.exit_status import campaign_exit_status
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.environments.carla.servers import Server, named_servers
from policyfuzz_services.wiring.embedded import embedded_backends
from tests.carla.driving import drawn, drive, town
from tests.support.fork_server import ForkedProcess
from tests.support.waiting import until

pytestmark = [pytest.mark.carla, pytest.mark.slow]

# Only a step that never returns waits for it. A sound step takes a thousandth of it.
QUICK = {"step_timeout": 2, "horizon": 8}
# The preflight's episodes are 4.
SPEC = {"env": town(2, **QUICK), "strategy": "random", "tests": 4, "force": True}
SPEC |= {"validator": {"policy": "none"}}


@pytest.fixture
def campaigns(tmp_path, unconnected):
    """Embedded, and with no patience for lost servers."""
    with (
        embedded_backends(tmp_path, CodeAccess(), workers=1) as backends,
        closing(LocalCampaigns(replace(backends, patience=0, workers=2))) as service,
    ):
        yield service


def run(campaigns, **changes):
    started = campaigns.submit(CampaignSpec.model_validate(SPEC | changes))
    return list(campaigns.watch(started.id))[-1]


def test_an_abort_of_the_client_is_retried(local, stand_in):
    cases = drawn(local)
    stand_in.inject(abort=(5, 1))
    assert drive(local, cases, env=town(2, horizon=8)).steps.tolist() == [8]
    assert stand_in.report()["egos"] == 2


def test_a_client_that_misses_its_first_frames_still_connects(local, unconnected):
    drawn(local)
    # A client that has died leaves the world waiting for ticks, so no frame comes by itself.
    named_servers().all[0]._client.kill()
    unconnected.inject(lost_frames=3)
    assert drive(local, env=town(horizon=2)).steps.tolist() == [2]


def test_a_hang_that_recurs_is_an_error_and_the_campaign_goes_on(campaigns, stand_in):
    stand_in.inject(hang=(5, 2), spare_episodes=4)
    summary = run(campaigns, workers=1)
    assert (summary.status, summary.tests, summary.errors) == ("finished", 4, 1)
    assert summary.crashes == 3
    assert "gave no answer within 2 s" in " ".join(summary.remarks)
    assert campaign_exit_status(summary) == 3


def test_a_dead_clients_world_is_cleared_at_the_end(local, unconnected):
    cases = drawn(local)
    unconnected.inject(abort=(5, 2))
    results = drive(local, cases, env=town(2))
    assert results.outcomes[0] == Outcome.ERROR
    assert "died (signal 6" in results.errors[0]
    assert unconnected.report()["actors"]
    local.simulation.close()
    assert not unconnected.report()["synchronous"]


def test_a_killed_server_stops_the_campaign_until_it_is_back(campaigns, stand_in):
    stand_in.inject(die=(5, 1), spare_episodes=6)
    summary = run(campaigns, workers=1)
    stand_in.start()
    assert (summary.status, summary.tests, summary.errors) == ("failed", 2, 0)
    assert f"No CARLA server answers at {stand_in.address}" in " ".join(summary.remarks)
    assert campaign_exit_status(summary) == 3

    # As for a new process, which does not let a lost server rest first.
    named_servers().close()
    resumed = list(campaigns.watch(campaigns.resume(summary.id, Resources()).id))[-1]
    assert (resumed.status, resumed.tests, resumed.errors) == ("finished", 4, 0)


def test_a_server_that_restarts_is_connected_again(local, stand_in):
    def restart():
        stand_in.process.wait()
        stand_in.start()

    cases = drawn(local)
    stand_in.inject(die=(5, 1))
    (restarting := threading.Thread(target=restart, daemon=True)).start()
    results = drive(local, cases, env=town(2, **QUICK))
    restarting.join()
    assert results.steps.tolist() == [QUICK["horizon"]]


def test_servers_share_the_work_and_one_may_die(spare, campaigns, stand_in, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(locations.CARLA, f"{stand_in.address} {spare.address}")
        spare.inject(die=(5, 1), spare_episodes=2)
        summary = run(campaigns, tests=8)
        named_servers().close()
    assert spare.process.poll() is not None
    assert (summary.status, summary.tests, summary.errors) == ("finished", 8, 0)


def test_a_wrong_version_is_refused_before_the_world_is_asked_for(cli, unconnected):
    unconnected.inject(version="0.9.14")
    ran = cli("run", "--env", "carla", "--workers", 1, status=3)
    assert "is version 0.9.14, but the carla package is 0.9.1" in ran.stderr
    assert "worlds" not in unconnected.report()


def test_a_server_built_from_source_is_taken_for_the_release_that_is_stated(
    cli, unconnected, monkeypatch
):
    command = ("estimate", "--env=carla", "--workers=1", "--tests=1", "--horizon=2", "--force")
    unconnected.inject(version="9e1f0c2d-dirty")
    assert "set POLICYFUZZ_CARLA_RELEASE" in cli(*command, status=3).stderr
    monkeypatch.setenv("POLICYFUZZ_CARLA_RELEASE", "0.9.14")
    assert "is version 0.9.14, but" in cli(*command, status=3).stderr
    assert "worlds" not in unconnected.report()
    monkeypatch.setenv("POLICYFUZZ_CARLA_RELEASE", importlib.metadata.version("carla"))
    cli(*command)
    assert unconnected.report()["egos"]


def test_without_a_server_it_says_how_to_start_one(cli, spare, running_stand_in, tmp_path):
    spare.process.kill()
    ran = cli("run", "--env", "carla", "--workers", 1, "--carla", spare.address, status=3)
    assert f"No CARLA server answers at {spare.address}; start one with" in ran.stderr
    assert not list(tmp_path.iterdir())


def test_a_server_has_one_owner_on_a_machine(local, stand_in):
    drawn(local)
    with pytest.raises(ConflictError, match="Another policyfuzz process"):
        Server(stand_in.address).connect()


def test_the_readiness_check(stand_in):
    def readiness():
        module = "policyfuzz_services.simulation.environments.carla.client.ready"
        command = [sys.executable, "-m", module, stand_in.address]
        return subprocess.run(command, capture_output=True, check=False).returncode

    assert readiness() == 0
    stand_in.inject(version="0.9.14")
    assert readiness() == 1


def test_a_killed_campaign_leaves_the_server_empty_and_running_freely(unconnected, tmp_path):
    command = [sys.executable, "-m", "policyfuzz", "run", "--env=carla", "--workers=1"]
    with ForkedProcess([*command, "--strategy=random"], cwd=tmp_path) as process:
        until(lambda: unconnected.report()["actors"] or process.poll() is not None)
        process.kill()
    until(lambda: not unconnected.report()["synchronous"])
    assert unconnected.report()["egos"]
