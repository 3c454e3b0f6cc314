"""Envelopes against limits that are known exactly."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

import policyfuzz
from benchmarks.known_rates import observed
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spaces import Coordinate, InputSpace
from policyfuzz_services.jobs.envelope.curves import Curves
from policyfuzz_services.jobs.envelope.sweep import Sweep
from tests.signoff.beam import RANGES, file, named, option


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


def test_the_limit_follows_the_tolerable_rate(cli):
    beam = file(option("wind", range=[0, 1.2], nominal=0), gust=0.2)
    for tolerate in (0.05, 0.5):
        found = policyfuzz.envelope(beam, tolerate=tolerate, tests=2_000)
        (side,), truth = found.limits["wind"].sides, 1 - 0.2 * norm.isf(tolerate)
        assert truth - 0.15 < side.limit <= truth <= side.exceeded_by < truth + 0.15


def test_an_agent_that_fails_at_nominal_has_no_limits(cli):
    beam = file(option("wind", range=[0, 0.3], nominal=0), gust=1)
    ran = cli("envelope", beam, "--tests=400")
    assert "it has no envelope" in ran.stdout and "not shown" in ran.stdout


@pytest.mark.parametrize(
    ("rate", "truth"),
    [(lambda x: expit(7 * (x - 0.9)), 0.479), (lambda x: 0.9 * (abs(x - 0.45) < 0.05), 0.401)],
    ids=["gentle", "window"],
)
def test_a_limit_is_rarely_too_far_out(rate, truth):
    space, limits = InputSpace(coordinates=[Coordinate.real("x", 0, 1).replace(nominal=0.0)]), []
    for rng in map(np.random.default_rng, range(20)):

        def observe(cases, rng=rng):
            return observed(cases, rng.random(len(cases)) - rate(cases.inputs[:, 0]))

        sweep = Sweep(space, lambda n, rng=rng: Cases.of(space.sample(n, rng), 0), observe, rng)
        (curves := Curves(sweep, ["crash rule"], 0.05)).measure(400)
        limits.append(curves.side(curves.each[0]).limit)
    assert np.sum(np.array(limits) > truth) <= 2 and np.median(limits) > truth / 2


def test_an_interrupted_envelope_goes_on_and_ends_the_same(cli):
    def interrupt(stage, share):
        if share > 0.5 and stage == "finding the limits":
            raise KeyboardInterrupt

    whole = policyfuzz.envelope(file(gust=0.1), tests=900, out="whole")
    with pytest.raises(KeyboardInterrupt):
        policyfuzz.envelope("beam.json", tests=900, out="e", progress=interrupt)
    with pytest.warns(
        UserWarning, match=r"[3-5]\d\d episodes come from a run that was interrupted"
    ):
        again = policyfuzz.envelope("beam.json", tests=900, out="e")
    assert (again.limits, again.mildest) == (whole.limits, whole.mildest)
    assert not list(Path("e").glob(".episodes*"))


def test_what_cannot_be_swept_or_stored_is_refused(cli):
    assert "at least 30 tests" in cli("envelope", file(), "--tests=10", status=2).stderr
    cli("run", "beam.json", "--tests=10", "--out=c")
    assert "holds a campaign" in cli("envelope", "beam.json", "--out=c", status=2).stderr
    other = ("envelope", "c", "--trust-code", "--agent", named("shaky"))
    assert "which fixes agent" in cli(*other, status=2).stderr
    assert "Nothing here has a range" in cli("envelope", file({}, gust=0.3), status=2).stderr
