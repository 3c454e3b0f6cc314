"""Lets `compare` and `regress` run robot policies that each have an adapter of their own.

Such an agent is named by its campaign file. Its scales, gains and observation may differ from the
others', but the robot, the cases and all that judges them must be the same.
"""

from pathlib import Path
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.robot.suite.record import conditions
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.runtime.yaml_files import read_yaml


def is_robot_file(agent: Any) -> bool:
    """Returns whether an agent is named by a campaign file that has a robot's adapter."""
    if not (isinstance(agent, str | Path) and Path(agent).suffix.lower() in (".yaml", ".yml")):
        return False
    env = read_yaml(expand_user_path(agent)).get("env")
    return isinstance(env, dict) and "robot" in env and "script" not in env


def refuse_unlike_conditions(first: Manifest, other: Manifest) -> None:
    """Raises `SetupError` unless two set-ups differ only in how their policies are connected."""
    envs = first.spec.env, other.spec.env
    if lone := [*(envs[0].disturbances.keys() ^ envs[1].disturbances.keys())]:
        raise SetupError(
            f"Only one of the set-ups has the disturbances {', '.join(sorted(lone))}, so their "
            "cases would differ; declare those in both, or switch them off."
        )
    before, after = (
        conditions(manifest)
        | {
            "scene": env.robot and env.robot.stored_scene,
            "disturbances": list(env.disturbances.items()),
        }
        for manifest, env in zip((first, other), envs, strict=True)
    )
    if unlike := [name for name in before if before[name] != after[name]]:
        raise SetupError(
            f"The set-ups differ in their {', '.join(unlike)}, so their results are not alike; "
            "only the keys that connect a policy may differ."
        )
    if first.environment.input_space != other.environment.input_space:
        raise SetupError("The set-ups' coordinates differ, so they cannot run the same cases.")
