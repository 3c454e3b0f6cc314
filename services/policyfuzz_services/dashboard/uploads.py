"""The form that starts a campaign from an uploaded campaign file, its policy and other files.

The campaign file may name nothing but those uploads and the bundled agents.
"""

import itertools
import posixpath
import tempfile
import threading
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import flask
from flask import request, session
from flask.typing import ResponseReturnValue
from ruamel.yaml import YAML
from werkzeug.datastructures import FileStorage

from policyfuzz_services.agent.conversion.formats import detect_format
from policyfuzz_services.agent.conversion.policy_source import NO_STATISTICS
from policyfuzz_services.campaign_file.setup import ROLES, Setup
from policyfuzz_services.dashboard.site import current_site
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec, PolicySpec
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.runtime.files import bundled_agents, generate_name, scratch_folder
from policyfuzz_services.runtime.yaml_files import read_yaml

pages = flask.Blueprint("upload", __name__)

# torch's exporter has global state.
_CONVERSION_LOCK = threading.Lock()
# The name of a policy whose form started nothing. A browser empties the fields for files when it
# loads a page, so the session remembers it, and so does the page, in case of a second tab.
_UNTESTED = "untested_policy"
_MAX_NAME_LENGTH = 120
_POLICY_SUFFIXES = (".zip", ".onnx", ".pt", ".pth", ".safetensors", "")


@pages.get("/new")
def form_page() -> str:
    """Renders the empty form for a new campaign."""
    return flask.render_template("submission.html", error="", untested=session.get(_UNTESTED))


@pages.post("/new")
def submit_form() -> ResponseReturnValue:
    """Starts the campaign of a sent form and redirects to it, or renders the form with an error."""
    with scratch_folder() as scratch:
        # Deep enough that what is looked for beside and above a checkpoint is all the user's.
        (folder := scratch / "uploaded" / "files").mkdir(parents=True)
        try:
            campaign = _start_campaign(folder)
        except SetupError as error:
            message = (
                str(error).replace(str(folder / "_")[:-1], "").replace(str(folder), "the upload")
            )
            untested = session.get(_UNTESTED)
            return flask.render_template("submission.html", error=message, untested=untested), 400
    session.pop(_UNTESTED, None)
    return flask.redirect(flask.url_for("campaign.search_tab", name=campaign), 303)


def uploaded_spec(file: Path, policy: str | None, campaigns: Campaigns) -> CampaignSpec:
    """Returns the spec of an uploaded campaign file, after converting and storing its policies.

    The file lies in one folder with the other uploads, and a path in it stands for the upload of
    that name. `policy` names the upload that replaces the file's agent.
    """
    folder, document = file.parent, read_yaml(file)
    # Otherwise a file named config.yml would be taken for the settings of a checkpoint.
    file.unlink()
    document.pop("out", None)
    if isinstance(env := document.get("env"), dict) and env.get("script"):
        raise SetupError(
            "The campaign file names a script, and no uploaded code is run; use policyfuzz run, or "
            "upload a file with the adapter that policyfuzz init derives from the script."
        )
    stated = {role: _policy_keys(document[role]) for role in ROLES if document.get(role)}
    uploads = _Uploads(folder)
    if policy:
        uploads.reserve_policy(policy, stated.get("agent", {}).get("source"))
        stated.setdefault("agent", {})
    for role, keys in stated.items():
        document[role] = keys = dict(keys)
        source, statistics = str(keys.get("source")), keys.get("statistics")
        if role == "agent" and policy:
            keys["source"] = str(folder / policy)
        elif source.lower() != NO_POLICY and source not in bundled_agents():
            keys["source"] = str(uploads.take(source))
        if statistics and str(statistics).lower() != NO_STATISTICS:
            is_apart = any(
                _parent_folder(o.get("source")) != _parent_folder(statistics)
                for o in stated.values()
            )
            keys["statistics"] = str(uploads.take(statistics, out_of_sight=is_apart))
        if isinstance(encoders := keys.get("encoders"), dict):
            listed = {name: _policy_keys(encoder) for name, encoder in encoders.items()}
            keys["encoders"] = {
                name: encoder | {"source": str(uploads.take(encoder.get("source")))}
                for name, encoder in listed.items()
            }
    robot = env.get("robot") if isinstance(env, dict) else None
    scene = _take_robot_files(robot, uploads, campaigns) if isinstance(robot, dict) else None
    uploads.refuse_unused_policies()
    spec = _read_setup(document, file.name).spec(campaigns.upload, campaigns.describe)
    return _with_plain_names(spec, scene)


def _take_robot_files(
    robot: dict[str, Any], uploads: "_Uploads", campaigns: Campaigns
) -> str | None:
    """Points a robot's keys at the uploads, stores its scene, and returns that file's name."""
    robot.pop("assets", None)
    if isinstance(motion := robot.get("motion"), str):
        robot["motion"] = motion = {"file": motion}
    if isinstance(motion, dict) and motion.get("file"):
        motion["file"] = str(uploads.take(motion["file"]))
    if not (stated := robot.pop("scene", None)):
        return None
    # Only the hash goes on, since packing it again would search for meshes outside the uploads.
    scene = uploads.take(stated)
    packed = pack_scene(scene, scene.parent, only_in=scene.parent)
    robot["stored_scene"] = campaigns.upload(packed)
    return scene.name


def _start_campaign(folder: Path) -> str:
    """Saves the form's files in `folder`, submits their campaign and returns its id."""
    campaign_files, policies, others = (
        [file for file in request.files.getlist(field) if file.filename]
        for field in ("campaign", "policy", "others")
    )
    _refuse_forgotten_policy(_upload_name(policies[0]) if policies else None)
    if not campaign_files:
        raise SetupError("Choose a campaign file; policyfuzz init writes one.")
    if len(campaign_files) > 1 or len(policies) > 1:
        raise SetupError("Choose one campaign file, and at most one policy.")
    # The campaign file calls the other files by name, so only they must keep their names.
    for file in others:
        _save_upload(file, folder / _upload_name(file))
    policy = _save_policy(policies[0], folder).name if policies else None
    campaign = _save_upload(
        campaign_files[0], _unused_path(folder, _upload_name(campaign_files[0]))
    )
    site = current_site()
    with _CONVERSION_LOCK:
        spec = uploaded_spec(campaign, policy, site.campaigns)
    if policy and spec.agent and policy != _upload_name(policies[0]):
        spec = spec.replace(agent=spec.agent.replace(source=_upload_name(policies[0])))
    name = request.form.get("name", "").strip() or generate_name(spec.env.name, spec.strategy)
    return site.campaigns.submit(spec, site.new_campaign_id(name)).id


def _refuse_forgotten_policy(chosen: str | None) -> None:
    """Refuses a resubmitted form whose policy upload has gone, unless the user ticked the box.

    `chosen` is the name of this form's policy, which the session remembers until a campaign starts.
    """
    if chosen:
        session[_UNTESTED] = chosen[:_MAX_NAME_LENGTH]
    elif request.form.get("without_policy"):
        session.pop(_UNTESTED, None)
    elif untested := request.form.get(_UNTESTED) or session.get(_UNTESTED):
        session[_UNTESTED] = untested = untested[:_MAX_NAME_LENGTH]
        raise SetupError(
            f"The last form had the policy {untested}, and this one has none; choose it again, or "
            "tick the box to go on without it."
        )


def _save_policy(file: FileStorage, folder: Path) -> Path:
    """Saves the uploaded policy in `folder`, under a numbered name if its name is taken."""
    name = _upload_name(file)
    path = _unused_path(folder, name)
    if path.name != name:
        # Weights and statistics are found by the name of their model, which two models now share.
        companions = sorted(f.name for f in folder.iterdir() if _is_companion_file(f.name, name))
        if companions:
            raise SetupError(
                f"Two uploads are named {name!r:.80}, and {companions[0]!r:.80} could belong to "
                "either; rename one of them."
            )
    return _save_upload(file, path)


def _is_companion_file(companion: str, model: str) -> bool:
    """Returns whether a file is named like model.onnx.data or model_vecnormalize_9_steps.pkl."""
    stem, other = Path(model).stem, companion.replace("_vecnormalize_", "_")
    return companion != model and other.startswith((f"{stem}.", f"{model}_"))


def _upload_name(file: FileStorage) -> str:
    """Returns an upload's file name, without any folders that the browser sent with it."""
    return PureWindowsPath(file.filename or "").name


def _unused_path(folder: Path, name: str) -> Path:
    """Returns a path for the name in `folder`, with a number in it if an upload has that name."""
    taken = {file.name.casefold() for file in folder.iterdir()}
    numbered = (f"{Path(name).stem} ({n}){Path(name).suffix}" for n in itertools.count(2))
    return folder / next(n for n in itertools.chain([name], numbered) if n.casefold() not in taken)


def _save_upload(file: FileStorage, path: Path) -> Path:
    """Writes an upload to `path`, which must not exist yet, and returns that path."""
    try:
        with path.open("xb") as opened:
            file.save(opened)
    except (OSError, ValueError) as error:
        problem = "two files have that name" if isinstance(error, FileExistsError) else "rename it"
        raise SetupError(f"Cannot take {_upload_name(file)!r:.80}; {problem}.") from error
    return path


class _Uploads:
    """Matches the paths in a campaign file to uploads, so that no upload stands for two files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {file.name: file for file in folder.iterdir() if file.is_file()}
        self._paths: dict[str, PurePosixPath] = {}
        """The path in the campaign file of each upload that is in use."""
        self._policy: str | None = None

    def reserve_policy(self, policy: str, replaced: Any) -> None:
        """Marks the upload that replaces the file's agent, whose path in the file is `replaced`."""
        self._policy = policy
        if replaced and self._find_upload_name(_normalise_path(replaced)) == policy:
            self._paths[policy] = _normalise_path(replaced).with_name(policy)

    def take(self, stated: Any, out_of_sight: bool = False) -> Path:
        """Returns the upload that a path in the campaign file stands for, and marks it as used.

        With `out_of_sight`, the upload is moved to where no checkpoint finds it as its own
        statistics.
        """
        path = _normalise_path(stated)
        if not (name := self._find_upload_name(path)):
            raise SetupError(
                f"The campaign file names {path.name!r:.80}, which is neither an uploaded file nor "
                "a bundled agent; add it to the files. The dashboard runs no code of an upload, "
                "and fetches nothing."
            )
        path = path.with_name(name)
        if name == self._policy and self._paths.get(name) != path:
            raise SetupError(
                f"The campaign file names {str(path)!r:.120}, but the only upload of that name is "
                "the policy to be tested; add that file to the other files."
            )
        if (first := self._paths.setdefault(name, path)) != path:
            raise SetupError(
                f"The campaign file names both {str(first)!r:.120} and {str(path)!r:.120}, but "
                "uploads are told apart only by their names; rename one of the two. An agent may "
                "keep its name if it is chosen as the policy."
            )
        if out_of_sight and name != self._policy and self._files[name].parent == self._folder:
            # Statistics are searched for one folder deep.
            (place := Path(tempfile.mkdtemp(dir=self._folder), "files")).mkdir()
            self._files[name] = self._files[name].rename(place / name)
        return self._files[name]

    def refuse_unused_policies(self) -> None:
        """Raises `SetupError` if one of the other files is a policy that would not run.

        Whoever uploads a policy expects it to run, and would credit it with another's result.
        """
        for name, file in sorted(self._files.items()):
            if name not in self._paths and name != self._policy and _is_policy_file(file):
                raise SetupError(
                    f"{name!r:.80} is among the other files, but would not run; choose it as the "
                    "policy, name it in the campaign file, or leave it out."
                )

    def _find_upload_name(self, path: PurePosixPath) -> str | None:
        """Returns the name of the upload that matches a path's last part, if one does."""
        # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
        return next((name for name in (path.name, f"{path.name}.zip") if name in self._files), None)


def _policy_keys(stated: Any) -> dict[str, Any]:
    """Returns a campaign file's agent or validator as a mapping, also if it is only a source."""
    return stated if isinstance(stated, dict) else {"source": stated}


def _normalise_path(path: Any) -> PurePosixPath:
    """Returns a path from a campaign file with forward slashes and without needless dots."""
    return PurePosixPath(posixpath.normpath(str(path).replace("\\", "/")))


def _parent_folder(path: Any) -> PurePosixPath:
    """Returns the folder of a path from a campaign file, which may be missing."""
    return _normalise_path(path or ".").parent


def _is_policy_file(file: Path) -> bool:
    """Returns whether a file seems to hold a policy, by its suffix and its content."""
    suffix = file.suffix.lower()
    if suffix not in _POLICY_SUFFIXES:
        return False
    try:
        detect_format(file)
    except SetupError:
        # Such as a licence, or the archive of metrics that RL Zoo writes.
        return suffix not in ("", ".zip")
    return True


def _read_setup(document: dict[str, Any], name: str) -> Setup:
    """Reads the changed document as a command would read a campaign file called `name`."""
    writer = YAML(typ="safe", pure=True)
    # Disturbances act in the order written.
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    with scratch_folder() as scratch:
        writer.dump(document, file := scratch / "campaign.yaml")
        try:
            return Setup.of(file, {}, trust_code=False)
        except SetupError as error:
            raise SetupError(str(error).replace(str(file), name)) from error


def _with_plain_names(spec: CampaignSpec, scene: str | None) -> CampaignSpec:
    """Returns the spec with file names in place of paths into the temporary upload folder."""
    for role in ROLES:
        if policy := getattr(spec, role):
            spec = spec.replace(**{role: _with_plain_source(policy)})
    if robot := spec.env.robot:
        robot = robot.replace(scene=scene)
        if (motion := robot.motion) and motion.file:
            robot = robot.replace(motion=motion.replace(file=Path(motion.file).name))
    return spec.replace(env=spec.env.replace(robot=robot))


def _with_plain_source(policy: PolicySpec) -> PolicySpec:
    """Returns the policy with its file name as its source, plus "(uploaded)" if that is taken."""
    name = Path(policy.source).name
    if name != policy.source and (name in bundled_agents() or name == NO_POLICY):
        name = f"{name} (uploaded)"
    return policy.replace(source=name)
