"""Tests each ray (one side of a coordinate) in rounds, and finds its failure curve and limit."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.jobs.envelope import placement
from policyfuzz_services.jobs.envelope.claim import Claim, tests_for_window
from policyfuzz_services.jobs.envelope.models import CurvePoint, Side
from policyfuzz_services.jobs.envelope.placement import Curve, Planner
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.scores import ScoredCases, reported_value

_NOMINAL_SHARE, _SURVEY_SHARE = 0.03, 0.07
_ROUNDS, _PASSES_BEYOND = 14, 4
# With the step before it, such a stretch is a window of a tenth of a side.
_USUAL_STRETCH = 0.078


def usual_tests_per_ray(tolerate: float) -> float:
    """Returns the tests that a ray needs to detect a failing window a tenth as wide as the ray."""
    return tests_for_window(_USUAL_STRETCH, tolerate) / (1 - _NOMINAL_SHARE - _SURVEY_SHARE)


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

    def add(self, points: Array, scored: ScoredCases, target: int) -> None:
        """Records complete episodes at points of the ray.

        Only those up to `target`, which was chosen before they ran, count for the claim.
        """
        np.add.at(self.tests, points, 1)
        np.add.at(self.failures, points, scored.failed)
        np.add.at(self.broken, points, scored.broken)
        self.episodes.add(scored.episode_hashes)
        within = points <= max(target, 0)
        points, scored = points[within], scored[within]
        is_new = self._counted_episodes.add(scored.episode_hashes)
        # To drop a failure that repeats would lower the rate.
        counts = is_new | scored.failed | self._counts_repeats[points]
        np.add.at(self.counted, points, counts)
        np.add.at(self.counted_failures, points, scored.failed)
        np.add.at(self.repeats, points, ~counts)
        shown, with_repeats = (
            self.claim.last_shown_point(tests, self.counted_failures)
            for tests in (self.counted, self.counted + self.repeats)
        )
        self.shown = max(self.shown, shown)
        self.shown_with_repeats = max(self.shown_with_repeats, with_repeats)

    def planner(self, curve: Curve) -> Planner:
        """Returns a planner of the ray's next tests, toward targets that the curve allows."""
        rates = np.zeros((len(self.tests), 1))
        if self.failures.any():
            rates = curve.likely_rates[: curve.last_tolerable_point(0.5) + 1]
        # One failure that counts costs many passes, and a cliff may begin within a point's step. So
        # a target needs passes beyond it; a few, once the ray has failed, since one may be luck.
        passes = (self.tests - self.failures) * (self.tests > 2 * self.failures)
        beyond = np.cumsum(passes[::-1])[::-1] - passes * ~self.ray.is_single_value
        rates = rates[: np.sum(beyond >= (_PASSES_BEYOND if self.failures.any() else 1))]
        return Planner(self.claim, self.counted + self.repeats, self.counted_failures, rates)


class Curves:
    """Measures the failure curve and the limit of a sweep's chosen rays, within one budget.

    `checks` names the crash rule and the requirements. With `counts_repeats`,
    identical episodes count as often as they occur.
    """

    def __init__(
        self, sweep: Sweep, checks: list[str], tolerate: float, budget: int, counts_repeats: bool
    ) -> None:
        """Gives each ray the most precise claim that its share of the budget can test."""
        self._sweep, self._checks, self._tolerate, self._budget = sweep, checks, tolerate, budget
        per_ray = (1 - _NOMINAL_SHARE - _SURVEY_SHARE) * budget / len(sweep.chosen)
        self.rays: list[RayTests] = []
        for ray in sweep.chosen:
            claim = Claim.for_budget(per_ray, len(ray.values), tolerate)
            self.rays.append(RayTests(ray, claim, len(checks), counts_repeats))

    @property
    def nominal(self) -> Share:
        """The failures among the tests with every coordinate at nominal."""
        return Share(count=self.rays[0].failures[0], of=self.rays[0].tests[0])

    def measure(self) -> None:
        """Spends the budget on a coarse survey of every ray, then on rounds of planned tests."""
        budget, end = self._budget, self._sweep.tests + self._budget
        per_ray = max(2, int(_SURVEY_SHARE * budget / len(self.rays)))
        # From the end inward, so that the end is always among them.
        shares = 1 - np.arange(per_ray) / per_ray
        survey = [np.ceil(shares * (len(tested.tests) - 1)).astype(int) for tested in self.rays]
        survey[0] = np.append(survey[0], np.zeros(max(1, int(_NOMINAL_SHARE * budget)), dtype=int))
        self._test_points(survey, [-1] * len(survey))
        for number in range(_ROUNDS):
            remaining = end - self._sweep.tests
            if count := remaining // (_ROUNDS - number):
                self._run_round(count, remaining, is_first=not number)

    def fit(self, tested: RayTests) -> Curve:
        """Returns the failure curve that a ray's tests so far give."""
        return placement.fit_curve(tested.tests, tested.failures, self._tolerate)

    def side(self, tested: RayTests) -> Side:
        """Returns a ray's limit and curve as the result reports them."""
        curve, ray = self.fit(tested), tested.ray
        values = [reported_value(ray.coordinate, value) for value in ray.values]
        estimate, possible = map(curve.last_tolerable_point, (0.5, 1 - placement.CONFIDENCE))
        # The model may only draw a limit in, as for a window that is too narrow for the claim.
        limit = min(tested.shown, estimate)
        near = tested.broken[max(estimate, 0) : possible + 2].sum(axis=0)
        points = zip(values, tested.tests, tested.failures, curve.rates, strict=True)
        return Side(
            end=values[-1],
            limit=values[limit] if limit >= 0 else None,
            window=ray.window_width(tested.claim.narrow.points, limit),
            stretch=ray.window_width(tested.claim.wide.points, limit),
            estimate=values[estimate] if estimate >= 0 else None,
            exceeded_by=values[possible + 1] if possible + 1 < len(values) else None,
            beyond_range=limit == len(values) - 1,
            breaks=self._checks[near.argmax()] if near.any() and limit < len(values) - 1 else "",
            curve=[
                CurvePoint(
                    value=value, tests=tests, failures=failures, low=low, rate=rate, high=high
                )
                for value, tests, failures, (low, rate, high) in points
            ],
        )

    def _run_round(self, count: int, remaining: int, is_first: bool) -> None:
        """Runs `count` of the `remaining` tests: what the claims lack, then a search for limits."""
        rng, curves = self._sweep.rng, [self.fit(tested) for tested in self.rays]
        planners = [tested.planner(curve) for tested, curve in zip(self.rays, curves, strict=True)]
        allowance = placement.fair_allowance(
            np.array([planner.cost for planner in planners]), remaining
        )
        targets, plans = [], []
        for planner, tested in zip(planners, self.rays, strict=True):
            targets.append(planner.choose_target(allowance, tested.shown_with_repeats))
            plans.append(planner.plan_points(targets[-1], rng))
        lacking = np.array([len(plan) for plan in plans])
        weights = np.array([placement.limit_uncertainty(curve) for curve in curves])
        # If not all claims can be shown, half of each would show nothing.
        order = np.argsort(lacking, kind="stable")
        lacking[order[np.cumsum(lacking[order]) > remaining]] = 0
        planned, has_failed = count, np.array([tested.failures.any() for tested in self.rays])
        if is_first and has_failed.any():
            # The survey is too coarse to choose the targets of these rays by.
            lacking[has_failed], weights[~has_failed] = 0, 0
            planned = int(count * np.mean(~has_failed))
        taken = rng.multivariate_hypergeometric(lacking, min(planned, lacking.sum()))
        searched = rng.multinomial(count - taken.sum(), weights / weights.sum())
        parts = zip(plans, taken, curves, searched, strict=True)
        places = [
            np.append(plan[:m], placement.draw_search_points(curve, n, rng))
            for plan, m, curve, n in parts
        ]
        self._test_points(places, targets)

    def _test_points(self, places: list[Array], targets: list[int]) -> None:
        """Tests each ray at its points in `places`, all in one batch, and records the results."""
        owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        pairs = list(zip(self.rays, places, strict=True))
        columns = np.array([tested.ray.column for tested in self.rays])[owners]
        values = np.hstack([tested.ray.draw(points, self._sweep.rng) for tested, points in pairs])
        scored, points = self._sweep.test_at(columns[:, None], values[:, None]), np.hstack(places)
        for number, tested in enumerate(self.rays):
            # Nominal lies on every ray.
            rows = ((owners == number) | (points == 0)) & scored.complete
            tested.add(points[rows], scored[rows], targets[number])
