"""The episodes that an estimate may run, and the methods that may spend them."""

import math
from dataclasses import dataclass

from policyfuzz_services.domain.statistics import tests_needed_to_bound
from policyfuzz_services.jobs.estimate import models
from policyfuzz_services.jobs.estimate.models import EstimateOptions, Method

MIN_RARE_TESTS = 2_000
"""The least budget of importance sampling and of subset simulation."""
MAX_DEFAULT_TESTS = 120_000
"""Enough to show a rate of 1e-4 by random cases alone."""
# In units of the fewest cases that can pass a gate. Three leave room for a few failures. Below
# five, learning the risk would cost more than it saves.
_PLAIN_GATE, _LEAST_STRATIFIED_GATE, _STRATIFIED_GATE = 3, 5, 8


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The episodes that an estimate may run, and what it is to spend them on."""

    plain: int
    """All the episodes, if failures are common."""
    rare: int = 0
    """All the episodes, if failures are rare; 0 if only plain random cases may run."""
    method: Method | None = None
    """The method that the user has asked for."""
    limit: float | None = None
    """A gate's limit, if the budget is large enough for an exact bound to pass it."""
    may_stop: bool = False
    """Whether to stop once that bound lies below the limit."""


def choose_budget(options: EstimateOptions, affordable: int, pooled: int = 0) -> Budget:
    """Returns an estimate's budget, given the number of `pooled` cases that have run already.

    If the options state no `tests`, the budget grows with the gate up to `affordable` episodes.
    """
    method = None if options.method == "auto" else options.method
    usual = min(affordable, models.DEFAULT_RARE_TESTS)
    plain, rare = options.tests or models.DEFAULT_TESTS, options.tests or usual
    if method in ("importance", "subset"):
        rare = max(rare, MIN_RARE_TESTS)
    if method == "subset":
        return Budget(plain=rare, rare=rare, method=method)
    needed, limit = tests_needed_to_bound(options.at_most) if options.at_most else 0, None
    if needed and not options.tests:
        plain = max(plain, min(_PLAIN_GATE * needed, affordable if needed <= affordable else usual))
    if needed and needed <= plain + pooled:
        limit = options.at_most
        stratified = options.tests or min(_STRATIFIED_GATE * needed, affordable)
        if method:
            rare = max(stratified, plain, MIN_RARE_TESTS)
        else:
            rare = stratified if stratified >= max(_LEAST_STRATIFIED_GATE * needed, pooled) else 0
    if method == "monte-carlo" or rare < MIN_RARE_TESTS:
        return Budget(plain=plain)
    return Budget(plain=plain, rare=rare, method=method, limit=limit, may_stop=not options.tests)


def tests_for_stratified_gate(rate: float, at_most: float) -> int:
    """Returns a budget with which importance sampling is likely to show that `rate` passes."""
    needed = max(
        _LEAST_STRATIFIED_GATE * tests_needed_to_bound(at_most),
        _PLAIN_GATE * tests_needed_to_bound(at_most - rate),
    )
    return max(math.ceil(needed / 1_000) * 1_000, MIN_RARE_TESTS)
