import csv
import errno
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import pyarrow.parquet as pq
import pytest
from PIL import Image

import policyfuzz
from policyfuzz_services.metrics.store.export import escape_csv_cell
from tests.support.fork_server import run_forked
from tests.support.toys import line, named

CAR = ("--env=mountain-car", "--tests=600", "--batch-size=200", "--strategy=random", "--workers=1")
COLUMNS = [
    *("id", "input", "env_seed", "outcome", "verdict", "steps", "return"),
    *("phase", "generation", "root", "seconds", "trajectory_hash"),
]


@pytest.fixture(scope="module")
def car(tmp_path_factory):
    out = tmp_path_factory.mktemp("car")
    return policyfuzz.run(env="mountain-car", tests=600, batch_size=200, strategy="random", out=out)


def toy_file(fault=None, agent="timid", **changes):
    settings = {"agent": named(agent), "tests": 200, "batch_size": 25, "strategy": "random"}
    Path("toy.json").write_text(
        json.dumps({"env": line(fault), "out": "out", **settings, **changes})
    )
    return "toy.json"


def test_help_imports_no_heavy_library():
    show_help = "from policyfuzz.cli import main; main(['--help'], standalone_mode=False)"
    script = f"import sys; {show_help}; print(*sys.modules, file=sys.stderr)"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    heavy = {"torch", "grpc", "pyarrow", "gymnasium", "onnx", "matplotlib", "scipy"}
    assert "signoff" in ran.stdout and not heavy & set(ran.stderr.split())


@pytest.mark.slow
def test_a_run_ends_with_a_summary_and_a_next_command_that_works(cli, car):
    text = cli("run", *CAR).stdout
    assert f"crashes   {car.summary.crashes} ({car.summary.crashes} valid)" in text
    assert "1 of 1 identical" in cli(*text.split("Next: policyfuzz ")[1].split()).stdout
    with Image.open("crash.gif") as video:
        assert video.n_frames > 150
        assert video.width > 2.5 * video.height


@pytest.mark.slow
def test_the_walker_is_filmed_beside_its_validator(cli):
    cli(
        "run", "--env=bipedal-walker", "--tests=2", "--horizon=30", "--strategy=random", "--out=out"
    )
    cli("replay", "out", 0, "--video=walk.mp4", "--workers=1")
    first, *_, last = imageio.mimread("walk.mp4")
    assert first.shape == (320, 960, 3)
    assert (first[60:] != last[60:]).any()
    assert ".gif or .mp4" in cli("replay", "out", 0, "--video=walk.avi", status=2).stderr


@pytest.mark.slow
def test_encoding_a_video_runs_no_fork_hooks(car, tmp_path, monkeypatch):
    monkeypatch.delenv("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", raising=False)
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))
    policyfuzz.replay(car.path, [0], video=tmp_path / "car.mp4", workers=1)
    assert (tmp_path / "car.mp4").stat().st_size and not forks


def test_a_video_that_cannot_be_written_is_not_blamed_on_the_environment(cli, car, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Image.Image, "save", full_disk)
    refused = cli("replay", car.path, 0, "--video=car.gif", "--workers=1", status=3)
    assert "Cannot write car.gif: No space left" in refused.stderr


def test_fail_on_crash_is_a_gate(cli):
    assert cli("run", *CAR, "--fail-on-crash", "--json", status=1).json["unique_crashes"] > 0
    cli("run", *CAR, "--fail-on-crash", "--agent=mountain-car-ppo")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env=montain-car"], "did you mean 'mountain-car'"),
        (["--env=mountain-car", "--strategy=randon"], "did you mean 'random'"),
        (["--env=mountain-car", "--tests=0"], "'tests' should be greater than 0"),
        (["--env=mountain-car", "--time=0s"], "'time' should be greater than 0"),
        (["--env=mountain-car", "--tests=5", "--time=5s"], "not both"),
        (["--env=mountain-car", "--agent=absent.zip"], "There is no file"),
        (["--env=mountain-car", "--server=nonsense"], "should be HOST:PORT"),
        (["--env=CartPole-v1"], "name yours with --agent"),
        (["absent.yaml"], "Cannot read absent.yaml"),
        ([], "Name an environment with --env"),
    ],
)
def test_bad_input_gets_one_sentence_and_leaves_nothing(cli, tmp_path, arguments, message):
    refused = cli("run", *arguments, "--workers=1", "--json", status=2)
    assert message in refused.json["error"]
    assert refused.stderr == f"Error: {refused.json['error']}\n"
    assert not list(tmp_path.iterdir())


def test_an_out_that_is_in_use_is_left_alone(cli, car):
    assert "already holds a campaign" in cli("run", *CAR, "--out", car.path, status=2).stderr
    Path("notes.txt").write_text("mine")
    for out in (".", "notes.txt"):
        assert "in use" in cli("run", *CAR, "--out", out, status=2).stderr
    assert (
        "part of the campaign"
        in cli(
            "export", car.path, "--format=csv", "--out", car.path / "manifest.json", status=2
        ).stderr
    )
    assert (Path("notes.txt").read_text(), car.summary.tests) == ("mine", 600)


def test_all_formats_export_the_same_rows(cli, car):
    rows = [json.loads(text) for text in cli("export", car.path).stdout.splitlines()]
    cli("export", car.path, "--out=all.parquet")
    as_csv = list(csv.DictReader(io.StringIO(cli("export", car.path, "--format=csv").stdout)))
    assert list(rows[0])[:12] == COLUMNS
    assert (
        rows
        == pq.read_table("all.parquet").to_pylist()
        == cli("export", car.path, "--json").json["tests"]
    )
    assert [(json.loads(r["input"]), float(r["return"])) for r in as_csv] == [
        (row["input"], row["return"]) for row in rows
    ]
    crashes = cli("export", car.path, "--crashes", "--actions", "--json").json["tests"]
    assert [crash["id"] for crash in crashes] == [r["id"] for r in rows if r["outcome"] == "crash"]
    assert {len(crash["actions"]) for crash in crashes} == {200}


def test_text_in_a_csv_cell_is_no_formula():
    assert [escape_csv_cell(value) for value in ("=1+1", "@a", -1.5, "a")] == [
        "'=1+1",
        "'@a",
        -1.5,
        "a",
    ]


def test_a_copied_directory_shows_and_replays(cli, car):
    shutil.copytree(car.path, "copy")
    first = car.tests(crashes=True)["id"][0].as_py()
    assert f"{first}  valid" in cli("show", "copy").stdout
    assert cli("replay", "copy", first, 0, "--json").json["identical"] == 2
    assert "There is no test 600" in cli("replay", "copy", 600, status=2).stderr


def test_a_replay_that_differs_fails_and_falls_back_on_the_recorded_actions(cli, car):
    manifest = shutil.copytree(car.path, Path("copy")) / "manifest.json"
    document = json.loads(manifest.read_text())
    document["spec"]["agent"] = document["spec"]["validator"]
    manifest.write_text(json.dumps(document))
    replay = cli("replay", "copy", "--all", "--json", status=1).json
    assert (replay["identical"], replay["crashed"]) == (0, 0)
    assert replay["crashed_with_recorded_actions"] == car.summary.crashes


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("manifest.json", '{"format": 99}', "newer policyfuzz"),
        ("manifest.json", "{", "manifest.json is missing or damaged"),
        ("checkpoint.safetensors", "", "checkpoint.safetensors is missing or damaged"),
        ("tests/000000000000.parquet", "x", "000000000000.parquet is missing or damaged"),
    ],
)
def test_a_damaged_directory_names_the_file(cli, car, file, content, message):
    (shutil.copytree(car.path, Path("copy")) / file).write_text(content)
    assert message in cli("export", "copy", status=2).stderr


def test_a_directory_that_names_code_is_read_freely_and_run_only_on_trust(cli):
    cli("run", toy_file("raise", agent="bold", max_errors=1, tests=100), status=3)
    assert cli("show", "out", "--json").json["status"] == "failed"
    cli("export", "out")
    for command in ("replay", "resume"):
        assert "--trust-code" in cli(command, "out", status=2).stderr
    assert cli("show", "out", "--json").json["reason"] == "errors"
    cli("replay", "out", "--trust-code")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "agent", "message"),
    [
        ("raise", "timid", "The environment raised ZeroDivisionError: the gearbox jammed"),
        ("exit", "timid", "killed its process (exit status 7)"),
        ("hang", "timid", "hung: a step took over 1 s"),
        (None, "dizzy", "The policy returned NaN"),
    ],
)
def test_a_fault_is_reported_with_its_case_and_the_rest_is_kept(cli, fault, agent, message):
    starts = {"start": {"choices": [0.1, 0.2, 0.31, 0.5, 0.6], "option": "start"}}
    env = line(fault, inputs=starts, step_timeout=1 if fault == "hang" else 60)
    summary = cli(
        "run", toy_file(agent=agent, env=env, force=True, batch_size=2), "--json", status=3
    ).json
    assert (summary["tests"], summary["errors"], summary["crashes"]) == (5, 1, 0)
    assert "start=0.31" in summary["remarks"][0]
    assert message in summary["remarks"][0]


@pytest.mark.slow
def test_what_an_environment_prints_stays_out_of_the_json(cli):
    command = [sys.executable, "-m", "policyfuzz", "run", toy_file("print"), "--json"]
    ran = run_forked(command)
    assert json.loads(ran.stdout)["tests"] == 200
    assert "chatter" in ran.stderr


def test_check_lists_findings_and_fails_on_one(cli):
    assert "ok    agent baseline" in cli("check", toy_file()).stdout
    assert "FAIL  repeatability" in cli("check", toy_file("unseeded"), status=2).stdout
    assert not Path("out").exists()


def test_estimate_gives_the_exact_interval_or_an_upper_bound(cli):
    found = cli("estimate", toy_file(agent="bold"), "--tests=1000", "--json").json
    assert found["low"] < 0.25 < found["high"] < found["low"] + 0.06
    assert found["failing_inputs"]["start"]["low"] == pytest.approx(0.75, abs=0.01)
    none = cli("estimate", toy_file(), "--tests=100", "--json").json
    assert (none["failures"], none["low"]) == (0, 0)
    assert none["high"] == pytest.approx(1 - 0.025 ** (1 / 100))
