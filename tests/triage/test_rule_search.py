import numpy as np
import pytest

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.triage.rule_search import find_rule
from policyfuzz_services.jobs.triage.rules import Interval, Rule

KINDS = {"kind": "categorical", "low": 1, "high": 3, "labels": ["stump", "stairs", "pit"]}
STUMP, STAIRS, PIT = 1, 2, 3
COURSE = InputSpace(coordinates=[Coordinate(name=f"o{n}", **KINDS) for n in range(8)], cyclic=True)
MIXED = InputSpace(
    coordinates=[
        Coordinate.real("a", -1, 1),
        Coordinate(name="n", kind="integer", low=0, high=1000),
        Coordinate(name="c", **KINDS),
        Coordinate.real("fixed", 2, 2),
    ]
)


@pytest.mark.parametrize(
    ("starts", "text"),
    [
        ([1, 2, 3], "pit straight after stairs within o1 to o4"),
        ([6, 7], "pit straight after stairs within o6 to o0"),
    ],
)
def test_a_run_in_a_cyclic_sequence_is_found_through_noise(starts, text):
    rng = np.random.default_rng(0)
    inputs = COURSE.sample(4_000, rng)
    planted = np.any(
        [(inputs[:, i] == STAIRS) & (inputs[:, (i + 1) % 8] == PIT) for i in starts], 0
    )
    rule = find_rule(COURSE, inputs, rng.random(4_000) < np.where(planted, 0.2, 0.01))
    assert str(rule) == text
    assert (rule.holds(inputs, COURSE) == planted).all()


def test_two_regions_give_two_clauses_with_round_bounds():
    inputs = MIXED.sample(6_000, np.random.default_rng(0))
    a, n, c, _ = inputs.T
    rule = find_rule(MIXED, inputs, ((a < -0.7) & (c != STAIRS)) | ((a > 0.5) & (n >= 900)))
    assert str(rule) == "a at most -0.7 and c is stump or pit; or a at least 0.5 and n at least 900"


@pytest.mark.parametrize("space", [COURSE, MIXED])
def test_crashes_that_lie_anywhere_seldom_get_a_rule(space):
    rng = np.random.default_rng(0)
    samples = [
        (space.sample(500, rng), rng.permutation(500) < hits) for hits in [1, 3, 10, 80] * 10
    ]
    assert sum(find_rule(space, *sample) is not None for sample in samples) <= 2


def test_one_family_of_mutants_is_no_evidence():
    inputs = MIXED.sample(500, np.random.default_rng(0))
    family = np.abs(inputs[:, 0] - 0.3) < 0.04
    assert find_rule(MIXED, inputs, family)
    assert not find_rule(MIXED, inputs, family, weight=1 / family.sum())


@pytest.mark.parametrize(("count", "named"), [(8, 8), (23, 4)])
def test_a_long_rule_is_shortened_in_a_sentence_and_nowhere_else(count, named):
    rule = Rule(clauses=[[Interval(coordinate=f"x{n}", low=1, high=None) for n in range(count)]])
    assert (rule.in_words().count("at least"), str(rule).count("at least")) == (named, count)
    assert rule.is_long == ("19" in rule.in_words()) == (named < count)
