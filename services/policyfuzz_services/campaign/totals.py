"""A campaign's running totals, and the digest of its tests."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from policyfuzz_services.campaign.cautions import broken_counts, count_evidence
from policyfuzz_services.domain import limits, records
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failure_kinds import FailureKinds
from policyfuzz_services.domain.failures import UNBOUNDED, named_margins
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.notices import campaigns as kinds
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases, Outcome, Phase, Results, Tests, Verdict
from policyfuzz_services.domain.state import StoredKeys
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.rollout.random_cases import has_fixed_env_seed


class Totals:
    """The counts, the different crashes and the digest of all of a campaign's tests so far."""

    saved: ClassVar[StoredKeys] = {
        "counts": "counts",
        "digest": "_digest",
        "cases": "_crash_cases",
        "trajectories": "_crash_trajectories",
        "kept_bytes": "_kept_bytes",
        "searched": "_has_searched",
        "error": "_first_error",
        "search_totals": "_search_totals",
    }

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._has_one_seed = has_fixed_env_seed(manifest.spec, manifest.environment.input_space)
        self.counts = {"tests": 0, "errors": 0}
        self._digest = b""
        self._crash_cases = HashSet()
        self._crash_trajectories = HashSet()
        self._kept_bytes = 0
        self._has_searched = False
        self._first_error = ""
        self._search_totals = _SearchTotals(manifest.environment)

    def add(self, tests: Tests) -> Tests:
        """Counts the tests, and returns them with only the trajectories that are to be stored."""
        cases, results = tests.proposals.cases, tests.results
        error_rows = np.flatnonzero([bool(error) for error in results.errors])
        added = {
            "tests": len(tests),
            **count_evidence(results),
            "valid": (results.verdicts == Verdict.VALID).sum(),
            "unconfirmed": (results.verdicts == Verdict.UNCONFIRMED).sum(),
            "stopped": (results.outcomes == Outcome.STOPPED).sum(),
            "invalid": (results.outcomes == Outcome.INVALID).sum(),
            "errors": len(error_rows),
        }
        for name, count in added.items():
            self.counts[name] = self.counts.get(name, 0) + int(count)
        self._search_totals.add(cases, results)
        counted = results.counted
        self._crash_cases.add(cases[counted].hashes())
        self._crash_trajectories.add(results.trajectory_hashes[counted])
        self._digest = records.extend_digest(
            self._digest,
            cases,
            returns=results.returns,
            outcomes=results.outcomes,
            verdicts=results.verdicts,
            steps=results.steps,
        )
        self._has_searched |= bool((tests.proposals.phases == Phase.SEARCH).any())
        if len(error_rows) and not self._first_error:
            row = error_rows[0]
            test = f"Test {cases.ids[row]} ({self._manifest.environment.show_case(cases, row)})"
            self._first_error = f"{test} ended in an error. {results.errors[row]}"
        return replace(tests, results=self._trim_for_storage(results))

    def summarise(self, summary: Summary, notices: list[Notice]) -> Summary:
        """Returns the summary with the totals. `notices` come after those about the totals."""
        spec, counts = self._manifest.spec, self.counts
        return summary.replace(
            **{name: count for name, count in counts.items() if name in Summary.model_fields},
            **self._search_totals.summary_fields(counts["tests"]),
            broken=broken_counts(self._manifest.environment.requirements, counts),
            unique_crashes=len(self._crash_cases),
            distinct_crashes=len(self._crash_trajectories),
            digest=self._digest.hex(),
            notices=apply_waivers([*self._notices(summary), *notices], spec.accept),
        )

    def _notices(self, summary: Summary) -> list[Notice]:
        """Returns the notices that follow from the totals and from the status in `summary`."""
        spec, counts = self._manifest.spec, self.counts
        notices = [kinds.TEST_ERROR(error=self._first_error)] if self._first_error else []
        if summary.status == "finished" and counts["tests"] and not self._has_searched:
            notices.append(
                kinds.SEARCH_NOT_GUIDED(strategy=spec.strategy, initial_size=spec.initial_size)
            )
        if unconfirmed := counts.get("unconfirmed"):
            notices.append(
                kinds.UNCONFIRMED_CRASHES(unconfirmed=unconfirmed, crashes=counts["crashes"])
            )
        if summary.reason == "exhausted" and not spec.vary_env_seed:
            notices.append(kinds.ONE_ENV_SEED(seed=spec.env_seed))
        elif summary.status == "finished" and not len(self._crash_cases) and self._has_one_seed:
            # One seed is the default for a search, and matters only once a gate is asked for.
            notices.append(kinds.ONE_ENV_SEED(seed=spec.env_seed).replace(severity="information"))
        if self._kept_bytes > spec.keep_megabytes * limits.MIB:
            notices.append(kinds.STATES_NOT_KEPT(megabytes=spec.keep_megabytes))
        return notices

    def _trim_for_storage(self, results: Results) -> Results:
        """Returns the results without descriptors, and with the trajectories of crashes only.

        Once those exceed `keep_megabytes`, their states are dropped and their actions kept.
        """
        trajectories = results.trajectories
        if trajectories is not None:
            info = self._manifest.environment
            row_bytes = info.trajectory_bytes // (info.horizon + 1) - 8 * len(info.recorded_signals)
            sizes = trajectories.lengths * results.crashed * row_bytes
            totals = self._kept_bytes + np.cumsum(sizes)
            self._kept_bytes = int(totals[-1])
            within = totals <= self._manifest.spec.keep_megabytes * limits.MIB
            trajectories = records.drop_states(trajectories.only(results.crashed), ~within)
        return replace(results, trajectories=trajectories, descriptors=None)


class _SearchTotals:
    """How far a search has come: the least margins, and the last failure of a new kind."""

    saved: ClassVar[StoredKeys] = {
        "tests": "_tests",
        "least_margins": "_least_margins",
        "failure_kinds": "_failure_kinds",
        "last_new_kind": "_last_new_kind",
    }

    def __init__(self, info: EnvironmentInfo) -> None:
        self._requirements = list(info.requirements)
        self._tests = 0
        self._least_margins: dict[str, float] = {}
        self._failure_kinds = FailureKinds(info)
        self._last_new_kind: int | None = None

    def add(self, cases: Cases, results: Results) -> None:
        """Updates the least margins and the known kinds of failure with a batch of results."""
        self._tests += len(cases)
        if (complete := results.complete).any():
            for name, margins in named_margins(self._requirements, results).items():
                least = float(margins[complete].min())
                if least < self._least_margins.get(name, UNBOUNDED):
                    self._least_margins[name] = least
        if (is_new := self._failure_kinds.add(cases, results)[0]).any():
            self._last_new_kind = int(cases.ids[is_new][-1])

    def summary_fields(self, tests: int) -> dict[str, Any]:
        """Returns these totals as fields of a `Summary`, if they cover all of its `tests`.

        They do not in a campaign that began before they were counted.
        """
        if tests != self._tests:
            return {}
        since = None if self._last_new_kind is None else tests - 1 - self._last_new_kind
        return {"least_margins": dict(self._least_margins), "tests_since_new_kind": since}
