"""The stack in real containers; `make test-compose` runs this. The tests share it, in order."""

import json
import re
import subprocess
import urllib.error
import urllib.request

import pytest

from policyfuzz import Server
from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.limits import MIB
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES
from tests.deployment.containers import Containers, docker, inspect, measured
from tests.deployment.scenarios import (
    BRIEF,
    LEVEL_MEGABYTES,
    SEARCH,
    Endless,
    assert_as_embedded,
    assert_own_environments_run,
    run_clients,
)
from tests.support.waiting import until


@pytest.fixture(scope="module")
def stack():
    containers = Containers()
    try:
        containers.up("--build", "--wait")
        yield containers
    finally:
        print(containers.compose("logs", "--tail=40"))
        containers.compose("down", "--volumes")


@pytest.fixture
def server(stack, monkeypatch):
    monkeypatch.setenv("POLICYFUZZ_TOKEN", stack.token)
    with Server(stack.server) as connected:
        yield connected


def episodes(container, env="mountain-car"):
    return measured(container, "policyfuzz_episodes_total", env=env)


def log(container):
    return docker("logs", container, stderr=subprocess.STDOUT)


def fuzzer_of(stack, campaign):
    (holder,) = until(lambda: [c for c in stack.of("fuzzer") if f"'{campaign}' Started" in log(c)])
    return holder


def wait_for_checkpoint(stack):
    (metrics,) = stack.of("metrics")
    before = measured(metrics, "policyfuzz_tests_total")
    until(lambda: measured(metrics, "policyfuzz_tests_total") > before)


def test_containers_are_healthy_unprivileged_and_closed_but_for_two_ports(stack):
    published = []
    for service in (*DEFAULT_ADDRESSES, "dashboard"):
        assert len(stack.of(service)) == stack.replicas.get(service, 1)
        for container in stack.of(service):
            details = inspect(container)
            assert details["State"]["Health"]["Status"] == "healthy"
            assert details["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
            assert docker("exec", container, "id", "-u").strip() != "0"
            ports = [
                port
                for ports in details["NetworkSettings"]["Ports"].values()
                for port in ports or ()
            ]
            published += [(service, f"{port['HostIp']}:{port['HostPort']}") for port in ports]
    assert published == [("campaign", stack.server), ("dashboard", stack.dashboard)]
    assert "nvidia" not in stack.compose("exec", "-T", "agent", "pip", "list")
    with Server(stack.server) as stranger, pytest.raises(SetupError, match="token"):
        stranger.summaries()


def test_a_walker_campaign_with_an_uploaded_agent_gives_the_embedded_digest(
    stack, server, tmp_path
):
    # Another description gives another hash, so no container has this policy.
    bundle = Bundle.from_bytes(bundled_agents()["bipedal-walker-sac"].read_bytes())
    own = Bundle(
        bundle.description.replace(provenance={"from": "a user"}), bundle.graph, bundle.arrays
    )
    (agent := tmp_path / "own.safetensors").write_bytes(own.to_bytes())
    options = {"env": "bipedal-walker", "agent": agent, "batch_size": 8, "force": True}
    summary = server.watch(server.submit(name="walker", tests=32, **options).id)
    assert (summary.status, summary.tests, summary.errors) == ("finished", 32, 0)
    assert all(episodes(container, "bipedal-walker") for container in stack.of("simulation"))
    assert_as_embedded(server, "walker", tmp_path, **options)


def test_the_dashboard_asks_for_the_token_and_shows_that_campaign(stack):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(f"http://{stack.dashboard}")
    direct.addheaders = [("Authorization", f"Bearer {stack.token}")]
    due = {"test/3/walker": f"walker --server {stack.server} 3", "plot/map/walker": "obstacle_"}
    for path, words in due.items():
        assert words in direct.open(f"http://{stack.dashboard}/{path}").read().decode()


def test_an_operators_own_environments_run_and_are_triaged(stack, server, cli, tmp_path):
    assert_own_environments_run(server, tmp_path)
    where = f"--server={stack.server}"
    found = cli("triage", "Steeper", "--cases=20", where, "--json").json
    assert found["modes"]
    assert cli("replay", "Steep-v0", "--video=crash.mp4", where, "--json").json["identical"]
    assert (tmp_path / "crash.mp4").stat().st_size


def test_campaigns_spread_over_fuzzers_and_onto_an_added_simulation_replica(
    stack, server, tmp_path
):
    campaign = Endless(server, "spread")
    home = fuzzer_of(stack, "spread")
    # gRPC begins its round anywhere after each new connection, so a neighbour can share a replica.
    for attempt in range(12):
        name = f"neighbour-{attempt}"
        assert server.watch(server.submit(name=name, **BRIEF).id).status == "finished"
        if fuzzer_of(stack, name) != home:
            break
    assert fuzzer_of(stack, name) != home
    assert_as_embedded(server, name, tmp_path, **BRIEF)

    old = {container: episodes(container) for container in stack.of("simulation")}
    stack.replicas["simulation"] = 3
    stack.up("--wait", "--no-recreate")
    (added,) = set(stack.of("simulation")) - set(old)
    until(lambda: episodes(added))
    assert all(episodes(container) > before for container, before in old.items())
    stack.replicas["simulation"] = 2
    stack.up("--no-recreate")
    campaign.goes_on()
    campaign.cancel()
    assert_as_embedded(server, "spread", tmp_path, **SEARCH)


def test_killing_each_container_in_mid_campaign_changes_no_test(stack, server, tmp_path):
    campaign = Endless(server, "killed")
    wait_for_checkpoint(stack)
    victims = [fuzzer_of(stack, "killed")]
    victims += [stack.of(service)[0] for service in DEFAULT_ADDRESSES if service != "fuzzer"]
    for container in victims:
        assert campaign.latest.active
        docker("kill", container)
        assert docker("wait", container).strip() == "137"
        servings = log(container).count("Serving")
        docker("start", container)
        until(lambda: log(container).count("Serving") > servings)  # noqa: B023
        campaign.goes_on()
    assert any("'killed' Restored" in log(other) for other in stack.of("fuzzer"))
    campaign.cancel()
    assert_as_embedded(server, "killed", tmp_path, **SEARCH)


def test_stopping_the_stack_drains_and_starting_it_carries_on(stack, server, tmp_path):
    campaign = Endless(server, "drained")
    campaign.goes_on()
    seen = campaign.latest.tests
    stack.compose("stop")
    containers = [container for service in DEFAULT_ADDRESSES for container in stack.of(service)]
    assert {inspect(container)["State"]["ExitCode"] for container in containers} == {0}
    stack.compose("start")
    campaign.goes_on()
    campaign.cancel()
    starts = re.findall(r"'drained' Running from test (\d+)", log(*stack.of("campaign")))
    assert int(starts[-1]) >= seen
    assert_as_embedded(server, "drained", tmp_path, **SEARCH)


def test_eight_clients_all_finish_and_memory_levels_off(stack, server):
    def megabytes():
        sizes = {}
        for service in DEFAULT_ADDRESSES:
            for replica, container in enumerate(stack.of(service)):
                _, *processes = docker("top", container, "-o", "pid,rss,args").splitlines()
                own = [int(line.split()[1]) for line in processes if "probe" not in line]
                sizes[f"{service}-{replica}"] = 1024 * sum(own) // MIB
        return sizes

    run_clients(stack.server, rounds=3)
    warm = megabytes()
    run_clients(stack.server, rounds=4)
    later = megabytes()
    print(f"MiB after 24 campaigns: {warm}\nMiB after 56 campaigns: {later}")
    assert all(later[name] - warm[name] < LEVEL_MEGABYTES for name in warm)


def test_a_full_disk_stops_the_campaign_and_leaves_a_directory_that_opens(stack, server, tmp_path):
    stack.compose("down", "--volumes")
    small = {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "size=24m,uid=10001"}}
    (override := tmp_path / "small.json").write_text(json.dumps({"volumes": {"campaigns": small}}))
    stack.compose("--file=compose.yaml", f"--file={override}", "up", "--detach", "--wait")
    failed = server.watch(server.submit(name="full", tests=10**9, **SEARCH).id)
    assert failed.status == "failed"
    assert re.search("Cannot write .*No space left on device", failed.remarks[-1])
    assert len(server.download("full", tmp_path / "copy").tests()) == failed.tests > 0
