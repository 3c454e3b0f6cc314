"""Finds where each of a file's terms lies in a recorded frame, whatever else is wrong with it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from policyfuzz_services.domain.batches import Array


def place_terms(widths: Sequence[int], shown: Array) -> tuple[dict[int, range], list[range]]:
    """Returns the columns of each term that has a place, and the stretches that no term fills.

    `shown` marks for each term the columns that show one of its elements. A term that shows nowhere
    takes a free stretch of its width, or the one between its neighbours, of any width.
    """
    size, starts = shown.shape[1], np.cumsum([0, *widths])
    options = []
    for term, width in enumerate(widths):
        is_foreign = shown.any(axis=0) & ~shown[term]
        for start in range(size - width + 1):
            count = shown[term, start : start + width].sum()
            if count and not is_foreign[start : start + width].any():
                shift = start - starts[term]
                # What comes before a term may have another size, or what comes after it.
                distance = min(abs(shift), abs(shift - size + starts[-1]))
                options.append((-count, distance, term, start))
    places: dict[int, range] = {}
    is_free = np.ones(size, bool)

    def take(term: int, columns: range) -> None:
        """Gives a term these columns, if it has no place yet and they are free."""
        if term not in places and is_free[columns].all():
            places[term], is_free[columns] = columns, False

    for _, _, term, start in sorted(options):
        take(term, range(start, start + widths[term]))
    for is_last_resort in (False, True):
        for term in (term for term in range(len(widths)) if term not in places):
            width = widths[term]
            before = places[term - 1].stop if term - 1 in places else 0 if not term else None
            after = places[term + 1].start if term + 1 in places else None
            after = size if term == len(widths) - 1 else after
            for gap in list(_free_stretches(is_free)):
                if is_last_resort:
                    if len(gap) == width or (gap.start, gap.stop) == (before, after):
                        take(term, gap)
                    elif len(gap) > width and gap.stop == after:
                        take(term, gap[-width:])
                elif gap.start == before and (
                    len(gap) == width or (len(gap) > width and after is None)
                ):
                    take(term, gap[:width])
    return places, list(_free_stretches(is_free))


def _free_stretches(is_free: Array) -> Iterator[range]:
    """Yields each run of free columns."""
    for is_so, members in groupby(range(len(is_free)), lambda column: bool(is_free[column])):
        if is_so:
            columns = list(members)
            yield range(columns[0], columns[-1] + 1)
