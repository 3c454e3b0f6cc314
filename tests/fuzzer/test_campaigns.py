"""Whole campaigns of every strategy, with real episodes."""

import functools
import threading
from contextlib import closing

import pytest

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from tests.fuzzer.scripted import QUICK, VARIANTS
from tests.support.services import toy
from tests.support.toys import line
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TESTS, CANCELLED_AT = 400, 240
PAIRS = [(strategy, "mountain-car") for strategy in VARIANTS]
PAIRS += [("portfolio", "gymnasium"), ("seqdivfuzz", "gymnasium")]
PLUG_IN = """
import numpy as np

from policyfuzz.plugins import Settings, Strategy


class SweepSettings(Settings):
    steps: int = 100


class Sweep(Strategy):
    settings_type = SweepSettings
    saved = ("position",)
    position = 0

    def ask(self, count):
        end = min(self.position + count, self.settings.steps)
        shares = np.arange(self.position, end)[:, None] / self.settings.steps
        self.position = end
        inputs = self.space.low + shares * (self.space.high - self.space.low)
        return self.case_factory.generated(inputs, generation=0), {}

    def tell(self, proposals, results, notes):
        pass


class Greedy(Sweep):
    def ask(self, count):
        return super().ask(count + 1)
"""


class Cancelling:
    """A fuzzer, and its session, that has its campaign cancelled in the middle of the search."""

    def __init__(self, fuzzer):
        self.plan, self._fuzzer, self._told = fuzzer.plan, fuzzer, 0

    def open(self, setup, snapshot):
        self._session = self._fuzzer.open(setup, snapshot)
        return self

    def tell(self, results):
        self._session.tell(results)
        before, self._told = self._told, self._told + len(results)
        if before < CANCELLED_AT <= self._told:
            self.cancel()

    def __getattr__(self, name):
        return getattr(self._session, name)


def begin_to_cancel(campaigns, name):
    """Holds the campaign's own thread until the request is in; `cancel` waits for the stop."""
    threading.Thread(target=campaigns.cancel, args=[name]).start()
    until(lambda: campaigns.supervisor._runs[name].stop_reason)


def subject(local, name):
    if name == "gymnasium":
        env = line(horizon=10)
        env["inputs"]["speed"] = {"choices": [0.02, 0.03, 0.04], "argument": "speed"}
        return {"env": env, "agent": toy(local, "bold")}
    # The short horizon makes crashes common enough for seqdivfuzz to train on.
    return {"env": {"name": name, "horizon": 105}, "validator": {"policy": "none"}}


@pytest.fixture(scope="module")
def run_once(local):
    @functools.cache
    def run(strategy, name):
        sizes = {"tests": TESTS, "batch_size": 40, "initial_size": 60}
        registered = strategy.removesuffix("-with-arms")
        settings = {registered: QUICK.get(strategy, {})}
        spec = subject(local, name) | sizes | {"strategy": registered, "settings": settings}
        spec["force"] = True
        return spec, local.run(**spec, workers=1)

    return run


@pytest.fixture(params=PAIRS, ids="-".join)
def unbroken(request, run_once):
    return run_once(*request.param)


def test_a_campaign_spends_its_budget_and_finds_crashes(unbroken):
    spec, summary = unbroken
    assert (summary.status, summary.tests, summary.errors) == ("finished", TESTS, 0)
    assert summary.crashes > 0
    arms = spec["settings"].get("portfolio", {}).get("arms", ())
    assert (summary.stopped > 0) == ("seqdivfuzz" in (spec["strategy"], *arms))


def test_two_workers_and_a_cancel_and_resume_leave_the_digest_as_it_is(local, remote, unbroken):
    spec, summary = unbroken
    # Only a strategy that stops episodes is called while they run, so it is reached over gRPC.
    fuzzer = Cancelling(remote.fuzzer if summary.stopped else local.fuzzer)
    others = {name: getattr(local, name) for name in ("simulation", "validation", "metrics")}
    with closing(LocalCampaigns(Backends(**others, fuzzer=fuzzer, workers=2))) as campaigns:
        name = f"{summary.id}-cancelled"
        fuzzer.cancel = functools.partial(begin_to_cancel, campaigns, name)
        campaigns.submit(CampaignSpec(**spec), name)
        *_, cancelled = campaigns.watch(name)
        assert cancelled.reason == "cancelled"
        assert CANCELLED_AT <= cancelled.tests < TESTS
        campaigns.resume(name, Resources())
        *_, resumed = campaigns.watch(name)
    assert (resumed.digest, resumed.remarks) == (summary.digest, summary.remarks)
    assert resumed.least_margins == summary.least_margins != {}
    assert resumed.tests_since_new_kind == summary.tests_since_new_kind is not None


@pytest.fixture
def plugged_in(local, tmp_path, monkeypatch):
    """Installs a distribution that registers strategies, and returns a way to run them."""
    (tmp_path / "sweeping.py").write_text(PLUG_IN)
    (metadata := tmp_path / "sweeping-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: sweeping\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[policyfuzz.strategies]\n"
        "sweep = sweeping:Sweep\ngreedy = sweeping:Greedy\nlost = sweeping:Lost\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = {
        "env": line(),
        "agent": toy(local, "bold"),
        "tests": 100,
        "batch_size": 8,
        "force": True,
    }
    return lambda strategy, **more: local.run(**spec, strategy=strategy, **more)


def test_an_installed_strategy_runs_with_its_own_settings(local, plugged_in):
    summary = plugged_in("sweep", settings={"sweep": {"steps": 20}})
    assert summary.reason == "exhausted"
    tables = CampaignDirectory(local.root / summary.id).tables(["input"])
    inputs = [row for table in tables for row in table["input"].to_pylist()]
    assert inputs == [[step / 20] for step in range(20)]


def test_a_faulty_plug_in_is_named(plugged_in):
    assert "'greedy' should return" in plugged_in("greedy").remarks[0]
    with pytest.raises(SetupError, match="strategy 'lost'"):
        plugged_in("lost")
