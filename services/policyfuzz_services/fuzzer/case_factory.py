"""Makes the cases that strategies propose: random ones, mutants and generated ones."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.randomness import HashSet, RandomStream, hash_rows, stream_rng
from policyfuzz_services.domain.records import NO_TEST, Cases, Origin, Phase, Proposals
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.rollout.random_cases import draw_cases, draw_env_seeds

_CHANGE_PROBABILITY = 0.1

_BLOCK_SIZE = 1_024
_REDRAWS = 99


class CaseFactory:
    """Issues a strategy's proposals: numbers them, records their ancestry and avoids repeats.

    A case counts as seen once it is issued, so a strategy must return all that it issues.

    Fresh cases come in an order that depends on the campaign's seed alone. Strategies under one
    seed therefore share their initial corpus, as long as they issue it before any mutant.
    """

    saved = stored_keys(
        issued="issued",
        seen="_seen",
        rng="_rng",
        blocks="_blocks",
        waiting="_unissued",
        dry="_is_dry",
    )

    def __init__(
        self, spec: ResolvedSpec, space: InputSpace, sample: Callable[[int, int], Array]
    ) -> None:
        """Sets up a factory that draws random inputs with `sample(count, seed)`."""
        self.issued = 0
        self._spec = spec
        self._sample = sample
        self._size = math.inf if spec.vary_env_seed else space.size
        self._mutation = Mutation(space)
        self._rng = stream_rng(spec.seed, RandomStream.MUTATION)
        self._seen = HashSet()
        self._blocks = 0
        self._unissued = Cases.of(np.empty((0, space.dim)))
        self._is_dry = False

    @property
    def exhausted(self) -> bool:
        """Whether every case of a finite input space has been issued."""
        return len(self._seen) >= self._size

    def nothing(self) -> Proposals:
        """Returns an empty batch of proposals."""
        return self.fresh(0, Phase.SEARCH)

    def fresh(self, count: int, phase: Phase, generation: int = 0) -> Proposals:
        """Issues random cases that are new; fewer than `count` only if no more can be found."""
        parts = [self._unissued[:0]]
        while (missing := count - sum(map(len, parts))) and self._refill():
            drawn, self._unissued = self._unissued[:missing], self._unissued[missing:]
            parts.append(drawn[self._seen.add(drawn.hashes())])
        cases = Cases.concatenate(parts)
        return self._issue(cases.inputs, cases.env_seeds, phase, Origin.RANDOM, generation)

    def drafts(self, parents: Entries) -> Array:
        """Returns a mutant of each parent's input, without issuing it."""
        return self._mutation(parents.inputs, self._rng)

    def is_new(self, inputs: Array, env_seeds: Array | None = None) -> Array:
        """Marks the cases that have not been issued yet.

        If `env_seeds` is None, each input is paired with the seed that a fresh case would get.
        """
        if env_seeds is None and self._spec.vary_env_seed:
            return np.ones(len(inputs), dtype=bool)
        if env_seeds is None:
            env_seeds = draw_env_seeds(self._spec, len(inputs), self._rng)
        return ~self._seen.contains(hash_rows(inputs, env_seeds))

    def mutants(
        self,
        parents: Entries,
        phase: Phase = Phase.SEARCH,
        origin: Origin = Origin.MUTANT,
        drafts: Array | None = None,
    ) -> Proposals:
        """Issues one mutant of each parent. A repeat is redrawn up to 99 times, then kept."""
        inputs = self.drafts(parents) if drafts is None else drafts.copy()
        repeats = np.flatnonzero(~self._seen.add(hash_rows(inputs, parents.env_seeds)))
        for _ in range(_REDRAWS):
            if not len(repeats):
                break
            inputs[repeats] = self._mutation(parents.inputs[repeats], self._rng)
            hashes = hash_rows(inputs[repeats], parents.env_seeds[repeats])
            repeats = repeats[~self._seen.add(hashes)]
        return self._issue_children(parents, inputs, phase, origin)

    def variants(self, parents: Entries, inputs: Array) -> Proposals:
        """Issues the inputs as children of the parents, with their seeds, repeats included."""
        self._seen.add(hash_rows(inputs, parents.env_seeds))
        return self._issue_children(parents, inputs, Phase.SEARCH, Origin.MUTANT)

    def generated(self, inputs: Array, generation: int) -> Proposals:
        """Issues inputs that the strategy made itself, repeats included."""
        env_seeds = draw_env_seeds(self._spec, len(inputs), self._rng)
        self._seen.add(hash_rows(inputs, env_seeds))
        return self._issue(inputs, env_seeds, Phase.SEARCH, Origin.GENERATED, generation)

    def examples(self, count: int, rng: np.random.Generator) -> Array:
        """Draws random inputs to learn from, without issuing them."""
        sizes = np.diff([*range(0, count, _BLOCK_SIZE), count]).tolist()
        return np.concatenate([self._sample(size, int(rng.integers(2**63))) for size in sizes])

    def _refill(self) -> bool:
        """Draws random cases until an unseen one is ready, and returns whether there is one."""
        # Thirty draws for each case of a finite space miss the last one with odds of e^-30.
        patience = 100 + (30 * self._size / _BLOCK_SIZE if math.isfinite(self._size) else 0)
        while not (self._is_dry or self.exhausted):
            self._unissued = self._unissued[~self._seen.contains(self._unissued.hashes())]
            if len(self._unissued):
                return True
            rng = stream_rng(self._spec.seed, RandomStream.FRESH_CASES, self._blocks)
            self._unissued = draw_cases(self._sample, self._spec, _BLOCK_SIZE, rng)
            self._blocks += 1
            patience -= 1
            self._is_dry = patience < 0
        return False

    def _issue_children(
        self, parents: Entries, inputs: Array, phase: Phase, origin: Origin
    ) -> Proposals:
        """Issues the inputs with the ancestry and the environment seeds of their parents."""
        children = self._issue(inputs, parents.env_seeds, phase, origin, parents.generations + 1)
        return replace(children, roots=parents.roots, parents=parents.ids)

    def _issue(
        self, inputs: Array, seeds: Array, phase: Phase, origin: Origin, generations: Array | int
    ) -> Proposals:
        """Gives cases the next test ids, and returns them as proposals that have no parents."""
        count = len(inputs)
        ids = np.arange(self.issued, self.issued + count)
        self.issued += count
        return Proposals(
            cases=Cases(ids=ids, inputs=inputs, env_seeds=seeds),
            phases=np.full(count, phase, dtype=np.int8),
            origins=np.full(count, origin, dtype=np.int8),
            generations=np.full(count, generations, dtype=np.int64),
            roots=ids,
            parents=np.full(count, NO_TEST),
        )


class Mutation:
    """The one mutation operator, which every strategy uses.

    A number gets Gaussian noise of its step, and is clipped. A category changes with probability
    0.1. No mutant equals its parent. An integer whose step is 0 counts as a category.
    """

    def __init__(self, space: InputSpace) -> None:
        """Sorts the mutable coordinates into real, integer and categorical ones."""
        self._cyclic = space.cyclic
        self._low, self._high = space.low, space.high
        # An integer whose step is 0 mutates as a category.
        stepped = np.array([c.kind == "integer" and c.step > 0 for c in space.coordinates])
        self._real = np.flatnonzero(space.mutable & ~space.discrete)
        self._integer = np.flatnonzero(space.mutable & stepped)
        self._categorical = np.flatnonzero(space.mutable & space.discrete & ~stepped)
        self._steps = np.array([c.step for c in space.coordinates])
        self._log = np.array([c.log for c in space.coordinates])
        self._uniform = np.array([c.uniform_step for c in space.coordinates])

    def __call__(self, parents: Array, rng: np.random.Generator) -> Array:
        """Returns one mutant of each row of `parents`."""
        children = parents.copy()
        if len(self._real):
            children[:, self._real] += self._draw_moves(self._real, parents, rng)
        if len(self._integer):
            children[:, self._integer] += np.rint(self._draw_moves(self._integer, parents, rng))
        if len(self._categorical):
            children[:, self._categorical] = self._change_categories(parents, rng)
        children = np.clip(children, self._low, self._high)
        if len(self._integer):
            self._move_by_one(children, np.flatnonzero((children == parents).all(axis=1)), rng)
        return np.asarray(children)

    def _draw_moves(self, columns: Array, parents: Array, rng: np.random.Generator) -> Array:
        """Returns a random change for each parent in each of the numeric `columns`.

        On a logarithmic coordinate, a step is the same share of the range's logarithm.
        """
        moves, is_log = self._draw_noise(columns, len(parents), rng), self._log[columns]
        low, high = self._low[columns[is_log]], self._high[columns[is_log]]
        shares = np.clip(moves[:, is_log] / (high - low), -1, 1)
        moves[:, is_log] = parents[:, columns[is_log]] * ((high / low) ** shares - 1)
        return moves

    def _draw_noise(self, columns: Array, count: int, rng: np.random.Generator) -> Array:
        """Returns `count` rows of Gaussian or uniform noise, scaled by the `columns`' steps."""
        noise, uniform = rng.standard_normal((count, len(columns))), self._uniform[columns]
        noise[:, uniform] = rng.uniform(-1, 1, (count, int(uniform.sum())))
        return np.asarray(noise * self._steps[columns])

    def _move_by_one(self, children: Array, rows: Array, rng: np.random.Generator) -> None:
        """Changes one random integer coordinate by 1 in each of the `rows` of `children`, in place.

        This serves the children that rounding or clipping has left equal to their parents.
        """
        columns = rng.choice(self._integer, len(rows))
        values, moves = children[rows, columns], rng.choice([-1, 1], len(rows))
        outside = (values + moves < self._low[columns]) | (values + moves > self._high[columns])
        children[rows, columns] += np.where(outside, -moves, moves)

    def _change_categories(self, parents: Array, rng: np.random.Generator) -> Array:
        """Returns the parents' categorical values, each replaced by another with probability 0.1.

        If the space has no numbers to move, at least one category in each row changes.
        """
        values = parents[:, self._categorical]
        change = np.asarray(rng.random(values.shape) < _CHANGE_PROBABILITY)
        if not len(self._real) + len(self._integer):
            unchanged = np.flatnonzero(~change.any(axis=1))
            # The study's walker advances its first obstacle when no other has changed.
            forced = 0 if self._cyclic else rng.integers(values.shape[1], size=len(unchanged))
            change[unchanged, forced] = True
        low = self._low[self._categorical]
        sizes = self._high[self._categorical] - low + 1
        shifts = 1 if self._cyclic else 1 + np.floor(rng.random(values.shape) * (sizes - 1))
        return np.asarray(low + (values - low + change * shifts) % sizes)
