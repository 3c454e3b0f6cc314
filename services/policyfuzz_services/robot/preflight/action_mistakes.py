"""The usual mistakes in a policy's joints, actions and rate, as the settings that mend them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.robot.preflight.fix import Fix
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms.spec import ActionTerm
from policyfuzz_services.robot.values import PerJoint

USUAL_RATE = 50
_PER_JOINT = ("default_pose", "kp", "kd", "action_scale", "action_offset", "target_clip")
_ANGLE_SCALES, _SPEED_SCALES, _FACTORS = (0.25, 0.5, 1.0), (5.0, 10.0, 20.0, 1.0), (0.25, 0.5, 2, 4)
_ANGLE_TERMS = ("position", "incremental", "relative", "residual")
_RIGHT_OF = {"left": "right", "Left": "Right", "FL": "FR", "RL": "RR", "LF": "RF", "LH": "RH"}
_RIGHT_OF |= {"HL": "HR", "fl_": "fr_", "rl_": "rr_", "hl_": "hr_"}
_OTHER_SIDE = _RIGHT_OF | {right: left for left, right in _RIGHT_OF.items()}


def wheel_names(robot: RobotSpec, info: RobotInfo) -> list[str]:
    """Returns the driven joints that are wheels, by their action term, their gain or their name."""
    patterns = [name for term in robot.actions if term.term == "speed" for name in term.joints]
    gains = robot.kp if isinstance(robot.kp, list) else []
    limp = {name for name, kp in zip(info.joints, gains, strict=False) if not kp}
    return [
        name
        for name in info.joints
        if name in limp or "wheel" in name.lower() or _matches(name, patterns)
    ]


def usual_joint_orders(robot: RobotSpec, info: RobotInfo) -> dict[str, Array]:
    """Returns the usual orders of the driven joints by their descriptions, as indices."""
    names, depths = info.joints, np.array(info.depths)
    by_leg = np.argsort(info.joint_ids)
    bases = {"by leg": by_leg, "of the scene's actuators": np.argsort(info.actuator_ids)}
    side = re.compile("|".join(_OTHER_SIDE))
    mirrored = [side.sub(lambda match: _OTHER_SIDE[match[0]], name, count=1) for name in names]
    if sorted(mirrored) == sorted(names):
        twins = np.array([names.index(name) for name in mirrored])
        bases["by leg, with left and right exchanged"] = twins[by_leg]
    orders = bases | {
        text.replace("by leg", "by depth"): _sorted_by(depths, order)
        for text, order in bases.items()
        if text.startswith("by leg")
    }
    if (is_wheel := np.isin(names, wheel_names(robot, info))).any():
        orders |= {
            f"{text}, with the wheels last": _sorted_by(is_wheel, order)
            for text, order in orders.items()
        }
    return orders


def joint_order_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes that put the joints, the per-joint settings or both in another usual order."""
    # Settings by name or pattern follow their joints, so only lists can be in a wrong order.
    lists = {key: getattr(robot, key) for key in _PER_JOINT}
    lists = {
        key: values for key, values in lists.items() if isinstance(values, list) and values[1:]
    }
    keys = ", ".join(lists)
    for text, order in usual_joint_orders(robot, info).items():
        if (joints := [info.joints[index] for index in order]) == info.joints:
            continue
        advice = f"the joint order {text} (joints: [{', '.join(joints)}])"
        yield Fix(advice, robot.replace(joints=joints))
        moved = {key: [values[index] for index in order] for key, values in lists.items()}
        yield Fix(f"{advice}, and {keys} in that order", robot.replace(joints=joints, **moved))
        inverse = np.argsort(order)
        moved_back = {key: [values[index] for index in inverse] for key, values in lists.items()}
        yield Fix(f"{keys} read in the joint order {text}", robot.replace(**moved_back))


def action_scale_fixes(robot: RobotSpec) -> Iterator[Fix]:
    """Yields fixes that give all actions, or those of one term, another usual scale."""
    if not robot.actions or not all(term.scale for term in robot.actions):
        for amount in _ANGLE_SCALES:
            yield Fix(f"action_scale: {amount:g}", robot.replace(action_scale=[amount]))
    for index, term in enumerate(robot.actions):
        if term.scale or robot.actions[1:]:
            for amount in _SPEED_SCALES if term.term == "speed" else _ANGLE_SCALES:
                advice = f"the scale {amount:g} on the action term {term.term}"
                yield Fix(advice, _replace_action(robot, index, term.replace(scale=[amount])))


def action_fixes(robot: RobotSpec, info: RobotInfo) -> Iterator[Fix]:
    """Yields fixes for the kind of each action, its offset, and a factor on uneven scales."""
    wheels, kinds = wheel_names(robot, info), _ANGLE_TERMS if robot.motion else _ANGLE_TERMS[:-1]
    robot = robot.replace(actions=robot.actions or [ActionTerm(term="position")])
    for index, term in enumerate(robot.actions):
        joints = {name for name in info.joints if _matches(name, term.joints)}
        is_for_wheels = bool(joints) and joints <= set(wheels)
        for kind in ["speed"] if is_for_wheels else kinds if term.term in _ANGLE_TERMS else []:
            if kind != term.term:
                advice = f"the action term {kind} in place of {term.term}"
                yield Fix(advice, _replace_action(robot, index, term.replace(term=kind)))
        for factor in _FACTORS if _is_uneven(term.scale) else ():
            advice = f"{factor:g} times the scale of the action term {term.term}"
            scaled = term.replace(scale=_multiplied(term.scale, factor))
            yield Fix(advice, _replace_action(robot, index, scaled))
    for factor in _FACTORS if _is_uneven(robot.action_scale) else ():
        scale = _multiplied(robot.action_scale, factor)
        yield Fix(f"{factor:g} times the action_scale", robot.replace(action_scale=scale))
    if robot.action_offset:
        yield Fix(
            "no action_offset, which is then the default pose", robot.replace(action_offset=[])
        )
    yield Fix("action_offset: 0", robot.replace(action_offset=[0.0]))


def has_zero_pose(robot: RobotSpec) -> bool:
    """Whether a robot's default pose is stated as all zeros, as when nobody knew it."""
    return bool(robot.default_pose) and not any(_numbers(robot.default_pose))


def decimation_fixes(robot: RobotSpec, info: RobotInfo, rates: Sequence[int]) -> Iterator[Fix]:
    """Yields fixes that run the policy at another of the usual control `rates`."""
    for decimation in (round(1 / (rate * info.timestep)) for rate in rates):
        if decimation and decimation != info.decimation:
            rate = 1 / (decimation * info.timestep)
            advice = f"decimation: {decimation} ({rate:.4g} actions a second)"
            fix = Fix(advice, robot.replace(decimation=decimation))
            # Nearly all policies act at this rate, so any gain speaks for it.
            yield replace(fix, convincing=1) if round(rate) == USUAL_RATE else fix


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a joint is among these names and patterns, which the environment has checked."""
    return name in patterns or any(re.fullmatch(pattern, name) for pattern in patterns)


def _sorted_by(keys: Array, order: Array) -> Array:
    """Returns the indices in `order`, sorted by their keys and otherwise as they are."""
    return np.asarray(order[np.argsort(keys[order], kind="stable")])


def _replace_action(robot: RobotSpec, index: int, term: ActionTerm) -> RobotSpec:
    """Returns the robot's settings with the action term at `index` replaced."""
    return robot.replace(actions=[*robot.actions[:index], term, *robot.actions[index + 1 :]])


def _numbers(setting: PerJoint) -> list[float]:
    """Returns the numbers of a per-joint setting, whether it is a list or a mapping."""
    return list(setting.values()) if isinstance(setting, dict) else setting


def _is_uneven(setting: PerJoint) -> bool:
    """Whether a per-joint setting differs between joints."""
    return len(set(_numbers(setting))) > 1


def _multiplied(setting: PerJoint, factor: float) -> PerJoint:
    """Returns a per-joint setting times a factor."""
    if isinstance(setting, dict):
        return {pattern: factor * number for pattern, number in setting.items()}
    return [factor * number for number in setting]
