"""One stored test in sentences and tables. A test is a row of the export."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import BROKEN_AT, MET_CRASH_RULE, UNBOUNDED, margin_name
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.metrics.analysis.falls import crash_is_fall
from policyfuzz_services.reporting.phrases import format_number, join_words, percent
from policyfuzz_services.reporting.tables import Table

Test = Mapping[str, Any]

_VERDICTS = {
    "valid": "The validator succeeds on the same case, so the failure could be avoided.",
    "unconfirmed": "The validator does not succeed on this case either, so it is not counted.",
    "unchecked": "No validator has shown that it could be avoided.",
}
_OTHER_OUTCOMES = {
    "stopped": "The strategy stopped this episode early, so it is neither a pass nor a crash.",
    "invalid": "The environment refused this case.",
    "error": "This test ended in an error, which says nothing about the agent.",
}


def failure_step(test: Test) -> int:
    broken_at = test.get(f"extra_{BROKEN_AT}")
    return int(test["steps"] if broken_at is None else min(broken_at, test["steps"]))


def what_broke(test: Test, manifest: Manifest) -> list[str]:
    """The crash rule, if the test met it, and the names of the requirements that it broke."""
    rule = "falls" if crash_is_fall(manifest.spec.env) else "crashes"
    has_met_rule = test["outcome"] == "crash" and test.get(f"extra_{MET_CRASH_RULE}", 1) == 1
    return [*[rule] * has_met_rule, *(f"breaks {name}" for name in test.get("broken", ()))]


def sentences(test: Test, manifest: Manifest) -> list[str]:
    info = manifest.environment
    if other := _OTHER_OUTCOMES.get(test["outcome"]):
        return list(filter(None, [other, test["error"]]))
    if test["outcome"] == "pass":
        return [f"The agent passes, and the episode ends at {moment(test['steps'], info)}."]
    broke = what_broke(test, manifest)
    first = "; the first failure is" * (len(broke) > 1)
    return [
        f"The agent {join_words(broke)}{first} at {moment(failure_step(test), info)}.",
        _VERDICTS[test["verdict"]],
    ]


def moment(step: int, info: EnvironmentInfo) -> str:
    seconds = f" ({format_number(step * info.step_seconds)} s)" if info.step_seconds else ""
    return f"step {step:,}{seconds}"


def brief_case(test: Test, info: EnvironmentInfo) -> str:
    """For one line of a table, so it leaves out the disturbances that are nominal."""
    if not info.input_space.is_disturbed:
        return info.input_space.show(np.array(test["input"]))
    return ", ".join(
        f"{c.name}={c.show(value, 3)}" for severity, c, value in _ranked(test, info) if severity
    )


def _ranked(test: Test, info: EnvironmentInfo) -> list[tuple[float, Coordinate, float]]:
    """The most severe disturbances come first. Any other coordinate has the severity -1."""
    rows = [
        (float(c.severity(np.array([value]))[0]) if c.role == "disturbance" else -1.0, c, value)
        for c, value in zip(info.input_space.coordinates, test["input"], strict=True)
    ]
    return sorted(rows, key=lambda row: -row[0])


def inputs_table(test: Test, info: EnvironmentInfo) -> Table:
    cells = [
        [
            c.name,
            c.show(value),
            *([c.show(c.usual or 0), percent(severity)] if severity >= 0 else ["", ""]),
        ]
        for severity, c, value in _ranked(test, info)
    ]
    if info.input_space.coordinates[0].kind != "seed":
        cells.append(["environment seed", str(test["env_seed"]), "", ""])
    columns, note = ["Coordinate", "Value"], ""
    if info.input_space.is_disturbed:
        columns += ["Nominal", "Severity"]
        note = "Severity is the share of the way from nominal to the end of the declared range."
    return Table("inputs", "Inputs", columns, [row[: len(columns)] for row in cells], note)


def requirements_table(test: Test, info: EnvironmentInfo) -> Table | None:
    rows = [
        [
            name,
            "broken" if margin < 0 else "met",
            format_number(margin) if abs(margin) < UNBOUNDED else "",
            formula,
        ]
        for name, formula in info.requirements.items()
        if (margin := test[margin_name(name)]) is not None
    ]
    columns = ["Requirement", "Result", "Margin", "It asks"]
    return Table("requirements", "Requirements", columns, rows) if rows else None
