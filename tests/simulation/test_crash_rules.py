"""A declared crash rule adds to the known failure, and what a set-up leaves open is a notice."""

import functools

import numpy as np
import pytest

from policyfuzz_protos.v1 import environment_pb2
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.gates import drop_settled_notices, merge_stage_notices
from policyfuzz_services.domain.notices.environments import (
    CRASH_RULE_UNMET,
    REQUIREMENT_UNTESTED,
    UNJUDGED_ENDING,
)
from policyfuzz_services.domain.records import Cases, Flag
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.rpc.messages import pack, unpack
from tests.rollout.courier import courier, named
from tests.support.services import rollout, toy

pytestmark = pytest.mark.usefixtures("brief_repeatability_check")
NEVER = {"function": named("never")}
SEEDS = Cases.of(np.arange(3.0)[:, None])


@pytest.mark.parametrize(
    ("name", "rule", "crashes"),
    [
        ("CartPole-v1", NEVER, True),
        ("CartPole-v1", {"return_below": 0}, True),
        ("CartPole-v1", NEVER | {"terminated": False}, False),
        ("MountainCar-v0", NEVER, True),
        ("MountainCar-v0", NEVER | {"truncated": False}, False),
        ("LunarLander-v3", {"last_reward_below": -500}, True),
        ("LunarLander-v3", NEVER | {"terminated": 0}, False),
    ],
)
def test_the_known_failure_counts_unless_its_ending_is_declared_fine(services, name, rule, crashes):
    results = rollout(services, {"name": name, "crash": rule}, toy(services, "bold"), SEEDS)
    assert results.crashed.tolist() == [crashes] * 3
    assert not results.flags.any()


def test_the_known_penalty_counts_when_a_wrapper_adds_other_rewards_to_it(local):
    env = {"name": "LunarLander-v3", "wrappers": [named("SumRewards")]}
    results = rollout(local, env, toy(local, "bold"), Cases.of(np.arange(24.0)[:, None]))
    assert results.crashed.all()


@pytest.mark.parametrize(("success", "is_fine"), [(1.0, True), (0.4, False), ("no", False)])
def test_only_a_whole_success_makes_a_termination_fine(local, success, is_fine):
    env = courier(name=named("Reporting"), arguments={"success": success}, crash=NEVER)
    results = rollout(local, env, local.stored(function_bundle(named("rides"))), SEEDS[:1])
    assert results.has(Flag.UNJUDGED_END).tolist() == [not is_fine]


def test_a_bound_on_the_return_takes_the_place_of_the_known_one():
    known = CrashRule(return_below=-500)
    assert CrashRule(info="hit").merge_with_known(known).return_below == -500
    assert CrashRule(return_below=0).merge_with_known(known).return_below == 0
    assert CrashRule(return_below=-900).merge_with_known(known).return_below == -900


@pytest.mark.parametrize(
    "stated",
    [{"terminated": False}, {"return_below": 0}, {"truncated_early": False, "info": "hit"}],
)
def test_false_and_0_are_not_unset_when_stored_or_sent(stated):
    rule = CrashRule(**stated)
    assert rule.model_dump() == stated
    assert unpack(CrashRule, pack(environment_pb2.CrashRule, **dict(rule))) == rule


@pytest.mark.slow
def test_a_rule_that_an_earlier_release_stored_keeps_its_meaning_and_blocks_a_pass(services):
    rule = CrashRule(return_below=1.0, replaces_known=True)
    assert CrashRule.model_validate_json(rule.model_dump_json()) == rule
    env = {"name": "CartPole-v1", "crash": rule}
    summary = services.run(env=env, agent=toy(services, "bold"), strategy="random", tests=5)
    assert summary.crashes == 0
    assert "earlier-crash-rule" in [notice.code for notice in summary.notices if notice.is_blocking]


def test_a_rule_that_names_no_failure_is_refused_without_requirements(local):
    with pytest.raises(SetupError, match="What counts as a crash"):
        local.simulation.describe(EnvironmentSpec(name="CartPole-v1", crash={"terminated": False}))


def test_a_time_limit_under_repeated_actions_does_not_cut_episodes_short(local):
    env = {"name": "CartPole-v1", "horizon": 6, "wrappers": [named("RepeatAction")]}
    results = rollout(local, env, toy(local, "bold"), SEEDS)
    assert results.steps.tolist() == [3] * 3
    assert not results.has(Flag.CUT_SHORT).any()


def lag(at):
    return {"lag": {"kind": "action_delay", "by": 1, "at": at}}


LOAD_AS_ATTRIBUTE = {"load": {"range": [0, 1], "attribute": "load"}}
HILL = {"hill": {"kind": "slope", "degrees": 3}}
TIMED = {"step_seconds": None, "requirements": {"it": "always[0, 0.5s](not info.swerve)"}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"name": named("Filmed"), **TIMED}, ["step-time-assumed"]),
        (
            {"name": named("Fragile"), "crash": NEVER, **TIMED},
            ["crash-rule-unmet", "step-time-assumed"],
        ),
        ({"crash": NEVER}, ["crash-rule-unmet"]),
        ({"name": "Pendulum-v1", "inputs": {}, "crash": None}, ["crash-rule-unmet"]),
        ({"inputs": LOAD_AS_ATTRIBUTE}, []),
        (
            {
                "name": "Hopper-v5",
                "inputs": {},
                "horizon": 99,
                "step_seconds": None,
                "disturbances": HILL,
            },
            ["slope-unseen"],
        ),
        ({"name": named("Forgetful"), "inputs": LOAD_AS_ATTRIBUTE}, ["stale-first-observation"]),
        ({"disturbances": lag({"range": [0, "1s"]})}, []),
        ({"disturbances": lag({"normal": [4, 1], "range": [0, 12]})}, []),
        ({"disturbances": lag({"range": [0, "2s"]})}, ["disturbance-too-late"]),
        ({"requirements": {"it": "always[0, 2s](not info.swerve)"}}, ["window-cut"]),
    ],
)
def test_what_the_declarations_leave_open(local, changes, expected):
    findings = local.simulation.examine(EnvironmentSpec(**courier(**changes)))
    assert [notice.code for finding in findings for notice in finding.notices] == expected


def test_a_broken_requirement_does_not_show_that_the_crash_rule_can_be_met(local):
    env = courier("always(observation[0] < 0.7)", crash=NEVER)
    agent = local.stored(function_bundle(named("rides")))
    summary = local.run(env=env, agent=agent, strategy="random", tests=20)
    assert summary.crashes and "crash-rule-unmet" in [notice.code for notice in summary.notices]


def test_one_stage_of_a_signoff_can_settle_the_doubts_of_another():
    unmet, ending = CRASH_RULE_UNMET(), UNJUDGED_ENDING(episodes=1)
    untested = REQUIREMENT_UNTESTED(subject="it")
    assert merge_stage_notices(
        drop_settled_notices([unmet], [untested]), [untested], [unmet, ending]
    ) == [ending]
    assert merge_stage_notices(drop_settled_notices([unmet, untested], [unmet]), [unmet]) == [
        unmet,
        untested,
    ]


@pytest.mark.slow
def test_a_wrapper_of_the_agent_s_cures_an_unsupported_space(services):
    env = {"name": "Blackjack-v1", "horizon": 20, "crash": {"return_below": 0}}
    flat = ["gymnasium.wrappers:FlattenObservation"]
    sticks = function_bundle(named("rides"))
    run = functools.partial(services.run, strategy="random", tests=8)
    of_env = run(env=env | {"wrappers": flat}, agent=services.stored(sticks))
    of_agent = run(env=env, agent=services.stored(sticks, wrappers=flat))
    assert (of_agent.tests, of_agent.digest) == (8, of_env.digest)
