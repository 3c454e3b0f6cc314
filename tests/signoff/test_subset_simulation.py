"""Subset simulation against known rates, and where it must not give one."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, norm

from benchmarks.known_rates import PROBLEMS, estimated, normal_inputs
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.estimate.budget import Budget
from policyfuzz_services.jobs.estimate.gate import apply_gate
from policyfuzz_services.jobs.estimate.models import Estimate
from tests.signoff.beam import file, option

BUDGET = Budget(plain=20_000, rare=20_000, method="subset")


def runs(space, margin, count=10):
    return [estimated(space, margin, BUDGET, seed) for seed in range(count)]


def covering(samplers, rate):
    return sum(s.overall.reliable and s.overall.low <= rate <= s.overall.high for s in samplers)


@pytest.mark.parametrize("name", ["RP25", "RP111"])
def test_the_interval_holds_a_known_rate(name):
    problem = PROBLEMS[name]
    samplers = runs(normal_inputs(2), lambda cases: problem.margin(cases.inputs))
    assert covering(samplers, problem.rate) >= 8
    assert all(s.method == "subset" and s.episodes <= 20_000 for s in samplers)
    assert np.median([s.overall.high / s.overall.low for s in samplers]) < 6


@pytest.mark.slow
def test_integers_and_weighted_choices_follow_their_distributions():
    coin = Coordinate(name="c", kind="categorical", low=0, high=1, labels=["0", "1"])
    space = InputSpace(coordinates=[coin.replace(name=f"c{n}", weights=[4, 1]) for n in range(20)])
    samplers = runs(space, lambda cases: 12.5 - cases.inputs.sum(axis=1))
    assert covering(samplers, binom.sf(12, 20, 0.2)) >= 8


@pytest.mark.slow
def test_two_requirements_that_fail_together_count_once():
    def margins(cases):
        return np.column_stack([4 - cases.inputs[:, 0], 8 - 2 * cases.inputs[:, 0]])

    rates = [s.overall.rate for s in runs(normal_inputs(2), margins)]
    assert np.mean(rates) == pytest.approx(norm.sf(4), rel=0.3)


@pytest.mark.parametrize(
    "margin",
    [lambda x: np.where(x[:, 0] > 5, -1.0, 1.0), lambda x: np.maximum(3 - x[:, 0], 0.5)],
    ids=["flat", "stalling"],
)
def test_without_a_way_down_it_gives_the_plain_bound(margin):
    for sampler in runs(normal_inputs(2), lambda cases: margin(cases.inputs), 3):
        assert not sampler.overall.reliable and sampler.method == "monte-carlo"
        assert sampler.overall.high == pytest.approx(1 - 0.025 ** (1 / sampler.tests))


def test_failures_that_the_margin_leads_away_from_are_not_hidden_by_a_small_rate():
    def margin(cases):
        x = cases.inputs
        return np.where(x[:, 1] > 3.5, -1, 5.5 - x[:, 0])

    for sampler in runs(normal_inputs(2), margin):
        assert sampler.overall.high > norm.sf(3.5) / 2


@given(st.floats(1e-6, 1 - 1e-6), st.sampled_from([{}, {"log": True}, {"normal": [2, 3]}]))
def test_shares_are_the_inverse_of_quantiles(share, distribution):
    coordinate = Coordinate.real("x", 1, 9).replace(**distribution)
    assert coordinate.shares_below(coordinate.quantiles(np.array([share]))) == pytest.approx(share)


@pytest.mark.slow
def test_subset_simulation_passes_a_gate_only_if_its_assumption_is_accepted(cli):
    wind = option("wind", normal=[0, 0.25], range=[-2, 2])
    beam = file(wind, requirements={"easy": "always(observation[0] < 1.5)"})
    gate = ("estimate", beam, "--at-most=0.02%", "--junit=j.xml", "--json")
    found = cli(*gate, "--tests=12000", "--method=subset", "--accept=subset-assumption").json
    assert (found["method"], found["reliable"], found["passed"]) == ("subset", True, True)
    assert found["low"] < norm.sf(4) < found["high"] < 2e-4 < found["plain_bound"]
    assert 1 < found["likeliest"][0]["input"]["wind"] < 1.05
    xml = Path("j.xml").read_text()
    assert 'name="easy"' in xml and "<failure" not in xml

    unwaived = apply_gate(Estimate.model_validate(found), 2e-4, accept=[])
    assert unwaived.gate == "inconclusive"
    assert [n.code for n in unwaived.notices if n.is_blocking] == ["subset-assumption"]

    found = cli(*gate, "--tests=2000", "--method=monte-carlo", status=1).json
    assert found["method"] == "monte-carlo" and found["high"] > 2e-4
    assert "18,443" in Path("j.xml").read_text()


@pytest.mark.slow
def test_failures_that_only_the_seed_decides_get_no_small_rate(cli):
    beam = file(option("paint", range=[0, 1]), gust=0.25)
    found = cli("estimate", beam, "--tests=3000", "--method=subset", "--json").json
    assert found["low"] <= norm.sf(4) <= found["high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--at-most=5"], "between 0 and 1"),
        (["--junit=j.xml"], "--at-most"),
        (["--method=subset", "--tests=100"], "at least 2,000"),
    ],
)
def test_wrong_options_are_named(cli, options, message):
    assert message in cli("estimate", file(), *options, status=2).stderr
