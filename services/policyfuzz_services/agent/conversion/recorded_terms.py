"""Holds a robot's observation to the terms that ONNX metadata records."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from policyfuzz_services.agent.conversion.onnx_metadata import RobotRecord
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.robot import RobotSpec, Term

# The exporters' names for each kind of term.
_NAMES = {
    "linear_velocity": ("base_lin_vel",),
    "angular_velocity": ("base_ang_vel",),
    "gravity": ("projected_gravity",),
    "joint_positions": ("joint_pos", "joint_pos_rel", "dof_pos"),
    "joint_velocities": ("joint_vel", "joint_vel_rel", "dof_vel"),
    "last_action": ("actions", "last_action"),
    "command": ("command", "commands", "velocity_commands"),
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names}
# Terms of these kinds may compute what any name stands for.
_OPEN = ("sensor", "function", "constant")
# The exporters write three decimals, and people who copy a value often keep three digits.
_ABSOLUTE, _RELATIVE = 5.1e-4, 0.01
_UNBOUNDED = float(np.finfo(np.float32).max)


class Difference(NamedTuple):
    key: str
    recorded: Any
    setting: str
    given: Any


def agree(recorded: Any, given: Any) -> bool:
    """Whether two lists of numbers differ by rounding at most. One number stands for all."""
    fits = len(recorded) == len(given) or 1 in (len(recorded), len(given))
    return fits and bool(np.allclose(given, recorded, _RELATIVE, _ABSOLUTE))


def with_recorded_terms(robot: RobotSpec, record: RobotRecord, source: str) -> RobotSpec:
    """Fills in the whole observation if the file has none, and else what its terms leave unset."""
    if not record.terms:
        return robot
    if not robot.observation:
        kinds = _kinds(record)
        unknown = [name for name, kind in zip(record.terms.value, kinds, strict=True) if not kind]
        if unknown:
            raise SetupError(
                f"{source} has the terms {', '.join(record.terms.value):.400}, of which policyfuzz "
                f"does not know {', '.join(unknown):.200}; list them all under robot.observation."
            )
        robot = robot.replace(observation=[Term(term=kind) for kind in kinds if kind])
    terms = list(robot.observation)
    for place, index in _pairs(robot, record):
        # A function or a constant may have its scale built in.
        own = ("history",) if terms[place].term in ("function", "constant") else None
        unset = {
            key: value
            for key, value in _settings(record, index).items()
            if key not in terms[place].model_fields_set
            and (own is None or key in own)
            and value != getattr(terms[place], key)
            and not (key == "history" and robot.history > 1)
        }
        terms[place] = Term.parse(terms[place].model_dump(exclude_unset=True) | unset, source)
    if "history" not in robot.model_fields_set:
        robot = robot.replace(history=_whole_history(record))
    return robot.replace(observation=terms)


def left_open(record: RobotRecord) -> list[str]:
    """Returns what has to be guessed if the observation is taken from the record alone."""
    missing = [] if "scale" in record.of_terms else ["their scales, which are taken to be 1"]
    if "linear_velocity" in _kinds(record):
        missing.append("where the linear velocity is measured, which is taken to be the base")
    return missing


def term_differences(robot: RobotSpec, record: RobotRecord) -> Iterator[Difference]:
    if not record.terms:
        return
    if not _same_terms(robot, record):
        labels = [term.label for term in robot.observation]
        yield Difference(record.terms.key, record.terms.value, "robot.observation", labels)
        return
    for place, index in _pairs(robot, record):
        term = robot.observation[place]
        for key, value in _settings(record, index).items():
            given = getattr(term, key)
            if key != "history" and term.term in ("function", "constant"):
                continue
            if not (value == given or (key != "history" and agree(value, given))):
                setting = f"the {key} of {term.label} in robot.observation"
                yield Difference(
                    record.of_terms[key].key, value or "none", setting, given or "none"
                )
    if lengths := record.of_terms.get("history"):
        if robot.history != _whole_history(record):
            yield Difference(lengths.key, lengths.value, "robot.history", robot.history)
        if np.max(lengths.value) > 1 and robot.history_order != "oldest_first":
            yield Difference(lengths.key, "oldest first", "robot.history_order", "newest_first")


def _kinds(record: RobotRecord) -> list[str | None]:
    """Returns the kind of each recorded term, or None for one that has no counterpart."""
    kinds = [_KINDS.get(name) for name in record.terms.value] if record.terms else []
    if record.commands and not any(re.search("twist|vel", name) for name in record.commands):
        return [None if kind == "command" else kind for kind in kinds]
    return kinds


def _same_terms(robot: RobotSpec, record: RobotRecord) -> bool:
    kinds, given = _kinds(record), [term.term for term in robot.observation]
    if len(kinds) == len(given) and all(
        own == kind or own in _OPEN or (kind is None and own not in kinds)
        for own, kind in zip(given, kinds, strict=True)
    ):
        return True
    # One side may split a term that the other does not know into several.
    shared = set(kinds) & set(given)
    if [kind for kind in kinds if kind in shared] != [own for own in given if own in shared]:
        return False
    lacks_known = any(kind and kind not in shared for kind in kinds)
    has_open = any(own in _OPEN for own in given)
    return len(kinds) != len(given) and (has_open or (None in kinds and not lacks_known))


def _pairs(robot: RobotSpec, record: RobotRecord) -> list[tuple[int, int]]:
    """Returns the place in the file and that in the record of each term that both have."""
    kinds, given = _kinds(record), [term.term for term in robot.observation]
    if not _same_terms(robot, record):
        return []
    if len(kinds) == len(given):
        return list(enumerate(range(len(kinds))))
    return [(place, kinds.index(own)) for place, own in enumerate(given) if kinds.count(own) == 1]


def _settings(record: RobotRecord, index: int) -> dict[str, Any]:
    """Returns the keys of the term at `index`, as far as they are recorded."""
    own = {key: entry.value[index] for key, entry in record.of_terms.items()}
    settings: dict[str, Any] = {"scale": own["scale"]} if "scale" in own else {}
    if "clip" in own:
        bounds = np.clip(own["clip"], -_UNBOUNDED, _UNBOUNDED).tolist()
        settings["clip"] = [] if np.isinf(own["clip"]).all() else bounds
    if "history" in own:
        settings["history"] = max(1, int(own["history"][0])) if _whole_history(record) == 1 else 1
    return settings


def _whole_history(record: RobotRecord) -> int:
    """Terms whose histories are not flattened are joined step by step, as whole observations."""
    lengths, flattens = record.of_terms.get("history"), record.of_terms.get("flattens")
    if lengths and flattens and not np.any(flattens.value):
        return max(1, int(np.max(lengths.value)))
    return 1
