"""Real processes: workers, the six services, signals, and a client with only the stubs."""

import json
import sys
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import policyfuzz
from policyfuzz import Campaign
from policyfuzz_protos.v1 import campaign_pb2, campaign_pb2_grpc, spec_pb2
from tests.support.fork_server import run_forked
from tests.support.ports import free_addresses
from tests.support.stack import Stack
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TESTS = 1_000
SPEC = {
    "env": "mountain-car",
    "horizon": 110,
    "strategy": "mdpfuzz",
    "tests": TESTS,
    "seed": 3,
    "batch_size": 200,
}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in SPEC.items()]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with pytest.warns(UserWarning):
        return policyfuzz.run(**SPEC, workers=2, out=tmp_path_factory.mktemp("reference"))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as running:
        yield running


def signalled_run(signal_name, out):
    """Returns the command of a campaign that gets the signal after its first checkpoint."""
    command = [sys.executable, "-m", "tests.campaign.signalled_command", signal_name]
    return [*command, "run", *FLAGS, "--workers=1", f"--out={out}", "--json"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_worker_gives_the_digest_of_two(cli, reference):
    assert cli("run", *FLAGS, "--workers=1", "--json").json["digest"] == reference.summary.digest


def test_six_services_give_the_embedded_digest(cli, reference, stack):
    summary = cli("run", *FLAGS, f"--server={stack.server}", "--out=copy", "--json").json
    assert summary["digest"] == reference.summary.digest
    assert Campaign("copy").tests().drop_columns("seconds") == reference.tests().drop_columns(
        "seconds"
    )


def test_a_killed_campaign_resumes_to_the_same_digest(cli, reference, tmp_path):
    # Not forked, so that its workers are its children.
    with psutil.Popen(signalled_run("SIGSTOP", tmp_path / "out"), cwd=ROOT) as process:
        try:
            until(lambda: process.poll() is not None or process.status() == psutil.STATUS_STOPPED)
            workers = process.children()
            assert "Another process" in cli("resume", "out", status=2).stderr
        finally:
            process.kill()
    killed = cli("show", "out", "--json").json
    assert (killed["status"], killed["reason"]) == ("interrupted", "killed")
    assert 0 < killed["tests"] < TESTS

    assert cli("resume", "out", "--json").json["digest"] == reference.summary.digest
    assert Campaign("out").tests()["id"].to_pylist() == list(range(TESTS))
    assert workers
    until(lambda: all(map(has_ended, workers)))


def test_ctrl_c_leaves_a_campaign_that_resumes(cli, reference, tmp_path):
    process = run_forked(signalled_run("SIGINT", tmp_path / "out"), cwd=ROOT)
    summary = json.loads(process.stdout)
    assert (process.returncode, summary["reason"]) == (130, "cancelled")
    assert 0 < summary["tests"] < TESTS
    assert cli("resume", "out", "--workers=2", "--json").json["digest"] == reference.summary.digest


def test_every_crash_replays_identically(cli, reference):
    replay = cli("replay", reference.path, "--all", "--json").json
    assert replay["replayed"] == replay["identical"] == reference.summary.crashes > 100


def test_submit_watch_cancel_list_resume_and_download(cli, stack):
    server = f"--server={stack.server}"
    cli("submit", *FLAGS[:2], "--force", "--time=1h", "--name=night run", server)
    assert cli("cancel", "night run", server, "--json").json["status"] == "interrupted"
    assert "policyfuzz resume 'night run'" in cli("watch", "night run", server, status=130).stdout
    assert "night run" in [c["id"] for c in cli("list", server, "--json").json["campaigns"]]
    assert "did you mean 'night run'" in cli("resume", "night-run", server, status=2).stderr
    cli("download", "night run", server)
    assert Campaign("campaigns/night run").summary.status == "interrupted"
    assert "already holds a campaign" in cli("download", "night run", server, status=2).stderr


def test_an_unreachable_server_is_an_infrastructure_failure(cli, tmp_path):
    (nobody,) = free_addresses(1)
    refused = cli("run", "--env=mountain-car", f"--server={nobody}", status=3)
    assert f"Cannot reach the campaign service at {nobody}" in refused.stderr
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_reported(cli, stack):
    options = [f"--listen={stack.server}", f"--simulation={stack.addresses['simulation']}"]
    assert "in use" in cli("serve", "fuzzer", *options, status=3).stderr


def test_each_service_answers_health_checks_and_reflection(stack):
    for name, address in stack.addresses.items():
        service = f"policyfuzz.v1.{name.title()}Service"
        with grpc.insecure_channel(address) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            assert health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status == 1
            database = ProtoReflectionDescriptorDatabase(channel)
            assert service in database.get_services()
            assert database.FindFileContainingSymbol(service).name.endswith(f"{name}.proto")


def test_the_generated_stubs_alone_drive_a_campaign(stack):
    spec = spec_pb2.CampaignSpec(
        env={"name": "mountain-car", "horizon": 110}, strategy="random", tests=100, batch_size=100
    )
    with grpc.insecure_channel(stack.server) as channel:
        stub = campaign_pb2_grpc.CampaignServiceStub(channel)
        campaign = stub.Submit(campaign_pb2.SubmitRequest(spec=spec), timeout=120).summary.id
        *_, last = stub.Watch(campaign_pb2.WatchRequest(id=campaign), timeout=120)
        files = {
            part.chunk.path for part in stub.Download(campaign_pb2.DownloadRequest(id=campaign))
        }
        with pytest.raises(grpc.RpcError) as refused:
            stub.Submit(
                campaign_pb2.SubmitRequest(spec={"env": {"name": "mountain-car"}, "tests": 0})
            )
    assert (last.summary.status, last.summary.tests) == (spec_pb2.STATUS_FINISHED, 100)
    assert last.summary.valid > 0
    assert {"manifest.json", "tests/000000000000.parquet"} <= files
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
