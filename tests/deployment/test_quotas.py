"""Caps, idle streams, cut-off streams, late writes and retries, on servers in this process."""

import itertools
from contextlib import ExitStack, closing

import numpy as np
import pytest

from policyfuzz_protos.v1 import metrics_pb2 as pb
from policyfuzz_protos.v1.metrics_pb2_grpc import MetricsServiceStub
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import (
    LimitError,
    OverloadedError,
    SetupError,
    UnavailableError,
)
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.services import FuzzerSetup, PolicyStart
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.summary import Checkpoint
from policyfuzz_services.metrics import wire as metrics_wire
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.retries import make_retrier
from policyfuzz_services.runtime.rpc import quotas
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.messages import pack
from policyfuzz_services.runtime.rpc.probe import is_serving
from policyfuzz_services.runtime.user_code import CodeAccess
from tests.metrics.test_contract import create, record, stored_ids
from tests.support.services import services_in
from tests.support.waiting import until

CAR = EnvironmentSpec(name="mountain-car")
CASE = Cases.of(np.array([[-0.5, 0.0]]))


@pytest.fixture
def served(tmp_path):
    with services_in(tmp_path, over_grpc=True) as services:
        yield services


@pytest.fixture
def to_metrics(served):
    with closing(Connection("metrics", served.addresses["metrics"])) as connection:
        yield connection


def admits(simulation):
    try:
        simulation.reset(CAR, CASE).close()
    except OverloadedError:
        return False
    return True


def test_a_full_server_refuses_streams_but_answers_health_checks_and_calls(served):
    with ExitStack() as opened:
        for _ in range(quotas.STREAMS):
            opened.enter_context(closing(served.simulation.reset(CAR, CASE)))
        for _ in range(quotas.THREADS - quotas.STREAMS + 1):
            with pytest.raises(OverloadedError, match="limit of 192 open streams"):
                served.simulation.reset(CAR, CASE)
        assert is_serving(served.addresses["simulation"], seconds=60)
        assert served.simulation.describe(CAR).horizon == 200
    until(lambda: admits(served.simulation))


@pytest.mark.slow
def test_an_idle_session_is_released_and_a_campaign_s_fuzzer_is_not(monkeypatch, tmp_path):
    monkeypatch.setattr(quotas, "STREAMS", 1)
    monkeypatch.setattr(quotas, "IDLE_SECONDS", 3.0)
    with services_in(tmp_path, over_grpc=True) as served:
        manifest, _ = create(served, "idle")
        setup = FuzzerSetup(spec=manifest.spec, environment=manifest.environment)
        with closing(served.fuzzer.open(setup)) as fuzzer:
            episodes = served.simulation.reset(CAR, CASE)
            until(lambda: admits(served.simulation))
            with pytest.raises(UnavailableError):
                episodes.step(np.array([0]), np.array([1]))
            assert len(fuzzer.ask(1)) == 1


@pytest.mark.parametrize(("idle_seconds", "fetches"), [(3_600, 1), (0, 2)])
def test_a_policy_is_cached_until_it_has_lain_idle(local, idle_seconds, fetches):
    fetched = []

    def fetch(policy):
        fetched.append(policy)
        return bundled_agents()[policy].read_bytes()

    agent = LocalAgent(fetch, CodeAccess(), idle_seconds)
    spaces, policy = local.simulation.describe(CAR).spaces, PolicySpec(policy="mountain-car-ppo")
    for _ in range(2):
        agent.open(PolicyStart(policy=policy, spaces=spaces, seeds=np.zeros(1, dtype=np.uint64)))
        assert agent.release_idle() == fetches - 1
    assert len(fetched) == fetches


def test_an_endless_upload_is_cut_short_at_the_limit(to_metrics, monkeypatch):
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 3 * limits.MIB)
    endless = itertools.repeat(pb.PutPolicyRequest(data=bytes(limits.MIB)))
    with pytest.raises(LimitError, match="3 MiB"):
        to_metrics.call(MetricsServiceStub(to_metrics.channel).PutPolicy, endless)


def test_a_stream_that_ends_early_writes_nothing(served, to_metrics, monkeypatch):
    manifest, summary = create(served, "cut")
    stub = MetricsServiceStub(to_metrics.channel)
    half_a_commit = pack(pb.CommitRequest, summary=summary.replace(tests=9), state=b"12", size=4)
    half_a_policy = pb.PutPolicyRequest(data=b"12", size=4)
    for method, request in [(stub.Commit, half_a_commit), (stub.PutPolicy, half_a_policy)]:
        with pytest.raises(SetupError, match="brought 2 bytes, but announced 4"):
            to_metrics.call(method, iter([request]))

    monkeypatch.setattr(
        "policyfuzz_services.domain.records.Tests.split", lambda tests, _: [tests[:2]]
    )
    with pytest.raises(SetupError, match="brought 2 tests, but announced 4"):
        record(served, manifest, "cut", 0, 4)
    assert served.metrics.summarise("cut").tests == 0
    assert not list((served.root / "cut" / "tests").iterdir())


def test_a_write_that_comes_after_a_reopening_is_refused(served, to_metrics):
    manifest, summary = create(served, "late")
    record(served, manifest, "late", 0, 5)
    successor = metrics_wire.RemoteMetrics(to_metrics)
    successor.reopen("late")
    with pytest.raises(UnavailableError, match="lease"):
        served.metrics.commit(Checkpoint(summary.replace(tests=5)))
    with pytest.raises(UnavailableError, match="lease"):
        record(served, manifest, "late", 0, 2)
    assert stored_ids(served.root / "late") == []
    successor.commit(Checkpoint(summary.replace(status="interrupted")))
    assert served.metrics.summarise("late").status == "interrupted"


def attempts_before_giving_up(error, progresses):
    """Counts up to 1,000."""
    attempts = []

    def fail():
        attempts.append(None)
        if len(attempts) < 1_000:
            raise error("Not now.")

    retry = make_retrier(5, sleep=lambda _: None, progress=lambda: progresses * len(attempts))
    try:
        retry(fail)
    except error:
        assert len(attempts) < 1_000
    return len(attempts)


def test_patience_is_spent_only_on_failures_without_progress():
    assert attempts_before_giving_up(SetupError, progresses=True) == 1
    assert 1 < attempts_before_giving_up(UnavailableError, progresses=False) < 110
    assert attempts_before_giving_up(UnavailableError, progresses=True) == 1_000
    assert attempts_before_giving_up(OverloadedError, progresses=False) == 1_000
