"""Loads the environment of a robot, with its stored files."""

from collections.abc import Callable
from importlib.util import find_spec

from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import SetupError, missing_extra_error
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.quadruped import AGENT, robot_settings
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.scripts.environment.keys import check_script_keys
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.robot.spec import QUADRUPED
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.user_code import CodeAccess


def load_robot(
    spec: EnvironmentSpec, code: CodeAccess, fetch: Callable[[str], bytes] | None
) -> Environment:
    """Returns the environment of the robot that a spec names, with its scene or its script.

    MuJoCo is imported only here, after checking that a recent enough release is installed.
    """
    if spec.name == SCRIPT:
        code.require_trust(check_script_keys(spec).file)
    if not find_spec("mujoco"):
        raise missing_extra_error(spec.name, "mujoco")
    if not find_spec("mujoco.batch"):
        raise SetupError("Robots need MuJoCo 3.17 or later; upgrade the package mujoco.")
    robot = robot_settings(spec)
    motion = fetch(robot.motion.stored) if fetch and robot.motion and robot.motion.stored else None
    if spec.name == SCRIPT:
        from policyfuzz_services.robot.scripts.environment.environment import ScriptEnvironment

        return ScriptEnvironment(spec, robot, code, motion)
    from policyfuzz_services.robot.environment import RobotEnvironment

    if robot.stored_scene and fetch:
        packed = fetch(robot.stored_scene)
    elif spec.name == QUADRUPED and not robot.scene:
        packed = pack_scene(quadruped.SCENE)
    else:
        raise SetupError(
            "A robot needs its MJCF or URDF file as env.robot.scene; policyfuzz init writes a "
            "campaign file for one."
        )
    environment = RobotEnvironment(spec, robot, packed, code, motion)
    if spec.name == QUADRUPED:
        environment.info = environment.info.replace(default_agent=AGENT)
    return environment
