"""Searches that ask for episodes, and a way to run many of them in the same batches."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage.failures import Checks

T = TypeVar("T")
Search: TypeAlias = Generator[Cases, Checks, T]
"""Yields cases, is sent what failed in them, and returns its finding."""


def together(searches: Iterable[Search[T]]) -> Search[list[T]]:
    """Advances the searches side by side, and returns their findings in order."""
    running = dict(enumerate(searches))
    found: dict[int, T] = {}
    answers: dict[int, Checks] = {}
    while True:
        asked = {}
        for key, search in list(running.items()):
            try:
                asked[key] = search.send(answers[key]) if key in answers else next(search)
            except StopIteration as stop:
                found[key] = stop.value
                del running[key]
        if not asked:
            return [found[key] for key in sorted(found)]
        failures = yield Cases.concatenate(list(asked.values()))
        start = 0
        for key, cases in asked.items():
            answers[key] = failures[start : start + len(cases)]
            start += len(cases)


def finish(search: Search[T], test: Callable[[Cases], Checks]) -> T:
    try:
        cases = next(search)
        while True:
            cases = search.send(test(replace(cases, ids=np.arange(len(cases)))))
    except StopIteration as stop:
        found: T = stop.value
        return found
