"""Draws a triage's new cases: fresh ones that measure rates, and variations that probe a crash."""

import itertools
import math
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.randomness import RandomStream, SampleBlock, stream_rng
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage import rules
from policyfuzz_services.jobs.triage.endings import evenly_spaced_states
from policyfuzz_services.jobs.triage.episodes import states_until_failure
from policyfuzz_services.jobs.triage.events import EventColumns
from policyfuzz_services.jobs.triage.rule_search import Box
from policyfuzz_services.jobs.triage.rules import Choice, Clause, Interval, Rule
from policyfuzz_services.rollout.evaluator import Evaluator, split_for_memory

_DRAWS_PER_CASE = 50
_LEAST_WEIGHT = 1e-300


class FreshCases:
    """A source of random cases from the environment's own distribution, new with each call."""

    def __init__(self, evaluator: Evaluator, seed: int) -> None:
        self.rng = stream_rng(seed, RandomStream.TRIAGE_RULES)
        self._evaluator, self._space = evaluator, evaluator.info.input_space
        self._blocks = itertools.count(SampleBlock.TRIAGE)
        self._block_size = min(limits.BATCH_SIZE, limits.BATCH_BYTES // (8 * self._space.dim))

    def draw(self, count: int) -> Cases:
        """Returns `count` random cases, drawn independently of all earlier ones."""
        sizes = [min(self._block_size, count - i) for i in range(0, count, self._block_size)]
        blocks = [self._evaluator.draw_sample_block(size, next(self._blocks)) for size in sizes]
        return Cases.concatenate(blocks)

    def draw_under_rule(self, rule: Rule, count: int) -> tuple[Cases, Share]:
        """Returns up to `count` cases that a rule holds for, and its share of all inputs."""
        space = self._space
        pool = self.draw(max(count, min(_DRAWS_PER_CASE * count, self._block_size)))
        inside = rule.holds(pool.inputs, space)
        cases = pool[inside]
        if len(cases) < count:
            outside = pool[~inside]
            moved = replace(outside, inputs=_move_into(rule, outside.inputs, space, self.rng))
            cases = Cases.concatenate([cases, moved[rule.holds(moved.inputs, space)]])
        return cases[:count], Share(count=inside.sum(), of=len(pool))

    def ordinary_states(self, count: int) -> Array:
        """Runs `count` random cases, and returns evenly spaced states of each one that passes.

        If none passes, it returns those of all complete episodes.
        """
        episodes: list[Array] = []
        passed = []
        for block in split_for_memory(self.draw(count), self._evaluator.info):
            results = self._evaluator.run(block, needs=Needs(trajectories="all"))
            results = results[results.complete]
            episodes += map(evenly_spaced_states, states_until_failure(results))
            passed += results.passed.tolist()
        return np.array(episodes)[passed if any(passed) else slice(None)]


class Variation:
    """Makes cases that tell whether a crash depends on its seed, circumstances or a coordinate.

    Args:
        random: Cases that supply seeds and values. None of them may serve to confirm a rule.
        crashing: The inputs of the campaign's crashes.
        passing: Inputs that the campaign found to pass.
    """

    def __init__(
        self,
        space: InputSpace,
        nominal: Array,
        random: Cases,
        crashing: Array,
        passing: Array,
        rng: np.random.Generator,
    ) -> None:
        self.space, self.passing, self.rng, self._random = space, passing, rng, random
        self.nominal = np.where(space.mutable, nominal, np.nan)
        """The nominal input, with NaN for the circumstances and all else that cannot be shrunk."""
        self.columns = EventColumns(space, self.nominal)
        seen = np.vstack([random.inputs, crashing])
        self.low = np.where(np.isfinite(space.low), space.low, seen.min(axis=0))
        self.high = np.where(np.isfinite(space.high), space.high, seen.max(axis=0))
        self.scale = space.scale
        # Masks of the coordinates.
        self.circumstances: Array = np.isnan(self.nominal) & (space.low != space.high)
        self.seeds = np.array([c.kind == "seed" for c in space.coordinates])
        self.categorical = np.array([c.kind == "categorical" for c in space.coordinates])
        self.discrete = space.discrete
        self.varies: Array = self.low < self.high

    def sides(self, point: Array) -> Array:
        """Returns -1 or 1 for each coordinate below or above nominal, and else 0."""
        sides = np.sign(np.nan_to_num(point - self.nominal))
        return np.asarray(np.where(self.categorical, np.abs(sides), sides))

    def strengthen(self, point: Array) -> Array:
        """Returns the point with each disturbance that is off nominal at that end of its range."""
        is_disturbance = [c.role == "disturbance" for c in self.space.coordinates]
        sides = self.sides(point) * is_disturbance * ~self.categorical
        return np.asarray(np.select([sides < 0, sides > 0], [self.low, self.high], point))

    def redraw(self, inputs: Array, columns: Array) -> Cases:
        """Returns the inputs as cases with random environment seeds and values in `columns`."""
        drawn = self._draw(len(inputs))
        return replace(drawn, inputs=np.where(columns, drawn.inputs, inputs))

    def sample_in(self, box: Box, count: int) -> Cases:
        """Returns `count` random cases that lie in a box."""
        drawn = self._draw(count)
        return replace(drawn, inputs=_move_into(box.rule, drawn.inputs, self.space, self.rng))

    def clip(self, inputs: Array) -> Array:
        """Returns the nearest valid inputs: within their ranges, and whole where they must be."""
        rounded = np.where(self.discrete, np.round(inputs), inputs)
        return np.asarray(np.clip(rounded, self.low, self.high))

    def _draw(self, count: int) -> Cases:
        """Returns `count` of the random cases, with replacement."""
        return self._random[self.rng.integers(len(self._random), size=count)]


def _move_into(rule: Rule, inputs: Array, space: InputSpace, rng: np.random.Generator) -> Array:
    """Returns the inputs with the coordinates that a rule limits drawn anew within its limits."""
    inputs = inputs.copy()
    boxes = [_finite_bounds(clause, space) for clause in rule.clauses]
    volumes = np.array([_relative_volume(box, space) for box in boxes])
    picks = rng.choice(len(boxes), len(inputs), p=volumes / volumes.sum())
    for pick, (clause, box) in enumerate(zip(rule.clauses, boxes, strict=True)):
        rows = np.flatnonzero(picks == pick)
        for column, (low, high) in box.items():
            narrowed = space.coordinates[column].replace(low=low, high=high)
            drawn = InputSpace(coordinates=[narrowed]).sample(len(rows), rng)[:, 0]
            inputs[rows, column] = np.clip(drawn, low, high)
        for choice in (condition for condition in clause if isinstance(condition, Choice)):
            column = rules.column_of(choice.coordinate, space)
            coordinate = space.coordinates[column]
            codes = np.array([rules.label_codes(coordinate)[label] for label in choice.labels])
            weights = np.array(coordinate.weights or np.ones(len(rules.label_codes(coordinate))))
            weights = weights[codes - int(space.low[column])] + _LEAST_WEIGHT
            inputs[rows, column] = rng.choice(codes, len(rows), p=weights / weights.sum())
    return inputs


def _finite_bounds(clause: Clause, space: InputSpace) -> dict[int, tuple[float, float]]:
    """Returns the low and high bound of each interval in a clause that has both, by column."""
    bounds = {}
    for condition in clause:
        if isinstance(condition, Interval):
            column = rules.column_of(condition.coordinate, space)
            low = space.low[column] if condition.low is None else condition.low
            high = space.high[column] if condition.high is None else condition.high
            if math.isfinite(high - low):
                bounds[column] = (low, high)
    return bounds


def _relative_volume(bounds: dict[int, tuple[float, float]], space: InputSpace) -> float:
    """Returns the share of the input space's volume that lies within these bounds."""
    sides = [
        (high - low + space.discrete[column]) / (space.scale[column] + space.discrete[column])
        for column, (low, high) in bounds.items()
    ]
    # A real coordinate may be pinned to one value, such as the bound that mutants are clipped to.
    return max(math.prod(sides), _LEAST_WEIGHT)
