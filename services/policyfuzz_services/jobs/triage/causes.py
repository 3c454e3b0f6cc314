"""Finds the causes of crashes: shrinks a few, measures their regions, and repeats on the rest.

1. Shrink a few crashes that lie far from all that is known. Every coordinate that one does not need
   goes back to nominal; times and commands keep their values. What is left of a sequence moves to
   its front.
2. Join it to a known cause if the straight way to that cause's centre fails too: all of it, or half
   where outcomes depend on the seed. So low and high friction are two causes.
3. Measure a new cause around a crash that recurs in half of eight tries with other seeds and
   circumstances, by moving each coordinate until the failure's rate halves.
4. Repeat on the crashes outside all bounds, until none is left or two rounds bring nothing new.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.preprocessing import minmax_scale

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage import episodes
from policyfuzz_services.jobs.triage.episodes import CheckedInputs, Failure, Search, StoredCrashes
from policyfuzz_services.jobs.triage.regions import Region
from policyfuzz_services.jobs.triage.rule_search import Box, in_any_box
from policyfuzz_services.jobs.triage.sampling import Variation
from policyfuzz_services.jobs.triage.shrinking import Shrinker
from policyfuzz_services.metrics.store.directory import sample_rows

MOST_CAUSES = 24
_FIRST_ROUND, _LARGEST_ROUND, _LEAST_IDLE_ROUNDS = 8, 32, 2
_MOST_CANDIDATES = 20_000
_SHRINKING_EPISODES = 300
_TRIES, _RETRIES, _LEAST_RECURRENCE = 8, 3, 0.5
_MOST_REJECTED = 2
# Far less than any region worth a rule, and enough to change a chaotic episode.
_JITTER = 1e-7
_PATH_POINTS, _NEAREST_CAUSES = 7, 3
_JUST_OUTSIDE = 0.02
_FEW_CONDITIONS, _COMMON_RATE = 3, 0.01


@dataclass(eq=False)
class _ShrunkCrash:
    """A stored crash whose input has been moved as near to nominal as still fails."""

    row: int
    """The crash's position among the stored crashes."""
    failure: Failure
    point: Array
    env_seed: int
    sides: Array
    """The side of nominal on which each coordinate lies: -1 below, 1 above, and 0 at nominal."""
    region: Region | None = None
    """The region that would be measured around it. It is set once its recurrence is known."""
    compared: list["Cause"] = field(default_factory=list)
    """The causes that it has been tested against."""
    is_measured: bool = False

    @property
    def needed(self) -> Array:
        """A mask of the coordinates that could not be put back at nominal."""
        return np.asarray(self.sides != 0)


@dataclass(eq=False)
class Cause:
    """A connected region of inputs that fail alike."""

    region: Region
    crashes: list[_ShrunkCrash]
    """The crashes that were shrunk into it. Others belong to it by lying in the region's box."""

    @property
    def first_crash(self) -> _ShrunkCrash:
        """The crash around which the region was measured."""
        return self.crashes[0]

    @property
    def shrunk_cases(self) -> Cases:
        """The cases that its crashes were shrunk to, with the rows of those crashes as ids."""
        return Cases(
            ids=np.array([crash.row for crash in self.crashes]),
            inputs=np.array([crash.point for crash in self.crashes]),
            env_seeds=np.array([crash.env_seed for crash in self.crashes]),
        )

    @property
    def limited(self) -> Array:
        """A mask of the coordinates that its box has a condition on."""
        return np.isin(np.arange(len(self.first_crash.point)), list(self.region.box.conditions))


class CauseSearch:
    """The search for the causes of stored crashes.

    The attributes are valid whenever `run` waits for episodes, so it can be abandoned at any time.

    Args:
        base: The agent's episodes on random cases.
        patience: How many episodes the search spends without progress before it ends.
    """

    def __init__(
        self, crashes: StoredCrashes, variation: Variation, base: CheckedInputs, patience: int
    ) -> None:
        self.causes: list[Cause] = []
        self.shrunk = np.zeros(len(crashes), dtype=bool)
        """A mask of the stored crashes that have been shrunk."""
        self.reached_limit = False
        """Whether the search ended because it had found `MOST_CAUSES`."""
        self._crashes, self._variation, self._base = crashes, variation, base
        self._patience = patience
        self._filed = {f: crashes.checks.is_filed_under(f) for f in crashes.checks.filed_failures()}
        self._pending: list[_ShrunkCrash] = []
        self._rejected = Counter[Failure]()

    def run(self, episodes_spent: Callable[[], int]) -> Search[None]:
        """Fills `causes`, in rounds of shrinking, until no crash or no progress is left."""
        size, idle_rounds, last_progress = _FIRST_ROUND, 0, episodes_spent()
        while picks := self._pick_crashes(size):
            before = self._progress_so_far()
            shrunk = yield from episodes.run_in_lockstep(self._shrink(*pick) for pick in picks)
            self.shrunk[[row for row, _ in picks]] = True
            self._pending += filter(None, shrunk)
            yield from self._assign_pending_crashes()
            if before != self._progress_so_far():
                idle_rounds, last_progress = 0, episodes_spent()
            else:
                idle_rounds, size = idle_rounds + 1, min(2 * size, _LARGEST_ROUND)
            is_out_of_patience = episodes_spent() - last_progress > self._patience
            if self.reached_limit or (idle_rounds >= _LEAST_IDLE_ROUNDS and is_out_of_patience):
                return

    def _progress_so_far(self) -> list[tuple[Box, int]]:
        """Returns each cause's box and number of crashes. A round that changes none was idle."""
        # The edge of a noisy cause has no end of crashes, so those that join it are no progress.
        return [
            (cause.region.box, 0 if cause.region.noisy else len(cause.crashes))
            for cause in self.causes
        ]

    def _causes_of(self, failure: Failure) -> list[Cause]:
        """Returns the causes of one failure that have been found so far."""
        return [cause for cause in self.causes if cause.region.failure == failure]

    def _is_explained(self, failure: Failure, inputs: Array) -> Array:
        """Returns a mask of the inputs that lie in the box of a known cause of this failure."""
        return in_any_box((cause.region.box for cause in self._causes_of(failure)), inputs)

    def _pick_crashes(self, size: int) -> list[tuple[int, Failure]]:
        """Returns about `size` unexplained crashes to shrink next, split evenly among failures."""
        open_rows = {}
        for failure, filed in self._filed.items():
            rows = np.flatnonzero(filed & ~self.shrunk)
            if len(rows := rows[~self._is_explained(failure, self._crashes.cases.inputs[rows])]):
                open_rows[failure] = rows
        return [
            (row, failure)
            for failure, rows in open_rows.items()
            for row in self._pick_most_novel(failure, rows, max(3, size // len(open_rows)))
        ]

    def _pick_most_novel(self, failure: Failure, rows: Array, count: int) -> list[int]:
        """Returns the `count` rows farthest from the known causes, shrunk crashes and each other.

        Three picks in four go by the input, and the fourth by the episode's length and return.
        """
        crashes, variation = self._crashes, self._variation
        rows = rows[sample_rows(crashes.cases.ids[rows], _MOST_CANDIDATES)]
        shrunk_rows = np.flatnonzero(self.shrunk & self._filed[failure])
        both = np.append(rows, shrunk_rows)
        results = np.nan_to_num(np.column_stack([crashes.steps, crashes.returns])[both])
        views = [crashes.cases.inputs[both] / variation.scale, minmax_scale(results)]
        gaps = np.full((len(views), len(rows)), np.inf)
        if len(shrunk_rows):
            for gap, view in zip(gaps, views, strict=True):
                gap[:] = pairwise_distances_argmin_min(view[: len(rows)], view[len(rows) :])[1]
        inputs = crashes.cases.inputs[rows]
        for cause in self._causes_of(failure):
            box = cause.region.box
            gap = np.linalg.norm((box.clip(inputs) - inputs) / variation.scale, axis=1)
            for column in set(box.conditions) - set(box.intervals):
                gap += ~box.conditions[column].holds(inputs, variation.space)
            gaps[0] = np.minimum(gaps[0], gap)
        picked = []
        for turn in range(min(count, len(rows))):
            picked.append(best := int(gaps[int(turn % 4 == 3)].argmax()))
            for gap, view in zip(gaps, views, strict=True):
                gap[:] = np.minimum(gap, np.linalg.norm(view[: len(rows)] - view[best], axis=1))
            gaps[:, best] = -1
        return list(rows[picked].tolist())

    def _shrink(self, row: int, failure: Failure) -> Search[_ShrunkCrash | None]:
        """Returns a stored crash with its needless coordinates reset; None if it does not recur."""
        case, variation = self._crashes.cases[row : row + 1], self._variation
        if not (yield case).has_failure(failure)[0]:
            return None
        shrinker = Shrinker(variation.space, case, variation.nominal, failure, _SHRINKING_EPISODES)
        yield from shrinker.reset_coordinates()
        yield from shrinker.renumber_events()
        point = shrinker.best
        return _ShrunkCrash(row, failure, point, int(case.env_seeds[0]), variation.sides(point))

    def _assign_pending_crashes(self) -> Search[None]:
        """Gives the shrunk crashes to the known causes, and makes new causes of the others."""
        while True:
            joined = yield from episodes.run_in_lockstep(map(self._join_known_cause, self._pending))
            self._pending = list(itertools.compress(self._pending, np.logical_not(joined)))
            if not (candidates := self._crashes_to_measure()):
                return
            if not (candidates := candidates[: MOST_CAUSES - len(self.causes)]):
                self.reached_limit = True
                return
            causes = yield from episodes.run_in_lockstep(map(self._measure_cause, candidates))
            for cause in filter(None, causes):
                yield from self._add_cause(cause)

    def _crashes_to_measure(self) -> list[_ShrunkCrash]:
        """Returns the simplest pending crashes that recur, but no two that may share a cause."""
        ranked = []
        for crash in self._pending:
            if crash.is_measured:
                continue
            assert crash.region
            recurrence, doubtful = crash.region.recurrence, crash.region.depends_on_circumstances
            is_hopeless = doubtful and self._rejected[crash.failure] >= _MOST_REJECTED
            if recurrence >= _LEAST_RECURRENCE and not is_hopeless:
                ranked.append((doubtful, crash.needed.sum(), -recurrence, crash.row, crash))
        chosen: list[_ShrunkCrash] = []
        for doubtful, *_, crash in sorted(ranked):
            rivals = [other for other in chosen if other.failure == crash.failure]
            if not any(doubtful or _may_share_cause(crash, other) for other in rivals):
                chosen.append(crash)
        return chosen

    def _measure_cause(self, crash: _ShrunkCrash) -> Search[Cause | None]:
        """Returns the cause whose region lies around a crash; None if it looks like chance."""
        crash.is_measured, region = True, crash.region
        assert region
        yield from region.measure()
        known = [cause.region.box for cause in self._causes_of(crash.failure)]
        is_likely = region.box.conditions and not self._is_chance(region)
        if is_likely and (yield from region.is_isolated(known)):
            return Cause(region, [crash])
        self._rejected[crash.failure] += 1
        return None

    def _is_chance(self, region: Region) -> bool:
        """Returns whether a region has many conditions and holds none of many random crashes."""
        base, failure = self._base, region.failure
        unexplained = base.checks.has_failure(failure) & ~self._is_explained(failure, base.inputs)
        is_frail = region.noisy or region.depends_on_circumstances
        return bool(
            len(region.box.conditions) > (1 if is_frail else _FEW_CONDITIONS)
            and unexplained.mean() >= _COMMON_RATE
            and not region.box.contains(base.inputs[unexplained]).any()
        )

    def _add_cause(self, cause: Cause) -> Search[None]:
        """Adds a cause unless a known one contains it, and absorbs connected stricter causes."""
        older = self._causes_of(cause.region.failure)
        if any(other.region.box.contains(cause.region.centre[None])[0] for other in older):
            return
        self.causes.append(cause)
        # A combination that was met first may be only the edge of this simpler cause.
        stricter = [other for other in older if (other.limited >= cause.limited).all()]
        paths = (self._rate_on_path(other.first_crash, cause) for other in stricter)
        rates = yield from episodes.run_in_lockstep(paths)
        for other, rate in zip(stricter, rates, strict=True):
            noisy = other.region.noisy or cause.region.noisy
            if _is_connected(rate, noisy) and _may_join(other.first_crash, cause):
                self.causes.remove(other)
                cause.crashes += other.crashes

    def _join_known_cause(self, crash: _ShrunkCrash) -> Search[bool]:
        """Adds a crash to the known cause that it lies in or next to; returns whether one does."""
        causes = self._causes_of(crash.failure)
        for cause in causes:
            if cause.region.box.contains(crash.point[None])[0]:
                cause.crashes.append(crash)
                return True
        near = [c for c in causes if c not in crash.compared and _may_join(crash, c)]
        near.sort(key=lambda cause: self._distance(crash, cause))
        near = near[:_NEAREST_CAUSES]
        crash.compared += near
        rates = yield from episodes.run_in_lockstep(self._rate_on_path(crash, c) for c in near)
        ranked = sorted(zip(rates, near, strict=True), key=lambda pair: -pair[0])
        if not (crash.region or any(_is_connected(rate, c.region.noisy) for rate, c in ranked)):
            crash.region = yield from self._start_region(crash)
        for rate, cause in ranked:
            noisy = cause.region.noisy or bool(crash.region and crash.region.noisy)
            if _is_connected(rate, noisy):
                cause.crashes.append(crash)
                grown = cause.region.box.extend_to(crash.point)
                if not (noisy or (crash.needed > cause.limited).any()) and grown.conditions:
                    cause.region.box = grown
                return True
        return False

    def _distance(self, crash: _ShrunkCrash, cause: Cause) -> float:
        """Returns how far a crash is from a cause's centre, in the coordinates that either uses."""
        offsets = (crash.point - cause.region.centre) / self._variation.scale
        return float(np.linalg.norm(offsets[crash.needed | cause.limited]))

    def _rate_on_path(self, crash: _ShrunkCrash, cause: Cause) -> Search[float]:
        """Returns the failure's rate on the straight way from a crash to a cause's centre."""
        variation, start = self._variation, crash.point
        if (extra := crash.needed > cause.limited).any() and not cause.region.noisy:
            # From deep inside another region, the way could pass through their overlap.
            case = Cases.of(crash.point[None], crash.env_seed)
            shrinker = Shrinker(variation.space, case, variation.nominal, crash.failure, _TRIES**2)
            yield from shrinker.slide_coordinates(np.flatnonzero(extra)[:_FEW_CONDITIONS], rounds=1)
            start = shrinker.best
        end = np.where(cause.region.redrawn, start, cause.region.centre)
        # Both sides of nominal may fail, with only a narrow stretch between them that passes.
        crossing = (crash.sides * variation.sides(end) < 0) & ~variation.categorical
        shares = np.linspace(0, 1, _PATH_POINTS + 2)[1:-1]
        shares = np.append(shares, (variation.nominal - start)[crossing] / (end - start)[crossing])
        # If the regions are separate, the gap begins right outside the box.
        moved = cause.region.box.clip(start) - start
        if (outside := moved * (end - start) > 0).any() and not cause.region.noisy:
            entry = np.max(moved[outside] / (end - start)[outside])
            shares = np.append(shares, np.clip(entry - _JUST_OUTSIDE * (1 - entry), 0, 1))
        inputs = start + np.outer(shares, end - start)
        # Labels change one after the other, so that their mixtures are tried too.
        changing = np.flatnonzero(variation.categorical & (start != end))
        turns = np.linspace(0, 1, len(changing) + 2)[1:-1]
        inputs[:, changing] = np.where(shares[:, None] < turns, start[changing], end[changing])
        checks = yield Cases.of(variation.clip(inputs), crash.env_seed)
        return float(checks.has_failure(crash.failure).mean())

    def _start_region(self, crash: _ShrunkCrash) -> Search[Region]:
        """Returns an unmeasured region, centred where the crash recurs best under other seeds."""
        variation, centre = self._variation, crash.point
        # A crash that needs nothing else can only be explained by its circumstances.
        incidental = variation.circumstances & ~variation.columns.defining(centre)
        redrawn = incidental if crash.needed.any() else variation.seeds
        rate = yield from self._recurrence(crash, centre, redrawn)
        strongest = variation.strengthen(centre)
        if rate < 1 and (strongest != centre).any():
            # Near a limit, the seed and the circumstances decide; far beyond it they may not.
            way = variation.clip(np.linspace(centre, strongest, _RETRIES + 1)[1:])
            if (yield Cases.of(way, crash.env_seed)).has_failure(crash.failure).mean() > 0.5:
                strongest_rate = yield from self._recurrence(crash, strongest, redrawn)
                if strongest_rate > rate:
                    rate, centre = strongest_rate, strongest
        if rate < _LEAST_RECURRENCE and (redrawn != variation.seeds).any():
            redrawn, centre = variation.seeds, crash.point
            rate = yield from self._recurrence(crash, centre, redrawn)
        return Region(variation, crash.failure, centre, redrawn, recurrence=rate)

    def _recurrence(self, crash: _ShrunkCrash, point: Array, redrawn: Array) -> Search[float]:
        """Returns the failure's rate at a point, with new seeds and `redrawn` coordinates."""
        variation = self._variation
        noise = variation.rng.normal(0, _JITTER, (_TRIES, variation.space.dim))
        inputs = variation.clip(point + noise * variation.scale * crash.needed)
        checks = yield variation.redraw(inputs, redrawn)
        return float(checks.has_failure(crash.failure).mean())


def _may_share_cause(first: _ShrunkCrash, second: _ShrunkCrash) -> bool:
    """Returns whether two crashes move some coordinate the same way, or the second moves none."""
    return bool((first.sides * second.sides > 0).any() or not second.needed.any())


def _may_join(crash: _ShrunkCrash, cause: Cause) -> bool:
    """Returns whether a crash and a cause involve a common coordinate, or the crash none at all."""
    if cause.region.noisy:
        sides = cause.first_crash.sides * cause.limited
        return bool((crash.sides * sides > 0).any() or not (sides.any() or crash.needed.any()))
    return bool((crash.needed & cause.limited).any() or not crash.needed.any())


def _is_connected(rate_on_path: float, noisy: bool) -> bool:
    """Returns whether the way between two crashes fails often enough to make them one cause."""
    return rate_on_path >= (0.5 if noisy else 1)
