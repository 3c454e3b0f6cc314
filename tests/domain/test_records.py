import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases, Trajectories


@given(st.lists(st.lists(st.integers(0, 60), max_size=20), max_size=15))
def test_a_hash_set_agrees_with_a_python_set(batches):
    hashes, expected = HashSet(), set()
    for batch in batches:
        new = [value not in expected and not expected.add(value) for value in batch]
        assert hashes.add(np.array(batch, dtype=np.uint64)).tolist() == new
    assert len(hashes) == len(expected)
    assert set(np.flatnonzero(hashes.contains(np.arange(99, dtype=np.uint64)))) == expected


def test_a_case_is_hashed_by_its_values_their_order_and_its_seed():
    inputs = np.array([[0.0, 1], [-0.0, 1], [1, 0], [0, 1]])
    zero, negative_zero, swapped, reseeded = Cases.of(inputs, np.array([0, 0, 0, 1])).hashes()
    assert zero == negative_zero
    assert len({zero, swapped, reseeded}) == 3


@given(st.lists(st.integers(0, 6), min_size=1, max_size=12), st.integers(1, 400))
def test_trajectories_survive_splitting_and_joining(lengths, most_bytes):
    rows = np.arange(sum(lengths))
    whole = Trajectories(
        lengths=np.array(lengths), states=rows[:, None], actions=rows, rewards=rows
    )
    parts = list(whole.split(most_bytes))
    assert all(len(part) == 1 or part.nbytes <= most_bytes for part in parts)
    joined = Trajectories.concatenate(parts)
    assert (joined.lengths.tolist(), joined.actions.tolist()) == (lengths, rows.tolist())


def test_a_batch_with_uneven_columns_is_refused():
    with pytest.raises(SetupError, match="one row per episode"):
        Cases(ids=np.arange(2), inputs=np.zeros((3, 1)), env_seeds=np.zeros(2))


@given(st.integers(0, 2**32), st.floats(-5, 5), st.floats(0, 5), st.integers(0, 4))
def test_samples_lie_in_the_space(seed, low, span, most):
    integer = Coordinate(name="n", kind="integer", low=-1, high=most)
    space = InputSpace(coordinates=[Coordinate.real("x", low, low + span), integer])
    inputs = space.sample(300, np.random.default_rng(seed))
    assert space.contains(inputs).all()
    assert set(inputs[:, 1]) == set(range(-1, most + 1))
