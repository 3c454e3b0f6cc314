import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.domain.gym_spaces import from_gymnasium
from policyfuzz_services.domain.spaces import ACTION_MASK, Coordinate, InputSpace
from policyfuzz_services.jobs.triage.grouping import MOST_MODES, group
from policyfuzz_services.jobs.triage.rule_search import find_rule
from policyfuzz_services.jobs.triage.shrinking import shrink
from policyfuzz_services.rollout.stages.action_noise import ActionNoise

SEEDS = st.integers(0, 2**32)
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


@pytest.mark.parametrize("count", [2, 10, 300])
@pytest.mark.parametrize("size", [1, 4])
def test_a_blob_or_an_even_stretch_is_one_mode(count, size):
    rng = np.random.default_rng(count)
    assert not group(rng.normal(size=(count, size))).any()
    assert not group(rng.uniform(0, 3.5, size=(count, size))).any()


@settings(max_examples=10)
@given(SEEDS, st.lists(st.integers(5, 200), min_size=2, max_size=4))
def test_separate_clumps_are_modes_however_unequal(seed, sizes):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    labels = group(
        2 * np.eye(4)[truth] + np.random.default_rng(seed).normal(0, 0.1, (len(truth), 4))
    )
    assert len(set(zip(truth, labels, strict=True))) == len(set(labels)) == len(sizes)


def test_a_valley_divides_clumps_that_touch():
    truth = np.arange(600) % 2
    labels = group((2 * truth + np.random.default_rng(0).normal(0, 0.4, 600))[:, None])
    assert labels.max() == 1
    assert abs(np.corrcoef(truth, labels)[0, 1]) > 0.9


def test_modes_are_few_and_a_lone_crash_is_none():
    assert group(np.repeat(5 * np.eye(10), 4, axis=0)).max() + 1 == MOST_MODES
    assert not group(np.repeat([[0.0], [9.0]], [50, 1], axis=0)).any()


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


@given(SEEDS, st.integers(0, 80))
def test_shrinking_keeps_failing_within_its_budget_and_never_moves_away(seed, budget):
    start, nominal = MIXED.sample(2, np.random.default_rng(seed))
    asked, failing = [], [start.tolist()]

    def fails(inputs):
        assert MIXED.contains(inputs).all()
        marks = np.sin(1e3 * inputs.sum(axis=1)) > 0.3
        asked.extend(inputs)
        failing.extend(inputs[marks].tolist())
        return marks

    shrunk = shrink(MIXED, start, nominal, fails, budget)
    assert shrunk.tolist() in failing
    assert len(asked) <= budget
    assert (np.abs(shrunk - nominal) <= np.abs(start - nominal)).all()


def test_shrinking_leaves_only_what_is_needed_even_if_either_of_two_would_do():
    def fails(inputs):
        return (inputs[:, 1] == PIT) & ((inputs[:, 4] == PIT) | (inputs[:, 6] == PIT))

    shrunk = shrink(COURSE, np.full(8, 3.0), np.ones(8), fails, 100)
    assert np.flatnonzero(shrunk != STUMP).tolist() in ([1, 4], [1, 6])


def shaken(action, noise, rows, mask=None):
    described = from_gymnasium(spaces.Discrete(1), action, mask is not None)
    stage = ActionNoise(described, np.arange(4_000, dtype=np.uint64), noise)
    stage.observe(rows, {ACTION_MASK: mask} if mask else {})
    return stage.act(rows, np.zeros((len(rows), *action.shape), action.dtype))


@pytest.mark.parametrize(
    ("action", "mask", "changed"),
    [
        (spaces.Discrete(4), None, 0.15),
        (spaces.Discrete(4), [True, False, False, True], 0.1),
        (spaces.MultiDiscrete([2, 2]), None, 0.1),
        (spaces.MultiBinary(3), None, 0.1),
    ],
)
def test_a_discrete_action_is_now_and_then_a_random_legal_one(action, mask, changed):
    actions = shaken(action, 0.2, np.arange(4_000), mask)
    assert np.mean(actions != 0) == pytest.approx(changed, abs=0.02)
    assert not mask or set(actions.tolist()) == {0, 3}


def test_noise_on_a_real_action_scales_with_its_range_and_not_with_the_batch():
    box = spaces.Box(np.float32([-1, -50, 0]), np.float32([1, 50, 1]))
    actions = shaken(box, 0.01, np.arange(4_000))
    assert actions[:, :2].std(axis=0) == pytest.approx([0.02, 1], rel=0.05)
    assert actions[:, 2].min() == 0
    assert (shaken(box, 0.01, np.array([7, 9])) == actions[[7, 9]]).all()
