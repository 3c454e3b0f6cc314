import numpy as np
import pytest

from policyfuzz_services.domain.statistics import PairedOutcomes


def test_only_the_cases_that_changed_decide():
    before = np.repeat([True, False, True, False], [5, 1, 40, 54])
    after = np.repeat([False, True, True, False], [5, 1, 40, 54])
    paired = PairedOutcomes.of(before, after)
    assert (paired.fixed, paired.broken, paired.still_failing) == (5, 1, 40)
    # Six tosses of a coin: five heads or more, and one or more.
    assert (paired.p_better, paired.p_worse) == pytest.approx((7 / 64, 63 / 64))


def test_an_agent_is_neither_better_nor_worse_than_itself():
    failed = np.array([True, False])
    paired = PairedOutcomes.of(failed, failed)
    assert (paired.p_better, paired.p_worse) == (1, 1)
