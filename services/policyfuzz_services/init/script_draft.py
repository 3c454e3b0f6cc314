"""Drafts a campaign file from a sim2sim script: a proved adapter, or else the script itself."""

import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np

from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec
from policyfuzz_services.init.draft import Draft, Hint
from policyfuzz_services.init.robot_loader import RobotLoader, paths_as_text
from policyfuzz_services.init.task_defaults import (
    EXAMPLE_REQUIREMENTS,
    add_suite,
    add_task_defaults,
)
from policyfuzz_services.robot.importers.deployment_file import command_keys
from policyfuzz_services.robot.scripts.derivation.derive import Derivation
from policyfuzz_services.robot.scripts.derivation.excitations import Run
from policyfuzz_services.robot.scripts.derivation.fitting import NotDerivedError
from policyfuzz_services.robot.scripts.derivation.networks import Stretch
from policyfuzz_services.robot.scripts.derivation.proof import Proof
from policyfuzz_services.robot.scripts.derivation.unexplained import Unexplained
from policyfuzz_services.robot.scripts.environment.keys import ROBOT_KEYS
from policyfuzz_services.robot.scripts.harness.commands import check_command, suggest_command
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.replay import Replay
from policyfuzz_services.robot.scripts.spec import SCRIPT, ScriptSpec
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import ROBOT, SPEED_COMMANDS, TaskName
from policyfuzz_services.runtime.files import write_atomically
from policyfuzz_services.runtime.user_code import CodeAccess

# Networks magnify the rounding of their inputs, and each library rounds in its own way.
_ACTION_TOLERANCE = 1e-3
_COMMENTS = dict.fromkeys(("armature", "torque_limit"), "as the script sets it")


@dataclass(kw_only=True)
class ScriptDraft(Draft):
    """The draft of a file from a script, and what kept it from being a declared adapter."""

    command: Sequence[str] = ()
    """The script's variables that hold the speed command."""
    comments: dict[str, str] = field(default_factory=_COMMENTS.copy)
    reason: str | None = None
    unexplained: list[Unexplained] = field(default_factory=list)


def script_draft(
    spec: ScriptSpec,
    out: Path,
    keep_script: bool,
    loader: RobotLoader,
    progress: Callable[[str], None],
) -> ScriptDraft:
    """Runs a script, and drafts the adapter that is proved to be the same, or else keeps it.

    A network that the script builds in Python is saved beside the campaign file `out`.
    """
    remarks = []
    if not spec.command:
        progress("the variable that holds the command")
        if found := suggest_command(spec):
            spec = spec.replace(command=found)
            remarks.append(
                f"The speed command is taken to be `{','.join(found)}`, since changing that "
                "changes what the policy sees. Name any other with --command."
            )
    problem = None
    with Script(spec) as script:
        is_obeyed = check_command(script)
        if missing := script.survey.missing_modules:
            remarks.append(
                f"The script ran without these modules, which are not installed: "
                f"{', '.join(missing)}."
            )
        derivation = Derivation(script=script, progress=progress, remarks=list(remarks))
        try:
            derivation.fit_controls()
            if not keep_script:
                derivation.fit_observation()
                runs = derivation.fresh_runs()
                policies = derivation.policy_files(runs)
        except SetupError as error:
            problem = error
    if problem or keep_script:
        return _kept_draft(derivation, is_obeyed, None if keep_script else problem, remarks, loader)
    progress("the proof")
    with ExitStack() as unless_proved:
        files = [_as_file(policy, out, derivation, unless_proved) for policy in policies]
        try:
            draft = _declared_draft(derivation, is_obeyed, files, runs, loader)
        except (SetupError, EpisodeError) as error:
            return _kept_draft(derivation, is_obeyed, error, remarks, loader)
        unless_proved.pop_all()
        return draft


def _as_file(policy: Path | bytes, out: Path, derivation: Derivation, cleanup: ExitStack) -> Path:
    """Returns a network's file. An exported one is saved beside `out`, until `cleanup`."""
    if isinstance(policy, Path):
        return policy
    names = (f"{out.stem}_policy{number or ''}.pt" for number in itertools.count())
    file = next(file for file in map(out.with_name, names) if not file.exists())
    write_atomically(file, policy)
    cleanup.callback(file.unlink)
    derivation.remarks.append(
        f"The script builds its network in Python, so that was saved as {file.name}. After more "
        "training, run init again."
    )
    return file


def _declared_draft(
    derivation: Derivation,
    is_obeyed: Sequence[bool],
    policies: Sequence[Path],
    runs: Sequence[Run],
    loader: RobotLoader,
) -> ScriptDraft:
    """Drafts the derived adapter and proves the very text of it, or raises `SetupError`."""
    spec, agent = derivation.script.spec, derivation.wiring.agent_keys(policies)
    draft = ScriptDraft(
        {"name": ROBOT},
        agent.pop("source"),
        agent_keys=agent,
        command=spec.command,
        guesses=dict(derivation.guesses),
        remarks=[f"The robot's keys are derived from {Path(spec.file).name}.", *derivation.remarks],
    )
    robot = dict(derivation.robot)
    observing = {key: robot.pop(key) for key in list(robot) if key.startswith(("observ", "hist"))}
    draft.env["robot"] = robot | _command_keys(derivation, is_obeyed, draft) | observing
    add_task_defaults(draft, loader)
    _add_task_advice(draft, robot.get("task", "locomotion"))
    files: dict[str, bytes] = {}
    campaign = _read_back(draft, loader, files)
    keys = campaign.env.robot
    assert keys and keys.stored_scene
    motion = files.get(keys.motion.stored or "") if keys.motion else None
    # Without the disturbances, since a slope or rough ground adds bodies that the script lacks.
    lengths = {key: getattr(campaign.env, key) for key in ("horizon", "horizon_seconds")}
    env = EnvironmentSpec(name=ROBOT, robot=keys, **lengths)
    setup = RobotSetup(env, keys, files[keys.stored_scene], motion, CodeAccess())
    proof = Proof(setup, runs)
    proof.check(derivation.wiring.groups)
    undisturbed = [r for run, r in zip(runs, proof.replays, strict=True) if run.has_own_actions]
    _check_policy(campaign, undisturbed, derivation.wiring.groups, files, loader)
    proof.describe(draft)
    return draft


def _read_back(draft: Draft, loader: RobotLoader, files: dict[str, bytes]) -> CampaignSpec:
    """Returns the campaign that a draft's text gives, and keeps its stored files in `files`."""

    def upload(data: bytes) -> str:
        """Stores a file, and keeps a copy."""
        files[stored := loader.upload(data)] = data
        return stored

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "campaign.yaml")
        file.write_text(draft.text(file), encoding="utf-8")
        return Setup.of(file, {}, trust_code=True).spec(upload, loader.describe)


def _check_policy(
    campaign: CampaignSpec,
    replays: Sequence[Replay],
    groups: Mapping[str, Stretch],
    files: dict[str, bytes],
    loader: RobotLoader,
) -> None:
    """Refuses an agent that does not give the script's actions, in runs that left those alone."""
    spaces, row = loader.describe(campaign.env).spaces, np.zeros(1, np.int64)
    agent = LocalAgent(files.__getitem__, CodeAccess(trusted=True))
    assert campaign.agent
    if not replays:
        raise NotDerivedError("No undisturbed run was long enough to compare the policy's file.")
    for replay in replays:
        inputs = replay.inputs() | {name: s.values(replay.trace) for name, s in groups.items()}
        expected = replay.trace.actions.clip(*spaces.action.bounds())
        start = PolicyStart(policy=campaign.agent, spaces=spaces, seeds=row)
        with closing(agent.open(start)) as session:
            for step in range(replay.live_steps):
                seen = {
                    o.name: inputs[o.name][step].reshape(1, *o.shape) for o in spaces.observations
                }
                errors = np.abs(session.act(row, seen)[0] - expected[step])
                if errors.max() > _ACTION_TOLERANCE * (1 + np.abs(expected[step]).max()):
                    raise NotDerivedError(
                        f"{Path(campaign.agent.source).name} does not give the script's actions: "
                        f"in step {step} one differs by {errors.max():.2g}. The script may change "
                        "the network, sample from it, or switch between several."
                    )


def _kept_draft(
    derivation: Derivation,
    is_obeyed: Sequence[bool],
    problem: Exception | None,
    remarks: Sequence[str],
    loader: RobotLoader,
) -> ScriptDraft:
    """Drafts a file that runs the script itself, with the keys by which it is judged."""
    spec = derivation.script.spec
    script = spec.model_dump() | {"file": Path(spec.file), "folder": Path(spec.folder or ".")}
    draft = ScriptDraft({"name": SCRIPT, "script": script}, SCRIPT, command=spec.command)
    if problem:
        draft.reason = str(problem)
        draft.unexplained = problem.columns if isinstance(problem, NotDerivedError) else []
        draft.remarks.append(f"The script itself runs, since no adapter was proved. {problem}")
    draft.remarks += remarks
    robot: dict[str, Any] = {key: v for key, v in derivation.robot.items() if key in ROBOT_KEYS}
    if robot := robot | _command_keys(derivation, is_obeyed, draft):
        draft.env["robot"] = robot
    described = loader.describe(EnvironmentSpec.parse(paths_as_text(draft.env), spec.file))
    assert described.robot
    task = cast(TaskName, described.robot.task)
    seconds = described.horizon * described.robot.decimation * described.robot.timestep
    draft.env = {"name": SCRIPT, "horizon": f"{seconds:.9g}s"} | draft.env
    add_suite(draft)
    draft.example_requirement = EXAMPLE_REQUIREMENTS[task]
    _add_task_advice(draft, task)
    return draft


def _command_keys(
    derivation: Derivation, is_obeyed: Sequence[bool], draft: Draft
) -> dict[str, Any]:
    """Returns the ranges of the speeds that a script obeys: its own limits, or else modest ones."""
    if not any(is_obeyed) or derivation.robot.get("task"):
        return {}
    limits = derivation.command_limits
    if has_limits := all(index in limits for index in np.flatnonzero(is_obeyed)):
        draft.remarks.append("The commands lie in the ranges to which the script clips them.")
    ranges = command_keys(list(map(limits.get, range(3))) if has_limits else None, draft)
    speeds = zip(SPEED_COMMANDS, is_obeyed, strict=True)
    return {"command": {name: ranges[name] for name, obeyed in speeds if obeyed}}


def _add_task_advice(draft: ScriptDraft, task: TaskName) -> None:
    """Says what a script cannot tell about its task."""
    if task == "manipulation":
        success = {"success": "angle(body.OBJECT.quaternion, body.GOAL.quaternion) < 0.4"}
        draft.hints["robot"] = [Hint("Say what success is; without that, no gate passes:", success)]
    elif task == "locomotion" and not draft.command and draft.env["name"] == ROBOT:
        draft.guesses["command"] = (
            "No variable for a speed command was found, so the robot is only asked to stay on its "
            "feet. If the script has one, run init again with --command."
        )
