"""Paired comparisons of strategies: rank tests, effect sizes, letter groups and overlap.

Wilcoxon's test leaves out zero differences, and is exact up to 50 pairs, or 13 with ties. In a
pool, differences are divided by their benchmark's mean, so that large counts do not dominate.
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
class Contrast:
    """One strategy against another. A win, and a positive effect, mean that it did better."""

    wins: int
    ties: int
    losses: int
    effect: float
    """The rank-biserial correlation, from -1 to 1."""
    p: float
    adjusted_p: float
    """The p-value after the Benjamini-Hochberg correction."""

    @property
    def significant(self) -> bool:
        """Whether the difference is significant after the correction."""
        return self.adjusted_p <= ALPHA

    @property
    def size(self) -> str:
        """The size of the effect as a word, from "negligible" to "large"."""
        return next(word for least, word in _EFFECTS if abs(self.effect) >= least)

    def reversed(self) -> "Contrast":
        """Returns the same comparison as the other strategy sees it."""
        return Contrast(self.losses, self.ties, self.wins, 0 - self.effect, self.p, self.adjusted_p)


@dataclass(frozen=True)
class Ranking:
    """The order of strategies on one metric, with the test of each pair."""

    mean_ranks: dict[str, float]
    """The best strategy first; rank 1 is the best of a repeat."""
    letters: dict[str, str]
    """Each strategy's group. A new letter begins at a significant difference."""
    contrasts: dict[tuple[str, str], Contrast]
    """The test of each pair of strategies, both ways round."""
    pairs: int
    """The number of repeats in which all the strategies were compared."""

    @property
    def best(self) -> str:
        """The strategy with the best mean rank."""
        return next(iter(self.mean_ranks))


def measure_spread(values: Array) -> tuple[float, float, int]:
    """Returns the mean of the finite values, their deviation in percent of it, and their count."""
    known = values[np.isfinite(values)]
    mean = float(known.mean()) if len(known) else np.nan
    rsd = 100 * float(stats.variation(known, ddof=1)) if len(known) > 1 and mean else np.nan
    return mean, abs(rsd), len(known)


def mean_interval_half_width(values: Array) -> Array:
    """Returns half the width of Student's 95% interval for the mean of each column."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    error = values.std(axis=0, ddof=1) / math.sqrt(len(values))
    return np.asarray(stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * error)


def rank_strategies(names: Sequence[str], benchmarks: Sequence[Array]) -> Ranking | None:
    """Ranks strategies by arrays of (repeats, strategies), in which higher is better.

    A strategy with no value at all is left out, and then so is a repeat in which another lacks one.
    Returns None if that leaves nothing to compare.
    """
    scores = np.concatenate(benchmarks)
    # In units of its benchmark's mean, so that the one with the largest counts does not decide.
    units = np.concatenate([np.full(len(grid), _mean_magnitude(grid)) for grid in benchmarks])
    known = ~np.isnan(scores).all(axis=0)
    names, scores = list(itertools.compress(names, known)), scores[:, known]
    whole = ~np.isnan(scores).any(axis=1)
    scores, units = scores[whole], units[whole]
    if len(names) < 2 or not len(scores):
        return None
    contrasts = _pairwise_contrasts(dict(zip(names, scores.T, strict=True)), units)
    ranks = stats.rankdata(-scores, axis=1).mean(axis=0)
    mean_ranks = {names[i]: float(ranks[i]) for i in np.argsort(ranks, kind="stable")}
    return Ranking(mean_ranks, _group_letters(list(mean_ranks), contrasts), contrasts, len(scores))


def signed_rank(differences: Array) -> tuple[float, float]:
    """Returns Wilcoxon's two-sided p and the rank-biserial correlation, without the zeros."""
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0, 0.0
    ranks = np.sign(differences) * stats.rankdata(np.abs(differences))
    return float(stats.wilcoxon(ranks).pvalue), float(ranks.sum() / np.abs(ranks).sum())


def _mean_magnitude(scores: Array) -> float:
    """Returns the mean absolute value of the finite scores, or 1 if all are zero."""
    known = np.abs(scores[np.isfinite(scores)])
    return float(known.mean()) if known.any() else 1.0


def _pairwise_contrasts(scores: dict[str, Array], units: Array) -> dict[tuple[str, str], Contrast]:
    """Tests every pair of strategies, both ways round, with differences divided by `units`."""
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


def _group_letters(order: list[str], contrasts: dict[tuple[str, str], Contrast]) -> dict[str, str]:
    """Returns a group letter for each strategy, given best first.

    A strategy that differs significantly from the first of the current group opens the next.
    """
    head, letters = order[0], {order[0]: "a"}
    for name in order[1:]:
        opens = contrasts[name, head].significant
        letters[name] = chr(ord(letters[head]) + opens)
        head = name if opens else head
    return letters


@dataclass(frozen=True)
class SharedInputs:
    """How many initial inputs led to a crash under all of some strategies."""

    strategies: tuple[str, ...]
    observed: int
    expected: float
    """The count to expect if each strategy had picked as many initial inputs at random."""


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
    """Counts the initial inputs that led to crashes under several strategies, beside chance.

    Each repeat maps the same strategies to their initial inputs, and to those with a crashing
    mutant.
    """
    names = list(repeats[0])
    masks = []
    for repeat in repeats:
        common = functools.reduce(np.intersect1d, (corpus for corpus, _ in repeat.values()))
        if len(common):
            masks.append(np.column_stack([np.isin(common, repeat[name][1]) for name in names]))
    counts = Counter(tuple(row) for mask in masks for row in mask[mask.any(axis=1)].tolist())

    def region(pattern: tuple[bool, ...]) -> SharedInputs:
        """Counts the inputs that bore a crash under exactly the marked strategies."""
        chance = sum(len(m) * math.prod(np.where(pattern, m.mean(0), 1 - m.mean(0))) for m in masks)
        return SharedInputs(tuple(itertools.compress(names, pattern)), counts[pattern], chance)

    def pair(first: int, second: int) -> SharedInputs:
        """Returns the counts for the inputs that bore a crash under both of two strategies."""
        both = sum(int((mask[:, first] & mask[:, second]).sum()) for mask in masks)
        chance = sum(float(mask[:, first].sum() * mask[:, second].mean()) for mask in masks)
        return SharedInputs((names[first], names[second]), both, chance)

    return Overlap(
        corpus=sum(map(len, masks)),
        totals={name: sum(int(mask[:, i].sum()) for mask in masks) for i, name in enumerate(names)},
        regions=[region(pattern) for pattern, _ in counts.most_common()],
        pairs=list(itertools.starmap(pair, itertools.combinations(range(len(names)), 2))),
    )
