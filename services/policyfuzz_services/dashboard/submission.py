"""The form that starts a campaign from an uploaded file and its policy."""

import itertools
import threading
from pathlib import Path, PureWindowsPath

import flask
from flask import request, session
from flask.typing import ResponseReturnValue
from werkzeug.datastructures import FileStorage

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.files import scratch_folder

pages = flask.Blueprint("submission", __name__)

# torch's exporter has global state.
_CONVERTING = threading.Lock()
# The name of a policy whose form started nothing. A browser empties the fields for files when it
# loads a page, so the session remembers it, and so does the page, in case of a second tab.
_UNTESTED = "untested_policy"
_LONGEST_NAME = 120


@pages.get("/new")
def form() -> str:
    return flask.render_template("submission.html", error="", untested=session.get(_UNTESTED))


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
            untested = session.get(_UNTESTED)
            return flask.render_template("submission.html", error=message, untested=untested), 400
    session.pop(_UNTESTED, None)
    return flask.redirect(flask.url_for("campaign.search", name=started), 303)


def _start(folder: Path) -> str:
    campaigns, policies, others = (
        [file for file in request.files.getlist(field) if file.filename]
        for field in ("campaign", "policy", "others")
    )
    _insist_on_policy(_name(policies[0]) if policies else None)
    if not campaigns:
        raise SetupError("Choose a campaign file; policyfuzz init writes one.")
    if len(campaigns) > 1 or len(policies) > 1:
        raise SetupError("Choose one campaign file, and at most one policy.")
    # The campaign file calls the other files by name, so only they must keep their names.
    for file in others:
        _save(file, folder / _name(file))
    policy = _save_policy(policies[0], folder).name if policies else None
    campaign = _save(campaigns[0], _free_path(folder, _name(campaigns[0])))
    with _CONVERTING:
        spec = site().read_spec(campaign, policy, site().campaigns)
    if policy and spec.agent and policy != _name(policies[0]):
        spec = spec.replace(agent=spec.agent.replace(source=_name(policies[0])))
    return site().campaigns.submit(spec, request.form.get("name", "").strip() or None).id


def _insist_on_policy(chosen: str | None) -> None:
    """Refuses a corrected form that lacks the policy of the refused one, unless that is meant."""
    if chosen:
        session[_UNTESTED] = chosen[:_LONGEST_NAME]
    elif request.form.get("without_policy"):
        session.pop(_UNTESTED, None)
    elif untested := request.form.get(_UNTESTED) or session.get(_UNTESTED):
        session[_UNTESTED] = untested = untested[:_LONGEST_NAME]
        raise SetupError(
            f"The last form had the policy {untested}, and this one has none; choose it again, or "
            "tick the box to go on without it."
        )


def _save_policy(file: FileStorage, folder: Path) -> Path:
    name = _name(file)
    path = _free_path(folder, name)
    if path.name != name:
        # Weights and statistics are found by the name of their model, which two models now share.
        companions = sorted(each.name for each in folder.iterdir() if _belongs_to(each.name, name))
        if companions:
            raise SetupError(
                f"Two uploads are named {name!r:.80}, and {companions[0]!r:.80} could belong to "
                "either; rename one of them."
            )
    return _save(file, path)


def _belongs_to(companion: str, model: str) -> bool:
    """Returns whether a file is named like model.onnx.data or model_vecnormalize_9_steps.pkl."""
    stem, other = Path(model).stem, companion.replace("_vecnormalize_", "_")
    return companion != model and other.startswith((f"{stem}.", f"{model}_"))


def _name(file: FileStorage) -> str:
    return PureWindowsPath(file.filename or "").name


def _free_path(folder: Path, name: str) -> Path:
    """Returns a path for the name, with a number in it if another upload has the name."""
    taken = {each.name.casefold() for each in folder.iterdir()}
    numbered = (f"{Path(name).stem} ({n}){Path(name).suffix}" for n in itertools.count(2))
    return folder / next(n for n in itertools.chain([name], numbered) if n.casefold() not in taken)


def _save(file: FileStorage, path: Path) -> Path:
    try:
        with path.open("xb") as opened:
            file.save(opened)
    except (OSError, ValueError) as error:
        problem = "two files have that name" if isinstance(error, FileExistsError) else "rename it"
        raise SetupError(f"Cannot take {_name(file)!r:.80}; {problem}.") from error
    return path
