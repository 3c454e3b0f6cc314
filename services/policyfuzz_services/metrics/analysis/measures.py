"""The metrics by name, and those that are plain arithmetic on a campaign's crashes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.metrics.analysis.concepts import WALKER
from policyfuzz_services.metrics.analysis.crashes import CampaignLog

_SECONDS_PER_HOUR = 3_600


@dataclass(frozen=True)
class Metric:
    title: str
    meaning: str
    better: Literal["higher", "lower"] | None = None
    needs_equal_time: bool = False


METRICS = {
    "distinct_crashes": Metric(
        "Distinct crashes", "Different trajectories among the unique crashes.", "higher"
    ),
    "unique_crashes": Metric(
        "Unique crashes", "Different cases that crash, without the unconfirmed ones.", "higher"
    ),
    "crash_ratio": Metric(
        "Crash ratio (%)",
        "Unique crashes per 100 tests. It rates the search; it is not the agent's failure rate.",
        "higher",
    ),
    "tests": Metric("Tests", "Episodes of the agent, the initial phase included."),
    "seconds": Metric("Seconds", "Fuzzing, validating and storing, without start-up."),
    "tests_to_first_crash": Metric(
        "Tests to first crash", "Up to and including the first unique crash.", "lower"
    ),
    "tests_per_crash": Metric("Tests per crash", "Tests divided by unique crashes.", "lower"),
    "discovery_area": Metric(
        "Discovery area",
        "The mean height of the curve of unique crashes over the budget: more and earlier is more.",
        "higher",
    ),
    "ud_auc": Metric(
        "UD-AUC",
        "The area under that curve in crash-hours, up to the last test. Under a budget in tests a "
        "slower campaign scores more, so it is ranked only under a budget in time.",
        "higher",
        needs_equal_time=True,
    ),
    "generations_per_crash": Metric(
        "Generations per crash",
        "Mean mutations between an initial input and a unique crash; for gmodel, its round.",
        "lower",
    ),
    "input_diversity": Metric(
        "Input Diversity",
        "Clusters among one campaign's crashing inputs. It tends to stick at 2, and is erratic "
        "with few crashes.",
        "higher",
    ),
    "input_silhouette": Metric(
        "Input silhouette", "How well those clusters separate: 1 is fully, near 0 not at all."
    ),
    "output_diversity": Metric(
        "Output Diversity", "The same count for the crashes' sequences of states.", "higher"
    ),
    "output_silhouette": Metric("Output silhouette", "How well those clusters separate."),
    "input_coverage": Metric(
        "Input coverage",
        "Clusters that a campaign reaches when equally many distinct crashes of all campaigns are "
        "clustered together by their inputs.",
        "higher",
    ),
    "behaviour_coverage": Metric(
        "Behaviour coverage", "The same, clustered by the last steps before the crash.", "higher"
    ),
}


def counted_metrics(log: CampaignLog, spec: ResolvedSpec) -> dict[str, float]:
    """Not a number stands for undefined, and infinity for a cost that bought no crash."""
    crashes, tests = log.crashes, log.summary.tests
    found, extent = len(crashes), budget_spanned(log, spec)
    depths = generations(log, spec)
    return {
        "distinct_crashes": int(crashes.distinct.sum()),
        "unique_crashes": found,
        "crash_ratio": 100 * found / tests if tests else np.nan,
        "tests": tests,
        "seconds": log.summary.seconds,
        "tests_to_first_crash": int(crashes.cases.ids[0]) + 1 if found else np.inf,
        "tests_per_crash": tests / found if found else np.inf,
        "discovery_area": float(np.sum(1 - budget_spent(log, spec) / extent)),
        "ud_auc": float(np.sum(log.last_second - crashes.seconds)) / _SECONDS_PER_HOUR,
        "generations_per_crash": float(depths.mean()) if len(depths) else np.nan,
    }


def budget_spanned(log: CampaignLog, spec: ResolvedSpec) -> float:
    """The whole budget, even if the strategy ended early; so far, if the campaign is not over."""
    if log.summary.status == "finished":
        return spec.tests or spec.time or 0
    return log.summary.tests if spec.tests else log.summary.seconds


def budget_spent(log: CampaignLog, spec: ResolvedSpec) -> Array:
    """The tests or seconds that each crash took to find."""
    spent = log.crashes.cases.ids + 1 if spec.tests else log.crashes.seconds
    # The last batch of a timed campaign is stored just after its time is up.
    return np.asarray(np.minimum(spent, budget_spanned(log, spec)))


def generations(log: CampaignLog, spec: ResolvedSpec) -> Array:
    """As published: a crashing initial input counts as 1 on the walker, elsewhere not at all."""
    depths = log.crashes.generations
    if spec.env.name == WALKER:
        return np.asarray(np.maximum(depths[depths >= 0], 1))
    return np.asarray(depths[depths > 0])
