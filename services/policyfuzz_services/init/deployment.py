"""Drafts a robot's campaign file from the deployment file of its training framework."""

import re
from collections.abc import Callable
from pathlib import Path

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.robot.importers.deployment_file import errors_naming
from policyfuzz_services.robot.importers.registry import read_deployment
from policyfuzz_services.robot.spec import ROBOT
from policyfuzz_services.runtime.yaml_files import read_yaml

DEPLOYMENT_SUFFIXES = (".yaml", ".yml", ".json")
DescribeScene = Callable[[Path], RobotInfo]
"""A function that returns a scene's joints, in the order of its actuators, and its timestep."""

_ROOT_VARIABLE = re.compile(r"^\$?\{\w+\}[/\\]?")
_SEARCH_PATTERNS = {"scene": ("scene*.xml",), "agent": ("*.onnx", "*.pt", "../exported/*.onnx")}


def robot_draft(
    file: Path, agent: Path | str | None, scene: Path | None, describe: DescribeScene
) -> Draft:
    """Drafts a campaign file for a robot from a deployment file of any known format."""
    document, draft = read_yaml(file, python_tags=True), Draft({"name": ROBOT})
    with errors_naming(file):
        deployment = read_deployment(file, document)
    named_scene, named_agent = map(deployment.named_files.get, ("scene", "agent"))
    own_scene = _find_named(file, named_scene)
    scene = scene or own_scene or _guess_from_folder(file, named_scene, "scene", draft)
    agent = agent or _find_named(file, named_agent)
    draft.agent = agent or _guess_from_folder(file, named_agent, "agent", draft)
    info = describe(scene)
    deployment.has_own_scene = own_scene is not None and own_scene.resolve() == scene.resolve()
    with errors_naming(file):
        robot = deployment.robot_keys(info, draft)
    stated = {key: value for key, value in robot.items() if value not in (None, {})}
    draft.env["robot"] = {"scene": scene, **stated}
    if "task" not in stated and stated.get("motion", {"duration": None}).keys() == {"duration"}:
        draft.remarks.append("The robot starts in its default pose, with its feet on the ground.")
    return draft


def _find_named(file: Path, named: str | Path | None) -> Path | None:
    """Returns the file that a deployment names, whose path may start in any folder above `file`."""
    relative = _ROOT_VARIABLE.sub("", named).replace("\\", "/") if isinstance(named, str) else named
    candidates = (folder / relative for folder in file.absolute().parents) if relative else ()
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _guess_from_folder(file: Path, named: str | Path | None, option: str, draft: Draft) -> Path:
    """Returns the only scene or agent, as `option` says, that lies beside the deployment file."""
    folder = file.absolute().parent
    problem = f"has its {option} at {named}, which is not here" if named else f"names no {option}"
    matches = [path for pattern in _SEARCH_PATTERNS[option] for path in folder.glob(pattern)]
    # Exporters write one policy in two formats, such as policy.onnx and policy.pt.
    if len({path.with_suffix("") for path in matches}) != 1:
        raise SetupError(f"{file} {problem}; give it with --{option}.")
    reason = "was taken since it lies beside the deployment file"
    draft.guesses[option] = f"{matches[0].name} {reason}. That file {problem}."
    return matches[0]
