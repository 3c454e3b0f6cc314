import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from policyfuzz.cli import main
from tests.support.services import services_in

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Tests run side by side, and their tiny networks gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Nor should each command start a worker for every core; a test that needs more asks for them.
os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")
_SLOWEST_FIRST = (
    "carla/test_campaigns",
    "deployment/",
    "dashboard/",
    "jobs/",
    "campaign/test_processes",
    "repair/",
    "agent/test_third_party",
    "client/",
    "fuzzer/test_campaigns",
)


def pytest_collection_modifyitems(items):
    """A file runs in one worker, so a slow one that started last would leave a core idle."""
    items.sort(key=lambda item: [f"tests/{name}" not in item.nodeid for name in _SLOWEST_FIRST])


@pytest.fixture(scope="module", params=["local", "grpc"])
def services(request, tmp_path_factory):
    """Runs a test against both implementations of each Protocol."""
    with services_in(tmp_path_factory.mktemp("store"), request.param == "grpc") as made:
        yield made


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with services_in(tmp_path_factory.mktemp("store")) as made:
        yield made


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
