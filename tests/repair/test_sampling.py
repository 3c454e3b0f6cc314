import numpy as np
import pytest
import torch

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.repair.cases import HardCases
from policyfuzz_services.jobs.repair.critic import sample_steps
from policyfuzz_services.runtime.torch_seeding import seeded_torch


def test_drawing_steps_by_advantage_keeps_means():
    with seeded_torch(0):
        advantages = torch.randn(200_000) ** 3
        kept, weights, gains = sample_steps(advantages)
    assert len(kept) < len(advantages) / 3
    assert weights.mean() == pytest.approx(1, abs=0.02)
    assert (weights * gains**2).mean() == pytest.approx(1, abs=0.02)


def test_cases_that_keep_crashing_are_drawn_most_and_never_twice_in_a_round():
    rng, cases = np.random.default_rng(0), Cases.of(np.arange(40.0)[:, None])
    hard = HardCases(cases[:30])
    for _ in range(10):
        hard.learn(np.arange(30), cases, np.isin(np.arange(40), [3, 4, 35]))
    assert hard.cases.inputs[30:].tolist() == [[35]]
    draws = np.array([hard.draw(4, rng) for _ in range(200)])
    assert all(len(set(draw)) == 4 for draw in draws)
    assert set(np.argsort(np.bincount(draws.ravel()))[-3:]) == {3, 4, 30}
