"""Proves a declared adapter on runs of the script that played no part in deriving it."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.scripts.derivation.excitations import Run
from policyfuzz_services.robot.scripts.derivation.fitting import (
    TOLERANCE,
    NotDerivedError,
    agree,
)
from policyfuzz_services.robot.scripts.derivation.networks import Stretch
from policyfuzz_services.robot.scripts.derivation.sources import starts_blind
from policyfuzz_services.robot.scripts.derivation.unexplained import Unexplained
from policyfuzz_services.robot.scripts.replay import Replay, script_torques, steps_of_substeps
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.terms.endings import FALL

# A solver with few iterations now and then magnifies the rounding of a torque.
_LEAST_AGREEMENT, _SAMPLING_STRIDE = 0.98, 7
_LEAST_TILT, _STEPS_TO_AN_ENDING = 0.8, 3


class Proof:
    """Compares an adapter with a script in every step that an episode would reach."""

    def __init__(self, setup: RobotSetup, runs: Sequence[Run]) -> None:
        self._setup, self._runs = setup, runs
        self.replays = [Replay(setup, run.trace) for run in runs]
        self._agreements: list[bool] = []

    def check(self, groups: Mapping[str, Stretch]) -> None:
        """Raises `NotDerivedError` unless observations, torques and physics are the script's."""
        for run, replay in zip(self._runs, self.replays, strict=True):
            if (
                np.diff(run.trace.substep_of_call)[: replay.live_steps - 1] != self._decimation
            ).any():
                raise NotDerivedError("The script does not call its policy at a steady rate.")
            self._check_observations(replay, groups)
            self._check_torques(replay)
        for run, replay in zip(self._runs, self.replays, strict=True):
            self._check_physics(run, replay)
        if np.mean(self._agreements) < _LEAST_AGREEMENT:
            raise NotDerivedError(
                "The same torques move the adapter's robot otherwise than the script's, as when an "
                "implicit integrator meets a PD law in Python."
            )

    def describe(self, assumptions: Assumptions) -> None:
        """Adds a remark on what the runs covered, and a guess for what they could not show."""
        setup, replays = self._setup, self.replays
        longest, seconds = max(r.live_steps for r in replays), setup.robot.step_seconds
        assumptions.remarks.append(
            f"The adapter gave the script's observations, actions and torques in all "
            f"{sum(r.live_steps for r in replays):,} steps of {len(replays)} fresh runs, which "
            f"lasted up to {longest * seconds:.3g} s."
        )
        if starts_blind(replays[0].trace):
            assumptions.remarks.append(
                "The first frame was not compared: the script makes it before MuJoCo has computed "
                "any sensor, while the adapter's has their true values."
            )
        if longest + _STEPS_TO_AN_ENDING < max(setup.horizon, setup.task.motion_steps):
            assumptions.guesses["horizon"] = (
                f"No run of the script lasted longer than {longest * seconds:.3g} s without a "
                "failure, so the adapter is not proved for later times."
            )
        traced = max(len(run.trace.actions) for run in self._runs)
        stops = [
            run.stop.partition(", which")[0].rstrip(".")
            for run, replay in zip(self._runs, replays, strict=True)
            if run.stop and len(run.trace.actions) < traced and not self._ends_soon(run, replay)
        ]
        if stops:
            assumptions.guesses["endings"] = (
                f"A disturbed run stopped where an episode would go on: {stops[0]:.300}. If that "
                "is a safety stop of the robot's, state it under robot.endings."
            )
        elif FALL in setup.endings and setup.spec.task_name == "locomotion":
            tilt = max(replay.state.tilt[: replay.live_steps].max() for replay in replays)
            if tilt < _LEAST_TILT:
                assumptions.guesses["endings"] = (
                    f"No kick tilted the robot by more than {tilt:.2g} rad, so a safety stop of "
                    "the script's beyond that would have gone unseen."
                )

    @property
    def _decimation(self) -> int:
        """The adapter's number of physics steps for each action."""
        return self._setup.robot.decimation

    def _ends_soon(self, run: Run, replay: Replay) -> bool:
        """Whether an episode would be over by the end of a run, or within a few more steps."""
        count = len(run.trace.actions)
        is_kicked = any(0 <= step - count < _STEPS_TO_AN_ENDING for step in run.excitation.kicks)
        if is_kicked or replay.live_steps < count:
            return True
        state = replay.state_after(_STEPS_TO_AN_ENDING)
        return any(ending(state)[0] < 0 for ending in self._setup.endings.values())

    def _moment(self, replay: Replay, step: int) -> str:
        """Returns words for the situation in one step of a run."""
        facts = [f"{step * self._setup.robot.step_seconds:.4g} s into a run"]
        if self._setup.robot.base.can_fall:
            facts.append(f"at a tilt of {replay.state.tilt[step]:.2g} rad")
        if (commands := replay.trace.commands) is not None:
            facts.append(f"under the command ({', '.join(f'{c:.3g}' for c in commands[step])})")
        return ", ".join(facts)

    def _check_observations(self, replay: Replay, groups: Mapping[str, Stretch]) -> None:
        """Refuses an adapter whose observation differs from the script's in a run."""
        inputs = replay.inputs()
        for name, stretch in groups.items():
            expected, actual = stretch.values(replay.trace), inputs[name]
            differs = ~agree(actual, expected)[: replay.live_steps]
            if starts_blind(replay.trace):
                differs &= np.arange(len(differs))[:, None] > replay.frame.layouts[name].ages
            if not differs.any():
                continue
            step, column = np.argwhere(differs)[0]
            label = replay.frame.names[replay.frame.layouts[name].columns[column]]
            reason = (
                f"it is mostly {label}, but {expected[step, column]:.6g} and not "
                f"{actual[step, column]:.6g}, {self._moment(replay, step)}"
            )
            columns = (stretch.start + np.flatnonzero(differs[step])).tolist()
            raise NotDerivedError.of([Unexplained(input=name, columns=columns, reason=reason)])

    def _check_torques(self, replay: Replay) -> None:
        """Refuses an adapter whose torques differ from the script's in a run."""
        robot, steps = self._setup.robot, steps_of_substeps(replay.trace)
        expected, actual = script_torques(replay.trace), replay.torques()
        # A gain magnifies the rounding of a target.
        sizes = 1 + np.abs(expected)
        sizes[:, robot.velocities] += np.abs(robot.model.actuator_gainprm[robot.motors, 0]) / 4
        differs = ~(np.abs(actual - expected) <= TOLERANCE * sizes)[steps < replay.live_steps]
        if differs.any():
            substep, dof = np.argwhere(differs)[0]
            raise NotDerivedError(
                f"The script's torque on {robot.joint_names[robot.model.dof_jntid[dof]]} is "
                f"{expected[substep, dof]:.6g} where its usual law gives "
                f"{actual[substep, dof]:.6g}, {self._moment(replay, steps[substep])}."
            )

    def _check_physics(self, run: Run, replay: Replay) -> None:
        """Refuses a script that acts on its robot by more than torques, or whose physics differs.

        Each traced state must lead to the next in the script's model, and in the adapter's.
        """
        trace, first = run.trace, run.trace.substep_of_call[0]
        goals = [trace.at_calls[name][: replay.live_steps] for name in ("mocap_pos", "mocap_quat")]
        reads_scene = any(t.term in ("sensor", "expression") for t in self._setup.spec.terms)
        if reads_scene and any(np.ptp(values, axis=0).any() for values in goals):
            raise NotDerivedError("The script moves a mocap body, such as a goal, during a run.")
        model = copy.copy(self._setup.robot.model)
        # A script that changes its model seldom has MuJoCo derive these again.
        for name in ("dof_invweight0", "body_invweight0"):
            getattr(model, name)[:] = getattr(trace.model, name)
        ours, controls = mujoco.MjData(model), replay.controls()
        ours.mocap_pos[:], ours.mocap_quat[:] = (values[0] for values in goals)

        def step_adapter(index: int, theirs: Any) -> None:
            """Takes one of the script's physics steps in the adapter's model, now and then."""
            if index < first or index % _SAMPLING_STRIDE:
                return
            for name in ("qpos", "qvel", "act", "qacc_warmstart"):
                getattr(ours, name)[:] = getattr(theirs, name)
            ours.ctrl[:] = controls[index - first]
            mujoco.mj_step(model, ours)
            reached = trace.before_substeps["qvel"][index + 1]
            self._agreements.append(bool(agree(ours.qvel / 5, reached / 5).all()))

        step = first_unexplained_move(replay, run.excitation.kicks, step_adapter)
        if step is not None:
            raise NotDerivedError(
                "The script's robot moves otherwise than its torques explain, "
                f"{self._moment(replay, step)}. The script may push it, reset it, or change its "
                "model as it runs."
            )


def first_unexplained_move(
    replay: Replay, kicks: Collection[int] = (), visit: Callable[[int, Any], None] | None = None
) -> int | None:
    """Returns the first policy step in which a script's model and torques do not give its states.

    The steps in `kicks` are expected to begin with a jump. `visit` is called with the index and the
    data of each physics step, before that is taken.
    """
    trace, model = replay.trace, replay.trace.model
    first, steps, states = trace.substep_of_call[0], steps_of_substeps(trace), trace.before_substeps
    data = mujoco.MjData(model)
    for name in ("mocap_pos", "mocap_quat"):
        getattr(data, name)[:] = trace.at_calls[name][0]
    count = min(int((steps < replay.live_steps).sum()), len(steps) - 1)
    reached = np.empty((first + count, model.nq + model.nv))
    inputs = [(getattr(data, n), states[n]) for n in ("qpos", "qvel", "ctrl", "qfrc_applied")]
    for index in range(first + count):
        for field, values in inputs:
            field[:] = values[index]
        if visit:
            visit(index, data)
        mujoco.mj_step(model, data)
        reached[index, : model.nq], reached[index, model.nq :] = data.qpos, data.qvel
    traced = np.hstack([states["qpos"], states["qvel"]])[first + 1 :][:count]
    differs = np.asarray(~agree(reached[first:], traced).all(axis=1))
    kicked = trace.substep_of_call[[step for step in kicks if step < len(trace.actions)]] - first
    differs[kicked[kicked < count]] = False
    return int(steps[differs.argmax()]) if differs.any() else None
