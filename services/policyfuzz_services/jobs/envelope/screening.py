"""Finds which of many coordinates matter, so that an envelope spends its budget on those.

The main step is a randomised group test. Each test puts a random part of the coordinates at an end
of their ranges, and leaves the others at nominal. A ray (one side of a coordinate) matters if more
tests fail with it than without it. The others vary meanwhile, so a cause that needs their help
shows too. Pilot rounds choose how often each coordinate takes part: seldom if it is strong, since
a test that fails anyway says nothing of the others.

Tests at the ends miss a window of failures inside a range. So the rays that would be set aside then
vary together over their whole lengths, and one on which those failures cluster is swept after all.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import place_of
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.envelope.models import Effect, Reason, Screening
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep, nearness_ranks
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.scores import ScoredCases, reported_value

MAX_UNSCREENED_COORDINATES = 10
_MAX_BUDGET_SHARE, _USUAL_TESTS_PER_RAY = 0.35, 60
# Shares of the screening's budget. The check of the rays that are set aside may run twice.
_PILOT_SHARES, _MAIN_SHARE, _CHECK_SHARE = (0.1, 0.1), 0.64, 0.16
# A coordinate with two sides is then at each end and at nominal equally often.
_MAX_CHANCE = 2 / 3
_TARGET_RATE, _SIMULATED_TESTS = 0.4, 500
# The chance of a false finding on any ray, at the ends and inside the ranges each.
_ERROR_RATE = ALPHA / 2
_NEWTON_STEPS = 25
_WINDOW_SHARES = (0.1, 0.2, 0.4, 1.0)


def usual_screening_tests(rays: int) -> int:
    """Returns the tests that the screening of so many rays takes if the budget is ample."""
    return _USUAL_TESTS_PER_RAY * rays


def screening_budget(rays: int, budget: int) -> int:
    """Returns how many of an envelope's tests go to its screening."""
    return min(usual_screening_tests(rays), int(_MAX_BUDGET_SHARE * budget))


@dataclass(frozen=True)
class Capacity:
    """How many rays the rest of the budget can sweep."""

    usual: int
    """The number that can be swept at the usual precision."""
    most: int
    """The number that can be swept coarsely, which is worth it for rays that matter."""


def screen(
    sweep: Sweep, budget: int, capacity: Capacity, checks: list[str], suspects: Collection[str] = ()
) -> Screening:
    """Measures each ray's effect, and sets `sweep.chosen` to the rays that deserve a limit.

    `checks` names the crash rule and the requirements. `suspects` names the coordinates that are
    known to cause failures, such as a search's.
    """
    first_test, tests = sweep.tests, _GroupTests(sweep, budget)
    reasons: dict[Ray, Reason] = dict.fromkeys(tests.significant_rays(), "ends")
    ranked = sorted(reasons, key=tests.increase, reverse=True)
    others = [ray for ray in tests.rays_by_nearness() if ray not in reasons]
    for name in suspects:
        # Of a suspect's two sides, the one that comes nearer to failing.
        sides = [ray for ray in (*ranked, *others) if ray.coordinate.name == name]
        if sides and sides[0] not in reasons:
            reasons[sides[0]] = "search"
            ranked.append(sides[0])
    # The events of a sequence are alike, so a second one's limit would tell little that is new.
    ranked, others = _copies_last(ranked), _copies_last(others)
    together = None
    for is_last in (False, True):
        count = max(capacity.usual, min(len(ranked), capacity.most), 1)
        chosen = [*ranked, *(ray for ray in others if ray not in reasons)][:count]
        if not (rest := [ray for ray in sweep.rays if ray not in chosen]):
            break
        together, clustered = _test_together(sweep, rest, max(1, int(_CHECK_SHARE * budget)))
        clustered = [ray for ray in clustered if ray not in reasons]
        reasons |= dict.fromkeys(clustered, "inside")
        # They fail without the help of the chosen rays, so they have limits to find.
        ranked = [*clustered, *ranked]
        if is_last or not clustered:
            break
    sweep.chosen = [ray for ray in sweep.rays if ray in chosen]
    order = sorted(sweep.rays, key=lambda ray: (ray in reasons, tests.increase(ray)), reverse=True)
    return Screening(
        tests=sweep.tests - first_test,
        at_ends=Share(count=tests.scored.failed.sum(), of=len(tests.scored)),
        coordinates_at_ends=tests.design.sum() / max(len(tests.design), 1),
        effects=[tests.effect(ray, reasons.get(ray), ray in chosen, checks) for ray in order],
        set_aside=together,
    )


def _copies_last(rays: list[Ray]) -> list[Ray]:
    """Returns the rays in order, but with those last that repeat one in another event."""
    firsts: dict[tuple[str, str, float], Ray] = {}
    for ray in rays:
        place = place_of(ray.coordinate)
        firsts.setdefault((place.disturbance, place.key, ray.values[-1]), ray)
    return sorted(rays, key=lambda ray: ray not in firsts.values())


class _GroupTests:
    """The tests that have a random part of the coordinates at an end of their ranges.

    A *design* has a row for each test, which marks the rays at whose ends it lies.
    """

    def __init__(self, sweep: Sweep, budget: int) -> None:
        """Runs the pilot rounds and the main round."""
        self._sweep, self._rays = sweep, sweep.rays
        self._owners = np.array([sweep.columns.index(ray.column) for ray in sweep.rays])
        self._rounds: list[tuple[Array, ScoredCases]] = []
        for share in (*_PILOT_SHARES, _MAIN_SHARE):
            count = max(1, int(share * budget))
            self._run(self._draw_design(count, self._choose_chances(count)))
        # Only the main round is evidence, since its chances are the same for all of its tests.
        self.design, self.scored = self._rounds[-1]

    def significant_rays(self) -> list[Ray]:
        """Returns the rays that raise the odds of failing, by more than chance allows."""
        from scipy.stats import norm

        weights, errors = _fit_log_odds(self.design, self.scored.failed)
        marks = weights[1:] > norm.isf(_ERROR_RATE / len(self._rays)) * errors[1:]
        rays = zip(self._rays, marks, strict=True)
        return [ray for ray, mark in rays if mark and self.increase(ray) > 0]

    def rays_by_nearness(self) -> list[Ray]:
        """Returns all rays, first those that lower the margins most. This needs no failure."""
        if not self.scored:
            return self._rays
        features = self.design - self.design.mean(axis=0)
        normal = features.T @ features + np.eye(len(self._rays))
        slopes = np.linalg.solve(normal, features.T @ nearness_ranks(self.scored))
        return [self._rays[n] for n in np.argsort(slopes, kind="stable")]

    def increase(self, ray: Ray) -> float:
        """Returns the failure rate at a ray's end minus that with its coordinate at nominal."""
        return float(_difference(self.scored.failed, *self._rows(ray)))

    def effect(self, ray: Ray, reason: Reason | None, is_swept: bool, checks: list[str]) -> Effect:
        """Returns what the main round has shown of a ray."""
        at_end, at_nominal = self._rows(ray)
        failed, increases = self.scored.failed, _difference(self.scored.broken, at_end, at_nominal)
        return Effect(
            coordinate=ray.coordinate.name,
            end=reported_value(ray.coordinate, ray.values[-1]),
            at_end=Share(count=failed[at_end].sum(), of=at_end.sum()),
            at_nominal=Share(count=failed[at_nominal].sum(), of=at_nominal.sum()),
            matters=reason,
            breaks=checks[increases.argmax()] if reason == "ends" else "",
            swept=is_swept,
        )

    def _rows(self, ray: Ray) -> tuple[Array, Array]:
        """Marks the main round's tests at a ray's end, and those with its coordinate at nominal."""
        number = self._rays.index(ray)
        siblings = self._owners == self._owners[number]
        return self.design[:, number], np.asarray(~self.design[:, siblings].any(axis=1))

    def _run(self, design: Array) -> None:
        """Runs a design, and keeps the tests that the environment accepts."""
        cases = self._sweep.draw_nominal_cases(len(design))
        for ray, rows in zip(self._rays, design.T, strict=True):
            cases.inputs[rows, ray.column] = ray.values[-1]
        scored = self._sweep.test(cases)
        self._rounds.append((design[scored.complete], scored[scored.complete]))

    def _draw_design(self, count: int, chances: Array) -> Array:
        """Returns a design in which each coordinate is at one of its ends with its chance."""
        sides = _draw_sides(self._owners, count, self._sweep.rng)
        takes_part = self._sweep.rng.random((count, len(self._sweep.columns))) < chances
        return np.asarray(sides & takes_part[:, self._owners])

    def _choose_chances(self, count: int) -> Array:
        """Returns each coordinate's chance of taking part, so that about `_TARGET_RATE` fail.

        That share is of the cases that would pass at nominal. The first round tries all chances.
        """
        coordinates = len(self._sweep.columns)
        if not self._rounds:
            return np.geomspace(1 / coordinates, _MAX_CHANCE, count)[:, None]
        designs, scored = zip(*self._rounds, strict=True)
        weights, _ = _fit_log_odds(np.vstack(designs), np.hstack([s.failed for s in scored]))
        strengths = np.ones(coordinates)
        np.maximum.at(strengths, self._owners, weights[1:])
        target = 1 - (1 - _TARGET_RATE) * expit(-weights[0])
        for level in np.geomspace(_MAX_CHANCE * strengths.max(), 1 / coordinates, 30):
            chances = np.minimum(level / strengths, _MAX_CHANCE)
            design = self._draw_design(_SIMULATED_TESTS, chances)
            if expit(weights[0] + design @ weights[1:]).mean() <= target:
                break
        return np.asarray(chances)


def _draw_sides(owners: Array, count: int, rng: np.random.Generator) -> Array:
    """Returns `count` rows that each mark one random ray of every coordinate.

    `owners` has a number for the coordinate of each ray.
    """
    marks = np.zeros((count, len(owners)), dtype=bool)
    for owner in np.unique(owners):
        marks[np.arange(count), rng.choice(np.flatnonzero(owners == owner), count)] = True
    return marks


def _difference(values: Array, first: Array, second: Array) -> Array:
    """Returns the mean of the rows `first` minus that of the rows `second`; 0 if one is empty."""
    if not (first.any() and second.any()):
        return np.zeros(values.shape[1:])
    return np.asarray(values[first].mean(axis=0) - values[second].mean(axis=0))


def _fit_log_odds(design: Array, failed: Array) -> tuple[Array, Array]:
    """Returns a logistic regression's weights and their standard errors, the intercept first.

    A normal prior keeps the weights finite where a ray always fails, or where nothing does.
    """
    features = np.column_stack([np.ones(len(design)), design])
    prior = np.diag([0.04, *[0.5] * design.shape[1]])
    weights = np.zeros(len(prior))
    for _ in range(_NEWTON_STEPS):
        rates = expit(features @ weights)
        curvature = (features.T * rates * (1 - rates)) @ features + prior
        step = np.linalg.solve(curvature, features.T @ (failed - rates) - prior @ weights)
        weights += step / max(1, np.abs(step).max())
    return weights, np.sqrt(np.diag(np.linalg.inv(curvature)))


def _test_together(sweep: Sweep, rays: Sequence[Ray], count: int) -> tuple[Share, list[Ray]]:
    """Tests the rays together at random points, with all others at nominal.

    Returns the failures, and the rays on a part of which they cluster more than chance allows.
    """
    cases, rng = sweep.draw_nominal_cases(count), sweep.rng
    design = _draw_sides(np.array([ray.column for ray in rays]), count, rng)
    points = np.column_stack([rng.integers(len(ray.values), size=count) for ray in rays]) * design
    for ray, rows, column in zip(rays, design.T, points.T, strict=True):
        cases.inputs[rows, ray.column] = ray.draw(column[rows], rng)
    scored = sweep.test(cases)
    failed, points = scored.failed[scored.complete], points[scored.complete]
    clustered = [
        ray
        for ray, column in zip(rays, points.T, strict=True)
        if _cluster_p_value(column, failed, len(ray.values)) < _ERROR_RATE / len(rays)
    ]
    return Share(count=failed.sum(), of=len(failed)), clustered


def _cluster_p_value(points: Array, failed: Array, size: int) -> float:
    """Returns the p-value of the window of a ray that holds the most failures for its tests.

    `points` has each test's place on the ray's grid of `size` points. Nominal is in no window.
    """
    from scipy.stats import hypergeom

    if not failed.any():
        return 1
    widths = {max(1, round(share * (size - 1))) for share in _WINDOW_SHARES}
    windows = [(first, width) for width in widths for first in range(1, size, -(-width // 2))]
    firsts, lengths = np.array(windows).T[:, :, None]
    inside = (firsts <= points) & (points < firsts + lengths)
    counts = (inside & failed).sum(axis=1)
    chances = hypergeom.sf(counts - 1, len(failed), failed.sum(), inside.sum(axis=1))
    return float(len(windows) * chances.min())
