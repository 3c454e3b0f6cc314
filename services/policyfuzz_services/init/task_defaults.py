"""The last step of every robot's draft, which adds the keys that depend on its task."""

from pathlib import Path
from typing import Any, cast

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.suite import HARDWARE, LATEST_VERSION
from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.init.draft import Draft, Hint
from policyfuzz_services.init.robot_loader import RobotLoader
from policyfuzz_services.init.scene_survey import survey_scene
from policyfuzz_services.robot.spec import TaskName
from policyfuzz_services.robot.tasks.tracking.motion_files import lacks_rate

EXAMPLE_REQUIREMENTS: dict[TaskName, str] = {
    "locomotion": "level: always(tilt < 0.4)",
    "tracking": "on_the_spot: always(anchor_position_error < 0.5)",
    "manipulation": "gentle: always(power < 50)",
    "get_up": "gentle: always(power < 2000)",
}
_EPISODE_SECONDS, _LAFAN1_RATE = 6.0, 30
# Even a short motion is started in this share of its frames.
_LEAST_START_SHARE = 0.25


def add_task_defaults(draft: Draft, loader: RobotLoader) -> None:
    """Adds the horizon, the suite and a motion's start frames, unless the draft has them.

    The robot is loaded with its scene and its motion, which refuses keys that do not fit them.
    """
    robot: dict[str, Any] = draft.env["robot"]
    _complete_scene(draft)
    described = loader.describe_env(draft.env, draft.agent)
    info, steps = described.robot, described.horizon
    assert info
    task, step_seconds = cast(TaskName, info.task), info.decimation * info.timestep
    motion = robot.get("motion") or {}
    motion = motion if isinstance(motion, dict) else {"file": motion}
    if "duration" in motion:
        # A clock has no poses to start from, so each episode plays all of it.
        steps = info.motion_steps
        draft.example_requirement = EXAMPLE_REQUIREMENTS["locomotion"]
    else:
        draft.example_requirement = EXAMPLE_REQUIREMENTS[task]
    if info.motion_steps and not {"duration", "start_frame"} & motion.keys():
        length = info.motion_steps
        steps = min(length, horizon_in_steps(_EPISODE_SECONDS, step_seconds))
        latest = max(length - steps, int(_LEAST_START_SHARE * length))
        robot["motion"] = motion | {"start_frame": {"range": [0, latest]} if latest else 0}
        draft.remarks.append(
            f"The motion lasts {length * step_seconds:.4g} s. An episode starts in one of its "
            "frames, with that frame's pose and velocities, and ends with the motion at the latest."
        )
    horizon = draft.env.get("horizon", f"{steps * step_seconds:.9g}s")
    draft.env = {"name": draft.env["name"], "horizon": horizon} | draft.env
    add_suite(draft)


def add_suite(draft: Draft) -> None:
    """Gives a robot's draft the standard disturbances, with a comment on how to change them."""
    draft.env["suite"] = HARDWARE
    draft.comments["suite"] = f"the standard disturbances; {HARDWARE}-v{LATEST_VERSION} pins them"
    changes = {"lag": {"by": {"range": ["0ms", "30ms"]}}, "slope": "off"}
    text = "policyfuzz check lists its entries. To change one, or to switch one off:"
    draft.hints["suite"] = [Hint(text, {"disturbances": changes})]


def add_motion_file(draft: Draft, file: Path) -> None:
    """Names the file of the motion that the drafted policy follows."""
    robot = draft.env.get("robot", {})
    if not (robot.get("motion") or robot.get("task") == "tracking"):
        raise SetupError(
            "--motion goes with a policy that follows a motion, and this one does not."
        )
    motion = robot.get("motion") if isinstance(robot.get("motion"), dict) else {}
    replaced = ["file", "duration"]
    if Path(motion.get("file", file)).suffix.lower() != file.suffix.lower():
        # A CSV and the .npz that was made from it differ in their rate and their order of joints.
        replaced += ["fps", "joints"]
        draft.guesses.pop("fps", None)
    draft.guesses.pop("motion", None)
    robot["motion"] = {"file": file} | {key: motion[key] for key in motion if key not in replaced}
    if "fps" not in robot["motion"] and lacks_rate(file):
        robot["motion"]["fps"] = _LAFAN1_RATE
        draft.guesses["fps"] = (
            f"{file.name} is taken to have {_LAFAN1_RATE} frames a second, as LAFAN1's files do."
        )


def _complete_scene(draft: Draft) -> None:
    """Adds those of training's physical keys that the scene leaves open."""
    if not draft.scene_defaults:
        return
    robot = draft.env["robot"]
    scene = survey_scene(robot["scene"])
    is_open = {"armature": not scene.has_armature, "torque_limit": not scene.has_torque_limits}
    for key, value in draft.scene_defaults.items():
        if is_open.get(key, scene.is_bare):
            robot.setdefault(key, value)
