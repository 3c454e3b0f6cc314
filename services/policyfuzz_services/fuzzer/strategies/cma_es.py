"""CMA-ES with restarts: many local searches at once, each on the margin of one requirement.

At least 30% of the tests are random. A search starts from the case whose margin lies farthest below
what is usual at its distance from the places where earlier searches ended, so known faults and a
wide near miss draw no more. It ends at a failure, near a better search, or after four generations
without gain.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from policyfuzz_services.domain import state
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.domain.failures import failure_masks, named_margins
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.records import Origin, Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.strategies import local_search
from policyfuzz_services.fuzzer.strategy import Context, Notes, Strategy

_MOST_CANDIDATES, _MOST_BASINS = 4_096, 64
_FIRST_STARTS_AFTER, _RANKED_EVERY = 200, 256
_STARTS = 32
_RANDOM_SHARE = 0.3


class CmaEsSettings(Model):
    """The settings of `cma-es`."""

    searches: Annotated[Count, Field(le=1_000)] = 16
    """How many run at once."""


@dataclass(frozen=True, kw_only=True, eq=False)
class StartCandidates(Batch):
    """Tests that are spread over the input space, from which local searches may start."""

    tests: Entries
    margins: Array
    """The margins, with a column for each objective."""
    spent: Array
    """Marks the objectives for which a test has failed, or has already started a search."""


class _RunningSearch:
    """A local search, with the test that it started from and the progress of its round."""

    saved = stored_keys(
        start="start", objective="objective", search="search", issued="issued", margins="margins"
    )

    def __init__(self, start: Entries, objective: int, search: local_search.LocalSearch) -> None:
        self.start, self.objective, self.search = start, objective, search
        self.issued = 0
        self.margins: Array = np.zeros(0)


class _Searches(dict[int, _RunningSearch]):
    """The running searches by their numbers, as one part of a checkpoint."""

    def __init__(self, cube: UnitCube) -> None:
        self._cube = cube

    def get_state(self) -> dict[int, bytes]:
        """Returns the serialised state of each running search."""
        return {number: state.save(running) for number, running in self.items()}

    def set_state(self, saved: dict[int, bytes]) -> None:
        """Rebuilds the searches that `get_state` returned."""
        for number, data in saved.items():
            blank: Any = None
            self[number] = _RunningSearch(blank, 0, local_search.LocalSearch(self._cube, blank, 0))
            state.restore(self[number], data)


class CmaEs(Strategy[CmaEsSettings]):
    """Runs local searches from the most promising random tests, each on one margin."""

    settings_type = CmaEsSettings
    reads_margins = True
    # A local search goes only as far as it gets rounds of feedback.
    most_in_flight = 3
    saved = stored_keys(
        explored="_candidates",
        searches="_searches",
        begun="_searches_begun",
        basins="_basins",
        starts="_starts",
        told="_tests_told",
        ranked_at="_ranked_at",
    )

    def __init__(self, context: Context, settings: CmaEsSettings) -> None:
        """Starts with no local search running and no starting point chosen."""
        super().__init__(context, settings)
        self._cube = UnitCube(self.space)
        self._requirements = list(context.environment.requirements)
        self._candidates: StartCandidates | None = None
        self._searches, self._searches_begun = _Searches(self._cube), 0
        self._basins = self._basins_of([])
        self._starts: list[tuple[int, int]] = []
        """The next starts, the best first, each as an objective and a test's id."""
        self._tests_told = self._ranked_at = 0

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes the local searches' next tests, and fills the batch with random ones."""
        if batch := self.initial.ask(count):
            return batch
        local, notes = self.ask_searches(count - self.rng.binomial(count, _RANDOM_SHARE))
        fresh = self.case_factory.fresh(count - len(local), Phase.SEARCH)
        return Proposals.concatenate([local, fresh]), notes

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Passes results to the local searches, and keeps the random tests as possible starts."""
        self.initial.tell(proposals)
        is_random = proposals.origins == Origin.RANDOM
        self.tell_searches(results[~is_random], notes)
        self.add_candidates(proposals[is_random], results[is_random])

    def ask_searches(self, count: int) -> tuple[Proposals, Notes]:
        """Issues up to `count` of the tests that the local searches want next, or none."""
        parents, points, rounds = [], [], []
        waiting = iter(list(self._searches))
        while count and (number := next(waiting, None) or self._start_search()):
            running = self._searches[number]
            if size := len(unissued := running.search.points[running.issued :][:count]):
                running.issued += size
                count -= size
                parents.append(running.start[np.zeros(size, dtype=int)])
                points.append(unissued)
                rounds.append((number, size))
        if not rounds:
            return self.case_factory.nothing(), {}
        starts = Entries.concatenate(parents)
        inputs = self._cube.inputs(np.vstack(points), starts.inputs)
        return self.case_factory.variants(starts, inputs), {"rounds": rounds}

    def tell_searches(self, results: Results, notes: Notes) -> None:
        """Gives each local search the margins of its tests, and ends those that are over."""
        margins, failed = self._margins_and_failures(results)
        end = 0
        for number, size in notes.get("rounds", ()):
            rows, end = slice(end, end + size), end + size
            if not (running := self._searches.get(number)):
                continue
            search, first = running.search, len(running.margins)
            running.margins = np.append(running.margins, margins[rows, running.objective])
            if (has_failed := failed[rows, running.objective]).any():
                row = first + has_failed.argmax()
                search.best, search.least = search.points[row], float(running.margins[row])
                self._end_search(number)
            if number in self._searches and len(running.margins) == len(search.points):
                search.tell(running.margins, self.rng)
                running.issued, running.margins = 0, np.zeros(0)
                if self._is_in_better_basin(running.objective, search.best, search.least):
                    del self._searches[number]
                elif not len(search.points):
                    self._end_search(number)
        self._tests_told += len(results)

    def add_candidates(self, proposals: Proposals, results: Results) -> None:
        """Remembers tests that are spread over the space, from which searches may start."""
        margins, failed = self._margins_and_failures(results)
        tests = Entries.of(proposals, results)
        added = StartCandidates(tests=tests, margins=margins, spent=failed)[results.complete]
        parts = [self._candidates, added] if self._candidates else [added]
        self._candidates = StartCandidates.concatenate(parts)[-_MOST_CANDIDATES:]
        self._tests_told += len(results)

    def _margins_and_failures(self, results: Results) -> tuple[Array, Array]:
        """Returns each test's margins and failure marks, with a column for each objective."""
        margins = np.column_stack(list(named_margins(self._requirements, results).values()))
        margins[~results.complete] = np.inf
        return margins, np.column_stack(failure_masks(self._requirements, results))

    def _start_search(self) -> int:
        """Starts another search if there is room and a start. Returns its number, or else 0."""
        if len(self._searches) >= self.settings.searches or not (candidates := self._candidates):
            return 0
        first_interval = min(self.context.initial_size, _FIRST_STARTS_AFTER)
        interval = _RANKED_EVERY if self._ranked_at else first_interval
        if self._tests_told - self._ranked_at >= interval:
            self._rank_starts(candidates)
        while self._starts:
            objective, test = self._starts.pop(0)
            for row in np.flatnonzero(candidates.tests.ids == test):
                spent = candidates.spent.copy()
                spent[row, objective] = True
                self._candidates = candidates = replace(candidates, spent=spent)
                start = candidates.tests[row : row + 1]
                point = self._cube.points(start.inputs)[0]
                margin = candidates.margins[row, objective]
                if not self._is_in_better_basin(objective, point, margin):
                    search = local_search.LocalSearch(self._cube, point, float(margin))
                    search.probe(self.rng)
                    self._searches_begun += 1
                    self._searches[self._searches_begun] = _RunningSearch(start, objective, search)
                    return self._searches_begun
        return 0

    def _rank_starts(self, candidates: StartCandidates) -> None:
        """Refills the queue of starts with tests whose low margins are not due to a known basin."""
        points, starts = self._cube.points(candidates.tests.inputs), []
        self._ranked_at = self._tests_told
        # A near miss takes long to stall, and would draw every start until then.
        settled = [running for running in self._searches.values() if running.search.has_settled]
        basins = local_search.Basins.concatenate([self._basins, self._basins_of(settled)])
        for objective in self.rng.permutation(candidates.margins.shape[1]).tolist():
            known = basins[basins.objectives == objective]
            scores = local_search.unexplained_margins(
                known, points, candidates.margins[:, objective], self._cube
            )
            scores[candidates.spent[:, objective]] = 0
            best = np.argsort(-scores, kind="stable")[:_STARTS]
            tests = candidates.tests.ids[best[scores[best] > 0]].tolist()
            starts += [(rank, objective, test) for rank, test in enumerate(tests)]
        self._starts = [start[1:] for start in sorted(starts, key=lambda start: start[0])]

    def _basins_of(self, searches: list[_RunningSearch]) -> local_search.Basins:
        """Returns the basins of running searches, each centred on its best point so far."""
        matters = np.zeros((len(searches), self._cube.dim), dtype=bool)
        for row, running in zip(matters, searches, strict=True):
            row[running.search.columns] = True
        return local_search.Basins(
            objectives=np.array([running.objective for running in searches], dtype=int),
            centres=np.reshape([running.search.best for running in searches], matters.shape),
            matters=matters,
            margins=np.array([running.search.least for running in searches]),
        )

    def _is_in_better_basin(self, objective: int, point: Array, margin: float) -> bool:
        """Whether another search has been, or is, near `point` with a lower margin."""
        basins = local_search.Basins.concatenate(
            [self._basins, self._basins_of(list(self._searches.values()))]
        )
        basins = basins[(basins.objectives == objective) & (basins.margins < margin)]
        return bool(local_search.basins_containing(basins, point, self._cube).any())

    def _end_search(self, number: int) -> None:
        """Removes a running search, and remembers the basin in which it ended."""
        basin = self._basins_of([self._searches.pop(number)])
        if basin.matters.any():
            self._basins = local_search.Basins.concatenate([self._basins, basin])[-_MOST_BASINS:]
