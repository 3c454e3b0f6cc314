"""Tells what a user has named, and writes the campaign file for it.

Drafts a campaign file for an environment, with the mild disturbances that suit it.

Drafts a campaign file for a legged robot, from its deployment file.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.policy_source import HUB, PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe
from policyfuzz_services.campaign_file.setup import CampaignFile, recorded_env
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.notices.campaigns import INIT_CHOICE, UNCONFIRMED_SETTING
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.robot import QUADRUPED, ROBOT, RobotInfo, RobotSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.init.isaac_lab import IsaacLabFile, isaac_lab_robot
from policyfuzz_services.init.legged_gym import LeggedGymFile, legged_gym_robot
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.files import expand_user_path, write_atomically
from policyfuzz_services.runtime.scenes import pack_scene
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.runtime.yaml_files import read_yaml
from policyfuzz_services.wiring.embedded import EmbeddedJobs

_LEGGED = (
    "Hopper",
    "Walker2d",
    "HalfCheetah",
    "Ant",
    "Humanoid",
    "BipedalWalker",
    "bipedal-walker",
)
_USUAL_HORIZON = 1_000
_DEFAULTS = {"crash": "terminated", "horizon": _USUAL_HORIZON}


def environment_draft(name: str, agent: Path | str | None, describe: Describe) -> Draft:
    draft = Draft({"name": name}, agent)
    if name == ROBOT:
        raise SetupError("For a robot, name its deployment file, or start from examples/robots.")
    if name == QUADRUPED:
        draft.env |= {
            "robot": {"command": quadruped.ROBOT["command"]},
            "disturbances": quadruped.DISTURBANCES,
        }
        draft.example_requirement, draft.agent = (
            "level: always(tilt < 0.4)",
            agent or quadruped.AGENT,
        )
        return draft
    if ":" in name:
        # This names code, which init does not run, so its own time limit is unknown.
        _fill_in(draft, "crash")
        draft.env["horizon"] = _USUAL_HORIZON
        draft.guesses["horizon"] = (
            f"Episodes are cut off after {_USUAL_HORIZON:,} steps, which hides any later failure. "
            "If the environment has a time limit, delete env.horizon."
        )
        draft.env["disturbances"] = {"lag": _candidates(name, _USUAL_HORIZON)["lag"]}
        return draft
    errors = []
    for keys in ((), ("crash",), ("horizon",), ("crash", "horizon")):
        try:
            info = describe(
                EnvironmentSpec.parse(draft.env | {k: _DEFAULTS[k] for k in keys}, name)
            )
        except SetupError as error:
            errors.append(error)
            continue
        _fill_in(draft, *keys)
        break
    else:
        raise errors[0]
    draft.agent, accepted = agent or info.default_agent, {}
    for label, each in _candidates(name, info.horizon).items():
        with suppress(SetupError):
            describe(EnvironmentSpec.parse(draft.env | {"disturbances": {label: each}}, name))
            accepted[label] = each
    draft.env["disturbances"] = accepted
    return draft


def _fill_in(draft: Draft, *keys: str) -> None:
    """Sets the keys that the environment does not settle."""
    draft.env |= {key: _DEFAULTS[key] for key in keys}
    if "crash" in keys:
        draft.guesses["crash"] = (
            "An episode that terminates is taken for a failure, and one that runs out of time "
            "for a success. It is the other way round where an episode ends at a goal."
        )
    if "horizon" in keys:
        draft.remarks.append(
            f"The environment has no time limit, so episodes last up to {_USUAL_HORIZON:,} steps."
        )


def _candidates(name: str, horizon: int) -> dict[str, Any]:
    """A physical kind is offered only where it is sure to have an effect."""
    candidates: dict[str, Any] = {
        "noise": {"kind": "observation_noise", "deviation": {"range": [0, 0.005]}},
        "lag": {"kind": "action_delay", "by": {"choices": [0, 1], "weights": [9, 1]}},
    }
    if name.startswith((*_LEGGED, "LunarLander")):
        latest = max(1, horizon // 10)
        candidates |= {
            "shove": {
                "kind": "kick",
                "velocity_x": {"range": [-0.3, 0.3]},
                "at": {"range": [0, latest]},
            },
            "load": {"kind": "mass", "scale": {"range": [0.9, 1.1]}},
        }
    if name.startswith(_LEGGED):
        candidates["floor"] = {"kind": "friction", "scale": {"range": [0.8, 1.2]}}
    return candidates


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
    document = read_yaml(file, is_exported=True)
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


_DOCUMENTS = (".yaml", ".yml", ".json")


class InitResult(WithNotices):
    """The campaign file that `init` wrote, with a notice for each guess and each choice."""

    file: str
    agent: str | None


def write_campaign_file(
    source: str, out: Path, agent: str | None, scene: Path | None
) -> InitResult:
    if out.exists():
        raise ConflictError(f"{out} exists; remove it, or choose another --out.")
    if out.suffix.lower() == ".json":
        raise SetupError("The file has comments, so it is YAML; end its name in .yaml.")
    with closing(EmbeddedJobs(CodeAccess(), 1)) as host:

        def describe_robot(path: Path, robot: RobotSpec) -> RobotInfo:
            stored = robot.replace(stored_scene=host.upload(pack_scene(path)))
            info = host.describe(EnvironmentSpec(name=ROBOT, robot=stored)).robot
            assert info
            return info

        draft = _draft(source, agent, scene, host, describe_robot)
        if (robot := draft.env.get("robot", {})).get("scene"):
            settings = RobotSpec.parse(robot | {"scene": None}, source)
            describe_robot(robot["scene"], settings)
    CampaignFile.parse({"env": draft.env | ({"robot": None} if robot else {})}, source)
    write_atomically(out, draft.text(out).encode())
    return InitResult(
        file=str(out),
        agent=str(draft.agent) if draft.agent else None,
        notices=[
            *(INIT_CHOICE(text=text) for text in draft.remarks),
            *(UNCONFIRMED_SETTING(key=key, guess=guess) for key, guess in draft.guesses.items()),
        ],
    )


def _draft(
    source: str,
    agent: str | None,
    scene: Path | None,
    host: EmbeddedJobs,
    describe_robot: Callable[[Path, RobotSpec], RobotInfo],
) -> Draft:
    path = expand_user_path(source)
    if path.suffix.lower() in _DOCUMENTS:
        bare = {"kp": 0, "kd": 0, "default_pose": 0, "action_scale": 1, "observation": ["gravity"]}
        joints_only = RobotSpec.model_validate(bare)
        return robot_draft(path, _place(agent), scene, lambda own: describe_robot(own, joints_only))
    if scene:
        raise SetupError("--scene goes with a robot's deployment file.")
    if not (source.startswith(HUB) or path.exists()):
        return environment_draft(source, _place(agent), host.describe)
    name, cautions = recorded_env(PolicySource(source=source).anchored(Path()), trust_code=False)
    if not name:
        raise SetupError(
            f"{source} does not say for which environment it is; name that, and this with --agent."
        )
    draft = environment_draft(name, _place(agent or source), host.describe)
    if cautions:
        draft.guesses["name"] = (
            f"The environment of training is retired, and its successor {name} may differ from it."
        )
    return draft


def _place(agent: str | None) -> Path | str | None:
    """A file is named from the new campaign file's folder; anything else stays as it is."""
    if agent is None:
        return None
    if not (path := expand_user_path(agent)).exists() and path.suffix and ":" not in agent:
        raise SetupError(f"There is no file {agent}.")
    return path if path.exists() else agent
