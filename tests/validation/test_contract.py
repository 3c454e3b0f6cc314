"""What every validation service must do, local or remote."""

import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Outcome, Verdict
from policyfuzz_services.domain.services import CrashClaim, run_task
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.support.services import toy
from tests.support.toys import line

WALKER = EnvironmentSpec(name="bipedal-walker", horizon=150)


def validate(services, env, validator, inputs, **extras):
    claim = CrashClaim(
        env=env, validator=validator, cases=Cases.of(np.array(inputs)), extras=extras
    )
    return run_task(services.validation.validate(claim))


def test_a_crash_is_valid_only_if_the_validator_passes_the_same_case(services):
    env = EnvironmentSpec(**line("raise"))
    answer = validate(services, env, toy(services, "careless"), [[0.85], [0.95], [0.31]])
    assert answer.verdicts.tolist() == [Verdict.VALID, Verdict.UNCONFIRMED, Verdict.UNCHECKED]
    assert answer.extras["validator_outcome"].tolist() == [
        Outcome.PASS,
        Outcome.CRASH,
        Outcome.ERROR,
    ]
    assert [bool(error) for error in answer.errors] == [False, False, True]


@pytest.mark.slow
def test_a_walker_must_also_get_past_the_place_of_the_fall(services):
    validator, course = services.bundled("bipedal-walker-sac"), [[1] * 15] * 2
    answer = validate(services, WALKER, validator, course, furthest=np.array([6.0, 60.0]))
    assert answer.verdicts.tolist() == [Verdict.VALID, Verdict.UNCONFIRMED]
    assert answer.extras["weak_verdict"].tolist() == [1, 1]
    assert sorted(answer.extras) == sorted(services.simulation.describe(WALKER).verdict_extras)


@pytest.mark.slow
def test_a_walker_that_only_broke_a_requirement_need_not_be_overtaken(services):
    validator, course = services.bundled("bipedal-walker-sac"), [[1] * 15] * 2
    extras = {"furthest": np.array([60.0, 60.0]), "met_crash_rule": np.array([0.0, 1.0])}
    answer = validate(services, WALKER, validator, course, **extras)
    assert answer.verdicts.tolist() == [Verdict.VALID, Verdict.UNCONFIRMED]


def test_a_claim_without_the_place_of_the_fall_is_refused(services):
    with pytest.raises(SetupError, match="'furthest'"):
        validate(services, WALKER, toy(services, "timid"), [[1] * 15])
