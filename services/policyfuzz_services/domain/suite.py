"""A standard suite of disturbances as a spec names it, and as a campaign records it."""

import re
from typing import Any, TypeAlias

from pydantic import JsonValue, field_validator, model_validator

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import suggest
from policyfuzz_services.domain.model import Model, Whole, is_off, omitted_unless_set

HARDWARE, LATEST_VERSION = "hardware", 1
Entry: TypeAlias = dict[str, JsonValue]
"""A disturbance as a campaign file has it: its `kind` beside its parameters."""


class SuiteSpec(Model):
    """A suite of disturbances, which users write as `hardware` or as `hardware-v1`."""

    name: str
    """The only suite is `hardware`."""
    version: Whole = LATEST_VERSION
    """The version, whose entries never change; by default the latest."""
    overrides: dict[str, Entry | None] = omitted_unless_set({}, max_length=limits.DISTURBANCES)
    """The changes to entries, gathered from `disturbances`. Null switches one off."""
    entries: dict[str, Entry] | None = omitted_unless_set(None, max_length=limits.DISTURBANCES)
    """The unchanged entries for this robot, as a campaign records them. Once they are set, the
    environment's `disturbances` hold all that runs.
    """
    left_out: dict[str, str] = omitted_unless_set({}, max_length=limits.DISTURBANCES)
    """The recorded reason for each entry that this robot cannot take."""
    scales: dict[str, float] = omitted_unless_set({}, max_length=8)
    """The recorded mass in kg and size in m that the ranges were scaled to."""

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        """Reads a bare name, and a version that follows the name."""
        keys = {"name": value} if isinstance(value, str) else value
        if not (isinstance(keys, dict) and isinstance(name := keys.get("name"), str)):
            return value
        name = name.strip().lower()
        match = re.fullmatch(r"([a-z]+)[-_@ ]v?(\d{1,6})", name)
        if match and "version" not in keys:
            return keys | {"name": match[1], "version": match[2]}
        return keys | {"name": name}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name != HARDWARE:
            raise ValueError(f"is no suite; {suggest(name, [HARDWARE]).removesuffix('.')}")
        return name

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if not 1 <= version <= LATEST_VERSION:
            raise ValueError(f"is {version}, but this release has versions up to {LATEST_VERSION}")
        return version

    @property
    def label(self) -> str:
        """The name with the version, as a file pins it."""
        return f"{self.name}-v{self.version}"

    @property
    def is_resolved(self) -> bool:
        """Whether the entries have been worked out for the robot, and joined the disturbances."""
        return self.entries is not None


def gather_overrides(env: dict[str, Any]) -> dict[str, Any]:
    """Returns an environment's keys with the disturbances that lack a `kind` in its suite."""
    suite, stated = env["suite"], env.get("disturbances") or {}
    suite = {"name": suite} if isinstance(suite, str) else suite
    if not (isinstance(suite, dict) and isinstance(stated, dict)) or "entries" in suite:
        return env
    overrides = {
        name: None if is_off(keys) else keys
        for name, keys in stated.items()
        if is_off(keys) or (isinstance(keys, dict) and "kind" not in keys)
    }
    own = {name: keys for name, keys in stated.items() if name not in overrides}
    if isinstance(earlier := suite.get("overrides", {}), dict):
        suite = suite | {"overrides": earlier | overrides}
    return env | {"disturbances": own, "suite": suite}
