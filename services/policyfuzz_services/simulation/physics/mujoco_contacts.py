"""Finds which geoms of a MuJoCo model can touch, and how far down each one reaches."""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array

UP = np.array([0.0, 0.0, 1.0])


def can_collide(model: Any) -> Array:
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return np.asarray(paired | ((model.geom_contype | model.geom_conaffinity) > 0))


def is_ground(model: Any) -> Array:
    """Marks the geoms that collide and that no joint moves."""
    return np.asarray(can_collide(model) & (model.body_treeid[model.geom_bodyid] < 0))


def is_plane(model: Any) -> Array:
    return np.asarray(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value)


def implicit_pairs(model: Any) -> Array:
    """Returns the pairs of geoms whose contacts mix the geoms' own parameters, as (2, pairs).

    The first geom of each pair moves. Explicit pairs, with their own parameters, are left out.
    """
    collides, ground = can_collide(model), is_ground(model)
    first, second = np.meshgrid(np.flatnonzero(collides & ~ground), np.flatnonzero(collides))
    kind, affinity = model.geom_contype, model.geom_conaffinity
    links = model.body_weldid[model.geom_bodyid]
    matches = ((kind[first] & affinity[second]) | (kind[second] & affinity[first])) > 0
    matches &= (links[first] != links[second]) & (ground[second] | (first < second))
    one, other = (geoms.astype(np.int64) for geoms in (model.pair_geom1, model.pair_geom2))
    explicit = [one * model.ngeom + other, other * model.ngeom + one]
    matches &= ~np.isin(first * model.ngeom + second, explicit)
    return np.array([first[matches], second[matches]])


def all_pairs(model: Any) -> Array:
    """Returns the implicit pairs and then the explicit ones, with any ground as the second geom."""
    explicit = np.array([model.pair_geom1, model.pair_geom2])
    explicit = np.where(is_ground(model)[explicit[0]], explicit[::-1], explicit)
    return np.concatenate([implicit_pairs(model), explicit], axis=1)


def bottoms(model: Any, data: Any, geoms: Array, up: Array = UP) -> Array:
    """Returns the least coordinate along `up` of each of the geoms."""
    found = []
    for geom in geoms:
        size, kind = model.geom_size[geom], model.geom_type[geom]
        along = up @ data.geom_xmat[geom].reshape(3, 3)
        if kind == mujoco.mjtGeom.mjGEOM_MESH.value:
            mesh = model.mesh(model.geom_dataid[geom])
            reach = -(model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]] @ along).min()
        elif kind == mujoco.mjtGeom.mjGEOM_BOX.value:
            reach = np.abs(along) @ size
        elif kind == mujoco.mjtGeom.mjGEOM_ELLIPSOID.value:
            reach = np.linalg.norm(along * size)
        elif kind == mujoco.mjtGeom.mjGEOM_CYLINDER.value:
            reach = size[0] * np.hypot(*along[:2]) + size[1] * abs(along[2])
        elif kind == mujoco.mjtGeom.mjGEOM_CAPSULE.value:
            reach = size[0] + size[1] * abs(along[2])
        else:
            reach = size[0]
        found.append(data.geom_xpos[geom] @ up - reach)
    return np.array(found)
