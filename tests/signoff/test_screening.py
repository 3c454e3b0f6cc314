"""The screening of many coordinates, on planted problems whose causes are known."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import policyfuzz
from benchmarks.gates.screening import PROBLEMS, screened
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.jobs.signoff import job as signoff_job
from policyfuzz_services.jobs.signoff.report import format_signoff
from policyfuzz_services.reporting.coordinate_words import describe_coordinate, format_amount
from tests.signoff.beam import RANGES, file, option

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_plots"),
]
# The beam ignores these.
IDLE = {k: v for n in range(23) for k, v in option(f"idle{n}", range=[-1, 1], nominal=0).items()}


def sides(screening, wanted):
    return {(effect.coordinate, effect.end) for effect in screening.effects if wanted(effect)}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_planted_causes_are_found_and_swept_and_no_others_are_said_to_matter(name):
    problem = PROBLEMS[name]
    found = [screened(problem, seed) for seed in range(3)]
    assert sum(sides(one, lambda e: e.matters) == problem.causes for one in found) >= 2
    assert sum(sides(one, lambda e: e.swept) >= problem.causes for one in found) >= 2


def test_the_counts_of_a_side_are_those_of_its_tests():
    found = screened(PROBLEMS["one cliff"], 0)
    first = found.effects[0]
    assert (first.coordinate, first.end, first.breaks) == ("x3", 1, "crash rule")
    assert first.at_end.count == first.at_end.of == found.at_ends.count > 100
    assert first.at_nominal.count == 0 < first.at_nominal.of
    assert (found.set_aside.count, found.set_aside.of) == (0, 224)


def test_a_cause_that_the_search_found_is_swept_although_the_screening_cannot_see_it():
    found = screened(PROBLEMS["never fails"], 0, suspects=["x20"])
    (effect,) = [effect for effect in found.effects if effect.matters]
    assert (effect.coordinate, effect.matters, effect.swept) == ("x20", "search", True)


@pytest.mark.slow
def test_an_envelope_of_25_coordinates_finds_the_limits_and_claims_none_for_the_rest(cli):
    beam = file(IDLE | RANGES, gust=0.001, force=True)
    found = cli("envelope", beam, "--tests=3000", "--out=e", "--json").json
    load, effects = found["limits"]["load"], found["screening"]["effects"]
    assert -0.5 <= load["low"] < -0.4 and 0.85 < load["high"] <= 1
    assert {(e["coordinate"], e["end"]) for e in effects[:2]} == {("load", -1), ("load", 1.5)}
    assert found["tests"] <= 3_000 and len(effects) == 49
    swept = {(e["coordinate"], e["end"]) for e in effects if e["swept"]}
    for name, limits in found["limits"].items():
        for side, end in zip(limits["sides"][::-1], ("high", "low"), strict=False):
            if (name, side["end"]) not in swept:
                assert side["set_aside"] and side["limit"] is None
                assert limits[end] in (None, 0) and not limits[f"{end}_beyond_range"]
    assert 40 < 49 - len(swept) == Path("e/report.html").read_text().count(">not measured<")


@pytest.mark.slow
def test_a_signoff_stays_short_and_takes_its_rate_from_all_coordinates(cli):
    beam = file(IDLE | RANGES, gust=0.001, force=True)
    found = policyfuzz.signoff(beam, tests=1_700, out="s", strategy="random", workers=1)
    assert found.envelope.screening and len(format_signoff(found)) < 40
    starts = [sentence.split()[:2] for sentence in found.report.finding]
    assert starts[:4] == [
        ["The", "agent"],
        ["On", "random"],
        ["What", "matters"],
        ["The", "crashes"],
    ]
    load, wind = np.random.default_rng(0).uniform([-1, 0], [1.5, 0.8], (100_000, 2)).T
    assert (
        found.estimate.low < np.mean(np.maximum(load, -2 * load) + wind > 1) < found.estimate.high
    )


def test_a_mode_that_needs_many_coordinates_singles_out_none_for_the_envelope():
    def mode(count):
        example = SimpleNamespace(off_nominal=[f"x{n}" for n in range(count)])
        return SimpleNamespace(example=example, confirmed=True)

    assert signoff_job._causes(SimpleNamespace(modes=[mode(30), mode(2)])) == ["x0", "x1"]


def test_a_coordinate_has_plain_words_and_a_unit():
    weak = {"kind": "motor_strength", "scale": 1, "spread": {"range": [0, 0.1]}}
    env = EnvironmentSpec(name="robot", disturbances={"a": {"kind": "kick", "at": 1}, "b": weak})
    units = [describe_coordinate(env, name)[1] for name in ("a.velocity_x", "b.spread", "c")]
    assert list(map(format_amount, (0.4, 0.1, 2), units)) == ["0.4 m/s", "10%", "2"]
    assert format_amount(0.02, "s") == "20 ms"
