"""Measures modes and their rules on cases that played no part in finding them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.randomness import RandomStream, SampleBlock, stream_rng
from policyfuzz_services.domain.records import Cases, Needs, Results
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner, episodes_of
from policyfuzz_services.jobs.triage.failures import Checks, Failure
from policyfuzz_services.jobs.triage.features import overview
from policyfuzz_services.jobs.triage.rules import (
    Choice,
    Clause,
    Interval,
    Rule,
    codes_of,
    column_of,
)
from policyfuzz_services.rollout.evaluator import split_for_memory
from policyfuzz_services.rollout.random_cases import (
    draw_sample_block,
    held_out_notices,
    held_out_spec,
)

_DRAWS_PER_CASE = 50
_LEAST_WEIGHT = 1e-300


@dataclass(frozen=True, kw_only=True, eq=False)
class Judged(Batch):
    inputs: Array
    failures: Checks

    @property
    def crashes(self) -> Share:
        return Share(count=self.failures.crashed.sum(), of=self.failures.complete.sum())

    def showing(self, failure: Failure) -> Share:
        return Share(
            count=self.failures.show(failure).sum(), of=self.failures.tell_of(failure).sum()
        )


def judge(
    cases: Cases,
    episode_runner: EpisodeRunner,
    listener: Callable[[Cases, Results], None] | None = None,
) -> Judged:
    return Judged(inputs=cases.inputs, failures=episode_runner.failures(cases, listener))


class FreshCases:
    """Draws from the environment's own distribution, anew with each call."""

    def __init__(self, episode_runner: EpisodeRunner, seed: int) -> None:
        self._episode_runner = episode_runner
        self._info = episode_runner.manifest.environment
        self._spec = held_out_spec(episode_runner.manifest.spec).replace(seed=seed)
        self.notices = held_out_notices(self._spec, self._info.input_space)
        self._blocks = itertools.count(SampleBlock.TRIAGE)
        self.rng = stream_rng(seed, RandomStream.TRIAGE_RULES)
        self._most = min(limits.BATCH_SIZE, limits.BATCH_BYTES // (8 * self._info.input_space.dim))

    def draw(self, count: int) -> Cases:
        sizes = [min(self._most, count - start) for start in range(0, count, self._most)]
        simulation = self._episode_runner.runner.simulation
        return Cases.concatenate(
            [draw_sample_block(simulation, self._spec, size, next(self._blocks)) for size in sizes]
        )

    def ordinary(self, count: int) -> Array:
        """Overviews of random episodes: of those that pass, if any does."""
        overviews: list[Array] = []
        passed = []
        for block in split_for_memory(self.draw(count), self._info):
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
            rest = pool[~inside]
            moved = replace(rest, inputs=moved_into(rule, rest.inputs, space, self.rng))
            cases = Cases.concatenate([cases, moved[rule.holds(moved.inputs, space)]])
        return cases[:count], Share(count=inside.sum(), of=len(pool))


def moved_into(rule: Rule, inputs: Array, space: InputSpace, rng: np.random.Generator) -> Array:
    """Draws the limited coordinates again, for a rule too narrow to be met by chance."""
    inputs = inputs.copy()
    boxes = [_box(clause, space) for clause in rule.clauses]
    volumes = np.array([_volume(box, space) for box in boxes])
    picks = rng.choice(len(boxes), len(inputs), p=volumes / volumes.sum())
    for pick, (clause, box) in enumerate(zip(rule.clauses, boxes, strict=True)):
        rows = np.flatnonzero(picks == pick)
        for column, (low, high) in box.items():
            narrowed = space.coordinates[column].replace(low=low, high=high)
            drawn = InputSpace(coordinates=[narrowed]).sample(len(rows), rng)[:, 0]
            inputs[rows, column] = np.clip(drawn, low, high)
        for condition in (own for own in clause if isinstance(own, Choice)):
            column = column_of(condition.coordinate, space)
            coordinate = space.coordinates[column]
            codes = np.array([codes_of(coordinate)[label] for label in condition.labels])
            weights = np.array(coordinate.weights or np.ones(len(codes_of(coordinate))))
            weights = weights[codes - int(space.low[column])] + _LEAST_WEIGHT
            inputs[rows, column] = rng.choice(codes, len(rows), p=weights / weights.sum())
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
