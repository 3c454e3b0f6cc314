"""What an importer had to assume, since a file leaves it open."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Assumptions:
    """The guesses and the choices that went into a robot's keys."""

    guesses: dict[str, str] = field(default_factory=dict)
    """A sentence on each guess that could make a verdict wrong, by the guessed key."""
    remarks: list[str] = field(default_factory=list)
    """Sentences about choices that cannot make a verdict wrong."""
