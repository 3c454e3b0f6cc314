"""MDPFuzz, without and with its Gaussian mixture model of trajectories."""

import math
from typing import Annotated, ClassVar, TypeVar

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model, Positive
from policyfuzz_services.domain.records import Origin, Proposals, Results, Trajectories
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments
from policyfuzz_services.fuzzer.entries import Entries, GrowingColumns, SlotEntries
from policyfuzz_services.fuzzer.strategies import slot_search
from policyfuzz_services.fuzzer.strategy import Context, Notes, Share, Strategy

_STARTING_POINTS = 15
_FLOOR = 1e-5
_LEAST_EIGENVALUE = 1e-3
# The whitened points of one pass stay in the processor's cache.
_PASS_NUMBERS = 1 << 17
_LEAST_PASS = 256

_TRAJECTORIES_PER_UPDATE = 64
_STEPS_PER_LEARNED_PAIR = 10


class MdpFuzz(Strategy[Model]):
    """MDPFuzz without its density model: mutates most the inputs whose return is most sensitive."""

    saved = stored_keys(pool="_pool", cumulative="_cumulative_weights")

    def __init__(self, context: Context, settings: Model) -> None:
        super().__init__(context, settings)
        self._pool = GrowingColumns()
        self._cumulative_weights = GrowingColumns()

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes the initial phase's tests, and then mutants of inputs drawn by sensitivity."""
        if batch := self.initial.ask(count):
            return batch
        if not len(self._pool):
            return self.case_factory.nothing(), {}
        parents = Entries(**self._pool.take(self._select_parents(count)))
        return self.case_factory.mutants(parents), {"parents": parents}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Admits to the pool the probed initial inputs, and survivors that lowered the return."""
        self.initial.tell(proposals)
        entries = Entries.of(proposals, results)
        origin = proposals.origins[0]
        if origin == Origin.RANDOM:
            self.initial.probe(entries[results.complete])
            return
        parents: Entries = notes["parents"]
        weights = self._sensitivity(parents, entries) * results.complete
        if origin == Origin.PROBE:
            self._admit(parents, weights)
        else:
            worse = self.survived(results) & (entries.returns < parents.returns)
            self._admit(entries[worse], weights[worse])

    def cautions(self) -> list[str]:
        """Warns if no mutation has changed the return, which leaves the search unguided."""
        if len(self._pool) and not self._total_weight:
            return [
                "No mutation has changed the return, so mdpfuzz has nothing to steer by and "
                "mutates its inputs uniformly."
            ]
        return []

    @property
    def _total_weight(self) -> float:
        """The sum of the selection weights of all inputs in the pool."""
        return float(self._cumulative_weights["weights"][-1]) if len(self._pool) else 0.0

    def _select_parents(self, count: int) -> Array:
        """Draws `count` rows of the pool by weight, or uniformly if all weights are 0."""
        if not self._total_weight:
            return self.rng.integers(len(self._pool), size=count)
        points = self.rng.random(count) * self._total_weight
        return np.searchsorted(self._cumulative_weights["weights"], points, side="right")

    def _sensitivity(self, parents: Entries, children: Entries) -> Array:
        """Returns the change of return per unit of distance from each parent to its child."""
        distances = self.space.distance(parents.inputs, children.inputs)
        changes = np.abs(children.returns - parents.returns)
        return np.asarray(changes / np.where(distances > 0, distances, np.inf))

    def _admit(self, entries: Entries, weights: Array) -> None:
        """Adds entries to the pool with their selection weights."""
        self._cumulative_weights.append(weights=self._total_weight + np.cumsum(weights))
        self._pool.append(**entries.columns())


class GaussianMixture:
    """A Gaussian mixture with full covariances that learns online, by stepwise EM."""

    saved = stored_keys(
        weights="_weights",
        sums="_sums",
        squares="_squares",
        whitening="_whitening",
        offsets="_offsets",
        log_peaks="_log_peaks",
    )

    def __init__(self, components: int, rate: float) -> None:
        self._components = components
        self._rate = rate
        empty: Array = np.zeros(0)
        self._weights = self._sums = self._squares = empty
        self._whitening = self._offsets = self._log_peaks = empty

    @property
    def started(self) -> bool:
        """Whether `start` has initialised the components."""
        return len(self._weights) > 0

    def start(self, points: Array) -> None:
        """Initialises the mixture, with component k centred on the points k to k + 14.

        The points wrap around if they are too few.
        """
        count, size = self._components, points.shape[1]
        windows = points[np.add.outer(range(count), range(_STARTING_POINTS)) % len(points)]
        self._weights = np.full(count, 1 / count)
        self._sums = windows.mean(axis=1) / count
        self._squares = windows.mT @ windows / (_STARTING_POINTS * count)
        self._decompose(np.tile(np.eye(size), (count, 1, 1)))

    def log_density(self, points: Array, floored: bool) -> Array:
        """Returns the logarithm of the mixture's density at each point.

        With `floored`, each weighted component counts as 1e-5 more, as published.
        """
        step = max(_LEAST_PASS, _PASS_NUMBERS // len(self._whitening))
        densities = np.empty(len(points))
        for start in range(0, len(points), step):
            logs = self._log_components(points[start : start + step])
            top = logs.max(axis=0)
            # Far smaller terms add nothing, and underflow takes exp's slow path.
            shares = np.exp(np.maximum(logs - top, -50.0))
            densities[start : start + step] = top + np.log(shares.sum(axis=0))
        floor = math.log(self._components * _FLOOR)
        return np.logaddexp(densities, floor) if floored else densities

    def update(self, points: Array) -> None:
        """Learns the points in order, all with the responsibilities of the model as it is."""
        logs = np.logaddexp(self._log_components(points), math.log(_FLOOR))
        responsibilities = np.exp(logs - np.logaddexp.reduce(logs, axis=0))
        decay = 1 - self._rate
        shares = responsibilities * self._rate * decay ** np.arange(len(points))[::-1]
        total_decay = decay ** len(points)
        self._weights = total_decay * self._weights + shares.sum(axis=1)
        self._sums = total_decay * self._sums + shares @ points
        self._squares = total_decay * self._squares + (shares[:, None, :] * points.T) @ points
        means = self._means[:, :, None]
        self._decompose(self._squares / self._weights[:, None, None] - means * means.mT)

    @property
    def _means(self) -> Array:
        """The mean of each component."""
        return np.asarray(self._sums / self._weights[:, None])

    def _decompose(self, covariances: Array) -> None:
        """Precomputes each component's whitening transform and peak density from its covariance."""
        variances, axes = np.linalg.eigh(covariances)
        variances = np.maximum(variances, _LEAST_EIGENVALUE)
        whitening = np.ascontiguousarray(axes.mT / np.sqrt(variances)[:, :, None])
        self._whitening = whitening.reshape(-1, variances.shape[1])
        self._offsets = (whitening @ self._means[:, :, None]).reshape(-1, 1)
        self._log_peaks = np.log(self._weights) - np.log(2 * np.pi * variances).sum(axis=1) / 2

    def _log_components(self, points: Array) -> Array:
        """Returns the log of each weighted component's density: (components, points)."""
        whitened = self._whitening @ points.T
        whitened -= self._offsets
        whitened = whitened.reshape(self._components, -1, len(points))
        distances = np.einsum("kdn,kdn->kn", whitened, whitened)
        return np.asarray(self._log_peaks[:, None] - distances / 2)


class FreshnessSettings(Model):
    """The settings of the density model that decides which trajectories are fresh."""

    components: Annotated[Count, Field(le=100)] = 10
    """Gaussians in each mixture."""
    update_rate: Annotated[Positive, Field(lt=1)] = 0.1
    """The weight of each new point."""
    fresh_below: Positive | None = None
    """The density below which a trajectory is fresh, on raw states. The published 0.02 marks
    most of the first few hundred, and hardly any later. None standardises the states, and
    uses `fresh_share`.
    """
    update_below: Positive = 0.1
    """The density below which the mixtures learn a trajectory, if `fresh_below` is set."""
    fresh_share: Share = 0.1
    """A trajectory is fresh, and learned, if its log density per step is in this lowest
    share of the last 1,000. They come in bursts, since an update replaces much of the model.
    """


class Freshness:
    """MDPFuzz's density model of trajectories, which calls the improbable ones fresh.

    A trajectory's density is p(s0) times the product of min(1, p(s, s') / p(s)) over its steps.
    Without `fresh_below` the model works on standardised states, and compares the density per step
    with that of recent trajectories.
    """

    saved = stored_keys(
        states="_states", pairs="_pairs", moments="_moments", surprising="_surprising"
    )

    def __init__(self, settings: FreshnessSettings) -> None:
        self._settings = settings
        self._states = GaussianMixture(settings.components, settings.update_rate)
        self._pairs = GaussianMixture(settings.components, settings.update_rate)
        self._moments = RunningMoments()
        self._surprising = slot_search.OutlierDetector(None, settings.fresh_share)

    def calibrate(self, paths: Trajectories) -> None:
        """Learns the moments by which states are standardised, unless `fresh_below` is set."""
        if self._settings.fresh_below is None:
            self._moments.add(paths.states)

    def observe(self, paths: Trajectories) -> Array:
        """Marks the fresh trajectories, and learns from the improbable ones."""
        if not self._states.started:
            self._start(paths)
        groups = slot_search.split_trajectories(paths, _TRAJECTORIES_PER_UPDATE)
        return np.concatenate([self._observe_group(group) for group in groups])

    def log_density(self, paths: Trajectories) -> Array:
        """Returns the log density of each trajectory, without learning from it."""
        return self._score(self._moments.standardise(paths.states), paths)[0]

    def _start(self, paths: Trajectories) -> None:
        """Initialises both mixtures from the first long enough trajectory, or the longest."""
        enough = self._settings.components + _STARTING_POINTS + 1
        row = int(np.minimum(paths.lengths, enough).argmax())
        states = self._moments.standardise(paths[row : row + 1].states)
        self._states.start(states)
        self._pairs.start(_consecutive_pairs(states)[: max(1, len(states) - 1)])

    def _observe_group(self, paths: Trajectories) -> Array:
        """Marks the fresh trajectories of a small group, and then updates the mixtures once."""
        states = self._moments.standardise(paths.states)
        log_densities, pair_logs = self._score(states, paths)
        if self._settings.fresh_below is None:
            steps = np.maximum(paths.lengths - 1, 1)
            fresh = learned = self._surprising.observe(-log_densities / steps)
        else:
            fresh = log_densities < math.log(self._settings.fresh_below)
            learned = log_densities < math.log(self._settings.update_below)
        if learned.any():
            starts = paths.starts[learned]
            spans = zip(starts.tolist(), (paths.lengths[learned] - 1).tolist(), strict=True)
            rows = np.concatenate(
                [start + _rarest_steps(pair_logs[start:][:n]) for start, n in spans]
            )
            self._states.update(states[starts])
            if len(rows):
                self._pairs.update(np.hstack([states[rows], states[rows + 1]]))
        return fresh

    def _score(self, states: Array, paths: Trajectories) -> tuple[Array, Array]:
        """Returns the log density of each trajectory, and that of the pair that each row starts."""
        # Far from all components the floor makes every ratio 1, which hides the oddest steps.
        floored = self._settings.fresh_below is not None
        state_logs = self._states.log_density(states, floored)
        pair_logs = self._pairs.log_density(_consecutive_pairs(states), floored)
        ratios = np.minimum(pair_logs - state_logs, 0)
        ratios[paths.starts + paths.lengths - 1] = 0
        return state_logs[paths.starts] + np.add.reduceat(ratios, paths.starts), pair_logs


class GmmSettings(slot_search.SlotSettings, FreshnessSettings):
    """The settings of `mdpfuzz-gmm`."""


SettingsT = TypeVar("SettingsT", bound=GmmSettings)


class MdpFuzzGmm(slot_search.SlotSearch[SettingsT]):
    """MDPFuzz with its density model: also keeps the children whose trajectories are improbable."""

    settings_type: ClassVar[type[GmmSettings]] = GmmSettings
    saved = stored_keys(freshness="_freshness")
    only_passes_start = True

    def __init__(self, context: Context, settings: SettingsT) -> None:
        super().__init__(context, settings)
        self._freshness = Freshness(settings)

    def learn_corpus(self, entries: SlotEntries, paths: Trajectories, first: bool) -> None:
        """Fits the freshness model to initial episodes; the first also calibrate it."""
        if first:
            self._freshness.calibrate(paths)
        self._freshness.observe(paths)

    def weigh_probed(self, entries: SlotEntries, probes: SlotEntries) -> Array:
        """Returns log weights from the change in return per coordinate that a probe changed."""
        changed = np.maximum((entries.inputs != probes.inputs).sum(axis=1), 1)
        return slot_search.log_weights_of(np.abs(probes.returns - entries.returns) / changed)

    def assess(
        self, parents: SlotEntries, children: SlotEntries, paths: Trajectories
    ) -> tuple[Array, Array]:
        """Marks the fresh children, and gives log weights from their change in return."""
        changes = np.abs(children.returns - parents.returns)
        return self._freshness.observe(paths), slot_search.log_weights_of(changes)


def _consecutive_pairs(states: Array) -> Array:
    """Concatenates each state with the next. Ignore the row of each episode's last state."""
    return np.hstack([states, np.roll(states, -1, axis=0)])


def _rarest_steps(pair_logs: Array) -> Array:
    """Returns the indices of the tenth of a trajectory's steps that have the lowest log density."""
    count = max(1, len(pair_logs) // _STEPS_PER_LEARNED_PAIR)
    return np.argsort(pair_logs, kind="stable")[:count]
