"""What a report is asked, and what it says of itself."""

from pathlib import Path
from typing import Annotated

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.jobs.declaration import (
    FileReference,
    JobParameters,
)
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
        refuse_non_report_file(out)


class Measured(Model):
    """One campaign in a report."""

    directory: FileReference
    benchmark: str
    strategy: str
    seed: int
    errors: int
    metrics: dict[str, int | float | None]
    """None where a metric is undefined."""


class Report(WithNotices):
    file: FileReference
    tables: FileReference
    """The folder of the tables as CSV and LaTeX."""
    finding: list[str]
    gate: Gate | None = omitted_unless_set(None)
    """The stored gate that it opens with, if there is one."""
    campaigns: list[Measured]
