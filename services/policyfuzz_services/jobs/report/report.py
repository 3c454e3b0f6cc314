"""The result of a report as text for a terminal."""

from pathlib import Path

from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import shell_quote


def report_lines(report: Report) -> list[str]:
    """Returns the report's findings, its notices and the paths of its files, a line each."""
    return [
        *report.finding,
        *notice_text.format_notices(report.notices),
        f"Report: {shell_quote(Path(report.file))}",
        f"Tables: {shell_quote(Path(report.tables))} (CSV and LaTeX)",
    ]
