"""The usual mistakes in connecting a policy to a robot, each as the settings that would mend it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms.spec import Term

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
_RIGHT_OF = {"left": "right", "Left": "Right", "FL": "FR", "RL": "RR", "LF": "RF", "LH": "RH"}
_OTHER_SIDE = _RIGHT_OF | {right: left for left, right in _RIGHT_OF.items()}
_MAX_TERMS_MOVED = 10


@dataclass(frozen=True)
class Fix:
    """A change to a robot's settings that would mend one usual mistake, and its description."""

    advice: str
    robot: RobotSpec
    convincing: float = 0.65
    """The fix is mentioned for a robot that walks if it cuts the score below this share."""


def candidate_fixes(robot: RobotSpec, info: RobotInfo, only_amounts: bool = False) -> list[Fix]:
    """Returns the distinct fixes to try on a robot; with `only_amounts`, only scales and rates."""
    seen, fixes = {robot.model_dump_json()}, []
    kinds = [_scale_fixes, _decimation_fixes]
    if not only_amounts:
        kinds += [_joint_order_fixes, _term_order_fixes, _convention_fixes]
    for fix in itertools.chain.from_iterable(kind(robot, info) for kind in kinds):
        if (key := fix.robot.model_dump_json()) not in seen:
            seen.add(key)
            fixes.append(fix)
    return fixes


def _joint_order_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes that put the joints, the per-joint settings or both in another usual order."""
    names, depths = info.joints, np.array(info.depths)
    by_leg = np.argsort(info.joint_ids)
    bases = {"by leg": by_leg, "of the scene's actuators": np.argsort(info.actuator_ids)}
    side = re.compile("|".join(_OTHER_SIDE))
    mirrored = [side.sub(lambda match: _OTHER_SIDE[match[0]], name, count=1) for name in names]
    if sorted(mirrored) == sorted(names):
        twins = np.array([names.index(name) for name in mirrored])
        bases["by leg, with left and right exchanged"] = twins[by_leg]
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
        lists = {key: getattr(robot, key) for key in _PER_JOINT}
        lists = {
            key: values for key, values in lists.items() if isinstance(values, list) and values[1:]
        }
        moved = {key: [values[index] for index in order] for key, values in lists.items()}
        keys = ", ".join(lists)
        yield Fix(f"{advice}, and {keys} in that order", robot.replace(joints=joints, **moved))
        inverse = np.argsort(order)
        moved_back = {key: [values[index] for index in inverse] for key, values in lists.items()}
        yield Fix(f"{keys} read in the joint order {text}", robot.replace(**moved_back))


def _scale_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes that give observation terms or the action another usual scale."""
    terms = robot.observation
    for index, (term, size) in enumerate(zip(terms, info.term_sizes, strict=True)):
        fitting = [scale for scale in _USUAL_SCALES.get(term.term, ()) if len(scale) in (1, size)]
        for scale in fitting:
            changed = _replace_term(robot, index, term.replace(scale=list(map(float, scale))))
            yield Fix(f"the scale {_format_scale(scale)} on the term {term.label}", changed)
    scaled = [term.replace(scale=_legged_gym_scale(term)) for term in terms]
    yield Fix("legged_gym's usual scales on all terms", robot.replace(observation=scaled))
    unscaled = [term.replace(scale=[1.0]) for term in terms]
    yield Fix("no scale on any term", robot.replace(observation=unscaled))
    for amount in _ACTION_SCALES:
        yield Fix(f"action_scale: {amount:g}", robot.replace(action_scale=[amount]))


def _legged_gym_scale(term: Term) -> list[float]:
    """Returns legged_gym's scale for a term, or the term's own scale if legged_gym has none."""
    scales = _USUAL_SCALES.get(term.term, [term.scale])
    return list(map(float, scales[0]))


def _decimation_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes that run the policy at another usual control rate."""
    for decimation in (round(1 / (rate * info.timestep)) for rate in _RATES):
        if decimation and decimation != info.decimation:
            rate = 1 / (decimation * info.timestep)
            advice = f"decimation: {decimation} ({rate:.4g} actions a second)"
            fix = Fix(advice, robot.replace(decimation=decimation))
            # Nearly all policies act at this rate, so any gain speaks for it.
            yield replace(fix, convincing=1) if round(rate) == _RATES[0] else fix


def _term_order_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes that swap two observation terms, or move one to another place."""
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
    """Yields fixes for the order of sine and cosine, the joints' zero, and the history's layout."""
    others = {"joint_positions": "joint_angles", "joint_angles": "joint_positions"}
    for index, term in enumerate(robot.observation):
        if term.term == "phase":
            order = term.parameters.get("order", ["sin", "cos"])[::-1]
            advice = f"order: [{', '.join(order)}] on the term phase"
            yield Fix(advice, _replace_term(robot, index, term.replace(order=order)))
        if other := others.get(term.term):
            advice = f"the term {other} in place of {term.term}"
            yield Fix(advice, _replace_term(robot, index, term.replace(term=other)))
    lengths = {term.history for term in robot.observation}
    if max(robot.history, *lengths) > 1:
        other = "newest_first" if robot.history_order == "oldest_first" else "oldest_first"
        yield Fix(f"history_order: {other}", robot.replace(history_order=other))
    if len(lengths) == 1 and (term_history := lengths.pop()) != robot.history:
        terms = [term.replace(history=robot.history) for term in robot.observation]
        place = "the whole observation" if term_history > 1 else "each term"
        changed = robot.replace(observation=terms, history=term_history)
        yield Fix(f"the history on {place} instead", changed)


def _replace_term(robot: RobotSpec, index: int, term: Term) -> RobotSpec:
    """Returns the robot's settings with the observation term at `index` replaced."""
    terms = robot.observation
    return robot.replace(observation=[*terms[:index], term, *terms[index + 1 :]])


def _format_scale(scale: Sequence[float]) -> str:
    """Formats a scale as a campaign file has it: one number, or a list."""
    text = ", ".join(f"{factor:g}" for factor in scale)
    return f"[{text}]" if len(scale) > 1 else text
