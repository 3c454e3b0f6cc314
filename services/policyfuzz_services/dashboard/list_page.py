"""The first page: all campaigns and jobs."""

import flask

from policyfuzz_services.dashboard.case_page import VIEW
from policyfuzz_services.dashboard.site import site
from policyfuzz_services.dashboard.stored import current, newest_first, tag_of, tags_in

pages = flask.Blueprint("list", __name__)


@pages.get("/")
def show() -> str:
    listed = [
        own.replace(summary=own.summary and current(own.summary))
        for own in site().queries.listing()
    ]
    listed.sort(
        key=lambda own: (bool(own.summary and own.summary.active), own.created), reverse=True
    )
    tags = {tag_of(own.id, own.created): own.id for own in listed}
    jobs = [
        (job, next((tags[word] for word in tags_in(job.id) if word in tags), None))
        for job in newest_first(site().jobs.summaries())
        if job.active or not job.id.startswith(f"{VIEW}-")
    ]
    return flask.render_template("list.html", campaigns=listed, jobs=jobs)
