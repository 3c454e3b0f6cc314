"""A sign-off as a whole, and the report for the person who decides."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.triage.rule_search import corner_rules
from tests.signoff.beam import file, option

REQUIREMENTS = {"easy": "always(observation[0] < 1.5)", "sane": "always(observation[0] < 50)"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def verdicts(folder):
    with Path(folder, "report-tables/verdicts.csv").open() as table:
        return {row["Requirement"]: row["Verdict"] for row in csv.DictReader(table)}


@pytest.mark.slow
def test_one_budget_gives_one_report_in_the_order_of_a_decision(cli, request):
    beam = file(requirements=REQUIREMENTS, gust=0.02, tests=1_000)
    gate = ("--at-most=2%", "--junit=j.xml", "--json")
    found = cli("signoff", beam, "--out=s", *gate, status=1).json
    assert {"limits", "mildest", "modes", "rate", "reliable", "digest"} <= found.keys()
    assert 900 < sum(own["episodes"] for own in found["spent"].values()) <= 1_000
    assert verdicts("s") == {
        "crash rule": "Broken; above 2%",
        "easy": "Broken; above 2%",
        "sane": "No failure found; below 2%",
    }
    html = Path("s/report.html").read_text()
    assert "<h1>beam.py:steady on beam.py:Beam</h1>" in html
    assert html.index("Failed: the failure rate") < html.index('id="verdicts"') < html.index("<h2>")
    assert re.findall("<h2>(.*)</h2>", html) == [
        *("Safe envelope", "Failure rate", "Failure modes", "What was not tested"),
        *("The crashes", "The search", "Details"),
    ]
    request.getfixturevalue("blank_plots")
    again = cli("signoff", "s", "--trust-code", "--json", status=1).json
    assert again["spent"] == found["spent"]
    assert cli("signoff", "s", "--trust-code", "--at-most=0.9", "--json").json["passed"]
    assert "holds another campaign" in cli("signoff", beam, "--out=s", "--seed=1", status=2).stderr


@pytest.mark.slow
def test_a_failure_that_the_search_missed_still_opens_the_report(cli, blank_plots):
    beam = file(option("wind", range=[0, 1.02], nominal=0))
    assert not cli("run", beam, "--tests=3", "--strategy=random", "--out=c", "--json").json[
        "crashes"
    ]
    cli("report", "c")
    assert verdicts("c") == {"crash rule": "No failure found"}
    assert "policyfuzz estimate DIR measures that" in Path("c/report.html").read_text()
    found = cli(
        "signoff", "c", "--trust-code", "--tests=800", "--fail-on-crash", "--json", status=1
    )
    assert found.json["report"]["finding"][:2] == [
        "Failed: a failure was found.",
        "The agent fails in cases of the envelope and the estimate.",
    ]
    assert verdicts("c") == {"crash rule": "Broken"}


def test_a_bare_seed_has_no_envelope_and_a_tiny_budget_is_refused(cli, blank_plots):
    found = cli("signoff", file({}, gust=0.3), "--tests=200", "--json").json
    # The estimate counts the search's 50 tests too, since each had its own seed.
    assert found["envelope"] is None and found["tests"] == 200
    assert "at least 200 tests" in cli("signoff", file(), "--tests=50", status=2).stderr


def test_crashes_piled_in_a_corner_give_the_rule_of_its_ends():
    names = ("lag", "load", "wind")
    one = Coordinate.real("x", 0, 10).replace(nominal=0.0, role="disturbance")
    space = InputSpace(coordinates=[one.replace(name=name) for name in names])
    inputs = np.random.default_rng(0).choice([0, 5, 10], (300, 3))
    first, *_ = corner_rules(space, inputs, (inputs[:, :2] == 10).all(axis=1))
    assert str(first) == "lag at least 8.4 and load at least 8.4"
