"""The first tests of importance sampling, which look for failures and count toward no rate."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.estimate.risk import Examples, RiskModel
from policyfuzz_services.jobs.estimate.stretching import STRETCHES, Stretching
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

Lesson = Literal["learned", "no-failure", "no-pattern", "too-rare", "too-rare-with-slope"]
"""How the learning has ended. With a slope, the margins fall steadily toward the failures."""

_MAX_ROUNDS_WITHOUT_FAILURE, _FAILURES_OF_A_SEARCH = 2, 30
_WIDENING = (1.5, 3.5)
_CANDIDATES_PER_TEST, _FAVOURED_SHARE = 15, 0.05
_MIN_SKILL = 2.0
"""The standard deviations by which failures must rank above other tests."""
_TRIAL_SHARE = 0.25
# Subset simulation is the better method below both this count and this rate of failures.
_FEW_TRIAL_FAILURES, _LOW_TRIAL_RATE, _MIN_SLOPE = 10, 7e-5, 0.25
_CHUNK_NUMBERS = 2**19


class Learner:
    """Keeps the tests that the risk is learned from, and runs more where failures are common."""

    def __init__(
        self,
        space: NormalSpace,
        score: ScoreFunction,
        rng: np.random.Generator,
        known: Iterable[ScoredCases],
        stretching: Stretching | None,
    ) -> None:
        """Makes a learner that starts from the `known` tests, however those were chosen."""
        self.space, self._score, self._rng = space, score, rng
        self.examples = Examples.concatenate([Examples.of(scored, space) for scored in known])
        self._stretching = stretching
        names = stretching.names if stretching else ()
        self._stretched_axes = [a for a, c in enumerate(space.coordinates) if c.name in names]

    def fit(self) -> RiskModel:
        """Returns a model of the risk, trained on all the tests so far."""
        return RiskModel(self.space, self.examples, self._rng)

    def test(self, points: Array, stretch: float = 1) -> ScoredCases:
        """Runs the cases at points, with their sizes stretched, and adds them to the examples."""
        cases = self.space.to_cases(points, self.space.draw(len(points)))
        if stretch > 1:
            inputs = cases.inputs.copy()
            inputs[:, self.space.columns[self._stretched_axes]] *= stretch
            cases = replace(cases, inputs=inputs)
        scored = self._score_stretched(cases) if stretch > 1 else self._score(cases)
        self.examples = Examples.concatenate([self.examples, Examples.of(scored, self.space)])
        return scored

    def candidates(self) -> Iterator[Array]:
        """Yields the points of independent random cases without end, in chunks."""
        shape = (max(_CHUNK_NUMBERS // max(self.space.dim, 32), 1), self.space.dim)
        while True:
            yield self._rng.standard_normal(shape, dtype=np.float32)

    def learn(self, size: int, reach: int, usual_margins: Array) -> Lesson:
        """Runs rounds of `size` tests, and returns whether sampling by the risk will pay.

        Args:
            reach: Failures are too rare if the model finds none among so many random cases.
            usual_margins: The median margins of random cases.
        """
        has_searched = self.examples.broken.any(axis=1).sum() >= _FAILURES_OF_A_SEARCH
        if not has_searched:
            self.test(self._widened(size), STRETCHES[0])
        places: list[float] = []
        for stretch in STRETCHES[1:]:
            places += self._test_risky(size, stretch)
            if not self.examples.broken[-_MAX_ROUNDS_WITHOUT_FAILURE * size :].any():
                return "too-rare" if self.examples.broken.any() else "no-failure"
        # Under a model that knows nothing, the places are uniform from 0 to 1.
        if not places or (0.5 - np.mean(places)) * (12 * len(places)) ** 0.5 < _MIN_SKILL:
            return "no-pattern"
        trial = self._test_riskiest(int(_TRIAL_SHARE * size), reach)
        is_very_rare = trial.failed.sum() < min(_FEW_TRIAL_FAILURES, _LOW_TRIAL_RATE * reach)
        if is_very_rare and self._has_slope(trial, usual_margins):
            return "too-rare-with-slope"
        return "learned" if trial.failed.any() else "too-rare"

    def _score_stretched(self, cases: Cases) -> ScoredCases:
        """Scores cases of which some may lie beyond the declared ranges.

        The others run as any test does, so that their failures and errors are reported.
        """
        is_inside = self.space.contains(cases.inputs)
        if not self._stretching or is_inside.all():
            return self._score(cases)
        parts = [self._score(cases[is_inside])] if is_inside.any() else []
        parts.append(self._stretching.score(cases[~is_inside]))
        order = np.argsort(~is_inside, kind="stable")
        return ScoredCases.concatenate(parts)[np.argsort(order)]

    def _widened(self, count: int) -> Array:
        """Returns random points that lie nearer to the ends of the ranges than usual."""
        rng, shape = self._rng, (count, self.space.dim)
        # The worst time or command often lies in the middle of its range.
        is_circumstance = np.array([c.role == "circumstance" for c in self.space.coordinates])
        is_kept = is_circumstance & (rng.random(shape) < 2 / 3)
        factors = np.where(is_kept, 1, rng.uniform(*_WIDENING, (count, 1)))
        # Stretched sizes are large enough, and the corners of their ranges are few directions.
        factors[:, self._stretched_axes] **= 0.5
        return np.asarray(factors * rng.standard_normal(shape)).clip(-7.5, 7.5)

    def _test_risky(self, count: int, stretch: float) -> list[float]:
        """Tests widened points, the risky ones more often, and returns the failures' places.

        A failure's place is the share of the round's tests that the model rated riskier.
        """
        points = self._widened(_CANDIDATES_PER_TEST * count)
        positions = self.space.positions_of_points(points)
        for axis in self._stretched_axes:
            zero = self.space.coordinates[axis].shares_below(np.zeros(1))
            positions[:, axis] = zero + stretch * (positions[:, axis] - zero)
        order = np.argsort(-self.fit().risks(positions), kind="stable")
        odds = 1 / (np.arange(len(order)) / len(order) + _FAVOURED_SHARE)
        ranks = np.sort(self._rng.choice(len(order), count, replace=False, p=odds / odds.sum()))
        failed = self.test(points[order[ranks]], stretch).failed
        return list((np.flatnonzero(failed) + 0.5) / count)

    def _test_riskiest(self, count: int, among: int) -> ScoredCases:
        """Tests the `count` riskiest of about `among` random cases."""
        model, points, risks = self.fit(), np.zeros((0, self.space.dim)), np.zeros(0)
        for chunk in self.candidates():
            chunk_risks = model.risks(self.space.positions_of_points(chunk[:among]))
            best = np.argsort(-chunk_risks, kind="stable")[:count]
            points, risks = np.vstack([points, chunk[best]]), np.append(risks, chunk_risks[best])
            if (among := among - len(chunk)) <= 0:
                break
        return self.test(points[np.argsort(-risks, kind="stable")[:count]])

    def _has_slope(self, trial: ScoredCases, usual_margins: Array) -> bool:
        """Returns whether most of a trial's tests went a good part of the way to some failure."""
        sizes = self.examples.positions[self.examples.broken.any(axis=1)][:, self._stretched_axes]
        # A slope may also lead to failures that lie only beyond the declared ranges.
        if not ((trial := trial[trial.complete]) and np.all(abs(sizes - 0.5) <= 0.5, axis=1).any()):
            return False
        shares = share_of_way(np.median(trial.margins, axis=0), usual_margins, self.examples)
        return bool(np.any(shares > _MIN_SLOPE))


def share_of_way(margins: Array, usual_margins: Array, examples: Examples) -> Array:
    """Returns how far margins lie from the usual ones (0) toward the mildest failure's (1).

    The share is 0 on a check that no example has broken.
    """
    # A return that stands in for a margin has no zero at which it fails.
    is_comparable = examples.has_rule_margin == examples.has_rule_margin.any()
    is_failure = examples.broken & is_comparable[:, None] & np.isfinite(examples.margins)
    ways = usual_margins - np.where(is_failure, examples.margins, -np.inf).max(axis=0)
    return np.asarray((usual_margins - margins) / np.where(ways > 0, ways, np.inf))
