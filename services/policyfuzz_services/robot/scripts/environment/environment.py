"""The environment `script`: a user's sim2sim script, run unmodified as a robot."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.sensors import Sensors
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.robot.batch import RobotBatch
from policyfuzz_services.robot.environment import RobotEnvironment, refuse_gymnasium_keys
from policyfuzz_services.robot.episodes import RobotEpisodes
from policyfuzz_services.robot.scripts.environment.batch import ScriptBatch
from policyfuzz_services.robot.scripts.environment.episodes import (
    DrawnScript,
    ScriptEpisodes,
    ScriptFrame,
)
from policyfuzz_services.robot.scripts.environment.sensors import ScriptSensors
from policyfuzz_services.robot.scripts.environment.setup import ScriptSetup
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.runtime.user_code import CodeAccess

# A fork adds about 10 MB, while a new process has its own copy of torch.
_FORKS_AT_ONCE, _PROCESSES_AT_ONCE = 32, 2
_SECONDS_PER_STEP = 1e-3


class ScriptEnvironment(RobotEnvironment):
    """A robot that a script simulates. The script's own networks act, or another agent does."""

    _batch_class = ScriptBatch
    has_exact_substeps = False
    setup: ScriptSetup
    frame: ScriptFrame

    def __init__(
        self, env: EnvironmentSpec, spec: RobotSpec, code: CodeAccess, motion: bytes | None
    ) -> None:
        """Starts the script, or takes it over from another environment, and tries it out."""
        refuse_gymnasium_keys(env)
        self._prepare(ScriptSetup(env, spec, code, motion), env)
        if not self.setup.knows_targets:
            self.action_groups = {}

    def examine(self, afterwards: bool) -> list[Finding]:
        """Returns what was found in the script, and the notices about it; nothing `afterwards`."""
        if afterwards:
            return []
        setup, robot = self.setup, self.setup.robot
        detail = (
            f"{setup.survey.script.name} calls its policy every {robot.decimation} physics steps, "
            f"{1 / robot.step_seconds:.4g} times a second. Its task is {setup.spec.task_name}."
        )
        return [Finding(name="script", passed=True, detail=detail), *super().examine(afterwards)]

    def _make_frame(self, example: RobotState) -> ScriptFrame:
        return ScriptFrame(self.setup.survey)

    def _make_sensors(self, new_batch: Callable[[], RobotBatch]) -> Sensors:
        return ScriptSensors(self.setup)

    def _new_episodes(self, batch: RobotBatch, drawn: bool) -> RobotEpisodes:
        if drawn:
            return DrawnScript(batch, self.frame, self._window)
        return ScriptEpisodes(cast("ScriptBatch", batch), self.frame)

    def _make_spaces(self, shapes: Mapping[str, tuple[int, ...]]) -> Spaces:
        """Returns the spaces, with an action that has no bounds, since the script clips it."""
        spaces, actions = super()._make_spaces(shapes), self.setup.survey.outline.actions
        action = spaces.action.replace(
            shape=actions.shape[1:],
            dtype=np.result_type(np.float32, actions.dtype).name,
            low=[-np.inf],
            high=[np.inf],
        )
        return spaces.replace(action=action)

    def _describe(self, space: InputSpace) -> EnvironmentInfo:
        at_once = _FORKS_AT_ONCE if self.setup.survey.script.forks else _PROCESSES_AT_ONCE
        return (
            super()
            ._describe(space)
            .replace(
                script=self.setup.survey.info(),
                parallel_episodes=at_once,
                efficient_batch_size=at_once,
                nominal_rate=1 / (_SECONDS_PER_STEP * self.setup.horizon),
                step_cost=_SECONDS_PER_STEP,
            )
        )
