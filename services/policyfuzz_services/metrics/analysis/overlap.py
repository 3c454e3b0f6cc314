"""Whether strategies get their crashes from the same initial inputs, and more so than by chance."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array


@dataclass(frozen=True)
class Shared:
    strategies: tuple[str, ...]
    observed: int
    expected: float
    """If each strategy had picked as many initial inputs at random."""


@dataclass(frozen=True)
class Overlap:
    """Counts of initial inputs with a crashing mutant, summed over the repeats."""

    corpus: int
    totals: dict[str, int]
    regions: list[Shared]
    """Inputs that bore a crash under exactly these strategies; the largest region first."""
    pairs: list[Shared]
    """Inputs that bore a crash under both, whatever the others did."""


def overlap(repeats: Sequence[Mapping[str, tuple[Array, Array]]]) -> Overlap:
    """Each repeat maps the same strategies to their initial inputs, and the fruitful among them."""
    names = list(repeats[0])
    marks = []
    for repeat in repeats:
        common = functools.reduce(np.intersect1d, (corpus for corpus, _ in repeat.values()))
        if len(common):
            marks.append(np.column_stack([np.isin(common, repeat[name][1]) for name in names]))
    found = Counter(tuple(row) for m in marks for row in m[m.any(axis=1)].tolist())

    def region(pattern: tuple[bool, ...]) -> Shared:
        chances = (len(m) * math.prod(np.where(pattern, m.mean(0), 1 - m.mean(0))) for m in marks)
        return Shared(tuple(itertools.compress(names, pattern)), found[pattern], sum(chances))

    def pair(first: int, second: int) -> Shared:
        both = sum(int((m[:, first] & m[:, second]).sum()) for m in marks)
        chance = sum(float(m[:, first].sum() * m[:, second].mean()) for m in marks)
        return Shared((names[first], names[second]), both, chance)

    return Overlap(
        corpus=sum(map(len, marks)),
        totals={name: sum(int(m[:, i].sum()) for m in marks) for i, name in enumerate(names)},
        regions=[region(pattern) for pattern, _ in found.most_common()],
        pairs=list(itertools.starmap(pair, itertools.combinations(range(len(names)), 2))),
    )
