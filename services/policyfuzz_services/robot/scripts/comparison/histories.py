"""Finds how an input stacks its frames, in a campaign file and in recorded values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.comparison.differences import Difference
from policyfuzz_services.robot.terms.spec import MAX_HISTORY, ObservationGroup, Term

_WHOLE, _BY_TERM = "whole frames", "each term apart"


@dataclass(frozen=True)
class Stack:
    """How many frames an input holds, and how they are laid out."""

    length: int = 1
    order: str = "oldest_first"
    layout: str = _WHOLE


def stated_stack(group: ObservationGroup) -> tuple[Stack, list[tuple[int, Term]]]:
    """Returns a group's stack, and the terms of its newest frame with their places in the group.

    Histories of different lengths form no stack, so their terms are listed once for each age.
    """
    lengths, stack = (
        {term.history for term in group.terms},
        Stack(group.history, group.history_order),
    )
    is_by_term = group.history == 1 and len(lengths) == 1
    if is_by_term:
        layout = _BY_TERM if group.terms[1:] else _WHOLE
        stack = Stack(lengths.pop(), group.history_order, layout)
    step = -1 if group.history_order == "oldest_first" else 1
    return stack, [
        (place, term.replace(history=1, age=group.age + term.age + age))
        for place, term in enumerate(group.terms)
        for age in range(1 if is_by_term else term.history)[::step]
    ]


def find_stack(values: Array, steps: Array) -> tuple[Stack, Array]:
    """Returns the longest stack that an input shows, and its columns by age, newest first."""
    later, size = np.flatnonzero(steps), values.shape[1]
    before, after = values[later - 1], values[later]

    def by_age(first: int, width: int, stack: Stack) -> Array | None:
        """Returns the columns of a block of frames, if each repeats the next newer one."""
        columns = first + np.arange(stack.length * width).reshape(stack.length, width)
        columns = columns[::-1] if stack.order == "oldest_first" else columns
        # Nearly all guesses fail in the last row already.
        for rows in (slice(-1, None), slice(None)):
            if not np.array_equal(after[rows, columns[1:]], before[rows, columns[:-1]]):
                return None
        return columns

    lengths = range(min(size, MAX_HISTORY), 1, -1) if np.ptp(values, axis=0).any() else ()
    for length in (length for length in lengths if size % length == 0):
        for order in ("oldest_first", "newest_first"):
            stack = Stack(length, order)
            if (whole := by_age(0, size // length, stack)) is not None:
                return stack, whole
            blocks, first = [], 0
            while first < size:
                tried = (by_age(first, n + 1, stack) for n in range((size - first) // length))
                if (block := next((found for found in tried if found is not None), None)) is None:
                    break
                blocks.append(block)
                first += block.size
            else:
                return Stack(length, order, _BY_TERM), np.hstack(blocks)
    return Stack(), np.arange(size)[None]


def stack_differences(own: Stack, theirs: Stack, key: str, where: str) -> Iterator[Difference]:
    """Yields how two stacks differ. `key` is that of the group, and `where` names it."""
    both = min(own.length, theirs.length) > 1
    frames = [f"{s.length} frames" if s.length > 1 else "1 frame" for s in (own, theirs)]
    if theirs.length > own.length == 1:
        frames[1] += f" ({theirs.order}, {theirs.layout})"
    for noun, name, file, script, differs in (
        ("length", "history", frames[0], frames[1], own.length != theirs.length),
        ("order", "history_order", own.order, theirs.order, both and own.order != theirs.order),
        ("layout", "history", own.layout, theirs.layout, both and own.layout != theirs.layout),
    ):
        if differs:
            subject = f"the {noun} of the history{where}"
            yield Difference(subject=subject, key=f"{key}.{name}", file=file, script=script)


def first_filling(first_values: Array, by_age: Array) -> str | None:
    """Returns what fills a stack in the first step: `repeat` or `zeros`; None if it cannot tell."""
    newest, older = first_values[by_age[0]], first_values[by_age[1:]]
    fits = {"repeat": (older == newest).all(), "zeros": not older.any()}
    return None if fits["repeat"] == fits["zeros"] else max(fits, key=lambda name: fits[name])
