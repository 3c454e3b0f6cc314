"""The usual mistakes in a policy's observation, as the settings that mend them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.robot.preflight.action_mistakes import wheel_names
from policyfuzz_services.robot.preflight.fix import Fix
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.terms.spec import ObservationGroup, Term

# The first of each is legged_gym's.
_USUAL_SCALES: dict[str, list[float]] = {
    "angular_velocity": [0.25, 1, 0.2, 0.5],
    "linear_velocity": [2, 1],
    "joint_velocities": [0.05, 1, 0.1],
    "joint_positions": [1],
    "last_action": [1],
    "gravity": [1, -1],
    "sensor": [1, 0.25, 2],
    "height_scan": [5, 1],
    "motion_joint_velocities": [1, 0.05],
}
_USUAL_COMMAND_SCALES = ((2, 2, 0.25), (1, 1, 1), (2, 2, 1))
_MAX_TERMS_MOVED = 10


def term_scale_fixes(robot: RobotSpec) -> Iterator[Fix]:
    """Yields fixes that give one observation term, or all, another usual scale."""
    for term in robot.terms:
        for scale in _usual_scales(term):
            advice = f"the scale {_format_scale(scale)} on the term {term.label}"
            yield Fix(advice, _change_term(robot, term, scale=scale))
    scaled = robot.map_terms(lambda term: term.replace(scale=[*_usual_scales(term), term.scale][0]))
    yield Fix("legged_gym's usual scales on all terms", scaled)
    yield Fix("no scale on any term", robot.map_terms(lambda term: term.replace(scale=[1.0])))


def term_order_fixes(robot: RobotSpec) -> Iterator[Fix]:
    """Yields fixes that swap two observation terms, or move one to another place.

    Inputs with the same terms, such as an observation and its history, change together.
    """
    for name, group in robot.groups.items():
        labels, where = _labels(group), f" in {name!r}" if name else ""
        reorder = partial(_reorder_terms, robot, labels)
        places = range(min(len(labels), _MAX_TERMS_MOVED))
        for first, second in itertools.combinations(places, 2):
            order = list(range(len(labels)))
            order[first], order[second] = second, first
            yield Fix(
                f"the terms {labels[first]} and {labels[second]} swapped{where}", reorder(order)
            )
        for old, new in itertools.permutations(places, 2):
            order = list(range(len(labels)))
            order.insert(new, order.pop(old))
            yield Fix(f"the term {labels[old]} moved to place {new + 1}{where}", reorder(order))


def term_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes for the order of sine and cosine, the joints' zero, and a wrong sign."""
    wheels = wheel_names(robot, info)
    for term in robot.terms:
        change, zeroed = partial(_change_term, robot, term), term.parameters.get("zeroed")
        if term.term == "phase":
            order = term.parameters.get("order", ["sin", "cos"])[::-1]
            yield Fix(f"order: [{', '.join(order)}] on the term phase", change(order=order))
        elif term.term == "expression":
            negated = [-factor for factor in term.scale]
            yield Fix(f"the opposite sign on the term {term.label}", change(scale=negated))
        elif term.term == "joint_angles":
            advice = "the term joint_positions in place of joint_angles"
            yield Fix(advice, change(term="joint_positions"))
        elif term.term == "joint_positions" and not zeroed:
            advice = "the term joint_angles in place of joint_positions"
            yield Fix(advice, change(term="joint_angles"))
            if wheels:
                advice = f"zeroed: [{', '.join(wheels)}] on the term joint_positions"
                yield Fix(advice, change(zeroed=wheels))


def history_fixes(robot: RobotSpec) -> Iterator[Fix]:
    """Yields fixes for the order and the layout of each input's history."""
    for name, group in robot.groups.items():
        lengths, where = {term.history for term in group.terms}, f" in {name!r}" if name else ""
        if max(group.history, *lengths) > 1:
            other = "newest_first" if group.history_order == "oldest_first" else "oldest_first"
            changed = _change_group(robot, name, history_order=other)
            yield Fix(f"history_order: {other}{where}", changed)
        if len(lengths) == 1 and (term_history := lengths.pop()) != group.history:
            terms = [term.replace(history=group.history) for term in group.terms]
            place = "the whole observation" if term_history > 1 else "each term"
            changed = _change_group(robot, name, terms=terms, history=term_history)
            yield Fix(f"the history on {place} instead{where}", changed)


def _usual_scales(term: Term) -> list[list[float]]:
    """Returns the usual scales of a term. Commands that are not speeds keep their own."""
    if term.term != "command":
        return [[float(factor)] for factor in _USUAL_SCALES.get(term.term, ())]
    names, scales = term.parameters.get("names") or SPEED_COMMANDS, []
    stated = dict(zip(names, itertools.cycle(term.scale)))
    for factors in _USUAL_COMMAND_SCALES:
        by_name = stated | dict(zip(SPEED_COMMANDS, factors, strict=True))
        scale = [float(by_name[name]) for name in names]
        scales.append(scale[:1] if len(set(scale)) == 1 else scale)
    return scales


def _change_term(robot: RobotSpec, chosen: Term, /, **changes: Any) -> RobotSpec:
    """Returns the robot's settings with a term changed, in every input and at every age."""
    keys: Callable[[Term], object] = partial(Term.model_dump, exclude={"history", "age"})
    return robot.map_terms(lambda t: t.replace(**changes) if keys(t) == keys(chosen) else t)


def _change_group(robot: RobotSpec, name: str, **changes: Any) -> RobotSpec:
    """Returns the robot's settings with the keys of one of its `groups` changed."""
    if groups := robot.observation_groups:
        return robot.replace(observation_groups=groups | {name: groups[name].replace(**changes)})
    return robot.replace(observation=changes.pop("terms", robot.observation), **changes)


def _reorder_terms(robot: RobotSpec, labels: list[str], order: Sequence[int]) -> RobotSpec:
    """Returns the robot's settings with a new order in each group whose terms have the `labels`."""
    for name, group in robot.groups.items():
        if _labels(group) == labels:
            robot = _change_group(robot, name, terms=[group.terms[index] for index in order])
    return robot


def _labels(group: ObservationGroup) -> list[str]:
    """Returns the labels of a group's terms."""
    return [term.label for term in group.terms]


def _format_scale(scale: Sequence[float]) -> str:
    """Formats a scale as a campaign file has it: one number, or a list."""
    text = ", ".join(f"{factor:g}" for factor in scale)
    return f"[{text}]" if len(scale) > 1 else text
