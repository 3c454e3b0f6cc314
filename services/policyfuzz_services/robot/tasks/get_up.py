"""The task of standing up from the ground."""

from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.tasks.task import Task
from policyfuzz_services.robot.terms.endings import Ending

_UPRIGHT_TILT, _UPRIGHT_HEIGHT_SHARE, _STANDING_SECONDS = 0.5, 0.75, 1.0


class GetUp(Task):
    """The robot starts on the ground, so nothing is a fall, and it must stand in the end."""

    def __init__(self, spec: RobotSpec, robot: RobotModel, motion: bytes | None) -> None:
        super().__init__(spec, robot, motion)
        least_height = _UPRIGHT_HEIGHT_SHARE * robot.stance.height
        self.success = spec.success or f"tilt < {_UPRIGHT_TILT} and height > {least_height:.3g}"

    def endings(self) -> dict[str, Ending]:
        return {}

    def with_success(self, defaults: DefaultRequirements) -> DefaultRequirements:
        """Adds the requirement that the robot stands throughout the episode's last second."""
        standing = min(defaults.to_steps(_STANDING_SECONDS), defaults.horizon // 2)
        first = defaults.format_time(defaults.horizon - 1 - standing)
        defaults.add("succeeds", f"always[{first}, end](success > 0)")
        return defaults
