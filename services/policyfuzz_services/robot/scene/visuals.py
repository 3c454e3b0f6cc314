"""Drops the meshes that a packed scene lacks, and keeps the robot visible without them."""

import math
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.scene.contact_rules import colliding_geoms
from policyfuzz_services.robot.scene.joint_settings import moves
from policyfuzz_services.robot.scene.mesh_files import ABSENT_SUFFIX
from policyfuzz_services.robot.scene.notices import MESHES_DROPPED

_TETRAHEDRON = (0.1 * np.eye(4, 3)).ravel()
_SHOWN_GROUP, _HIDDEN_GROUP = 2, 3
_GREY = (0.7, 0.7, 0.72, 1)
_THINNEST = 0.005
_FROM_GEOMS = mujoco.mjtInertiaFromGeom
_LONGEST_REASON = 300


class AbsentMeshes:
    """The meshes that were missing or unreadable when a scene was packed."""

    def __init__(self, spec: Any, files: Mapping[str, bytes]) -> None:
        """Gives each such mesh a dummy shape, so that the scene compiles."""
        self._spec = spec
        self._reasons: dict[str, str] = {}
        self._emptied: list[Any] = []
        for mesh in spec.meshes:
            if mesh.file.endswith(ABSENT_SUFFIX):
                reason = files[mesh.file][:_LONGEST_REASON].decode(errors="replace")
                self._reasons[mesh.name] = reason
                mesh.file, mesh.content_type = "", ""
                mesh.uservert, mesh.scale = _TETRAHEDRON, [1, 1, 1]

    def __bool__(self) -> bool:
        """Whether any mesh is absent."""
        return bool(self._reasons)

    def drop(self, compiled: Any) -> list[Notice]:
        """Removes the geoms of these meshes, and refuses any that would change the physics.

        A body that is left with no geom gets a box of its inertia, which has no mass and no
        contacts. `compiled` is the scene with the dummy shapes.
        """
        spec = self._spec
        geoms = [geom for geom in spec.geoms if geom.meshname in self._reasons]
        colliding = colliding_geoms(spec, geoms)
        for geom in geoms:
            if geom in colliding or _gives_mass(geom):
                body = repr(geom.parent.name) if geom.parent.name else "a body"
                need = "collides with it" if geom in colliding else "takes its mass from it"
                problem, _, advice = self._reasons[geom.meshname].partition("; ")
                raise SetupError(f"The mesh {problem}, and {body} {need}; {advice}.")
        if not geoms:
            return []
        reasons = list(dict.fromkeys(self._reasons[geom.meshname] for geom in geoms))
        self._emptied = list(dict.fromkeys(geom.parent for geom in geoms))
        for geom in geoms:
            spec.delete(geom)
        for index, body in enumerate(spec.bodies):
            if body in self._emptied and body.mass > 0 and not body.geoms:
                _add_inertia_box(body, compiled.body(index))
        return [MESHES_DROPPED(count=len(reasons), example=reasons[0].partition("; ")[0])]

    def show_stand_ins(self, model: Any) -> None:
        """Makes the remaining geoms of the bodies that lost a mesh visible in the final model."""
        # Only now, since a geom's group can decide whether it gives mass.
        for body in self._emptied:
            geoms = model.geom_bodyid == body.id
            if body.id and not (geoms & (model.geom_contype + model.geom_conaffinity == 0)).any():
                model.geom_rgba[geoms], model.geom_matid[geoms] = _GREY, -1
            model.geom_group[geoms] = model.geom_group[geoms].clip(max=_SHOWN_GROUP)


def hide_collision_shapes(model: Any) -> None:
    """Hides the geoms that collide on each link of a URDF that also has visuals."""
    collides = model.geom_contype + model.geom_conaffinity > 0
    has_visuals = np.isin(model.geom_bodyid, model.geom_bodyid[model.geom_group == 1])
    model.geom_group[collides & has_visuals & (model.geom_bodyid > 0)] = _HIDDEN_GROUP


def _gives_mass(geom: Any) -> bool:
    """Whether MuJoCo counts a geom in the mass of a body that moves."""
    body, compiler = geom.parent, geom.compiler
    is_inferred = compiler.inertiafromgeom == _FROM_GEOMS.mjINERTIAFROMGEOM_TRUE or (
        compiler.inertiafromgeom == _FROM_GEOMS.mjINERTIAFROMGEOM_AUTO and not body.explicitinertial
    )
    lowest, highest = compiler.inertiagrouprange
    amount = geom.density if math.isnan(geom.mass) else geom.mass
    return bool(is_inferred and amount and lowest <= geom.group <= highest and moves(body))


def _add_inertia_box(body: Any, compiled: Any) -> None:
    """Adds the uniform box that has a body's inertia, only to be looked at."""
    squares = 1.5 * (compiled.inertia.sum() - 2 * compiled.inertia) / compiled.mass
    box = body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=compiled.ipos, quat=compiled.iquat)
    box.size, box.rgba = np.sqrt(squares.clip(min=_THINNEST**2)), _GREY
    box.contype = box.conaffinity = box.mass = 0
    box.meshname = ""
