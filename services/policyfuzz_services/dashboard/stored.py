"""A campaign as the pages need it: its overview, its state now, and what jobs have found."""

import hashlib
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.notices.campaigns import DAMAGED_RESULT
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.report import findings
from policyfuzz_services.jobs.report.evidence import Evidence, Verdicts, read_evidence_from
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.jobs.triage.models import TRIAGES, Triage
from policyfuzz_services.metrics.store.job_results import ResultSeries
from policyfuzz_services.reporting.tables import Table
from policyfuzz_services.runtime.files import damaged_file_error, parse_document


def tag_of(campaign: str, created: str) -> str:
    """Stands in the ids of a campaign's jobs, since a job does not name its campaign."""
    return hashlib.sha256(f"{campaign}\n{created}".encode()).hexdigest()[:10]


def tags_in(job: str) -> list[str]:
    """The words of a job's id that may be its campaign's tag."""
    return job.split("-")[1:-1]


def current(stored: Summary) -> Summary:
    """The totals of a running campaign are newer than those of its checkpoint."""
    if stored.active:
        # A job's campaign is unknown to the campaign service.
        with (
            suppress(NotFoundError),
            closing(own for own in site().campaigns.watch(stored.id)) as now,
        ):
            return next(now).replace(id=stored.id)
    return stored


class StoredCampaign:
    """For one request."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.overview = site().queries.overview(name)
        self.manifest, self.info = self.overview.manifest, self.overview.manifest.environment
        self.tag = tag_of(name, self.manifest.created)
        self.version = f"{self.tag}-{self.overview.summary.tests}"
        self.damage: list[Notice] = []
        """Of the results that have been asked for."""

    @cached_property
    def summary(self) -> Summary:
        return current(self.overview.summary)

    @cached_property
    def artifacts(self) -> dict[str, str]:
        """The version of each, by its path."""
        return {own.path: own.version for own in site().queries.artifacts(self.name)}

    @cached_property
    def jobs(self) -> list[JobSummary]:
        return newest_first(job for job in site().jobs.summaries() if self.tag in tags_in(job.id))

    @cached_property
    def triage(self) -> Triage | None:
        """The latest triage."""
        for path in reversed(TRIAGES.among(self.artifacts)):
            try:
                return parse_document(self.file(path), Triage, path)
            except (ValueError, KeyError, TypeError) as error:
                self.damage.append(
                    DAMAGED_RESULT(cause=damaged_file_error(path, error, TRIAGES.remedy))
                )
            except SetupError as error:
                self.damage.append(DAMAGED_RESULT(cause=error))
        return None

    @cached_property
    def evidence(self) -> Evidence:
        try:
            return read_evidence_from(self.artifacts, self.file)
        except SetupError as error:
            self.damage.append(DAMAGED_RESULT(cause=error))
            return Evidence()

    def version_of(self, series: ResultSeries[Any]) -> str:
        """Returns a text that changes whenever a result of this kind is added."""
        return " ".join(self.artifacts[path] for path in series.among(self.artifacts))

    @cached_property
    def finding(self) -> list[str]:
        first_crash = (self.overview.first_crash or 0) + 1
        own = findings.finding_sentences(self.overview, self.evidence.estimate, first_crash)
        return [*self._verdicts.opening(), *own]

    @property
    def verdicts(self) -> Table:
        return self._verdicts.table()

    @property
    def notices(self) -> list[Notice]:
        own = findings.campaign_notices(self.overview, self.evidence)
        return [*self.damage, *own]

    def file(self, path: str) -> bytes:
        return b"".join(site().queries.artifact(self.name, path))

    @cached_property
    def _verdicts(self) -> Verdicts:
        return Verdicts(self.overview, self.evidence)


def newest_first(jobs: Iterable[JobSummary]) -> list[JobSummary]:
    return sorted(jobs, key=lambda job: job.created, reverse=True)
