"""Compiles a packed scene, with the actuators, terrain and sensors that a campaign adds to it."""

import functools
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.physics.mujoco_contacts import can_collide, is_ground
from policyfuzz_services.robot.scene import terrain
from policyfuzz_services.robot.scene.contacts import add_counters
from policyfuzz_services.robot.scene.packing import MAIN_FILE, unpack_scene

CONTACT_SENSOR = "policyfuzz contact"
_CONTACT_FIELDS = (mujoco.mjtConDataField.mjCONDATA_FOUND, mujoco.mjtConDataField.mjCONDATA_POS)
_STRONGEST_CONTACT = 2


@dataclass(frozen=True)
class Scene:
    """A compiled scene, and what was added to it. It is cached, so nobody may change its model."""

    model: Any
    added_actuators: int
    """How many actuators were added because the file has none."""
    feet: list[int]
    """The bodies that have a contact sensor, in the order of the last sensors."""
    own_mocaps: int
    """How many of the mocap bodies are those of the file."""
    has_terrain: bool
    has_slope: bool


# The preflight tries many set-ups on one scene, and large meshes take seconds.
@functools.lru_cache(maxsize=4)
def compile_scene(
    packed: bytes,
    with_terrain: bool,
    with_contacts: bool,
    counters: int = 0,
    with_slope: bool = False,
) -> Scene:
    """Compiles a packed scene, adding terrain, foot sensors, counters or a slope on request."""
    files = unpack_scene(packed)
    try:
        spec = mujoco.MjSpec.from_string(files.pop(MAIN_FILE).decode(), include=files)
        spec.assets = files
        plain = spec.compile()
        # Now, since any change makes the spec forget the ids.
        bodies = {body.id: body for body in spec.bodies}
        geoms = {geom.id: geom for geom in spec.geoms}
        added = _add_actuators(spec, plain)
        if with_slope:
            terrain.add_level_body(spec, plain)
        if with_terrain:
            terrain.add_tiles(spec, plain, geoms)
        add_counters(spec, counters)
        feet = _add_contact_sensors(spec, plain, bodies) if with_contacts else []
        is_changed = added or with_terrain or with_slope or feet or counters
        model = spec.compile() if is_changed else plain
        if with_slope:
            terrain.refer_to_level_body(model)
        return Scene(model, added, feet, plain.nmocap, with_terrain, with_slope)
    except ValueError as error:
        problem = " ".join(str(error).removeprefix("Error: ").split())
        raise SetupError(f"MuJoCo cannot compile the scene: {problem:.400}.") from error


def _add_actuators(spec: Any, model: Any) -> int:
    """Adds a motor to every joint if the scene has no actuators, and returns their number.

    A scene made from URDF has none.
    """
    if model.nu:
        return 0
    joints = [joint for joint in spec.joints if joint.name and int(joint.type) >= 2]
    for joint in joints:
        spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    return len(joints)


def _add_contact_sensors(spec: Any, model: Any, by_id: dict[int, Any]) -> list[int]:
    """Adds a contact sensor to each outermost body that collides, and returns those bodies' ids."""
    bodies = set(model.geom_bodyid[can_collide(model) & ~is_ground(model)].tolist())
    inner = set()
    for body in bodies:
        parent = body
        while parent := int(model.body_parentid[parent]):
            inner.add(parent)
    feet = sorted(bodies - inner)
    fields = np.sum([1 << field.value for field in _CONTACT_FIELDS])
    for foot in feet:
        body = by_id[foot]
        body.name = body.name or f"policyfuzz foot {foot}"
        spec.add_sensor(
            name=f"{CONTACT_SENSOR} {foot}",
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=mujoco.mjtObj.mjOBJ_BODY,
            objname=body.name,
            intprm=[fields, _STRONGEST_CONTACT, 1],
        )
    return feet
