"""The task of a hand or an arm, which holds an object or reaches a goal."""

from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.notices import SUCCESS_UNDECLARED
from policyfuzz_services.robot.tasks.requirements import DefaultRequirements
from policyfuzz_services.robot.tasks.task import Task
from policyfuzz_services.robot.terms import endings


class Manipulation(Task):
    """The robot must not drop its object, and must reach the declared success."""

    default_seconds = 10.0
    needs_ground = False

    def endings(self) -> dict[str, endings.Ending]:
        dropping = {} if self.robot.object is None else {endings.DROP: endings.drop}
        return super().endings() | dropping

    def requirements(self, env: EnvironmentSpec) -> DefaultRequirements:
        defaults = super().requirements(env)
        # A grip presses with all its force, and fingers rest against their stops.
        for name in ("no_saturation", "off_joint_limits"):
            defaults.withdraw(name)
        if not (self.success or defaults.has_own_requirement):
            defaults.notices.append(SUCCESS_UNDECLARED())
        return defaults
