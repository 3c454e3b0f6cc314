"""How far a search has come: the least margins, and the last failure of a new kind."""

from typing import Any

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failure_kinds import FailureKinds
from policyfuzz_services.domain.margins import UNBOUNDED, named_margins
from policyfuzz_services.domain.records import Cases, Results


class SearchTotals:
    saved = ("_tests", "_least", "_kinds", "_last_new")

    def __init__(self, info: EnvironmentInfo) -> None:
        self._requirements = list(info.requirements)
        self._tests = 0
        self._least: dict[str, float] = {}
        self._kinds = FailureKinds(info)
        self._last_new: int | None = None

    def add(self, cases: Cases, results: Results) -> None:
        self._tests += len(cases)
        if (complete := results.complete).any():
            for name, margins in named_margins(self._requirements, results).items():
                least = min(float(margins[complete].min()), self._least.get(name, UNBOUNDED))
                self._least |= {name: least} if least < UNBOUNDED else {}
        if (new := self._kinds.add(cases, results)[0]).any():
            self._last_new = int(cases.ids[new][-1])

    def fields(self, tests: int) -> dict[str, Any]:
        """Returns its part of a summary; none if the campaign began before these were counted."""
        since = None if self._last_new is None else tests - 1 - self._last_new
        found = {"least_margins": dict(self._least), "tests_since_new_kind": since}
        return found if tests == self._tests else {}
