"""Triage shrinks a sequence to the events that it needs, and many disturbances to a few."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import policyfuzz
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.triage import plots
from policyfuzz_services.jobs.triage.rules import Interval, Rule
from tests.triage.test_shrinking import shrink

HORIZON = 34
UNIT = {"range": [0, 1]}
BIAS = {"kind": "observation_bias", "lasts": 1}


class Dazed(gymnasium.Env):
    """Falls if a jolt above 0.5 comes within 6 steps of another. The agent passes jolts on."""

    observation_space = action_space = spaces.Box(-10, 10, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.since = np.inf
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.since += 1
        is_jolted = action[0] > 0.5
        falls = is_jolted and self.since <= 6
        self.since = 0 if is_jolted else self.since
        return np.zeros(1, np.float32), 0.0, bool(falls), False, {}


def echo(observation):
    return observation


@pytest.fixture
def triaged(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "_plot_endings", lambda *_: b"")
    monkeypatch.setattr(plots.ModePictures, "add_signals_plot", lambda *_: "")

    def run(**disturbances):
        env = {"name": f"{__file__}:Dazed", "horizon": HORIZON, "crash": "terminated"}
        env |= {"step_seconds": 0.1, "disturbances": disturbances}
        options = {"strategy": "random", "tests": 100, "workers": 1, "out": tmp_path / "out"}
        policyfuzz.run(env=env, agent=f"{__file__}:echo", **options)
        return policyfuzz.triage(options["out"], cases=50, reruns=1, workers=1, trust_code=True)

    return run


@pytest.mark.slow
def test_any_two_events_in_a_row_are_one_cause_whose_rule_has_their_gap(triaged):
    timing = {"times": 4, "at": {"range": [0, 2]}, "gap": {"range": [4, 10]}}
    found = triaged(jolt=BIAS | {"by": UNIT, **timing})
    (mode,) = found.modes
    bounds = {c.coordinate: (c.low, c.high) for c in mode.trigger.rule.clauses[0]}
    strong = (pytest.approx(0.5, abs=0.01), None)
    assert bounds == {"jolt.1.by": strong, "jolt.2.by": strong, "jolt.2.gap": (None, 6)}
    assert mode.trigger.covers.rate > 0.95 and mode.trigger.same_mode.rate > 0.95
    gap = mode.example.input[3] / 10
    assert mode.example.events == f"2 of the 4 events of jolt, {gap:g} s apart"
    assert mode.example.needs_each_event


@pytest.mark.slow
def test_events_of_a_fixed_size_are_switched_off_and_one_may_follow_another(triaged):
    found = triaged(
        first=BIAS | {"by": 0.8, "times": 2, "at": {"range": [0, 2]}, "every": 15},
        second=BIAS | {"by": UNIT, "after": "first", "gap": {"range": [1, 14]}},
    )
    (mode,) = found.modes
    assert mode.example.off_nominal == ["first.2.occurs", "second.by"]
    assert Interval(coordinate="second.gap", low=None, high=6) in mode.trigger.rule.clauses[0]
    gap = mode.example.input[-1] / 10
    assert mode.example.events == f"1 of the 2 events of first, and second, {gap:g} s after first.2"


def coordinate(name, role="disturbance"):
    return Coordinate.real(name, 0, 1).replace(role=role)


def test_a_rule_on_the_time_of_the_first_event_holds_for_no_other():
    names = ["it.1.by", "it.1.at", "it.2.by", "it.2.gap"]
    space = InputSpace(coordinates=list(map(coordinate, names)))
    strong, early = (Interval(coordinate=name, low=0.5, high=None) for name in names[:2])
    second_alone = np.array([[0, 1, 1, 1]])
    assert Rule.of([[strong]], space).holds(second_alone, space)[0]
    assert not Rule.of([[strong, early]], space).holds(second_alone, space)[0]


def test_two_coordinates_among_forty_are_found_in_few_episodes():
    space = InputSpace(coordinates=[coordinate(f"d{n // 3}.{'xyz'[n % 3]}") for n in range(40)])
    counts = []
    for needed in ([0, 39], [7, 8], [13, 22], [5, 30]):
        counts.append(0)

        def fails(inputs, needed=needed):
            counts[-1] += len(inputs)
            return (inputs[:, needed] == 1).all(axis=1)

        best = shrink(space, np.ones(40), np.zeros(40), fails, 300)
        assert np.flatnonzero(best).tolist() == needed
    sliding = 2 * 3 * 7
    assert max(counts) - sliding <= 30
