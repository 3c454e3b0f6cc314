"""The portfolio's arm for known failures: moves the mildest case of each cause toward nominal."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failure_kinds import Failures, UnitCube
from policyfuzz_services.domain.records import Proposals, Results
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.entries import Entries

_AT_ONCE, _ROUNDS = 8, 2
_SLIDE_SHARE = 0.3


class Milder:
    """A lineage has one round of tests in flight, so that each round builds on the last."""

    saved = ("_cases", "_rounds", "_waiting")

    def __init__(self, case_factory: CaseFactory, cube: UnitCube) -> None:
        self._case_factory, self._cube = case_factory, cube
        self._cases: Entries | None = None
        """The mildest first."""
        self._rounds: Array = np.arange(0)
        self._waiting: dict[int, int] = {}
        """The id of the last test that each lineage has in flight."""

    def tell(self, proposals: Proposals, results: Results, causes: Failures) -> None:
        """Takes every batch, and the causes as they stand after it."""
        told = Entries.of(proposals, results)
        self._waiting = {root: test for root, test in self._waiting.items() if test > told.ids[-1]}
        cases = Entries.concatenate([self._cases, told]) if self._cases else told
        _, rows, places = np.intersect1d(cases.ids, causes.ids, return_indices=True)
        rows = rows[np.argsort(causes.sizes[places], kind="stable")]
        self._cases, self._rounds = cases[rows], np.pad(self._rounds, (0, len(told)))[rows]

    def ask(self, count: int, rng: np.random.Generator) -> Proposals:
        """Returns fewer than `count` once each case has had its rounds."""
        if not (cases := self._cases):
            return self._case_factory.nothing()
        rows = np.flatnonzero((self._rounds < _ROUNDS) & ~np.isin(cases.roots, [*self._waiting]))
        rows = rows[np.sort(np.unique(cases.roots[rows], return_index=True)[1])]
        if not len(rows := np.repeat(rows, _AT_ONCE)[:count]):
            return self._case_factory.nothing()
        self._rounds = self._rounds + np.bincount(rows, minlength=len(cases)) / _AT_ONCE
        parents, cube = cases[rows], self._cube
        points = self._toward_nominal(cube.points(parents.inputs), rng)
        # What its relatives do without, it may do without all at once.
        are_kin = (parents.roots[::_AT_ONCE, None] == cases.roots).astype(np.float64)
        is_needless = are_kin @ (cube.points(cases.inputs) == cube.nominal) > 0
        points[::_AT_ONCE] = np.where(
            is_needless, cube.nominal, cube.points(parents.inputs[::_AT_ONCE])
        )
        inputs = cube.inputs(points, parents.inputs)
        new = np.sort(np.unique(inputs, axis=0, return_index=True)[1])
        new = new[self._case_factory.is_new(inputs[new], parents.env_seeds[new])]
        proposals = self._case_factory.variants(parents[new], inputs[new])
        self._waiting |= zip(proposals.roots.tolist(), proposals.cases.ids.tolist(), strict=True)
        return proposals

    def _toward_nominal(self, points: Array, rng: np.random.Generator) -> Array:
        """Resets a random share of the coordinates, or moves them part of the way."""
        cube, column = self._cube, (len(points), 1)
        nominal = np.where(np.isnan(cube.nominal), points, cube.nominal)
        keys = np.where(points != nominal, rng.random(points.shape), np.inf)
        is_moved = keys <= np.maximum(keys.min(axis=1)[:, None], rng.uniform(0, 0.6, column))
        is_slid = (rng.random(column) < _SLIDE_SHARE) & ~cube.categorical
        slid = points + rng.uniform(0.05, 0.5, column) * (nominal - points)
        return np.where(is_moved, np.where(is_slid, slid, nominal), points)
