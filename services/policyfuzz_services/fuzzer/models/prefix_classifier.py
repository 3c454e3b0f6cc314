"""Trains a Siamese network on labelled prefixes, and asks it which others look like passes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch.nn.functional import binary_cross_entropy_with_logits

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model, Positive
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.statistics import RunningMoments
from policyfuzz_services.fuzzer.models import networks, siamese
from policyfuzz_services.fuzzer.strategy import Share, Steps

_PARTNERS, _PASSES_PER_CRASH = 10, 2
_HELD_OUT = 0.2
_WEIGHT_DECAY = 1e-3
_PREFIXES_PER_PASS = 256

Trained: TypeAlias = dict[str, Any]
"""All that a verdict depends on, as plain arrays that never change."""


class LookalikeSettings(Model):
    encoder: Literal["compact", "full"] = "compact"
    """`compact` reads 20 evenly spaced steps with two linear layers. `full` is the published
    one, which on the benchmarks costs more than the steps that it saves.
    """
    kernel_sizes: list[Count] = Field(default=[8, 5, 3], min_length=3, max_length=3)
    """Of the `full` encoder."""
    similar_above: Share = 0.43
    """The probability above which two prefixes look alike."""
    votes: Annotated[Count, Field(le=100)] = 3
    """Passes to compare with."""
    learning_rate: Annotated[Positive, Field(le=1)] = 1e-3
    epochs: Count = 100
    training_batch: Count = 64
    most_steps: Steps = 2_000
    """Training takes as many whole epochs as this and `epochs` allow, and at least one."""


@dataclass(frozen=True)
class PrefixClassifier:
    """Prefixes have the shape (episodes, steps, state size), with only the steps in `read`."""

    settings: LookalikeSettings
    checkpoint: int
    state_size: int

    @property
    def read(self) -> Array:
        """The positions in a whole prefix that the encoder reads, always with the last."""
        most = siamese.COMPACT_STEPS if self.settings.encoder == "compact" else self.checkpoint
        count = min(most, self.checkpoint)
        return np.arange(1, count + 1) * self.checkpoint // count - 1

    def train(
        self, crashes: Array, passes: Array, rng: np.random.Generator
    ) -> tuple[Trained, float]:
        """Also returns the share of the held-out crashes that do not look like passes."""
        networks.use_one_thread()
        held_out, crashes = _split(crashes, rng)
        _, passes = _split(passes, rng)
        prefixes = np.concatenate([crashes, passes])
        moments = RunningMoments()
        moments.add(prefixes.reshape(-1, self.state_size))
        subsets = siamese.draw_subsets(self.state_size, rng)
        network = networks.initialised(lambda: self._build(subsets), rng)
        pairs, alike = training_pairs(len(crashes), len(passes), rng)
        self._fit(network, networks.tensor(moments.standardise(prefixes)), pairs, alike, rng)
        trained = {
            "weights": networks.weights_of(network),
            "subsets": subsets,
            "moments": moments.get_state(),
        }
        trained["golden"] = _embed(*self._restore(trained), passes).numpy()
        keys = rng.integers(2**64, size=len(held_out), dtype=np.uint64)
        return trained, float(1 - self.flag(trained, held_out, keys).mean())

    def flag(self, trained: Trained, prefixes: Array, keys: Array) -> Array:
        """Marks the prefixes that resemble most of a few golden ones, which their keys pick."""
        networks.use_one_thread()
        network, moments = self._restore(trained)
        golden, votes = trained["golden"], self.settings.votes
        voters = splitmix64(keys[:, None] + np.arange(votes, dtype=np.uint64)) % np.uint64(
            len(golden)
        )
        logits = network(_embed(network, moments, prefixes)[:, None], torch.tensor(golden[voters]))
        similar = logits.sigmoid().numpy() > self.settings.similar_above
        return np.asarray(2 * similar.sum(axis=1) > votes)

    def _build(self, subsets: Array) -> siamese.Siamese:
        if self.settings.encoder == "compact":
            return siamese.compact(len(self.read), self.state_size)
        return siamese.full(subsets, self.state_size, self.settings.kernel_sizes)

    def _restore(self, trained: Trained) -> tuple[siamese.Siamese, RunningMoments]:
        moments = RunningMoments()
        moments.set_state(trained["moments"])
        network = networks.blank(lambda: self._build(trained["subsets"]))
        # Rounding depends on the size of a shard, and in float32 it would turn some verdicts.
        network = networks.load(network, trained["weights"]).double()
        return network.eval().requires_grad_(False), moments

    def _fit(
        self,
        network: siamese.Siamese,
        prefixes: torch.Tensor,
        pairs: Array,
        alike: Array,
        rng: np.random.Generator,
    ) -> None:
        settings = self.settings
        optimiser = torch.optim.Adam(
            network.parameters(), settings.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )
        learner = networks.Learner(network, optimiser)
        starts = range(0, len(pairs), settings.training_batch)
        for _ in range(max(1, min(settings.epochs, settings.most_steps // len(starts)))):
            for rows in np.split(rng.permutation(len(pairs)), starts[1:]):
                sides = network.encoder(prefixes[torch.from_numpy(pairs[rows].T.ravel())]).chunk(2)
                labels = networks.tensor(alike[rows])
                learner.step(binary_cross_entropy_with_logits(network(*sides), labels))


def training_pairs(crashes: int, passes: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Returns pairs of rows, where crashes come before passes, and which pairs end alike."""
    each_crash = np.repeat(np.arange(crashes), _PARTNERS)
    some_passes = np.repeat(rng.integers(passes, size=_PASSES_PER_CRASH * crashes), _PARTNERS)
    first = np.concatenate([each_crash, each_crash, crashes + some_passes])
    other_crashes = rng.integers(crashes, size=len(each_crash))
    other_passes = crashes + rng.integers(passes, size=len(each_crash) + len(some_passes))
    second = np.concatenate([other_crashes, other_passes])
    return np.column_stack([first, second]), (first < crashes) == (second < crashes)


def _split(prefixes: Array, rng: np.random.Generator) -> list[Array]:
    """Returns those that are held out, and the rest."""
    return np.split(rng.permutation(prefixes), [round(_HELD_OUT * len(prefixes))])


def _embed(network: siamese.Siamese, moments: RunningMoments, prefixes: Array) -> torch.Tensor:
    parts = torch.from_numpy(moments.standardise(prefixes)).split(_PREFIXES_PER_PASS)
    return torch.cat([network.encoder(part) for part in parts])
