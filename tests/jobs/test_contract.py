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
from policyfuzz_services.jobs.registry import KINDS
from policyfuzz_services.metrics.queries.wire import RemoteQueries
from policyfuzz_services.runtime.rpc.channels import Connection
from tests.support.stack import Stack
from tests.support.waiting import until

CAR = ("--env=mountain-car", "--horizon=115", "--agent=mountain-car-ppo", "--force")
STUDY = (*CAR, "--strategies=mdpfuzz", "--repeats=1", "--tests=80")
FORCED = "--accept=preflight-skipped"
GATE = ("--at-most=0.9", FORCED, "--junit=s.xml")
REPAIR = ("--episodes=64", "--held-out=40", "--fuzz-tests=20")
# They run in this order, and the later ones use what the earlier have stored.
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
    "train_monitor": (
        "monitor",
        "train",
        "car",
        "--epochs=1",
        "--episodes=20",
        "--false-alarms=0.1",
    ),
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
def folders(stack, tmp_path_factory):
    """Two working directories with a copy of the server's campaign `car`."""
    options = {
        "env": "mountain-car",
        "horizon": 115,
        "strategy": "random",
        "tests": 1_200,
        "force": True,
    }
    here, there = (tmp_path_factory.mktemp(name) for name in ("embedded", "served"))
    with policyfuzz.Server(stack.server) as remote:
        remote.submit(name="car", agent="mountain-car-ppo", validator="mountain-car-dqn", **options)
        assert remote.watch("car").valid
        shutil.copytree(remote.download("car", here / "car").path, there / "car")
    return here, there


def timeless(value, folder):
    if isinstance(value, dict):
        return {k: timeless(v, folder) for k, v in value.items() if not re.search("second|time", k)}
    if isinstance(value, list):
        return [timeless(item, folder) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(r" --server \S+|\([\d.]+ s\)", "", value.replace(f"{folder}/", ""))


def files_in(folder):
    """A repair's record is named after its absolute path, and segments end where time has it."""
    names = (
        file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()
    )
    return sorted({re.sub(r"repairs/\w+|\d+\.parquet", "any", name) for name in names})


def test_every_kind_is_compared():
    assert COMMANDS.keys() == KINDS.keys()


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_job_gives_the_same_result_and_files_on_a_server(cli, folders, server, monkeypatch, kind):
    results = []
    for folder, where in zip(folders, ([], [server]), strict=True):
        monkeypatch.chdir(folder)
        results.append(timeless(cli(*COMMANDS[kind], *where, "--json").json, folder))
    assert results[0] == results[1]
    here, there = folders
    assert files_in(here) == files_in(there)
    for pattern in ("*.gif", "*.xml", "triage.json"):
        for file in here.rglob(pattern):
            assert file.read_bytes() == (there / file.relative_to(here)).read_bytes()
    assert not any(b"{input-" in file.read_bytes() for file in there.rglob("*.json"))


def test_a_signoffs_campaign_is_queried_under_the_id_of_its_job(folders, stack):
    with policyfuzz.Server(stack.server) as remote:
        (job,) = (own.id for own in remote.jobs() if own.kind == "signoff")
    with closing(Connection("campaign", stack.server)) as connection:
        queries = RemoteQueries(connection)
        assert [own.id for own in queries.listing()] == ["car", job]
        digest = policyfuzz.Campaign(folders[0] / "out" / "s").summary.digest
        assert queries.overview(job).summary.digest == digest
        assert "signoff/envelope.json" in [own.path for own in queries.artifacts(job)]


def test_a_job_on_a_stored_campaign_adds_to_it(cli, folders, server):
    found = cli("triage", "car", "--cases=30", server, "--json").json
    assert Path(found["folder"], found["modes"][0]["picture"]).is_file()
    assert (
        found["modes"][0]["replay"]
        == f"policyfuzz triage car {server.replace('=', ' ')} --replay 1"
    )
    assert cli(*found["modes"][0]["replay"].split()[1:], "--json").json["identical"]
    cli("download", "car", "--out=copy", server)
    assert cli("triage", "copy", "--replay=1", "--json").json["identical"]


def test_work_done_again_leaves_what_it_leaves_embedded(cli, folders, server):
    results = shutil.ignore_patterns("repairs", "monitors")
    shutil.copytree(folders[0] / "car", "mine", ignore=results)
    for where, seed in (([], 1), ([server], 2)):
        Path("new.zip").unlink(missing_ok=True)
        cli(
            "repair",
            "mine",
            "--out=new.zip",
            *REPAIR[:2],
            "--fuzz-tests=0",
            f"--seed={seed}",
            *where,
        )
    (record,) = Path("mine/repairs").iterdir()
    assert json.loads(record.read_text())["settings"]["seed"] == 2
    Path("mine/triage").mkdir(exist_ok=True)
    Path("mine/triage/mode-old.gif").touch()
    modes = cli("triage", "mine", "--cases=20", server, "--json").json["modes"]
    pictures = {f.name for f in Path("mine/triage").glob("mode-*")}
    assert pictures >= {"mode-old.gif", *(m["picture"] for m in modes)}
    cli("report", "mine", "./mine", server)


def test_a_served_job_adds_its_result_and_keeps_a_signoffs_evidence(cli, stack, folders, server):
    mine = shutil.copytree(folders[1] / "out" / "s", Path("mine"))
    before = {file: file.read_bytes() for file in mine.rglob("*") if file.is_file()}
    assert cli("estimate", "mine", "--tests=9", server, "--json", status=1).json["at_most"] == 0.9
    made = cli("report", "mine", server, "--json").json
    assert (made["file"], made["tables"]) == ("mine/report-2.html", "mine/report-2-tables")
    assert Path(made["tables"], "other-estimates.csv").is_file()
    assert all(file.read_bytes() == data for file, data in before.items())

    with policyfuzz.Server(stack.server) as remote:
        jobs = [remote.submit_job("estimate", "car", tests=tests).id for tests in (30, 40)]
        assert [remote.watch_job(job).status for job in jobs] == ["finished"] * 2
    stored = stack.folder.glob("campaigns/car/signoff/estimate*.json")
    assert {json.loads(file.read_text())["tests"] for file in stored} == {30, 40}


def test_a_users_files_and_names_are_not_taken_over(cli, stack, folders, server):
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


def test_a_gate_fails_on_a_server_as_it_does_here(cli, folders, server):
    worse = ("regress", "car", "--agent=mountain-car-ppo", "--cases=40", "--strict", server)
    job = cli(*worse, "--detach", "--junit=j.xml", "--json").json["id"]
    assert "no stored case may crash" in cli("watch", job, server, status=1).stdout
    cli("download", job, "--out=got", server)
    assert "<failure" in Path("got/j.xml").read_text()


def test_watch_ignores_no_flag_of_a_gate(cli, folders, server):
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


def test_a_server_refuses_code_in_an_uploaded_campaign(cli, folders, server):
    manifest = shutil.copytree(folders[0] / "car", Path("mine")) / "manifest.json"
    Path("envs.py").write_text("open('ran', 'w')")
    document = json.loads(manifest.read_text())
    document["spec"]["env"]["name"] = f"{Path('envs.py').absolute()}:make"
    manifest.write_text(json.dumps(document))
    assert "a server never runs" in cli("replay", "mine", "--trust-code", server, status=2).stderr
    assert "did you mean 'car'" in cli("replay", "carr", server, status=2).stderr


def test_the_generated_stubs_alone_drive_a_job_and_reach_no_other_file(stack, folders):
    with grpc.insecure_channel(stack.server) as channel:
        stub = jobs_pb2_grpc.JobServiceStub(channel)
        request = jobs_pb2.SubmitJobRequest(spec={"replay": {"campaign": "car", "ids": [1, 2]}})
        job = stub.SubmitJob(request).summary.id
        *_, last = stub.WatchJob(jobs_pb2.WatchJobRequest(id=job))
        assert last.summary.status == spec_pb2.STATUS_FINISHED
        result = stub.FetchResult(jobs_pb2.FetchResultRequest(id=job)).result
        assert json.loads(result.text)["identical"] == 2

        outside = str(folders[0] / "car")
        for spec in ({"campaign": outside}, {"campaign": "car", "video": "../../x.gif"}):
            with pytest.raises(grpc.RpcError, match=r"no campaign|plain file name"):
                stub.SubmitJob(jobs_pb2.SubmitJobRequest(spec={"replay": spec}))
        for path, last in (("../x", True), ("car/manifest.json", False)):
            chunk = common_pb2.FileChunk(path=path, data=b"{}")
            with pytest.raises(grpc.RpcError, match=r"stay within|before its last"):
                stub.UploadFiles(iter([jobs_pb2.UploadFilesRequest(chunk=chunk, last=last)]))
    assert not list(stack.folder.glob("uploads/*-partial"))
