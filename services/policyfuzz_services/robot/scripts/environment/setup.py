"""All that the episodes of one script share: the running script, its robot and its task."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import SCRIPT_STOP, ending_margin_name
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scene.compiling import Scene
from policyfuzz_services.robot.scripts.environment import notices
from policyfuzz_services.robot.scripts.environment.keys import is_foreseeable
from policyfuzz_services.robot.scripts.environment.model import ScriptRobot
from policyfuzz_services.robot.scripts.environment.survey import survey_script
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.registry import TASKS
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT, read_motion
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec
from policyfuzz_services.robot.values import largest_magnitude
from policyfuzz_services.rollout.disturbances.declared import find_disturbance_kind
from policyfuzz_services.rollout.disturbances.elementwise import ObservationDisturbance
from policyfuzz_services.runtime.user_code import CodeAccess

if TYPE_CHECKING:
    from policyfuzz_services.robot.scripts.environment.batch import ScriptBatch

# Beyond the margins of the other endings, which say how near a failure is.
_MARGIN_WHILE_RUNNING = 10.0
_TARGET_SIGNALS = ("action_rate", "shaking", "chatter", "target")


class ScriptSetup(RobotSetup):
    """A script's robot and task. The keys that are not stated are taken from its traces."""

    def __init__(
        self, env: EnvironmentSpec, spec: RobotSpec, code: CodeAccess, motion: bytes | None
    ) -> None:
        """Starts the script, and tries one undisturbed episode of it."""
        assert env.script
        self.survey = survey_script(env.script, env.step_timeout)
        self._env, outline = env, self.survey.outline
        kinds = {disturbance.kind for disturbance in env.disturbances.values()}
        self.gives_commands = bool(spec.command) or "command" in kinds
        """Whether the script's own command is replaced."""
        self.can_run_ahead = is_foreseeable(env)
        """Whether the processes may take many steps in a row, which changes no result."""
        self.scene = Scene(
            model=outline.model,
            bare_joints=[],
            added_actuators=0,
            open_options=frozenset(),
            notices=[],
            feet=[],
            own_mocaps=outline.model.nmocap,
            has_terrain=False,
            has_slope=False,
        )
        spec, motion = self._with_task(self._with_controls(spec), motion)
        self.robot = ScriptRobot(outline, spec)
        self._check_action_size()
        self._plan_task(spec, code, motion)
        own_command = self.survey.own_command(self.horizon)
        if not spec.command and own_command is not None and spec.task_name == "locomotion":
            speeds = dict(zip(SPEED_COMMANDS, own_command.tolist(), strict=True))
            self._plan_task(spec.replace(command=speeds), code, motion)
        self._check_speeds(spec)
        self._plan_episodes()
        self.notices += self._find_doubts()
        self.endings[SCRIPT_STOP] = self._readers[ending_margin_name(SCRIPT_STOP)] = _stop_margin

    def _plan_task(self, spec: RobotSpec, code: CodeAccess, motion: bytes | None) -> None:
        """Sets up the task and its requirements."""
        self._read_keys(self._env, spec, code)
        self.task = TASKS[spec.task_name](spec, self.robot, motion)
        self._plan_requirements(self._env)

    def _with_controls(self, spec: RobotSpec) -> RobotSpec:
        """Returns the keys with those that say how actions become targets."""
        self.knows_targets, self._why_unknown = True, ""
        if spec.action_scale or any(term.scale for term in spec.actions):
            return spec
        if isinstance(fitted := self.survey.control_keys, dict):
            return RobotSpec.model_validate(fitted | spec.model_dump())
        self.knows_targets, self._why_unknown = False, fitted
        return spec.replace(action_scale=[0.0])

    def _with_task(self, spec: RobotSpec, motion: bytes | None) -> tuple[RobotSpec, bytes | None]:
        """Returns the keys with the task that the script shows, and any motion in its actor."""
        actor, file = self.survey.outline.networks[-1], self.survey.info().actor_file
        if not (spec.task or spec.motion):
            if TIME_INPUT in actor.inputs and file:
                spec = spec.replace(task="tracking")
            elif not ScriptRobot(self.survey.outline, spec).base.can_fall:
                spec = spec.replace(task="manipulation")
        keys = spec.motion or MotionSpec()
        if spec.task_name != "tracking" or motion or keys.duration:
            return spec, motion
        if not (file and TIME_INPUT in actor.inputs):
            raise SetupError("The script's policy holds no motion; name one as robot.motion.file.")
        return spec.replace(motion=keys), read_motion(Path(file), keys).to_bytes()

    def _check_action_size(self) -> None:
        """Refuses joints that do not match the action, if their targets are computed from it."""
        size, joints = self.survey.outline.actions.shape[1], len(self.robot.joints)
        if self.knows_targets and size != joints:
            raise SetupError(
                f"The script's action has {size} values, but there are {joints} joints; list "
                "those that it drives, in its order, under robot.joints."
            )

    def _check_speeds(self, stated: RobotSpec) -> None:
        """Refuses a command for a speed that never reaches the script's networks."""
        given = {name for name, amount in stated.command.items() if largest_magnitude(amount)}
        for disturbance in self._env.disturbances.values():
            if disturbance.kind == "command":
                given |= disturbance.parameters.keys()
        for name, is_obeyed in zip(SPEED_COMMANDS, self.survey.obeyed_speeds, strict=True):
            if name in given and not is_obeyed:
                raise SetupError(
                    f"The script does not pass the command {name!r} on to its policy; remove it."
                )

    def _find_doubts(self) -> Iterator[Notice]:
        """Yields the notices about what cannot be judged or disturbed."""
        env, spec = self._env, self.spec
        judged = " ".join([*self.texts, *self.formulas])
        is_told_to_move = any(map(largest_magnitude, spec.command.values()))
        has_own_aim = spec.success or any("_speed" in text for text in self.texts)
        if spec.task_name == "locomotion" and not (
            self.gives_commands or is_told_to_move or has_own_aim
        ):
            reason = "The script's command is not known"
            if spec.command:
                reason = "The script's own command is 0"
            elif self.survey.script.spec.command:
                reason = "The script's own command varies, and is not judged"
            yield notices.SPEED_UNJUDGED(reason=reason)
        if self.robot.base.can_fall and self.survey.holds_robot:
            yield notices.ROBOT_HELD()
        if not self.knows_targets and any(signal in judged for signal in _TARGET_SIGNALS):
            yield notices.TARGETS_UNKNOWN(reason=self._why_unknown)
        kinds = [find_disturbance_kind(entry.kind) for entry in env.disturbances.values()]
        disturbs_observation = any(issubclass(kind, ObservationDisturbance) for kind in kinds)
        if disturbs_observation and (count := self.survey.columns.unreached):
            yield notices.INPUTS_UNDISTURBED(count=count)
        if any(disturbance.kind.endswith("_delay") for disturbance in env.disturbances.values()):
            yield notices.DELAY_APPROXIMATED(milliseconds=1_000 * self.robot.step_seconds)


def _stop_margin(state: RobotState) -> Array:
    """Returns a margin below zero where the script has given up.

    Scripts stop or reset when their robot falls, so as errors the worst cases would not be counted.
    """
    has_stopped = cast("ScriptBatch", state.batch).has_stopped[state.rows]
    return np.where(has_stopped, -1.0, _MARGIN_WHILE_RUNNING)
