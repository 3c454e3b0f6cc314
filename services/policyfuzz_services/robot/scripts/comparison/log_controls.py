"""Compares a log's targets and torques with a robot's, and fits the law behind them.

Unlike a script, a log has one torque for each action, few digits, and no actions of our choice.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.comparison.differences import (
    Difference,
    format_names,
    format_numbers,
)
from policyfuzz_services.robot.scripts.comparison.laws import OFFSET, Law
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.derivation.fitting import robust_fit
from policyfuzz_services.robot.scripts.replay import Replay, joint_torques
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import RobotSpec

_NOUNS = {"target": "target", "tau": "torque"}
_SHARE, _FLOOR = 1e-4, 1e-4
_STANDARD_ERRORS = 6


def logged_mismatch(setup: RobotSetup, recording: Recording) -> Difference | None:
    """Returns the first target or torque of a robot that is not the log's, if there is any."""
    if not recording.logged:
        return None
    robot, own = setup.robot, _controls(setup, recording.traces[0])
    blurred = [_controls(setup, traces[0]) for traces in recording.blurred]
    for field in filter(recording.logged.__contains__, _NOUNS):
        theirs = recording.logged[field][:, robot.velocities]
        allowed = 2 * np.abs([copy[field] - own[field] for copy in blurred]).max(axis=(0, 1))
        allowed = (
            allowed
            + recording.rounding[field][:, robot.velocities]
            + _FLOOR
            + _SHARE * np.abs(theirs)
        )
        differs = np.abs(own[field] - theirs) > allowed
        if field == "tau":
            # A program may log a torque before its limit or after it.
            differs &= np.abs(own["limited"] - theirs) > allowed
        # A filter remembers targets from before the log's first row.
        smoothing = Law(robot).settings["actions.smoothing"].max()
        differs[smoothing ** np.arange(1, len(differs) + 1) > _FLOOR / 10] = False
        if differs.any():
            step, first = np.argwhere(differs)[0]
            names = [robot.names[column] for column in np.flatnonzero(differs.any(axis=0))]
            return Difference(
                subject=f"the {_NOUNS[field]} of {format_names(names)}, first in step {step}",
                key="env.robot.actions",
                file=format_numbers(own[field][step, first]),
                script=format_numbers(theirs[step, first]),
                names=names,
            )
    return None


def fit_logged_controls(setup: RobotSetup, recording: Recording) -> RobotSpec:
    """Returns a robot's keys with the log's order of joints, gains, scales, offsets and clip."""
    robot, spec, law, trace = setup.robot, setup.spec, Law(setup.robot), recording.traces[0]
    if {*law.terms} - {"position", "speed"} or law.settings["actions.smoothing"].any():
        raise SetupError("Only plain targets are fitted to a log.")
    fitted = {key: law.settings[key].copy() for key in ("kp", "kd", "action_scale", OFFSET)}
    columns, felt = np.arange(len(robot.joints)), []
    for place, (dof, name) in enumerate(zip(robot.velocities, robot.names, strict=True)):
        angles, speeds = (
            trace.at_calls["qpos"][:, robot.positions[place]],
            trace.at_calls["qvel"][:, dof],
        )
        logged = {f: v[:, dof] for f, v in recording.logged.items() if np.isfinite(v[:, dof]).all()}
        own = {key: float(values[place]) for key, values in fitted.items()}
        is_wheel = law.terms[place] == "speed"
        if "target" in logged:
            targets = logged["target"]
            columns[place], (scale, offset), errors = _fit_action(trace.actions, [], targets)
            own["action_scale"] = _plainest(scale, errors[0], own["action_scale"])
            own[OFFSET] = _plainest(offset, errors[1], own[OFFSET])
            felt.append((targets - own[OFFSET]) / own["action_scale"])
            if "tau" in logged:
                features = [targets - speeds] if is_wheel else [targets - angles, -speeds]
                gains, errors = _fit(np.column_stack(features), logged["tau"])
                for key, gain, error in zip(("kd", "kp"), gains[::-1], errors[::-1], strict=False):
                    own[key] = _plainest(gain, error, own[key])
        elif "tau" in logged:
            columns[place], found, errors = _fit_action(
                trace.actions, [-angles, -speeds], logged["tau"]
            )
            own["kp"] = 0.0 if is_wheel else _plainest(found[2], errors[2], own["kp"])
            own["kd"] = _plainest(found[3], errors[3], own["kd"])
            gain = own["kd" if is_wheel else "kp"]
            if gain <= 0:
                raise SetupError(f"The torque of {name} follows no PD law.")
            for key, index in (("action_scale", 0), (OFFSET, 1)):
                own[key] = _plainest(found[index] / gain, errors[[index, 2]].sum() / gain, own[key])
        for key, value in own.items():
            fitted[key][place] = value
    if len({*columns}) < len(columns) or min(fitted["kp"].min(), fitted["kd"].min()) < 0:
        raise SetupError(
            "The log's joints do not each follow one element of its action by a PD law."
        )
    order, clip = columns.argsort(), spec.action_clip
    if felt:
        bound = float(f"{np.abs(felt).max():.3g}")
        if np.abs(trace.actions).max() > 1.02 * bound:
            clip = [-bound, bound]
        elif clip and bound > 1.02 * max(map(abs, clip)):
            clip = []
    by_name = {key: dict(zip(robot.names, v.tolist(), strict=True)) for key, v in fitted.items()}
    return spec.replace(
        **by_name,
        joints=[robot.names[place] for place in order],
        default_pose=dict(zip(robot.names, robot.default_pose.tolist(), strict=True)),
        actions=[term.replace(scale=[], offset=[]) for term in spec.actions],
        action_clip=clip,
    )


def _controls(setup: RobotSetup, trace: Trace) -> Arrays:
    """Returns the targets for a trace's actions, and their torques in its states."""
    robot, targets = setup.robot, Replay(setup, trace).targets
    ctrl = np.tile(robot.start.ctrl, (len(targets), 1))
    ctrl[:, robot.motors] = targets
    state = trace.at_calls["qpos"], trace.at_calls["qvel"]
    free, limited = (
        joint_torques(robot.model, *state, ctrl, is_limited)[:, robot.velocities]
        for is_limited in (False, True)
    )
    return {"target": targets, "tau": free, "limited": limited}


def _fit_action(actions: Array, others: list[Array], values: Array) -> tuple[int, Array, Array]:
    """Returns the element of the action that gives some values, with `_fit`'s results for it.

    The coefficients are those of the element, of a constant, and of the `others`.
    """
    rest = [np.ones(len(values)), *others]
    weights = robust_fit(np.column_stack([actions, *rest]), values)[0][: actions.shape[1]]
    column = int(np.abs(weights * actions.std(axis=0)).argmax())
    # The smaller actions are within any clip.
    rows = np.abs(actions[:, column]) <= np.quantile(np.abs(actions[:, column]), 0.8)
    return column, *_fit(np.column_stack([actions[:, column], *rest])[rows], values[rows])


def _fit(features: Array, values: Array) -> tuple[Array, Array]:
    """Returns the linear coefficients that fit most rows, and the most by which they may be off."""
    coefficients, kept = robust_fit(features, values)
    noise = 2 * np.std(features[kept] @ coefficients - values[kept]) + 1e-7 * np.abs(values).max()
    if noise > 0.1 * values.std():
        raise SetupError("The log's targets or torques are no linear function of its actions.")
    spread = np.sqrt(np.abs(np.diag(np.linalg.pinv(features[kept].T @ features[kept]))))
    return coefficients, _STANDARD_ERRORS * noise * spread


def _plainest(value: float, error: float, stated: float) -> float:
    """Returns the stated number if a fitted value allows it, or else one with few digits."""
    rounded = (round(float(value), decimals) for decimals in range(9))
    return next(
        (number for number in (stated, *rounded) if abs(number - value) <= error), float(value)
    )
