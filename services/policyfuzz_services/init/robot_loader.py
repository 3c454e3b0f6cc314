"""Loads a drafted robot, to learn about its scene and to refuse keys that do not fit it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.target_environment import MINIMAL_ROBOT, Describe
from policyfuzz_services.domain.environment import EnvironmentInfo, RobotInfo
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.files import resolve_paths, store_motion, store_scene
from policyfuzz_services.robot.spec import ROBOT


@dataclass(frozen=True)
class RobotLoader:
    """Stores the files that a draft names, and has the simulation service describe its robot."""

    source: str
    """The name of the user's file, for messages."""
    upload: Callable[[bytes], str]
    describe: Describe

    def describe_scene(self, scene: Path, keys: Mapping[str, Any] = {}) -> RobotInfo:
        """Returns a scene's joints, in the order of its actuators, and its timestep.

        `keys` are robot keys without which the scene would not load, or would have other joints.
        """
        info = self.describe_env({"robot": {**MINIMAL_ROBOT, **keys, "scene": scene}}).robot
        assert info
        return info

    def describe_env(
        self, env: Mapping[str, Any], agent: Path | str | None = None
    ) -> EnvironmentInfo:
        """Returns the description of a draft's `env`. The `agent` may hold its motion."""
        spec = EnvironmentSpec.parse(paths_as_text({**env, "name": ROBOT}), self.source)
        assert spec.robot
        agent_file = agent if isinstance(agent, Path) else None
        robot = store_scene(resolve_paths(spec.robot, Path()), self.upload)
        robot = store_motion(robot, agent_file, self.upload)
        return self.describe(spec.replace(robot=robot))


def paths_as_text(value: Any) -> Any:
    """Returns a draft's keys with each path as absolute text."""
    if isinstance(value, dict):
        return {key: paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(paths_as_text, value))
    return str(value.absolute()) if isinstance(value, Path) else value
