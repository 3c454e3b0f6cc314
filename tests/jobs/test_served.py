"""Every kind of job gives the same result embedded and on a server of real processes."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import grpc
import pytest

import policyfuzz
from policyfuzz_protos.v1 import common_pb2, jobs_pb2, jobs_pb2_grpc, spec_pb2
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.metrics.queries.wire import RemoteQueries
from policyfuzz_services.runtime.rpc.channels import Connection
from tests.support.stack import Stack
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CAR = ("--env=mountain-car", "--horizon=115", "--agent=mountain-car-ppo", "--force")
STUDY = (*CAR, "--strategies=mdpfuzz", "--repeats=1", "--tests=80")
FORCED = "--accept=preflight-skipped"
GATE = ("--at-most=0.9", FORCED, "--junit=s.xml")
REPAIR = ("--episodes=64", "--held-out=40", "--fuzz-tests=20")
MONITOR = ("--epochs=1", "--episodes=20", "--false-alarms=0.1")
# These read what earlier jobs have stored.
ON_RESULTS = {"replay_mode", "evaluate_monitor", "report"}
COMMANDS = {
    "estimate": ("estimate", *CAR, "--tests=300"),
    "envelope": ("envelope", "car", "--tests=200"),
    "compare": ("compare", *CAR, "--agent=mountain-car-dqn", "--tests=100", "--out=out/ranked"),
    "signoff": ("signoff", *CAR, "--tests=600", *GATE, "--out=out/s"),
    "replay": ("replay", "car", "--video=crash.gif"),
    "triage": ("triage", "car", "--cases=30"),
    "replay_mode": ("triage", "car", "--replay=1"),
    "regress": (
        "regress",
        "car",
        "--agent=mountain-car-ppo",
        "--cases=99",
        FORCED,
        "--junit=out/j.xml",
    ),
    "repair": ("repair", "car", "--out=out/new.zip", *REPAIR),
    "train_monitor": ("monitor", "train", "car", *MONITOR),
    "evaluate_monitor": ("monitor", "evaluate", "car", "--episodes=10"),
    "report": ("report", "car"),
    "study": ("study", *STUDY, "--out=study"),
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack"), workers=1) as running:
        yield running


@pytest.fixture(scope="module")
def server(stack):
    return f"--server={stack.server}"


@pytest.fixture(scope="module")
def car(stack, tmp_path_factory):
    """A local copy of the server's campaign `car`, as it was before any job."""
    with policyfuzz.Server(stack.server) as remote:
        remote.submit(
            name="car",
            env="mountain-car",
            horizon=115,
            agent="mountain-car-ppo",
            validator="mountain-car-dqn",
            strategy="random",
            tests=1_200,
            force=True,
        )
        assert remote.watch("car").valid
        return remote.download("car", tmp_path_factory.mktemp("plain") / "car").path


@pytest.fixture(scope="module")
def car_with_results(car, tmp_path_factory):
    folder = shutil.copytree(car, tmp_path_factory.mktemp("results") / "car")
    policyfuzz.triage(folder, cases=30)
    policyfuzz.envelope(folder, tests=200)
    policyfuzz.train_monitor(folder, epochs=1, episodes=20, false_alarms=0.1)
    return folder


def timeless(value, folder):
    """Returns a result without its durations, and without the hashes of files that hold a date."""
    if isinstance(value, dict):
        kept = (key for key in value if not re.search("second|time|^sha256$", key))
        return {key: timeless(value[key], folder) for key in kept}
    if isinstance(value, list):
        return [timeless(item, folder) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(r" --server \S+|\([\d.]+ s\)", "", value.replace(f"{folder}/", ""))


def files_in(folder):
    """Returns the names of the files, apart from what the clock decides about them."""
    names = (
        file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()
    )
    return sorted({re.sub(r"\d+\.parquet", "any", name) for name in names})


def test_every_kind_is_compared():
    assert COMMANDS.keys() == JOBS.keys()


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_job_gives_the_same_result_and_files_on_a_server(
    cli, server, kind, request, tmp_path, monkeypatch
):
    campaign = request.getfixturevalue("car_with_results" if kind in ON_RESULTS else "car")
    here, there, results = tmp_path / "embedded", tmp_path / "served", []
    for folder, where in ((here, []), (there, [server])):
        shutil.copytree(campaign, folder / "car")
        monkeypatch.chdir(folder)
        result = cli(*COMMANDS[kind], *where, "--json")
        results.append(timeless(result.json, folder))
    assert results[0] == results[1]
    assert files_in(here) == files_in(there)
    for pattern in ("*.gif", "*.xml", "triage.json"):
        for file in here.rglob(pattern):
            assert file.read_bytes() == (there / file.relative_to(here)).read_bytes()
    for file in (*there.rglob("*.json"), *there.rglob("*.html")):
        assert not re.search(rb"\{(input-\d|output)\}", file.read_bytes()), file
    for file in here.rglob("*.json"):
        assert bytes(here) not in file.read_bytes(), file


def test_a_served_signoff_is_queried_by_its_job_and_kept_whole(cli, car, stack, server):
    signed_off = cli(*COMMANDS["signoff"], server, "--detach", "--json").json["id"]
    cli("watch", signed_off, server)
    cli("download", signed_off, "--out=.", server)
    with closing(Connection("campaign", stack.server)) as connection:
        queries = RemoteQueries(connection)
        assert {"car", signed_off} <= {entry.id for entry in queries.listing()}
        digest = policyfuzz.Campaign("s").summary.digest
        assert queries.overview(signed_off).summary.digest == digest
        assert "signoff/envelope.json" in [file.path for file in queries.artifacts(signed_off)]

    before = {file: file.read_bytes() for file in Path("s").rglob("*") if file.is_file()}
    assert cli("estimate", "s", "--tests=9", server, "--json", status=1).json["at_most"] == 0.9
    report = cli("report", "s", "./s", server, "--json").json
    assert (report["file"], report["tables"]) == ("s/report-2.html", "s/report-2-tables")
    assert Path(report["tables"], "other-estimates.csv").is_file()
    assert all(file.read_bytes() == data for file, data in before.items())


def test_a_job_on_a_stored_campaign_adds_to_it(cli, car, server):
    found = cli("triage", "car", "--cases=30", server, "--json").json
    assert Path(found["folder"], found["modes"][0]["picture"]).is_file()
    assert (
        found["modes"][0]["replay"]
        == f"policyfuzz triage car {server.replace('=', ' ')} --replay 1"
    )
    assert cli(*found["modes"][0]["replay"].split()[1:], "--json").json["identical"]
    cli("download", "car", "--out=copy", server)
    assert cli("triage", "copy", "--replay=1", "--json").json["identical"]


def test_a_served_triage_keeps_the_pictures_of_an_earlier_one(cli, car_with_results, server):
    folder = shutil.copytree(car_with_results, Path("mine")) / "triage"
    earlier = {file.name for file in folder.iterdir()}
    modes = cli("triage", "mine", "--cases=20", server, "--json").json["modes"]
    assert {file.name for file in folder.iterdir()} > earlier | {mode["picture"] for mode in modes}


def test_jobs_at_once_each_add_their_result_to_the_servers_campaign(car, stack):
    with policyfuzz.Server(stack.server) as remote:
        jobs = [remote.submit_job("estimate", "car", tests=tests).id for tests in (30, 40)]
        assert [remote.watch_job(job).status for job in jobs] == ["finished"] * 2
    stored = stack.folder.glob("campaigns/car/signoff/estimate*.json")
    assert {json.loads(file.read_text())["tests"] for file in stored} == {30, 40}


def test_a_users_files_and_names_are_not_taken_over(cli, stack, car, server):
    Path("new-control.zip").touch()
    refused = cli("repair", "car", "--out=new.zip", "--control", server, status=2)
    assert "new-control.zip exists" in refused.stderr
    cli("report", "car", "--out=.", server, status=2)
    with policyfuzz.Server(stack.server) as remote:
        remote.watch_job(remote.submit_job("report", "car", out="r.html", name="mine").id)
        for name in ("mine", "car"):
            with pytest.raises(policyfuzz.SetupError, match=f"'{name}' already"):
                remote.submit_job("study", env="mountain-car", tests=9, name=name, out=name)
    for _ in range(2):
        cli("download", "mine", "--out=.", server)
    Path("r.html").write_text("my notes")
    assert "is not replaced" in cli("download", "mine", "--out=.", server, status=2).stderr
    assert "did you mean 'mine'" in cli("watch", "min", server, status=2).stderr


def test_a_report_does_not_say_that_a_running_campaign_has_stopped(cli, stack, server):
    with policyfuzz.Server(stack.server) as remote:
        remote.submit(name="long", env="mountain-car", strategy="random", tests=10**9)
        until(lambda: list(stack.folder.glob("campaigns/long/tests/[!.]*")))
        try:
            finding = cli("report", "long", "--out=r.html", server, "--json").json["finding"]
        finally:
            remote.cancel("long")
    assert "running" in Path("r.html").read_text() and "interrupted" not in str(finding)


def test_a_gate_fails_on_a_server_as_it_does_here(cli, car, server):
    worse = ("regress", "car", "--agent=mountain-car-ppo", "--cases=40", "--strict", server)
    job = cli(*worse, "--detach", "--junit=j.xml", "--json").json["id"]
    assert "no stored case may crash" in cli("watch", job, server, status=1).stdout
    cli("download", job, "--out=got", server)
    assert "<failure" in Path("got/j.xml").read_text()


def test_watch_ignores_no_flag_of_a_gate(cli, car, server):
    good = ("--env=mountain-car", "--agent=mountain-car-ppo", "--force", "--at-most=0.5")
    job = cli("estimate", *good, "--tests=40", server, "--detach", "--json").json["id"]
    watch = ("watch", job, server, "--json")
    assert cli(*watch, status=1).json["gate"] == "inconclusive"
    assert cli(*watch, "--accept=preflight-skipped").json["gate"] == "pass"
    cli(*watch, "--fail-on-crash", status=2)


def test_a_served_study_runs_nothing_twice_and_can_be_named(cli, stack, server):
    command = ("study", *STUDY, "--out=s", server)
    cli("study", *STUDY, "--out=before", server, "--detach")
    Path("before").rename("after")
    cli("study", "after", server)
    assert Path("after/report.html").is_file()
    job = cli(*command, "--detach", "--json").json["id"]
    cli(*command)
    episodes = stack.measured("simulation", "policyfuzz_episodes_total")
    cli(*command, "--fail-on-any-crash", status=1)
    assert stack.measured("simulation", "policyfuzz_episodes_total") == episodes
    assert len(cli("report", job, "--out=all.html", server, "--json").json["campaigns"]) == 2
    assert Path("all.html").is_file()


def test_a_job_shows_its_time_left_and_can_be_listed_cancelled_and_resumed(cli, stack, server):
    job = cli("estimate", *CAR, "--tests=3e5", "--detach", "--json", server).json["id"]
    with policyfuzz.Server(stack.server) as remote:
        until(lambda: next(own for own in remote.jobs() if own.id == job).progress.seconds_left)
        assert re.search(f"{job} +running +estimate", cli("list", server).stdout)
        assert cli("cancel", job, server, "--json").json["status"] == "interrupted"
        assert "has no result" in cli("download", job, server, status=2).stderr
        assert "policyfuzz resume" in cli("watch", job, server, status=130).stdout
        assert remote.resume_job(job).active
        assert remote.cancel_job(job).reason == "cancelled"


def test_a_job_is_taken_up_again_after_a_restart(cli, stack, server):
    command = ("estimate", *CAR, "--tests=20000", "--json")
    job = cli(*command, "--detach", server).json["id"]
    with policyfuzz.Server(stack.server) as remote:
        until(lambda: next(own for own in remote.jobs() if own.id == job).progress.share)
        stack.kill("metrics")
        assert '"status":"finished"' not in (stack.folder / "jobs" / job / "job.json").read_text()
        stack.start("metrics")
        stack.wait_for("metrics")
        assert remote.watch_job(job).status == "finished"
        assert remote.download_job(job).model_dump() == cli(*command).json


def test_a_server_refuses_code_in_an_uploaded_campaign(cli, car, server):
    manifest = shutil.copytree(car, Path("mine")) / "manifest.json"
    Path("envs.py").write_text("open('ran', 'w')")
    document = json.loads(manifest.read_text())
    document["spec"]["env"]["name"] = f"{Path('envs.py').absolute()}:make"
    manifest.write_text(json.dumps(document))
    assert "a server never runs" in cli("replay", "mine", "--trust-code", server, status=2).stderr
    assert "did you mean 'car'" in cli("replay", "carr", server, status=2).stderr


def test_the_generated_stubs_alone_drive_a_job_and_reach_no_other_file(stack, car):
    with grpc.insecure_channel(stack.server) as channel:
        stub = jobs_pb2_grpc.JobServiceStub(channel)
        request = jobs_pb2.SubmitJobRequest(spec={"replay": {"campaign": "car", "ids": [1, 2]}})
        job = stub.SubmitJob(request).summary.id
        *_, last = stub.WatchJob(jobs_pb2.WatchJobRequest(id=job))
        assert last.summary.status == spec_pb2.STATUS_FINISHED
        result = stub.FetchResult(jobs_pb2.FetchResultRequest(id=job)).result
        assert json.loads(result.text)["identical"] == 2

        outside = str(car)
        for spec in ({"campaign": outside}, {"campaign": "car", "video": "../../x.gif"}):
            with pytest.raises(grpc.RpcError, match=r"no campaign|plain file name"):
                stub.SubmitJob(jobs_pb2.SubmitJobRequest(spec={"replay": spec}))
        for path, last in (("../x", True), ("car/manifest.json", False)):
            chunk = common_pb2.FileChunk(path=path, data=b"{}")
            with pytest.raises(grpc.RpcError, match=r"stay within|before its last"):
                stub.UploadFiles(iter([jobs_pb2.UploadFilesRequest(chunk=chunk, last=last)]))
    assert not list(stack.folder.glob("uploads/*-partial"))
