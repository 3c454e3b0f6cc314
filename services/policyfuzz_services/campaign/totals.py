"""A campaign's running totals, and the digest of its tests.

How far a search has come: the least margins, and the last failure of a new kind.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from policyfuzz_services.campaign.cautions import broken_counts, count_evidence
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failure_kinds import FailureKinds
from policyfuzz_services.domain.failures import UNBOUNDED, named_margins
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.notices.campaigns import (
    ONE_ENV_SEED,
    SEARCH_NOT_GUIDED,
    STATES_NOT_KEPT,
    TEST_ERROR,
    UNCONFIRMED_CRASHES,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import (
    Cases,
    Outcome,
    Phase,
    Results,
    Tests,
    Verdict,
    drop_states,
    extend_digest,
)
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.rollout.random_cases import has_fixed_env_seed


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


class Totals:
    saved = (
        "counts",
        "_digest",
        "_cases",
        "_trajectories",
        "_kept_bytes",
        "_searched",
        "_error",
        "_search_totals",
    )

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._has_one_seed = has_fixed_env_seed(manifest.spec, manifest.environment.input_space)
        self.counts = {"tests": 0, "errors": 0}
        self._digest = b""
        self._cases = HashSet()
        self._trajectories = HashSet()
        self._kept_bytes = 0
        self._searched = False
        self._error = ""
        self._search_totals = SearchTotals(manifest.environment)

    def add(self, tests: Tests) -> Tests:
        """Counts the tests, and returns them with only the trajectories that are to be stored."""
        cases, results = tests.proposals.cases, tests.results
        broken = np.flatnonzero([bool(error) for error in results.errors])
        added = {
            "tests": len(tests),
            **count_evidence(results),
            "valid": (results.verdicts == Verdict.VALID).sum(),
            "unconfirmed": (results.verdicts == Verdict.UNCONFIRMED).sum(),
            "stopped": (results.outcomes == Outcome.STOPPED).sum(),
            "invalid": (results.outcomes == Outcome.INVALID).sum(),
            "errors": len(broken),
        }
        for name, count in added.items():
            self.counts[name] = self.counts.get(name, 0) + int(count)
        self._search_totals.add(cases, results)
        counted = results.counted
        self._cases.add(cases[counted].hashes())
        self._trajectories.add(results.trajectory_hashes[counted])
        self._digest = extend_digest(
            self._digest,
            cases,
            returns=results.returns,
            outcomes=results.outcomes,
            verdicts=results.verdicts,
            steps=results.steps,
        )
        self._searched |= bool((tests.proposals.phases == Phase.SEARCH).any())
        if len(broken) and not self._error:
            row = broken[0]
            case = self._manifest.environment.show_case(cases, row)
            self._error = f"Test {cases.ids[row]} ({case}) ended in an error. {results.errors[row]}"
        return replace(tests, results=self._for_storage(results))

    def summarise(self, summary: Summary, notices: list[Notice]) -> Summary:
        """Returns the summary with the totals. `notices` come after those about the totals."""
        spec, counts = self._manifest.spec, self.counts
        own = [TEST_ERROR(error=self._error)] if self._error else []
        if summary.status == "finished" and counts["tests"] and not self._searched:
            own.append(SEARCH_NOT_GUIDED(strategy=spec.strategy, initial_size=spec.initial_size))
        if unconfirmed := counts.get("unconfirmed"):
            own.append(UNCONFIRMED_CRASHES(unconfirmed=unconfirmed, crashes=counts["crashes"]))
        if summary.reason == "exhausted" and not spec.vary_env_seed:
            own.append(ONE_ENV_SEED(seed=spec.env_seed))
        elif summary.status == "finished" and not len(self._cases) and self._has_one_seed:
            # One seed is the default for a search, and matters only once a gate is asked for.
            own.append(ONE_ENV_SEED(seed=spec.env_seed).replace(severity="information"))
        if self._kept_bytes > spec.keep_megabytes * limits.MIB:
            own.append(STATES_NOT_KEPT(megabytes=spec.keep_megabytes))
        return summary.replace(
            **{name: count for name, count in counts.items() if name in Summary.model_fields},
            **self._search_totals.fields(counts["tests"]),
            broken=broken_counts(self._manifest.environment.requirements, counts),
            unique_crashes=len(self._cases),
            distinct_crashes=len(self._trajectories),
            digest=self._digest.hex(),
            notices=apply_waivers([*own, *notices], spec.accept),
        )

    def _for_storage(self, results: Results) -> Results:
        paths = results.trajectories
        if paths is not None:
            info = self._manifest.environment
            row_bytes = info.trajectory_bytes // (info.horizon + 1) - 8 * len(info.recorded_signals)
            sizes = paths.lengths * results.crashed * row_bytes
            totals = self._kept_bytes + np.cumsum(sizes)
            self._kept_bytes = int(totals[-1])
            within = totals <= self._manifest.spec.keep_megabytes * limits.MIB
            paths = drop_states(paths.only(results.crashed), ~within)
        return replace(results, trajectories=paths, descriptors=None)
