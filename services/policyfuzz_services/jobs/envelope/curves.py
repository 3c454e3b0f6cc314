"""Tests the rays in rounds, and gives each its curve and its limit."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.jobs.envelope.claim import Claim, budget_for
from policyfuzz_services.jobs.envelope.models import CurvePoint, Side
from policyfuzz_services.jobs.envelope.placement import (
    CONFIDENCE,
    Curve,
    Planner,
    doubt,
    fair_allowance,
    fit_curve,
    search_places,
)
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.scores import ScoredCases, reported_value

_NOMINAL_SHARE, _SURVEY_SHARE = 0.03, 0.07
_ROUNDS, _PASSES_BEYOND = 14, 4
# With the step before it, such a stretch is a window of a tenth of a side.
_USUAL_STRETCH = 0.078


def usual_tests(tolerate: float) -> float:
    """Returns the tests for each ray with which the curves see windows of a tenth of a side."""
    return budget_for(_USUAL_STRETCH, tolerate) / (1 - _NOMINAL_SHARE - _SURVEY_SHARE)


class RayTests:
    """The tests of one ray: all of them for its curve, and those that count for its claim."""

    def __init__(self, ray: Ray, claim: Claim, checks: int, counts_repeats: bool) -> None:
        self.ray, self.claim, size = ray, claim, len(ray.values)
        self.tests, self.failures = np.zeros((2, size), dtype=int)
        self.counted, self.counted_failures, self.repeats = np.zeros((3, size), dtype=int)
        self.broken = np.zeros((size, checks), dtype=int)
        self.shown = self.shown_with_repeats = -1
        """The last point up to which the claim has been shown, and that if repeats counted."""
        self.episodes = HashSet()
        self._counted_episodes = HashSet()
        # A single value has no neighbours to vary among, so its repeats are all there is to test.
        self._counts_repeats = ray.is_single_value | counts_repeats

    def add(self, points: Array, observed: ScoredCases, target: int) -> None:
        """Records complete episodes. Those up to `target`, which was chosen before, count."""
        np.add.at(self.tests, points, 1)
        np.add.at(self.failures, points, observed.failed)
        np.add.at(self.broken, points, observed.broken)
        self.episodes.add(observed.episode_hashes)
        within = points <= max(target, 0)
        points, observed = points[within], observed[within]
        is_new = self._counted_episodes.add(observed.episode_hashes)
        # To drop a failure that repeats would lower the rate.
        counts = is_new | observed.failed | self._counts_repeats[points]
        np.add.at(self.counted, points, counts)
        np.add.at(self.counted_failures, points, observed.failed)
        np.add.at(self.repeats, points, ~counts)
        self.shown = max(self.shown, self.claim.farthest(self.counted, self.counted_failures))
        with_repeats = self.claim.farthest(self.counted + self.repeats, self.counted_failures)
        self.shown_with_repeats = max(self.shown_with_repeats, with_repeats)

    def planner(self, curve: Curve) -> Planner:
        rates = np.zeros((len(self.tests), 1))
        if self.failures.any():
            rates = curve.likely_rates[: curve.farthest(0.5) + 1]
        # One failure that counts costs many passes, and a cliff may begin within a point's step. So
        # a target needs passes beyond it; a few, once the ray has failed, since one may be luck.
        passes = (self.tests - self.failures) * (self.tests > 2 * self.failures)
        beyond = np.cumsum(passes[::-1])[::-1] - passes * ~self.ray.is_single_value
        rates = rates[: np.sum(beyond >= (_PASSES_BEYOND if self.failures.any() else 1))]
        return Planner(self.claim, self.counted + self.repeats, self.counted_failures, rates)


class Curves:
    def __init__(
        self, sweep: Sweep, names: list[str], tolerate: float, budget: int, counts_repeats: bool
    ) -> None:
        """`counts_repeats` lets identical episodes count as often as they occur."""
        self._sweep, self._names, self._tolerate, self._budget = sweep, names, tolerate, budget
        per_ray = (1 - _NOMINAL_SHARE - _SURVEY_SHARE) * budget / len(sweep.rays)
        self.each = [
            RayTests(
                ray, Claim.within(per_ray, len(ray.values), tolerate), len(names), counts_repeats
            )
            for ray in sweep.rays
        ]

    @property
    def nominal(self) -> Share:
        return Share(count=self.each[0].failures[0], of=self.each[0].tests[0])

    def measure(self) -> None:
        budget, end = self._budget, self._sweep.tests + self._budget
        per_ray = max(2, int(_SURVEY_SHARE * budget / len(self.each)))
        # From the end inward, so that the end is always among them.
        shares = 1 - np.arange(per_ray) / per_ray
        survey = [np.ceil(shares * (len(own.tests) - 1)).astype(int) for own in self.each]
        survey[0] = np.append(survey[0], np.zeros(max(1, int(_NOMINAL_SHARE * budget)), dtype=int))
        self._test(survey, [-1] * len(survey))
        for done in range(_ROUNDS):
            left = end - self._sweep.tests
            if count := left // (_ROUNDS - done):
                self._round(count, left, is_first=not done)

    def curve(self, own: RayTests) -> Curve:
        return fit_curve(own.tests, own.failures, self._tolerate)

    def side(self, own: RayTests) -> Side:
        curve, ray = self.curve(own), own.ray
        values = [reported_value(ray.coordinate, value) for value in ray.values]
        estimate, possible = map(curve.farthest, (0.5, 1 - CONFIDENCE))
        # The model may only draw a limit in, as for a window that is too narrow for the claim.
        limit = min(own.shown, estimate)
        near = own.broken[max(estimate, 0) : possible + 2].sum(axis=0)
        points = zip(values, own.tests, own.failures, curve.rates, strict=True)
        return Side(
            end=values[-1],
            limit=values[limit] if limit >= 0 else None,
            window=ray.width(own.claim.narrow.points, limit),
            stretch=ray.width(own.claim.wide.points, limit),
            estimate=values[estimate] if estimate >= 0 else None,
            exceeded_by=values[possible + 1] if possible + 1 < len(values) else None,
            beyond_range=limit == len(values) - 1,
            breaks=self._names[near.argmax()] if near.any() and limit < len(values) - 1 else "",
            curve=[
                CurvePoint(
                    value=value, tests=tests, failures=failures, low=low, rate=rate, high=high
                )
                for value, tests, failures, (low, rate, high) in points
            ],
        )

    def _round(self, count: int, left: int, is_first: bool) -> None:
        """Runs `count` of the tests that are `left`: those that the claims lack, and a search."""
        rng, curves = self._sweep.rng, [self.curve(own) for own in self.each]
        planners = [own.planner(curve) for own, curve in zip(self.each, curves, strict=True)]
        allowance = fair_allowance(np.array([planner.cost for planner in planners]), left)
        targets = [
            planner.target(allowance, own.shown_with_repeats)
            for planner, own in zip(planners, self.each, strict=True)
        ]
        plans = [each.places(target, rng) for each, target in zip(planners, targets, strict=True)]
        lacking, weights = np.array(list(map(len, plans))), np.array(list(map(doubt, curves)))
        # If not all claims can be shown, half of each would show nothing.
        order = np.argsort(lacking, kind="stable")
        lacking[order[np.cumsum(lacking[order]) > left]] = 0
        planned, has_failed = count, np.array([own.failures.any() for own in self.each])
        if is_first and has_failed.any():
            # The survey is too coarse to choose the targets of these rays by.
            lacking[has_failed], weights[~has_failed] = 0, 0
            planned = int(count * np.mean(~has_failed))
        taken = rng.multivariate_hypergeometric(lacking, min(planned, lacking.sum()))
        searched = rng.multinomial(count - taken.sum(), weights / weights.sum())
        parts = zip(plans, taken, curves, searched, strict=True)
        places = [np.append(plan[:m], search_places(curve, n, rng)) for plan, m, curve, n in parts]
        self._test(places, targets)

    def _test(self, places: list[Array], targets: list[int]) -> None:
        owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        pairs = list(zip(self.each, places, strict=True))
        columns = np.array([own.ray.column for own in self.each])[owners]
        values = np.concatenate([own.ray.draw(points, self._sweep.rng) for own, points in pairs])
        observed, points = self._sweep.test_at(columns[:, None], values[:, None]), np.hstack(places)
        for number, own in enumerate(self.each):
            # Nominal lies on every ray.
            rows = ((owners == number) | (points == 0)) & observed.complete
            own.add(points[rows], observed[rows], targets[number])
