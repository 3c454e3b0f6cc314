"""Reads the deployment file of a legged robot, in the style of legged_gym or of Isaac Lab."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from policyfuzz.documents import read_document
from policyfuzz.starting.draft import Draft
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, Positive, Real, Whole
from policyfuzz_services.domain.robot import COMMANDS, Numbers, RobotInfo

DescribeScene = Callable[[Path], RobotInfo]
"""Returns the joints of a scene in the order of its actuators, and its timestep."""

_ROOT_VARIABLE = re.compile(r"^\$?\{\w+\}[/\\]?")
_ISAAC_TERMS = {
    "base_ang_vel": "angular_velocity",
    "base_lin_vel": "linear_velocity",
    "projected_gravity": "gravity",
    **dict.fromkeys(("velocity_commands", "generated_commands", "command"), "command"),
    "keyboard_velocity_commands": "command",
    "joint_pos_rel": "joint_positions",
    "joint_pos": "joint_angles",
    **dict.fromkeys(("joint_vel_rel", "joint_vel"), "joint_velocities"),
    **dict.fromkeys(("last_action", "actions"), "last_action"),
    **dict.fromkeys(("gait_phase", "phase"), "phase"),
}
_ISAAC_COMMANDS = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
_MILD_COMMANDS = {"forward": [0, 0.8], "sideways": [-0.2, 0.2], "turn": [-0.3, 0.3]}
_NO_CLIP_BEYOND = 10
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


class _Foreign(Model):
    model_config = ConfigDict(extra="ignore")


class _LeggedGym(_Foreign):
    policy_path: str | None = None
    xml_path: str | None = None
    simulation_dt: Positive | None = None
    control_decimation: Count | None = None
    kps: Numbers
    kds: Numbers
    default_angles: Numbers
    action_scale: Numbers
    lin_vel_scale: Numbers = Field(default=[2.0])
    ang_vel_scale: Numbers
    dof_pos_scale: Numbers
    dof_vel_scale: Numbers
    cmd_scale: Numbers
    num_obs: Count


class _IsaacAction(_Foreign):
    scale: Numbers
    offset: Numbers | None = None
    clip: list[list[Real]] | None = None
    joint_ids: list[Whole] | None = None


class _IsaacTerm(_Foreign):
    params: dict[str, Any] | None = None
    clip: Numbers | None = None
    scale: Numbers | None = None
    history_length: Whole = 1


class _IsaacLab(_Foreign):
    joint_ids_map: list[Whole]
    step_dt: Positive
    stiffness: Numbers
    damping: Numbers
    default_joint_pos: Numbers
    commands: dict[str, dict[str, Any]] = Field(default_factory=dict)
    actions: dict[str, _IsaacAction] = Field(min_length=1, max_length=1)
    observations: dict[str, _IsaacTerm | bool]


def robot_draft(
    file: Path, agent: Path | str | None, scene: Path | None, describe: DescribeScene
) -> Draft:
    document = read_document(file)
    draft = Draft(
        {"name": "robot", "horizon": "6s"}, example_requirement="level: always(tilt < 0.4)"
    )
    if "kps" in document:
        stated = _LeggedGym.parse(document, str(file))
        scene = scene or _find(file, stated.xml_path, ["scene*.xml"], "scene", draft)
        draft.agent = agent or _find(file, stated.policy_path, ["*.pt", "*.onnx"], "agent", draft)
        robot = _of_legged_gym(stated, file, draft)
    elif "joint_ids_map" in document:
        scene = scene or _find(file, None, ["scene*.xml"], "scene", draft)
        draft.agent = agent or _find(
            file, None, ["../exported/*.onnx", "*.onnx", "*.pt"], "agent", draft
        )
        robot = _of_isaac_lab(_IsaacLab.parse(document, str(file)), describe(scene), file, draft)
    else:
        raise SetupError(
            f"{file} is no deployment file that policyfuzz knows: it has neither legged_gym's "
            "`kps` nor Isaac Lab's `joint_ids_map`."
        )
    draft.env |= {"robot": {"scene": scene, **robot}, "disturbances": MILD_DISTURBANCES}
    draft.assumptions.append("the robot starts in its default pose, with its feet on the ground.")
    return draft


def _find(file: Path, named: str | None, patterns: list[str], option: str, draft: Draft) -> Path:
    """A named path starts at the root of a clone, which is some folder above the file."""
    folder = file.absolute().parent
    if named:
        rest = _ROOT_VARIABLE.sub("", named).replace("\\", "/")
        for place in (each / rest for each in (folder, *folder.parents)):
            if place.is_file():
                return place
    for found in (sorted(folder.glob(pattern)) for pattern in patterns):
        if len(found) == 1:
            instead = f", since there is no {named}" * bool(named)
            draft.assumptions.append(f"the {option} is {found[0].name}{instead}.")
            return found[0]
    problem = f"names the {option} {named}, which is not here" if named else f"names no {option}"
    raise SetupError(f"{file} {problem}; give it with --{option}.")


def _term(name: str, scale: list[float] | None = None, **more: Any) -> Any:
    keys = {key: each for key, each in more.items() if each}
    if scale and set(scale) != {1}:
        keys = {"scale": _short(scale), **keys}
    return {"term": name, **keys} if keys else name


def _short(numbers: list[float]) -> Any:
    return numbers[0] if len(set(numbers)) == 1 else numbers


def _of_legged_gym(stated: _LeggedGym, file: Path, draft: Draft) -> dict[str, Any]:
    terms = [
        _term("angular_velocity", stated.ang_vel_scale),
        "gravity",
        _term("command", stated.cmd_scale),
        _term("joint_positions", stated.dof_pos_scale),
        _term("joint_velocities", stated.dof_vel_scale),
        "last_action",
    ]
    speed, phase = _term("linear_velocity", stated.lin_vel_scale), _term("phase", period="0.8s")
    least = 9 + 3 * len(stated.default_angles)
    layouts = {
        least: terms,
        least + 2: [*terms, phase],
        least + 3: [speed, *terms],
        least + 5: [speed, *terms, phase],
    }
    sizes = [size for size in layouts if stated.num_obs % size == 0]
    if not sizes:
        raise SetupError(
            f"{file} has num_obs {stated.num_obs}, which fits none of legged_gym's layouts "
            f"({', '.join(map(str, layouts))} values); write the terms in a campaign file."
        )
    observation, frames = layouts[sizes[-1]], stated.num_obs // sizes[-1]
    draft.assumptions += [
        "the terms are in legged_gym's usual order, and the joints in the actuators' order.",
        *["the last two values are a gait phase of 0.8 s, as Unitree's."] * (phase in observation),
        *[f"the policy sees {frames} frames, the oldest first."] * (frames > 1),
        "the commands lie in modest ranges; set those of training.",
    ]
    timing = {"timestep": stated.simulation_dt, "decimation": stated.control_decimation}
    return {
        **{key: each for key, each in timing.items() if each},
        "default_pose": stated.default_angles,
        "kp": _short(stated.kps),
        "kd": _short(stated.kds),
        "action_scale": _short(stated.action_scale),
        "command": {name: {"range": bounds} for name, bounds in _MILD_COMMANDS.items()},
        "observation": observation,
        **({"history": frames} if frames > 1 else {}),
    }


def _of_isaac_lab(stated: _IsaacLab, scene: RobotInfo, file: Path, draft: Draft) -> dict[str, Any]:
    (action,), motors = stated.actions.values(), stated.joint_ids_map
    if max(motors, default=math.inf) >= min(
        len(scene.joints), len(stated.stiffness), len(stated.damping)
    ):
        raise SetupError(
            f"{file} drives the motors up to number {max(motors, default=0) + 1}, but has "
            f"{len(stated.stiffness)} gains, and the scene has {len(scene.joints)} actuators; name "
            "the scene of this very robot with --scene."
        )
    if action.joint_ids and action.joint_ids != list(range(len(motors))):
        raise SetupError(
            f"In {file} the policy sees more joints than it drives, which is not supported."
        )
    draft.assumptions.append(
        "the scene's actuators, and the gains, are in the order of the robot's motors."
    )
    if action.clip and min(abs(bound) for pair in action.clip for bound in pair) < _NO_CLIP_BEYOND:
        draft.assumptions.append("the file's clip on the joints' targets does not matter.")
    decimation = math.ceil(stated.step_dt / scene.timestep - 1e-9)
    terms = {
        name: each for name, each in stated.observations.items() if isinstance(each, _IsaacTerm)
    }
    frames = max((each.history_length for each in terms.values()), default=1)
    is_whole = stated.observations.get("use_gym_history") is True and frames > 1
    return {
        "timestep": round(stated.step_dt / decimation, 12),
        "decimation": decimation,
        "joints": [scene.joints[motor] for motor in motors],
        "default_pose": stated.default_joint_pos,
        "kp": _short([stated.stiffness[motor] for motor in motors]),
        "kd": _short([stated.damping[motor] for motor in motors]),
        "action_scale": _short(action.scale),
        **(
            {}
            if action.offset == stated.default_joint_pos
            else {"action_offset": action.offset or 0}
        ),
        "command": _isaac_commands(stated, draft),
        "observation": [
            _isaac_term(name, each, is_whole, file, draft) for name, each in terms.items()
        ],
        **({"history": frames} if is_whole else {}),
    }


def _isaac_commands(stated: _IsaacLab, draft: Draft) -> dict[str, Any]:
    ranges = stated.commands.get("base_velocity", {}).get("ranges")
    if not isinstance(ranges, dict):
        draft.assumptions.append("the commands lie in modest ranges; set those of training.")
        return {name: {"range": bounds} for name, bounds in _MILD_COMMANDS.items()}
    pairs = zip(COMMANDS, _ISAAC_COMMANDS, strict=True)
    return {name: {"range": ranges[key]} for name, key in pairs if ranges.get(key)}


def _isaac_term(name: str, stated: _IsaacTerm, is_whole: bool, file: Path, draft: Draft) -> Any:
    if name not in _ISAAC_TERMS:
        raise SetupError(
            f"{file} has the observation {name!r:.60}, which is not built in; remove it from a "
            "copy of the file, and then add it to the campaign file as {function: module:name}."
        )
    term, period = _ISAAC_TERMS[name], (stated.params or {}).get("period")
    if term == "phase":
        draft.assumptions.append(
            "the phase runs on at rest; if it is zero then, add zero_below: 0.1."
        )
    history = stated.history_length if stated.history_length > 1 and not is_whole else None
    return _term(
        term, stated.scale, clip=stated.clip, history=history, period=term == "phase" and period
    )
