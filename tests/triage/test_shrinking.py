import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage.episodes import Checks, Failure, run_in_lockstep, run_search
from policyfuzz_services.jobs.triage.shrinking import Shrinker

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


def shrink_all(space, starts, nominal, fails, budget):
    def search(start):
        shrinker = Shrinker(space, Cases.of(start[None]), nominal, Failure(False, 0), budget)
        yield from shrinker.reset_coordinates()
        yield from shrinker.slide_coordinates(shrinker.off_nominal)
        return shrinker.best

    def run(cases):
        every = np.ones(len(cases), dtype=bool)
        return Checks(complete=every, broken=fails(cases.inputs)[:, None], shared=~every)

    return run_search(run_in_lockstep(map(search, starts)), run)


def shrink(space, start, *arguments):
    return shrink_all(space, [start], *arguments)[0]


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


def test_many_crashes_share_batches_and_shrink_as_each_would_alone():
    batches = []

    def fails(inputs):
        batches.append(len(inputs))
        return (inputs[:, 0] > 0.3) | (inputs[:, 1] > 900)

    starts = MIXED.sample(60, np.random.default_rng(0))
    starts, nominal = starts[fails(starts)], np.array([0, 500, STUMP, 2])
    batches.clear()
    shrunk = shrink_all(MIXED, starts, nominal, fails, 100)
    assert len(batches) <= 10 < len(starts)
    assert np.array_equal(shrunk, [shrink(MIXED, start, nominal, fails, 100) for start in starts])
