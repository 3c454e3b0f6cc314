"""Writes a first campaign file, with mild disturbances, for whatever the user has named."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.policy_source import HUB, PolicySource
from policyfuzz_services.agent.conversion.target_environment import MINIMAL_ROBOT, Describe
from policyfuzz_services.campaign_file.setup import CampaignFile, recorded_env_id
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.notices.campaigns import INIT_CHOICE, UNCONFIRMED_SETTING
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.robot.importers.isaac_lab import IsaacLabFile, isaac_lab_robot
from policyfuzz_services.robot.importers.legged_gym import LeggedGymFile, legged_gym_robot
from policyfuzz_services.robot.quadruped import AGENT, DISTURBANCES, SETTINGS
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import QUADRUPED, ROBOT, RobotSpec
from policyfuzz_services.runtime.files import expand_user_path, write_atomically
from policyfuzz_services.runtime.yaml_files import read_yaml

_LEGGED = re.compile(r"Hopper|Walker2d|HalfCheetah|Ant|Humanoid|BipedalWalker|bipedal-walker")
_ROBOT_REQUIREMENT = "level: always(tilt < 0.4)"
_USUAL_HORIZON = 1_000
_DEFAULTS = {"crash": "terminated", "horizon": _USUAL_HORIZON}


DescribeScene = Callable[[Path], RobotInfo]
"""A function that returns a scene's joints, in the order of its actuators, and its timestep."""

_ROOT_VARIABLE = re.compile(r"^\$?\{\w+\}[/\\]?")
_SEARCH_PATTERNS = {"scene": ("scene*.xml",), "agent": ("*.onnx", "*.pt", "../exported/*.onnx")}
# Unitree's controller loads the policy from here.
_EXPORTED_POLICY = "../exported/policy.onnx"
_ROBOT_DISTURBANCES = {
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


_DEPLOYMENT_SUFFIXES = (".yaml", ".yml", ".json")


class InitResult(WithNotices):
    """The campaign file that `init` wrote, with a notice for each guess and each choice."""

    file: str
    agent: str | None


def write_campaign_file(
    source: str,
    out: Path,
    agent: str | None,
    scene: Path | None,
    upload: Callable[[bytes], str],
    describe: Describe,
) -> InitResult:
    """Writes the campaign file `out` for an environment id, an RL Zoo agent or a deployment file.

    `upload` stores a robot's scene and returns its hash. `describe` is a simulation service's.
    """
    if out.exists():
        raise ConflictError(f"{out} exists; remove it, or choose another --out.")
    if out.suffix.lower() == ".json":
        raise SetupError("The file has comments, so it is YAML; end its name in .yaml.")

    def describe_robot(scene_file: Path, keys: dict[str, Any] = MINIMAL_ROBOT) -> RobotInfo:
        """Loads a scene with the given robot keys, which fails if they do not fit it."""
        robot = RobotSpec.parse(keys, source).replace(stored_scene=upload(pack_scene(scene_file)))
        info = describe(EnvironmentSpec(name=ROBOT, robot=robot)).robot
        assert info
        return info

    if (path := expand_user_path(source)).suffix.lower() in _DEPLOYMENT_SUFFIXES:
        draft = robot_draft(path, _agent_path_or_name(agent), scene, describe_robot)
        describe_robot(draft.env["robot"]["scene"], draft.env["robot"] | {"scene": None})
    elif scene:
        raise SetupError("--scene goes with a robot's deployment file.")
    elif source.startswith(HUB) or path.exists():
        draft = _zoo_draft(source, agent, describe)
    else:
        draft = environment_draft(source, _agent_path_or_name(agent), describe)
    CampaignFile.parse({"env": draft.env | {"robot": None}}, source)
    write_atomically(out, draft.text(out).encode())
    notices = [INIT_CHOICE(text=text) for text in draft.remarks]
    notices += [UNCONFIRMED_SETTING(key=key, guess=guess) for key, guess in draft.guesses.items()]
    agent = str(draft.agent) if draft.agent else None
    return InitResult(file=str(out), agent=agent, notices=notices)


def environment_draft(name: str, agent: Path | str | None, describe: Describe) -> Draft:
    """Drafts a campaign file for an environment, with those mild disturbances that it accepts."""
    draft = Draft({"name": name}, agent)
    if name == ROBOT:
        raise SetupError("For a robot, name its deployment file, or start from examples/robots.")
    if name == QUADRUPED:
        robot = {"command": SETTINGS["command"]}
        env = {"name": name, "robot": robot, "disturbances": DISTURBANCES}
        return Draft(env, agent or AGENT, example_requirement=_ROBOT_REQUIREMENT)
    if ":" in name:
        # This names code, which init does not run, so its own time limit is unknown.
        _set_defaults(draft, "crash")
        draft.env["horizon"] = _USUAL_HORIZON
        draft.guesses["horizon"] = (
            f"Episodes are cut off after {_USUAL_HORIZON:,} steps, which hides any later failure. "
            "If the environment has a time limit, delete env.horizon."
        )
        draft.env["disturbances"] = {"lag": _candidate_disturbances(name, _USUAL_HORIZON)["lag"]}
        return draft
    errors = []
    for keys in ((), ("crash",), ("horizon",), ("crash", "horizon")):
        defaults = {key: _DEFAULTS[key] for key in keys}
        try:
            info = describe(EnvironmentSpec.parse(draft.env | defaults, name))
            break
        except SetupError as error:
            errors.append(error)
    else:
        raise errors[0]
    _set_defaults(draft, *keys)
    draft.agent, accepted = agent or info.default_agent, {}
    for label, disturbance in _candidate_disturbances(name, info.horizon).items():
        with suppress(SetupError):
            disturbed = draft.env | {"disturbances": {label: disturbance}}
            describe(EnvironmentSpec.parse(disturbed, name))
            accepted[label] = disturbance
    draft.env["disturbances"] = accepted
    return draft


def robot_draft(
    file: Path, agent: Path | str | None, scene: Path | None, describe: DescribeScene
) -> Draft:
    """Drafts a campaign file for a robot from its legged_gym or Isaac Lab deployment file."""
    document = read_yaml(file, python_tags=True)
    draft = Draft({"name": ROBOT, "horizon": "6s"}, example_requirement=_ROBOT_REQUIREMENT)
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
    draft.env |= {"robot": {"scene": scene, **stated}, "disturbances": _ROBOT_DISTURBANCES}
    draft.remarks.append("The robot starts in its default pose, with its feet on the ground.")
    return draft


def _set_defaults(draft: Draft, *keys: str) -> None:
    """Sets `crash` or `horizon`, which the environment leaves open, and says so in the draft."""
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


def _candidate_disturbances(name: str, horizon: int) -> dict[str, Any]:
    """Returns the mild disturbances to try on an environment.

    A physical one is offered only where it is sure to have an effect.
    """
    candidates: dict[str, Any] = {
        "noise": {"kind": "observation_noise", "deviation": {"range": [0, 0.005]}},
        "lag": {"kind": "action_delay", "by": {"choices": [0, 1], "weights": [9, 1]}},
    }
    if _LEGGED.match(name) or name.startswith("LunarLander"):
        speed, time = {"range": [-0.3, 0.3]}, {"range": [0, max(1, horizon // 10)]}
        candidates["shove"] = {"kind": "kick", "velocity_x": speed, "at": time}
        candidates["load"] = {"kind": "mass", "scale": {"range": [0.9, 1.1]}}
    if _LEGGED.match(name):
        candidates["floor"] = {"kind": "friction", "scale": {"range": [0.8, 1.2]}}
    return candidates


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


def _zoo_draft(source: str, agent: str | None, describe: Describe) -> Draft:
    """Drafts a campaign file for the environment that an RL Zoo or Hub agent was trained in."""
    policy = PolicySource(source=source).resolve_paths(Path())
    name, cautions = recorded_env_id(policy, trust_code=False)
    if not name:
        raise SetupError(
            f"{source} does not say for which environment it is; name that, and this with --agent."
        )
    draft = environment_draft(name, _agent_path_or_name(agent or source), describe)
    if cautions:
        draft.guesses["name"] = (
            f"The environment of training is retired, and its successor {name} may differ from it."
        )
    return draft


def _agent_path_or_name(agent: str | None) -> Path | str | None:
    """Returns the agent as a path if it is a file or folder, and otherwise as the name that it is.

    The draft writes a path relative to the new campaign file.
    """
    if agent is None:
        return None
    if not (path := expand_user_path(agent)).exists() and path.suffix and ":" not in agent:
        raise SetupError(f"There is no file {agent}.")
    return path if path.exists() else agent
