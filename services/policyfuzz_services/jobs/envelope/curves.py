"""Finds how far each ray is tolerable, with the tests placed where that is still in doubt."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.jobs.envelope import CurvePoint, Side
from policyfuzz_services.domain.jobs.triage import Share
from policyfuzz_services.jobs.envelope.curve_model import Curve, fit
from policyfuzz_services.jobs.envelope.rays import Ray
from policyfuzz_services.jobs.envelope.sweep import Sweep
from policyfuzz_services.jobs.observations import stated_value

CONFIDENCE = 0.95
_NOMINAL_SHARE, _SURVEY_SHARE = 0.08, 0.15
_ROUNDS = 12
_EXPLORING, _CAUTIOUS_SHARE = 0.15, 0.5
_LEAST_DOUBT = 0.04


class RayTests:
    def __init__(self, ray: Ray, checks: int) -> None:
        self.ray = ray
        self.tests, self.failures = np.zeros((2, len(ray.values)), dtype=int)
        self.broken = np.zeros((len(ray.values), checks), dtype=int)


class Curves:
    def __init__(self, sweep: Sweep, names: list[str], tolerate: float) -> None:
        self._sweep, self._names, self._tolerate = sweep, names, tolerate
        self.each = [RayTests(ray, len(names)) for ray in sweep.rays]

    @property
    def nominal(self) -> Share:
        return Share(count=self.each[0].failures[0], of=self.each[0].tests[0])

    def measure(self, budget: int) -> None:
        rng, end = self._sweep.rng, self._sweep.tests + budget
        per_ray = max(2, int(_SURVEY_SHARE * budget / len(self.each)))
        # From the end inward, so that the end is always among them.
        shares = 1 - np.arange(per_ray) / per_ray
        survey = [np.ceil(shares * (len(own.tests) - 1)).astype(int) for own in self.each]
        survey[0] = np.append(survey[0], np.zeros(max(1, int(_NOMINAL_SHARE * budget)), dtype=int))
        self._test(survey)
        for rounds in range(_ROUNDS, 0, -1):
            if (count := (end - self._sweep.tests) // rounds) < 1:
                continue
            curves = [self.curve(own) for own in self.each]
            doubts = np.array(list(map(_doubt, curves)))
            counts = rng.multinomial(count, doubts / doubts.sum())
            self._test([_places(c, n, rng) for c, n in zip(curves, counts, strict=True)])

    def curve(self, own: RayTests) -> Curve:
        return fit(own.tests, own.failures, self._tolerate)

    def side(self, own: RayTests) -> Side:
        curve, ray = self.curve(own), own.ray
        values = [stated_value(ray.coordinate, value) for value in ray.values]
        limit, estimate, possible = map(curve.farthest, (CONFIDENCE, 0.5, 1 - CONFIDENCE))
        # The rate cannot be called tolerable at a value beyond all that ran.
        limit = min(limit, int(np.flatnonzero(own.tests).max(initial=-1)))
        near = own.broken[max(estimate, 0) : possible + 2].sum(axis=0)
        points = zip(values, own.tests, own.failures, curve.rates, strict=True)
        return Side(
            end=values[-1],
            limit=values[limit] if limit >= 0 else None,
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

    def _test(self, places: list[Array]) -> None:
        owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        pairs = list(zip(self.each, places, strict=True))
        columns = np.array([own.ray.column for own in self.each])[owners]
        values = np.concatenate([own.ray.values[points] for own, points in pairs])
        observed, points = self._sweep.test_at(columns[:, None], values[:, None]), np.hstack(places)
        for number, own in enumerate(self.each):
            # Nominal lies on every ray.
            rows = ((owners == number) | (points == 0)) & observed.complete
            np.add.at(own.tests, points[rows], 1)
            np.add.at(own.failures, points[rows], observed.failed[rows])
            np.add.at(own.broken, points[rows], observed.broken[rows])


def _doubt(curve: Curve) -> float:
    """The share of the ray within which the limit is not yet known."""
    width = curve.farthest(1 - CONFIDENCE) - curve.farthest(CONFIDENCE)
    return float(np.sqrt(max(width / len(curve.tolerable), _LEAST_DOUBT**2)))


def _places(curve: Curve, count: int, rng: np.random.Generator) -> Array:
    """Thompson sampling: where a limit drawn from the posterior lies, and a few anywhere before."""
    last, shares = len(curve.tolerable) - 1, curve.tolerable
    # Only limits within the range need finding; tests at its end rule them out.
    drawn = rng.uniform(min(shares[-1], CONFIDENCE), 1, count)
    # The limit that is reported lies at the cautious end, so that end gets more of the tests.
    is_cautious = (rng.random(count) < _CAUTIOUS_SHARE) & (shares[-1] < CONFIDENCE)
    drawn = np.where(is_cautious, rng.uniform(0.8, CONFIDENCE, count), drawn)
    first_beyond = np.sum(shares >= drawn[:, None], axis=1)
    near = np.where(rng.random(count) < shares[-1], last, first_beyond)
    anywhere = rng.integers(1, min(curve.farthest(1 - CONFIDENCE) + 3, last) + 1, size=count)
    return np.asarray(np.minimum(np.where(rng.random(count) < _EXPLORING, anywhere, near), last))
