"""A campaign file that came with its files through the dashboard, and may name nothing else."""

import posixpath
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from ruamel.yaml import YAML

from policyfuzz_services.agent.conversion.formats import detect_format
from policyfuzz_services.agent.conversion.policy_source import NO_STATISTICS
from policyfuzz_services.campaign_file.setup import ROLES, Setup
from policyfuzz_services.dashboard.site import CampaignControl
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec, PolicySpec
from policyfuzz_services.runtime.files import bundled_agents, scratch_folder
from policyfuzz_services.runtime.scenes import pack_scene
from policyfuzz_services.runtime.yaml_files import read_yaml

_POLICY_SUFFIXES = (".zip", ".onnx", ".pt", ".pth", ".safetensors", "")


def uploaded_spec(file: Path, policy: str | None, campaigns: CampaignControl) -> CampaignSpec:
    """Returns the spec of a campaign file that lies in one folder with the other uploads.

    A path in the file stands for the upload of that name. `policy` names the upload that replaces
    the file's agent.
    """
    folder, document = file.parent, read_yaml(file)
    # Otherwise a file named config.yml would be taken for the settings of a checkpoint.
    file.unlink()
    document.pop("out", None)
    stated = {role: _keys(document[role]) for role in ROLES if document.get(role)}
    uploads = _Uploads(folder)
    if policy:
        uploads.reserve(policy, stated.get("agent", {}).get("source"))
        stated.setdefault("agent", {})
    for role, keys in stated.items():
        document[role] = keys = dict(keys)
        source, statistics = str(keys.get("source")), keys.get("statistics")
        if role == "agent" and policy:
            keys["source"] = str(folder / policy)
        elif source.lower() != NO_POLICY and source not in bundled_agents():
            keys["source"] = str(uploads.take(source))
        if statistics and str(statistics).lower() != NO_STATISTICS:
            is_apart = any(_parent(o.get("source")) != _parent(statistics) for o in stated.values())
            keys["statistics"] = str(uploads.take(statistics, out_of_sight=is_apart))
    env = document.get("env")
    if isinstance(robot := isinstance(env, dict) and env.get("robot"), dict) and robot.get("scene"):
        robot |= {"scene": str(uploads.take(robot["scene"])), "assets": str(folder)}
        pack_scene(Path(robot["scene"]), folder, only_in=folder)
    uploads.refuse_unused_policies()
    spec = _setup(document, file.name).spec(campaigns.upload, campaigns.describe)
    return _with_plain_names(spec)


class _Uploads:
    """Matches the paths in a campaign file to uploads, so that no upload stands for two files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {file.name: file for file in folder.iterdir() if file.is_file()}
        self._paths: dict[str, PurePosixPath] = {}
        """For each upload that is in use, its path in the campaign file."""
        self._policy: str | None = None

    def reserve(self, policy: str, replaced: Any) -> None:
        """Marks the upload that replaces the file's agent, whose path there is `replaced`."""
        self._policy = policy
        if replaced and self._name_of(_normalised(replaced)) == policy:
            self._paths[policy] = _normalised(replaced).with_name(policy)

    def take(self, stated: Any, out_of_sight: bool = False) -> Path:
        """Returns the upload for a path. One `out_of_sight` is not found beside any checkpoint."""
        path = _normalised(stated)
        if not (name := self._name_of(path)):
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
        """Whoever uploads a policy expects it to run, and would credit it with another's result."""
        for name, file in sorted(self._files.items()):
            if name not in self._paths and name != self._policy and _is_policy(file):
                raise SetupError(
                    f"{name!r:.80} is among the other files, but would not run; choose it as the "
                    "policy, name it in the campaign file, or leave it out."
                )

    def _name_of(self, path: PurePosixPath) -> str | None:
        # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
        return next((name for name in (path.name, f"{path.name}.zip") if name in self._files), None)


def _keys(stated: Any) -> dict[str, Any]:
    return stated if isinstance(stated, dict) else {"source": stated}


def _normalised(path: Any) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(str(path).replace("\\", "/")))


def _parent(path: Any) -> PurePosixPath:
    return _normalised(path or ".").parent


def _is_policy(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix not in _POLICY_SUFFIXES:
        return False
    try:
        detect_format(file)
    except SetupError:
        # Such as a licence, or the archive of metrics that RL Zoo writes.
        return suffix not in ("", ".zip")
    return True


def _setup(document: dict[str, Any], name: str) -> Setup:
    """Reads the changed document as a command would read the file `name`."""
    writer = YAML(typ="safe", pure=True)
    # Disturbances act in the order written.
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    with scratch_folder() as scratch:
        writer.dump(document, file := scratch / "campaign.yaml")
        try:
            return Setup.of(file, {}, trust_code=False)
        except SetupError as error:
            raise SetupError(str(error).replace(str(file), name)) from error


def _with_plain_names(spec: CampaignSpec) -> CampaignSpec:
    """The folder of the upload is temporary."""
    spec = spec.replace(**{role: _renamed(own) for role in ROLES if (own := getattr(spec, role))})
    if (robot := spec.env.robot) and robot.scene:
        robot = robot.replace(scene=Path(robot.scene).name, assets=None)
    return spec.replace(env=spec.env.replace(robot=robot))


def _renamed(policy: PolicySpec) -> PolicySpec:
    name = Path(policy.source).name
    if name != policy.source and (name in bundled_agents() or name == NO_POLICY):
        name = f"{name} (uploaded)"
    return policy.replace(source=name)
