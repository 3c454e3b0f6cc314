"""Drafts a campaign file for a legged robot, from its deployment file."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from policyfuzz.documents import read_document
from policyfuzz.starting.draft import Draft
from policyfuzz.starting.isaac_lab import IsaacLabFile, isaac_lab_robot
from policyfuzz.starting.legged_gym import LeggedGymFile, legged_gym_robot
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.robot import RobotInfo

DescribeScene = Callable[[Path], RobotInfo]
"""Returns the joints of a scene in the order of its actuators, and its timestep."""

_ROOT_VARIABLE = re.compile(r"^\$?\{\w+\}[/\\]?")
_PATTERNS = {"scene": ("scene*.xml",), "agent": ("*.onnx", "*.pt", "../exported/*.onnx")}
# Unitree's controller loads the policy from here.
_EXPORTED_POLICY = "../exported/policy.onnx"
MILD_DISTURBANCES = {
    "shove": {
        "kind": "kick",
        "velocity_x": {"range": [-0.4, 0.4]},
        "velocity_y": {"range": [-0.4, 0.4]},
        "at": {"range": ["1s", "4s"]},
    },
    "floor": {"kind": "friction", "value": {"range": [0.4, 1.2]}},
    "load": {"kind": "mass", "scale": {"range": [0.9, 1.2]}},
    "lag": {"kind": "action_delay", "by": {"range": ["0ms", "20ms"]}},
}


def robot_draft(
    file: Path, agent: Path | str | None, scene: Path | None, describe: DescribeScene
) -> Draft:
    document = read_document(file, is_exported=True)
    draft = Draft(
        {"name": "robot", "horizon": "6s"}, example_requirement="level: always(tilt < 0.4)"
    )
    if "kps" in document:
        with _blaming(file):
            legged_gym = LeggedGymFile.read(document)
        scene = scene or _find(file, legged_gym.xml_path, "scene", draft)
        draft.agent = agent or _find(file, legged_gym.policy_path, "agent", draft)
        info = describe(scene)
        with _blaming(file):
            robot = legged_gym_robot(legged_gym, info, draft)
    elif "joint_ids_map" in document:
        with _blaming(file):
            isaac_lab = IsaacLabFile.read(document)
        scene = scene or _find(file, None, "scene", draft)
        exported = file.absolute().parent / _EXPORTED_POLICY
        if not agent:
            agent = exported if exported.is_file() else _find(file, None, "agent", draft)
        draft.agent, info = agent, describe(scene)
        with _blaming(file):
            robot = isaac_lab_robot(isaac_lab, info, draft)
    else:
        raise SetupError(
            f"{file} is no deployment file that policyfuzz knows: it has neither legged_gym's "
            "`kps` nor Isaac Lab's `joint_ids_map`."
        )
    stated = {key: value for key, value in robot.items() if value not in (None, {})}
    draft.env |= {"robot": {"scene": scene, **stated}, "disturbances": MILD_DISTURBANCES}
    draft.remarks.append("The robot starts in its default pose, with its feet on the ground.")
    return draft


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{file}: {error}") from error


def _find(file: Path, named: str | None, option: str, draft: Draft) -> Path:
    """Returns the scene or the agent. A named path starts in some folder above the file."""
    folder = file.absolute().parent
    if named:
        rest = _ROOT_VARIABLE.sub("", named).replace("\\", "/")
        for place in (each / rest for each in (folder, *folder.parents)):
            if place.is_file():
                return place
    problem = f"names the {option} {named}, which is not here" if named else f"names no {option}"
    found = [path for pattern in _PATTERNS[option] for path in folder.glob(pattern)]
    # Exporters write one policy in two formats, such as policy.onnx and policy.pt.
    if len({path.with_suffix("") for path in found}) != 1:
        raise SetupError(f"{file} {problem}; give it with --{option}.")
    draft.guesses[option] = (
        f"{found[0].name} was taken since it lies beside the deployment file. That file {problem}."
    )
    return found[0]
