"""SeqDivFuzz, and the Siamese network that predicts a pass from an episode's first steps.

A *prefix* is an episode's states up to the checkpoint step. An *audited* episode runs to its end
even if it is predicted to pass, which measures how often stopping early hides a crash.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, Positive
from policyfuzz_services.domain.randomness import RandomStream, splitmix64, stream_rng
from policyfuzz_services.domain.records import Needs, Phase, Prefixes, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.fuzzer.entries import Reservoir
from policyfuzz_services.fuzzer.strategies import networks
from policyfuzz_services.fuzzer.strategies.mdpfuzz import GmmSettings, MdpFuzzGmm
from policyfuzz_services.fuzzer.strategies.networks import perceptron
from policyfuzz_services.fuzzer.strategy import Context, Notes, Share, Steps

_COMPACT_STEPS = 20
_SUBSETS = 3
_FILTERS = (256, 256, 128)
_LSTM_SIZE = 256

_PARTNERS, _PASSES_PER_CRASH = 10, 2
_HELD_OUT = 0.2
_WEIGHT_DECAY = 1e-3
_PREFIXES_PER_PASS = 256

TrainedModel: TypeAlias = dict[str, Any]
"""All that a verdict depends on, as plain arrays that never change."""

_CHECKPOINT_SHARE = 0.4
_MOST_CRASHES, _MOST_PASSES = 200, 2_000


class ClassifierSettings(Model):
    """The settings of the network that compares the prefixes of episodes."""

    encoder: Literal["compact", "full"] = "compact"
    """`compact` reads 20 evenly spaced steps with two linear layers. `full` is the published
    one, which on the benchmarks costs more than the steps that it saves.
    """
    kernel_sizes: list[Count] = Field(default=[8, 5, 3], min_length=3, max_length=3)
    """The kernel sizes of the `full` encoder's three convolutions."""
    similar_above: Share = 0.43
    """The probability above which two prefixes look alike."""
    votes: Annotated[Count, Field(le=100)] = 3
    """Passes to compare with."""
    learning_rate: Annotated[Positive, Field(le=1)] = 1e-3
    epochs: Count = 100
    training_batch: Count = 64
    most_steps: Steps = 2_000
    """Training takes as many whole epochs as this and `epochs` allow, and at least one."""


class SeqDivFuzzSettings(GmmSettings, ClassifierSettings):
    """The settings of `seqdivfuzz`."""

    stop_early: bool = True
    """False gives the tests of `mdpfuzz-gmm`."""
    checkpoint: Count | None = None
    """The step to judge at; by default 40% of the horizon, or of the usual length if most
    episodes end by then.
    """
    least_examples: Annotated[Count, Field(ge=5)] = 20
    """Crashes, and passes, to wait for. It trains again whenever the crashes have doubled."""
    least_recall: Share = 0.8
    """The share of held-out crashes that must be let through, or nothing is stopped."""
    audit_share: Share = 0.1
    """The share of flagged episodes that finish anyway, to show what stopping misses."""


class SeqDivFuzz(MdpFuzzGmm[SeqDivFuzzSettings]):
    """MDPFuzz-GMM that stops, at a checkpoint step, the episodes that begin like safe ones."""

    settings_type = SeqDivFuzzSettings
    saved = stored_keys(
        network_rng="_network_rng",
        crashes="_crashes",
        passes="_passes",
        trained="_trained",
        trained_at="_trained_at",
        recall="_recall",
        counts="_counts",
    )

    def __init__(self, context: Context, settings: SeqDivFuzzSettings) -> None:
        """Chooses the step at which episodes are judged, and sets up an untrained classifier."""
        info = context.environment
        self._checkpoint = settings.checkpoint or max(1, int(_CHECKPOINT_SHARE * info.horizon))
        super().__init__(context, settings.replace(checkpoint=self._checkpoint))
        self._check_settings()
        self._classifier = PrefixClassifier(settings, self._checkpoint, info.state_size)
        self._network_rng = stream_rng(context.seed, RandomStream.PREFIX_CLASSIFIER)
        self._salt = self._network_rng.integers(2**64, dtype=np.uint64)
        shape = (len(self._classifier.steps_read), info.state_size)
        self._crashes = Reservoir(_MOST_CRASHES, shape)
        self._passes = Reservoir(_MOST_PASSES, shape)
        self._trained: TrainedModel | None = None
        self._trained_at = 0
        self._recall = 0.0
        self._counts = {"complete": 0, "audited": 0, "audited_crashes": 0}

    @property
    def needs(self) -> Needs:
        """Results must carry trajectories, and with `stop_early` episodes pause to be judged."""
        pause_step = self._checkpoint if self.settings.stop_early else None
        return super().needs.replace(pause_step=pause_step)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes as MDPFuzz-GMM does, and notes the classifier that will judge the batch."""
        proposals, notes = super().ask(count)
        if self.settings.stop_early and len(proposals) and proposals.phases[0] == Phase.SEARCH:
            self._train_if_due()
            notes["trained"] = self._trained
        return proposals, notes

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        """Marks the paused episodes that begin like passes, except a random share that runs on."""
        if not notes.get("trained"):
            return super().judge(prefixes, notes)
        states = prefixes.states[:, self._classifier.steps_read]
        keys = self._random_keys(prefixes.ids)
        flagged = self._classifier.flag(notes["trained"], states, keys)
        return np.asarray(flagged & ~self._is_audited(keys))

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Updates the pool, keeps episodes' first states to train on, and counts mispredictions."""
        super().tell(proposals, results, notes)
        if not self.settings.stop_early:
            return
        paths = results.trajectories
        assert paths is not None
        self._counts["complete"] += int(results.complete.sum())
        labelled = results.complete & (results.steps > self._checkpoint)
        prefixes = paths.states[paths.starts[labelled, None] + 1 + self._classifier.steps_read]
        crashed, keys = results.crashed[labelled], self._random_keys(proposals.cases.ids[labelled])
        self._crashes.add(prefixes[crashed], self._network_rng)
        self._passes.add(prefixes[~crashed], self._network_rng)
        if notes.get("trained") and (audited := self._is_audited(keys)).any():
            flagged = self._classifier.flag(notes["trained"], prefixes[audited], keys[audited])
            self._counts["audited"] += int(flagged.sum())
            self._counts["audited_crashes"] += int(crashed[audited][flagged].sum())

    def remarks(self) -> list[str]:
        """Says how many episodes crashed among those that were predicted to pass but ran on."""
        if not (audited := self._counts["audited"]):
            return []
        crashes = self._counts["audited_crashes"]
        return [
            f"seqdivfuzz let {audited} episodes finish that it would have stopped, "
            f"and {crashes} of them crashed ({format_percent(crashes / audited)})."
        ]

    def cautions(self) -> list[str]:
        """Returns the reasons, if any, why few or no episodes are being stopped early."""
        if not self.settings.stop_early:
            return []
        cautions = []
        if 2 * (self._crashes.seen + self._passes.seen) < self._counts["complete"]:
            cautions.append(
                f"Most episodes end by step {self._checkpoint}, where seqdivfuzz would judge "
                "them; set its checkpoint to 40% of their usual length."
            )
        if not self._trained_at:
            cautions.append(
                f"seqdivfuzz has stopped nothing: it trains once its search has begun and "
                f"{self.settings.least_examples} crashes and as many passes have outlasted step "
                f"{self._checkpoint}, and it has {self._crashes.seen} and {self._passes.seen}."
            )
        elif not self._trained:
            cautions.append(
                f"seqdivfuzz is not stopping episodes, since its network would stop "
                f"{format_percent(1 - self._recall)} of held-out crashes too."
            )
        return cautions

    def _check_settings(self) -> None:
        """Raises `SetupError` if the checkpoint is past the horizon, or too early to encode."""
        settings, horizon = self.settings, self.context.environment.horizon
        if self._checkpoint > horizon:
            raise SetupError(
                f"The checkpoint of 'seqdivfuzz' should lie within the horizon of {horizon} steps, "
                f"not at {self._checkpoint}."
            )
        reach = 1 + sum(size - 1 for size in settings.kernel_sizes)
        if settings.encoder == "full" and reach > self._checkpoint:
            raise SetupError(
                f"The kernel_sizes of 'seqdivfuzz' span {reach} steps, but its checkpoint is at "
                f"{self._checkpoint}; make them smaller, or use the compact encoder."
            )

    def _train_if_due(self) -> None:
        """Trains a classifier once there are enough examples, and whenever the crashes double."""
        least = self.settings.least_examples
        if self._passes.seen >= least and self._crashes.seen >= max(least, 2 * self._trained_at):
            self._trained_at = self._crashes.seen
            trained, self._recall = self._classifier.train(
                self._crashes.rows, self._passes.rows, self._network_rng
            )
            self._trained = trained if self._recall >= self.settings.least_recall else None

    def _random_keys(self, ids: Array) -> Array:
        """Returns a random number for each test id, the same whenever the test is judged."""
        return splitmix64(ids.astype(np.uint64) ^ self._salt)

    def _is_audited(self, keys: Array) -> Array:
        """Marks, by their random keys, the tests that run to their end even if they are flagged."""
        return np.asarray(keys / 2.0**64 < self.settings.audit_share)


@dataclass(frozen=True)
class PrefixClassifier:
    """Trains a Siamese network on labelled prefixes, and asks it which others look like passes.

    Prefixes have the shape (episodes, steps, state size), with only the steps in `steps_read`.
    """

    settings: ClassifierSettings
    checkpoint: int
    state_size: int

    @property
    def steps_read(self) -> Array:
        """The indices of the evenly spaced steps that the encoder reads, up to the checkpoint."""
        most = _COMPACT_STEPS if self.settings.encoder == "compact" else self.checkpoint
        count = min(most, self.checkpoint)
        return np.arange(1, count + 1) * self.checkpoint // count - 1

    def train(
        self, crashes: Array, passes: Array, rng: np.random.Generator
    ) -> tuple[TrainedModel, float]:
        """Trains a model on the prefixes of crashes and of passes.

        Returns:
            The model, and its recall: the share of held-out crashes that do not look like passes.
        """
        networks.use_one_thread()
        held_out, crashes = _hold_out(crashes, rng)
        _, passes = _hold_out(passes, rng)
        prefixes = np.concatenate([crashes, passes])
        moments = RunningMoments()
        moments.add(prefixes.reshape(-1, self.state_size))
        subsets = _draw_channel_subsets(self.state_size, rng)
        network = networks.build_initialised(lambda: self._build_network(subsets), rng)
        pairs, alike = training_pairs(len(crashes), len(passes), rng)
        self._fit(network, networks.tensor(moments.standardise(prefixes)), pairs, alike, rng)
        weights = networks.copy_weights(network)
        trained = {"weights": weights, "subsets": subsets, "moments": moments.get_state()}
        trained["golden"] = _embed(*self._load_model(trained), passes).numpy()
        keys = rng.integers(2**64, size=len(held_out), dtype=np.uint64)
        return trained, float(1 - self.flag(trained, held_out, keys).mean())

    def flag(self, trained: TrainedModel, prefixes: Array, keys: Array) -> Array:
        """Marks the prefixes that look like passes, by a majority vote of known passes.

        Each prefix's key picks its voters, so the answer does not depend on the batch.
        """
        networks.use_one_thread()
        network, moments = self._load_model(trained)
        golden, votes = trained["golden"], self.settings.votes
        draws = splitmix64(keys[:, None] + np.arange(votes, dtype=np.uint64))
        voters = draws % np.uint64(len(golden))
        logits = network(_embed(network, moments, prefixes)[:, None], torch.tensor(golden[voters]))
        similar = logits.sigmoid().numpy() > self.settings.similar_above
        return np.asarray(2 * similar.sum(axis=1) > votes)

    def _build_network(self, subsets: Array) -> "Siamese":
        """Builds the Siamese network with the compact or the published encoder."""
        if self.settings.encoder == "full":
            encoder = _FullEncoder(subsets, self.state_size, self.settings.kernel_sizes)
            return Siamese(encoder, perceptron(300, 512, 256, 1))
        layers = perceptron(len(self.steps_read) * self.state_size, 128, 64)
        return Siamese(nn.Sequential(nn.Flatten(), layers), perceptron(64, 64, 1))

    def _load_model(self, trained: TrainedModel) -> tuple["Siamese", RunningMoments]:
        """Rebuilds a trained model's network, and the moments that standardise its input."""
        moments = RunningMoments()
        moments.set_state(trained["moments"])
        network = networks.build_uninitialised(lambda: self._build_network(trained["subsets"]))
        # Rounding depends on the size of a shard, and in float32 it would turn some verdicts.
        network = networks.load_weights(network, trained["weights"]).double()
        return network.eval().requires_grad_(False), moments

    def _fit(
        self,
        network: "Siamese",
        prefixes: torch.Tensor,
        pairs: Array,
        alike: Array,
        rng: np.random.Generator,
    ) -> None:
        """Trains the network to predict whether the episodes of two prefixes end alike."""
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
    """Draws the pairs of rows to train on, and marks the pairs whose episodes end alike.

    The rows number first the `crashes` and then the `passes`.
    """
    repeated_crashes = np.repeat(np.arange(crashes), _PARTNERS)
    some_passes = np.repeat(rng.integers(passes, size=_PASSES_PER_CRASH * crashes), _PARTNERS)
    first = np.concatenate([repeated_crashes, repeated_crashes, crashes + some_passes])
    other_crashes = rng.integers(crashes, size=len(repeated_crashes))
    other_passes = crashes + rng.integers(passes, size=len(repeated_crashes) + len(some_passes))
    second = np.concatenate([other_crashes, other_passes])
    return np.column_stack([first, second]), (first < crashes) == (second < crashes)


def _hold_out(prefixes: Array, rng: np.random.Generator) -> list[Array]:
    """Splits the prefixes at random into a fifth that is held out, and the remainder."""
    return np.split(rng.permutation(prefixes), [round(_HELD_OUT * len(prefixes))])


def _embed(network: "Siamese", moments: RunningMoments, prefixes: Array) -> torch.Tensor:
    """Returns the encoder's embedding of each prefix, after standardising its states."""
    parts = torch.from_numpy(moments.standardise(prefixes)).split(_PREFIXES_PER_PASS)
    return torch.cat([network.encoder(part) for part in parts])


class Siamese(nn.Module):
    """A network that predicts whether two episodes will end alike, from how they began.

    The encoder takes prefixes of shape (episodes, steps, state size).
    """

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Returns the logit that the episodes of two embeddings have the same outcome."""
        return torch.squeeze(self.head((first - second).abs()), -1)


def _draw_channel_subsets(state_size: int, rng: np.random.Generator) -> Array:
    """Returns the channels that each convolutional branch of the full encoder reads."""
    size = max(1, 2 * state_size // 3)
    return np.stack([rng.permutation(state_size)[:size] for _ in range(_SUBSETS)])


class _FullEncoder(nn.Module):
    """The published encoder: convolutions over random subsets of the channels, beside an LSTM."""

    def __init__(self, subsets: Array, state_size: int, kernel_sizes: Sequence[int]) -> None:
        """Builds the convolutions over subsets of the state, the LSTM and the output layers."""
        super().__init__()
        self._subsets: list[list[int]] = subsets.tolist()
        channels = (subsets.shape[1], *_FILTERS)

        def convolution(layer: int) -> nn.Module:
            """Builds convolutional layer number `layer`, with its batch norm and activation."""
            return nn.Sequential(
                nn.Conv1d(channels[layer], channels[layer + 1], kernel_sizes[layer]),
                nn.BatchNorm1d(channels[layer + 1]),
                nn.LeakyReLU(),
            )

        # Checkpoints store the weights under the names of these four attributes.
        self.own = nn.ModuleList(convolution(0) for _ in subsets)
        self.shared = nn.Sequential(convolution(1), convolution(2))
        self.memory = nn.LSTM(state_size, _LSTM_SIZE, batch_first=True)
        self.mapping = nn.Sequential(
            nn.Linear(len(subsets) * _FILTERS[-1] + _LSTM_SIZE, 500),
            nn.BatchNorm1d(500),
            nn.LeakyReLU(),
            nn.Linear(500, 300),
        )

    def forward(self, prefixes: torch.Tensor) -> torch.Tensor:
        """Returns the embedding of each prefix."""
        series = prefixes.transpose(1, 2)
        branches = [self.own[n](series[:, subset]) for n, subset in enumerate(self._subsets)]
        # In one pass, so that the shared batch norms train on the statistics they later use.
        features = self.shared(torch.cat(branches)).mean(dim=2).chunk(len(branches))
        remembered = self.memory(prefixes)[0].mean(dim=1)
        embeddings: torch.Tensor = self.mapping(torch.cat([*features, remembered], dim=1))
        return embeddings
