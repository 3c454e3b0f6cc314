"""Compiles a packed scene, completed, and with the terrain and sensors that a campaign adds."""

import functools
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.physics.mujoco_contacts import can_collide, is_ground
from policyfuzz_services.robot.scene import terrain
from policyfuzz_services.robot.scene.completion import Completion, SceneRequest
from policyfuzz_services.robot.scene.contacts import add_counters
from policyfuzz_services.robot.scene.lag_states import add_lag_states, free_lag_states
from policyfuzz_services.robot.scene.packing import MAIN_FILE, unpack_scene
from policyfuzz_services.robot.spec import RobotSpec

CONTACT_SENSOR = "policyfuzz contact"
_CONTACT_FIELDS = (mujoco.mjtConDataField.mjCONDATA_FOUND, mujoco.mjtConDataField.mjCONDATA_POS)
_STRONGEST_CONTACT, _NET_FORCE = 2, 3
FORCE_SENSOR = "policyfuzz force"


@dataclass(frozen=True)
class Scene:
    """A compiled scene, and what was added to it. It is cached, so nobody may change its model."""

    model: Any
    bare_joints: list[str]
    """The joints that have no actuator in the file, and were given the last motors."""
    added_actuators: int
    """How many motors were added beside actuators of the file. Only a name selects those."""
    open_options: frozenset[str]
    """The options, of `timestep` and `integrator`, that a scene with no actuators has not set."""
    notices: list[Notice]
    feet: list[int]
    """The bodies that have a contact sensor, in the order of the last sensors."""
    own_mocaps: int
    """How many of the mocap bodies are those of the file."""
    has_terrain: bool
    has_slope: bool
    lag_slots: Array | None = None
    """Each actuator's free place in `act`, if asked for. None for a model compiled elsewhere."""


def compile_scene(
    packed: bytes,
    robot: RobotSpec,
    with_terrain: bool = False,
    with_contacts: bool = False,
    counters: int = 0,
    with_slope: bool = False,
    with_forces: bool = False,
    with_lag: bool = False,
) -> Scene:
    """Compiles a packed scene as a robot's keys complete it.

    Terrain, foot sensors, contact counters, a slope, force sensors and the state of lagging
    motors are added on request.
    """
    return _compile(
        packed,
        SceneRequest.of(robot),
        with_terrain,
        with_contacts,
        counters,
        with_slope,
        with_forces,
        with_lag,
    )


# The preflight tries many set-ups on one scene, and large meshes take seconds.
@functools.lru_cache(maxsize=4)
def _compile(
    packed: bytes,
    request: SceneRequest,
    with_terrain: bool,
    with_contacts: bool,
    counters: int,
    with_slope: bool,
    with_forces: bool,
    with_lag: bool,
) -> Scene:
    """Does the work of `compile_scene`, once for each combination of its arguments."""
    files = unpack_scene(packed)
    try:
        completion = Completion(files.pop(MAIN_FILE), files, request)
        spec, plain = completion.spec, completion.model
        # Now, since any change makes the spec forget the ids.
        bodies = {body.id: body for body in spec.bodies}
        geoms = {geom.id: geom for geom in spec.geoms}
        if with_slope:
            terrain.add_level_body(spec, plain)
        if with_terrain:
            terrain.add_tiles(spec, plain, geoms)
        if with_forces:
            _add_force_sensors(spec, plain, bodies)
        if with_lag:
            add_lag_states(spec, plain)
        add_counters(spec, counters)
        feet = _add_contact_sensors(spec, plain, bodies) if with_contacts else []
        is_changed = with_terrain or with_slope or feet or counters or with_forces or with_lag
        model = spec.compile() if is_changed else plain
        if with_slope:
            terrain.refer_to_level_body(model)
        completion.set_appearance(model)
        return Scene(
            model=model,
            bare_joints=completion.bare_joints,
            added_actuators=len(completion.bare_joints) if completion.has_own_actuators else 0,
            open_options=completion.open_options,
            notices=completion.notices,
            feet=feet,
            own_mocaps=plain.nmocap,
            has_terrain=with_terrain,
            has_slope=with_slope,
            lag_slots=free_lag_states(model, plain) if with_lag else np.empty(0, int),
        )
    except ValueError as error:
        problem = " ".join(str(error).removeprefix("Error: ").split())
        raise SetupError(f"MuJoCo cannot compile the scene: {problem:.400}.") from error


def _add_force_sensors(spec: Any, model: Any, by_id: dict[int, Any]) -> None:
    """Adds a sensor of the net contact force to each moving body that collides."""
    for body in np.unique(model.geom_bodyid[can_collide(model) & ~is_ground(model)]).tolist():
        by_id[body].name = by_id[body].name or f"policyfuzz body {body}"
        spec.add_sensor(
            name=f"{FORCE_SENSOR} {body}",
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=mujoco.mjtObj.mjOBJ_BODY,
            objname=by_id[body].name,
            intprm=[1 << mujoco.mjtConDataField.mjCONDATA_FORCE.value, _NET_FORCE, 1],
        )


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
