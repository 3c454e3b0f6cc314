"""The task of walking or rolling at a commanded speed."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.tasks.locomotion.requirements import LocomotionRequirements
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.tasks.task import Task
from policyfuzz_services.robot.terms.signals import speed_error

_TRACKING_SPREAD = 0.25


class Locomotion(Task):
    """The robot follows its speed commands on its feet or wheels, and must not fall."""

    def requirements(self, env: EnvironmentSpec) -> DefaultRequirements:
        return self.with_success(LocomotionRequirements(self.robot, self.spec, env))

    def rewards(self, state: RobotState) -> Array:
        """Returns the share of the step's seconds that counts as spent on the commanded speed."""
        errors = speed_error.function(state)
        return np.asarray(self.robot.step_seconds * np.exp(-(errors**2) / _TRACKING_SPREAD))
