"""Makes any scene readable as a picture, also one without lights, visual geoms or textures."""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scene.ground import TILE_PREFIX

FIELD_OF_VIEW = 45.0
_SHOWN_GROUPS = 3
_SKY = (0.74, 0.81, 0.89, 1.0)
_ROBOT, _OBJECT, _SURROUNDINGS = (0.2, 0.3, 0.48, 1), (0.7, 0.38, 0.1, 1), (0.58, 0.58, 0.56, 1)
_MUJOCO_GREY = (0.5, 0.5, 0.5, 1)
_AMBIENT_ALONE, _AMBIENT_BESIDE_SPOTS, _DIFFUSE = 0.75, 0.4, 0.7


def make_readable(model: Any, robot_root: int) -> None:
    """Lights a model, and shows the collision geoms of the bodies that have no others."""
    model.vis.global_.fovy = FIELD_OF_VIEW
    headlight = model.vis.headlight
    # A spotlight leaves the surroundings dark, so only a directional light is enough.
    is_directional = model.light_type == mujoco.mjtLightType.mjLIGHT_DIRECTIONAL.value
    if not (model.light_active & is_directional).any():
        ambient = _AMBIENT_BESIDE_SPOTS if model.light_active.any() else _AMBIENT_ALONE
        headlight.ambient = np.maximum(headlight.ambient, ambient)
        headlight.diffuse = np.maximum(headlight.diffuse, _DIFFUSE)
        headlight.active = True
    # MuJoCo fills the background with the colour of the fog, which is put far away.
    model.vis.rgba.fog = _SKY
    model.vis.map.fogstart, model.vis.map.fogend = np.array([15, 60]) / model.stat.extent
    has_material = model.geom_matid >= 0
    is_unpainted = (model.geom_rgba == _MUJOCO_GREY).all(axis=1)
    alphas = model.geom_rgba[:, 3].copy()
    from_material = has_material & is_unpainted
    alphas[from_material] = model.mat_rgba[model.geom_matid[from_material], 3]
    is_visible = (model.geom_group < _SHOWN_GROUPS) & (alphas > 0)
    is_tile = np.array([model.geom(g).name.startswith(TILE_PREFIX) for g in range(model.ngeom)])
    is_revealed = ~np.isin(model.geom_bodyid, model.geom_bodyid[is_visible]) & ~is_tile
    roots = model.body_rootid[model.geom_bodyid]
    is_loose = (model.body_weldid[model.geom_bodyid] > 0) | (model.body_mocapid[roots] >= 0)
    colours = np.where(is_loose[:, None], _OBJECT, _SURROUNDINGS)
    colours[roots == robot_root] = _ROBOT
    # Otherwise a robot and its floor would both have MuJoCo's default grey.
    is_painted = is_revealed | (is_visible & is_unpainted & ~has_material)
    model.geom_rgba[is_painted], model.geom_matid[is_painted] = colours[is_painted], -1
    model.geom_group[is_revealed] = 0


def has_sky(model: Any) -> bool:
    """Returns whether a scene brings a background of its own."""
    return bool((model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX.value).any())


def plain_floors(model: Any) -> Array:
    """Returns the visible planes that have no texture, on which no movement would show."""
    planes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value)
    materials = model.geom_matid[planes]
    is_textured = np.array([m >= 0 and (model.mat_texid[m] >= 0).any() for m in materials], bool)
    return np.asarray(planes[~is_textured & (model.geom_group[planes] < _SHOWN_GROUPS)])
