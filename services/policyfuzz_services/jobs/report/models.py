"""The parameters and the result of a report."""

from pathlib import Path
from typing import Annotated

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.jobs.declaration import FileReference, JobParameters
from policyfuzz_services.jobs.options import Option
from policyfuzz_services.metrics.store.job_results import refuse_non_report_file


class ReportSpec(JobParameters):
    """What a report is asked to cover, and where it goes."""

    inputs, outputs = ("folders",), ("out",)

    folders: Annotated[
        list[str], Option("DIR", keyword="paths", command="argument", python="variadic")
    ]
    """A campaign, a study, or several studies."""
    out: Annotated[str | None, Option("FILE.html", default="DIR/report.html")] = None
    """The report's file."""
    exact: Annotated[bool, Option()] = False
    """Cluster every crash, however many, and not a seeded sample; this is slow."""

    def refuse_existing_output(self, out: Path) -> None:
        """Refuses an existing file at `out`, unless that file is an earlier report."""
        refuse_non_report_file(out)


class Measured(Model):
    """One campaign of a report, with its metrics."""

    directory: FileReference
    benchmark: str
    strategy: str
    seed: int
    errors: int
    metrics: dict[str, int | float | None]
    """The metrics by name, with None for one that is undefined."""


class Report(WithNotices):
    """The result of a report: the files that it wrote, and what it found."""

    file: FileReference
    """The HTML file."""
    tables: FileReference
    """The folder of the tables as CSV and LaTeX."""
    finding: list[str]
    """The findings as sentences, the main one first."""
    gate: Gate | None = omitted_unless_set(None)
    """The gate of the stored sign-off or estimate that the report opens with, if there is one."""
    campaigns: list[Measured]
