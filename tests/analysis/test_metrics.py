"""Each expected value is worked out in the test, from the definition in docs/study/studies.md."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.metrics.analysis import profile as profiles
from policyfuzz_services.metrics.analysis.crashes import read_campaign_log
from policyfuzz_services.metrics.analysis.profile import build_profile
from tests.analysis.stored import Row, crashing, mutant, passed, write_campaign

HOUR = 3_600
MIXED = [
    passed(0.0, seconds=0.5 * HOUR, phase="initial", generation=0),
    Row(0.9, verdict="unconfirmed", seconds=0.5 * HOUR, phase="initial", generation=0),
    Row(0.1, seconds=1 * HOUR, phase="initial", generation=0),
    mutant(0.1, 0, 5, seconds=1 * HOUR),  # the same case again
    mutant(0.2, 0, 1, seconds=2 * HOUR),
    Row(0.5, "stopped", "none", seconds=2 * HOUR),
    mutant(0.3, 2, 4, seconds=3 * HOUR, states=[0.2, 0.2]),  # a new case, an old trajectory
    passed(0.7, seconds=4 * HOUR),
]


@pytest.fixture
def measure(tmp_path):
    return lambda rows, **more: build_profile(write_campaign(tmp_path / "c", rows, **more)).metrics


def test_counts_and_costs(measure):
    metrics = measure(MIXED)
    assert metrics["unique_crashes"] == 3
    assert metrics["distinct_crashes"] == 2
    assert metrics["crash_ratio"] == 100 * 3 / 8
    assert metrics["tests_to_first_crash"] == 3
    assert metrics["tests_per_crash"] == 8 / 3
    assert metrics["ud_auc"] == (4 - 1) + (4 - 2) + (4 - 3)
    assert metrics["discovery_area"] == (5 + 3 + 1) / 8


def test_an_early_end_shortens_ud_auc_but_not_the_discovery_area(measure):
    metrics = measure(MIXED, time="10h")
    assert metrics["ud_auc"] == 6
    assert metrics["discovery_area"] == pytest.approx((9 + 8 + 7) / 10)


def test_a_crash_stored_just_after_the_time_is_up_is_on_the_curve(tmp_path):
    made = build_profile(
        write_campaign(tmp_path / "c", [Row(0.1), Row(0.2, seconds=10.2)], time=10)
    )
    assert made.curves["unique_crashes"][-1] == 2
    assert made.metrics["discovery_area"] == pytest.approx(0.9)


def test_curves_count_the_crashes_found_within_each_budget(tmp_path):
    made = build_profile(write_campaign(tmp_path / "c", MIXED))
    whole = np.isin(made.budget, range(9))
    assert made.curves["unique_crashes"][whole].tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert made.curves["distinct_crashes"][whole].tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(("env", "mean"), [("toy", (1 + 4) / 2), ("bipedal-walker", 6 / 3)])
def test_a_crashing_initial_input_has_a_generation_only_on_the_walker(measure, env, mean):
    rows = [Row(0.1, generation=0), mutant(0.2, 0, 1), mutant(0.3, 0, 4)]
    assert measure(rows, env=env, state_size=24)["generations_per_crash"] == mean


def test_random_search_has_no_generations(measure):
    assert math.isnan(measure(crashing(3))["generations_per_crash"])


def test_one_input_under_two_environment_seeds_is_two_cases(measure):
    assert measure([Row(0.1), Row(0.1, env_seed=1)])["unique_crashes"] == 2


def test_no_crash(measure):
    metrics = measure(crashing(0))
    assert metrics["unique_crashes"] == metrics["crash_ratio"] == metrics["ud_auc"] == 0
    assert metrics["tests_to_first_crash"] == metrics["tests_per_crash"] == math.inf
    assert math.isnan(metrics["input_diversity"]) and math.isnan(metrics["output_diversity"])


def test_one_crash(measure):
    metrics = measure(crashing(1))
    assert (metrics["tests_to_first_crash"], metrics["tests_per_crash"]) == (1, 12)
    assert math.isnan(metrics["input_diversity"]) and math.isnan(metrics["output_diversity"])


def test_two_crashes(measure):
    metrics = measure(crashing(2))
    assert metrics["input_diversity"] == metrics["output_diversity"] == 1


def test_one_case_over_and_over_is_one_crash(measure):
    metrics = measure([Row(0.4)] * 6)
    assert metrics["unique_crashes"] == metrics["distinct_crashes"] == 1


def test_different_inputs_with_one_trajectory(measure):
    metrics = measure([Row(x, states=[1, 2, 3]) for x in (0.1, 0.11, 0.8, 0.81)])
    assert (metrics["unique_crashes"], metrics["distinct_crashes"]) == (4, 1)
    assert (metrics["input_diversity"], metrics["output_diversity"]) == (2, 1)


def test_output_diversity_tells_episodes_apart_by_their_padding(measure):
    # Padded, they are three corners of a triangle; cut to the shortest, they would be one point.
    episodes = [[1, 1], [1, 1, 1], [1, 1, 0, 1]] * 3
    rows = [Row(index / 10, states=states) for index, states in enumerate(episodes)]
    assert measure(rows)["output_diversity"] == 3


def test_states_that_blew_up_are_still_clustered(measure):
    rows = [Row(0.1, states=[5, np.nan]), Row(0.2, states=[5, np.inf]), Row(0.3, states=[9, 9])]
    assert measure(rows)["output_diversity"] == 2


def test_crashes_without_states_have_no_output_diversity(measure):
    metrics = measure(crashing(6), keep_megabytes=0)
    assert metrics["input_diversity"] == 2 and math.isnan(metrics["output_diversity"])


def test_bare_seeds_have_no_input_diversity(measure):
    seed = [Coordinate(name="seed", kind="seed", low=0, high=99)]
    metrics = measure([Row(x) for x in (1, 2, 50, 51)], coordinates=seed)
    assert math.isnan(metrics["input_diversity"]) and metrics["output_diversity"] == 2


def test_many_crashes_are_sampled_unless_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_CLUSTERED", 5)
    directory = write_campaign(tmp_path / "c", crashing(9))
    sampled, exact = build_profile(directory), build_profile(directory, exact=True)
    assert (len(sampled.crashing_inputs), sampled.clustered_outputs) == (5, 5)
    assert (len(exact.crashing_inputs), exact.clustered_outputs) == (9, 9)
    assert sampled.metrics["unique_crashes"] == 9


def test_a_root_is_fruitful_by_a_counted_crash_of_the_search(tmp_path):
    corpus = [passed(x / 10, phase="initial", generation=0) for x in range(4)]
    rows = [
        *corpus,
        Row(0.51, phase="initial", origin="probe", root=0, generation=1),
        mutant(0.52, root=1, verdict="unconfirmed"),
        mutant(0.53, root=2),
        mutant(0.54, root=2, generation=2),
        passed(0.6),
        mutant(0.61, root=8),
    ]
    made = build_profile(write_campaign(tmp_path / "c", rows))
    assert made.fruitful_roots.tolist() == [made.corpus[2]]


def test_a_commit_during_the_reading_is_not_mixed_in(tmp_path):
    directory = write_campaign(tmp_path / "c", crashing(12))
    earlier = directory.summary().replace(tests=6)
    directory.summary = lambda: earlier
    assert read_campaign_log(directory).crashes.cases.ids.tolist() == [0, 1, 2, 3, 4, 5]


_ENDINGS = [("pass", "none"), ("crash", "valid"), ("crash", "unchecked"), ("crash", "unconfirmed")]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(_ENDINGS)), min_size=1, max_size=12))
def test_crashes_are_counted_as_sets_and_as_the_summary_does(tmp_path_factory, tests):
    rows = [Row(x / 5, *ending, states=[x // 2, 0]) for x, ending in tests]
    log = read_campaign_log(write_campaign(tmp_path_factory.mktemp("p") / "c", rows))
    cases = {x for x, (_, verdict) in tests if verdict in ("valid", "unchecked")}
    assert len(log.crashes) == len(cases) == log.summary.unique_crashes
    assert log.crashes.distinct.sum() == len({x // 2 for x in cases})
    assert log.crashes.distinct.sum() == log.summary.distinct_crashes
