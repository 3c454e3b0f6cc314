"""A declaration that takes no effect is refused, and what cannot be known is said."""

import json
from pathlib import Path

import pytest

import policyfuzz
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.campaign import baselines
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.runtime.user_code import CodeAccess
from tests.support import faulty_environments
from tests.support.services import services_in, slow_over_grpc, toy
from tests.support.toys import line, named

CLIFF = {"start": {"range": [0.5, 1], "option": "start"}}


@pytest.fixture(autouse=True)
def few_cases(monkeypatch):
    monkeypatch.setattr(baselines, "_THOROUGH_CASES", 10)


def steering(services):
    return services.stored(function_bundle(faulty_environments.named("steer")))


def doubtful(services, env, agent):
    findings = services.campaigns.check(CampaignSpec(env=env, agent=agent))
    return {f.name: f.passed for f in findings if f.caution or not f.passed}


def codes(summary):
    return [notice.code for notice in summary.notices]


@slow_over_grpc
def test_a_sound_campaign_has_no_caution(services):
    summary = services.run(env=line(), agent=toy(services, "bold"), strategy="random", tests=50)
    assert summary.crashes and summary.remarks == []


@slow_over_grpc
def test_an_info_key_that_no_step_has_is_refused_with_the_nearest(services):
    env = faulty_environments.spec("Labelled", crash={"info": "ground"}, horizon=1)
    assert doubtful(services, env, steering(services))["info key"] is False
    with pytest.raises(SetupError, match=r"key 'ground'.*did you mean 'grounded'"):
        services.run(env=env, agent=steering(services))
    forced = services.run(env=env, agent=steering(services), tests=5, force=True)
    assert codes(forced)[0] == "setup-refuted" and "'grounded'" in forced.cautions[0]


def test_a_key_that_is_set_on_a_crash_alone_runs_with_a_caution_until_it_is_seen(local):
    starts = {"start": {"choices": [*range(-20, 0), 1.3], "option": "start"}}
    env = faulty_environments.spec("Sparse", crash={"info": "grounded"}, horizon=2)
    unseen = local.run(env=env, agent=steering(local), tests=20)
    assert "info-key-unseen" in codes(unseen)
    seen = local.run(env=env | {"inputs": starts}, agent=steering(local), tests=21, batch_size=7)
    assert seen.crashes == 1
    assert "info-key-unseen" not in codes(seen)


@pytest.mark.parametrize(
    "env",
    [
        {"name": "Pendulum-v1", "crash": "terminated", "horizon": 5},
        {"name": "Hopper-v5", "arguments": {"terminate_when_unhealthy": False}, "horizon": 5},
    ],
)
def test_a_rule_on_a_termination_that_cannot_come_is_refused(local, env):
    name = "rest_three" if "Hopper" in env["name"] else "timid"
    with pytest.raises(SetupError, match="never terminates"):
        local.run(env=env, agent=toy(local, name))


def test_a_rule_that_nothing_has_met_is_a_caution(local):
    env = line(crash={"return_below": -1e6, "terminated": False}, horizon=1, inputs={})
    assert doubtful(local, env, toy(local, "timid")) == {"crash rule": True}


def test_a_horizon_beyond_the_environment_s_own_limit_is_a_caution(local):
    limit = {"name": "gymnasium.wrappers:TimeLimit", "arguments": {"max_episode_steps": 3}}
    assert doubtful(local, line(wrappers=[limit]), toy(local, "bold"))["horizon"] is True


@slow_over_grpc
def test_falls_that_a_custom_rule_lets_pass_are_counted(services):
    env = line(inputs={"start": {"range": [0.8, 1], "option": "start"}}, crash={"return_below": -9})
    summary = services.run(env=env, agent=toy(services, "bold"), strategy="random", tests=12)
    assert summary.crashes == 0
    assert {n.code: n.facts for n in summary.notices}["unjudged-ending"] == {"episodes": 12}


def test_an_ending_that_is_known_as_a_success_is_not(local):
    env = {"name": "MountainCar-v0", "crash": {"return_below": -199}}
    summary = local.run(env=env, agent=local.bundled("mountain-car-ppo"), tests=5)
    assert (summary.crashes, summary.cautions) == (0, [])


def test_a_crash_on_which_the_validator_breaks_is_unchecked_and_counts(local):
    starts = {"start": {"choices": [0.31, 0.9], "option": "start"}}
    env = line(inputs=starts, crash={"return_below": -1})
    policies = {"agent": toy(local, "bold"), "validator": toy(local, "dizzy")}
    summary = local.run(env=env, **policies, strategy="random", tests=2, force=True)
    tests = policyfuzz.Campaign(local.root / summary.id).tests().to_pylist()
    assert {(test["verdict"], bool(test["error"])) for test in tests} == {
        ("unchecked", True),
        ("unconfirmed", False),
    }
    assert (summary.unique_crashes, summary.errors) == (1, 1)


@pytest.mark.slow
def test_unconfirmed_crashes_are_a_caution_everywhere_and_can_be_gated(cli):
    document = {"env": line(inputs=CLIFF), "tests": 40}
    Path("c.json").write_text(json.dumps(document | {"agent": named("bold")}))
    same = ("c.json", "--validator", named("bold"), "--out=out")
    text = cli("run", *same, "--fail-on-avoidable-crash").stdout
    summary = cli(
        "resume", "out", "--fail-on-any-crash", "--fail-on-avoidable-crash", "--json", status=1
    ).json
    (caution,) = summary["cautions"]
    facts = {notice["code"]: notice["facts"] for notice in summary["notices"]}
    assert facts["unconfirmed-crashes"] == dict.fromkeys(
        ("unconfirmed", "crashes"), summary["crashes"]
    )
    assert f"\nCaution: {caution}" in text
    assert caution in cli("report", "out", "--json").json["cautions"]
    found = cli("triage", "out", "--cases=20", "--trust-code", "--json").json
    assert "shared-crashes" in [notice["code"] for notice in found["notices"]]
    assert [mode["shared"] for mode in found["modes"]] == [True]
    assert (found["unique_crashes"], found["shared_crashes"]) == (0, found["unexplained"]["of"])


@pytest.mark.slow
def test_information_stands_apart_from_cautions(cli):
    document = {"env": line(inputs=CLIFF), "agent": named("bold"), "keep_megabytes": 1e-4}
    Path("c.json").write_text(json.dumps(document))
    text = cli("run", "c.json", "--tests=50", "--strategy=random", "--out=out").stdout
    summary = cli("show", "out", "--json").json
    (remark,) = summary["remarks"]
    assert (summary["notices"][0]["code"], summary["cautions"]) == ("states-not-kept", [])
    assert f"\n{remark}" in text and "Caution" not in text
    cli("report", "out")
    assert f'<p class="information">{remark[:12]}' in Path("out/report.html").read_text()


def test_a_server_does_not_offer_a_flag_that_it_lacks(tmp_path):
    with (
        services_in(tmp_path, over_grpc=True, code=CodeAccess(on_server=True)) as served,
        pytest.raises(SetupError, match="a server never runs") as refused,
    ):
        served.run(env=line(), agent=toy(served, "bold"))
    assert "--trust-code" not in str(refused.value)


def test_a_generator_that_the_seed_misses_is_named(local):
    for name, due in (("OwnGenerator", True), ("ReseededGenerator", False)):
        found = doubtful(local, faulty_environments.spec(name, inputs=CLIFF), steering(local))
        assert ("generator rng" in found) == due


def test_a_nested_info_key_is_refused_and_one_that_is_put_together_is_not(local):
    for key, passed in (("grounded", False), ("hit_pier", True)):
        env = faulty_environments.spec("Reporting", crash={"info": key})
        assert doubtful(local, env, steering(local))["info key"] is passed


@pytest.mark.slow
def test_a_default_rule_on_rewards_is_refused_under_a_wrapper_that_changes_them(local):
    clipped = {"name": "gymnasium.wrappers:ClipReward", "arguments": {"min_reward": -1}}
    env = {"name": "LunarLander-v3", "wrappers": [clipped]}
    assert doubtful(local, env, steering(local))["rewards"] is False
    declared = doubtful(local, env | {"crash": {"last_reward_below": -99}}, steering(local))
    assert declared["terminations"] and "rewards" not in declared
