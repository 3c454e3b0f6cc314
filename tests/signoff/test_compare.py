"""Rankings of checkpoints, their error rate, and the intervals of differences."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multinomial

import policyfuzz
from benchmarks.known_rates import observed
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import rate_difference
from policyfuzz_services.jobs.compare.job import Entrant, race
from policyfuzz_services.jobs.compare.report import format_ranking
from policyfuzz_services.jobs.compare.request import list_agents
from policyfuzz_services.runtime.files import bundled_agents
from tests.signoff import beam
from tests.signoff.beam import file, named, option

WIND = option("wind", range=[0, 1.25])
pytestmark = pytest.mark.usefixtures("blank_plots")


def agents(*names):
    return [f"--agent={named(name)}" for name in names]


def test_clear_losers_are_dropped_and_the_best_is_named(cli):
    easy = {"easy": "always(observation[0] < 1.1)"}
    command = ("compare", file(WIND, requirements=easy), *agents("hopeless", "shaky", "steady"))
    found = cli(*command, "--tests=1600", "--json").json
    best, second, last = found["ranking"]
    assert [own["agent"] for own in (best, second)] == [found["best"], named("shaky")]
    assert best["tests"] == 1_600 and best["low"] < 0.2 < best["high"]
    assert best["mean_return"] == pytest.approx(-0.625, abs=0.03)
    assert best["rates"]["easy"]["low"] < 0.12 < best["rates"]["easy"]["high"]
    assert (last["dropped"], last["tests"], last["rate"]) == (True, 100, 1)
    changes = second["differences"]
    assert 0 < changes["rate"]["low"] < 0.24 < changes["rate"]["high"]
    assert changes["mean_return"]["estimate"] == pytest.approx(-0.3)
    assert changes["mean_margins"]["easy"]["high"] < 0
    assert "Which to ship" in Path(found["report"]).read_text()


def test_leaders_that_cannot_be_told_apart_are_said_to_be(cli):
    found = policyfuzz.compare(file(WIND), [named(n) for n in ("lazy", "twin", "shaky")], tests=300)
    assert (found.best, found.leaders) == (None, [named("twin"), named("lazy")])
    text = "\n".join(format_ranking(found))
    assert "cannot be told apart" in text and f"{named('twin')} has the highest return" in text


def test_functions_of_a_script_are_told_apart(cli):
    found = policyfuzz.compare(file(WIND), [lambda _: [0.3], beam.steady], tests=200)
    assert (found.best, found.ranking[1].agent) == ("steady", "<lambda>")


def test_a_checkpoint_that_cannot_run_or_a_hopeless_set_up_is_named(cli):
    assert "misfit" in cli("compare", file(WIND), *agents("steady", "misfit"), status=2).stderr
    both = agents("hopeless", "hopeless")
    assert "--force" in cli("compare", "beam.json", *both, "--tests=50", status=2).stderr
    assert "needs two" in cli("compare", "beam.json", *agents("steady"), status=2).stderr


def test_a_folder_stands_for_its_checkpoints(cli):
    Path("run").mkdir()
    for name, agent in (("9", "ppo"), ("10", "dqn")):
        data = bundled_agents()[f"mountain-car-{agent}"].read_bytes()
        Path(f"run/step_{name}.safetensors").write_bytes(data)
    Path("run/notes.txt").touch()
    names = ["run/step_9.safetensors", "run/step_10.safetensors"]
    assert [name for name, _ in list_agents(["run"])] == names
    found = cli("compare", "--env=mountain-car", "--agent=run", "--tests=100", "--json").json
    assert {own["agent"] for own in found["ranking"]} == set(names)


def test_equal_agents_are_rarely_called_worse():
    rng, cases, mistakes = np.random.default_rng(0), Cases.of(np.zeros((320, 1)), 0), 0

    def run(own):
        return observed(own, rng.random(len(own)) - 0.3).scores

    for _ in range(100):
        race(entrants := [Entrant(name, run) for name in "abc"], cases)
        mistakes += any(own.worse for own in entrants)
    assert mistakes <= 5


@pytest.mark.parametrize("chances", [(0.1, 0.02), (0.3, 0.3), (0.05, 0.0)])
def test_the_interval_of_a_difference_covers(chances):
    cases, covered = 30, 0.0
    for broken, fixed in ((b, f) for b in range(cases + 1) for f in range(cases + 1 - b)):
        found, counts = (
            rate_difference(broken, fixed, cases),
            [broken, fixed, cases - broken - fixed],
        )
        if found.low <= chances[0] - chances[1] <= found.high:
            covered += multinomial.pmf(counts, cases, [*chances, 1 - sum(chances)])
    assert covered > 0.93


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40))
def test_a_difference_is_the_reverse_of_its_opposite(broken, fixed, same):
    one, other = (
        rate_difference(*n, broken + fixed + same) for n in ((broken, fixed), (fixed, broken))
    )
    assert -1 <= one.low <= one.estimate <= one.high <= 1
    assert (one.low, one.high) == (-other.high, -other.low)
