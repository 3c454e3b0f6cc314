"""What a regression gate says of its own evidence."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import beta, binom

from benchmarks.gates.regress import scores
from policyfuzz_services.domain.gates import apply_waivers, decide_gate
from policyfuzz_services.domain.notices.campaigns import STALE_AGENT
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.jobs.regress.evidence import weigh_evidence
from policyfuzz_services.jobs.regress.models import Regression, RegressOptions
from policyfuzz_services.reporting.job_text import text_of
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


def statuses(file, suite="requirements"):
    cases = ElementTree.parse(file).iterfind(f"testsuite[@name='policyfuzz.{suite}']/testcase")
    return {case.get("name"): case[0].tag for case in cases}


def codes(found):
    return [notice["code"] for notice in found["notices"]]


def weighed(old, new, episodes=None, **options):
    """Weighs the marks of the crash rule and of one requirement."""
    names = ["crash rule", "easy"]
    return weigh_evidence(
        scores(old, episodes), scores(new, episodes), names, RegressOptions(**options)
    )


def marks(cases, falls=0, breaks=0):
    return np.column_stack([np.arange(cases) < falls, np.arange(cases) < breaks])


def test_few_cases_are_inconclusive_and_the_cases_that_it_asks_for_decide(regress):
    found = regress("twin", "--cases=20", "--junit=j.xml", "--json", status=1).json
    assert (found["gate"], found["passed"]) == ("inconclusive", False)
    assert "too-few-cases" in Path("j.xml").read_text()
    # Five cases must break and none mend at 5%, and six at a third of that.
    assert found["smallest_visible_loss"] == pytest.approx(beta.ppf(0.8, 6, 15))
    needed = found["notices"][codes(found).index("too-few-cases")]["facts"]["needed"]
    assert weighed(marks(needed), marks(needed)).gate == "pass"


def test_falls_in_place_of_a_broken_requirement_fail():
    found = weighed(marks(300, breaks=60), marks(300, falls=60))
    assert found.checks == {"any failure": "pass", "crash rule": "fail", "easy": "pass"}
    assert found.gate == "fail"


def test_the_checks_share_the_rate_of_false_alarms():
    # Five cases that break have a p of 1/32, and six of 1/64, against a limit of 1/60.
    assert [weighed(marks(2_000), marks(2_000, falls=n)).gate for n in (5, 6)] == ["pass", "fail"]
    assert weighed(marks(2_000), marks(2_000, falls=6), margin=0.02).gate == "pass"
    assert weighed(marks(2_000), marks(2_000, falls=90), margin=0.02).gate == "fail"


@pytest.mark.parametrize(("cases", "alpha"), [(60, 0.05), (75, 0.05), (154, 0.05), (75, 0.5)])
def test_a_loss_of_five_points_passes_in_at_most_five_of_100_runs(cases, alpha):
    counts = np.arange(12)
    gates = [weighed(marks(cases), marks(cases, breaks=n), alpha=alpha).gate for n in counts]
    assert binom.pmf(counts, cases, 0.05) @ np.equal(gates, "pass") <= 0.05


def test_identical_episodes_count_once_for_a_pass_and_hide_no_loss():
    three = np.arange(500) % 3
    found = weighed(marks(500), marks(500), three)
    assert (found.distinct_episodes, decide_gate(found.gate, found.notices)) == (3, "inconclusive")
    assert found.changes["easy"].difference.high > 0.5
    assert decide_gate(found.gate, apply_waivers(found.notices, ["identical-episodes"])) == "pass"
    alike = np.maximum(np.arange(500), 99)
    assert weighed(marks(500), marks(500, falls=100), alike).gate == "fail"


def test_the_old_campaigns_doubts_and_changed_code_block_a_pass(cli):
    Path("old.py").write_text("def act(observation):\n    return [0.0]\n")
    beam = file(option("wind", range=[0, 1.25]), agent="old.py:act")
    cli("run", beam, "--tests=20", "--strategy=random", "--force", "--out=c")
    line = ("regress", "c", "--trust-code", "--agent", named("twin"), "--cases=100", "--json")
    found = cli(*line, "--junit=j.xml", status=1).json
    assert (found["evidence"], found["gate"]) == ("pass", "inconclusive")
    assert statuses("j.xml", "notices")["preflight-skipped"] == "failure"
    assert cli(*line, "--accept=preflight-skipped").json["notices"][0]["accepted"]
    Path("old.py").write_text("def act(observation):\n    return [5.0]  # broken since\n")
    found = cli(*line, "--accept=preflight-skipped", status=1).json
    assert found["gate"] == "inconclusive" and STALE_AGENT.code in codes(found)


def test_a_result_with_the_counts_under_gate_still_opens():
    counts = PairedOutcomes.of(np.zeros(9, bool), np.zeros(9, bool))
    zeros = ("fixed", "still_failing", "newly_failing", "still_passing", "unreproduced", "errors")
    stored = {"passed": True, "worse": False, "gate": counts.model_dump(), "alpha": 0.05}
    stored |= {"strict": False, "failing_tests": {"newly_failing": []}, "modes": [], "remarks": []}
    found = Regression.model_validate(stored | dict.fromkeys(zeros, 0))
    assert (found.gate, found.paired, text_of(found)[-7:]) == ("pass", counts, "Passed.")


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
    seen = PairedOutcomes.of(marks < noise, (marks >= noise) & (marks < 2 * noise))
    loss, share = seen.smallest_visible_loss(0.05), noise / 100
    draws = rng.random((400, 100))
    gates = [PairedOutcomes.of(u < share, (u >= share) & (u < 2 * share + loss)) for u in draws]
    assert np.mean([gate.p_worse <= 0.05 for gate in gates]) == pytest.approx(0.8, abs=0.06)
    assert PairedOutcomes.of(marks >= 2, marks >= 2).smallest_visible_loss(0.05) is None
