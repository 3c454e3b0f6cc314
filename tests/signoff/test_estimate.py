"""Rates and gates rest on different cases, each with a new seed."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from policyfuzz_services.domain.statistics import clopper_pearson_interval
from tests.support.toys import line, named

# The start is drawn from the seed, and `bold` falls from beyond 1 - 5 * speed.
SPEEDS = {"speed": {"choices": [0.02, 0.04, 0.06], "argument": "speed"}}


def file(env=None, agent="bold", **keys):
    document = {"env": env or line(inputs=SPEEDS), "agent": named(agent), **keys}
    Path("c.json").write_text(json.dumps(document))
    return "c.json"


def test_each_case_gets_a_new_seed(cli):
    found = cli("estimate", file(), "--tests=500", "--json").json
    assert (found["tests"], found["notices"]) == (500, [])
    assert found["low"] < 0.2 < found["high"] < found["low"] + 0.08


@pytest.mark.parametrize("in_file", [False, True])
def test_with_a_fixed_seed_no_case_counts_twice(cli, in_file):
    arguments = [file(env_seed=0)] if in_file else [file(), "--env-seed=0"]
    found = cli("estimate", *arguments, "--tests=100", "--json").json
    assert (found["tests"], found["failures"], found["invalid"]) == (3, 0, 0)
    assert found["high"] == pytest.approx(1 - 0.025 ** (1 / 3))
    assert [notice["code"] for notice in found["notices"]] == ["few-cases", "one-env-seed"]


def test_a_stochastic_policy_draws_new_noise_for_each_case(cli):
    Path("c.json").write_text(
        json.dumps(
            {"env": "mountain-car", "agent": {"source": "mountain-car-ppo", "stochastic": 1}}
        )
    )
    one_start = ("--range=position=-0.465:-0.465", "--horizon=115", "--force")
    found = cli("estimate", "c.json", *one_start, "--tests=50", "--json").json
    assert 0 < found["failures"] < found["tests"] == 50


@pytest.mark.parametrize("tests", [20, 1_000])
def test_the_interval_covers_at_least_95_percent(tests):
    counts = np.arange(min(tests, 60) + 1)
    low, high = np.array([clopper_pearson_interval(int(count), tests) for count in counts]).T
    for rate in np.linspace(0.2, 20, 100) / tests:
        assert binom.pmf(counts, tests, rate) @ ((low <= rate) & (rate <= high)) >= 0.95


def test_an_option_gives_a_disturbance_a_range_of_times(cli):
    lag = {"lag": {"kind": "action_delay", "by": {"range": ["0ms", "40ms"]}}}
    env = line(disturbances=lag, step_seconds="20ms")
    cli("run", file(env), "--range=lag.by=20ms:80ms", "--tests=5", "--force", "--out=out")
    by = json.loads(Path("out/manifest.json").read_text())["spec"]["env"]["disturbances"]["lag"]
    assert by["parameters"]["by"]["range"] == ["20ms", "80ms"]
