"""The job that writes the HTML report of a campaign or of studies."""

from typing import TYPE_CHECKING, Any

from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.report.models import Report, ReportSpec
from policyfuzz_services.runtime.files import expand_user_path

if TYPE_CHECKING:
    from policyfuzz_services.jobs.request import Request


class ReportJob(Job[ReportSpec, Report]):
    """Write an HTML report of a campaign, a study, or several studies pooled."""

    name = "report"
    spec, result = ReportSpec, Report
    work = "job:report"
    text = "report:report_lines"
    subject = "none"

    def request(self, arguments: dict[str, Any], server: str | None = None) -> "Request":
        """Returns the request, in which a folder appears once, however often and however spelt."""
        folders = {expand_user_path(path).resolve(): path for path in arguments["folders"]}
        return super().request(arguments | {"folders": list(folders.values())}, server)
