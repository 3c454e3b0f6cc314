import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.jobs.study.report import pairs_needed
from policyfuzz_services.metrics.analysis import statistics
from policyfuzz_services.metrics.analysis.statistics import (
    measure_spread,
    rank_strategies,
    signed_rank,
)


def ranked(**columns):
    return rank_strategies(list(columns), [np.array(list(columns.values()), dtype=float).T])


def test_mean_and_relative_standard_deviation():
    mean, rsd, finite = measure_spread(np.array([2, 2, 2, 2, 4.0]))
    assert (mean, round(rsd, 1), finite) == (2.4, 37.3, 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "count"), [([3, np.nan, np.inf], 1), ([0, 0], 2), ([np.nan], 0)]
)
def test_no_deviation_without_two_values_and_a_mean(values, count):
    _, rsd, finite = measure_spread(np.array(values, dtype=float))
    assert math.isnan(rsd) and finite == count


def test_students_interval():
    # With two degrees of freedom, t is 4.303.
    assert statistics.mean_interval_half_width(np.array([[1.0], [2], [3]])) == pytest.approx(
        [4.303 / 3**0.5], 1e-3
    )


@pytest.mark.parametrize(
    ("differences", "p", "effect"),
    [
        ([1, 2, 3, 4, 5], 2 / 32, 1),
        ([1, 2, 3, 4, 5, 6], 2 / 64, 1),
        ([1, -2, -3, -4, -5, -6, 0, 0], 4 / 64, (1 - 20) / 21),
        ([7] * 6, 2 / 64, 1),
        ([0, 0, 0], 1, 0),
        ([-3], 1, -1),
    ],
)
def test_signed_rank(differences, p, effect):
    assert signed_rank(np.array(differences, dtype=float)) == pytest.approx((p, effect))


@given(st.lists(st.integers(-4, 4).filter(bool), min_size=1, max_size=7))
def test_p_is_the_share_of_sign_flips_that_are_as_extreme(differences):
    sizes = [abs(d) for d in differences]
    ranks = [sum(o < s for o in sizes) + (sizes.count(s) + 1) / 2 for s in sizes]
    seen = abs(np.dot(np.sign(differences), ranks))
    flips = [abs(np.dot(signs, ranks)) for signs in itertools.product((1, -1), repeat=len(ranks))]
    assert signed_rank(np.array(differences))[0] == pytest.approx(np.mean(flips >= seen))


def test_benjamini_hochberg_and_letters():
    ranking = ranked(c=[0] * 6, a=[11, 12, 13, 14, 15, 16], b=[12, 10, 10, 10, 10, 10])
    # Sorted, the p-values are 2/64, 2/64 and 4/64: times 3/2, 3/2 and 3/3.
    adjusted = [ranking.contrasts[tuple(pair)].adjusted_p for pair in ("ac", "bc", "ab")]
    assert adjusted == pytest.approx([3 / 64, 3 / 64, 4 / 64])
    assert ranking.mean_ranks == pytest.approx({"a": 7 / 6, "b": 11 / 6, "c": 3})
    assert list(ranking.letters.items()) == [("a", "a"), ("b", "a"), ("c", "b")]
    behind = ranking.contrasts["b", "a"]
    assert (behind.wins, behind.losses, behind.effect) == (1, 5, pytest.approx(-19 / 21))


def test_a_new_letter_is_judged_against_the_first_of_its_group():
    a, b = [50] * 8, [11, 12, 13, 14, 15, 16, 17, 18]
    c = [12, 10, 16, 10, 10, 10, 10, 26]
    assert ranked(a=a, b=b, c=c, d=[0] * 8).letters == {"a": "a", "b": "b", "c": "b", "d": "c"}


def test_five_repeats_separate_nothing():
    assert set(ranked(a=[9, 8, 7, 6, 5], b=[0] * 5).letters.values()) == {"a"}


@pytest.mark.parametrize(
    ("effect", "size"), [(-0.5, "large"), (0.49, "medium"), (0.1, "small"), (0.09, "negligible")]
)
def test_sizes_of_effects(effect, size):
    assert statistics.Contrast(0, 0, 0, effect, 1, 1).size == size


def test_the_benchmark_with_large_counts_does_not_decide():
    # a doubles b on the small benchmark, and trails it by a hundredth on the large one.
    small = np.array([[20, 10], [22, 10], [24, 10.0]])
    large = np.array([[9_900, 10_000], [9_890, 10_000], [9_880, 10_000.0]])
    assert rank_strategies(["a", "b"], [small, large]).contrasts["a", "b"].effect == pytest.approx(
        9 / 21
    )


@pytest.mark.filterwarnings("error")
def test_an_infinite_cost_loses_and_ties_with_another():
    contrast = ranked(a=[-5, -np.inf, -9], b=[-np.inf, -np.inf, -3]).contrasts["a", "b"]
    assert (contrast.wins, contrast.ties, contrast.losses) == (1, 1, 1)
    assert contrast.effect == pytest.approx((2 - 1) / 3)


def test_what_has_no_value_is_left_out():
    ranking = ranked(a=[1, 2, 3], b=[0, np.nan, 0], none=[np.nan] * 3)
    assert (list(ranking.mean_ranks), ranking.pairs) == (["a", "b"], 2)
    assert ranked(a=[1, 2], none=[np.nan] * 2) is None


def test_repeats_needed():
    assert [pairs_needed(tests) for tests in (1, 15, 21)] == [6, 10, 10]
