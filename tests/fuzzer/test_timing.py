"""The moves with which the default search retimes a sequence."""

import numpy as np

from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.fuzzer.strategies.timing import SequenceMoves


def space_of(**highs):
    coordinates = [Coordinate.real(name.replace("_", "."), 0, high) for name, high in highs.items()]
    return InputSpace(coordinates=[c.replace(role="circumstance") for c in coordinates])


SPACE = space_of(it_1_by=1, it_1_at=2, it_2_by=1, it_2_gap=4, it_3_by=1, it_3_gap=4)
CUBE = UnitCube(SPACE)
CASE = np.array([[0.2, 1, 0.5, 2, 0.9, 1.5]])


def test_a_regular_sequence_repeats_its_first_event_at_its_first_gap():
    points = SequenceMoves(SPACE, CUBE).make_regular(CUBE.points(CASE))
    assert CUBE.inputs(points, CASE).tolist() == [[0.2, 1, 0.2, 2, 0.2, 2]]


def test_moves_shift_all_events_or_the_later_ones_or_one_alone():
    parents = np.repeat(CASE, 400, axis=0)
    points = CUBE.points(parents)
    varied = SequenceMoves(SPACE, CUBE).vary(points, points, np.random.default_rng(0))
    inputs = CUBE.inputs(varied, parents)
    shifts = (inputs - parents)[:, 1::2].cumsum(axis=1)
    moved = {tuple(np.flatnonzero(abs(row) > 1e-9).tolist()) for row in shifts}
    assert moved >= {(0, 1, 2), (1, 2), (0,), (1,), (2,)}
    assert SPACE.contains(inputs).all()


def test_single_disturbances_are_no_sequence():
    space = space_of(it_by=1, it_at=2)
    assert not SequenceMoves(space, UnitCube(space)).has_sequences
