"""Paired comparisons of strategies: rank tests, effect sizes and letter groups.

Wilcoxon's test leaves out zero differences, and is exact up to 50 pairs, or 13 with ties. In a
pool, differences are divided by their benchmark's mean, so that large counts do not dominate.

Whether strategies get their crashes from the same initial inputs, and more so than by chance.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.statistics import ALPHA

_EFFECTS = ((0.5, "large"), (0.3, "medium"), (0.1, "small"), (0.0, "negligible"))


@dataclass(frozen=True)
class Spread:
    mean: float
    rsd: float
    """The sample standard deviation, in percent of the mean."""
    count: int
    """The repeats that have a value."""


@dataclass(frozen=True)
class Contrast:
    """One strategy against another. A win, and a positive effect, mean that it did better."""

    wins: int
    ties: int
    losses: int
    effect: float
    p: float
    adjusted_p: float

    @property
    def significant(self) -> bool:
        return self.adjusted_p <= ALPHA

    @property
    def size(self) -> str:
        return next(word for least, word in _EFFECTS if abs(self.effect) >= least)

    def reversed(self) -> "Contrast":
        return Contrast(self.losses, self.ties, self.wins, 0 - self.effect, self.p, self.adjusted_p)


@dataclass(frozen=True)
class Ranking:
    mean_ranks: dict[str, float]
    """The best strategy first; rank 1 is the best of a repeat."""
    letters: dict[str, str]
    contrasts: dict[tuple[str, str], Contrast]
    """For each pair, both ways round."""
    pairs: int

    @property
    def best(self) -> str:
        return next(iter(self.mean_ranks))


def spread(values: Array) -> Spread:
    known = values[np.isfinite(values)]
    mean = float(known.mean()) if len(known) else np.nan
    rsd = 100 * float(stats.variation(known, ddof=1)) if len(known) > 1 and mean else np.nan
    return Spread(mean, abs(rsd), len(known))


def mean_interval_half_width(values: Array) -> Array:
    """Half the width of Student's 95% interval for the mean of each column."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    error = values.std(axis=0, ddof=1) / math.sqrt(len(values))
    return np.asarray(stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * error)


def rank_strategies(names: Sequence[str], benchmarks: Sequence[Array]) -> Ranking | None:
    """Compares the columns of arrays of (repeats, strategies), in which higher is better.

    A strategy with no value at all is left out, and then so is a repeat in which another lacks
    one. Returns None if that leaves nothing to compare.
    """
    scores = np.concatenate(benchmarks)
    # In units of its benchmark's mean, so that the one with the largest counts does not decide.
    units = np.concatenate([np.full(len(own), _unit(own)) for own in benchmarks])
    known = ~np.isnan(scores).all(axis=0)
    names, scores = list(itertools.compress(names, known)), scores[:, known]
    whole = ~np.isnan(scores).any(axis=1)
    scores, units = scores[whole], units[whole]
    if len(names) < 2 or not len(scores):
        return None
    contrasts = _contrasts(dict(zip(names, scores.T, strict=True)), units)
    ranks = stats.rankdata(-scores, axis=1).mean(axis=0)
    mean_ranks = {names[i]: float(ranks[i]) for i in np.argsort(ranks, kind="stable")}
    return Ranking(mean_ranks, _letters(list(mean_ranks), contrasts), contrasts, len(scores))


def signed_rank(differences: Array) -> tuple[float, float]:
    """Returns Wilcoxon's two-sided p and the rank-biserial correlation, without the zeros."""
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, 0.0
    ranks = np.sign(differences) * stats.rankdata(np.abs(differences))
    return float(stats.wilcoxon(ranks).pvalue), float(ranks.sum() / np.abs(ranks).sum())


def _unit(scores: Array) -> float:
    known = np.abs(scores[np.isfinite(scores)])
    return float(known.mean()) if known.any() else 1.0


def _contrasts(scores: dict[str, Array], units: Array) -> dict[tuple[str, str], Contrast]:
    differences = {}
    for first, second in itertools.combinations(scores, 2):
        a, b = scores[first], scores[second]
        # Two infinite costs tie, and rounding must not break a tie between equal differences.
        apart = np.subtract(a, b, out=np.zeros(len(a)), where=a != b)
        differences[first, second] = np.round(apart / units, 12)
    tested = [signed_rank(apart) for apart in differences.values()]
    adjusted = stats.false_discovery_control([p for p, _ in tested], method="bh")
    contrasts = {}
    for (pair, apart), (p, effect), q in zip(differences.items(), tested, adjusted, strict=True):
        wins, ties, losses = (int(np.sum(np.sign(apart) == sign)) for sign in (1, 0, -1))
        contrasts[pair] = Contrast(wins, ties, losses, effect, p, float(q))
        contrasts[pair[1], pair[0]] = contrasts[pair].reversed()
    return contrasts


def _letters(order: list[str], contrasts: dict[tuple[str, str], Contrast]) -> dict[str, str]:
    """A strategy that differs from the first of the current group opens the next."""
    head, letters = order[0], {order[0]: "a"}
    for name in order[1:]:
        opens = contrasts[name, head].significant
        letters[name] = chr(ord(letters[head]) + opens)
        head = name if opens else head
    return letters


@dataclass(frozen=True)
class SharedInputs:
    strategies: tuple[str, ...]
    observed: int
    expected: float
    """If each strategy had picked as many initial inputs at random."""


@dataclass(frozen=True)
class Overlap:
    """Counts of initial inputs with a crashing mutant, summed over the repeats."""

    corpus: int
    totals: dict[str, int]
    regions: list[SharedInputs]
    """Inputs that bore a crash under exactly these strategies; the largest region first."""
    pairs: list[SharedInputs]
    """Inputs that bore a crash under both, whatever the others did."""


def measure_overlap(repeats: Sequence[Mapping[str, tuple[Array, Array]]]) -> Overlap:
    """Each repeat maps the same strategies to their initial inputs, and the fruitful among them."""
    names = list(repeats[0])
    marks = []
    for repeat in repeats:
        common = functools.reduce(np.intersect1d, (corpus for corpus, _ in repeat.values()))
        if len(common):
            marks.append(np.column_stack([np.isin(common, repeat[name][1]) for name in names]))
    found = Counter(tuple(row) for m in marks for row in m[m.any(axis=1)].tolist())

    def region(pattern: tuple[bool, ...]) -> SharedInputs:
        chances = (len(m) * math.prod(np.where(pattern, m.mean(0), 1 - m.mean(0))) for m in marks)
        return SharedInputs(tuple(itertools.compress(names, pattern)), found[pattern], sum(chances))

    def pair(first: int, second: int) -> SharedInputs:
        both = sum(int((m[:, first] & m[:, second]).sum()) for m in marks)
        chance = sum(float(m[:, first].sum() * m[:, second].mean()) for m in marks)
        return SharedInputs((names[first], names[second]), both, chance)

    return Overlap(
        corpus=sum(map(len, marks)),
        totals={name: sum(int(m[:, i].sum()) for m in marks) for i, name in enumerate(names)},
        regions=[region(pattern) for pattern, _ in found.most_common()],
        pairs=list(itertools.starmap(pair, itertools.combinations(range(len(names)), 2))),
    )
