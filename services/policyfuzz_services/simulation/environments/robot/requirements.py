"""The requirements that a robot has unless a spec removes them."""

import numpy as np

from policyfuzz_services.domain.robot import RobotSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.robot.model import RobotModel


class Defaults:
    def __init__(self, robot: RobotModel, settings: RobotSpec, spec: EnvironmentSpec) -> None:
        follows = bool(settings.command) or any(t.term == "command" for t in settings.observation)
        self.requirements = default_requirements(robot, follows)
        self.signals: dict[str, str] = {}
        self.formulas = list(
            filter(None, [*spec.signals.values(), *(spec.requirements or {}).values()])
        )


def default_requirements(robot: RobotModel, follows_commands: bool) -> dict[str, str]:
    """Each lets a robot recover from a push, and breaks when a fault lasts."""
    requirements = {"no_shaking": "rms(action_rate) < 10"}
    if np.isfinite(robot.torque_limits).any():
        requirements["no_saturation"] = "always(eventually[0, 0.5s](torque_share < 0.99))"
    if robot.model.jnt_limited[robot.joints].any():
        requirements["off_joint_limits"] = "always(eventually[0, 2s](joint_limit_share < 0.99))"
    if follows_commands:
        near = [
            f"abs(mean[0, 1s]({axis}_speed - {axis}_command)) < {floor} + 0.5 * abs({axis}_command)"
            for axis, floor in (("forward", 0.2), ("sideways", 0.25), ("turn", 0.3))
        ]
        each = (f"always(eventually[0, 3s]({text}))" for text in near)
        requirements["follows_command"] = " and ".join(each)
    return requirements
