"""The mild disturbances that a first campaign file has for each kind of task."""

from typing import Any

from policyfuzz_services.robot.spec import TaskName

_FLOOR = {"kind": "friction", "value": {"range": [0.4, 1.2]}}
_LOAD = {"kind": "mass", "scale": {"range": [0.9, 1.2]}}
_LAG = {"kind": "action_delay", "by": {"range": ["0ms", "20ms"]}}
# A kick in an episode's last moments would have no time to show its effect.
_SECONDS_AFTER_KICK = 0.5


def default_disturbances(task: TaskName, seconds: float, held: str | None = None) -> dict[str, Any]:
    """Returns a task's disturbances, as a campaign file has them.

    The shortest episode lasts `seconds`. `held` is the body that a hand or an arm manipulates.
    """
    if task == "manipulation":
        grip = {"kind": "friction", "scale": {"range": [0.7, 1.2]}}
        load = {"load": _LOAD | {"body": held}} if held else {}
        return {"grip": grip, **load, "lag": _LAG}
    lasting = {"floor": _FLOOR, "load": _LOAD, "lag": _LAG}
    if task == "get_up":
        return lasting
    if task == "tracking":
        latest = max(seconds - _SECONDS_AFTER_KICK, seconds / 2)
        return {"shove": _kick(0, round(latest, 2)), **lasting}
    return {"shove": _kick(1, 4), **lasting}


def _kick(earliest: float, latest: float) -> dict[str, Any]:
    """Returns a level kick in any direction, between two times in seconds."""
    speed, times = {"range": [-0.4, 0.4]}, {"range": [f"{earliest:g}s", f"{latest:g}s"]}
    return {"kind": "kick", "velocity_x": speed, "velocity_y": speed, "at": times}
