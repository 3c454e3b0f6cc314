"""Checks the keys of the environment `script`, and resolves its paths, without MuJoCo."""

from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.events import SEQUENCE_KEYS
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.runtime.files import resolve_in_folder

CONTROL_KEYS = (
    *("joints", "default_pose", "action_scale", "action_offset", "action_clip", "target_clip"),
    *("actions", "torque_limit"),
)
"""The keys that describe how a script drives its joints. They serve only to judge it."""
ROBOT_KEYS = (
    *("command", "task", "motion", "object", "quantities", "endings", "success"),
    "continuous_torque",
    *CONTROL_KEYS,
)
"""The keys that `env.robot` may have beside a script."""
GROUND_KINDS = ("slope", "rough_ground", "steps")
# What these do depends on no state, and they only choose among a policy's actions.
_FORESEEABLE_KINDS = {
    *("kick", "push", "friction", "mass", "motor_strength", "damping", "command"),
    *("gains", "armature", "joint_friction", "torque_speed", "soft_ground"),
    *("action_delay", "action_dropout"),
}
_DERIVE = "use the adapter that policyfuzz init derives from the script"


def resolve_script_paths(script: ScriptSpec, folder: Path) -> ScriptSpec:
    """Returns a script's keys with absolute paths, which start at `folder`."""
    return script.replace(
        file=resolve_in_folder(folder, script.file),
        folder=resolve_in_folder(folder, script.folder or "."),
    )


def is_foreseeable(env: EnvironmentSpec) -> bool:
    """Whether a script's process can apply all the disturbances by itself, from a rehearsal."""
    kinds = [
        disturbance.kind
        for disturbance in env.disturbances.values()
        if not str(disturbance.parameters.get("path")).startswith("model.")
        or disturbance.kind != "attribute"
    ]
    delays = [d.parameters for d in env.disturbances.values() if d.kind == "action_delay"]
    has_one_delay = len(delays) <= 1 and all(delay.get("times", 1) == 1 for delay in delays)
    return _FORESEEABLE_KINDS.issuperset(kinds) and has_one_delay


def check_script_keys(env: EnvironmentSpec) -> ScriptSpec:
    """Returns the script's keys, and refuses any of the environment's that it cannot honour."""
    if not env.script:
        raise SetupError(
            "The environment `script` needs env.script.file; policyfuzz init SCRIPT.py writes a "
            "campaign file."
        )
    robot = env.robot or RobotSpec()
    if unused := sorted(robot.model_dump().keys() - set(ROBOT_KEYS)):
        raise SetupError(
            f"The script decides what robot.{unused[0]} would; remove that key, or {_DERIVE}."
        )
    if robot.motion and isinstance(robot.motion.start_frame, Varying):
        raise SetupError(
            f"The script decides where its motion starts; fix robot.motion.start_frame, or "
            f"{_DERIVE}."
        )
    commands = set(robot.command)
    for name, disturbance in env.disturbances.items():
        if disturbance.kind in GROUND_KINDS:
            raise SetupError(
                f"The disturbance {name!r} needs another ground than the script's own; remove it, "
                f"or {_DERIVE}."
            )
        if disturbance.kind == "command":
            commands |= disturbance.parameters.keys() - {"at", "lasts", *SEQUENCE_KEYS}
    if others := sorted(commands - set(SPEED_COMMANDS)):
        raise SetupError(
            f"A script can be given the commands {', '.join(SPEED_COMMANDS)}, and not "
            f"{others[0]!r:.60}."
        )
    if commands and not env.script.command:
        raise SetupError(
            "To give the script a command, name the variable that holds it as env.script.command; "
            "policyfuzz init suggests one."
        )
    return env.script
