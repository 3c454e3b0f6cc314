import numpy as np
import pytest
import torch

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.repair.cases import HardCases
from policyfuzz_services.jobs.repair.practice import WhitenedAdam, sample_by_advantage
from policyfuzz_services.runtime.torch_seeding import seeded_torch


def test_drawing_steps_by_advantage_keeps_means():
    with seeded_torch(0):
        advantages = torch.randn(200_000) ** 3
        kept, weights, standardised = sample_by_advantage(advantages)
    assert len(kept) < len(advantages) / 3
    assert weights.mean() == pytest.approx(1, abs=0.02)
    assert (weights * standardised**2).mean() == pytest.approx(1, abs=0.02)


def test_cases_that_keep_crashing_are_drawn_most_and_never_twice_in_a_round():
    rng, cases = np.random.default_rng(0), Cases.of(np.arange(40.0)[:, None])
    hard = HardCases(cases[:30])
    for _ in range(10):
        hard.update(np.arange(30), cases, np.isin(np.arange(40), [3, 4, 35]))
    assert hard.cases.inputs[30:].tolist() == [[35]]
    draws = np.array([hard.draw(4, rng) for _ in range(200)])
    assert all(len(set(draw)) == 4 for draw in draws)
    assert set(np.argsort(np.bincount(draws.ravel()))[-3:]) == {3, 4, 30}


def test_whitening_learns_along_a_direction_that_the_inputs_barely_use():
    def error_after(minimiser_of):
        with seeded_torch(0):
            common, rare = torch.randn(2, 512, 1)
            inputs = torch.cat([common + 0.1 * rare, common - 0.1 * rare], dim=1)
            layer = torch.nn.Linear(2, 1)
            minimise = minimiser_of(layer, inputs)
            for _ in range(200):
                minimise(error := (layer(inputs) - rare).square().mean())
            return error.item()

    def whitened(layer, inputs):
        optimiser = WhitenedAdam(layer, 0.01)
        optimiser.update_whitening(lambda: layer(inputs))
        return optimiser.minimise

    def plain(layer, inputs):
        adam = torch.optim.Adam(layer.parameters(), 0.01)
        return lambda loss: (adam.zero_grad(), loss.backward(), adam.step())

    assert error_after(whitened) < 0.01 < 0.3 < error_after(plain)


def test_whitening_copes_with_dead_units_and_leaves_their_weights_alone():
    with seeded_torch(0):
        layer = torch.nn.Linear(256, 1)
        inputs = torch.zeros(64, 256)
        inputs[:, :3] = torch.randn(64, 3)
    before = layer.weight.detach().clone()
    optimiser = WhitenedAdam(layer, 1e-3)
    optimiser.update_whitening(lambda: layer(inputs))
    optimiser.minimise((layer(inputs) - 1).square().mean())
    moved = (layer.weight - before).abs()[0]
    assert moved[:3].min() > 1e-4 > moved[3:].max()
