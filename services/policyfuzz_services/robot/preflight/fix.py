"""A change to a robot's settings that would mend one mistake."""

from collections.abc import Iterable
from dataclasses import dataclass

from policyfuzz_services.robot.spec import RobotSpec


@dataclass(frozen=True)
class Fix:
    """A change to a robot's settings that would mend one usual mistake, and its description."""

    advice: str
    robot: RobotSpec
    convincing: float = 0.65
    """The fix is mentioned for a robot that does well if it cuts the score below this share."""


def distinct_fixes(robot: RobotSpec, fixes: Iterable[Fix]) -> list[Fix]:
    """Returns the fixes without those that change nothing, or that repeat an earlier one."""
    by_settings: dict[str, Fix] = {}
    for fix in fixes:
        by_settings.setdefault(fix.robot.model_dump_json(), fix)
    by_settings.pop(robot.model_dump_json(), None)
    return list(by_settings.values())
