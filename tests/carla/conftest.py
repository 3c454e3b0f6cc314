import importlib.util
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.environments.carla.servers import named_servers
from tests.carla.stand_in.handle import StandIn


@pytest.fixture(scope="module")
def running_stand_in():
    if importlib.util.find_spec("carla") is None:
        pytest.skip("the carla package has no wheel for this platform")
    with closing(StandIn()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv(locations.CARLA, server.address)
        yield server
        named_servers().close()


@pytest.fixture
def stand_in(running_stand_in):
    """The one named server. No test may leave an actor on it, or run two episodes at once."""
    running_stand_in.inject()
    yield running_stand_in
    report = running_stand_in.report()
    assert report["actors"] == []
    assert not report.get("overlaps")


@pytest.fixture
def unconnected(stand_in):
    """The server as a new process would find it."""
    named_servers().close()
    stand_in.inject()
    yield stand_in
    named_servers().close()


@pytest.fixture
def spare():
    with closing(StandIn()) as server:
        yield server


class Checkout:
    def __init__(self, folder):
        # The name has what XML and a shell would trip over.
        self.path = folder / "P<C> & 'LA'"
        shutil.copytree(Path(__file__).with_name("substitute"), self.path)
        self._journal = self.path / "journal.jsonl"
        self.forget()

    def forget(self):
        self._journal.write_text("")

    def noted(self, event):
        entries = map(json.loads, self._journal.read_text().splitlines())
        return [entry for entry in entries if entry["event"] == event]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    substitute = Checkout(tmp_path)
    monkeypatch.setenv(locations.PCLA, str(substitute.path))
    return substitute
