"""What a scene has and lacks, as far as a first campaign file depends on it."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.domain.errors import SetupError, missing_extra_error
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.robot.spec import ROBOT, RobotSpec


@dataclass(frozen=True, kw_only=True)
class SceneSurvey:
    """The named parts of a scene. Joints are those that have motors, in the motors' order."""

    joints: list[str]
    tree_order: list[str]
    """The same joints in the order of the bodies, which is mjlab's."""
    breadth_order: list[str]
    """The same joints by their distance from the base, which is Isaac Lab's order."""
    wheels: list[str]
    timestep: float
    mass: float
    base: str
    can_fall: bool
    is_bare: bool
    """Whether the file has no motors of its own."""
    servo_gains: dict[str, tuple[float, float]]
    """The stiffness and the damping of each joint whose actuator is a servo."""
    has_armature: bool
    has_torque_limits: bool
    keyframes: list[str]
    sensors: dict[str, int]
    """The size of each sensor, by name."""
    imus: dict[str, bool]
    """Whether each site that is an IMU lies on the base, with the base's axes."""
    base_gyros: list[str]
    """The gyros that read the base's own angular velocity."""
    geoms: list[str]
    objects: list[str]
    """The free bodies beside the robot."""
    mocap_bodies: list[str]


def survey_scene(path: Path) -> SceneSurvey:
    """Compiles an MJCF or URDF file with the motors that it lacks, and lists its parts."""
    if not find_spec("mujoco"):
        raise missing_extra_error(ROBOT, "mujoco")
    import mujoco

    from policyfuzz_services.physics.mujoco_model import driven_joints
    from policyfuzz_services.robot.scene.base import Base
    from policyfuzz_services.robot.scene.compiling import compile_scene

    scene = compile_scene(pack_scene(path), RobotSpec())
    model, motors = scene.model, dict[int, int]()
    for motor in range(model.nu - scene.added_actuators):
        for joint in driven_joints(model, np.array([motor])).tolist():
            motors.setdefault(joint, motor)
    if not motors:
        raise SetupError(f"{path} has no joint that a motor could drive.")
    ids, actuators = np.array(list(motors)), np.array(list(motors.values()))
    names, base = {j: model.joint(j).name or f"joint {j}" for j in motors}, Base(model, ids)
    is_affine = model.actuator_biastype[actuators] == mujoco.mjtBias.mjBIAS_AFFINE
    gains = 0.0 - model.actuator_biasprm[actuators, 1:3] * is_affine[:, None]
    servos = {
        n: (kp, kd) for n, (kp, kd) in zip(names.values(), gains.tolist(), strict=True) if kp or kd
    }
    is_limited = model.actuator_forcelimited[actuators] | model.jnt_actfrclimited[ids]
    is_limited |= model.actuator_ctrllimited[actuators] & ~is_affine
    free_bodies = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE].tolist()
    sensors = [sensor for sensor in map(model.sensor, range(model.nsensor)) if sensor.name]
    gyros = {
        s.name: model.site(s.objid[0]) for s in sensors if s.type == mujoco.mjtSensor.mjSENS_GYRO
    }
    sites = [site for site in map(model.site, range(model.nsite)) if "imu" in site.name.lower()]
    return SceneSurvey(
        joints=list(names.values()),
        tree_order=[names[joint] for joint in sorted(names)],
        breadth_order=[names[j] for j in sorted(names, key=lambda j: (_depth(model, j), j))],
        wheels=[n for n in names.values() if "wheel" in n.lower() or not servos.get(n, [1])[0]],
        timestep=float(model.opt.timestep),
        mass=float(model.body_subtreemass[base.root]),
        base=model.body(base.body).name,
        can_fall=base.can_fall,
        is_bare=set(names.values()) <= set(scene.bare_joints),
        servo_gains=servos,
        has_armature=bool(model.dof_armature[model.jnt_dofadr[ids]].any()),
        has_torque_limits=bool(is_limited.any()),
        keyframes=[name for key in range(model.nkey) if (name := model.key(key).name)],
        sensors={sensor.name: int(sensor.dim[0]) for sensor in sensors},
        imus={
            site.name: _has_axes_of(model, site, base.body) for site in [*sites, *gyros.values()]
        },
        base_gyros=[name for name, site in gyros.items() if _has_axes_of(model, site, base.body)],
        geoms=[name for geom in range(model.ngeom) if (name := model.geom(geom).name)],
        objects=[n for body in free_bodies if body != base.root and (n := model.body(body).name)],
        mocap_bodies=[model.body(body).name for body in np.flatnonzero(model.body_mocapid >= 0)],
    )


def _depth(model: Any, joint: int) -> int:
    """Returns how many degrees of freedom lie between a joint and the world."""
    depth, dof = 0, model.jnt_dofadr[joint]
    while (dof := model.dof_parentid[dof]) >= 0:
        depth += 1
    return depth


def _has_axes_of(model: Any, site: Any, base: int) -> bool:
    """Whether a site is fixed to the base, and is not turned against it."""
    body, cosines = int(site.bodyid[0]), [site.quat[0]]
    while body and body != base and not model.body_jntnum[body]:
        cosines.append(model.body_quat[body, 0])
        body = int(model.body_parentid[body])
    return body == base and bool(np.allclose(np.abs(cosines), 1, atol=1e-4))
