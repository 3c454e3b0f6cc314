"""What an importer had to assume, since a file leaves it open."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Assumptions:
    """The guesses and the choices that went into a robot's keys."""

    guesses: dict[str, str] = field(default_factory=dict)
    """A sentence on each guess that could make a verdict wrong, by the guessed key."""
    remarks: list[str] = field(default_factory=list)
    """Sentences about choices that cannot make a verdict wrong."""
    scene_defaults: dict[str, Any] = field(default_factory=dict)
    """Training's physical keys, for a scene that has none of its own.

    `armature` and `torque_limit` apply if no joint has one, and the others if it has no motors.
    """
