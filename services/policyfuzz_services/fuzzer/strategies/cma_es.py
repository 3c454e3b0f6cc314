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
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.models.basins import Basins, contain, unexplained
from policyfuzz_services.fuzzer.models.local_search import LocalSearch
from policyfuzz_services.fuzzer.strategy import Context, Strategy

_EXPLORED, _BASINS = 4_096, 64
_FIRST_STARTS_AFTER, _RANKED_EVERY = 200, 256
_STARTS = 32
_RANDOM_SHARE = 0.3


class CmaEsSettings(Model):
    searches: Annotated[Count, Field(le=1_000)] = 16
    """How many run at once."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Explored(Batch):
    tests: Entries
    margins: Array
    """A column for each objective."""
    spent: Array
    """Marks, likewise, where a search has started from it or it has failed."""


class _Running:
    """A local search, with the test that it started from and the progress of its round."""

    saved = ("start", "objective", "search", "issued", "margins")

    def __init__(self, start: Entries, objective: int, search: LocalSearch) -> None:
        self.start, self.objective, self.search = start, objective, search
        self.issued = 0
        self.margins: Array = np.zeros(0)


class _Searches(dict[int, _Running]):
    """By their numbers, as one part of a snapshot."""

    def __init__(self, cube: UnitCube) -> None:
        self._cube = cube

    def get_state(self) -> dict[int, bytes]:
        return {number: state.save(running) for number, running in self.items()}

    def set_state(self, saved: dict[int, bytes]) -> None:
        for number, data in saved.items():
            blank: Any = None
            self[number] = _Running(blank, 0, LocalSearch(self._cube, blank, 0))
            state.restore(self[number], data)


class CmaEs(Strategy[CmaEsSettings]):
    settings_type = CmaEsSettings
    reads_margins = True
    # A local search goes only as far as it gets rounds of feedback.
    most_in_flight = 3
    saved = ("_explored", "_searches", "_begun", "_basins", "_starts", "_told", "_ranked_at")

    def __init__(self, context: Context, settings: CmaEsSettings) -> None:
        super().__init__(context, settings)
        self._cube = UnitCube(self.space)
        self._requirements = list(context.environment.requirements)
        self._explored: Explored | None = None
        self._searches, self._begun = _Searches(self._cube), 0
        none = np.zeros((0, self._cube.dim))
        self._basins = Basins(
            objectives=np.arange(0), centres=none, matters=none > 0, margins=np.zeros(0)
        )
        self._starts: list[tuple[int, int]] = []
        """Each is an objective and a test's id."""
        self._told = self._ranked_at = 0

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        if batch := self.initial.ask(count):
            return batch
        local, notes = self.ask_searches(count - self.rng.binomial(count, _RANDOM_SHARE))
        fresh = self.case_factory.fresh(count - len(local), Phase.SEARCH)
        return Proposals.concatenate([local, fresh]), notes

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        self.initial.tell(proposals)
        is_random = proposals.origins == Origin.RANDOM
        self.tell_searches(results[~is_random], notes)
        self.add_explored(proposals[is_random], results[is_random])

    def ask_searches(self, count: int) -> tuple[Proposals, Notes]:
        """Returns what the local searches want, which may be nothing."""
        parents, points, rounds = [], [], []
        waiting = iter(list(self._searches))
        while count and (number := next(waiting, None) or self._begin()):
            running = self._searches[number]
            if size := len(own := running.search.points[running.issued :][:count]):
                running.issued += size
                count -= size
                parents.append(running.start[np.zeros(size, dtype=int)])
                points.append(own)
                rounds.append((number, size))
        if not rounds:
            return self.case_factory.nothing(), {}
        starts = Entries.concatenate(parents)
        inputs = self._cube.inputs(np.vstack(points), starts.inputs)
        return self.case_factory.variants(starts, inputs), {"rounds": rounds}

    def tell_searches(self, results: Results, notes: Notes) -> None:
        margins, failed = self._objectives(results)
        end = 0
        for number, size in notes.get("rounds", ()):
            rows, end = slice(end, end + size), end + size
            if not (running := self._searches.get(number)):
                continue
            search, first = running.search, len(running.margins)
            running.margins = np.append(running.margins, margins[rows, running.objective])
            for row in first + np.flatnonzero(failed[rows, running.objective])[:1]:
                search.best, search.least = search.points[row], float(running.margins[row])
                self._end(number)
            if number in self._searches and len(running.margins) == len(search.points):
                search.tell(running.margins, self.rng)
                running.issued, running.margins = 0, np.zeros(0)
                if self._is_known(running.objective, search.best, search.least):
                    del self._searches[number]
                elif not len(search.points):
                    self._end(number)
        self._told += len(results)

    def add_explored(self, proposals: Proposals, results: Results) -> None:
        """Takes tests that are spread over the space, from which searches may start."""
        margins, failed = self._objectives(results)
        added = Explored(tests=Entries.of(proposals, results), margins=margins, spent=failed)[
            results.complete
        ]
        parts = [self._explored, added] if self._explored else [added]
        self._explored = Explored.concatenate(parts)[-_EXPLORED:]
        self._told += len(results)

    def _objectives(self, results: Results) -> tuple[Array, Array]:
        margins = np.column_stack(list(named_margins(self._requirements, results).values()))
        margins[~results.complete] = np.inf
        return margins, np.column_stack(failure_masks(self._requirements, results))

    def _begin(self) -> int:
        """Starts another search if there is room and a start. Returns its number, or else 0."""
        if len(self._searches) >= self.settings.searches or not (explored := self._explored):
            return 0
        is_first = not self._ranked_at
        due = min(self.context.initial_size, _FIRST_STARTS_AFTER) if is_first else _RANKED_EVERY
        if self._told - self._ranked_at >= due:
            self._rank(explored)
        while self._starts:
            objective, test = self._starts.pop(0)
            for row in np.flatnonzero(explored.tests.ids == test):
                spent = explored.spent.copy()
                spent[row, objective] = True
                self._explored = explored = replace(explored, spent=spent)
                start = explored.tests[row : row + 1]
                point, margin = self._cube.points(start.inputs)[0], explored.margins[row, objective]
                if not self._is_known(objective, point, margin):
                    search = LocalSearch(self._cube, point, float(margin))
                    search.probe(self.rng)
                    self._begun += 1
                    self._searches[self._begun] = _Running(start, objective, search)
                    return self._begun
        return 0

    def _rank(self, explored: Explored) -> None:
        points, starts = self._cube.points(explored.tests.inputs), []
        self._ranked_at = self._told
        # A near miss takes long to stall, and would draw every start until then.
        settled = [running for running in self._searches.values() if running.search.has_settled]
        basins = Basins.concatenate([self._basins, self._basins_of(settled)])
        for objective in self.rng.permutation(explored.margins.shape[1]).tolist():
            own = basins[basins.objectives == objective]
            scores = unexplained(own, points, explored.margins[:, objective], self._cube)
            scores[explored.spent[:, objective]] = 0
            best = np.argsort(-scores, kind="stable")[:_STARTS]
            tests = explored.tests.ids[best[scores[best] > 0]].tolist()
            starts += [(rank, objective, test) for rank, test in enumerate(tests)]
        self._starts = [start[1:] for start in sorted(starts, key=lambda start: start[0])]

    def _basins_of(self, searches: list[_Running]) -> Basins:
        matters = np.zeros((len(searches), self._cube.dim), dtype=bool)
        for own, running in zip(matters, searches, strict=True):
            own[running.search.columns] = True
        return Basins(
            objectives=np.array([running.objective for running in searches], dtype=int),
            centres=np.reshape([running.search.best for running in searches], matters.shape),
            matters=matters,
            margins=np.array([running.search.least for running in searches]),
        )

    def _is_known(self, objective: int, point: Array, margin: float) -> bool:
        """Whether another search has been, or is, near there with a lower margin."""
        basins = Basins.concatenate([self._basins, self._basins_of(list(self._searches.values()))])
        basins = basins[(basins.objectives == objective) & (basins.margins < margin)]
        return bool(contain(basins, point, self._cube).any())

    def _end(self, number: int) -> None:
        basin = self._basins_of([self._searches.pop(number)])
        if basin.matters.any():
            self._basins = Basins.concatenate([self._basins, basin])[-_BASINS:]
