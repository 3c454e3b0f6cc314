"""Writes a first campaign file, with mild disturbances, for whatever the user has named."""

import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from policyfuzz_services.agent.conversion.policy_source import HUB, PolicySource
from policyfuzz_services.agent.conversion.target_environment import Describe
from policyfuzz_services.campaign_file.setup import CampaignFile, recorded_env_id
from policyfuzz_services.domain.errors import ConflictError, SetupError, missing_extra_error
from policyfuzz_services.domain.model import omitted_unless_set
from policyfuzz_services.domain.notices.campaigns import INIT_CHOICE, UNCONFIRMED_SETTING
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.init.deployment import DEPLOYMENT_SUFFIXES, robot_draft
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.init.policy_draft import policy_draft
from policyfuzz_services.init.robot_loader import RobotLoader
from policyfuzz_services.init.task_defaults import (
    EXAMPLE_REQUIREMENTS,
    add_motion_file,
    add_suite,
    add_task_defaults,
)
from policyfuzz_services.robot.quadruped import AGENT, SETTINGS
from policyfuzz_services.robot.scripts.derivation.unexplained import Unexplained
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.spec import QUADRUPED, ROBOT
from policyfuzz_services.runtime.files import expand_user_path, write_atomically

_LEGGED = re.compile(r"Hopper|Walker2d|HalfCheetah|Ant|Humanoid|BipedalWalker|bipedal-walker")
_USUAL_HORIZON = 1_000
_DEFAULTS = {"crash": "terminated", "horizon": _USUAL_HORIZON}


class InitResult(WithNotices):
    """The campaign file that `init` wrote, with a notice for each guess and each choice."""

    file: str
    agent: str | None
    adapter: Literal["declared", "script"] | None = omitted_unless_set(None)
    """For a script: whether the file has an adapter that was proved on it, or runs it as it is."""
    command: list[str] = omitted_unless_set([])
    """The script's variables that hold the speed command."""
    reason: str | None = omitted_unless_set(None)
    """Why no adapter was proved."""
    unexplained: list[Unexplained] = omitted_unless_set([])
    """The columns of the script's observation that no term gives."""


def write_campaign_file(
    source: str,
    out: Path,
    agent: str | None,
    scene: Path | None,
    motion: Path | None,
    upload: Callable[[bytes], str],
    describe: Describe,
) -> InitResult:
    """Writes the campaign file `out` for an environment, an RL Zoo agent, or a robot's files.

    `upload` stores a robot's file and returns its hash. `describe` is a simulation service's.
    """
    _refuse_output(out)
    robots = RobotLoader(source, upload, describe)
    if (path := expand_user_path(source)).suffix.lower() in DEPLOYMENT_SUFFIXES:
        draft = robot_draft(path, _agent_path_or_name(agent), scene, robots.describe_scene)
    elif scene:
        policy = _robot_policy(source, agent)
        draft = policy_draft(policy, scene, has_motion=motion is not None)
    elif source.startswith(HUB) or path.exists():
        draft = _zoo_draft(source, agent, describe)
    else:
        draft = environment_draft(source, _agent_path_or_name(agent), describe)
    if motion:
        add_motion_file(draft, motion)
    if draft.env["name"] == ROBOT:
        add_task_defaults(draft, robots)
    CampaignFile.parse({"env": draft.env | {"robot": None}}, source)
    return _write(draft, out)


def write_file_for_script(
    script: ScriptSpec,
    out: Path,
    keep_script: bool,
    upload: Callable[[bytes], str],
    describe: Describe,
    progress: Callable[[str], None],
) -> InitResult:
    """Runs a sim2sim script, and writes the campaign file `out` with its adapter if that is proved.

    Otherwise, or with `keep_script`, the file runs the script itself.
    """
    _refuse_output(out)
    if not Path(script.file).is_file():
        raise SetupError(f"There is no file {script.file}.")
    if not find_spec("mujoco"):
        raise missing_extra_error("A script", "mujoco")
    # Late, since `import policyfuzz` needs no MuJoCo.
    from policyfuzz_services.init.script_draft import script_draft

    robots = RobotLoader(script.file, upload, describe)
    draft = script_draft(script, out, keep_script, robots, progress)
    return _write(draft, out).replace(
        adapter="declared" if draft.env["name"] == ROBOT else "script",
        command=list(draft.command),
        reason=draft.reason,
        unexplained=draft.unexplained,
    )


def _refuse_output(out: Path) -> None:
    """Refuses a path at which no new campaign file can be written."""
    if out.exists():
        raise ConflictError(f"{out} exists; remove it, or choose another --out.")
    if out.suffix.lower() == ".json":
        raise SetupError("The file has comments, so it is YAML; end its name in .yaml.")


def _write(draft: Draft, out: Path) -> InitResult:
    """Saves a draft as the file `out`."""
    write_atomically(out, draft.text(out).encode())
    notices = [INIT_CHOICE(text=text) for text in draft.remarks]
    notices += [UNCONFIRMED_SETTING(key=key, guess=guess) for key, guess in draft.guesses.items()]
    agent = str(draft.agent) if draft.agent else None
    return InitResult(file=str(out), agent=agent, notices=notices)


def environment_draft(name: str, agent: Path | str | None, describe: Describe) -> Draft:
    """Drafts a campaign file for an environment, with those mild disturbances that it accepts."""
    draft = Draft({"name": name}, agent)
    if name == ROBOT:
        raise SetupError("For a robot, name its deployment file, or its policy with --scene.")
    if name == QUADRUPED:
        robot = {"command": SETTINGS["command"]}
        example = EXAMPLE_REQUIREMENTS["locomotion"]
        draft = Draft({"name": name, "robot": robot}, agent or AGENT, example_requirement=example)
        add_suite(draft)
        return draft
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


def _robot_policy(source: str, agent: str | None) -> Path:
    """Returns the policy's file for a scene: `source`, or `agent` if the source is only `robot`."""
    if (source == ROBOT) != bool(agent):
        raise SetupError("--scene goes with a robot's deployment file, or with its policy's file.")
    return expand_user_path(agent or source)


def _zoo_draft(source: str, agent: str | None, describe: Describe) -> Draft:
    """Drafts a campaign file for the environment that an RL Zoo or Hub agent was trained in."""
    policy = PolicySource(source=source).resolve_paths(Path())
    name, cautions = recorded_env_id(policy, trust_code=False)
    if not name:
        raise SetupError(
            f"{source} does not say for which environment it is; name that, and this with --agent. "
            "For a robot's policy, give its MJCF or URDF file with --scene."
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
