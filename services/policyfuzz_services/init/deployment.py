"""Drafts a robot's campaign file from the deployment file of its training framework."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.robot.importers.isaac_lab import IsaacLabFile, isaac_lab_robot
from policyfuzz_services.robot.importers.legged_gym import LeggedGymFile, legged_gym_robot
from policyfuzz_services.robot.spec import ROBOT
from policyfuzz_services.runtime.yaml_files import read_yaml

DEPLOYMENT_SUFFIXES = (".yaml", ".yml", ".json")
DescribeScene = Callable[[Path], RobotInfo]
"""A function that returns a scene's joints, in the order of its actuators, and its timestep."""

_ROOT_VARIABLE = re.compile(r"^\$?\{\w+\}[/\\]?")
_SEARCH_PATTERNS = {"scene": ("scene*.xml",), "agent": ("*.onnx", "*.pt", "../exported/*.onnx")}
# Unitree's controller loads the policy from here.
_EXPORTED_POLICY = "../exported/policy.onnx"


def robot_draft(
    file: Path, agent: Path | str | None, scene: Path | None, describe: DescribeScene
) -> Draft:
    """Drafts a campaign file for a robot from its legged_gym or Isaac Lab deployment file."""
    document = read_yaml(file, python_tags=True)
    draft = Draft({"name": ROBOT})
    if "kps" not in document and "joint_ids_map" not in document:
        raise SetupError(
            f"{file} is no deployment file that policyfuzz knows: it has neither legged_gym's "
            "`kps` nor Isaac Lab's `joint_ids_map`."
        )
    with _prefix_errors_with(file):
        keys = LeggedGymFile.read(document) if "kps" in document else IsaacLabFile.read(document)
    exported = file.absolute().parent / _EXPORTED_POLICY
    if not agent and isinstance(keys, IsaacLabFile) and exported.is_file():
        agent = exported
    scene = scene or _find_scene_or_agent(file, document.get("xml_path"), "scene", draft)
    draft.agent = agent or _find_scene_or_agent(file, document.get("policy_path"), "agent", draft)
    info = describe(scene)
    with _prefix_errors_with(file):
        if isinstance(keys, LeggedGymFile):
            robot = legged_gym_robot(keys, info, draft)
        else:
            robot = isaac_lab_robot(keys, info, draft)
    stated = {key: value for key, value in robot.items() if value not in (None, {})}
    draft.env["robot"] = {"scene": scene, **stated}
    draft.remarks.append("The robot starts in its default pose, with its feet on the ground.")
    return draft


@contextmanager
def _prefix_errors_with(file: Path) -> Iterator[None]:
    """Puts the file's name before the message of any SetupError in the block."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{file}: {error}") from error


def _find_scene_or_agent(file: Path, named: str | None, option: str, draft: Draft) -> Path:
    """Returns the file of the scene or the agent, as `option` says, for the deployment file `file`.

    A `named` path may start in any folder above the file. Otherwise a lone match beside it is taken
    as a guess.
    """
    folder = file.absolute().parent
    if named:
        relative = _ROOT_VARIABLE.sub("", named).replace("\\", "/")
        for candidate in (parent / relative for parent in (folder, *folder.parents)):
            if candidate.is_file():
                return candidate
    problem = f"names the {option} {named}, which is not here" if named else f"names no {option}"
    matches = [path for pattern in _SEARCH_PATTERNS[option] for path in folder.glob(pattern)]
    # Exporters write one policy in two formats, such as policy.onnx and policy.pt.
    if len({path.with_suffix("") for path in matches}) != 1:
        raise SetupError(f"{file} {problem}; give it with --{option}.")
    reason = "was taken since it lies beside the deployment file"
    draft.guesses[option] = f"{matches[0].name} {reason}. That file {problem}."
    return matches[0]
