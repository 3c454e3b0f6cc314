"""Translates the commands of an Isaac Lab task, as far as the policy sees them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import Bounds, DeploymentSection
from policyfuzz_services.robot.spec import SPEED_COMMANDS

SPEED_RANGES = ("lin_vel_x", "lin_vel_y", "ang_vel_z")
_SPEED_NAME = re.compile("velocity|twist")


def _without_heading(ranges: Any) -> Any:
    """Drops `heading`, which reaches the policy as a rate of turn within ang_vel_z."""
    return (
        {key: ranges[key] for key in ranges if key != "heading"} if type(ranges) is dict else ranges
    )


_Ranges = Annotated[dict[str, Bounds | None], BeforeValidator(_without_heading)]


class _Command(DeploymentSection):
    """One term under `commands`."""

    # These say where commands come from, on the robot or in training. A campaign draws its own.
    IRRELEVANT = (
        *("input_source", "fixed_command", "keyboard", "class_type", "asset_name", "debug_vis"),
        *("resampling_time_range", "rel_standing_envs", "rel_heading_envs", "heading_command"),
        "heading_control_stiffness",
    )

    ranges: _Ranges | None = None
    limit_ranges: _Ranges | None = None
    """The ranges at the end of a curriculum."""


class Commands:
    """Names the elements of each command that a term shows, and collects their ranges."""

    def __init__(self, stated: dict[str, Any], assumptions: Assumptions) -> None:
        """Reads the terms under `commands`."""
        commands = {name: _Command.read(stated[name], f"commands.{name}") for name in stated}
        self._ranges = {name: c.limit_ranges or c.ranges or {} for name, c in commands.items()}
        with_speeds = (r for r in self._ranges.values() if not r.keys().isdisjoint(SPEED_RANGES))
        self._speeds, self._assumptions = next(with_speeds, {}), assumptions
        self._shows_speeds = False
        self._others: dict[str, Any] = {}
        self._owners: dict[str, str] = {}

    def names(self, term: str, command: str | None, size: int | None, is_speed: bool) -> list[str]:
        """Returns a name for each of the `size` values that a term shows of a command.

        `is_speed` says that the term is known to begin with the three speeds.
        """
        command = command or (next(iter(self._ranges)) if len(self._ranges) == 1 else "")
        ranges, count = self._ranges.get(command, {}), len(SPEED_COMMANDS)
        has_speeds = not ranges.keys().isdisjoint(SPEED_RANGES)
        # Of the commands that have no name, only the first is taken for the speeds.
        seems_speed = bool(_SPEED_NAME.search(command)) if command else not self._shows_speeds
        is_speed = is_speed or has_speeds or seems_speed
        names: list[str] = []
        if (size or count) >= count and is_speed:
            names, self._shows_speeds = list(SPEED_COMMANDS), True
            self._speeds = ranges if has_speeds else self._speeds
            ranges = {key: bounds for key, bounds in ranges.items() if key not in SPEED_RANGES}
            if (size or count) == count:
                return names
        stem = re.sub(r"\W", "_", command or term, flags=re.ASCII)
        meaning = "the file's ranges, in their order"
        if not ranges or (size and len(names) + len(ranges) != size):
            ranges = {f"{stem}_{index}": None for index in range(len(names), size or 1)}
            meaning = "0, since the file's ranges do not fit them; give each a range"
        for key, bounds in ranges.items():
            name = key if self._owners.setdefault(key, stem) == stem else f"{stem}_{key}"
            low, high = bounds or (0, 0)
            self._others[name] = low if low == high else {"range": [low, high]}
            names.append(name)
        self._assumptions.guesses[f"command_{stem}"] = (
            f"The term {term} is taken to show {', '.join(names)}. Those that are no speeds are "
            f"taken to be {meaning}. No default requirement checks that the robot follows them."
        )
        return names

    def keys(self, follows_motion: bool) -> dict[str, Any]:
        """Returns the keys under `command`, once all terms have been named."""
        speeds = {}
        if self._shows_speeds or (self._speeds and not follows_motion):
            ranges = [self._speeds.get(key) for key in SPEED_RANGES] if self._speeds else None
            speeds = deployment_file.command_keys(ranges, self._assumptions)
        return speeds | self._others
