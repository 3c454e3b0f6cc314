"""The page of a job: its progress, and then its result."""

import re
from contextlib import closing

import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard import downloads
from policyfuzz_services.dashboard.campaign_pages import TABS
from policyfuzz_services.dashboard.site import site
from policyfuzz_services.dashboard.stored import tag_of, tags_in
from policyfuzz_services.domain.errors import NotFoundError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.jobs.registry import ANY_FOLDER, KINDS
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.reporting.job_text import text_of

pages = flask.Blueprint("job", __name__, url_prefix="/job")

# These lines name files that lie in the job's own folder.
_OF_FILES = ("Next: ", "Report: ", "Tables: ", "Saved in ")


def job_named(name: str) -> JobSummary:
    with closing(own for own in site().jobs.watch(name)) as now:
        return next(now)


def without_folders(text: str) -> str:
    return re.sub(f"{ANY_FOLDER}/", "", text)


@pages.get("/<name>")
def show(name: str) -> str:
    job = job_named(name)
    result = _result(job) if job.status == "finished" else None
    lines = without_folders(text_of(result)).splitlines() if result else []
    campaign = next(
        (
            own.id
            for own in site().queries.listing()
            if tag_of(own.id, own.created) in tags_in(name) or own.id == name
        ),
        None,
    )
    return flask.render_template(
        "job.html",
        job=job,
        lines=[line for line in lines if not line.startswith(_OF_FILES)],
        has_report=bool(result and _report_file(result)),
        campaign=campaign,
        tab=TABS.get(job.kind) if campaign else None,
    )


@pages.get("/<name>/report")
def report(name: str) -> ResponseReturnValue:
    if not (file := _report_file(_result(job_named(name)))):
        raise NotFoundError(f"The job {name!r} wrote no report.")
    parts = (chunk.data for chunk in site().jobs.files(name) if chunk.path == file)
    return downloads.attachment(parts, "report.html")


@pages.post("/<name>/<any(cancel, resume):action>")
def act(name: str, action: str) -> ResponseReturnValue:
    (site().jobs.cancel if action == "cancel" else site().jobs.resume)(name)
    return flask.redirect(flask.url_for(".show", name=name), 303)


def _result(job: JobSummary) -> Model:
    return KINDS[job.kind].result.model_validate_json(site().jobs.result(job.id))


def _report_file(result: Model) -> str | None:
    own = getattr(result, "report", result)
    return own.file if isinstance(own, Report) else own if isinstance(own, str) else None
