"""The page of one test: what broke, its inputs, and the video and plot from a replay job."""

import io
import itertools
import threading
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import cachetools
import flask
import numpy as np
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard.site import CampaignView, Site, current_site, job_summary
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import ConflictError, NotFoundError
from policyfuzz_services.domain.failures import BROKEN_AT, UNBOUNDED, margin_name
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.summary import ColumnRange, Manifest, Query
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec
from policyfuzz_services.jobs.replay.plots import TimeAxis
from policyfuzz_services.jobs.replay.report import recording_notices
from policyfuzz_services.reporting.endings import episode_failures, stored_extras
from policyfuzz_services.reporting.phrases import format_number, join_words
from policyfuzz_services.reporting.tables import Table

pages = flask.Blueprint("case", __name__)

TestRow = Mapping[str, Any]
"""One stored test, as a row of the export."""

_VERDICT_SENTENCES = {
    "valid": "The validator succeeds on the same case, so the failure could be avoided.",
    "unconfirmed": "The validator does not succeed on this case either, so it is not counted.",
    "unchecked": "No validator has shown that it could be avoided.",
}
_OUTCOME_SENTENCES = {
    "stopped": "The strategy stopped this episode early, so it is neither a pass nor a crash.",
    "invalid": "The environment refused this case.",
    "error": "This test ended in an error, which says nothing about the agent.",
}
RECORDING_PREFIX = "view-"
"""How the id begins of a replay job that the page of a test has started."""
_FRAMES_FILE, _PLOT_FILE = "frames.zip", "signals.png"


@dataclass(frozen=True)
class _Recording:
    """What a replay job has made of one test."""

    frames: dict[int, bytes]
    """The video's JPEG frames, by their steps."""
    plot: bytes
    axis: TimeAxis
    replay: Replay

    def size(self) -> int:
        """Returns the bytes that the pictures take."""
        return sum(map(len, [self.plot, *self.frames.values()]))


@pages.get("/test/<int:test>/<path:name>")
def case_page(test: int, name: str) -> str:
    """Renders one test of a campaign: what broke, its inputs, and its video once there is one."""
    site, campaign = current_site(), CampaignView(name)
    if test >= campaign.overview.summary.tests:
        raise NotFoundError(f"The campaign {name!r} has not stored a test {test}.")
    this_test = ColumnRange(column="id", low=test, high=test)
    (row,) = site.queries.tests(Query(campaign=name, ranges=[this_test])).tests
    job = None
    with suppress(NotFoundError):
        job = job_summary(_recording_job_id(campaign, test))
    recording = _fetch_recording(site, job.id) if job and job.status == "finished" else None
    options = "--video test.gif --plot test.png"
    if campaign.manifest.spec.names_code:
        options += " --trust-code"
    return flask.render_template(
        "case.html",
        campaign=campaign,
        test=row,
        sentences=_describe_test(row, campaign.manifest),
        failure_step=_failure_step(row),
        inputs=_inputs_table(row, campaign.info),
        requirements=_requirements_table(row, campaign.info),
        command=f"policyfuzz replay {site.command_arguments(name)} {test} {options}",
        job=job,
        recording=recording,
        notices=recording_notices(recording.replay) if recording else [],
        # A link from another site must not start work, which may run the campaign's code.
        starts_itself=not is_from_another_site(),
    )


@pages.post("/test/<int:test>/<path:name>")
def start_recording(test: int, name: str) -> ResponseReturnValue:
    """Starts or resumes the replay job that films one test, and redirects to the test's page."""
    jobs, job = current_site().jobs, _recording_job_id(CampaignView(name), test)
    replay = ReplaySpec(campaign=name, ids=[test], video=_FRAMES_FILE, plot=_PLOT_FILE)
    try:
        jobs.submit(JobSpec.of(replay, workers=1), job)
    except ConflictError:
        jobs.resume(job)
    return flask.redirect(flask.url_for(".case_page", test=test, name=name), 303)


@pages.get("/recording/<job>/<int:step>.jpg")
def video_frame(job: str, step: int) -> flask.Response:
    """Sends one frame of a test's video."""
    if not (picture := _fetch_recording(current_site(), job).frames.get(step)):
        raise NotFoundError(f"The video has no frame of step {step}.")
    return _picture_response(picture, "image/jpeg")


@pages.get("/recording/<job>/signals.png")
def signals_plot(job: str) -> flask.Response:
    """Sends the plot of a test's signals over time."""
    return _picture_response(_fetch_recording(current_site(), job).plot, "image/png")


def is_from_another_site() -> bool:
    """Returns whether the browser says that another site's page caused this request."""
    return flask.request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def list_failures(test: TestRow, manifest: Manifest) -> list[str]:
    """Returns a phrase for each way in which a test failed, such as "falls" or "breaks upright"."""
    return episode_failures(manifest, stored_extras(test)) if test["outcome"] == "crash" else []


def describe_case_briefly(test: TestRow, info: EnvironmentInfo) -> str:
    """Returns a test's inputs for one line of a table, without disturbances that are nominal."""
    if not info.input_space.is_disturbed:
        return info.input_space.show(np.array(test["input"]))
    ranked = _rank_inputs(test, info)
    return ", ".join(f"{c.name}={c.show(value, 3)}" for severity, c, value in ranked if severity)


def _failure_step(test: TestRow) -> int:
    """Returns the step at which a test first broke a requirement, or else its last step."""
    broken_at = test.get(f"extra_{BROKEN_AT}")
    return int(test["steps"] if broken_at is None else min(broken_at, test["steps"]))


def _describe_test(test: TestRow, manifest: Manifest) -> list[str]:
    """Returns the sentences that say how a test ended, and what the validator made of a crash."""
    info = manifest.environment
    if other := _OUTCOME_SENTENCES.get(test["outcome"]):
        return list(filter(None, [other, test["error"]]))
    if test["outcome"] == "pass":
        moment = _describe_moment(test["steps"], info)
        return [f"The agent passes, and the episode ends at {moment}."]
    failures, moment = list_failures(test, manifest), _describe_moment(_failure_step(test), info)
    first = "; the first failure is" if len(failures) > 1 else ""
    verdict = _VERDICT_SENTENCES[test["verdict"]]
    return [f"The agent {join_words(failures)}{first} at {moment}.", verdict]


def _describe_moment(step: int, info: EnvironmentInfo) -> str:
    """Returns a step as text, with its time in seconds if the environment has a clock."""
    seconds = f" ({format_number(step * info.step_seconds)} s)" if info.step_seconds else ""
    return f"step {step:,}{seconds}"


def _rank_inputs(test: TestRow, info: EnvironmentInfo) -> list[tuple[float, Coordinate, float]]:
    """Returns the severity, the coordinate and the value of each input, the most severe first.

    A coordinate that is no disturbance has the severity -1.
    """
    rows = [
        (float(c.severity(np.array([value]))[0]) if c.role == "disturbance" else -1.0, c, value)
        for c, value in zip(info.input_space.coordinates, test["input"], strict=True)
    ]
    return sorted(rows, key=lambda row: -row[0])


def _inputs_table(test: TestRow, info: EnvironmentInfo) -> Table:
    """Returns the table of a test's inputs, with the nominal value and severity of disturbances."""
    cells = []
    for severity, c, value in _rank_inputs(test, info):
        disturbed = [c.show(c.usual or 0), format_percent(severity)] if severity >= 0 else ["", ""]
        cells.append([c.name, c.show(value), *disturbed])
    if info.input_space.coordinates[0].kind != "seed":
        cells.append(["environment seed", str(test["env_seed"]), "", ""])
    columns, note = ["Coordinate", "Value"], ""
    if info.input_space.is_disturbed:
        columns += ["Nominal", "Severity"]
        note = "Severity is the share of the way from nominal to the end of the declared range."
    return Table("inputs", "Inputs", columns, [row[: len(columns)] for row in cells], note)


def _requirements_table(test: TestRow, info: EnvironmentInfo) -> Table | None:
    """Returns the table of whether a test met each requirement, or None if it has none."""
    rows = []
    for name, formula in info.requirements.items():
        if (margin := test[margin_name(name)]) is not None:
            margin_text = format_number(margin) if abs(margin) < UNBOUNDED else ""
            rows.append([name, "broken" if margin < 0 else "met", margin_text, formula])
    columns = ["Requirement", "Result", "Margin", "It asks"]
    return Table("requirements", "Requirements", columns, rows) if rows else None


def _recording_job_id(campaign: CampaignView, test: int) -> str:
    """Returns the id of the job that films a test. The same test always gets the same id."""
    return f"{RECORDING_PREFIX}{campaign.cache_key}-{test}"


def _picture_response(data: bytes, mimetype: str) -> flask.Response:
    """Returns a response with a picture that the browser may cache."""
    headers = {"Cache-Control": "private, max-age=3600"}
    return flask.Response(data, headers=headers, mimetype=mimetype)


@cachetools.cached(cachetools.LRUCache(128 * limits.MIB, _Recording.size), lock=threading.Lock())
def _fetch_recording(site: Site, job: str) -> _Recording:
    """Returns the frames, the plot and the result of a finished job that filmed a test."""
    if not job.startswith(RECORDING_PREFIX):
        raise NotFoundError(f"The job {job!r:.80} made no recording.")
    by_name = itertools.groupby(site.jobs.files(job), lambda chunk: PurePosixPath(chunk.path).name)
    files = {name: b"".join(chunk.data for chunk in chunks) for name, chunks in by_name}
    with zipfile.ZipFile(io.BytesIO(files[_FRAMES_FILE])) as archive:
        frames = {int(PurePosixPath(name).stem): archive.read(name) for name in archive.namelist()}
    replay = Replay.model_validate_json(site.jobs.result(job))
    return _Recording(frames, files[_PLOT_FILE], TimeAxis.of(files[_PLOT_FILE]), replay)
