"""The tests that other jobs have run on the same set-up, from which an estimate learns the risk."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import ending_margin_name
from policyfuzz_services.jobs.scores import ScoredCases
from policyfuzz_services.jobs.subject import Subject
from policyfuzz_services.metrics.store import segments
from policyfuzz_services.metrics.store.directory import (
    IS_CRASH,
    IS_PASS,
    CampaignDirectory,
    sample_rows,
)
from policyfuzz_services.reporting.endings import robot_endings
from policyfuzz_services.rollout.evaluator import Evaluator

_MAX_TESTS = 10_000


def earlier_tests(subject: Subject, evaluator: Evaluator) -> list[ScoredCases]:
    """Returns a sample of the campaign's tests, and of those of a sign-off's earlier stages."""
    return [*_campaign_tests(subject), *_stage_tests(evaluator)]


def _stage_tests(evaluator: Evaluator) -> list[ScoredCases]:
    """Returns a sample of the triage's and the envelope's tests, whatever their batches were."""
    kept: list[ScoredCases] = []
    for cases, results in evaluator.other_tests():
        scored = ScoredCases.of(cases, results, list(evaluator.info.requirements))
        scored = ScoredCases.concatenate([*kept, replace(scored, extras={})])
        kept = [scored[np.unique(scored.cases.hashes(), return_index=True)[1][:_MAX_TESTS]]]
    return kept


def _campaign_tests(subject: Subject) -> list[ScoredCases]:
    """Returns a sample of the campaign's tests; none if there is no search, or a stale one."""
    if not (subject.search and subject.folder):
        return []
    directory, kept = CampaignDirectory(subject.folder), list[ScoredCases]()
    columns = [name for name in directory.columns() if name not in segments.TRAJECTORY_COLUMNS]
    for table in filter(len, directory.tables(columns, IS_PASS | IS_CRASH)):
        scored = _scored_table(table, subject.manifest.environment)
        scored = ScoredCases.concatenate([*kept, replace(scored, extras={})])
        kept = [scored[sample_rows(scored.cases.ids, _MAX_TESTS)]]
    return kept


def _scored_table(table: pa.Table, info: EnvironmentInfo) -> ScoredCases:
    """Returns the scores of stored tests, with the crash rule's margin if it can be restored."""
    results = segments.results_from_table(table)
    if endings := robot_endings(info):
        margins = [results.extras[ending_margin_name(name)] for name in endings]
        results = replace(results, rule_margins=np.min(margins, axis=0))
    return ScoredCases.of(segments.cases_from_table(table, info), results, list(info.requirements))
