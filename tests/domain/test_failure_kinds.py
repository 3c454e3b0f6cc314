from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.domain.failure_kinds import FailureKinds, UnitCube
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases, Verdict
from tests.fuzzer.scripted import lines, results, session_of

SPACE = InputSpace(
    coordinates=[
        Coordinate.real("friction", 0, 2).replace(role="disturbance", nominal=1),
        Coordinate.real("wind", -1, 1),
        Coordinate.real("at", 0, 1).replace(role="circumstance"),
    ]
)
EVERY_KIND = InputSpace(
    coordinates=[
        Coordinate.real("plain", -0.3, 0.7).replace(nominal=0.1),
        Coordinate.real("log", 1e-3, 7).replace(log=True),
        Coordinate.real("fixed", 2, 2),
        Coordinate.integer("whole", -3, 40),
        Coordinate.integer("whole log", 1, 1_000).replace(log=True),
        Coordinate(name="choice", kind="categorical", low=1, high=3),
    ]
)


def judge_of(requirements=()):
    """Returns a function that tells of one failure after another."""
    info = {"requirements": dict.fromkeys(requirements, "")}
    kinds = FailureKinds(session_of("random", space=SPACE, info=info).strategy.context.environment)
    calm = Cases.of(np.zeros((200, 3)))
    extras = {"met_crash_rule": np.zeros(200)} | {f"margin_{n}": np.ones(200) for n in requirements}
    ends = np.random.default_rng(0).normal(0, 0.1, (200, 2))
    kinds.add(calm, replace(results(calm, states=lines(ends)), extras=extras))

    def judge(*values, end=(0, 0), broken=None, verdict=Verdict.VALID):
        case = Cases.of([values])
        margins = {f"margin_{n}": np.array([-1.0 if n == broken else 1]) for n in requirements}
        told = replace(
            results(case, crashed=True, states=lines([end])),
            extras=margins | {"met_crash_rule": np.array([float(not broken)])},
            verdicts=np.array([verdict]),
        )
        (new,), (milder,) = kinds.add(case, told)
        return "new" if new else "milder" if milder else "known"

    return judge


def test_a_cause_is_what_its_mildest_case_needs():
    judge = judge_of()
    assert judge(0.2, 0.9, 0.1) == "new"
    assert judge(0.2, 0.9, 0.8) == "known"
    assert judge(0.2, 0, 0.1) == "milder"
    assert judge(0.2, -0.9, 0.1) == "known"
    assert judge(0.7, 0, 0.1) == "milder"
    assert judge(0.0, 0.5, 0.1) == "known"
    assert judge(1.9, 0, 0.1) == "new"


def test_farther_along_an_input_is_another_place():
    judge = judge_of()
    assert [judge(1, wind, 0) for wind in (0.3, 0.35, 0.9)] == ["new", "known", "new"]


def test_another_requirement_ending_or_verdict_is_another_kind():
    judge = judge_of(["upright"])
    for how in ({}, {"broken": "upright"}, {"end": (0.9, 0)}, {"verdict": Verdict.UNCONFIRMED}):
        assert [judge(0.2, 0, 0, **how) for _ in range(2)] == ["new", "known"]


@given(st.integers(0, 2**32))
def test_any_point_is_an_input_and_an_input_survives_the_way_there_and_back(seed):
    rng, cube = np.random.default_rng(seed), UnitCube(EVERY_KIND)
    inputs, others = (EVERY_KIND.sample(8, rng) for _ in range(2))
    assert np.array_equal(cube.inputs(cube.points(inputs), inputs), inputs)
    assert np.allclose(cube.inputs(cube.points(inputs), others), inputs)
    assert EVERY_KIND.contains(cube.inputs(rng.normal(0.5, 1, (8, cube.dim)), inputs)).all()
    at_nominal = cube.inputs(np.tile(cube.nominal, (8, 1)), inputs)
    assert (cube.points(at_nominal) == cube.nominal).all() and (at_nominal[:, 0] == 0.1).all()
