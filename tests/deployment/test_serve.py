"""`serve all`, an operator's own environments, and where a served policy runs."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from policyfuzz import Server
from policyfuzz.cli.command import wait_for_interrupt
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.rpc.probe import is_serving
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES, consecutive_addresses
from tests.deployment.scenarios import (
    BRIEF,
    LOADED,
    SEARCH,
    assert_as_embedded,
    assert_own_environments_run,
)
from tests.support.fork_server import ForkedProcess
from tests.support.ports import free_addresses
from tests.support.stack import Stack
from tests.support.waiting import until

OWN = Path(__file__).with_name("own_environments")


def serve(*arguments, **options):
    """Starts the command in the folder of the operator's environments, which it can then import."""
    command = [sys.executable, "-m", "policyfuzz", "serve", "--workers=1", *arguments]
    return ForkedProcess(command, cwd=OWN, text=True, **options)


@pytest.mark.slow
def test_one_command_serves_campaigns_jobs_and_own_environments(cli, tmp_path):
    address, *others = free_addresses(6)
    inner = [f"--{name}={at}" for name, at in zip([*DEFAULT_ADDRESSES][1:], others, strict=True)]
    with serve(
        "all",
        f"--listen={address}",
        f"--store={tmp_path / 'store'}",
        *inner,
        *(f"--load-env={e}" for e in LOADED),
    ) as process:
        try:
            until(lambda: process.poll() is not None or is_serving(address))
            with Server(address) as server:
                server.watch(server.submit(name="car", tests=300, **SEARCH).id)
                assert_as_embedded(server, "car", tmp_path, **SEARCH)
                assert_own_environments_run(server, tmp_path)
                for env, cause in (("slopes:Steep", "never runs"), ("Steepr", "mean 'Steeper'")):
                    with pytest.raises(SetupError, match=cause):
                        server.submit(env=env, agent="mountain-car-ppo", crash="truncated")
            assert cli("replay", "Steeper", f"--server={address}", "--json").json["identical"]
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("patience", ["soon", "-5s"])
def test_the_patience_must_be_a_duration(cli, patience):
    assert "a duration" in cli("serve", "nothing", f"--patience={patience}", status=2).stderr


@pytest.mark.parametrize("patience", ["0", "90", "2m"])
def test_the_patience_takes_seconds_and_units(cli, patience):
    assert "no service" in cli("serve", "nothing", f"--patience={patience}", status=2).stderr


def test_the_inner_services_follow_the_first_port():
    assert consecutive_addresses(DEFAULT_ADDRESSES["campaign"]) == DEFAULT_ADDRESSES
    assert consecutive_addresses("0.0.0.0:7000")["metrics"] == "127.0.0.1:7005"
    with pytest.raises(SetupError, match="ports in a row"):
        consecutive_addresses("127.0.0.1:0")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("slope", "No module named 'slope'"),
        ("json", "registered no Gymnasium id"),
        ("slopes:steep", "has no attribute 'steep'"),
        ("carla=slopes:Steep", "cannot be offered as 'carla'"),
    ],
)
def test_a_service_does_not_start_without_what_its_operator_named(entry, cause):
    listen, agent, metrics = free_addresses(3)
    options = [f"--listen={listen}", f"--agent={agent}", f"--metrics={metrics}"]
    process = serve("simulation", *options, f"--load-env={entry}", stderr=subprocess.PIPE)
    assert cause in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.slow
def test_policies_run_in_the_workers_unless_the_operator_chooses_the_agent_service(tmp_path):
    def calls_after_campaign():
        assert server.watch(server.submit(**BRIEF | {"tests": 50}).id).status == "finished"
        return stack.measured("agent", "policyfuzz_call_seconds_count", method="AgentService/Act")

    with Stack(tmp_path, workers=1) as stack, Server(stack.server) as server:
        assert not calls_after_campaign()
        # As a deployment that tells this service of the agent service alone.
        stack.kill("simulation")
        listen, agent = (stack.addresses[name] for name in ("simulation", "agent"))
        stack.processes["simulation"] = serve(
            "simulation", f"--listen={listen}", f"--agent={agent}"
        )
        until(lambda: is_serving(listen))
        assert calls_after_campaign()


def test_a_signal_that_reaches_another_thread_still_ends_the_wait():
    def signal_own_thread():
        until(lambda: sys._current_frames()[waiting].f_code is wait_for_interrupt.__code__)
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    waiting = threading.get_ident()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=signal_own_thread).start()
            wait_for_interrupt()
    finally:
        signal.signal(signal.SIGTERM, before)
