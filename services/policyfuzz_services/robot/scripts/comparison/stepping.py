"""Compares a campaign file's rate of control, integrator and start with a recording's."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import mujoco
import numpy as np

from policyfuzz_services.robot.rotations import in_frame
from policyfuzz_services.robot.scripts.comparison.differences import (
    Difference,
    Gap,
    format_numbers,
    joint_difference,
)
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.derivation.proof import first_unexplained_move
from policyfuzz_services.robot.scripts.replay import Replay, new_batch, steps_of_substeps
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.setup import RobotSetup

_CLOCK_SHARE = 0.03
"""The share by which a real control loop may run off its nominal rate."""
_HARMLESS_METRES, _HARMLESS_TILT = 0.05, 0.2
_DECIMATION, _TIMESTEP = "env.robot.decimation", "env.robot.timestep"


def compare_rate(
    setup: RobotSetup, recording: Recording
) -> tuple[list[Difference | Gap], dict[str, float]]:
    """Returns the differences in the time step and the rate, and the keys that remove them."""
    robot, trace = setup.robot, recording.traces[0]
    own, timestep = float(robot.model.opt.timestep), float(trace.model.opt.timestep)
    if not recording.is_log:
        decimation = float(np.diff(trace.substep_of_call).mean())
    elif recording.times is None:
        return [Gap("the rate of control", "the log has no `time`")], {}
    else:
        decimation = float(np.diff(recording.times).mean()) / own
    seconds = decimation * timestep
    has_rate = abs(seconds / robot.step_seconds - 1) <= (_CLOCK_SHARE if recording.is_log else 1e-6)
    has_step = abs(timestep / own - 1) < 1e-6
    found: list[Difference | Gap] = []
    if not has_step:
        file, script = (f"{format_numbers(step)} s" for step in (own, timestep))
        if has_rate:
            file += f" with the decimation {robot.decimation}"
            script += f" with {decimation:.4g}"
        found.append(
            Difference(subject="the physics step", key=_TIMESTEP, file=file, script=script)
        )
    if not has_rate and decimation != robot.decimation:
        found.append(
            Difference(
                subject="the decimation",
                key=_DECIMATION,
                file=f"{robot.decimation} ({1 / robot.step_seconds:.4g} actions a second)",
                script=f"{decimation:.3g} ({1 / seconds:.4g} actions a second)",
            )
        )
    return found, {"timestep": timestep, "decimation": max(1, round(decimation))} if found else {}


def has_python_servos(trace: Trace) -> bool:
    """Whether a script computes its torques anew in each physics step."""
    is_within = np.diff(steps_of_substeps(trace)) == 0
    controls = (
        trace.before_substeps[name][trace.substep_of_call[0] :] for name in ("ctrl", "qfrc_applied")
    )
    return any(np.diff(values, axis=0)[is_within].any() for values in controls)


def integrator_difference(setup: RobotSetup, trace: Trace) -> Difference | None:
    """Returns how the integrators differ, given that a PD law in Python is never implicit."""
    own, theirs = (
        mujoco.mjtIntegrator(model.opt.integrator).name.partition("_")[2].lower()
        for model in (setup.robot.model, trace.model)
    )
    is_explicit = theirs == "implicitfast" and has_python_servos(trace)
    if own == ("euler" if is_explicit else theirs):
        return None
    return Difference(
        subject="the integrator",
        key="env.robot.integrator",
        file=own,
        script=f"{theirs} around a PD law in Python, which acts as euler"
        if is_explicit
        else theirs,
        is_harmless=own == theirs,
    )


def force_difference(replay: Replay) -> Difference | None:
    """Returns the difference of a script that acts on its robot by more than torques."""
    if (step := first_unexplained_move(replay)) is None:
        return None
    return Difference(
        subject=f"what moves the robot after {step * replay.setup.robot.step_seconds:.3g} s",
        key="env.disturbances",
        file="its motors",
        script="also a force such as an elastic band's, a reset or a change of the model",
    )


def start_differences(
    setup: RobotSetup, trace: Trace, has_wrong_pose: bool
) -> Iterator[Difference]:
    """Yields how the starts differ. Only a stated height and the tilt count as mistakes."""
    robot, start = setup.robot, setup.spec.start
    substeps, theirs = int(trace.substep_of_call[0]), trace.before_substeps["qpos"][0]
    unstepped = copy.copy(setup)
    unstepped.spec = setup.spec.replace(start=start.replace(physics_steps=0))
    own = new_batch(unstepped, 1).reset().qpos[0]
    if substeps != start.physics_steps:
        yield Difference(
            subject="the physics steps before the first action",
            key="env.robot.start.physics_steps",
            file=str(start.physics_steps),
            script=str(substeps),
            is_harmless=True,
        )
    if has_wrong_pose:
        return
    angles = own[robot.positions].round(3), theirs[robot.positions].round(3)
    if (differs := np.abs(angles[0] - angles[1]) > 2e-3 + start.noise).any():
        found = joint_difference(
            "the start angle", "env.robot.start.pose", robot.names, *angles, differs
        )
        yield replace(found, is_harmless=True)
    if (first := robot.base.free_position) is None:
        return
    if abs(gap := own[first + 2] - theirs[first + 2]) > 1e-3:
        yield Difference(
            subject="the start height",
            key="env.robot.start.height",
            file=f"{own[first + 2]:.3f} m",
            script=f"{theirs[first + 2]:.3f} m",
            is_harmless=bool(start.height is None or abs(gap) <= _HARMLESS_METRES),
        )
    quaternions = np.array([qpos[first + 3 : first + 7] for qpos in (own, theirs)])
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    ups = in_frame(quaternions, np.array([0.0, 0.0, 1.0]))
    if (tilt := np.arccos(min(1, ups[0] @ ups[1]))) > 1e-3:
        yield Difference(
            subject="the world's up in the base's frame at the start",
            key="env.robot.start.bodies",
            file=format_numbers(ups[0].round(3)),
            script=format_numbers(ups[1].round(3)),
            is_harmless=bool(tilt <= _HARMLESS_TILT),
        )
