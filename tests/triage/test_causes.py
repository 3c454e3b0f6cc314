import numpy as np
import pytest

import policyfuzz
from policyfuzz_services.jobs.triage import causes, models, plots
from tests.triage.causes_environment import BALLS, UNIT, env, named

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The (validator|preflight)")]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_drawing(monkeypatch):
    """The pictures would take half of the time, and `test_triage.py` covers them."""
    monkeypatch.setattr(plots, "_plot_endings", lambda *_: b"")


def triaged(spec, tests=400, cases=100, **options):
    options |= {"strategy": "random", "force": True, "workers": 1, "out": "out"}
    policyfuzz.run(env=spec, agent=named("reckless"), tests=tests, **options)
    return triage(cases)


def triage(cases):
    return policyfuzz.triage("out", cases=cases, reruns=1, workers=1, trust_code=True)


def rules(found):
    return sorted(mode.trigger.text for mode in found.modes if mode.trigger)


def test_each_side_of_nominal_is_a_cause_and_what_only_perturbs_is_none():
    inputs = {"grip": {"range": [0.3, 1.8], "nominal": 1}, "shove": UNIT | {"nominal": 0}}
    found = triaged(env("slippery", inputs | {"at": UNIT, "load": UNIT}), env_seed="vary")
    bounds = {}
    for mode in found.modes[:3]:
        ((only,),) = mode.trigger.rule.clauses
        bounds[only.coordinate, only.low is None] = only.low or only.high
        assert mode.example.off_nominal == [only.coordinate]
    expected = {("grip", True): 0.6, ("grip", False): 1.5, ("shove", False): 0.8}
    assert bounds == pytest.approx(expected, abs=0.06)
    assert len(found.modes) <= 4
    assert found.unexplained.rate < 0.06


def test_windows_of_one_coordinate_are_apart_and_a_rare_cause_is_not_crowded_out():
    found = triaged(env("windows", dict.fromkeys("xyz", UNIT)))
    assert rules(found) == [
        "x at most 0.1 and z at most 0.15",
        "x between 0.6 and 0.7",
        "x between 0.75 and 0.85",
        "y at least 0.6",
    ]
    counts = sorted(mode.unique_crashes for mode in found.modes)
    assert 20 * counts[0] < counts[-1]
    assert found.unexplained.count == 0


def test_two_balls_in_one_orthant_get_a_confirmed_rule_each():
    inputs = {f"x{n}": UNIT | {"nominal": 0} for n in range(12)}
    found = triaged(env("balls", inputs), tests=1_000, cases=150)
    assert len(found.modes) == len(BALLS)
    for mode, centre in zip(
        sorted(found.modes, key=lambda m: sum(m.example.input)), BALLS, strict=True
    ):
        (clause,) = mode.trigger.rule.clauses
        assert [own.coordinate for own in clause] == [f"x{n}" for n in range(6)]
        assert np.linalg.norm(mode.example.input[:6] - centre) < 0.3
        # A ball fills 8% of the box around it.
        assert mode.trigger.same_mode.rate > 0.15


def test_a_condition_at_nominal_is_found_among_many_coordinates():
    inputs = {f"x{n}": UNIT | {"nominal": 0} for n in range(36)}
    found = triaged(env("amid_many", inputs), tests=100, cases=50)
    assert rules(found) == ["x3 at least 0.6 and x17 at most 0.4"]
    assert found.unexplained.count == 0
    assert "cause-budget-spent" not in [notice.code for notice in found.notices]


def test_crashes_by_chance_are_one_mode_without_a_cause():
    found = triaged(env("erratic", dict.fromkeys("abcd", UNIT)))
    (mode,) = found.modes
    assert mode.trigger is None
    assert mode.sentence.startswith("It crashes, and no cause was found; mildest example: ")
    assert found.unexplained.count == found.unique_crashes > 50


def test_a_failure_that_the_validator_shares_is_a_mode_and_no_condition_of_the_others(cli):
    inputs = {"latency": {"range": [0, 3], "integer": True, "nominal": 0}, "x": UNIT}
    own, shared = triaged(env("late", inputs), validator=named("careful")).modes
    assert (own.shared, own.trigger.text) == (False, "x at least 0.8")
    assert own.trigger.same_mode.rate == 1
    assert shared.sentence == (
        "It crashes when latency is at least 1; the validator does not succeed either; "
        "mildest example: latency=1."
    )
    replayed = cli("triage", "out", "--replay=2", "--trust-code", "--json").json
    assert (replayed["verdict"], replayed["identical"]) == ("unconfirmed", True)


def test_one_input_that_breaks_two_requirements_gives_two_modes():
    requirements = {"cool": "always(info.x < 0.9)", "quiet": "always(info.x < 0.7)"}
    found = triaged(env("never", {"x": UNIT}, requirements=requirements))
    assert sorted(mode.sentence.partition(";")[0] for mode in found.modes) == [
        "It breaks cool when x is at least 0.9",
        "It breaks quiet when x is at least 0.7",
    ]
    assert sum(mode.unique_crashes for mode in found.modes) == found.unique_crashes


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(causes, "MOST_CAUSES", 2)
    capped = triaged(env("stripes", {"x": UNIT}), cases=60)
    assert "cause-limit-reached" in [notice.code for notice in capped.notices]
    assert sum(mode.unique_crashes for mode in capped.modes) == capped.unique_crashes
    assert len(capped.modes) == 3
    monkeypatch.setattr(models, "SEARCH_TESTS_PER_CASE", 1)
    (spent,) = (notice for notice in triage(60).notices if notice.code == "cause-budget-spent")
    assert spent.facts == {"episodes": 60}


def test_with_a_bare_seed_the_endings_tell_the_modes_apart():
    found = triaged(env("tipping", {}))
    assert sorted(np.sign(mode.traits[0].mean) for mode in found.modes) == [-1, 1]
    assert (found.shrunk, found.unexplained.rate) == (0, 1)
