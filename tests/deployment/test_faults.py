"""Services that die, freeze, drain and run out of disk, as plain processes."""

import re
import signal

import psutil
import pytest

from policyfuzz import Campaign, Server
from policyfuzz_services.domain.errors import InfrastructureError
from tests.deployment.scenarios import BRIEF, SEARCH, Endless, assert_as_embedded
from tests.support.stack import Stack
from tests.support.waiting import until

pytestmark = pytest.mark.slow

DOUBLED = ("simulation", "agent", "fuzzer")
with_replicas = pytest.mark.parametrize("stack", [DOUBLED], indirect=True, ids=["replicas"])


@pytest.fixture
def stack(request, tmp_path):
    """A stack for one test to break. With replicas, the agent service has work to lose."""
    doubled = getattr(request, "param", ())
    environment = {"POLICYFUZZ_POLICIES": "agent" if doubled else "worker"}
    with Stack(tmp_path / "store", workers=1, doubled=doubled, environment=environment) as running:
        yield running


@pytest.fixture
def server(stack):
    with Server(stack.server) as connected:
        yield connected


def busy(stack, service):
    """Returns a replica that has a call open."""
    replicas = stack.replicas(service)
    return until(lambda: [r for r in replicas if stack.measured(r, "policyfuzz_open_calls")])[0]


def checkpointed(stack, campaign):
    return Campaign(stack.folder / "campaigns" / campaign).summary


def starts(stack, campaign):
    """The test from which each attempt at the campaign went on."""
    line = rf"campaign='{campaign}' Running from test (\d+)"
    return [int(test) for test in re.findall(line, stack.log("campaign"))]


@with_replicas
def test_killing_each_service_changes_no_test(stack, server, tmp_path):
    campaign = Endless(server, "killed")
    until(lambda: checkpointed(stack, "killed").tests)
    for service in DOUBLED:
        stack.kill(name := busy(stack, service))
        campaign.goes_on()
        stack.start(name)
    for name in stack.addresses:
        stack.wait_for(name)
    for name in ("validation", "metrics", "campaign"):
        stack.kill(name)
        before = checkpointed(stack, "killed").tests
        stack.restart(name)
        campaign.goes_on()
        until(lambda: checkpointed(stack, "killed").tests > before)  # noqa: B023
    campaign.cancel()

    first, *later = starts(stack, "killed")
    assert first == 0 < min(later)
    assert len(later) >= len(["fuzzer", "metrics", "campaign"])
    for name in stack.replicas("fuzzer"):
        assert "campaign='killed'" in stack.log(name)
    assert_as_embedded(server, "killed", tmp_path, **SEARCH)


@with_replicas
def test_frozen_replicas_are_left_behind(stack, server, tmp_path):
    campaign = Endless(server, "frozen")
    until(lambda: checkpointed(stack, "frozen").tests)
    frozen = [stack.processes[busy(stack, service)] for service in DOUBLED]
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        campaign.goes_on()
        assert starts(stack, "frozen")[-1] > 0
    finally:
        for process in frozen:
            process.send_signal(signal.SIGCONT)
    campaign.goes_on()
    campaign.cancel()
    assert_as_embedded(server, "frozen", tmp_path, **SEARCH)


def test_sigterm_drains_and_a_restart_takes_up_running_and_waiting_campaigns(
    stack, server, tmp_path
):
    stack.restart("campaign", "--at-once=1")
    campaign = Endless(server, "drained")
    campaign.goes_on()
    with Server(stack.server) as departing:
        departing.submit(name="waiting", **BRIEF)
        departing.submit(name="withdrawn", **BRIEF)
        assert departing.cancel("withdrawn").reason == "cancelled"
    assert stack.measured("campaign", "policyfuzz_campaigns", status="queued") == 1

    seen = campaign.latest.tests
    for name in ("simulation", "campaign"):
        stack.processes[name].terminate()
        assert stack.processes[name].wait() == 0
        if name != "campaign":
            stack.start(name)
    stopped = checkpointed(stack, "drained")
    assert (stopped.reason, checkpointed(stack, "waiting").tests) == ("shutdown", 0)
    assert stopped.tests >= seen

    stack.restart("campaign")
    assert server.watch("waiting").status == "finished"
    assert server.watch("withdrawn").reason == "cancelled"
    campaign.goes_on()
    assert starts(stack, "drained") == [0, stopped.tests]
    campaign.cancel()
    assert_as_embedded(server, "drained", tmp_path, **SEARCH)


@pytest.mark.skipif(not psutil.LINUX, reason="limits another process's files")
def test_a_disk_that_takes_no_more_stops_the_campaign_and_loses_nothing(stack, server, tmp_path):
    metrics = psutil.Process(stack.processes["metrics"].pid)
    unlimited = metrics.rlimit(psutil.RLIMIT_FSIZE)
    server.submit(name="full", tests=10**9, **SEARCH)
    until(lambda: checkpointed(stack, "full").tests)
    metrics.rlimit(psutil.RLIMIT_FSIZE, (0, unlimited[1]))
    try:
        failed = server.watch("full")
        with pytest.raises(InfrastructureError, match="Cannot write"):
            server.submit(name="late", **BRIEF)
        assert failed.status == "failed"
        assert re.search("Cannot write .* too large", failed.remarks[-1])
        assert len(server.download("full", tmp_path / "copy").tests()) == failed.tests > 0
    finally:
        metrics.rlimit(psutil.RLIMIT_FSIZE, unlimited)

    assert server.watch(server.submit(name="late", **BRIEF).id).status == "finished"
    server.resume("full")
    until(lambda: checkpointed(stack, "full").tests > failed.tests)
    server.cancel("full")
    assert_as_embedded(server, "full", tmp_path, **SEARCH)


def test_a_service_that_stays_away_fails_the_campaign_resumably(cli, stack, server):
    stack.restart("campaign", "--patience=1")
    server.submit(name="abandoned", tests=10**9, **SEARCH)
    stack.kill("validation")
    watched = cli("watch", "abandoned", f"--server={stack.server}", status=3).stdout
    assert "Cannot reach the validation service" in watched
    assert "policyfuzz resume abandoned" in watched
