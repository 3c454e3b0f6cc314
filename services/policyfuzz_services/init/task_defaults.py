"""The last step of every robot's draft, which adds the keys that depend on its task."""

from typing import Any, cast

from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.init.draft import Draft
from policyfuzz_services.init.robot_loader import RobotLoader
from policyfuzz_services.robot.spec import TaskName
from policyfuzz_services.robot.tasks.disturbances import default_disturbances

EXAMPLE_REQUIREMENTS: dict[TaskName, str] = {
    "locomotion": "level: always(tilt < 0.4)",
    "tracking": "on_the_spot: always(anchor_position_error < 0.5)",
    "manipulation": "gentle: always(power < 50)",
    "get_up": "gentle: always(power < 2000)",
}
_EPISODE_SECONDS = 6.0
# Even a short motion is started in this share of its frames.
_LEAST_START_SHARE = 0.25


def add_task_defaults(draft: Draft, loader: RobotLoader) -> None:
    """Adds the horizon, the disturbances and a motion's start frames, unless the draft has them.

    The robot is loaded with its scene and its motion, which refuses keys that do not fit them.
    """
    robot: dict[str, Any] = draft.env["robot"]
    described = loader.describe_env(draft.env, draft.agent)
    info, steps = described.robot, described.horizon
    assert info
    task, step_seconds = cast(TaskName, info.task), info.decimation * info.timestep
    motion = robot.get("motion") or {}
    motion = motion if isinstance(motion, dict) else {"file": motion}
    shortest = steps
    if "duration" in motion:
        # A clock has no poses to start from, so each episode plays all of it.
        shortest = steps = info.motion_steps
        draft.example_requirement = EXAMPLE_REQUIREMENTS["locomotion"]
    else:
        draft.example_requirement = EXAMPLE_REQUIREMENTS[task]
    if info.motion_steps and not {"duration", "start_frame"} & motion.keys():
        length = info.motion_steps
        steps = min(length, horizon_in_steps(_EPISODE_SECONDS, step_seconds))
        latest = max(length - steps, int(_LEAST_START_SHARE * length))
        shortest = min(steps, length - latest)
        robot["motion"] = motion | {"start_frame": {"range": [0, latest]} if latest else 0}
        draft.remarks.append(
            f"The motion lasts {length * step_seconds:.4g} s. An episode starts in one of its "
            "frames, with that frame's pose and velocities, and ends with the motion at the latest."
        )
    horizon = draft.env.get("horizon", f"{steps * step_seconds:.9g}s")
    disturbances = default_disturbances(task, shortest * step_seconds, robot.get("object"))
    draft.env = {"name": draft.env["name"], "horizon": horizon} | draft.env
    draft.env.setdefault("disturbances", disturbances)
