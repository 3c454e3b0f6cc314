"""Standard output, exit statuses, and the meaning of paths."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.runtime.files import resolve_in_folder
from tests.analysis.stored import crashing, write_campaign

POLICYFUZZ = [sys.executable, "-m", "policyfuzz"]
needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
NOISY = """
import atexit, ctypes, os, subprocess, sys
from policyfuzz.cli.command import Output, command

@command()
def noisy():
    ctypes.CDLL(None).printf(b"from C\\n")
    subprocess.run([sys.executable, "-c", "print('from a child')"])
    atexit.register(os.write, 1, b"at exit\\n")
    {}
    return Output({{"answer": 42}}, "")

noisy(["--json"])
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_campaign(tmp_path_factory.mktemp("output") / "stored", crashing(3)).path


def redirected(redirection, *arguments, **streams):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *POLICYFUZZ, *map(str, arguments)]
    return subprocess.run(command, capture_output=not streams, text=True, **streams)


@pytest.mark.slow
@needs_full_disk
@pytest.mark.parametrize(
    ("redirection", "arguments"),
    [
        (">/dev/full", ["show"]),
        (">/dev/full", ["show", "--json"]),
        (">/dev/full", ["export"]),
        (">/dev/full", ["export", "--format=parquet"]),
        (">&-", ["show", "--json"]),
        (">&-", ["export"]),
    ],
)
def test_an_answer_that_cannot_be_written_is_status_3(stored, redirection, arguments):
    ran = redirected(redirection, *arguments, stored)
    assert ran.returncode == 3
    assert ran.stderr.startswith("Error: Cannot write to standard output")
    assert ran.stderr.count("\n") == 1


def test_a_reader_that_has_gone_is_status_3(stored):
    reader, writer = os.pipe()
    os.close(reader)
    ran = redirected("", "export", stored, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr.count("\n")) == (3, 1)


@pytest.mark.slow
@needs_full_disk
def test_a_message_that_cannot_be_written_changes_neither_status_nor_answer(stored):
    assert redirected(">/dev/full 2>&1", "show", stored).returncode == 3
    for redirection in ("2>/dev/full", "2>&-"):
        ran = redirected(redirection, "show", stored / "absent", "--json")
        assert ran.returncode == 2 and "no campaign" in json.loads(ran.stdout)["error"]


def test_an_export_to_a_named_pipe_goes_through_it(stored, tmp_path):
    os.mkfifo(pipe := tmp_path / "tests.jsonl")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    policyfuzz.Campaign(stored).export(pipe)
    with os.fdopen(reader) as rows:
        assert [json.loads(row)["id"] for row in rows] == list(range(12))


def test_what_native_code_and_children_print_stays_out_of_the_answer():
    ran = subprocess.run([sys.executable, "-c", NOISY.format("")], capture_output=True, text=True)
    assert (ran.returncode, json.loads(ran.stdout)) == (0, {"answer": 42})
    assert set(ran.stderr.splitlines()) == {"from C", "from a child", "at exit"}


@pytest.mark.parametrize("code", ["", "1"])
def test_code_that_exits_is_status_3(code):
    program = NOISY.format(f"sys.exit({code})")
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.returncode == 3 and "sys.exit" in json.loads(ran.stdout)["error"]


@pytest.mark.parametrize("out", ["runs\\first", "~/first", "caf\udce9"])
def test_a_path_means_the_same_in_every_command(cli, tmp_path, monkeypatch, out):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    options = ["--env=mountain-car", "--strategy=random", "--tests=20", "--workers=1", "--force"]
    digest = cli("run", *options, f"--out={out}", "--json").json["digest"]
    assert (Path(out).expanduser() / "manifest.json").is_file()
    assert cli("show", out, "--json").json["digest"] == digest
    assert cli("resume", out, "--json").json["digest"] == digest
    assert policyfuzz.Campaign(out).summary.digest == digest


def test_a_backslash_in_a_campaign_file_is_a_slash_unless_that_file_exists(tmp_path):
    assert resolve_in_folder(tmp_path, "models\\a.zip") == str(tmp_path / "models" / "a.zip")
    (tmp_path / "models\\a.zip").touch()
    assert resolve_in_folder(tmp_path, "models\\a.zip") == str(tmp_path / "models\\a.zip")
