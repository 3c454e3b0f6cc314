"""Reproducible randomness: hashes of cases, the streams of a seed, and noise for each episode."""

from enum import IntEnum, unique
from functools import lru_cache, partial

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.state import stored_keys

# As arrays, since NumPy converts a scalar anew in each operation, and noise is drawn in every step.
_uint64 = partial(np.array, dtype=np.uint64)
_INCREMENT, _LAST_SHIFT, _SPARE_BITS = map(_uint64, (0x9E3779B97F4A7C15, 31, 12))
_ROUNDS = (_uint64(30), _uint64(0xBF58476D1CE4E5B9)), (_uint64(27), _uint64(0x94D049BB133111EB))


def splitmix64(values: Array) -> Array:
    """Scrambles uint64 values one to one, by a step of the SplitMix64 generator."""
    values = values + _INCREMENT
    for shift, factor in _ROUNDS:
        values ^= values >> shift
        values *= factor
    values ^= values >> _LAST_SHIFT
    return np.asarray(values)


def hash_rows(rows: Array, seeds: Array) -> Array:
    """Returns a 64-bit hash of each float64 row together with its seed."""
    # Adding zero turns -0.0 into 0.0, which is the same input.
    words = (rows + 0.0).view(np.uint64)
    salts = splitmix64(np.arange(rows.shape[1], dtype=np.uint64))
    return splitmix64(splitmix64(words ^ salts).sum(axis=1) ^ splitmix64(seeds.astype(np.uint64)))


class HashSet:
    """A set of 64-bit hashes that stays small over hundreds of millions of members.

    The members lie in sorted runs of halving sizes, so each takes 8 bytes, and logarithmic work to
    add or find.
    """

    saved = stored_keys(runs="_runs")

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def __len__(self) -> int:
        return sum(len(run) for run in self._runs)

    def contains(self, hashes: Array) -> Array:
        """Returns a mask of the hashes that are in the set."""
        is_member = np.zeros(len(hashes), dtype=bool)
        for run in self._runs:
            is_member |= run.take(np.searchsorted(run, hashes), mode="clip") == hashes
        return is_member

    def add(self, hashes: Array) -> Array:
        """Adds the hashes, and returns a mask of the new ones. Of equal ones, the first is new."""
        candidates, first = np.unique(hashes, return_index=True)
        unseen = ~self.contains(candidates)
        run = candidates[unseen]
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            # The stable sort notices that both halves are sorted, and merges them.
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        new = np.zeros(len(hashes), dtype=bool)
        new[first[unseen]] = True
        return new


@unique
class RandomStream(IntEnum):
    """The independent random streams into which a seed is split.

    Stored campaigns resume, and results repeat, only as long as these numbers stay as they are.
    """

    STRATEGY = 0
    FRESH_CASES = 1
    MUTATION = 2
    MEASURING = 3
    PREFIX_CLASSIFIER = 4
    PORTFOLIO_ARM = 5
    REPAIR_HELD_OUT = 11
    REPAIR_SELECTION = 12
    REPAIR_TRAINING = 13
    REPAIR_FUZZING = 14
    SUBSET_SIMULATION = 21
    ENVELOPE = 22
    TRIAGE_RULES = 1_000_000


@unique
class SampleBlock(IntEnum):
    """The number of each measurement's first block of cases, within `RandomStream.MEASURING`."""

    PREFLIGHT = 0
    ESTIMATE = 1
    TRIAGE = 1_000_000
    REGRESS = 2_000_000
    COMPARE = 3_000_000


def stream_rng(seed: int, stream: RandomStream, *part: int) -> np.random.Generator:
    """Returns the random generator for one stream of a seed, or for a numbered part of it."""
    return np.random.default_rng([seed, int(stream), *map(int, part)])


class EpisodeNoise:
    """Random numbers for a batch of episodes, each fixed by its episode's seed and earlier draws.

    An episode's noise therefore does not depend on the other episodes of its batch.
    """

    def __init__(self, seeds: Array) -> None:
        self._streams = seeds.astype(np.uint64)

    def uniform(self, rows: Array, size: int) -> Array:
        """Draws `size` numbers strictly between 0 and 1 for each of the episodes `rows`."""
        self._streams[rows] = streams = splitmix64(self._streams[rows])
        return _uniform_numbers(streams, size)

    def normal(self, rows: Array, size: int) -> Array:
        """Draws `size` standard normal numbers for each of the episodes `rows`."""
        first = splitmix64(self._streams[rows])
        self._streams[rows] = second = splitmix64(first)
        radii, turns = _uniform_numbers(np.array([first, second]), size)
        return np.asarray(np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * turns))

    def gumbel(self, rows: Array, size: int) -> Array:
        """Draws `size` Gumbel numbers for each episode, which make an argmax of logits a sample."""
        return np.asarray(-np.log(-np.log(self.uniform(rows, size))))


def _uniform_numbers(streams: Array, size: int) -> Array:
    """Returns `size` numbers strictly between 0 and 1 for each stream, along a new last axis."""
    bits = splitmix64(streams[..., None] ^ _salts(size)) >> _SPARE_BITS
    return np.asarray((bits.view(np.int64) + 0.5) * 2.0**-52)


@lru_cache(maxsize=64)
def _salts(size: int) -> Array:
    """Returns the numbers that set the elements of one draw apart."""
    return splitmix64(np.arange(size, dtype=np.uint64))
