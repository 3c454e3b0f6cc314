"""What a regression gate says of its own evidence."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import beta

from policyfuzz_services.domain.paired import Paired
from tests.signoff.beam import file, named, option


@pytest.fixture
def regress(cli):
    beam = file(
        option("wind", range=[0, 1.25]), requirements={"easy": "always(observation[0] < 0.8)"}
    )
    cli("run", beam, "--tests=20", "--strategy=random", "--out=c")

    def run(agent, *options, **how):
        return cli("regress", "c", "--trust-code", "--agent", named(agent), *options, **how)

    return run


def statuses(file):
    cases = ElementTree.parse(file).iterfind("testsuite[@name='policyfuzz.requirements']/testcase")
    return {case.get("name"): case[0].tag for case in cases}


def test_a_pass_on_few_cases_says_how_little_it_shows(regress):
    text = regress("twin", "--cases=20").stdout
    assert "Caution: With 20 cases a pass shows little" in text
    # Five cases must break and none mend, which has a chance of 80% at this rate.
    loss = beta.ppf(0.8, 5, 16)
    assert "+16.1" in text and f"show a rise of {100 * loss:.3g} percentage points" in text
    assert "not shown to be within" in regress("twin", "--cases=20", "--margin=5%", status=1).stdout


def test_a_margin_passes_once_it_is_shown(regress):
    found = regress("twin", "--cases=200", "--margin=5%", "--junit=j.xml", "--json").json
    assert found["passed"] and found["difference"]["high"] < 0.05
    assert statuses("j.xml") == {"crash rule": "system-out", "easy": "system-out"}


def test_junit_names_the_requirement_that_got_worse_and_returns_are_compared(regress):
    found = regress("lazy", "--cases=200", "--junit=j.xml", "--json", status=1).json
    assert statuses("j.xml") == {"crash rule": "system-out", "easy": "failure"}
    assert found["difference"]["low"] < 0.64 < found["difference"]["high"]
    change = found["returns"]["difference"]
    assert change["low"] < -(0.9**2) / 2 / 1.25 < change["high"] < 0
    assert Path("j.xml").read_text().count("<failure") == 2


@pytest.mark.parametrize("noise", [0, 10])
def test_the_smallest_visible_loss_is_found_four_times_in_five(noise):
    rng, marks = np.random.default_rng(0), np.arange(100)
    seen = Paired.of(marks < noise, (marks >= noise) & (marks < 2 * noise))
    loss, share = seen.smallest_visible_loss(0.05), noise / 100
    draws = rng.random((400, 100))
    gates = [Paired.of(u < share, (u >= share) & (u < 2 * share + loss)) for u in draws]
    assert np.mean([gate.p_worse <= 0.05 for gate in gates]) == pytest.approx(0.8, abs=0.06)
    assert Paired.of(marks >= 2, marks >= 2).smallest_visible_loss(0.05) is None
