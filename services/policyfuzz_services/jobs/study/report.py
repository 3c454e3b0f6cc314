"""The result of a study as text for a terminal."""

from policyfuzz_services.jobs.report.report import report_lines
from policyfuzz_services.jobs.study.models import Study


def study_lines(study: Study) -> list[str]:
    """Returns the findings, the notices and the paths of a study's report, a line each."""
    return report_lines(study.report)
