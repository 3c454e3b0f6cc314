"""Fixtures and settings that all tests share."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from policyfuzz.cli import main
from policyfuzz_services.campaign import preflight
from tests.support.fork_server import fork_child_processes
from tests.support.services import services_in

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Tests run side by side, and their tiny networks gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Nor should each command start a worker for every core; a test that needs more asks for them.
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")
fork_child_processes()


def pytest_collection_modifyitems(items):
    """Puts the files with the most slow tests first.

    A file runs in one worker, so a slow one that started last would leave a core idle.
    """
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_tests[item.path])


@pytest.fixture(scope="module", params=["local", "grpc"])
def services(request, tmp_path_factory):
    """Runs a test against both implementations of each Protocol."""
    with services_in(tmp_path_factory.mktemp("store"), request.param == "grpc") as services:
        yield services


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with services_in(tmp_path_factory.mktemp("store")) as services:
        yield services


@pytest.fixture
def brief_repeatability_check(monkeypatch):
    """Cuts the preflight's reruns of single cases, which are most of a small campaign's work."""
    monkeypatch.setattr(preflight, "_BRIEF_REPEATS", 8)
    monkeypatch.setattr(preflight, "_THOROUGH_REPEATS", 8)


@pytest.fixture(scope="session")
def third_party():
    """The folder of third-party agents; see CONTRIBUTING.md."""
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        pytest.skip("POLICYFUZZ_TEST_DATA is not set")
    folder = Path(data, "agents").resolve()
    assert folder.is_dir(), f"POLICYFUZZ_TEST_DATA is set, but {folder} is missing"
    return folder


@dataclass
class Ran:
    """The exit status and the output of a command."""

    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty working directory, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.stderr or "--verbose" in arguments
        return Ran(result.exit_code, result.stdout, result.stderr)

    return run
