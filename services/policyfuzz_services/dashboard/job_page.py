"""The page of a job: its progress, and then its result."""

import re

import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard.campaign_pages import RESULT_TABS, download_response
from policyfuzz_services.dashboard.site import current_site, is_job_of, job_summary
from policyfuzz_services.domain.errors import NotFoundError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.jobs.declaration import ANY_FOLDER
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.summary import JobSummary

pages = flask.Blueprint("job", __name__)

# How the lines of a result begin that name files in the job's own folder.
_FILE_LINE_STARTS = ("Next: ", "Report: ", "Tables: ", "Saved in ")


@pages.get("/job/<name>")
def job_page(name: str) -> str:
    """Renders a job's progress, or its result once it has finished."""
    job = job_summary(name)
    result = _fetch_result(job) if job.status == "finished" else None
    lines = without_folders(JOBS[job.kind].format(result)).splitlines() if result else []
    listing = current_site().queries.listing()
    has_campaign = any(is_job_of(job, entry.id, entry.created) for entry in listing)
    return flask.render_template(
        "job.html",
        job=job,
        lines=[line for line in lines if not line.startswith(_FILE_LINE_STARTS)],
        has_report=bool(result and _report_file(result)),
        campaign=job.campaign if has_campaign else None,
        tab=RESULT_TABS.get(job.kind) if has_campaign else None,
    )


@pages.get("/job/<name>/report")
def download_report(name: str) -> ResponseReturnValue:
    """Sends the HTML report that a finished job wrote, as a file to save."""
    if not (file := _report_file(_fetch_result(job_summary(name)))):
        raise NotFoundError(f"The job {name!r} wrote no report.")
    parts = (chunk.data for chunk in current_site().jobs.files(name) if chunk.path == file)
    return download_response(parts, "report.html")


@pages.post("/job/<name>/<any(cancel, resume):action>")
def cancel_or_resume(name: str, action: str) -> ResponseReturnValue:
    """Cancels or resumes a job, and redirects to its page."""
    if action == "cancel":
        current_site().jobs.cancel(name)
    else:
        current_site().jobs.resume(name)
    return flask.redirect(flask.url_for(".job_page", name=name), 303)


def without_folders(text: str) -> str:
    """Removes the placeholders for a job's input and output folders from the paths in a text."""
    return re.sub(f"{ANY_FOLDER}/", "", text)


def _fetch_result(job: JobSummary) -> Model:
    """Returns the result of a finished job, as the model of its kind."""
    model: type[Model] = JOBS[job.kind].result
    return model.model_validate_json(current_site().jobs.result(job.id))


def _report_file(result: Model) -> str | None:
    """Returns the path of the HTML report that a job's result names, if it names one."""
    report = getattr(result, "report", result)
    if isinstance(report, Report):
        return report.file
    return report if isinstance(report, str) else None
