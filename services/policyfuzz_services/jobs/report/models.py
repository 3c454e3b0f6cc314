"""What a report is asked, and what it says of itself."""

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.jobs.declaration import JobParameters


class ReportSpec(JobParameters):
    inputs, outputs = ("folders",), ("out",)

    folders: list[str]
    out: str | None = None
    exact: bool = False


class Measured(Model):
    """One campaign in a report."""

    directory: str
    benchmark: str
    strategy: str
    seed: int
    errors: int
    metrics: dict[str, int | float | None]
    """None where a metric is undefined."""


class Report(WithNotices):
    file: str
    tables: str
    """The folder of the tables as CSV and LaTeX."""
    finding: list[str]
    gate: Gate | None = omitted_unless_set(None)
    """The stored gate that it opens with, if there is one."""
    campaigns: list[Measured]
