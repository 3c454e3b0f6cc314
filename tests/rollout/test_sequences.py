"""A sequence gives the episode of a plain loop, and its times are as declared."""

import gymnasium
import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.captions import Captions
from policyfuzz_services.rollout.disturbances.sequences import Schedule
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.registry import make_environment
from tests.rollout import pilots
from tests.support.services import rollout

SEED, HORIZON = 7, 60
STEADY = {"terminate_when_unhealthy": False}
KICK = {"kind": "kick", "velocity_x": {"range": [-1, 1]}}
PUSH = {"kind": "push", "force_x": {"range": [-50, 50]}, "lasts": 6}
GAP = {"range": [1, 15]}


def hopper(disturbances, **keys):
    env = {"name": "Hopper-v5", "arguments": STEADY, "horizon": HORIZON}
    return EnvironmentSpec(**env | {"disturbances": disturbances} | keys)


def episode(local, env, values, **needs):
    names = [c.name for c in local.simulation.describe(env).input_space.coordinates]
    assert sorted(names) == sorted(values)
    cases = Cases.of(np.array([[values[name] for name in names]], dtype=float), SEED)
    policy = local.stored(function_bundle(f"{pilots.__name__}:hop"))
    results = rollout(local, env.model_dump(), policy, cases, trajectories="all", **needs)
    assert results.errors == [""]
    return results


def by_hand(kicks=(), pushes=(), biases=()):
    """Runs a plain loop. Kicks map steps to speeds; the others list start, end and amount."""
    env = gymnasium.make("Hopper-v5", **STEADY)
    env.reset(seed=SEED)
    core, states = env.unwrapped, []
    for step in range(HORIZON + 1):
        core.data.qvel[0] += dict(kicks).get(step, 0)
        states.append(seen := core._get_obs())
        for start, end, amount in biases:
            seen = seen + amount * (start <= step < end)
        core.data.xfrc_applied[1, 0] = sum(f for start, end, f in pushes if start <= step < end)
        env.step(pilots.hop(seen))
    return np.array(states, dtype=np.float32)


def test_kicks_and_pushes_are_those_of_a_plain_loop(local):
    env = hopper(
        {
            "shove": KICK | {"times": 3, "at": {"range": [0, 9]}, "gap": GAP},
            "gust": PUSH | {"times": 3, "after": "shove", "gap": 2, "every": GAP},
        }
    )
    values = {"shove.1.at": 4, "shove.2.gap": 7, "shove.3.gap": 11, "gust.every": 4}
    values |= {f"shove.{n}.velocity_x": v for n, v in enumerate((0.5, -0.7, 0.2), 1)}
    values |= {f"gust.{n}.force_x": force for n, force in enumerate((30, 20, -45), 1)}
    # Each push overlaps the one before.
    expected = by_hand({4: 0.5, 11: -0.7, 22: 0.2}, [(24, 30, 30), (28, 34, 20), (32, 38, -45)])
    np.testing.assert_allclose(episode(local, env, values).trajectories.states, expected, atol=1e-5)


def test_an_event_that_cannot_be_neutral_can_be_absent_and_keeps_the_later_times(local):
    bias = {"kind": "observation_bias", "by": 0.1, "times": 3, "at": 5, "every": 10, "lasts": 4}
    env = hopper({"glitch": bias})
    values = {"glitch.1.occurs": 1, "glitch.2.occurs": 0, "glitch.3.occurs": 1}
    expected = by_hand(biases=[(5, 9, 0.1), (25, 29, 0.1)])
    np.testing.assert_allclose(episode(local, env, values).trajectories.states, expected, atol=1e-5)
    assert local.simulation.sample(env, 200, 0).all()


def test_requirements_read_any_event_or_one_and_none_that_is_absent(local):
    signals = ["shove", "shove.1", "shove.2", "shove[3]"]
    requirements = {f"r{n}": f"mean({s}.active * step) > -1" for n, s in enumerate(signals)}
    env = hopper({"shove": KICK | {"times": 3, "at": 6, "every": 12}}, requirements=requirements)
    values = {f"shove.{n}.velocity_x": v for n, v in enumerate((0.1, 0, 0.1), 1)}
    extras = episode(local, env, values).extras
    steps = [(extras[f"margin_{name}"][0] - 1) * HORIZON for name in requirements]
    assert steps == pytest.approx([36, 6, 0, 30])


@pytest.mark.parametrize(("kind", "least_gap"), [(KICK, 10), (PUSH, 16)])
def test_by_default_events_are_apart_and_within_the_range_of_at(local, kind, least_gap):
    at = {"range": ["1s", "4s"]}
    env = hopper({"it": kind | {"times": 3, "at": at}}, horizon=250, step_seconds=0.02)
    inputs = local.simulation.sample(env, 3_000, 0)
    values = Schedule(env.disturbances, Clock(0.02)).values(inputs)
    starts = np.array([event["at"] for event in values.values()])
    assert starts.min() == 50 and 190 < starts.max() <= 200
    assert np.diff(starts, axis=0).min() == least_gap


@pytest.mark.parametrize(
    ("keys", "codes"),
    [
        (KICK | {"at": 5, "gap": {"range": [15, 25]}}, []),
        (KICK | {"at": 5, "gap": {"range": [15, 40]}}, ["disturbance-too-late"]),
        (KICK | {"at": 5, "gap": GAP}, ["events-overlap"]),
        (PUSH | {"every": {"range": [6, 9]}}, []),
        (PUSH | {"every": {"range": [5, 9]}}, ["events-overlap"]),
    ],
)
def test_late_and_overlapping_events_get_a_notice(keys, codes):
    findings = make_environment(hopper({"it": keys | {"times": 3}}), CodeAccess()).examine(
        afterwards=False
    )
    assert [f.notice.code for f in findings if f.name == "times"] == codes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (KICK | {"times": 0}, "whole number"),
        (KICK | {"times": True}, "whole number"),
        (KICK | {"times": {"range": [1, 3]}}, "cannot vary"),
        (KICK | {"times": 11, "gap": 2}, "limit is 10"),
        (KICK | {"times": 2}, "Say when"),
        (KICK | {"times": 3, "at": {"range": [0, 20]}}, "too short"),
        (KICK | {"times": 2, "gap": {"range": [0, 5]}}, "same step"),
        (KICK | {"times": 2, "every": "1ms"}, "same step"),
        (KICK | {"after": "first", "gap": 0}, "same step"),
        (KICK | {"times": 2, "gap": -3}, "'gap' should be 0 or more"),
        (KICK | {"times": 2, "gap": 2, "every": 2}, "only one of"),
        (KICK | {"times": "3", "every": 30}, "event 3 would never act"),
        (KICK | {"gap": 2}, "needs `times` or `after`"),
        (KICK | {"after": "first"}, "how long after"),
        (KICK | {"after": "first", "gap": 2, "at": 3}, "remove `at`"),
        (KICK | {"after": "frist", "gap": 2}, "'first'"),
        (KICK | {"after": "it", "gap": 2}, "itself"),
        (KICK | {"after": "last", "gap": 2}, "write that above"),
        (KICK | {"time": 2}, "'times'"),
        ({"kind": "push", "force_x": 1, "times": 2, "gap": 2}, "give `lasts`"),
        ({"kind": "rough_ground", "height": 0.1, "times": 2}, "whole episode"),
    ],
)
def test_a_sequence_whose_times_make_no_sense_is_refused(keys, message):
    with pytest.raises((SetupError, LimitError), match=f"'it'.*{message}"):
        make_environment(hopper({"first": KICK, "it": keys, "last": KICK}), CodeAccess())


def test_one_time_adds_no_number_to_the_names(local):
    once, plain = (hopper({"it": KICK | keys}) for keys in ({"times": 1, "gap": GAP}, {}))
    assert (
        local.simulation.describe(once).input_space == local.simulation.describe(plain).input_space
    )


def test_a_single_event_can_be_absent_only_with_times(local):
    fixed = {"kind": "kick", "velocity_x": 0.5, "at": GAP}
    for keys, names in (({}, ["it.at"]), ({"times": 1}, ["it.at", "it.occurs"])):
        space = local.simulation.describe(hopper({"it": fixed | keys})).input_space
        assert [coordinate.name for coordinate in space.coordinates] == names


def test_a_video_names_only_the_severest_of_many_constant_disturbances():
    bias = {"kind": "observation_bias", "by": {"range": [0, 1]}}
    scenario = make_environment(hopper(dict.fromkeys("abcdef", bias)), CodeAccess())
    inputs = np.array([0.1, 0.9, 0, 0.5, 0.7, 0.2])
    _, events = scenario._start_disturbances(Cases.of(inputs[None]))
    lines = Captions(scenario.info.input_space, inputs, events, 10)._lines
    assert [text[:5] for text, _, _ in lines] == ["b: by", "e: by", "d: by", "and 2"]


def test_a_video_names_each_event_while_it_acts():
    scenario = make_environment(
        hopper({"shove": KICK | {"times": 3, "at": 5, "every": 20}}), CodeAccess()
    )
    inputs = np.array([0.5, 0, -0.25])
    _, events = scenario._start_disturbances(Cases.of(inputs[None]))
    lines = Captions(scenario.info.input_space, inputs, events, 10)._lines
    assert [(text, steps[0]) for text, steps, _ in lines] == [
        ("shove.1: velocity_x 0.5", 5),
        ("shove.3: velocity_x -0.25", 45),
    ]
