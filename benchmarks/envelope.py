"""The envelopes of G1 and of a Hopper, against a plain sweep of five times as many tests."""

import tempfile
import warnings
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.stats import binom

import policyfuzz
from benchmarks.measuring import WORKERS, Sheet
from benchmarks.real_problems import RealProblem, available, example, opened
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.envelope.models import Envelope, Side
from policyfuzz_services.rollout.random_cases import draw_sample_block

_POINTS, _CASES, _SAVING = 26, 60, 5
_TOLERATE = 0.05
# G1 tolerates its example's whole ranges, one at a time, which would leave no limit to find.
_WIDE = {
    "shove.velocity_x": [-2.5, 2.5],
    "shove.velocity_y": [-2, 2],
    "floor.value": [0.02, 1.2],
    "load.add": [-5, 30],
    "lag.by": ["0ms", "100ms"],
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "hopper": {"horizon": "6s"},
    "unitree_g1": {"inputs": {name: {"range": ends} for name, ends in _WIDE.items()}},
}


def measure(sheet: Sheet) -> None:
    for name in filter(available().__contains__, _OPTIONS):
        compare(sheet, name)


def compare(sheet: Sheet, name: str, workers: int = WORKERS) -> None:
    """Prints how an example's envelope agrees with a plain sweep of five times as many tests."""
    file, options = example(name)
    options |= _OPTIONS[name]
    with opened(file, options, workers) as problem:
        swept = _sweep(problem)
    tests = _CASES * sum(len(values) for values, _ in swept.values())
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options |= {"tests": tests // _SAVING, "out": out, "workers": workers}
        found = policyfuzz.envelope(file, trust_code=True, **options)
    sheet.figure(f"{name}, the sweep", tests, "tests")
    sheet.at_least("  over the envelope's", tests / found.tests, "times", _SAVING)
    _agreement(sheet, found, swept)


def _sweep(problem: RealProblem) -> dict[str, tuple[Array, Array]]:
    """Returns, for each disturbance's coordinate, a grid of values and the failures at each."""
    simulation = problem.runner.simulation
    coordinates = simulation.describe(problem.spec.env).input_space.coordinates
    columns = [n for n, c in enumerate(coordinates) if c.role == "disturbance"]
    swept = {}
    for column in columns:
        grid = _grid(coordinates[column])
        cases = draw_sample_block(simulation, problem.spec, len(grid) * _CASES, 100 + column)
        inputs = cases.inputs.copy()
        inputs[:, columns] = [coordinates[n].usual for n in columns]
        inputs[:, column] = np.repeat(grid, _CASES)
        crashed = problem.run(Cases.of(inputs, cases.env_seeds)).crashed
        amounts = coordinates[column].amounts(grid)
        assert amounts is not None
        swept[coordinates[column].name] = amounts, crashed.reshape(-1, _CASES).sum(axis=1)
    return swept


def _grid(c: Coordinate) -> Array:
    """Returns evenly spaced values over a coordinate's range."""
    assert c.low is not None and c.high is not None
    values = np.linspace(c.low, c.high, _POINTS)
    return values if c.kind == "real" else np.unique(np.rint(values))


def _agreement(sheet: Sheet, found: Envelope, swept: dict[str, tuple[Array, Array]]) -> None:
    """Prints how far the envelope's limits lie from the sweep's, and the failures within them."""
    gaps, within = [], []
    for name, (values, failures) in swept.items():
        own = found.limits[name]
        for side in own.sides:
            nominal, estimate = float(own.nominal), float(side.estimate or 0)
            plain = _plain_limit(values, failures, nominal, side)
            estimate = nominal if side.estimate is None else estimate
            gaps.append(100 * abs(estimate - plain) / np.ptp(values))
            shown = f"sweep {plain:.3g}, envelope {estimate:.3g}, safe to {side.limit or 0:.3g}"
            sheet.figure(f"  {name} toward {side.end:.3g}", gaps[-1], "%", shown)
        if own.low is not None and own.high is not None:
            within += failures[(values >= own.low) & (values <= own.high)].tolist()
    sheet.below("  mean gap, of the range", float(np.mean(gaps)), "%", 5)
    sheet.figure("  grid points within the limits", len(within), "")
    sheet.below("  the sweep's failures there", 100 * np.mean(within) / _CASES, "%", 5)
    is_too_many = binom.sf(np.array(within) - 1, _CASES, _TOLERATE) < 0.05
    sheet.below("  of those points, significantly above 5%", int(is_too_many.sum()), "", 1)


def _plain_limit(values: Array, failures: Array, nominal: float, side: Side) -> float:
    """Returns the last grid point before the sweep's rate, smoothed to rise, is intolerable."""
    outward = np.sign(float(side.end) - nominal) * (values - nominal)
    rows = np.argsort(outward)[np.sort(outward) > 0]
    rates = isotonic_regression(failures[rows] / _CASES).x
    return float(np.append(nominal, values[rows])[np.sum(rates <= _TOLERATE)])
