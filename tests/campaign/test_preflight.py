"""The preflight passes a sound set-up, and names what is wrong with another."""

import pytest

from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.spec import CampaignSpec
from tests.support.services import slow_over_grpc, toy
from tests.support.toys import line

START = {"start": {"range": [0, 1], "option": "start"}}
HOPELESS = {"start": {"range": [0.95, 1], "option": "start"}}
MISSPELT = START | {"drift": {"range": [0, 0.1], "option": "drfit"}}


def failed(services, env, agent="bold", validator="timid"):
    spec = CampaignSpec(env=env, agent=toy(services, agent), validator=toy(services, validator))
    return [finding.name for finding in services.campaigns.check(spec) if not finding.passed]


@slow_over_grpc
def test_a_sound_set_up_passes(services):
    assert failed(services, line()) == []


@pytest.mark.parametrize(
    ("env", "validator", "names"),
    [
        (line("unseeded"), "timid", ["repeatability"]),
        (line(inputs=MISSPELT), "timid", ["effect of drift"]),
        (line(inputs=HOPELESS), "timid", ["agent baseline"]),
        (line(inputs=HOPELESS), "bold", ["agent baseline", "validator baseline"]),
        (line("raise"), "timid", ["agent errors", "validator errors"]),
    ],
)
def test_each_fault_fails_its_own_finding(local, env, validator, names):
    assert failed(local, env, validator=validator) == names


def test_spaces_that_disagree_are_both_shown_even_under_force(services):
    message = r"Box\(2,\) and actions Discrete\(3\).*Box\(4,\) and actions Discrete\(2\)"
    with pytest.raises(SetupError, match=message):
        services.run(env="CartPole-v1", agent=services.bundled("mountain-car-dqn"), force=True)


def test_an_implausible_set_up_runs_only_when_forced(local):
    spec = {"env": line(inputs=HOPELESS), "agent": toy(local, "bold"), "tests": 10}
    with pytest.raises(SetupError, match=r"fails on 40 of 40.*that weak.*--force"):
        local.run(**spec)
    assert local.run(**spec, force=True).crashes == 10


def test_an_environment_that_always_raises_is_no_set_up_error(services):
    with pytest.raises(EpisodeError, match=r"first start=0\.\d+.*the gearbox jammed"):
        services.run(env=line("always"), agent=toy(services, "bold"))
