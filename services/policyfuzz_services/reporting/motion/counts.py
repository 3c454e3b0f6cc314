"""Counts the episodes that pass through each part of a motion, and those that fail there.

Step `s` of the motion leads from frame `s` to frame `s + 1`. Each kind of failure is counted by
itself, as in a life table: an episode counts until it fails in that way, or ends.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import (
    FOLLOWS_MOTION,
    OWN_BROKEN_AT,
    ending_margin_name,
    margin_name,
)
from policyfuzz_services.domain.model import Model

if TYPE_CHECKING:
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

_START_FRAME, _LOST_AT = "start_frame", OWN_BROKEN_AT[FOLLOWS_MOTION]
_PART_SECONDS, _MOST_PARTS = (0.2, 0.5, 1, 2, 5, 10, 30), 100
_LONGEST_STRETCH_SHARE, _CHANCE, _MOST_STRETCHES = 0.25, 0.05, 2


class PartCounts(Model):
    """One kind of failure in each part of a motion."""

    failed: list[int]
    passing: list[float]
    """The episodes that pass through. One that fails in the part counts whole, and any other by
    the share of the part that it covers.
    """

    @property
    def shares(self) -> Array:
        """The share of the passing episodes that fail in each part; NaN where none pass."""
        passing = np.array(self.passing)
        return np.asarray(self.failed / np.where(passing > 0, passing, np.nan))


@dataclass(frozen=True)
class Stretch:
    """Neighbouring parts of a motion, from `start` to `end` in seconds, and the failures there."""

    start: float
    end: float
    failed: int
    share: float
    """The share of the episodes that enter the stretch which fail before they leave it."""


class MotionCounts(Model):
    """The episodes and the failures in each part of a reference motion."""

    episodes: int
    step_seconds: float
    edges: list[int]
    """The frames at which the parts begin, and the motion's last frame."""
    reached: list[int]
    """The episodes that were in each part for a step or more."""
    failures: dict[str, PartCounts]
    """The counts of `follows_motion`, and of each ending."""
    unreached: list[tuple[int, int]]
    """The first and the last frame of each stretch in which no episode took a step."""

    @property
    def times(self) -> Array:
        """The edges of the parts in seconds."""
        return np.asarray(np.multiply(self.edges, self.step_seconds))

    @property
    def has_failures(self) -> bool:
        """Whether any episode lost the motion or met an ending."""
        return any(any(counts.failed) for counts in self.failures.values())

    def weak_stretches(self, kind: str) -> list[Stretch]:
        """Returns up to two stretches in which a kind of failure gathers, the weaker first."""
        counts, stretches = self.failures[kind], list[Stretch]()
        failed, passing = np.array(counts.failed), np.array(counts.passing)
        while len(stretches) < _MOST_STRETCHES and (parts := _densest_parts(failed, passing)):
            stretches.append(self._stretch(kind, parts.start, parts.stop))
            # The next is compared with the rest of the motion alone.
            failed[parts], passing[parts] = 0, 0
        return sorted(stretches, key=lambda stretch: -stretch.share)

    def span(self, kind: str) -> Stretch:
        """Returns the shortest stretch that holds all the failures of a kind, which has some."""
        parts = np.flatnonzero(self.failures[kind].failed)
        return self._stretch(kind, parts[0], parts[-1] + 1)

    def _stretch(self, kind: str, first: int, end: int) -> Stretch:
        """Returns the parts from `first` to before `end` as one stretch."""
        counts = self.failures[kind]
        share = float(1 - np.nanprod(1 - counts.shares[first:end]))
        return Stretch(self.times[first], self.times[end], sum(counts.failed[first:end]), share)


class MotionCounter:
    """Adds up batches of episodes of a robot that follows a motion."""

    def __init__(self, info: EnvironmentInfo) -> None:
        """Cuts the motion into at most about a hundred parts of a round length."""
        assert info.robot and info.step_seconds
        self._step_seconds, length = info.step_seconds, info.robot.motion_steps
        shortest = length * info.step_seconds / _MOST_PARTS
        seconds = next((s for s in _PART_SECONDS if s >= shortest), shortest)
        size = max(1, round(seconds / info.step_seconds))
        # The last part takes what is left over, so that none is a sliver.
        self._edges = np.append(size * np.arange(max(1, round(length / size))), length)
        self._margins = {name: ending_margin_name(name) for name in info.robot.endings}
        if FOLLOWS_MOTION in info.requirements:
            self._margins = {FOLLOWS_MOTION: margin_name(FOLLOWS_MOTION)} | self._margins
        self._episodes, self._visits = 0, np.zeros(length, np.int64)
        self._reached = np.zeros(len(self._edges) - 1, np.int64)
        self._failed = {kind: self._reached.copy() for kind in self._margins}
        self._passing = {kind: np.zeros(len(self._reached)) for kind in self._margins}

    @classmethod
    def of(cls, info: EnvironmentInfo) -> "MotionCounter | None":
        """Returns an empty counter, or None if the environment has no motion."""
        return cls(info) if info.robot and info.robot.motion_steps else None

    @property
    def extra_names(self) -> list[str]:
        """The extras that `add` reads."""
        timing = [_LOST_AT] if FOLLOWS_MOTION in self._margins else []
        return [_START_FRAME, *timing, *self._margins.values()]

    def add(self, steps: Array, extras: Arrays) -> None:
        """Counts episodes that ran to their own end."""
        starts, parts = extras[_START_FRAME].astype(np.int64), len(self._reached)
        self._episodes += len(steps)
        self._visits += _coverage(starts, starts + steps, len(self._visits))
        self._reached += _coverage(self._part(starts), self._part(starts + steps - 1) + 1, parts)
        for kind, margin in self._margins.items():
            has_failed = extras[margin] < 0
            lasted = np.fmin(extras[_LOST_AT], steps) if kind == FOLLOWS_MOTION else steps
            ends = starts + lasted.astype(np.int64)
            failing_parts = self._part(ends[has_failed] - 1)
            self._failed[kind] += np.bincount(failing_parts, minlength=parts)
            firsts = starts.copy()
            firsts[has_failed] = np.minimum(starts[has_failed], self._edges[failing_parts])
            ends[has_failed] = self._edges[failing_parts + 1]
            visits = _coverage(firsts, ends, len(self._visits))
            self._passing[kind] += np.add.reduceat(visits, self._edges[:-1]) / np.diff(self._edges)

    def counts(self) -> MotionCounts:
        """Returns the counts of all the episodes so far."""
        changes = np.flatnonzero(np.diff(self._visits == 0, prepend=False, append=False))
        return MotionCounts(
            episodes=self._episodes,
            step_seconds=self._step_seconds,
            edges=self._edges.tolist(),
            reached=self._reached.tolist(),
            failures={
                kind: PartCounts(failed=failed.tolist(), passing=self._passing[kind].tolist())
                for kind, failed in self._failed.items()
            },
            unreached=list(zip(changes[::2].tolist(), changes[1::2].tolist(), strict=True)),
        )

    def _part(self, steps: Array) -> Array:
        """Returns the part in which each of these steps of the motion lies."""
        return np.searchsorted(self._edges, steps, side="right") - 1


@dataclass(frozen=True)
class MotionEvidence:
    """What a search, an estimate or both show of a motion."""

    random: MotionCounts
    """The counts of the episodes that were drawn at random, whose shares are rates."""
    search: MotionCounts | None = None
    """The counts of all the tests of a search, which may have sought failures out."""

    @property
    def unreached(self) -> list[tuple[int, int]]:
        """The first and the last frame of each stretch in which no episode took a step."""
        overlaps = (
            (max(first, other_first), min(last, other_last))
            for first, last in self.random.unreached
            for other_first, other_last in (self.search or self.random).unreached
        )
        return [(first, last) for first, last in overlaps if first < last]

    @property
    def unreached_seconds(self) -> float:
        """The length of all the unreached stretches together."""
        return sum(last - first for first, last in self.unreached) * self.random.step_seconds


def read_motion_evidence(
    directory: "CampaignDirectory", estimated: MotionCounts | None = None
) -> MotionEvidence | None:
    """Returns what a campaign's tests show of its motion; None if it has no motion or no test.

    The counts of an estimate take the place of the search's random tests, unless they are fewer.
    """
    info = directory.manifest.environment
    random, search = MotionCounter.of(info), MotionCounter.of(info)
    if not (random and search and directory.summary().tests):
        return None
    names = search.extra_names
    for table in directory.tables(["outcome", "origin", "steps", *(f"extra_{n}" for n in names)]):
        is_complete = np.isin(table["outcome"].to_numpy(), ["pass", "crash"])
        is_random = table["origin"].to_numpy() == "random"
        for counter, rows in ((search, is_complete), (random, is_complete & is_random)):
            extras = {name: table[f"extra_{name}"].to_numpy()[rows] for name in names}
            counter.add(table["steps"].to_numpy()[rows], extras)
    # A strategy that stops the episodes which look harmless leaves no fair sample.
    sample = (MotionCounter(info) if directory.summary().stopped else random).counts()
    if estimated and estimated.episodes >= sample.episodes:
        sample = estimated
    return MotionEvidence(sample, search.counts())


def _densest_parts(failed: Array, passing: Array) -> slice | None:
    """Returns the neighbouring parts in which failures gather most; None if chance explains it.

    This is a scan statistic. Each stretch of up to a quarter of the motion has its share of the
    failures tested against its share of the passing episodes, with Bonferroni's correction.
    """
    from scipy.special import bdtrc, rel_entr

    if not (total := failed.sum()):
        return None
    if total == passing.sum() == passing.max() > 2:
        # No episode gets past this part, so there is no other to compare it with.
        return slice(part := int(passing.argmax()), part + 1)
    firsts, lasts = np.triu_indices(len(failed))
    is_short = lasts - firsts < math.ceil(_LONGEST_STRETCH_SHARE * len(failed))
    failures, passes, gaps = (np.cumsum([0, *c]) for c in (failed, passing, passing == 0))
    # A stretch begins and ends with a failure, and spans no part that is left out.
    kept = is_short & (failed[firsts] > 0) & (failed[lasts] > 0) & (gaps[lasts] == gaps[firsts])
    firsts, ends = firsts[kept], lasts[kept] + 1
    inside = failures[ends] - failures[firsts]
    seen, expected = inside / total, np.minimum((passes[ends] - passes[firsts]) / passes[-1], 1)
    # The likelihood ratio ranks them, since the chances of many failures all round to 0.
    ratios = rel_entr(seen, expected) + rel_entr(1 - seen, 1 - expected)
    best = np.where(seen > expected, ratios, 0).argmax()
    chance = bdtrc(inside[best] - 1, total, expected[best]) * is_short.sum()
    return slice(firsts[best], ends[best]) if chance < _CHANCE else None


def _coverage(firsts: Array, ends: Array, size: int) -> Array:
    """Returns in how many of the ranges from `firsts` to before `ends` each index lies."""
    changes = np.bincount(firsts, minlength=size + 1) - np.bincount(ends, minlength=size + 1)
    return np.cumsum(changes)[:size]
