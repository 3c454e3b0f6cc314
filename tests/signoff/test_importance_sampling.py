"""Sampling by a learned risk: its weights, its exact bound, and where it must stand back."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chi2, norm

import policyfuzz
from benchmarks.known_rates import estimated, normal_inputs, observed
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.estimate import job, weighted
from policyfuzz_services.jobs.estimate.budget import Budget, choose_budget
from policyfuzz_services.jobs.estimate.gate import apply_gate
from policyfuzz_services.jobs.estimate.learning import Learner
from policyfuzz_services.jobs.estimate.models import EstimateOptions
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.estimate.sampling import LearningAids, Sampler
from policyfuzz_services.jobs.estimate.stretching import STRETCHES, Stretching, stretched_setup
from tests.signoff.beam import SAFE, codes, env, file, named, option

BUDGET = Budget(plain=4_000, rare=4_000)
WIND = option("wind", normal=[0, 0.3], range=[-2, 2], nominal=0)


def thinned_round(rng, rates, shares, chances, tests):
    """Draws a round from strata with known shares of the cases, and known failure rates."""
    strata = rng.choice(len(shares), 200 * tests, p=shares)
    rows = np.flatnonzero(rng.random(len(strata)) < chances[strata])[:tests]
    margins = rng.random(tests) - rates[strata[rows]]
    return weighted.Round(
        scores=observed(Cases.of(margins[:, None]), margins).scores,
        chances=chances[strata[rows]],
        least_chance=chances.min(),
        candidates=rows[-1] + 1,
    )


def test_the_weights_are_unbiased_even_in_a_round_of_three_tests():
    rng, shares, rates = np.random.default_rng(0), [0.9, 0.1], np.array([0.5, 1])
    rounds = [thinned_round(rng, rates, shares, np.array([0.1, 1]), 3) for _ in range(2_000)]
    mean = np.mean([round_.weights @ round_.scores.failed for round_ in rounds])
    assert mean == pytest.approx(0.55, rel=0.06)


@pytest.mark.parametrize("rates", [(0.02, 0), (0, 0.18), (0.01, 0.09)])
def test_the_bound_holds_at_every_look_wherever_the_failures_lie(rates):
    rng, wrong = np.random.default_rng(1), 0
    for _ in range(40):
        rounds = [
            thinned_round(rng, np.array(rates), [0.9, 0.1], np.array([0.3, 1]), 150)
            for _ in range(3)
        ]
        wrong += any(weighted.upper_bound(rounds[:looks]) < 0.018 for looks in (1, 2, 3))
    assert wrong <= 2


def test_the_bound_without_a_failure_is_set_by_the_least_chance():
    round_ = thinned_round(
        np.random.default_rng(0), np.zeros(2), [0.9, 0.1], np.array([0.1, 1]), 999
    )
    plain_tests = 0.1 * round_.candidates
    assert 3.69 < weighted.upper_bound([round_]) * plain_tests < 4.8
    assert weighted.upper_bound([round_], 0.5) > 1.99 * weighted.upper_bound([round_])


def test_equal_weights_give_the_exact_interval_of_a_count():
    rate = weighted.weighted_rate(np.full(7, 1e-4), heaviest=1e-4)
    exact = chi2.ppf([0.025, 0.975], [14, 16]) / 2e4
    assert [rate.low, rate.high] == pytest.approx(exact)
    assert weighted.equivalent_tests(rate) == 10_000


@pytest.mark.slow
def test_it_finds_the_few_coordinates_that_matter_of_whatever_kind():
    unit = Coordinate.real("x", 0, 1).replace(role="disturbance")
    floor = Coordinate(name="floor", kind="categorical", low=0, high=3, labels=[*"abcd"])
    coordinates = [
        floor.replace(weights=[4, 1, 3, 2]),
        Coordinate.integer("steps", 1, 10),
        *normal_inputs(1).coordinates,
        *(unit.replace(name=f"idle{n}") for n in range(27)),
    ]

    def margin(cases):
        floor, steps, wind = cases.inputs[:, :3].T
        return 5 - wind - 0.2 * steps - (floor == 1)

    steps = np.arange(1, 11)
    rate = np.mean(0.9 * norm.sf(5 - 0.2 * steps) + 0.1 * norm.sf(4 - 0.2 * steps))
    found = estimated(InputSpace(coordinates=coordinates), margin, BUDGET, 0).estimate()
    assert (found.method, found.episodes) == ("importance", 4_000)
    assert found.low < rate < found.high <= found.bound
    assert found.equivalent_tests > 5 * found.episodes
    only = found.rates["check 0"]
    assert (only.rate, only.low, only.high) == pytest.approx((found.rate, found.low, found.high))
    assert sum(stratum.rate for stratum in found.strata) == pytest.approx(found.rate)


@pytest.mark.parametrize(
    ("rate", "lesson", "least_plain"), [(0, "no-failure", 3_400), (5e-3, "no-pattern", 2_800)]
)
def test_with_nothing_to_learn_most_tests_are_plain(rate, lesson, least_plain):
    sampler = estimated(normal_inputs(2), lambda c: c.env_seeds / 2**31 - rate, BUDGET, 0)
    found = sampler.estimate()
    assert (sampler.lesson, found.method, found.episodes) == (lesson, "monte-carlo", 4_000)
    assert found.tests >= least_plain and found.low <= rate < found.high


def test_a_rate_beyond_reach_goes_to_subset_simulation_only_if_a_margin_leads_there():
    def sampled(margin):
        return estimated(normal_inputs(2), lambda cases: margin(cases.inputs[:, 0]), BUDGET, 0)

    assert sampled(lambda x: 5 - x).subset
    flat = sampled(lambda x: np.where(x > 5, -1, 1.0))
    assert not flat.subset and flat.tests > 2_700


@pytest.mark.slow
def test_strata_pass_a_rate_near_the_limit_and_stop_but_an_estimate_alone_does_not():
    def gated(rate, options):
        budget = choose_budget(options, 100_000)
        sampler = estimated(normal_inputs(2), lambda c: norm.isf(rate) - c.inputs[:, 0], budget, 0)
        return apply_gate(sampler.estimate(), options.at_most, [])

    found = gated(2.5e-3, EstimateOptions(at_most=5e-3))
    assert (found.gate, found.method) == ("pass", "importance")
    assert 2.5e-3 < found.bound < 5e-3 and found.episodes < 5_500
    assert gated(7e-3, EstimateOptions(at_most=5e-3)).gate == "fail"
    found = gated(3e-4, EstimateOptions(at_most=1e-3, tests=3_000))
    assert (found.gate, found.evidence) == ("inconclusive", "pass")
    assert [notice.code for notice in found.notices] == ["importance-assumption"]


@pytest.mark.parametrize(
    ("tests", "at_most"), [*itertools.product([None, 5_000], [None, 1e-2, 1e-6])]
)
def test_monte_carlo_runs_only_plain_cases(tests, at_most):
    options = EstimateOptions(method="monte-carlo", tests=tests, at_most=at_most)
    assert not choose_budget(options, 100_000).rare


def test_stretched_tests_teach_the_risk_but_are_never_reported():
    kick = Coordinate.real("shove.velocity_x", -1, 1).replace(role="disturbance")
    space, rng, sizes = InputSpace(coordinates=[kick]), np.random.default_rng(0), []

    def draw(count):
        return Cases.of(space.sample(count, rng), rng.integers(2**31, size=count))

    def score(cases):
        return observed(cases, 1.2 - cases.inputs[:, 0])

    def score_stretched(cases):
        assert not space.contains(cases.inputs).any()
        sizes.append(np.abs(cases.inputs).max())
        return score(cases)

    sampler = Sampler(iter([draw(4_000)]), score, ["crash rule"])
    aids = LearningAids(stretching=Stretching(frozenset([kick.name]), score_stretched))
    sampler.measure(BUDGET, NormalSpace(space, draw, True), rng, lambda: aids)
    assert sizes == pytest.approx(STRETCHES, abs=0.02)
    assert (sampler.lesson, sampler.failing, sampler.episodes) == ("too-rare", [], 4_000)


def test_stretched_tests_keep_their_order_whichever_side_of_the_range_they_lie_on():
    kick = Coordinate.real("shove.velocity_x", -1, 1)
    space = NormalSpace(InputSpace(coordinates=[kick]), lambda n: Cases.of(np.zeros((n, 1))), True)
    beyond = Stretching(frozenset([kick.name]), lambda cases: observed(cases, -np.ones(len(cases))))

    def score(cases):
        return observed(cases, np.ones(len(cases)))

    learner = Learner(space, score, np.random.default_rng(0), [score(space.draw(1))], beyond)
    scored = learner.test(norm.ppf([[0.9], [0.5], [0.1], [0.95], [0.6]]), stretch=1.5)
    assert scored.cases.inputs[:, 0] == pytest.approx([1.2, 0, -1.2, 1.35, 0.3])
    assert scored.failed.tolist() == [True, False, True, True, False]


def test_an_attribute_of_the_users_environment_is_never_stretched(cli, monkeypatch):
    stretched = []

    def stop(manifest, simulation):
        stretched.append(stretched_setup(manifest, simulation)[1])
        raise SetupError("Enough.")

    monkeypatch.setattr(job, "stretched_setup", stop)
    signed = {"range": [-0.01, 0.01]}
    disturbances = {
        "own": {"kind": "attribute", "path": "gust", "add": signed},
        "bias": {"kind": "observation_bias", "by": signed},
    }
    beam = file()
    Path(beam).write_text(
        json.dumps({"env": env(SAFE) | {"disturbances": disturbances}, "agent": named("steady")})
    )
    with pytest.raises(SetupError, match="Enough"):
        policyfuzz.estimate(beam, tests=2_000, force=True)
    assert stretched == [{"bias.by"}]


def test_a_candidate_has_the_position_that_its_case_will_have_as_an_example():
    occurs = Coordinate(name="occurs", kind="categorical", low=0, high=1, labels=["no", "yes"])
    coordinates = [occurs.replace(weights=[0, 1]), occurs, Coordinate.integer("steps", 2, 4)]
    inputs = InputSpace(coordinates=[*coordinates, Coordinate.real("x", 0, 1)])
    space = NormalSpace(inputs, lambda count: Cases.of(np.zeros((count, 4))), True)
    points = np.random.default_rng(0).standard_normal((200, 4))
    cases = space.to_cases(points, space.draw(200))
    assert cases.inputs[:, 0].all()
    assert space.positions_of_points(points) == pytest.approx(space.to_positions(cases), abs=1e-6)


def test_the_interval_allows_for_failures_that_only_the_pooled_cases_have_met():
    inputs, rng = normal_inputs(2), np.random.default_rng(0)

    def draw(count):
        return Cases.of(inputs.sample(count, rng), rng.integers(2**31, size=count))

    def score(cases):
        return observed(cases, norm.isf(1e-3) - cases.inputs[:, 0])

    sampler, pooled = Sampler(iter([draw(2_000)]), score, ["crash rule"]), draw(4_000)
    is_unlucky = np.arange(4_000) < 8
    sampler.add_pooled(observed(pooled, np.where(is_unlucky, -1, score(pooled).margins[:, 0])))
    sampler.measure(Budget(plain=2_000, rare=2_000), NormalSpace(inputs, draw, True), rng)
    found = sampler.estimate()
    assert found.method == "importance" and found.rate < 1.5e-3
    assert found.high > 3e-3 and found.rates["crash rule"].high == found.high


@pytest.mark.slow
def test_a_campaign_teaches_the_risk_and_the_report_shows_the_strata(cli):
    cli("run", file(WIND), "--tests=400", "--out=c")
    found = cli("estimate", "c", "--tests=2500", "--trust-code", "--json").json
    assert (found["method"], codes(found)) == ("importance", ["importance-used"])
    assert found["low"] < norm.sf(1 / 0.3) < found["high"]
    # The search's failures replace the first round of learning.
    assert sum(stratum["tests"] for stratum in found["strata"]) > 1_600
    cli("report", "c")
    report = Path("c/report.html").read_text()
    assert "Where the failures lie" in report
    # Both the opening and the estimate's own section state the bound.
    assert report.count(f"as high as {format_percent(found['stratified_bound'])}") >= 2


@pytest.mark.slow
@pytest.mark.usefixtures("blank_plots")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sign_off_learns_from_all_its_stages(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    learned, original = [], job.earlier_tests

    def recording(*arguments):
        learned.extend(original(*arguments))
        return learned

    monkeypatch.setattr(job, "earlier_tests", recording)
    monkeypatch.setattr("policyfuzz_services.jobs.estimate.budget.MIN_RARE_TESTS", 300)
    signoff = policyfuzz.signoff(file(WIND), tests=1_500, out="s")
    campaign, stages = map(len, learned)
    assert campaign == signoff.campaign.tests
    assert signoff.envelope.tests < stages <= 1_500 - campaign - signoff.estimate.episodes
