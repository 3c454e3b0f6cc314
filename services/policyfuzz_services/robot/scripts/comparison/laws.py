"""Compares two robots' control laws joint by joint: gains, scales, offsets, filters and limits."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scripts.comparison.differences import (
    Difference,
    format_list,
    format_names,
    joint_difference,
)
from policyfuzz_services.robot.scripts.derivation.fitting import UNBOUNDED, agree

OFFSET, LIMIT = "action_offset", "torque_limit"
_NOUNS = {
    "kp": "kp",
    "kd": "kd",
    "action_scale": "the action's scale",
    OFFSET: "the target at a zero action",
    "actions.smoothing": "the smoothing",
    "actions.max_change": "the largest change in the target",
    LIMIT: "the torque limit",
}


class Law:
    """The settings by which a robot turns actions into torques."""

    def __init__(self, robot: RobotModel) -> None:
        """Reads the settings of each of the policy's joints off the robot's model."""
        model, layout, count = robot.model, robot.actions, len(robot.joints)
        self.names = robot.names
        gains = -model.actuator_biasprm[:, 1:3] * model.actuator_gear[:, :1] ** 2
        self.terms = np.empty(count, object)
        smoothing, max_change = np.zeros((2, count))
        for term in layout.terms:
            self.terms[term.columns] = term.keys.term
            smoothing[term.columns] = term.keys.smoothing
            max_change[term.columns] = term.keys.max_change or np.inf
        self.terms[robot.wheels] = "speed"
        self.settings: Arrays = {
            "kp": gains[robot.motors, 0],
            "kd": gains[robot.motors, 1],
            "action_scale": layout.scale,
            OFFSET: layout.offsets(robot),
            "actions.smoothing": smoothing,
            "actions.max_change": max_change,
            LIMIT: np.where(robot.torque_limits < UNBOUNDED / 2, robot.torque_limits, np.inf),
        }
        """The numbers of each key, in the order of the policy's joints."""
        self.held = {
            robot.joint_names[model.actuator_trnid[motor, 0]]: np.array(
                [*gains[motor], robot.start.ctrl[motor] if gains[motor, 0] else 0]
            )
            for motor in np.setdiff1d(np.arange(model.nu), robot.motors)
        }
        """The kp, the kd and the angle of each joint that has a motor, but no action."""

    def of(self, key: str, names: list[str]) -> Array:
        """Returns one setting of the named joints."""
        values = self.terms if key == "actions" else self.settings[key]
        return values[[self.names.index(name) for name in names]]


def order_difference(own: list[str], theirs: list[str]) -> Difference:
    """Returns the difference between two lists of the policy's joints."""
    is_order = sorted(own) == sorted(theirs)
    moved = [name for name, other in zip(own, theirs, strict=False) if name != other]
    return Difference(
        subject="the order of the joints" if is_order else "the joints that the policy drives",
        key="env.robot.joints",
        file=format_list(own),
        script=format_list(theirs),
        names=moved if is_order else sorted({*own} ^ {*theirs}),
    )


def law_differences(own: Law, theirs: Law) -> Iterator[Difference]:
    """Yields each setting that differs in any of the joints that both laws drive, or both hold."""
    names = [name for name in theirs.names if name in own.names]
    terms = own.of("actions", names), theirs.of("actions", names)
    is_other_kind = terms[0] != terms[1]
    if is_other_kind.any():
        chosen = [name for name, is_so in zip(names, is_other_kind, strict=True) if is_so]
        file, script = (" and ".join(dict.fromkeys(kinds[is_other_kind])) for kinds in terms)
        subject = f"the action term of {'all joints' if chosen == names else format_names(chosen)}"
        yield Difference(
            subject=subject, key="env.robot.actions", file=file, script=script, names=chosen
        )
    for key, noun in _NOUNS.items():
        values = own.of(key, names), theirs.of(key, names)
        differs = ~np.isclose(*values, rtol=1e-5, atol=1e-6)
        if key in ("kp", OFFSET):
            # These follow from the kind of the action.
            differs &= ~is_other_kind
        if differs.any():
            yield joint_difference(noun, f"env.robot.{key}", names, *values, differs)
    held = [
        n for n in theirs.held if n in own.held and not agree(own.held[n], theirs.held[n]).all()
    ]
    if held:
        file, script = (
            "{{kp: {:g}, kd: {:g}, angle: {:g}}}".format(*law.held[held[0]] + 0)
            for law in (own, theirs)
        )
        subject = f"the hold on {format_names(held)}"
        yield Difference(
            subject=subject, key="env.robot.held_joints", file=file, script=script, names=held
        )
