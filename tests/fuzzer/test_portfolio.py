"""The default strategy and its arms, on planted faults and in real campaigns."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import policyfuzz
from benchmarks import planted, planted_runs
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Origin, Proposals, Verdict
from policyfuzz_services.fuzzer.strategies.portfolio import StepShares
from policyfuzz_services.metrics.store.studies import StudyDirectory
from tests.fuzzer.scripted import SQUARE, play, results, session_of


def disturbance(name, low, high, nominal):
    return Coordinate.real(name, low, high).replace(role="disturbance", nominal=nominal)


DISTURBED = InputSpace(
    coordinates=[
        disturbance("kick", -1, 1, 0),
        disturbance("friction", 0.2, 1.2, 1),
        disturbance("lag", 0, 40, 0),
        disturbance("load", -1, 5, 0),
        Coordinate.real("at", 1, 4).replace(role="circumstance"),
    ]
)


def slips(inputs):
    return (inputs[:, 0] > 0.97) & (inputs[:, 1] < 0.22)


def lags(inputs):
    return (inputs[:, 2] > 39.5) & (inputs[:, 3] > 4.9)


def fuzz(session, batches, **script):
    return Proposals.concatenate([play(session, 40, **script) for _ in range(batches)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "family"),
    [
        ("portfolio", "near-miss-12"),
        ("portfolio", "requirements"),
        ("portfolio", "mixed"),
        ("cma-es", "windows-30"),
    ],
)
def test_it_finds_all_five_planted_faults(strategy, family):
    problem = planted.problem(family, 7)
    batches = planted_runs.tested_inputs(problem, strategy, 20_000, seed=7)
    assert np.isfinite(planted_runs.tests_to_faults(problem, batches)).tolist() == [True] * 5


@pytest.mark.parametrize("family", planted.FAMILIES)
def test_planted_faults_are_rare_and_are_where_they_are_said_to_be(family):
    problem, rng = planted.problem(family, 7), np.random.default_rng(0)
    shares, highs = rng.random((50_000, problem.dim)), problem.highs
    inputs = np.where(highs > 1, np.floor(shares * (highs + 1)), shares)
    assert problem.faults_of(inputs).sum() <= 4
    for row, fault in enumerate(problem.faults):
        inputs[row, fault.columns] = fault.centre * highs[fault.columns]
        inputs[row, list(fault.choices)] = list(fault.choices.values())
    assert problem.faults_of(inputs[:5]).diagonal().all()


@pytest.mark.slow
def test_a_campaign_runs_the_tests_that_the_benchmark_counts(tmp_path):
    problem = planted.problem("requirements", 7)
    with pytest.warns(UserWarning, match="No episode terminated"):
        campaign = policyfuzz.run(
            env=problem.env, agent=problem.agent, tests=640, workers=1, out=tmp_path
        )
    tests = campaign.tests()
    inputs = np.array(tests["input"].to_pylist())
    batches = planted_runs.tested_inputs(problem, "portfolio", 640, seed=0)
    assert np.array_equal(inputs, np.vstack(list(batches)))
    margins, returns = problem.evaluate(inputs)
    least = {f"r{n}": column.min() for n, column in enumerate(margins.T)}
    assert campaign.summary.least_margins == least | {"episode return": returns.min()}


def test_severe_cases_take_the_ends_that_are_off_nominal_and_none_twice():
    inputs = fuzz(session_of("severe", space=DISTURBED), 10).cases.inputs
    assert len(np.unique(inputs, axis=0)) == 400
    inputs = fuzz(session_of("severe", space=DISTURBED, vary_env_seed=True), 10).cases.inputs
    assert (inputs[:, 2] == 40).mean() > 0.6 and not (inputs[:, 2] == 0).any()
    assert (inputs[:, 1] == 0.2).sum() > 2 * (inputs[:, 1] == 1.2).sum() > 0
    assert 0.1 < np.isin(inputs[:, 4], [1, 4]).mean() < 0.55


def test_with_a_flat_margin_it_fails_early_and_finds_each_cause_alone():
    session = session_of("portfolio", {"show_yields": True}, DISTURBED)
    inputs = fuzz(session, 15, crashed=lambda x: slips(x) | lags(x)).cases.inputs
    assert (slips(inputs) | lags(inputs))[:10].any()
    assert (inputs[slips(inputs), 2:4] == [0, 0]).all(axis=1).any()
    assert (inputs[lags(inputs), :2] == [0, 1]).all(axis=1).any()
    assert re.search(r"milder [1-9]\d* in", session.snapshot().remarks[0])


def test_a_failure_that_the_validator_shares_leads_to_a_milder_one_that_counts():
    session, valid = session_of("portfolio", space=DISTURBED), 0
    for _ in range(10):
        proposals = session.ask(40)
        inputs = proposals.cases.inputs
        told = results(proposals, crashed=slips(inputs))
        verdicts = np.where(inputs[:, 2] > 0, Verdict.UNCONFIRMED, Verdict.VALID) * told.crashed
        session.tell(replace(told, verdicts=verdicts))
        valid += (verdicts == Verdict.VALID).sum()
    assert valid


def test_a_search_keeps_the_environment_seed_of_its_start():
    session = session_of("cma-es", space=SQUARE, initial_size=40, vary_env_seed=True)
    tests = fuzz(session, 5, returns=lambda x: np.abs(x - 0.3).sum(axis=1))
    children, seeds = tests[tests.origins == Origin.MUTANT], tests.cases.env_seeds
    assert len(children) and (children.cases.env_seeds == seeds[children.parents]).all()


def test_arms_share_steps_and_the_one_that_earns_gets_more():
    arms, steps = np.repeat([0, 1], 500), np.repeat([100, 10], 500)
    shares = StepShares(np.ones(2))
    shares.learn(arms, steps, np.zeros(1_000))
    assert shares.weights()[1] / shares.weights()[0] == pytest.approx(10, rel=0.02)
    shares.learn(arms, steps, 1.0 * (arms == 0))
    assert shares.weights()[1] / shares.weights()[0] < 5


@pytest.mark.slow
def test_a_study_that_began_with_arms_keeps_them_and_its_summary_claims_nothing_new(tmp_path):
    released = Path(__file__).parents[1] / "released" / "format-1" / "study"
    study = StudyDirectory(shutil.copytree(released, tmp_path / "study"))
    manifest = study.read()
    study.write(manifest.replace(repeats=2, spec=manifest.spec.replace(settings={})))
    assert "seqdivfuzz" in study.slots()[-1].spec.settings["portfolio"]["arms"]
    with pytest.warns(UserWarning, match="The validator"):
        summary = policyfuzz.resume(study.campaigns_folder / "portfolio-1", workers=1).summary
    assert (summary.tests, summary.least_margins, summary.tests_since_new_kind) == (600, {}, None)
