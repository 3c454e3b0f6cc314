"""The notices on when events start: too late to matter, or so close that they add up."""

import math
from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.environments import DISTURBANCE_TOO_LATE, EVENTS_OVERLAP
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.rollout.disturbances.sequences import Event, Schedule

# The random cases that measure how often an event starts too late, and the share that may.
_SAMPLES, _NEGLIGIBLE_SHARE = 10_000, 0.02
# A kick takes no time, but no robot responds between two that are so close.
_MERGING_SECONDS = 0.1


def late_start_notices(schedule: Schedule, horizon: int) -> Iterator[Notice]:
    """Yields a notice for each disturbance whose last event often starts after the horizon."""
    last_events = (events[-1] for events in schedule.by_disturbance.values())
    # A range that ends with the horizon is as meant, though its last value is too late.
    if not (late := [event for event in last_events if event.start_range[1] > horizon]):
        return
    space = InputSpace(coordinates=schedule.coordinates)
    values = schedule.values(space.sample(_SAMPLES, np.random.default_rng(0)))
    for event in late:
        if (share := (values[event.name]["at"] >= horizon).mean()) > _NEGLIGIBLE_SHARE:
            yield DISTURBANCE_TOO_LATE(
                disturbance=event.name, latest=event.start_range[1], horizon=horizon, share=share
            )


def overlap_notices(schedule: Schedule, step_seconds: float | None) -> Iterator[Notice]:
    """Yields a notice for each disturbance whose events can add up to a larger one."""
    merging_steps = _MERGING_SECONDS / (step_seconds or math.inf)
    for name, events in schedule.by_disturbance.items():
        if any(_can_overlap(event, merging_steps) for event in events):
            yield EVENTS_OVERLAP(disturbance=name)


def _can_overlap(event: Event, merging_steps: float) -> bool:
    """Returns whether an event can start while one of its kind before it still acts."""
    kind, previous = event.declared.kind, event.previous
    if not previous or previous.declared.kind is not kind or kind.replaces:
        return False
    steps_apart = previous.longest if "lasts" in kind.window else merging_steps
    return bool(event.delay_range[0] < steps_apart)
