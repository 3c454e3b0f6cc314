"""Recovers each joint's PD law from a script's torques: its gains, its limit and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.derivation.fitting import (
    UNBOUNDED,
    NotDerivedError,
    agree,
    robust_fit,
    root_mean_square,
    shortest,
)
from policyfuzz_services.robot.scripts.replay import joint_torques, steps_of_substeps
from policyfuzz_services.robot.scripts.trace import Trace

_HUGE = 1e12
_LAW_FIELDS = ("gainprm", "biasprm", "biastype", "ctrlrange", "ctrllimited", "gear")


@dataclass(frozen=True, kw_only=True, eq=False)
class Servo:
    """The law by which a script drives one joint."""

    joint: int
    name: str
    kp: float
    kd: float
    limit: float
    """The largest torque that the script and its model allow; infinite if there is none."""
    targets: Array
    """The angle, speed or torque of each policy step; NaN where the limit hides it."""


class ServoFit:
    """The servos of all the joints to which a script applies torques."""

    def __init__(self, traces: Sequence[Trace], scene: Any, delay: int) -> None:
        """Fits servos whose targets act `delay` physics steps late.

        `scene` is the model as its file has it.
        """
        self._model = model = traces[0].model
        self.delay = delay
        self.misfits = 0
        """How often a joint's torque in a physics step does not follow from its servo."""
        qpos, qvel, ctrl, applied = (
            np.concatenate(
                [t.before_substeps[name][t.substep_of_call[0] + delay :] for t in traces]
            )
            for name in ("qpos", "qvel", "ctrl", "qfrc_applied")
        )
        firsts = np.cumsum([0, *(len(trace.actions) for trace in traces)])
        steps = [first + steps_of_substeps(t) for first, t in zip(firsts, traces, strict=False)]
        steps = [of_trace[: len(of_trace) - delay] for of_trace in steps]
        self._steps, self._count = np.concatenate(steps), int(firsts[-1])
        self._is_within = np.diff(self._steps) == 0
        is_servo = model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE.value
        is_steady = ~np.diff(ctrl, axis=0)[self._is_within].any(axis=0)
        self.runs_in_python = bool(applied.any() or not is_steady.all())
        """Whether the script computes torques in each physics step."""
        self.keeps_scene_servos = (
            is_servo.all()
            and not self.runs_in_python
            and all(_is_same(model, scene, f"actuator_{name}") for name in _LAW_FIELDS)
        )
        """Whether the script only gives targets to the servos of the scene's file."""
        if not self.keeps_scene_servos:
            # Stated gains replace a servo's range, which must then show in its targets.
            is_bounded = is_servo & model.actuator_ctrllimited.astype(bool)
            ctrl = np.where(is_bounded, ctrl.clip(*model.actuator_ctrlrange.T), ctrl)
        torques = joint_torques(model, qpos, qvel, ctrl, limited=False) + applied
        on_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        joints = [*model.actuator_trnid[on_joint, 0], *model.dof_jntid[applied.any(axis=0)]]
        self._limits = np.where(applied.any(axis=0), np.inf, torque_limits(model))
        self.servos = [
            self._fit(int(joint), qpos[:, model.jnt_qposadr[joint]], qvel[:, dof], torques[:, dof])
            for joint in dict.fromkeys(joints)
            if model.jnt_type[joint] >= mujoco.mjtJoint.mjJNT_SLIDE.value
            for dof in [model.jnt_dofadr[joint]]
        ]

    def _fit(self, joint: int, angles: Array, speeds: Array, torques: Array) -> Servo:
        """Returns the servo that gives these torques in the physics steps of all traces."""
        name, limit = self._model.joint(joint).name, self._limits[self._model.jnt_dofadr[joint]]
        is_free, kp, kd = np.ones(len(torques), bool), 0.0, 0.0
        if np.diff(torques)[self._is_within].any():
            for extreme in (torques.min(), torques.max()):
                # Only a clip gives the very same torque in different states.
                if np.ptp(speeds[torques == extreme]) > 0:
                    is_free &= torques != extreme
                    limit = min(limit, shortest(abs(extreme)) or limit)
            pairs = self._is_within & is_free[1:] & is_free[:-1]
            changes = np.column_stack([np.diff(angles), np.diff(speeds)])[pairs]
            kp, kd = _fit_gains(name, -changes, np.diff(torques)[pairs])
        drives = np.where(is_free, torques + kp * angles + kd * speeds, np.nan) / (kp or kd or 1)
        # The last physics step of each policy step that is within the limit tells its target.
        targets = np.full(self._count, np.nan)
        targets[self._steps[is_free]] = drives[is_free]
        self.misfits += int((~agree(drives, targets[self._steps]) & is_free).sum())
        return Servo(joint=joint, name=name, kp=kp, kd=kd, limit=float(limit), targets=targets)


def fit_servos(traces: Sequence[Trace], scene: Any) -> ServoFit:
    """Returns the servos that fit best, whether their targets act at once or one step late."""
    prompt = ServoFit(traces, scene, delay=0)
    if prompt.misfits < sum(len(trace.actions) for trace in traces):
        return prompt
    return min(prompt, ServoFit(traces, scene, delay=1), key=lambda fit: fit.misfits)


def torque_limits(model: Any) -> Array:
    """Returns the largest torque that a model's actuators give each degree of freedom."""
    qpos, qvel = np.full((1, model.nq), -_HUGE), np.full((1, model.nv), -_HUGE)
    limits = np.abs(joint_torques(model, qpos, qvel, np.full((1, model.nu), _HUGE))[0])
    return np.where((limits > UNBOUNDED) | (limits == 0), np.inf, limits)


def _fit_gains(name: str, features: Array, changes: Array) -> tuple[float, float]:
    """Returns kp and kd, from how a torque changes with a joint's angle and speed."""
    if len(changes) > len(features.T):
        (kp, kd), kept = robust_fit(features, changes)
        features, changes = features[kept], changes[kept]
        size = root_mean_square(changes) + 1e-300

        def error(kp: float, kd: float) -> float:
            """Returns the typical relative error with these gains."""
            return root_mean_square(features @ np.array([kp, kd]) - changes) / size

        kp, kd = shortest(kp, lambda v: error(v, kd)), shortest(kd, lambda v: error(kp, v))
        if min(kp, kd) >= 0 and agree(error(kp, kd) / 100, 0):
            return kp, kd
    raise NotDerivedError(
        f"The torque of {name} follows no PD law with fixed gains on the present angle and speed."
    )


def _is_same(first: Any, second: Any, field: str) -> bool:
    """Whether two models have the same values in a field."""
    return np.array_equal(getattr(first, field), getattr(second, field))
