"""The page of one test. A replay job makes its video and its plot."""

import io
import itertools
import threading
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

import cachetools
import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard import access
from policyfuzz_services.dashboard.job_pages import job_named
from policyfuzz_services.dashboard.site import Site, site
from policyfuzz_services.dashboard.stored import StoredCampaign
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import ConflictError, NotFoundError
from policyfuzz_services.domain.summary import ColumnRange, Query
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec
from policyfuzz_services.jobs.replay.plots import TimeAxis
from policyfuzz_services.jobs.replay.report import recording_notices
from policyfuzz_services.reporting import case_text

pages = flask.Blueprint("case", __name__)

VIEW = "view"
"""Begins the ids of these replay jobs."""
_FRAMES, _PLOT = "frames.zip", "signals.png"


@dataclass(frozen=True)
class _Recording:
    frames: dict[int, bytes]
    plot: bytes
    axis: TimeAxis
    replay: Replay


@pages.get("/test/<int:test>/<path:name>")
def show(test: int, name: str) -> str:
    campaign = StoredCampaign(name)
    if test >= campaign.overview.summary.tests:
        raise NotFoundError(f"The campaign {name!r} has not stored a test {test}.")
    only = [ColumnRange(column="id", low=test, high=test)]
    (row,) = site().queries.tests(Query(campaign=name, ranges=only)).tests
    job = None
    with suppress(NotFoundError):
        job = job_named(_job_name(campaign, test))
    recording = _recording(site(), job.id) if job and job.status == "finished" else None
    options = (
        "--video test.gif --plot test.png" + " --trust-code" * campaign.manifest.spec.names_code
    )
    return flask.render_template(
        "case.html",
        campaign=campaign,
        test=row,
        sentences=case_text.sentences(row, campaign.manifest),
        failure_step=case_text.failure_step(row),
        inputs=case_text.inputs_table(row, campaign.info),
        requirements=case_text.requirements_table(row, campaign.info),
        command=f"policyfuzz replay {site().typed(name)} {test} {options}",
        job=job,
        recording=recording,
        notices=recording and recording_notices(recording.replay),
        # A link from another site must not start work, which may run the campaign's code.
        starts_itself=not access.is_from_another_site(),
    )


@pages.post("/test/<int:test>/<path:name>")
def replay(test: int, name: str) -> ResponseReturnValue:
    job = _job_name(StoredCampaign(name), test)
    work = ReplaySpec(campaign=name, ids=[test], video=_FRAMES, plot=_PLOT)
    try:
        site().jobs.submit(JobSpec(replay=work, workers=1), job)
    except ConflictError:
        site().jobs.resume(job)
    return flask.redirect(flask.url_for(".show", test=test, name=name), 303)


@pages.get("/recording/<job>/<int:step>.jpg")
def frame(job: str, step: int) -> flask.Response:
    if not (picture := _recording(site(), job).frames.get(step)):
        raise NotFoundError(f"The video has no frame of step {step}.")
    return _picture(picture, "image/jpeg")


@pages.get("/recording/<job>/signals.png")
def signals(job: str) -> flask.Response:
    return _picture(_recording(site(), job).plot, "image/png")


def _job_name(campaign: StoredCampaign, test: int) -> str:
    return f"{VIEW}-{campaign.tag}-{test}"


def _picture(data: bytes, kind: str) -> flask.Response:
    return flask.Response(data, headers={"Cache-Control": "private, max-age=3600"}, mimetype=kind)


def _size(recording: _Recording) -> int:
    return sum(map(len, [recording.plot, *recording.frames.values()]))


@cachetools.cached(cachetools.LRUCache(128 * limits.MIB, _size), lock=threading.Lock())
def _recording(own: Site, job: str) -> _Recording:
    if not job.startswith(f"{VIEW}-"):
        raise NotFoundError(f"The job {job!r:.80} made no recording.")
    by_name = itertools.groupby(own.jobs.files(job), lambda chunk: PurePosixPath(chunk.path).name)
    files = {name: b"".join(chunk.data for chunk in chunks) for name, chunks in by_name}
    with zipfile.ZipFile(io.BytesIO(files[_FRAMES])) as archive:
        frames = {int(PurePosixPath(name).stem): archive.read(name) for name in archive.namelist()}
    replayed = Replay.model_validate_json(own.jobs.result(job))
    return _Recording(frames, files[_PLOT], TimeAxis.of(files[_PLOT]), replayed)
