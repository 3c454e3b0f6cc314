"""Reads `params/env.yaml`, the settings of training that Isaac Lab saves beside its exports.

It only settles what an export leaves open, so a run without that file has no settings.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Positive, Real
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import DeploymentSection
from policyfuzz_services.runtime.yaml_files import read_training_config

_FILE = "params/env.yaml"
# Isaac Lab has renamed the limits twice. The one of the actuator's own model comes first.
_MOTOR_SETTINGS = {
    "armature": ("armature",),
    "torque_limit": (
        "actuator_effort_limit",
        "effort_limit",
        "joint_effort_limit",
        "effort_limit_sim",
    ),
}
_BASE_LINKS = ("base", "base_link", "trunk", "pelvis")


class _Grid(DeploymentSection):
    """The pattern of a height scanner's rays."""

    IRRELEVANT = ("func",)

    resolution: Positive
    size: tuple[Real, Real]
    ordering: str = "xy"
    direction: tuple[Real, Real, Real] = (0, 0, -1)


class TrainingConfig:
    """The settings of the Isaac Lab environment in which a policy was trained."""

    def __init__(self, export: Path) -> None:
        """Reads the settings of the run that has `export` in one of its folders."""
        self._values: dict[str, Any] = {}
        if not (file := export.parent.parent / _FILE).is_file():
            return
        try:
            self._values = read_training_config(file)
        except SetupError as error:
            raise SetupError(
                f"{error} That file has training's settings; repair it, or move it away."
            ) from error

    def get(self, *path: str) -> Any:
        """Returns the value under these nested keys, or None."""
        value: Any = self._values
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def section(self, *path: str) -> dict[str, Any]:
        """Returns those entries under these nested keys that have keys of their own."""
        entries = value.items() if isinstance(value := self.get(*path), dict) else ()
        return {name: entry for name, entry in entries if isinstance(entry, dict)}

    def commands(self) -> dict[str, Any]:
        """Returns the ranges of each command, in the form that a `deploy.yaml` has."""
        return {
            name: {key: command.get(key) for key in ("ranges", "limit_ranges")}
            for name, command in self.section("commands").items()
        }

    def default_angle(self, joint: str) -> float | None:
        """Returns a joint's default angle, or None if there are no settings."""
        angles = self.get("scene", "robot", "init_state", "joint_pos")
        return None if angles is None else _number_for(joint, angles) or 0.0

    def actuator_number(self, joint: str, *keys: str) -> float | None:
        """Returns the first of these settings that a joint's actuator has, or None."""
        numbers = (_number_for(joint, self._actuator(joint).get(key)) for key in keys)
        return next((number for number in numbers if number is not None), None)

    def motor_keys(self, trained: Sequence[str], joints: Sequence[str]) -> dict[str, Any]:
        """Returns the `armature` and the `torque_limit` that training gave to the joints, if any.

        The joints have the names `trained` in the settings, and `joints` in the scene.
        """
        keys: dict[str, Any] = {}
        for key, settings in _MOTOR_SETTINGS.items():
            numbers = [self.actuator_number(joint, *settings) for joint in trained]
            if stated := {joint: n for joint, n in zip(joints, numbers, strict=True) if n}:
                keys[key] = stated
        return keys

    def note_learned_actuators(self, joints: Sequence[str], assumptions: Assumptions) -> None:
        """Adds a guess if a network took the place of the PD law of some joints in training."""
        if any("ActuatorNet" in str(self._actuator(joint).get("class_type")) for joint in joints):
            assumptions.guesses["kp"] = (
                "The policy was trained with a learned model of its motors, for which a PD law "
                "stands in. Give the hardware's gains as kp and kd."
            )

    def scan_keys(self, sensor: str) -> dict[str, Any] | None:
        """Returns the keys of `height_scan` for a ray caster, or None if it is not described."""
        place = ("scene", sensor)
        if not self.get(*place, "pattern_cfg"):
            return None
        label = f"{_FILE}'s scene.{sensor}"
        grid = _Grid.read(self.get(*place, "pattern_cfg"), f"{label}.pattern_cfg")
        turns_by_yaw = self.get(*place, "attach_yaw_only")
        if turns_by_yaw is None:
            turns_by_yaw = self.get(*place, "ray_alignment") == "yaw"
        if not turns_by_yaw or grid.direction != (0, 0, -1):
            raise SetupError(f"{label} has rays that are not vertical, or do not turn by yaw.")
        x, y, above = self.get(*place, "offset", "pos") or (0, 0, 0)
        body = str(self.get(*place, "prim_path")).rpartition("/")[2]
        keys: dict[str, Any] = {"size": list(grid.size), "resolution": grid.resolution}
        if (np.round(np.divide(grid.size, grid.resolution), 4) % 1).any():
            lines = (np.arange(-side / 2, side / 2 + 1e-9, grid.resolution) for side in grid.size)
            keys = {axis: line.round(6).tolist() for axis, line in zip("xy", lines, strict=True)}
        return keys | {
            "order": None if grid.ordering == "xy" else "y_fastest",
            "centre": [x, y] if x or y else None,
            "above": above,
            "body": None if body in _BASE_LINKS else body,
        }

    def motion_keys(self) -> dict[str, Any]:
        """Returns the `file` and the `anchor` of training's motion, as far as they are known."""
        file, anchor = (
            self.get("commands", "motion", k) for k in ("motion_file", "anchor_body_name")
        )
        keys = {"file": Path(file)} if isinstance(file, str) and Path(file).is_file() else {}
        return keys | ({"anchor": anchor} if anchor else {})

    def _actuator(self, joint: str) -> dict[str, Any]:
        """Returns the settings of a joint's actuator."""
        for actuator in self.section("scene", "robot", "actuators").values():
            if any(_matches(pattern, joint) for pattern in actuator.get("joint_names_expr") or ()):
                return dict(actuator)
        return {}


def _matches(pattern: Any, joint: str) -> bool:
    """Whether a regular expression matches a joint's whole name."""
    try:
        return bool(re.fullmatch(str(pattern), joint))
    except re.error as error:
        raise SetupError(f"{_FILE} has {pattern!r:.60}, which is no regular expression.") from error


def _number_for(joint: str, setting: Any) -> float | None:
    """Returns a joint's share of a setting that is one number, or numbers by pattern."""
    if isinstance(setting, dict):
        setting = next((setting[pattern] for pattern in setting if _matches(pattern, joint)), None)
    return float(setting) if isinstance(setting, int | float) else None
