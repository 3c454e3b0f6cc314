"""Campaigns with disturbances and requirements, as users run them."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import policyfuzz
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.fuzzer.registry import strategies
from policyfuzz_services.simulation.allowlist import Allowlist
from tests.rollout import pilots
from tests.support.services import rollout, services_in

AGENT = f"{pilots.__name__}:balance"
POLE = {
    "name": "CartPole-v1",
    "horizon": 20,
    "disturbances": {
        "gust": {
            "kind": "attribute",
            "path": "force_mag",
            "scale": {"range": [0.05, 1], "log": True},
            "at": {"range": [0, "0.1s"]},
            "lasts": 12,
        },
        "drift": {"kind": "observation_bias", "only": "pole angle", "by": {"normal": [0, 0.02]}},
        "lag": {"kind": "action_delay", "by": {"choices": [0, 3], "weights": [9, 1]}},
    },
    "signals": {"lean": "abs(pole_angle)"},
    "requirements": {"steady": "always(lean < 0.07)", "central": "rms(observation[0]) < 0.5"},
}


def campaign_file(env=POLE, **changes):
    Path("pole.json").write_text(json.dumps({"env": env | changes, "agent": AGENT}))
    return "pole.json"


def test_margins_are_those_of_a_plain_loop(services):
    env = {
        "name": "Hopper-v5",
        "horizon": 30,
        "signals": {"pitch": "qpos[2]"},
        "requirements": {
            "upright": "always(abs(pitch) < 0.15)",
            "quick": "mean(info.x_velocity) > 1.5",
            "gentle": "always(rate(torso_height) > -9 and action[1] + reward < 9 + time)",
        },
    }
    policy = services.stored(function_bundle(f"{pilots.__name__}:hop"))
    results = rollout(services, env, policy, Cases.of(np.array([[3.0]])))
    hopper = gymnasium.make("Hopper-v5", max_episode_steps=30)
    observation, rows, ended = hopper.reset(seed=3)[0], [], False
    while not ended:
        action = pilots.hop(observation)
        observation, reward, terminated, truncated, info = hopper.step(action)
        rows.append([*observation[:2], info["x_velocity"], action[1] + reward])
        ended = terminated or truncated
    height, pitch, speed, effort = np.array(rows).T
    time = 0.008 * np.arange(1, len(rows) + 1)
    due = {
        "upright": 0.15 - np.abs(pitch).max(),
        "quick": speed.mean() - 1.5,
        "gentle": min((np.diff(height) / 0.008).min() + 9, (9 + time - effort).min()),
    }
    assert {name: results.extras[f"margin_{name}"][0] for name in due} == pytest.approx(due)
    assert results.crashed[0]
    assert results.margins[0] == pytest.approx(min(due.values()))


def test_with_nothing_declared_the_margin_is_the_distance_to_termination(local):
    policy, cases = local.stored(function_bundle(AGENT)), Cases.of(np.array([[1.0]]))
    env = {"name": "CartPole-v1", "horizon": 50}
    results = rollout(local, env, policy, cases, trajectories="all")
    lean = np.abs(results.trajectories.states[1:, 2]).max()
    assert results.margins[0] == pytest.approx(np.radians(12) - lean)
    results = rollout(local, env | {"crash": {"return_below": 60}}, policy, cases)
    assert results.margins.tolist() == [-10]


def test_a_requirement_stands_beside_the_crash_rule(local):
    env = {"name": "CartPole-v1", "requirements": {"lax": "always(cart_position < 99)"}}
    env["disturbances"] = {"lag": {"kind": "action_delay", "by": 9}}
    results = rollout(local, env, local.stored(function_bundle(AGENT)), Cases.of(np.array([[1.0]])))
    assert results.crashed[0]
    assert results.margins[0] < 0 < results.extras["margin_lax"][0]


@pytest.mark.parametrize(
    ("formula", "said"),
    [
        ("always(pole_angel < 1)", "column 8.*pole_angle"),
        ("always(info.speed < 1)", "no 'speed'"),
        ("always(observation[4] < 1)", "below 4"),
        ("always(qpos[0] < 1)", "no signal 'qpos'"),
        ("always(gust.on)", "gust.active"),
    ],
)
def test_an_unknown_signal_gets_the_nearest_names(local, formula, said):
    with pytest.raises(SetupError, match=said):
        local.simulation.describe(EnvironmentSpec(**POLE | {"requirements": {"it": formula}}))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", strategies())
def test_every_strategy_searches_the_new_coordinates(local, strategy):
    agent = local.stored(function_bundle(AGENT))
    budget = {"tests": 200, "initial_size": 40, "batch_size": 40, "lag": 1}
    summary = local.run(env=POLE, agent=agent, strategy=strategy, force=True, **budget)
    assert (summary.status, summary.errors) == ("finished", 0)
    assert 0 < summary.broken["steady"] <= summary.crashes < summary.tests
    tests = policyfuzz.Campaign(local.root / summary.id).tests()
    assert "search" in tests["phase"].to_pylist()


def test_a_served_campaign_has_the_embedded_digest(tmp_path):
    digests = set()
    for over_grpc in (False, True):
        with services_in(tmp_path / str(over_grpc), over_grpc) as services:
            agent = services.stored(function_bundle(AGENT))
            summary = services.run(env=POLE, agent=agent, tests=60, batch_size=20, initial_size=20)
            assert summary.broken["steady"]
            digests.add(summary.digest)
    assert len(digests) == 1


@pytest.mark.slow
def test_the_commands_on_a_campaign(cli):
    summary = cli(
        "run", campaign_file(), "--tests=300", "--batch-size=50", "--out=out", "--json"
    ).json
    rows = cli("export", "out", "--json").json["tests"]
    assert len({row["env_seed"] for row in rows}) > 50
    assert {row["input_lag.by"] for row in rows} == {0, 3}
    for row in rows:
        assert row["input_gust.scale"] == row["input"][0]
        assert set(row["broken"]) == {n for n in POLE["requirements"] if row[f"margin_{n}"] < 0}
        assert (row["margin"] < 0) == (row["outcome"] == "crash")
    assert summary["broken"]["steady"] == sum("steady" in row["broken"] for row in rows) > 0

    trust = "--trust-code"
    assert cli("replay", "out", "--all", trust, "--json").json["identical"] == summary["crashes"]
    broken = next(row["id"] for row in rows if row["broken"] == ["steady"])
    said = cli("replay", "out", broken, "--plot=p.png", "--video=v.gif", trust).stdout
    assert f"Test {broken} breaks steady (margin -" in said
    assert (np.array(Image.open("p.png").convert("RGB")) == (200, 30, 30)).all(axis=2).any()

    mode = cli("triage", "out", "--cases=60", trust, "--json").json["modes"][0]
    assert {trait["name"] for trait in mode["traits"]} & {"pole angle", "pole angular velocity"}
    assert "gust.at" not in mode["example"]["off_nominal"]
    assert Path("out/triage", mode["plot"]).is_file()
    cli("report", "out", "--out=report.html")
    assert "Requirements broken: " in Path("report.html").read_text()
    cli("regress", "out", "--agent", AGENT, "--cases=80", trust)


def test_the_preflight_shows_effects_and_undisturbed_margins(cli):
    said = cli("check", campaign_file()).stdout
    assert all(f"The disturbance {name!r} changes" in said for name in POLE["disturbances"])
    assert "meets 'steady' in all of 40 random cases; its least margin is 0.0" in said


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"disturbances": {"it": {"kind": "attribute", "path": "masscart", "scale": 9}}},
            "'it' changed none of",
        ),
        ({"requirements": {"still": "always(lean < 1e-6)"}}, "breaks 'still' in 40 of 40"),
    ],
)
def test_the_preflight_refuses_what_would_test_nothing(cli, changes, said):
    assert said in cli("run", campaign_file(**changes), "--tests=9", status=2).stderr


def test_an_estimate_says_which_requirement_it_did_not_test(cli):
    file = campaign_file(requirements={"it": "always[70, 80](lean < 1)"})
    notices = cli("estimate", file, "--tests=9", "--json").json["notices"]
    assert {n["code"]: n["facts"] for n in notices}["requirement-untested"]["requirement"] == "it"


def test_a_range_on_the_command_line_changes_a_disturbance(cli):
    found = cli("estimate", campaign_file(), "--range=gust.scale=0.05:0.06", "--tests=40", "--json")
    assert found.json["failing_inputs"]["gust.scale"]["high"] <= 0.06


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"path": "_secret", "scale": 2}, "no private attribute"),
        ({"path": "fullpath", "value": "other.xml"}, "passes no text"),
        ({"path": "fullpath", "value": {"choices": ["other.xml"]}}, "passes no text"),
    ],
)
def test_a_server_guards_attributes(keys, said):
    Allowlist().check(EnvironmentSpec(**POLE))
    env = EnvironmentSpec(name="Hopper-v5", disturbances={"it": {"kind": "attribute", **keys}})
    with pytest.raises(SetupError, match=said):
        Allowlist().check(env)
