"""Envelopes against limits that are known exactly."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import policyfuzz
from benchmarks.gates.envelope import PROBLEMS, USUAL, side_of
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.envelope.claim import allowed_failures
from policyfuzz_services.jobs.envelope.notices import LIMITS_WITHHELD
from policyfuzz_services.jobs.envelope.sweep import build_rays
from tests.signoff.beam import RANGES, SAFE, codes, file, named, option

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_plots"),
]


@pytest.mark.slow
def test_both_sides_the_open_ends_the_pairs_and_the_mildest_combination(cli):
    floor = option("floor", choices=["dry", "wet", "ice"], nominal="dry")
    found = cli("envelope", file(RANGES | floor), "--tests=2500", "--out=e", "--json").json
    load, wind = found["limits"]["load"], found["limits"]["wind"]
    assert -0.5 <= load["low"] < -0.42 and 0.88 < load["high"] <= 1
    assert not (load["low_beyond_range"] or load["high_beyond_range"])
    assert (wind["low"], wind["high"], wind["high_beyond_range"]) == (0, 0.8, True)
    tolerated = {side["end"]: side["beyond_range"] for side in found["limits"]["floor"]["sides"]}
    assert tolerated == {"wet": True, "ice": False}
    assert found["tests"] <= 2_500 and found["pairs"][0]["coordinates"] == ["load", "wind"]
    # At a severity s the strain is at most 2 s + 0.8 s.
    mildest = found["mildest"]
    assert 1 / 2.8 <= mildest["severity"] < 0.39 and mildest["needs"] == ["load", "wind"]
    assert -2 * mildest["input"]["load"] + mildest["input"]["wind"] > 1
    assert json.loads(Path("e/signoff/envelope.json").read_text())["limits"] == found["limits"]
    assert "Failure curves" in Path(found["report"]).read_text()


@pytest.mark.slow
def test_the_limit_follows_the_tolerable_rate(cli):
    beam = file(option("wind", range=[0, 1.2], nominal=0), gust=0.2)
    for tolerate in (0.05, 0.5):
        found = policyfuzz.envelope(beam, tolerate=tolerate, tests=2_000)
        (side,), truth = found.limits["wind"].sides, 1 - 0.2 * norm.isf(tolerate)
        assert truth - 0.15 < side.limit <= truth <= side.exceeded_by < truth + 0.15


def test_an_agent_that_fails_at_nominal_has_no_limits(cli):
    beam = file(option("wind", range=[0, 0.3], nominal=0), gust=1)
    ran = cli("envelope", beam, "--tests=400")
    assert "[fails-at-nominal]" in ran.stdout and "not shown" in ran.stdout


@pytest.mark.parametrize(
    ("name", "budget", "least_median"),
    [("gentle slope", 170, 0.05), ("20% in a tenth", USUAL, 0.1), ("step to 6%", USUAL, 0.1)],
)
@pytest.mark.slow
def test_a_limit_is_rarely_too_far_out_and_still_of_use(name, budget, least_median):
    sides = [side_of(PROBLEMS[name], budget, seed) for seed in range(100, 120)]
    assert sum(map(PROBLEMS[name].is_too_far, sides)) <= 2
    assert np.median([side.limit or 0 for side in sides]) > least_median


def test_sixty_tests_a_side_show_no_limit_and_the_usual_budget_covers_the_range_evenly():
    assert side_of(PROBLEMS["never fails"], 60, 0).limit is None
    side = side_of(PROBLEMS["never fails"], USUAL, 0)
    assert (side.limit, side.window) == (1, pytest.approx(0.1))
    assert min(point.tests for point in side.curve) >= 4


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.2, 0.75])
def test_a_true_hypothesis_is_rejected_in_at_most_5_percent_however_long_the_tests_go_on(rate):
    # The chance of each number of failures, among the sequences not yet rejected.
    alive = np.ones(1)
    for allowed in allowed_failures(rate, np.arange(1, 40 / rate)):
        alive = np.convolve(alive, [1 - rate, rate])
        alive[: max(int(allowed) + 1, 0)] = 0
    assert 0.02 < 1 - alive.sum() <= 0.05


@pytest.mark.parametrize("kind", ["real", "integer"])
def test_a_window_of_the_stated_width_holds_the_values_of_a_whole_stretch(kind):
    coordinate = Coordinate(name="x", kind=kind, low=-333, high=777, nominal=0)
    for ray in build_rays(InputSpace(coordinates=[coordinate])):
        points = np.repeat(np.arange(51), 200)
        drawn = abs(ray.draw(points, np.random.default_rng(0))).reshape(51, -1)
        assert (drawn[:-1].max(axis=1) < abs(ray.values[1:])).all()
        assert (drawn.min(axis=1) >= abs(ray.values)).all()
        reach = drawn[4:].max(axis=1) - abs(ray.values[:-4]) - (kind == "integer")
        assert reach.max() <= ray.window_width(4, 50) < 1.1 * reach.max()


def test_values_with_identical_episodes_count_once_unless_that_is_accepted(cli):
    # The beam ignores this option.
    beam = file(option("tint", range=[0, 1], nominal=0))
    found = policyfuzz.envelope(beam, tests=400, workers=1, force=True)
    assert not found.limits["tint"].high_beyond_range
    assert LIMITS_WITHHELD.code in [notice.code for notice in found.notices]
    found = policyfuzz.envelope(beam, tests=400, workers=1, force=True, accept=LIMITS_WITHHELD.code)
    assert found.limits["tint"].high_beyond_range


def test_a_small_budget_says_that_it_rules_out_only_wide_windows(cli):
    assert "windows-wide" in codes(cli("envelope", file(SAFE), "--tests=150", "--json").json)


def test_what_cannot_be_swept_or_stored_is_refused(cli):
    assert "at least 30 tests" in cli("envelope", file(), "--tests=10", status=2).stderr
    cli("run", "beam.json", "--tests=10", "--out=c")
    assert "holds a campaign" in cli("envelope", "beam.json", "--out=c", status=2).stderr
    other = ("envelope", "c", "--trust-code", "--agent", named("shaky"))
    assert "which fixes agent" in cli(*other, status=2).stderr
    assert "Nothing here has a range" in cli("envelope", file({}, gust=0.3), status=2).stderr
