"""G-Model, and the diffusion model from which it samples inputs."""

from collections import Counter
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.model import Count, Model, Positive, Real
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import clip_to_finite
from policyfuzz_services.fuzzer.entries import GrowingColumns
from policyfuzz_services.fuzzer.strategies import networks
from policyfuzz_services.fuzzer.strategies.qdfuzz import Grid
from policyfuzz_services.fuzzer.strategy import (
    Context,
    InitialPhase,
    Interval,
    Notes,
    Steps,
    Strategy,
)

_LEAST_ROUND = 100
# Gymnasium's environments often write "unbounded" as the largest float32.
_UNBOUNDED = 1e30
_Size = Annotated[Count, Field(le=limits.BATCH_SIZE)]

_SAMPLING_TRIES = 10

_NOISE_LEVELS = 25
_BETAS = np.linspace(np.sqrt(0.0004), np.sqrt(0.5), _NOISE_LEVELS) ** 2
_SIGNAL = np.cumprod(1 - _BETAS)
_ANGLES = np.arange(_NOISE_LEVELS)[:, None] / 10_000 ** (np.arange(8) / 8)
_TIME_CODES = np.hstack([np.sin(_ANGLES), np.cos(_ANGLES)])
_HIDDEN = (256, 512, 256)
_WEIGHT_DECAY = 0.01


class GModelSettings(Model):
    """The settings of `gmodel`."""

    novelty_weight: Annotated[Real, Field(ge=0, le=1e6)] = 0.1
    """An input weighs 1 plus this times exp(1 - n), if its episode is the nth to end in its
    cell. The published value hardly steers, and 10 steers clearly.
    """
    bins: _Size = 5
    """Along each dimension of the final state."""
    state_bounds: Interval | None = None
    """For all dimensions. None takes the observation space's, or the first final states'."""
    round_size: Annotated[_Size, Field(ge=2)] | None = None
    """Tests in a round, half of them generated; by default `batch_size`, and at least 100."""
    examples: _Size = 1_000
    """Random inputs of the first training, which are not run."""
    first_steps: Steps = 500
    """Optimiser steps of the first training."""
    round_steps: Steps = 100
    """And of each round."""
    training_batch: _Size = 25
    learning_rate: Annotated[Positive, Field(le=1)] = 3e-4


class GModel(Strategy[GModelSettings]):
    """Samples inputs from a diffusion model that favours those with rare final states."""

    settings_type = GModelSettings
    saved = stored_keys(
        generator="_generator",
        grid="_grid",
        visits="_visits",
        buffer="_buffer",
        round="_round",
        generated="_generated",
        random_left="_random_left",
    )

    def __init__(self, context: Context, settings: GModelSettings) -> None:
        """Chooses the round size, and builds the untrained generator and the novelty grid."""
        self._round_size = settings.round_size or max(_LEAST_ROUND, context.batch_size)
        super().__init__(context, settings.replace(round_size=self._round_size))
        self.initial = InitialPhase(self.case_factory, self._round_size // 2)
        self._generator = InputGenerator(self.space, settings.learning_rate, self.rng)
        self._grid = Grid(settings.bins)
        self._visits = VisitCounts()
        self._buffer = GrowingColumns()
        self._round = 0
        self._generated: Array = np.zeros((0, self.space.dim))
        self._random_left = 0

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes the round's generated inputs and then its random ones, round after round."""
        if batch := self.initial.ask(count):
            return batch
        if not (len(self._generated) or self._random_left):
            self._begin_round()
        inputs, self._generated = self._generated[:count], self._generated[count:]
        generated = self.case_factory.generated(inputs, self._round)
        wanted = min(count - len(inputs), self._random_left)
        random = self.case_factory.fresh(wanted, Phase.SEARCH, self._round)
        self._random_left -= wanted
        proposals = Proposals.concatenate([generated, random])
        # With no new random input to be found, the next round begins at once.
        return (proposals, {}) if len(proposals) else self.ask(count)

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Keeps the inputs and final states of complete episodes for the next training."""
        self.initial.tell(proposals)
        complete = results.complete
        inputs, final_states = proposals.cases.inputs, results.final_states
        self._buffer.append(inputs=inputs[complete], final_states=final_states[complete])

    def _begin_round(self) -> None:
        """Trains the generator on the latest results, and samples the next round's inputs."""
        settings = self.settings
        if not self._round:
            examples = self.case_factory.examples(settings.examples, self.rng)
            self._generator.start(examples)
            weights = np.ones(len(examples))
            self._generator.train(examples, weights, settings.first_steps, settings.training_batch)
        # Results that are still in flight join the next round's buffer; waiting would idle workers.
        if len(self._buffer):
            weights = 1 + settings.novelty_weight * self._novelty(self._buffer["final_states"])
            inputs = self._buffer["inputs"]
            self._generator.train(inputs, weights, settings.round_steps, settings.training_batch)
            self._buffer = GrowingColumns()
        self._round += 1
        self._generated = self._generator.sample(self._round_size // 2)
        self._random_left = self._round_size - len(self._generated)

    def _novelty(self, final_states: Array) -> Array:
        """Counts visits to the final states' cells, and returns exp(-earlier visits) of each."""
        if not self._grid.placed:
            info, seen = self.context.environment, clip_to_finite(final_states)
            low, high = self.settings.state_bounds or (info.state_low, info.state_high)
            self._grid.place(
                np.where(np.abs(low) < _UNBOUNDED, low, seen.min(axis=0)),
                np.where(np.abs(high) < _UNBOUNDED, high, seen.max(axis=0)),
            )
        return np.asarray(np.exp(-self._visits.visit(self._grid.cells(final_states))))


class InputGenerator:
    """Learns a distribution of inputs, and draws new ones that lie in the input space.

    Each coordinate that can mutate is modelled on [-1, 1], where k values are k equal bins.
    """

    saved = stored_keys(diffusion="_diffusion", examples="_examples")

    def __init__(self, space: InputSpace, learning_rate: float, rng: np.random.Generator) -> None:
        self._space = space
        self._rng = rng
        self._free = space.mutable
        self._discrete = space.discrete[self._free]
        self._diffusion = Diffusion(int(self._free.sum()), learning_rate, rng)
        self._examples: Array = np.zeros((0, space.dim))

    def start(self, examples: Array) -> None:
        """Stores random inputs, which supply missing bounds and the coordinates that are frozen."""
        self._examples = examples

    def train(self, inputs: Array, weights: Array, steps: int, batch: int) -> None:
        """Trains the diffusion model on weighted inputs, for `steps` batches of size `batch`."""
        low, high = self._bounds()
        widths = np.where(high > low, high - low, 0) + self._discrete
        shares = (inputs[:, self._free] - low + self._discrete / 2) / np.where(widths, widths, 1)
        self._diffusion.train(2 * shares - 1, weights, steps, batch)

    def sample(self, count: int) -> Array:
        """Draws `count` inputs. One outside the space is drawn again, and at last clipped."""
        points = np.empty((count, len(self._discrete)))
        outside = np.arange(count)
        for _ in range(_SAMPLING_TRIES):
            if len(outside):
                points[outside] = self._diffusion.sample(len(outside))
                outside = np.flatnonzero((np.abs(points[:, ~self._discrete]) > 1).any(axis=1))
        low, high = self._bounds()
        offsets = (np.nan_to_num(points) + 1) / 2 * (high - low + self._discrete)
        values = low + np.where(self._discrete, np.floor(offsets), offsets)
        inputs = self._examples[self._rng.integers(len(self._examples), size=count)]
        inputs[:, self._free] = np.clip(values, low, high)
        return np.asarray(inputs)

    def _bounds(self) -> tuple[Array, Array]:
        """Returns the finite lower and upper bounds of the coordinates that can mutate."""
        low, high = self._space.low, self._space.high
        low = np.where(np.isfinite(low), low, self._examples.min(axis=0))
        high = np.where(np.isfinite(high), high, self._examples.max(axis=0))
        return low[self._free], high[self._free]


class Diffusion:
    """A denoising diffusion model of points in [-1, 1]^n."""

    saved = stored_keys(learner="_learner")

    def __init__(self, size: int, learning_rate: float, rng: np.random.Generator) -> None:
        """Builds the denoising network for vectors of `size` numbers, and its optimiser."""
        self._size = size
        self._rng = rng
        sizes = (size + _TIME_CODES.shape[1], *_HIDDEN, size)
        network = networks.build_initialised(lambda: networks.perceptron(*sizes), rng)
        optimiser = torch.optim.AdamW(
            network.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )
        self._learner = networks.Learner(network, optimiser)

    def train(self, points: Array, weights: Array, steps: int, batch: int) -> None:
        """Trains the network to predict the noise on the points, with weighted errors."""
        networks.use_one_thread()
        for _ in range(steps):
            rows = self._rng.integers(len(points), size=batch)
            levels = self._rng.integers(_NOISE_LEVELS, size=batch)
            noise = self._rng.standard_normal((batch, self._size))
            signal = _SIGNAL[levels, None]
            noisy = np.sqrt(signal) * points[rows] + np.sqrt(1 - signal) * noise
            errors = torch.square(self._predict_noise(noisy, levels) - networks.tensor(noise))
            self._learner.step((errors * networks.tensor(weights[rows, None])).mean())

    def sample(self, count: int) -> Array:
        """Draws `count` points by denoising Gaussian noise, level by level."""
        networks.use_one_thread()
        points = self._rng.standard_normal((count, self._size))
        for level in reversed(range(_NOISE_LEVELS)):
            with torch.no_grad():
                noise = self._predict_noise(points, np.full(count, level)).numpy()
            beta = _BETAS[level]
            points = (points - beta * noise / np.sqrt(1 - _SIGNAL[level])) / np.sqrt(1 - beta)
            if level:
                points += np.sqrt(beta) * self._rng.standard_normal(points.shape)
        return points

    def _predict_noise(self, noisy: Array, levels: Array) -> torch.Tensor:
        """Returns the network's estimate of the noise in each point, given its noise level."""
        inputs = networks.tensor(np.hstack([noisy, _TIME_CODES[levels]]))
        noise: torch.Tensor = self._learner.network(inputs)
        return noise


class VisitCounts:
    """Counts the visits to each cell of a grid. Cells are many, so they are known by hashes."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def visit(self, cells: Array) -> Array:
        """Counts the visits in order, and returns how many to its cell came before each."""
        earlier = []
        for key in hash_rows(cells, np.zeros(len(cells))).tolist():
            earlier.append(self._counts[key])
            self._counts[key] += 1
        return np.array(earlier, dtype=np.int64)

    def get_state(self) -> Array:
        """Returns rows of a cell's hash and its count, for a checkpoint."""
        return np.array(list(self._counts.items()), dtype=np.uint64).reshape(-1, 2)

    def set_state(self, state: Array) -> None:
        """Restores the counts that `get_state` returned."""
        self._counts = Counter(dict(state.tolist()))
