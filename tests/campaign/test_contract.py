"""What every campaign service must do, local or remote."""

import hashlib
import struct

import pytest

from policyfuzz import Campaign
from policyfuzz_services.campaign import checkpointer
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Outcome, Verdict
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import generate_name
from tests.support.services import slow_over_grpc, toy
from tests.support.toys import line


def spec(services, **changes):
    policies = {"agent": toy(services, "bold"), "validator": toy(services, "careless")}
    search = {"strategy": "mdpfuzz", "tests": 100, "batch_size": 50, "force": True}
    return {"env": line(), **policies, **search, **changes}


def rows(services, summary, **options):
    return Campaign(services.root / summary.id).tests(**options).to_pylist()


def test_the_summary_agrees_with_the_rows(services):
    summary = services.run(**spec(services, force=False))
    tests = rows(services, summary)
    assert (summary.status, summary.reason, summary.progress) == ("finished", "budget", 1)
    assert [test["id"] for test in tests] == list(range(100))
    for test in tests:
        (start,) = test["input"]
        assert test["outcome"] == ("crash" if start > 0.75 else "pass")
        assert test["verdict"] == (
            "unconfirmed" if start > 0.9 else "valid" if start > 0.75 else None
        )
    valid = [test for test in tests if test["verdict"] == "valid"]
    assert summary.valid == len(valid) > 0
    assert summary.crashes - summary.valid == summary.unconfirmed > 0
    assert summary.unique_crashes == len({test["input"][0] for test in valid})
    assert summary.distinct_crashes == len({test["trajectory_hash"] for test in valid})

    digest = b""
    for test in tests:
        codes = Outcome[test["outcome"].upper()], Verdict[(test["verdict"] or "none").upper()]
        fields = *test["input"], test["return"], test["env_seed"], *codes, test["steps"]
        digest = hashlib.sha256(digest + struct.pack("<2d4q", *fields)).digest()
    assert summary.digest == digest.hex()


def test_the_default_strategy_is_the_portfolio_unless_the_input_is_only_a_seed(local):
    brief = spec(local, strategy=None, tests=20)
    assert local.run(**brief).strategy == "portfolio"
    assert local.run(**brief | {"env": line(inputs={})}).strategy == "random"


def test_campaigns_that_start_in_the_same_second_get_different_names():
    assert len({generate_name("mountain-car", "random") for _ in range(1_000)}) == 1_000


def test_many_inputs_with_one_trajectory_are_one_distinct_crash(local):
    inputs = {
        "start": {"choices": [0.99], "option": "start"},
        "x": {"range": [0, 1], "option": "x"},
    }
    summary = local.run(**spec(local, env=line(inputs=inputs), validator=None))
    assert (summary.crashes, summary.distinct_crashes) == (100, 1)
    assert summary.unique_crashes > 80


@slow_over_grpc
def test_the_seed_decides_the_digest_and_the_workers_do_not(services):
    one, three = (services.run(**spec(services, workers=count)).digest for count in (1, 3))
    assert one == three != services.run(**spec(services, seed=1)).digest


@slow_over_grpc
def test_a_timed_campaign_is_a_prefix_of_a_longer_one(services):
    fixed = {"initial_size": 10, "lag": 3, "batch_size": 7}
    timed = services.run(**spec(services, tests=None, time=0.05, **fixed))
    assert (timed.status, timed.reason) == ("finished", "budget")
    longer = services.run(**spec(services, tests=timed.tests + 10, **fixed))
    inputs = [[test["input"] for test in rows(services, summary)] for summary in (timed, longer)]
    assert inputs[0] == inputs[1][:-10] != []


@slow_over_grpc
def test_a_cancelled_campaign_resumes_to_the_same_digest(services):
    def cancel_after(tests):
        next(summary for summary in services.campaigns.watch(campaign) if summary.tests > tests)
        stopped = services.campaigns.cancel(campaign)
        assert (stopped.status, stopped.reason) == ("interrupted", "cancelled")
        assert stopped in services.campaigns.summaries()
        return stopped

    # It cannot end by itself, and is a prefix of any longer campaign.
    settings = spec(services, tests=10**9, initial_size=20, lag=2)
    campaign = services.campaigns.submit(CampaignSpec(**settings)).id
    first = cancel_after(0)
    services.campaigns.resume(campaign, Resources(workers=1))
    second = cancel_after(first.tests)
    whole = services.run(**settings | {"tests": second.tests})
    assert (second.digest, len(rows(services, second))) == (whole.digest, whole.tests)
    assert services.campaigns.resume(whole.id, Resources()) == whole


def test_a_varying_seed_is_new_for_fresh_inputs_and_inherited_by_mutants(local):
    tests = rows(local, local.run(**spec(local, env_seed="vary")))
    roots = [test for test in tests if test["parent"] is None]
    assert len({test["env_seed"] for test in roots}) == len(roots) == 10
    assert all(test["env_seed"] == tests[test["root"]]["env_seed"] for test in tests)


def test_a_budget_within_the_initial_phase_says_so(services):
    summary = services.run(**spec(services, tests=50, initial_size=500))
    assert (summary.tests, summary.reason) == (50, "budget")
    assert "search-not-guided" in [notice.code for notice in summary.notices]


def test_a_finite_space_ends_when_it_is_used_up(services):
    env = line(inputs={"start": {"choices": [0.1, 0.2, 0.3, 0.99], "option": "start"}})
    summary = services.run(**spec(services, env=env, strategy="random"))
    assert (summary.status, summary.reason, summary.tests) == ("finished", "exhausted", 4)


@slow_over_grpc
def test_errors_are_rows_with_their_case_and_too_many_stop_the_campaign(services):
    summary = services.run(
        **spec(services, env=line("raise"), tests=2_000, max_errors=3, strategy="random")
    )
    assert (summary.status, summary.reason) == ("failed", "errors")
    broken = [test for test in rows(services, summary) if test["outcome"] == "error"]
    assert summary.errors == len(broken) >= 3
    assert f"Test {broken[0]['id']} (start=0.3" in summary.remarks[0]
    assert "the gearbox jammed" in broken[0]["error"]


def test_every_crash_keeps_its_actions_and_only_states_are_capped(local):
    summary = local.run(**spec(local, keep_megabytes=0.001))
    crashes = rows(local, summary, crashes=True, actions=True)
    assert all(crash["actions"] == [1] * crash["steps"] for crash in crashes)
    assert "states-not-kept" in [notice.code for notice in summary.notices]


def test_the_memory_limit_stops_a_campaign_at_a_checkpoint(local, monkeypatch):
    monkeypatch.setattr(checkpointer, "_MIN_INTERVAL_SECONDS", 0)
    summary = local.run(**spec(local, tests=10**9, memory_gigabytes=1e-6))
    assert (summary.status, summary.reason) == ("failed", "memory")
    assert len(rows(local, summary)) == summary.tests > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "mdpfuz"}, "did you mean 'mdpfuzz'"),
        ({"agent": None}, "has no bundled agent"),
        ({"settings": {"mdpfuzz": {"size": 1}}}, "unknown key 'size'"),
        ({"env": line(inputs={}), "strategy": "mdpfuzz"}, "only a seed"),
    ],
)
def test_a_wrong_spec_creates_nothing(services, changes, message):
    before = services.campaigns.summaries()
    with pytest.raises(SetupError, match=message):
        services.run(**spec(services, **changes))
    assert services.campaigns.summaries() == before


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "checkpoint"), [({}, 4), ({"checkpoint": 30}, 30)])
def test_the_default_pause_lies_within_the_episodes(local, settings, checkpoint):
    env = line(horizon=100, inputs={"start": {"range": [0.51, 0.54], "option": "start"}})
    strategy = {"strategy": "seqdivfuzz", "settings": {"seqdivfuzz": settings}}
    summary = local.run(**spec(local, env=env, **strategy, tests=5))
    stored = CampaignDirectory(local.root / summary.id).manifest.spec
    assert stored.settings["seqdivfuzz"]["checkpoint"] == checkpoint
