"""Turns what both kinds of deployment file state into the keys under `robot`."""

import math
from collections.abc import Sequence
from typing import Any

from policyfuzz.starting.draft import Draft
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.robot import COMMANDS, RobotInfo

_MILD_COMMANDS = ([0, 0.8], [-0.2, 0.2], [-0.3, 0.3])
# A campaign file holds only finite numbers, so this stands for an open end of a clip.
_UNBOUNDED = 1e9


def short(values: Sequence[Any]) -> Any:
    """Returns the one value of a list whose values are all equal, and otherwise the list."""
    return values[0] if all(each == values[0] for each in values) else list(values)


def one_for_each(values: Sequence[Any], count: int, key: str, things: str) -> list[Any]:
    if len(values) not in (1, count):
        raise SetupError(f"{key} has {len(values)} entries, but there are {count} {things}.")
    return list(values) * (count // len(values))


def finite(bounds: Sequence[float]) -> list[float]:
    return [min(max(each, -_UNBOUNDED), _UNBOUNDED) for each in bounds]


def is_open(bounds: Sequence[float]) -> bool:
    return all(map(math.isinf, bounds))


def term(name: str, scale: Sequence[float] | None = None, /, **more: Any) -> Any:
    """Returns an observation term in its shortest form."""
    keys = {key: each for key, each in more.items() if each}
    if scale and set(scale) != {1}:
        keys = {"scale": short(scale), **keys}
    return {"term": name, **keys} if keys else name


def timing(step_seconds: float, longest_timestep: float) -> dict[str, Any]:
    """Returns the longest physics step that divides the policy's step."""
    decimation = max(1, math.ceil(step_seconds / longest_timestep - 1e-9))
    return {"timestep": round(step_seconds / decimation, 12), "decimation": decimation}


def commands(ranges: Sequence[Sequence[float] | None] | None, draft: Draft) -> dict[str, Any]:
    """Returns the commands for the ranges of the three speeds, or mild ones for None."""
    if ranges is None:
        draft.remarks.append(
            "The commands lie in modest ranges; set those that the robot will get."
        )
        ranges = _MILD_COMMANDS
    return {
        name: bounds[0] if bounds[0] == bounds[1] else {"range": list(bounds)}
        for name, bounds in zip(COMMANDS, ranges, strict=True)
        if bounds
    }


def joints_of_motors(motors: Sequence[int], scene: RobotInfo, key: str) -> dict[int, str]:
    """Returns each motor's joint, for a scene whose actuators are in the order of the motors."""
    if max(motors) < len(scene.joints):
        return dict(enumerate(scene.joints))
    if len(motors) == len(scene.joints):
        # The numbering has gaps for motors that this model of the robot lacks.
        return dict(zip(sorted(motors), scene.joints, strict=True))
    raise SetupError(
        f"{key} has {len(motors)} motors, up to number {max(motors) + 1}, but the scene has "
        f"{len(scene.joints)} actuators; name the scene of this very robot with --scene."
    )


def held(kp: float, kd: float, angle: float) -> dict[str, float]:
    return {"kp": kp, "kd": kd} | ({"angle": angle} if angle else {})
