"""The job service and its store, with a child program that does no work."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.service import LocalJobs
from policyfuzz_services.jobs.store import JobStore
from policyfuzz_services.jobs.summary import JobSummary

RELEASED_STORE = Path(__file__).parents[1] / "released" / "format-1-store"
CAR = {"env": "mountain-car"}
REPLAY = JobSpec.model_validate({"replay": {"campaign": "signoff"}})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED_STORE, tmp_path / "store")


def service(folder, behaviour):
    return closing(LocalJobs(JobStore(folder), "tests.jobs.scripted_program", behaviour))


def create(store, name, **spec):
    summary = JobSummary(id=name, kind=next(iter(spec)), status="queued")
    return store.create(summary, JobSpec.model_validate(spec)).summary


def test_a_job_names_the_campaign_or_study_that_it_reads_or_makes(folder):
    store = JobStore(folder)
    upload = store.upload([FileChunk(path="mine/manifest.json", data=b"{}")])
    jobs = [
        create(store, "stored", triage={"campaign": "robot"}),
        create(store, "uploaded", triage={"campaign": upload}),
        create(store, "no input", estimate={"spec": CAR}),
        create(store, "a sign-off", signoff={"spec": CAR}),
        create(store, "a study", study={"spec": CAR, "strategies": ["random"]}),
        create(store, "of the study", report={"folders": ["a study"]}),
    ]
    assert [job.campaign for job in jobs] == ["robot", "", "", "a sign-off", "a study", "a study"]
    assert jobs == [store.read(job.id).summary for job in jobs]


@pytest.mark.parametrize(
    ("sources", "spec", "campaign"),
    [
        ({"{input-1}/car": "campaigns/car"}, {"triage": {"campaign": "{input-1}/car"}}, "car"),
        ({"{input-1}/s": "jobs/gate/work/{output}/s"}, {"triage": {"campaign": "s"}}, "gate"),
        ({"{input-1}/car": "uploads/0123/car"}, {"triage": {"campaign": "{input-1}/car"}}, ""),
        ({}, {"signoff": {"spec": {"env": {"name": "mountain-car"}}, "out": "{output}/s"}}, "old"),
    ],
)
def test_a_job_of_the_last_release_names_its_campaign_too(folder, sources, spec, campaign):
    document = json.loads((folder / "jobs" / "replayed" / "job.json").read_text())
    document["summary"] |= {"id": "old", "kind": next(iter(spec))}
    (folder / "jobs" / "old").mkdir()
    document |= {"sources": sources, "spec": spec, "result": ""}
    (folder / "jobs" / "old" / "job.json").write_text(json.dumps(document))
    assert JobStore(folder).read("old").summary.campaign == campaign


def test_a_shutdown_kills_a_jobs_process_and_the_next_service_runs_it_again(folder):
    with service(folder, "hang") as jobs:
        for name in ("cut off", "cancelled"):
            assert jobs.submit(REPLAY, name).campaign == "signoff"
            next(job for job in jobs.watch(name) if job.progress.stage == "started")
        assert jobs.cancel("cancelled").reason == "cancelled"
    with service(folder, "finish") as jobs:
        assert list(jobs.watch("cut off"))[-1].status == "finished"
        assert json.loads(jobs.result("cut off")) == {"answer": 42}
        assert not list(jobs.files("cut off"))
        with pytest.raises(ConflictError, match="interrupted"):
            jobs.result("cancelled")


def test_a_process_that_dies_fails_its_job_and_a_damaged_job_hides_no_other(folder):
    (folder / "jobs" / "replayed" / "job.json").write_text("{")
    with service(folder, "die") as jobs:
        *_, failed = jobs.watch(jobs.submit(REPLAY).id)
        assert (failed.status, failed.reason) == ("failed", "failure")
        assert "exit status 7" in failed.error
        assert jobs.summaries() == [failed]
