"""A stop while a folder is being made leaves no dead end, and temporary folders do not pile up."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.runtime.files import scratch_folder
from tests.analysis.stored import crashing, write_campaign
from tests.support.services import services_in, toy
from tests.support.toys import line, named


def moments(folder, work, copies):
    """Copies the folder before each call that changes a file, as a kill would leave it then."""
    made, changes = [], ("mkdir", "rename", "replace", "rmdir", "unlink", "open", "fsync")

    def copy(_frame, event, function):
        if event == "c_call" and function.__name__ in changes and folder.exists():
            names = sorted(folder.rglob("*"))
            if not made or made[-1][0] != names:
                made.append((names, shutil.copytree(folder, copies / str(len(made)) / "out")))

    sys.setprofile(copy)
    try:
        work()
    finally:
        sys.setprofile(None)
    return [path for _, path in made]


def assert_no_dead_end(folders, again, tests):
    unfinished = [folder for folder in folders if not (folder / "manifest.json").exists()]
    assert 5 < len(unfinished) < len(folders)
    for folder in unfinished:
        again(folder)
        assert not list(folder.rglob(".partial*"))
    for folder in folders:
        assert len(policyfuzz.Campaign(folder).tests()) in tests


@pytest.mark.slow
def test_a_campaign_can_be_made_again_or_opened_after_a_stop_at_any_moment(tmp_path):
    def make(folder):
        write_campaign(folder, crashing(3))

    left = moments(tmp_path / "out", lambda: make(tmp_path / "out"), tmp_path / "first")
    # A second stop, while the leftovers of the first are being removed.
    fullest = shutil.copytree(next(f for f in left if (f / "tests").exists()), tmp_path / "twice")
    left += moments(fullest, lambda: make(fullest), tmp_path / "second")
    assert_no_dead_end(left, make, (0, 12))


@pytest.mark.slow
def test_a_download_can_be_repeated_after_a_stop_at_any_moment(tmp_path):
    with (
        services_in(tmp_path, over_grpc=True) as services,
        policyfuzz.Server(services.addresses["campaign"]) as server,
    ):
        name, out = (
            services.run(env=line(), agent=toy(services, "bold"), tests=20).id,
            tmp_path / "out",
        )
        left = moments(out, lambda: server.download(name, out), tmp_path / "copies")
        assert_no_dead_end(left, lambda folder: server.download(name, folder), (20,))


@pytest.mark.slow
def test_a_study_can_begin_again_after_a_stop_at_any_moment(tmp_path):
    def stop(_summary):
        raise KeyboardInterrupt

    def begin():
        options = {"env": line(), "agent": named("bold"), "strategies": "mdpfuzz", "tests": 9}
        with pytest.raises(KeyboardInterrupt):
            policyfuzz.study(out=tmp_path / "out", workers=1, progress=stop, **options)

    left = list(map(StudyDirectory, moments(tmp_path / "out", begin, tmp_path / "copies")))
    assert {study.exists for study in left} == {False, True}
    for study in left:
        study.refuse_occupied()
        assert not study.exists or study.policies.get_policy(study.read().spec.agent.policy)


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoint.safetensors"],
        [".partial-notes"],
        [".lock", "checkpoint.safetensors", "tests/000000000000.parquet"],
        [".lock", ".partial-campaign/manifest.json", "tests/test_mine.py"],
        [".lock", ".partial-campaign/manifest.json", "checkpoint.safetensors", "notes.txt"],
    ],
)
def test_what_may_be_a_users_own_is_never_removed(tmp_path, names):
    files = [tmp_path / "out" / name for name in names]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    with pytest.raises(ConflictError, match="in use for something else"):
        write_campaign(tmp_path / "out", crashing(3))
    assert {file.read_text() for file in files} == {"mine"}


def test_the_folder_of_a_killed_process_is_removed_and_that_of_a_live_one_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    program = (
        "from policyfuzz_services.runtime.files import scratch_folder\n"
        "with scratch_folder() as folder: print(folder, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        theirs = Path(owner.stdout.readline().strip())
        with scratch_folder() as first, scratch_folder() as second:
            assert set(tmp_path.iterdir()) == {theirs, first, second}
        owner.kill()
    assert list(tmp_path.iterdir()) == [theirs]
    with scratch_folder():
        pass
    assert not list(tmp_path.iterdir())
