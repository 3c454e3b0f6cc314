"""Measures modes and their rules on cases that played no part in finding them."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.jobs.triage import Share
from policyfuzz_services.domain.records import Cases, Needs, Results
from policyfuzz_services.domain.rules import Clause, Interval, Rule, column_of
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.domain.streams import Sample, Stream, generator
from policyfuzz_services.jobs.triage.episode_runner import EpisodeRunner, blocks, episodes_of
from policyfuzz_services.jobs.triage.features import NO_MODE, EndingFeatures, overview
from policyfuzz_services.metrics.analysis.coverage import ending
from policyfuzz_services.rollout.random_cases import measuring_cases

_DRAWS_PER_CASE = 50


@dataclass(frozen=True, kw_only=True, eq=False)
class Judged(Batch):
    inputs: Array
    complete: Array
    crashed: Array
    modes: Array
    """`NO_MODE` unless it is a crash that counts, and ends as a known one does."""

    @property
    def crashes(self) -> Share:
        return Share(count=self.crashed.sum(), of=self.complete.sum())

    def ending_in(self, mode: int) -> Share:
        return Share(count=np.sum(self.modes == mode), of=self.complete.sum())


def modes_of(results: Results, endings: EndingFeatures) -> Array:
    rows = np.flatnonzero(results.counted)
    modes = np.full(len(results), NO_MODE)
    modes[rows] = endings.place([ending(states) for states in episodes_of(results[rows])])
    return modes


def judge(cases: Cases, episode_runner: EpisodeRunner, endings: EndingFeatures) -> Judged:
    parts = []
    for block in blocks(cases, episode_runner.manifest.environment):
        results = episode_runner.test(block)
        parts.append(
            Judged(
                inputs=block.inputs,
                complete=results.complete,
                crashed=results.crashed,
                modes=modes_of(results, endings),
            )
        )
    return Judged.concatenate(parts)


class FreshCases:
    """Draws from the environment's own distribution, anew with each call."""

    def __init__(self, episode_runner: EpisodeRunner, seed: int) -> None:
        self._episode_runner = episode_runner
        self._info = episode_runner.manifest.environment
        self._spec = episode_runner.manifest.spec.replace(seed=seed)
        self._blocks = itertools.count(Sample.TRIAGE)
        self._rng = generator(seed, Stream.TRIAGE_RULES)
        self._most = min(limits.BATCH_SIZE, limits.BATCH_BYTES // (8 * self._info.input_space.dim))

    def draw(self, count: int) -> Cases:
        sizes = [min(self._most, count - start) for start in range(0, count, self._most)]
        simulation = self._episode_runner.runner.simulation
        return Cases.concatenate(
            [measuring_cases(simulation, self._spec, size, next(self._blocks)) for size in sizes]
        )

    def ordinary(self, count: int) -> Array:
        """Overviews of random episodes: of those that pass, if any does."""
        overviews: list[Array] = []
        passed = []
        for block in blocks(self.draw(count), self._info):
            results = self._episode_runner.run(block, Needs(trajectories="all"))
            results = results[results.complete]
            overviews += map(overview, episodes_of(results))
            passed += results.passed.tolist()
        return np.array(overviews)[passed if any(passed) else slice(None)]

    def within(self, rule: Rule, count: int) -> tuple[Cases, Share]:
        """Returns up to `count` cases that the rule holds for, and its share of all inputs."""
        space = self._info.input_space
        pool = self.draw(max(count, min(_DRAWS_PER_CASE * count, self._most)))
        inside = rule.holds(pool.inputs, space)
        cases = pool[inside]
        if len(cases) < count:
            moved = replace(pool[~inside], inputs=self._moved_into(rule, pool.inputs[~inside]))
            cases = Cases.concatenate([cases, moved[rule.holds(moved.inputs, space)]])
        return cases[:count], Share(count=inside.sum(), of=len(pool))

    def _moved_into(self, rule: Rule, inputs: Array) -> Array:
        """Draws the bounded numbers again, evenly, for a rule too narrow to be met by chance."""
        space, inputs = self._info.input_space, inputs.copy()
        boxes = [_box(clause, space) for clause in rule.clauses]
        volumes = np.array([_volume(box, space) for box in boxes])
        picks = self._rng.choice(len(boxes), len(inputs), p=volumes / volumes.sum())
        for pick, box in enumerate(boxes):
            rows = np.flatnonzero(picks == pick)
            for column, (low, high) in box.items():
                narrowed = space.coordinates[column].replace(low=low, high=high)
                drawn = InputSpace(coordinates=[narrowed]).sample(len(rows), self._rng)
                inputs[rows, column] = drawn[:, 0]
        return inputs


def _box(clause: Clause, space: InputSpace) -> dict[int, tuple[float, float]]:
    box = {}
    for condition in clause:
        if isinstance(condition, Interval):
            column = column_of(condition.coordinate, space)
            low = space.low[column] if condition.low is None else condition.low
            high = space.high[column] if condition.high is None else condition.high
            if math.isfinite(high - low):
                box[column] = (low, high)
    return box


def _volume(box: dict[int, tuple[float, float]], space: InputSpace) -> float:
    sides = [
        (high - low + space.discrete[column]) / (space.scale[column] + space.discrete[column])
        for column, (low, high) in box.items()
    ]
    # A real coordinate may be pinned to one value, such as the bound that mutants are clipped to.
    return max(math.prod(sides), 1e-300)
