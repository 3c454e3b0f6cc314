"""The names of a sequence's events and of their coordinates.

The disturbance `shove` with `times: 3` has the events `shove.1` to `shove.3`, and coordinates such
as `shove.2.velocity_x`. A disturbance that occurs once is one event under its own name.
"""

from typing import NamedTuple

from policyfuzz_services.domain.input_space import Coordinate

SEQUENCE_KEYS = ("times", "gap", "every", "after")
"""The keys with which a disturbance repeats, or follows another."""
OCCURS = "occurs"
"""The last word of the coordinate that switches off an event whose amounts cannot be neutral."""
TIMING_KEYS = ("at", "gap", "every")
"""The last words of the coordinates that decide when an event starts."""


class Place(NamedTuple):
    """The disturbance, the event and the parameter that a coordinate belongs to."""

    disturbance: str
    """The disturbance's name; empty for a plain input."""
    number: int
    """The event's number from 1, or 0 if the disturbance has only one event."""
    key: str

    @property
    def event(self) -> str:
        """The name of the event."""
        return event_name(self.disturbance, self.number)


def event_name(disturbance: str, number: int) -> str:
    """Returns the name of a disturbance's event, such as `shove.2`."""
    return f"{disturbance}.{number}" if number else disturbance


def place_of(coordinate: Coordinate) -> Place:
    """Returns where a coordinate belongs. A shared period counts as the second event's."""
    disturbance, dot, rest = coordinate.name.partition(".")
    if coordinate.role == "input" or not dot:
        return Place("", 0, coordinate.name)
    number, dot, key = rest.partition(".")
    if dot and number.isdecimal():
        return Place(disturbance, int(number), key)
    return Place(disturbance, 2 if rest == "every" else 0, rest)
