"""A legged robot in a MuJoCo scene, under a policy that sets the targets of its joints."""

from collections.abc import Callable
from importlib.util import find_spec

from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import SetupError, missing_extra_error
from policyfuzz_services.domain.robot import QUADRUPED
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.scenes import pack_scene
from policyfuzz_services.runtime.user_code import CodeAccess


def load_robot(
    spec: EnvironmentSpec, code: CodeAccess, fetch: Callable[[str], bytes] | None
) -> Environment:
    """Returns the environment of the robot that a spec names, with its stored or built-in scene.

    MuJoCo is imported only here, after checking that a recent enough release is installed.
    """
    if not find_spec("mujoco"):
        raise missing_extra_error(spec.name, "mujoco")
    if not find_spec("mujoco.batch"):
        raise SetupError("Robots need MuJoCo 3.17 or later; upgrade the package mujoco.")
    from policyfuzz_services.simulation.environments.robot.environment import RobotEnvironment

    robot = quadruped.robot_settings(spec)
    if robot.stored_scene and fetch:
        packed = fetch(robot.stored_scene)
    elif spec.name == QUADRUPED and not robot.scene:
        packed = pack_scene(quadruped.SCENE)
    else:
        raise SetupError(
            "A robot needs its MJCF file as env.robot.scene; policyfuzz init writes a campaign "
            "file for one."
        )
    environment = RobotEnvironment(spec, robot, packed, code)
    if spec.name == QUADRUPED:
        environment.info = environment.info.replace(default_agent=quadruped.AGENT)
    return environment
