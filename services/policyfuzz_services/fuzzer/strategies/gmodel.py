"""G-Model: samples inputs from a diffusion model that favours those with rare final states."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model, Positive, Real
from policyfuzz_services.domain.records import Phase, Proposals, Results
from policyfuzz_services.domain.statistics import clip_to_finite
from policyfuzz_services.fuzzer.entries import GrowingColumns
from policyfuzz_services.fuzzer.initial import InitialPhase, Notes
from policyfuzz_services.fuzzer.models.generator import InputGenerator
from policyfuzz_services.fuzzer.models.grid import Grid, Visits
from policyfuzz_services.fuzzer.strategy import Context, Interval, Steps, Strategy

_LEAST_ROUND = 100
# Gymnasium's environments often write "unbounded" as the largest float32.
_UNBOUNDED = 1e30
_Size = Annotated[Count, Field(le=limits.BATCH_SIZE)]


class GModelSettings(Model):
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
    settings_type = GModelSettings
    saved = (
        *("_generator", "_grid", "_visits", "_buffer"),
        *("_round", "_generated", "_random_left"),
    )

    def __init__(self, context: Context, settings: GModelSettings) -> None:
        self._round_size = settings.round_size or max(_LEAST_ROUND, context.batch_size)
        super().__init__(context, settings.replace(round_size=self._round_size))
        self.initial = InitialPhase(self.case_factory, self._round_size // 2)
        self._generator = InputGenerator(self.space, settings.learning_rate, self.rng)
        self._grid = Grid(settings.bins)
        self._visits = Visits()
        self._buffer = GrowingColumns()
        self._round = 0
        self._generated: Array = np.zeros((0, self.space.dim))
        self._random_left = 0

    def ask(self, count: int) -> tuple[Proposals, Notes]:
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
        self.initial.tell(proposals)
        complete = results.complete
        self._buffer.append(
            inputs=proposals.cases.inputs[complete], final_states=results.final_states[complete]
        )

    def _begin_round(self) -> None:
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
        if not self._grid.placed:
            info, seen = self.context.environment, clip_to_finite(final_states)
            low, high = self.settings.state_bounds or (info.state_low, info.state_high)
            self._grid.place(
                np.where(np.abs(low) < _UNBOUNDED, low, seen.min(axis=0)),
                np.where(np.abs(high) < _UNBOUNDED, high, seen.max(axis=0)),
            )
        return np.asarray(np.exp(-self._visits.visit(self._grid.cells(final_states))))
