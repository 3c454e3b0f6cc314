"""The base class of tasks, each of which is a preset of endings, requirements and a start."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.terms import endings
from policyfuzz_services.robot.values import Amount

if TYPE_CHECKING:
    from policyfuzz_services.robot.batch import RobotBatch


class Task:
    """What one robot is asked to do. A task keeps nothing of any episode."""

    default_seconds = 6.0
    """The length of an episode, unless the spec states a horizon."""
    efficient_batch_size = 192
    """Physics clears the caches, so the Python of each tick costs as much as ten robots."""
    needs_ground = True
    starts_moving = False
    """Whether an episode begins amid a movement, so that delayed servos hold the start's angles."""
    extra_names: Sequence[str] = ()
    motion_steps = 0
    """The length of the reference motion, if there is one."""

    def __init__(self, spec: RobotSpec, robot: RobotModel, motion: bytes | None) -> None:
        """Sets the task up for a robot. `motion` is the packed reference motion, if any."""
        self.spec, self.robot = spec, robot
        self.success = spec.success
        """The condition that the task is done, if it has one."""
        self.amounts: dict[str, Amount] = {}
        """The task's own numbers that set an episode up, by the names of their coordinates."""
        self.notices: list[Notice] = []
        if self.needs_ground and not robot.base.can_fall:
            raise SetupError(
                f"The robot's base {robot.body_names[robot.base.body]!r} has no free joint, so it "
                "cannot walk or fall; set robot.base to free. For a hand or an arm, set robot.task "
                "to manipulation."
            )

    def endings(self) -> dict[str, endings.Ending]:
        """Returns the endings that make an episode fail, unless the spec turns them off."""
        return {endings.FALL: endings.fall} if self.robot.base.can_fall else {}

    def plotted_signals(self, ending_names: Sequence[str]) -> list[str]:
        """Returns the signals that show how near an episode came to these endings."""
        is_usual_fall = endings.FALL in ending_names and endings.FALL not in self.spec.endings
        others = [name for name in ending_names if name != endings.FALL or not is_usual_fall]
        margins = list(map(endings.ending_margin_name, others))
        return ["tilt", "height", *margins] if is_usual_fall else margins

    def requirements(self, env: EnvironmentSpec) -> DefaultRequirements:
        """Returns the default requirements, for the horizon and the disturbances of `env`."""
        return self.with_success(DefaultRequirements(self.robot, env))

    def with_success(self, defaults: DefaultRequirements) -> DefaultRequirements:
        """Adds the requirement that the success holds at some time, if the task has one."""
        last = defaults.format_time(defaults.horizon - 1)
        defaults.add("succeeds", f"eventually[0, {last}](success > 0)", self.success)
        return defaults

    def place(self, batch: "RobotBatch") -> None:
        """Changes the state in which the episodes of a batch start."""

    def longest_steps(self, horizon: int) -> int:
        """Returns the most steps that any episode takes."""
        return horizon

    def is_over(self, state: RobotState) -> Array | bool:
        """Marks the episodes that have nothing left to do before the horizon."""
        return False

    def rewards(self, state: RobotState) -> Array:
        """Returns each episode's reward: the step's seconds, halved while a success is not met."""
        rewards = np.full(len(state.rows), self.robot.step_seconds)
        if self.success:
            rewards[state.batch.setup.expressions.margin(self.success, state) < 0] /= 2
        return rewards

    def extras(self, batch: "RobotBatch") -> Arrays:
        """Returns a column for each of the `extra_names`."""
        return {}
