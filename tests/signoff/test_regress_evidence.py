"""What a regression gate says of its own evidence."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.gates.regress import scores
from policyfuzz_services.domain.gates import apply_waivers, decide_gate
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.jobs.regress.evidence import weigh_evidence
from policyfuzz_services.jobs.regress.models import RegressOptions


def weighed(old, new, episodes=None, **options):
    """Weighs the marks of the crash rule and of one requirement."""
    names = ["crash rule", "easy"]
    return weigh_evidence(
        scores(old, episodes), scores(new, episodes), names, RegressOptions(**options)
    )


def marks(cases, falls=0, breaks=0):
    return np.column_stack([np.arange(cases) < falls, np.arange(cases) < breaks])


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


@pytest.mark.parametrize("noise", [0, 10])
def test_the_smallest_visible_loss_is_found_four_times_in_five(noise):
    rng, marks = np.random.default_rng(0), np.arange(100)
    seen = PairedOutcomes.of(marks < noise, (marks >= noise) & (marks < 2 * noise))
    loss, share = seen.smallest_visible_loss(0.05), noise / 100
    draws = rng.random((400, 100))
    gates = [PairedOutcomes.of(u < share, (u >= share) & (u < 2 * share + loss)) for u in draws]
    assert np.mean([gate.p_worse <= 0.05 for gate in gates]) == pytest.approx(0.8, abs=0.06)
    assert PairedOutcomes.of(marks >= 2, marks >= 2).smallest_visible_loss(0.05) is None
