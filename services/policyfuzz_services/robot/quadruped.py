"""How the built-in quadruped's policy is connected, and the disturbances that it meets."""

from typing import Any

from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.spec import QUADRUPED, RobotSpec

AGENT = "quadruped-ppo"
SETTINGS: dict[str, Any] = {
    "decimation": 4,
    "default_pose": [0, 0.75, -1.5] * 4,
    "kp": 20,
    "kd": 0.5,
    "action_scale": 0.25,
    "action_clip": 4,
    "start": {"noise": 0.05},
    "command": {
        "forward": {"range": [-0.5, 1]},
        "sideways": {"range": [-0.3, 0.3]},
        "turn": {"range": [-1, 1]},
    },
    "observation": [
        {"term": "linear_velocity", "scale": 2},
        {"term": "angular_velocity", "scale": 0.25},
        "gravity",
        {"term": "command", "scale": 2},
        "joint_positions",
        {"term": "joint_velocities", "scale": 0.05},
        "last_action",
        {"term": "phase", "period": "0.4s"},
    ],
}
STAIRS_SCAN: dict[str, Any] = {
    "term": "height_scan",
    "size": [0.8, 0.2],
    "centre": [0.1, 0],
    "offset": 0.24,
    "clip": 0.3,
    "scale": 10,
}
"""The term that follows the others in the observation of the agent `quadruped-stairs-ppo`."""
DISTURBANCES: dict[str, Any] = {
    "shove": {
        "kind": "kick",
        "velocity_x": {"range": [-1.5, 1.5]},
        "velocity_y": {"range": [-1.5, 1.5]},
        "at": {"range": ["1s", "4s"]},
    },
    "floor": {"kind": "friction", "value": {"range": [0.2, 1.2]}},
    "load": {"kind": "mass", "add": {"range": [-1, 2]}},
    "lag": {"kind": "action_delay", "by": {"range": ["0ms", "25ms"]}},
}


def robot_settings(env: EnvironmentSpec) -> RobotSpec:
    """Returns a spec's robot settings, with defaults filled in for the built-in quadruped."""
    stated = env.robot or RobotSpec()
    if env.name != QUADRUPED:
        return stated
    return RobotSpec.model_validate(SETTINGS | stated.model_dump())
