"""Finds the causes of crashes: shrinks a few, measures their regions, and repeats on the rest.

1. Shrink a few crashes that lie far from all that is known. Every coordinate that one does not need
   goes back to nominal; times and commands keep their values.
2. Join it to a known cause if the straight way to that cause's centre fails too: all of it, or half
   where outcomes depend on the seed. So low and high friction are two causes.
3. Measure a new cause around a crash that recurs in half of eight tries with other seeds and
   circumstances, by moving each coordinate until the failure's rate halves.
4. Repeat on the crashes outside all bounds, until none is left or two rounds bring nothing new.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.preprocessing import minmax_scale

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage import shrinking
from policyfuzz_services.jobs.triage.bounds import Region
from policyfuzz_services.jobs.triage.boxes import Box, in_any
from policyfuzz_services.jobs.triage.crash_sample import StoredCrashes
from policyfuzz_services.jobs.triage.failures import Failure
from policyfuzz_services.jobs.triage.holdout import Judged
from policyfuzz_services.jobs.triage.probing import Search, together
from policyfuzz_services.jobs.triage.variation import Variation
from policyfuzz_services.metrics.store.directory import sample_rows

MOST_CAUSES = 24
_FIRST_ROUND, _LARGEST_ROUND, _LEAST_IDLE_ROUNDS = 8, 32, 2
_MOST_CANDIDATES = 20_000
_SHRINKING_EPISODES = 300
_TRIES, _RETRIES, _LEAST_RECURRENCE = 8, 3, 0.5
_MOST_REJECTED = 2
# Far less than any region worth a rule, and enough to change a chaotic episode.
_JITTER = 1e-7
_PATH_STOPS, _NEAREST_CAUSES = 7, 3
_JUST_OUTSIDE = 0.02
_FEW_CONDITIONS, _COMMON_RATE = 3, 0.01


@dataclass(eq=False)
class _Shrunk:
    row: int
    failure: Failure
    point: Array
    env_seed: int
    sides: Array
    region: Region | None = None
    """Once its recurrence is known."""
    compared: list["Cause"] = field(default_factory=list)
    may_lead: bool = True

    @property
    def needs(self) -> Array:
        return np.asarray(self.sides != 0)


@dataclass(eq=False)
class Cause:
    region: Region
    crashes: list[_Shrunk]
    """Those that were shrunk to it. Others are its own by lying in the region's box."""

    @property
    def first(self) -> _Shrunk:
        return self.crashes[0]

    @property
    def cases(self) -> Cases:
        """The shrunk cases, with the rows of their crashes as ids."""
        return Cases(
            ids=np.array([own.row for own in self.crashes]),
            inputs=np.array([own.point for own in self.crashes]),
            env_seeds=np.array([own.env_seed for own in self.crashes]),
        )

    @property
    def limited(self) -> Array:
        """Marks the coordinates that its box has a condition on."""
        return np.isin(np.arange(len(self.first.point)), list(self.region.box.conditions))


class CauseSearch:
    """Its attributes are valid whenever it waits for episodes, so it can be left at any time."""

    def __init__(
        self, crashes: StoredCrashes, variation: Variation, base: Judged, patience: int
    ) -> None:
        """`patience` is the number of episodes that it spends without progress."""
        self.causes: list[Cause] = []
        self.shrunk = np.zeros(len(crashes), dtype=bool)
        self.is_capped = False
        self._crashes, self._variation, self._base = crashes, variation, base
        self._patience = patience
        self._filed = {
            kind: crashes.failures.filed_under(kind) for kind in crashes.failures.filed()
        }
        self._pending: list[_Shrunk] = []
        self._rejected = Counter[Failure]()

    def run(self, spent: Callable[[], int]) -> Search[None]:
        size, idle_rounds, last_progress = _FIRST_ROUND, 0, spent()
        while picks := self._picks(size):
            before = self._progress()
            shrunk = yield from together(self._shrink(*pick) for pick in picks)
            self.shrunk[[row for row, _ in picks]] = True
            self._pending += filter(None, shrunk)
            yield from self._settle()
            idle_rounds += 1
            if before != self._progress():
                idle_rounds, last_progress = 0, spent()
            else:
                size = min(2 * size, _LARGEST_ROUND)
            is_idle = idle_rounds >= _LEAST_IDLE_ROUNDS and spent() - last_progress > self._patience
            if is_idle or self.is_capped:
                return

    def _progress(self) -> list[tuple[Box, int]]:
        """Crashes that join a noisy cause are none, since the edge of one has no end of them."""
        return [
            (own.region.box, 0 if own.region.noisy else len(own.crashes)) for own in self.causes
        ]

    def _of(self, failure: Failure) -> list[Cause]:
        return [cause for cause in self.causes if cause.region.failure == failure]

    def _covered(self, failure: Failure, inputs: Array) -> Array:
        return in_any((cause.region.box for cause in self._of(failure)), inputs)

    def _picks(self, size: int) -> list[tuple[int, Failure]]:
        """Gives each failure an equal share, however many crashes it has."""
        open_rows = {}
        for failure, filed in self._filed.items():
            rows = np.flatnonzero(filed & ~self.shrunk)
            if len(rows := rows[~self._covered(failure, self._crashes.cases.inputs[rows])]):
                open_rows[failure] = rows
        return [
            (row, failure)
            for failure, rows in open_rows.items()
            for row in self._diverse(failure, rows, max(3, size // len(open_rows)))
        ]

    def _diverse(self, failure: Failure, rows: Array, count: int) -> list[int]:
        """Takes turns between the input and the result farthest from all that is known."""
        crashes, own = self._crashes, self._variation
        rows = rows[sample_rows(crashes.cases.ids[rows], _MOST_CANDIDATES)]
        done = np.flatnonzero(self.shrunk & self._filed[failure])
        both = np.append(rows, done)
        results = np.nan_to_num(np.column_stack([crashes.steps, crashes.returns])[both])
        views = [crashes.cases.inputs[both] / own.scale, minmax_scale(results)]
        gaps = np.full((len(views), len(rows)), np.inf)
        for gap, view in zip(gaps, views, strict=True):
            if len(done):
                gap[:] = pairwise_distances_argmin_min(view[: len(rows)], view[len(rows) :])[1]
        inputs = crashes.cases.inputs[rows]
        for cause in self._of(failure):
            box = cause.region.box
            gap = np.linalg.norm((box.nearest(inputs) - inputs) / own.scale, axis=1)
            for column in set(box.conditions) - set(box.intervals):
                gap += ~box.conditions[column].holds(inputs, own.space)
            gaps[0] = np.minimum(gaps[0], gap)
        picked = []
        for turn in range(min(count, len(rows))):
            picked.append(best := int(gaps[int(turn % 4 == 3)].argmax()))
            for gap, view in zip(gaps, views, strict=True):
                gap[:] = np.minimum(gap, np.linalg.norm(view[: len(rows)] - view[best], axis=1))
            gaps[:, best] = -1
        return list(rows[picked].tolist())

    def _shrink(self, row: int, failure: Failure) -> Search[_Shrunk | None]:
        """Returns None for a crash that does not recur."""
        case = self._crashes.cases[row : row + 1]
        if not (yield case).show(failure)[0]:
            return None
        env_seed, own = int(case.env_seeds[0]), self._variation
        shrinker = shrinking.Shrinker(own.space, case, own.nominal, failure, _SHRINKING_EPISODES)
        yield from shrinker.reset()
        return _Shrunk(row, failure, shrinker.best, env_seed, own.sides(shrinker.best))

    def _settle(self) -> Search[None]:
        """Gives the shrunk crashes to the known causes, and makes new causes of the rest."""
        while True:
            found = yield from together(map(self._place, self._pending))
            self._pending = [
                own for own, done in zip(self._pending, found, strict=True) if not done
            ]
            if not (leaders := self._leaders()):
                return
            if not (leaders := leaders[: MOST_CAUSES - len(self.causes)]):
                self.is_capped = True
                return
            for cause in filter(None, (yield from together(map(self._measure, leaders)))):
                yield from self._add(cause)

    def _leaders(self) -> list[_Shrunk]:
        """The simplest crashes that recur, but one at a time of those that may share a cause."""
        ranked = []
        for own in (own for own in self._pending if own.may_lead):
            assert own.region
            doubtful = own.region.depends_on_circumstances
            if own.region.recurrence >= _LEAST_RECURRENCE and not (
                doubtful and self._rejected[own.failure] >= _MOST_REJECTED
            ):
                ranked.append((doubtful, own.needs.sum(), -own.region.recurrence, own.row, own))
        leaders: list[_Shrunk] = []
        for doubtful, *_, own in sorted(ranked):
            rivals = [other for other in leaders if other.failure == own.failure]
            if not any(doubtful or _may_share(own, other) for other in rivals):
                leaders.append(own)
        return leaders

    def _measure(self, leader: _Shrunk) -> Search[Cause | None]:
        leader.may_lead, region = False, leader.region
        assert region
        yield from region.measure()
        known = [cause.region.box for cause in self._of(leader.failure)]
        is_likely = region.box.conditions and not self._is_chance(region)
        if is_likely and (yield from region.is_isolated(known)):
            return Cause(region, [leader])
        self._rejected[leader.failure] += 1
        return None

    def _is_chance(self, region: Region) -> bool:
        """Where random cases often crash, a combination that none of them meets is chance."""
        base, failure = self._base, region.failure
        unexplained = base.failures.show(failure) & ~self._covered(failure, base.inputs)
        is_frail = region.noisy or region.depends_on_circumstances
        return bool(
            len(region.box.conditions) > (1 if is_frail else _FEW_CONDITIONS)
            and unexplained.mean() >= _COMMON_RATE
            and not region.box.holds(base.inputs[unexplained]).any()
        )

    def _add(self, cause: Cause) -> Search[None]:
        older = self._of(cause.region.failure)
        if any(own.region.box.holds(cause.region.centre[None])[0] for own in older):
            return
        self.causes.append(cause)
        # A combination that was met first may be only the edge of this simpler cause.
        wider = [own for own in older if (own.limited >= cause.limited).all()]
        shares = yield from together(self._path(own.first, cause) for own in wider)
        for own, share in zip(wider, shares, strict=True):
            if _is_connected(share, own.region.noisy or cause.region.noisy) and _may_join(
                own.first, cause
            ):
                self.causes.remove(own)
                cause.crashes += own.crashes

    def _place(self, crash: _Shrunk) -> Search[bool]:
        """Returns whether the crash belongs to a known cause."""
        causes = self._of(crash.failure)
        for cause in (own for own in causes if own.region.box.holds(crash.point[None])[0]):
            cause.crashes.append(crash)
            return True
        near = [own for own in causes if own not in crash.compared and _may_join(crash, own)]
        near.sort(key=lambda own: self._distance(crash, own))
        near = near[:_NEAREST_CAUSES]
        crash.compared += near
        shares = yield from together(self._path(crash, cause) for cause in near)
        ranked = sorted(zip(shares, near, strict=True), key=lambda pair: -pair[0])
        if not (crash.region or any(_is_connected(s, own.region.noisy) for s, own in ranked)):
            crash.region = yield from self._region(crash)
        for share, cause in ranked:
            noisy = cause.region.noisy or bool(crash.region and crash.region.noisy)
            if _is_connected(share, noisy):
                cause.crashes.append(crash)
                grown = cause.region.box.including(crash.point)
                if not (noisy or (crash.needs > cause.limited).any()) and grown.conditions:
                    cause.region.box = grown
                return True
        return False

    def _distance(self, crash: _Shrunk, cause: Cause) -> float:
        offsets = (crash.point - cause.region.centre) / self._variation.scale
        return float(np.linalg.norm(offsets[crash.needs | cause.limited]))

    def _path(self, crash: _Shrunk, cause: Cause) -> Search[float]:
        """Returns the failure's rate on the straight way from a crash to a cause's centre."""
        own, case = self._variation, Cases.of(crash.point[None], crash.env_seed)
        start = crash.point
        if (extra := crash.needs > cause.limited).any() and not cause.region.noisy:
            # From deep inside another region, the way could pass through their overlap.
            shrinker = shrinking.Shrinker(own.space, case, own.nominal, crash.failure, _TRIES**2)
            yield from shrinker.slide(np.flatnonzero(extra)[:_FEW_CONDITIONS], rounds=1)
            start = shrinker.best
        end = np.where(cause.region.redrawn, start, cause.region.centre)
        # Both sides of nominal may fail, with only a narrow stretch between them that passes.
        crossing = (crash.sides * own.sides(end) < 0) & ~own.categorical
        shares = np.linspace(0, 1, _PATH_STOPS + 2)[1:-1]
        shares = np.append(shares, (own.nominal - start)[crossing] / (end - start)[crossing])
        # If the regions are separate, the gap begins right outside the box.
        moved = cause.region.box.nearest(start) - start
        if (outside := moved * (end - start) > 0).any() and not cause.region.noisy:
            entry = np.max(moved[outside] / (end - start)[outside])
            shares = np.append(shares, np.clip(entry - _JUST_OUTSIDE * (1 - entry), 0, 1))
        inputs = start + np.outer(shares, end - start)
        # Labels change one after the other, so that their mixtures are tried too.
        changing = np.flatnonzero(own.categorical & (start != end))
        turns = np.linspace(0, 1, len(changing) + 2)[1:-1]
        inputs[:, changing] = np.where(shares[:, None] < turns, start[changing], end[changing])
        failures = yield Cases.of(own.allowed(inputs), crash.env_seed)
        return float(failures.show(crash.failure).mean())

    def _region(self, crash: _Shrunk) -> Search[Region]:
        """Looks for a case like the crash that also fails with other seeds and circumstances."""
        own, centre = self._variation, crash.point
        # A crash that needs nothing else can only be explained by its circumstances.
        redrawn = own.circumstances if crash.needs.any() else own.seeds
        rate = yield from self._recurrence(crash, centre, redrawn)
        strongest = own.strongest(centre)
        if rate < 1 and (strongest != centre).any():
            # Near a limit, the seed and the circumstances decide; far beyond it they may not.
            way = own.allowed(np.linspace(centre, strongest, _RETRIES + 1)[1:])
            if (yield Cases.of(way, crash.env_seed)).show(crash.failure).mean() > 0.5:
                further = yield from self._recurrence(crash, strongest, redrawn)
                rate, centre = (further, strongest) if further > rate else (rate, centre)
        if rate < _LEAST_RECURRENCE and (redrawn != own.seeds).any():
            redrawn, centre = own.seeds, crash.point
            rate = yield from self._recurrence(crash, centre, redrawn)
        return Region(
            variation=own, failure=crash.failure, centre=centre, redrawn=redrawn, recurrence=rate
        )

    def _recurrence(self, crash: _Shrunk, point: Array, redrawn: Array) -> Search[float]:
        own = self._variation
        jitter = own.rng.normal(0, _JITTER, (_TRIES, own.space.dim)) * own.scale * crash.needs
        failures = yield own.redrawn(own.allowed(point + jitter), redrawn)
        return float(failures.show(crash.failure).mean())


def _may_share(first: _Shrunk, second: _Shrunk) -> bool:
    return bool((first.sides * second.sides > 0).any() or not second.needs.any())


def _may_join(crash: _Shrunk, cause: Cause) -> bool:
    if cause.region.noisy:
        sides = cause.first.sides * cause.limited
        return bool((crash.sides * sides > 0).any() or not (sides.any() or crash.needs.any()))
    return bool((crash.needs & cause.limited).any() or not crash.needs.any())


def _is_connected(share: float, noisy: bool) -> bool:
    return share >= (0.5 if noisy else 1)
