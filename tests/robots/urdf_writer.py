"""Writes a MuJoCo model of primitive shapes as URDF, as a robot's maker would ship it."""

import mujoco
import numpy as np


def _numbers(values):
    return " ".join(map(repr, map(float, values)))


def _origin(position, quaternion):
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, quaternion)
    roll, yaw = np.arctan2(matrix[7], matrix[8]), np.arctan2(matrix[3], matrix[0])
    angles = roll, -np.arcsin(matrix[6]), yaw
    return f'<origin xyz="{_numbers(position)}" rpy="{_numbers(angles)}"/>'


def _shape(geom):
    radius, half, _ = geom.size
    return {
        mujoco.mjtGeom.mjGEOM_BOX: f'<box size="{_numbers(2 * geom.size)}"/>',
        mujoco.mjtGeom.mjGEOM_CYLINDER: f'<cylinder radius="{radius}" length="{2 * half}"/>',
        mujoco.mjtGeom.mjGEOM_SPHERE: f'<sphere radius="{radius}"/>',
    }[mujoco.mjtGeom(geom.type[0])]


def as_urdf(model):
    """Returns the robot with no base joint, and with visuals whose files do not exist."""
    parts = []
    for body in map(model.body, range(1, model.nbody)):
        geoms = map(model.geom, np.flatnonzero(model.geom_bodyid == body.id))
        x, y, z = body.inertia
        parts.append(
            f'<link name="{body.name}"><inertial>{_origin(body.ipos, body.iquat)}'
            f'<mass value="{body.mass[0]}"/>'
            f'<inertia ixx="{x}" iyy="{y}" izz="{z}" ixy="0" ixz="0" iyz="0"/></inertial>'
            f'<visual><geometry><mesh filename="package://maker/meshes/{body.name}.dae"/>'
            "</geometry></visual>"
            + "".join(
                f"<collision>{_origin(geom.pos, geom.quat)}<geometry>{_shape(geom)}</geometry>"
                "</collision>"
                for geom in geoms
            )
            + "</link>"
        )
        if body.parentid[0]:
            joint = model.joint(body.jntadr[0])
            effort = model.actuator_ctrlrange[model.actuator_trnid[:, 0] == joint.id][0, 1]
            parts.append(
                f'<joint name="{joint.name}" type="revolute">{_origin(body.pos, body.quat)}'
                f'<parent link="{model.body(body.parentid[0]).name}"/><child link="{body.name}"/>'
                f'<axis xyz="{_numbers(joint.axis)}"/><limit lower="{joint.range[0]}" '
                f'upper="{joint.range[1]}" effort="{effort}" velocity="20"/></joint>'
            )
    return '<?xml version="1.0"?>\n<robot name="robot">\n' + "\n".join(parts) + "\n</robot>\n"
