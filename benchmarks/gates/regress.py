"""How often the regression gate is wrong, on pairs of agents whose failure rates are known.

Each case is a number from 0 to 1. An agent falls on one interval of them, and breaks each of three
requirements on another.
"""

from dataclasses import dataclass

import numpy as np

from benchmarks.measuring import Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.gates import Gate, decide_gate
from policyfuzz_services.jobs.regress.evidence import min_default_cases, weigh_evidence
from policyfuzz_services.jobs.regress.models import RegressOptions
from policyfuzz_services.jobs.scores import Scores

_NAMES = ["crash rule", "first", "second", "third"]
_BUDGETS = (20, 75, min_default_cases(RegressOptions()), 2_000)
_RUNS, _FIRST_SEED = 2_000, 50_000
_Intervals = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class Problem:
    """The intervals of cases on which the old and the new agent break each check."""

    old: _Intervals
    new: _Intervals
    episodes: int | None = None
    """The number of different episodes, if the cases repeat them."""


_WORSE = {
    "falls in a hidden 5%": Problem({}, {"crash rule": (0.6, 0.65)}),
    "falls in 15% for 10%, elsewhere": Problem(
        {"crash rule": (0, 0.1)}, {"crash rule": (0.5, 0.65)}
    ),
    "falls where it broke a requirement": Problem(
        {"first": (0, 0.2)}, {"first": (0, 0.15), "crash rule": (0.15, 0.2)}
    ),
    "trades one requirement for another": Problem({"first": (0, 0.2)}, {"second": (0.5, 0.55)}),
    "1.25 points worse on each check": Problem(
        {}, {name: (n / 4, n / 4 + 0.0125) for n, name in enumerate(_NAMES)}
    ),
    "falls in 1 of its 20 episodes": Problem({}, {"crash rule": (0, 0.05)}, episodes=20),
}
_AS_GOOD = {
    "unchanged": Problem({"crash rule": (0, 0.1)}, {"crash rule": (0, 0.1)}),
    "fails as often, elsewhere": Problem(
        {name: (n / 4, n / 4 + 0.02) for n, name in enumerate(_NAMES)},
        {name: (n / 4 + 0.1, n / 4 + 0.12) for n, name in enumerate(_NAMES)},
    ),
    "falls in 2% for 10%": Problem({"crash rule": (0, 0.1)}, {"crash rule": (0.5, 0.52)}),
}


def measure(sheet: Sheet) -> None:
    for name, problem in _WORSE.items():
        for cases in _BUDGETS:
            wrong = _percentage(_gates(problem, cases), "pass")
            sheet.below(f"{name}, {cases:,} cases", wrong, "% pass", 5.01)
    for name, problem in _AS_GOOD.items():
        for cases in _BUDGETS:
            gates = _gates(problem, cases)
            sheet.figure(f"{name}, {cases:,} cases", _percentage(gates, "pass"), "% pass")
            sheet.below("  false alarms", _percentage(gates, "fail"), "%", 5.01)


def scores(broken: Array, episodes: Array | None = None) -> Scores:
    """Returns the scores of episodes with these marks. By default no two are identical."""
    every = np.ones(len(broken), dtype=bool)
    return Scores(
        complete=every,
        returns=np.zeros(len(broken)),
        margins=0.5 - broken,
        broken=broken,
        has_rule_margin=every,
        episode_hashes=(np.arange(len(broken)) if episodes is None else episodes).astype(np.uint64),
    )


def _gates(problem: Problem, cases: int) -> list[Gate]:
    """Returns the gate of each of many runs of a problem, with so many cases."""
    gates = []
    for run in range(_RUNS):
        drawn = np.random.default_rng([_FIRST_SEED + run, cases]).random(cases)
        episodes = np.floor(drawn * problem.episodes) if problem.episodes else None
        old, new = (scores(_marks(each, drawn), episodes) for each in (problem.old, problem.new))
        evidence = weigh_evidence(old, new, _NAMES, RegressOptions())
        gates.append(decide_gate(evidence.gate, evidence.notices))
    return gates


def _marks(intervals: _Intervals, drawn: Array) -> Array:
    """Marks the checks that an agent with these intervals breaks on each drawn case."""
    low, high = np.array([intervals.get(name, (0, 0)) for name in _NAMES]).T
    return np.asarray((drawn[:, None] >= low) & (drawn[:, None] < high))


def _percentage(gates: list[Gate], gate: Gate) -> float:
    """Returns the percentage of the gates that are `gate`."""
    return 100 * gates.count(gate) / len(gates)
