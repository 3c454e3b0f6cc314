import torch

from policyfuzz_services.jobs.repair.whitening import WhitenedAdam
from policyfuzz_services.runtime.torch_seeding import seeded_torch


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
        optimiser.watch(lambda: layer(inputs))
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
    optimiser.watch(lambda: layer(inputs))
    optimiser.minimise((layer(inputs) - 1).square().mean())
    moved = (layer.weight - before).abs()[0]
    assert moved[:3].min() > 1e-4 > moved[3:].max()
