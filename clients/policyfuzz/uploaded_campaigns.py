"""A campaign file that came with its files through the dashboard, and may name nothing else."""

from pathlib import Path, PureWindowsPath
from typing import Any

from ruamel.yaml import YAML

from policyfuzz.documents import read_document
from policyfuzz.setups import ROLES, Setup
from policyfuzz_services.agent.conversion.policy_source import NO_STATISTICS
from policyfuzz_services.dashboard.site import CampaignControl
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec
from policyfuzz_services.runtime.bundled import bundled_agents
from policyfuzz_services.runtime.scenes import pack_scene


def uploaded_spec(file: Path, policy: str | None, campaigns: CampaignControl) -> CampaignSpec:
    """A path in the file stands for the upload of that name; `policy` replaces its agent."""
    folder, document = file.parent, read_document(file)
    document.pop("out", None)
    if policy:
        agent = document.get("agent")
        document["agent"] = (agent if isinstance(agent, dict) else {}) | {"source": policy}
    for role in filter(document.get, ROLES):
        document[role] = _with_uploads(document[role], folder)
    env = document.get("env")
    if isinstance(robot := isinstance(env, dict) and env.get("robot"), dict) and robot.get("scene"):
        robot |= {"scene": _uploaded(robot["scene"], folder), "assets": str(folder)}
        pack_scene(Path(robot["scene"]), folder, only_in=folder)
    # In place of the original, so that messages name the user's file.
    file.unlink()
    writer = YAML(typ="safe", pure=True)
    # Disturbances act in the order written.
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(document, file := file.with_suffix(".yaml"))
    spec = Setup.of(file, {}, trust_code=False).spec(campaigns.upload, campaigns.describe)
    return _with_plain_names(spec)


def _with_uploads(stated: Any, folder: Path) -> dict[str, Any]:
    policy = dict(stated) if isinstance(stated, dict) else {"source": stated}
    source, statistics = str(policy.get("source")), policy.get("statistics")
    if source.lower() != NO_POLICY and source not in bundled_agents():
        policy["source"] = _uploaded(source, folder)
    if statistics and str(statistics).lower() != NO_STATISTICS:
        policy["statistics"] = _uploaded(statistics, folder)
    return policy


def _uploaded(path: Any, folder: Path) -> str:
    name = PureWindowsPath(str(path)).name
    for file in folder.iterdir():
        # Stable-Baselines3 adds the suffix when it saves, so people leave it out.
        if file.name in (name, f"{name}.zip"):
            return str(file)
    raise SetupError(
        f"The campaign file names {name!r:.80}, which is neither an uploaded file nor a bundled "
        "agent; add it to the files. The dashboard runs no code of an upload, and fetches nothing."
    )


def _with_plain_names(spec: CampaignSpec) -> CampaignSpec:
    """The folder of the upload is temporary."""
    named = {role: own for role in ROLES if (own := getattr(spec, role))}
    spec = spec.replace(
        **{r: own.replace(source=Path(own.source).name) for r, own in named.items()}
    )
    if (robot := spec.env.robot) and robot.scene:
        robot = robot.replace(scene=Path(robot.scene).name, assets=None)
    return spec.replace(env=spec.env.replace(robot=robot))
