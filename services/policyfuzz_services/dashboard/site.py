"""The services that the dashboard shows, and a campaign as the pages read it from them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import flask

from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.failures import ending_margin_name
from policyfuzz_services.domain.notices.campaigns import DAMAGED_RESULT
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.services import Campaigns, Queries
from policyfuzz_services.domain.summary import ColumnRange, Query, Summary
from policyfuzz_services.jobs.estimate.report import estimate_motion
from policyfuzz_services.jobs.report import findings
from policyfuzz_services.jobs.report.evidence import Evidence, Verdicts, read_evidence_from
from policyfuzz_services.jobs.service import Jobs
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.jobs.triage.models import TRIAGES, Triage
from policyfuzz_services.metrics.store.job_results import ResultSeries
from policyfuzz_services.reporting.endings import robot_endings
from policyfuzz_services.reporting.motion.report import motion_sentences
from policyfuzz_services.runtime.files import damaged_file_error, parse_document

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Site:
    """What one dashboard shows: the services of a folder or of a server, and how to name them."""

    campaigns: Campaigns
    jobs: Jobs
    queries: Queries
    location: str
    """The folder or the server's address, as the pages show it."""
    command_arguments: Callable[[str], str]
    """Returns the arguments by which a shell command names the campaign with this id."""
    first_command: str
    """A command that starts a campaign here, which is shown while there is none."""
    new_campaign_id: Callable[[str], str] = str
    """Returns the id that a new campaign of this name gets."""
    stop_other_process: Callable[[str], None] = lambda campaign: None
    """Stops the campaign with this id, if another program than the campaign service runs it."""


def current_site() -> Site:
    """Returns the site of the request that is being answered."""
    site: Site = flask.current_app.extensions["policyfuzz"]
    return site


def job_summary(name: str) -> JobSummary:
    """Returns the present summary of the job with this id."""
    return _first_of_watch(current_site().jobs.watch(name))


def live_summary(stored: Summary) -> Summary:
    """Returns a campaign's totals as of now, which may be newer than its checkpoint's."""
    if stored.active:
        # The campaign service does not know a job's campaign, and takes another program's for dead.
        with suppress(NotFoundError):
            live = _first_of_watch(current_site().campaigns.watch(stored.id))
            if live.reason != "killed":
                return live
    return stored


def is_job_of(job: JobSummary, campaign: str, created: str) -> bool:
    """Returns whether a job belongs to this campaign, and not to an earlier one of its name."""
    # A sign-off's job is older than the campaign that it makes, which has the job's id.
    return job.campaign == campaign and (job.id == campaign or job.created >= created)


def newest_first(jobs: Iterable[JobSummary]) -> list[JobSummary]:
    """Returns the jobs sorted by the time of their submission, the newest first."""
    return sorted(jobs, key=lambda job: job.created, reverse=True)


class CampaignView:
    """One campaign during one request. Each part is fetched when a page first asks for it."""

    def __init__(self, name: str) -> None:
        """Loads the overview of the named campaign from the current site."""
        self.name = name
        self.overview = current_site().queries.overview(name)
        self.manifest, self.info = self.overview.manifest, self.overview.manifest.environment
        identity = f"{name}\n{self.manifest.created}"
        self.cache_key = hashlib.sha256(identity.encode()).hexdigest()[:10]
        """Differs between campaigns, even between two that have had the same name."""
        self.version = f"{self.cache_key}-{self.overview.summary.tests}"
        """Changes whenever the campaign stores more tests."""
        self.damage: list[Notice] = []
        """A notice for each damaged result that has been read so far."""

    @cached_property
    def summary(self) -> Summary:
        """The campaign's totals as of now."""
        return live_summary(self.overview.summary)

    @cached_property
    def artifacts(self) -> dict[str, str]:
        """The version of each of the campaign's files, by its path."""
        artifacts = current_site().queries.artifacts(self.name)
        return {artifact.path: artifact.version for artifact in artifacts}

    @cached_property
    def jobs(self) -> list[JobSummary]:
        """The jobs on this campaign, the newest first."""
        jobs = current_site().jobs.summaries()
        return newest_first(job for job in jobs if is_job_of(job, self.name, self.manifest.created))

    @cached_property
    def triage(self) -> Triage | None:
        """The campaign's latest triage that is not damaged, if it has one."""
        for path in reversed(TRIAGES.select_paths(self.artifacts)):
            try:
                return parse_document(self.read_file(path), Triage, path)
            except (ValueError, KeyError, TypeError) as error:
                cause = damaged_file_error(path, error, TRIAGES.remedy)
                self.damage.append(DAMAGED_RESULT(cause=cause))
            except SetupError as error:
                self.damage.append(DAMAGED_RESULT(cause=error))
        return None

    @cached_property
    def evidence(self) -> Evidence:
        """The campaign's stored estimates, envelopes and verdicts; none if one is damaged."""
        try:
            return read_evidence_from(self.artifacts, self.read_file)
        except SetupError as error:
            self.damage.append(DAMAGED_RESULT(cause=error))
            return Evidence()

    @cached_property
    def verdicts(self) -> Verdicts:
        """The verdict on the crash rule and on each requirement."""
        return Verdicts(self.overview, self.evidence, self._count_endings())

    @cached_property
    def finding(self) -> list[str]:
        """The sentences at the top of the campaign's page, which say what it has found."""
        first_crash = (self.overview.first_crash or 0) + 1
        estimate, ended = self.evidence.estimate, self.verdicts.ended
        sentences = findings.finding_sentences(self.overview, estimate, first_crash, ended)
        return [*self.verdicts.opening(), *sentences, *motion_sentences(estimate_motion(estimate))]

    @property
    def notices(self) -> list[Notice]:
        """The notices about the campaign and its results, those about damage first."""
        notices = findings.campaign_notices(self.overview, self.evidence)
        return [*self.damage, *notices]

    def results_version(self, series: ResultSeries[Any]) -> str:
        """Returns a text that changes whenever a result of this kind is added."""
        return " ".join(self.artifacts[path] for path in series.select_paths(self.artifacts))

    def read_file(self, path: str) -> bytes:
        """Returns the content of one of the campaign's files."""
        return b"".join(current_site().queries.artifact(self.name, path))

    def _count_endings(self) -> dict[str, int]:
        """Returns how many of the campaign's tests met each of its robot's endings."""
        counts = dict.fromkeys(robot_endings(self.info), self.overview.met_crash_rule)
        if len(counts) > 1 and self.overview.met_crash_rule:
            for ending in counts:
                is_met = ColumnRange(
                    column=f"extra_{ending_margin_name(ending)}", high=-math.ulp(0)
                )
                query = Query(campaign=self.name, outcome="crash", ranges=[is_met], limit=1)
                counts[ending] = current_site().queries.tests(query).total
        return counts


def _first_of_watch(summaries: Iterator[T]) -> T:
    """Returns the first summary of a watch, which is the present one, and ends the watch."""
    with closing(summary for summary in summaries) as watch:
        return next(watch)
