"""The form that starts a campaign from an uploaded file and its policy."""

import threading
from pathlib import Path, PureWindowsPath

import flask
from flask.typing import ResponseReturnValue
from werkzeug.datastructures import FileStorage

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.scratch import scratch_folder

pages = flask.Blueprint("submission", __name__)

# torch's exporter has global state.
_CONVERTING = threading.Lock()


@pages.get("/new")
def form() -> str:
    return flask.render_template("submission.html", error="")


@pages.post("/new")
def submit() -> ResponseReturnValue:
    with scratch_folder() as scratch:
        # Deep enough that what is looked for beside and above a checkpoint is all the user's.
        (folder := scratch / "uploaded" / "files").mkdir(parents=True)
        try:
            started = _start(folder)
        except SetupError as error:
            message = (
                str(error).replace(str(folder / "_")[:-1], "").replace(str(folder), "the upload")
            )
            return flask.render_template("submission.html", error=message), 400
    return flask.redirect(flask.url_for("campaign.search", name=started), 303)


def _start(folder: Path) -> str:
    saved = {
        field: [_save(file, folder) for file in flask.request.files.getlist(field) if file.filename]
        for field in ("campaign", "policy", "others")
    }
    if not saved["campaign"]:
        raise SetupError("Choose a campaign file; policyfuzz init writes one.")
    with _CONVERTING:
        policy = saved["policy"][0].name if saved["policy"] else None
        spec = site().read_spec(saved["campaign"][0], policy, site().campaigns)
    return site().campaigns.submit(spec, flask.request.form.get("name", "").strip() or None).id


def _save(file: FileStorage, folder: Path) -> Path:
    name = PureWindowsPath(file.filename or "").name
    try:
        with (folder / name).open("xb") as opened:
            file.save(opened)
    except (OSError, ValueError) as error:
        problem = "two files have that name" if isinstance(error, FileExistsError) else "rename it"
        raise SetupError(f"Cannot take {name!r:.80}; {problem}.") from error
    return folder / name
