"""The job that compares strategies. See docs/study/studies.md."""

from typing import Any

from policyfuzz_services.domain.exit_status import GateFlags, campaign_exit_status
from policyfuzz_services.domain.gates import worst_gate
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.study.models import Study, StudyArguments, StudySpec


class StudyJob(Job[StudySpec, Study]):
    """Compare strategies under one budget, and write the report.

    Options override the study FILE. To continue a study, or to add repeats or strategies, give its
    folder as FILE or repeat the command with the same --out.
    """

    name = "study"
    spec, result = StudySpec, Study
    work = "job:study"
    text = "report:study_lines"
    subject = "setup"
    setup_flags = ("agent", "validator", "strategy", "tests", "time", "batch_size", "initial_size")
    arguments = StudyArguments
    builder = "request:study_request"
    has_crash_gate = True
    reports_campaigns = True

    def exit_status(self, result: Study, flags: GateFlags) -> int:
        """Returns the highest exit status among the study's campaigns."""
        return max(campaign_exit_status(summary, flags) for summary in result.campaigns)

    def document(self, result: Study, flags: GateFlags) -> dict[str, Any]:
        """Returns the study's report for `--json`, with the worst of its campaigns' gates."""
        gate = worst_gate(map(flags.decide, result.campaigns))
        return result.report.model_dump(mode="json") | {"gate": gate}

    def return_value(self, result: Study) -> Report:
        """Returns the study's report, for the Python function."""
        return result.report
