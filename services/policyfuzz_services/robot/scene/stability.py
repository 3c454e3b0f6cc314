"""Checks that a robot's physics step is known, and short enough for its gains."""

import copy
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.scene import notices
from policyfuzz_services.robot.scene.compiling import Scene
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import RobotSpec

_EULER, _IMPLICIT_FAST = mujoco.mjtIntegrator.mjINT_EULER, mujoco.mjtIntegrator.mjINT_IMPLICITFAST
_EXPLICIT = (_EULER.value, mujoco.mjtIntegrator.mjINT_RK4.value)
_EULER_DAMPING = mujoco.mjtDisableBit.mjDSBL_EULERDAMP.value
_USUAL_STEP_SECONDS = 0.02


def settle_stepping(scene: Scene, robot: RobotModel, spec: RobotSpec) -> list[Notice]:
    """Replaces an unstable integrator that nobody chose, and returns notices about the step."""
    options, found = robot.model.opt, []
    is_default_step = "timestep" in scene.open_options and not spec.timestep
    if is_default_step and spec.decimation and robot.step_seconds != _USUAL_STEP_SECONDS:
        rate = 1 / robot.step_seconds
        found.append(notices.TIMESTEP_GUESSED(timestep=options.timestep, rate=rate))
    joint = unstable_joint(robot.model, robot.start)
    if joint and "integrator" in scene.open_options:
        options.integrator = _IMPLICIT_FAST
        found.append(notices.INTEGRATOR_CHANGED(joint=joint))
        joint = unstable_joint(robot.model, robot.start)
    if joint:
        found.append(notices.UNSTABLE_GAINS(joint=joint, timestep=options.timestep))
    return found


def unstable_joint(model: Any, start: Any) -> str | None:
    """Returns the joint at which the integrator is most unstable in the start pose, if it is.

    For a step h, the inertia M and the stiffness K, a semi-implicit step is stable if and only if
    4 M + 2 h (implicit damping - explicit damping) - h² K is positive definite.
    """
    data, step = copy.copy(start), model.opt.timestep
    mujoco.mj_fwdPosition(model, data)
    inertia = np.zeros((model.nv, model.nv))
    for row, unit in zip(inertia, np.eye(model.nv), strict=True):
        mujoco.mj_mulM(model, data, row, unit)
    motors = np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value)
    dofs = model.jnt_dofadr[model.actuator_trnid[motors, 0]]
    gains = -model.actuator_biasprm[motors, 1:3] * model.actuator_gear[motors, :1] ** 2
    kp, kd = (np.bincount(dofs, column, model.nv) for column in gains.T)
    is_explicit = model.opt.integrator == _EULER.value and model.opt.disableflags & _EULER_DAMPING
    passive = -model.dof_damping if is_explicit else model.dof_damping
    damping = passive + (-kd if model.opt.integrator in _EXPLICIT else kd)
    values, modes = np.linalg.eigh(4 * inertia + np.diag(2 * step * damping - step**2 * kp))
    if values[0] >= 0:
        return None
    joint = model.dof_jntid[np.abs(modes[:, 0]).argmax()]
    return str(model.joint(joint).name or f"joint {joint}")
