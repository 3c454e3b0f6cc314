"""Tells what a user has named, and writes the campaign file for it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from policyfuzz.setups import CampaignFile, recorded_env
from policyfuzz.starting.deployments import robot_draft
from policyfuzz.starting.draft import Draft
from policyfuzz.starting.environments import environment_draft
from policyfuzz_services.agent.conversion.policy_source import HUB, PolicySource
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.notices.campaigns import UNCONFIRMED
from policyfuzz_services.domain.notices.first_files import INIT_CHOICE
from policyfuzz_services.domain.notices.notice import Noticed
from policyfuzz_services.domain.robot import ROBOT, RobotInfo, RobotSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.files import user_path, write_atomically
from policyfuzz_services.runtime.scenes import pack_scene
from policyfuzz_services.wiring.embedded import EmbeddedJobs

_DOCUMENTS = (".yaml", ".yml", ".json")


class Written(Noticed):
    """The campaign file that `init` wrote, with a notice for each guess and each choice."""

    file: str
    agent: str | None


def write_campaign_file(source: str, out: Path, agent: str | None, scene: Path | None) -> Written:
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
    return Written(
        file=str(out),
        agent=str(draft.agent) if draft.agent else None,
        notices=[
            *(INIT_CHOICE(text=text) for text in draft.remarks),
            *(UNCONFIRMED(key=key, guess=guess) for key, guess in draft.guesses.items()),
        ],
    )


def _draft(
    source: str,
    agent: str | None,
    scene: Path | None,
    host: EmbeddedJobs,
    describe_robot: Callable[[Path, RobotSpec], RobotInfo],
) -> Draft:
    path = user_path(source)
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
    if not (path := user_path(agent)).exists() and path.suffix and ":" not in agent:
        raise SetupError(f"There is no file {agent}.")
    return path if path.exists() else agent
