"""The default monitor: a small network that learns from the steps well before each crash."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from stable_baselines3.common.torch_layers import create_mlp

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.monitor.steps import Tape

WINDOW = 17
_LAGS = (0, 3, 8, 16)
_LAYERS = [256, 128]
_LEARNING_RATE, _WEIGHT_DECAY, _INPUT_NOISE = 2e-3, 0.05, 0.2
_UPDATES_AN_EPOCH, _EPISODES_A_BATCH = 100, 32
# A pass is judged by its riskiest steps, which are sought among all its steps once an epoch.
_RISKY_STEPS, _RANDOM_STEPS, _CRASH_STEPS = 4, 8, 12
_DENSE_WEIGHT = 0.5
# In units of the lead. Much earlier, most crashes still look like passes.
_WARNING_SPAN = (0.8, 1.6)


class EarlyNet(torch.nn.Module):
    """Maps windows and the number of their last step to the logit of a coming crash."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        rows = torch.from_numpy(tape.rows)
        self._mean, self._deviation = rows.mean(0), rows.std(0) + 1e-6
        self._longest = float(tape.lengths.max())
        self._places = torch.tensor([WINDOW - 1 - lag for lag in _LAGS])
        self.layers = torch.nn.Sequential(*create_mlp(len(_LAGS) * rows.shape[1] + 1, 1, _LAYERS))

    def forward(self, rows: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        seen = ((rows[:, self._places] - self._mean) / self._deviation).clamp(-8, 8).flatten(1)
        if self.training:
            seen = seen + _INPUT_NOISE * torch.randn_like(seen)
        clock = 4 * (steps[:, None] / self._longest).clamp(max=1) - 2
        logits: torch.Tensor = self.layers(torch.cat([seen, clock], dim=1))
        return logits[:, 0]


def fit(
    crashes: Sequence[Array],
    passes: Sequence[Array],
    lead: int,
    epochs: int,
    progress: Callable[[float], None],
) -> EarlyNet:
    """Asks what the user asks: one alarm in time in each crash, and none in a whole pass.

    Each crash has more than `lead` rows.
    """
    nearest, furthest = (round(share * lead) for share in _WARNING_SPAN)
    tape = Tape([*crashes, *passes])
    network, rng = EarlyNet(tape), np.random.default_rng(int(torch.randint(2**31, ())))
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * _UPDATES_AN_EPOCH)

    def logits(episodes: Array, steps: Array) -> torch.Tensor:
        """Takes a row of steps for each episode."""
        windows = tape.windows(np.repeat(episodes, steps.shape[1]), steps.ravel(), WINDOW)
        flat: torch.Tensor = network(torch.from_numpy(windows), torch.tensor(steps.ravel()).float())
        return flat.view(steps.shape)

    for epoch in range(epochs):
        progress(epoch / epochs)
        network.eval()
        numbers = len(crashes) + rng.permutation(len(passes))[: _UPDATES_AN_EPOCH * 16]
        with torch.no_grad():
            risks = [logits(n[None], np.arange(tape.lengths[n])[None])[0] for n in numbers]
        risky = np.array([np.resize(r.argsort(descending=True), _RISKY_STEPS) for r in risks])
        chances = torch.stack([risk.max() for risk in risks]).sigmoid().double().numpy() + 0.1
        network.train()
        for _ in range(_UPDATES_AN_EPOCH):
            bad = rng.integers(len(crashes), size=_EPISODES_A_BATCH)
            early = rng.integers(nearest, furthest + 1, size=(len(bad), _CRASH_STEPS))
            before = logits(bad, np.maximum(tape.lengths[bad, None] - 1 - early, 0))
            drawn = rng.choice(len(numbers), _EPISODES_A_BATCH, p=chances / chances.sum())
            good = numbers[drawn]
            anywhere = rng.integers(tape.lengths[good, None], size=(len(good), _RANDOM_STEPS))
            during = logits(good, np.hstack([risky[drawn], anywhere]))
            optimiser.zero_grad()
            (_loss(before, sign=-1) + _loss(during, sign=1)).backward()
            optimiser.step()
            schedule.step()
    return network


def _loss(logits: torch.Tensor, sign: int) -> torch.Tensor:
    """Cross-entropy of each episode's peak, and less so of all its steps."""
    softplus = torch.nn.functional.softplus
    return softplus(sign * logits.amax(1)).mean() + _DENSE_WEIGHT * softplus(sign * logits).mean()
