"""The usual mistakes in connecting a policy to a robot, each as the settings that would mend it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.robot import RobotInfo, RobotSpec, Term

_PER_JOINT = ("default_pose", "kp", "kd", "action_scale", "action_offset", "target_clip")
_USUAL_SCALES: dict[str, list[list[float]]] = {
    "angular_velocity": [[0.25], [1], [0.2], [0.5]],
    "linear_velocity": [[2], [1]],
    "command": [[2, 2, 0.25], [1], [2, 2, 1]],
    "joint_velocities": [[0.05], [1], [0.1]],
    "joint_positions": [[1]],
    "last_action": [[1]],
    "gravity": [[1], [-1]],
    "sensor": [[1], [0.25], [2]],
}
_ACTION_SCALES, _RATES = (0.25, 0.5, 1.0), (50, 100, 25, 200)
_SIDES = [
    ("left", "right"),
    ("Left", "Right"),
    ("FL", "FR"),
    ("RL", "RR"),
    ("LF", "RF"),
    ("LH", "RH"),
]
_OTHER_SIDE = dict(_SIDES) | {right: left for left, right in _SIDES}
_MAX_TERMS_MOVED = 10


@dataclass(frozen=True)
class Fix:
    advice: str
    robot: RobotSpec
    convincing: float = 0.65
    """The share of a walking robot's error below which it is worth a mention."""


def candidate_fixes(robot: RobotSpec, info: RobotInfo, only_amounts: bool = False) -> list[Fix]:
    """Each differs from `robot`, and from those before it."""
    seen, found = {robot.model_dump_json()}, []
    kinds = (
        _scale_fixes,
        _decimation_fixes,
        *(() if only_amounts else (_joint_order_fixes, _term_order_fixes, _convention_fixes)),
    )
    for fix in itertools.chain.from_iterable(kind(robot, info) for kind in kinds):
        if (key := fix.robot.model_dump_json()) not in seen:
            seen.add(key)
            found.append(fix)
    return found


def _joint_order_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    names, depths = info.joints, np.array(info.depths)
    by_leg = np.argsort(info.joint_ids)
    bases = {"by leg": by_leg, "of the scene's actuators": np.argsort(info.actuator_ids)}
    mirrored = [
        re.sub("|".join(_OTHER_SIDE), lambda m: _OTHER_SIDE[m[0]], n, count=1) for n in names
    ]
    if sorted(mirrored) == sorted(names):
        bases["by leg, with left and right exchanged"] = np.array(
            [names.index(mirrored[i]) for i in by_leg]
        )
    orders = bases | {
        text.replace("by leg", "by depth"): order[np.argsort(depths[order], kind="stable")]
        for text, order in bases.items()
        if text.startswith("by leg")
    }
    for text, order in orders.items():
        if order.tolist() == list(range(len(names))):
            continue
        joints = [names[index] for index in order]
        advice = f"the joint order {text} (joints: [{', '.join(joints)}])"
        yield Fix(advice, robot.replace(joints=joints))
        lists = {key: getattr(robot, key) for key in _PER_JOINT if len(getattr(robot, key)) > 1}
        moved = {key: [values[index] for index in order] for key, values in lists.items()}
        yield Fix(
            f"{advice}, and {', '.join(lists)} in that order", robot.replace(joints=joints, **moved)
        )
        yield Fix(
            f"{', '.join(lists)} read in the joint order {text}",
            robot.replace(
                **{
                    key: [values[index] for index in np.argsort(order)]
                    for key, values in lists.items()
                }
            ),
        )


def _scale_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    terms = robot.observation
    for index, (term, size) in enumerate(zip(terms, info.term_sizes, strict=True)):
        for scale in (each for each in _USUAL_SCALES.get(term.term, ()) if len(each) in (1, size)):
            changed = _replace_term(robot, index, term.replace(scale=list(map(float, scale))))
            yield Fix(f"the scale {_format_scale(scale)} on the term {term.label}", changed)
    for place, text in ((0, "legged_gym's usual scales on all terms"), (1, "no scale on any term")):
        own = [t.replace(scale=_usual_scale(t, place)) for t in terms]
        yield Fix(text, robot.replace(observation=own))
    for amount in _ACTION_SCALES:
        yield Fix(f"action_scale: {amount:g}", robot.replace(action_scale=[amount]))


def _usual_scale(term: Term, place: int) -> list[float]:
    scales = _USUAL_SCALES.get(term.term, [term.scale])
    return [1.0] if place else list(map(float, scales[0]))


def _decimation_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    for decimation in (round(1 / (rate * info.timestep)) for rate in _RATES):
        if decimation and decimation != info.decimation:
            rate = 1 / (decimation * info.timestep)
            advice = f"decimation: {decimation} ({rate:.4g} actions a second)"
            fix = Fix(advice, robot.replace(decimation=decimation))
            # Nearly all policies act at this rate, so any gain speaks for it.
            yield replace(fix, convincing=1) if round(rate) == _RATES[0] else fix


def _term_order_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    terms = robot.observation
    places = range(min(len(terms), _MAX_TERMS_MOVED))
    for first, second in itertools.combinations(places, 2):
        swapped = list(terms)
        swapped[first], swapped[second] = terms[second], terms[first]
        advice = f"the terms {terms[first].label} and {terms[second].label} swapped"
        yield Fix(advice, robot.replace(observation=swapped))
    for old, new in itertools.permutations(places, 2):
        moved = [*terms[:old], *terms[old + 1 :]]
        moved.insert(new, terms[old])
        advice = f"the term {terms[old].label} moved to place {new + 1}"
        yield Fix(advice, robot.replace(observation=moved))


def _convention_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    others = {"joint_positions": "joint_angles", "joint_angles": "joint_positions"}
    for index, term in enumerate(robot.observation):
        if term.term == "phase":
            order = term.order[::-1]
            advice = f"order: [{', '.join(order)}] on the term phase"
            yield Fix(advice, _replace_term(robot, index, term.replace(order=order)))
        if other := others.get(term.term):
            advice = f"the term {other} in place of {term.term}"
            yield Fix(advice, _replace_term(robot, index, term.replace(term=other)))
    lengths = {term.history for term in robot.observation}
    if max(robot.history, *lengths) > 1:
        other = "newest_first" if robot.history_order == "oldest_first" else "oldest_first"
        yield Fix(f"history_order: {other}", robot.replace(history_order=other))
    if len(lengths) == 1 and (own := lengths.pop()) != robot.history:
        terms = [term.replace(history=robot.history) for term in robot.observation]
        advice = f"the history on {'the whole observation' if own > 1 else 'each term'} instead"
        yield Fix(advice, robot.replace(observation=terms, history=own))


def _replace_term(robot: RobotSpec, index: int, term: Term) -> RobotSpec:
    terms = robot.observation
    return robot.replace(observation=[*terms[:index], term, *terms[index + 1 :]])


def _format_scale(scale: Sequence[float]) -> str:
    text = ", ".join(f"{each:g}" for each in scale)
    return f"[{text}]" if len(scale) > 1 else text
