"""Completes a scene as its keys say, with the base, the floor and the motors that it lacks."""

from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.scene import contact_rules, notices
from policyfuzz_services.robot.scene.joint_settings import (
    JointSettings,
    add_motors,
    base_joints,
    joint_actuators,
    moves,
)
from policyfuzz_services.robot.scene.packing import parse_scene
from policyfuzz_services.robot.scene.spec import Floor, SceneSpec
from policyfuzz_services.robot.scene.urdf import UNREAD_CONSTRAINTS, URDF_ROOT
from policyfuzz_services.robot.scene.urdf_masses import settle_masses
from policyfuzz_services.robot.scene.visuals import AbsentMeshes, hide_collision_shapes
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms.targets import joint_order

FLOOR = "floor"
_FLOOR_LOOK = "policyfuzz floor"
_KEYS = SceneSpec.model_fields.keys() - {"scene", "assets", "stored_scene", "timestep"}
_PER_JOINT_KEYS = ("armature", "torque_limit", "joint_damping", "joint_friction")
# The links around a hip, a wrist or a waist overlap by design. Links further apart, such as a hand
# and a thigh, overlap only in some poses, and could strike each other in others.
_JOINTS_OF_A_HIP = 3


@dataclass(frozen=True)
class SceneRequest:
    """All that a robot's keys say about its scene, in a form that a cache can look up."""

    keys: str
    """The JSON of a `SceneSpec`."""
    stands: bool
    """Whether the task needs a free base and a ground."""
    named_joints: frozenset[str]
    """The names and patterns of the joints that need a motor."""
    order: str
    """The JSON of the keys that order the policy's joints, if a list of numbers depends on it."""

    @classmethod
    def of(cls, robot: RobotSpec) -> Self:
        """Returns the request of a robot's keys."""
        patterns = [pattern for term in robot.actions for pattern in term.joints]
        lists = [value for key in _PER_JOINT_KEYS if isinstance(value := getattr(robot, key), list)]
        has_lists = any(len(numbers) > 1 for numbers in lists)
        return cls(
            keys=SceneSpec(**{key: getattr(robot, key) for key in _KEYS}).model_dump_json(),
            stands=robot.task_name != "manipulation",
            named_joints=frozenset([*(robot.joints or patterns), *robot.held_joints]),
            order=robot.model_dump_json(include={"joints", "actions"}) if has_lists else "{}",
        )


class Completion:
    """A scene's MuJoCo spec and model after completion, and what was added to it."""

    def __init__(self, text: bytes, files: dict[str, bytes], request: SceneRequest) -> None:
        """Reads the XML `text`, whose assets are `files`, and completes and compiles it."""
        self._keys = keys = SceneSpec.model_validate_json(request.keys)
        self._request, self._xml = request, parse_scene(text, "The scene")
        self._is_urdf = self._xml.tag == URDF_ROOT
        self.spec = spec = mujoco.MjSpec.from_string(text.decode(), include=files)
        spec.assets = files
        self.notices: list[Notice] = []
        self._added: list[str] = []
        self._absent = AbsentMeshes(spec, files)
        self.has_own_actuators = bool(spec.actuators)
        if self._is_urdf:
            self._prepare_urdf()
        if not request.stands:
            for body in spec.worldbody.bodies:
                # MuJoCo's shortcut for a lone free body would forbid moving its centre of mass.
                body.simple = body.simple and not base_joints(body)
        # Before compiling, since a robot's file may pair its feet with a floor that it lacks.
        self._add_floor()
        self.model = spec.compile()
        if not self._is_urdf and keys.base:
            self._change_base(keys.base)
        contact_rules.apply_contact_rules(spec, keys.contacts)
        if keys.self_collision is not None:
            contact_rules.set_self_collision(spec, _robot_root(spec), keys.self_collision)
        self.notices += self._absent.drop(self.model)
        self.bare_joints = self._complete_joints()
        """The joints that had no actuator, and were given a motor."""
        self.open_options = self._set_options()
        """The options that nobody has chosen, in a file that is not meant to run by itself."""
        if self._added or self._absent or self._is_urdf or keys != SceneSpec():
            self.model = spec.compile()
        if self._is_urdf:
            self._exclude_overlaps()
        if self._added:
            self.notices.append(notices.SCENE_COMPLETED(parts=self._added))

    def set_appearance(self, model: Any) -> None:
        """Chooses the geoms that pictures show, in the last model that the spec has compiled."""
        if self._is_urdf:
            hide_collision_shapes(model)
        self._absent.show_stand_ins(model)

    def _prepare_urdf(self) -> None:
        """Frees a URDF's base, and settles the masses that it leaves out."""
        is_free = self._request.stands and not _robot_root(self.spec).joints
        if base := self._keys.base or ("free" if is_free else None):
            self._change_base(base)
        self.notices += settle_masses(self.spec)
        for section in UNREAD_CONSTRAINTS:
            if self._xml.find(f"mujoco/{section}") is not None:
                self.notices.append(notices.URDF_CONSTRAINTS_UNREAD(section=section))
        colliding = {geom.meshname for geom in self.spec.geoms if geom.contype}
        for mesh in self.spec.meshes:
            if mesh.name not in colliding:
                # A visual may be an open surface, whose volume MuJoCo could not compute.
                mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL

    def _change_base(self, base: str) -> None:
        """Frees or fixes the robot's first body, and keeps the keyframes valid."""
        spec, root = self.spec, _robot_root(self.spec)
        if root is spec.worldbody:
            raise SetupError("The scene has no robot: none of its bodies has a joint.")
        carriers = base_joints(root)
        if (base == "free") == bool(carriers):
            return
        if base == "free" and root.joints:
            raise SetupError(
                f"robot.base is free, but the joint {root.joints[0].name!r:.60} joins the robot's "
                "first body to the world, so the robot has no base."
            )
        keyframes = self._keyframes_with_base(base) if spec.keys else []
        for key in spec.keys:
            key.qpos, key.qvel = [], []
        for joint in carriers:
            spec.delete(joint)
        if base == "free":
            root.add_freejoint(align=0)
            self._added.append(f"a free joint on {root.name or 'the base'}")
        for key, (qpos, qvel) in zip(spec.keys, keyframes, strict=True):
            key.qpos, key.qvel = qpos, qvel

    def _keyframes_with_base(self, base: str) -> list[tuple[Any, Any]]:
        """Returns each keyframe's `qpos` and `qvel` as they must be once the base has changed."""
        model, root = self.model, _robot_root(self.spec).id
        pose = np.concatenate([model.body_pos[root], model.body_quat[root]])
        added = (pose, np.zeros(6)) if base == "free" else ([], [])
        bodies_of_qpos = np.repeat(model.jnt_bodyid, np.diff([*model.jnt_qposadr, model.nq]))
        columns = [
            [np.concatenate([row[bodies < root], new, row[bodies > root]]) for row in rows]
            for rows, bodies, new in zip(
                (model.key_qpos, model.key_qvel),
                (bodies_of_qpos, model.dof_bodyid),
                added,
                strict=True,
            )
        ]
        return list(zip(*columns, strict=True))[: len(self.spec.keys)]

    def _add_floor(self) -> None:
        """Adds a floor if the keys ask for one, or if the robot has nothing to stand on."""
        spec, floor = self.spec, self._keys.floor
        own = contact_rules.colliding_geoms(spec, _robot_root(spec).find_all("geom"))
        others = set(contact_rules.colliding_geoms(spec, spec.geoms)) - set(own)
        ground = [geom for geom in others if not moves(geom.parent)]
        has_plane = any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in ground)
        if has_plane and floor not in (None, Floor()):
            raise SetupError(
                "The scene has a floor of its own, so it takes no robot.floor; change that floor "
                "with robot.contacts."
            )
        if floor is None and self._request.stands and not ground:
            floor = Floor()
        if not floor or has_plane:
            return
        plane = _add_plane(spec, floor.height)
        for geom in spec.geoms:
            plane.contype |= geom.conaffinity
            plane.conaffinity |= geom.contype
        if floor.friction is not None:
            # Of two geoms the larger friction counts, so the floor's alone would not do.
            for geom in (plane, *own):
                geom.friction[0] = floor.friction
        self._added.append("a floor")

    def _complete_joints(self) -> list[str]:
        """Adds motors, applies the keys over joints, and returns the joints that had no motor."""
        own = [motor.target for motor in joint_actuators(self.spec)]
        if bare := add_motors(self.spec, sorted(self._request.named_joints)):
            self._added.append(f"motors for {notices.first_few(bare)}")
        ordering = RobotSpec.model_validate_json(self._request.order)
        order = joint_order(ordering, [*own, *bare]) or own or bare
        self.notices += JointSettings(self.spec, order).apply(self._keys, bare)
        return bare

    def _set_options(self) -> frozenset[str]:
        """Sets the integrator and the solver, and returns the options that remain open."""
        option, integrator = self.spec.option, self._keys.integrator
        stated = {key for element in self._xml.iter("option") for key in element.attrib}
        if self._is_urdf and "integrator" not in stated:
            # A URDF is made for simulators whose drives are implicit, as this integrator's are.
            integrator = integrator or "implicitfast"
        if integrator:
            option.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{integrator.upper()}")
            stated.add("integrator")
        for key, value in self._keys.solver.model_dump().items():
            is_cone = key == "cone"
            setattr(
                option,
                key,
                getattr(mujoco.mjtCone, f"mjCONE_{value.upper()}") if is_cone else value,
            )
        return frozenset(() if self.has_own_actuators else {"timestep", "integrator"} - stated)

    def _exclude_overlaps(self) -> None:
        """Keeps the links of a URDF that overlap by design from colliding."""
        pairs = contact_rules.exclude_overlaps(self.spec, self.model)
        distant = [pair for pair, joints in pairs.items() if joints > _JOINTS_OF_A_HIP]
        if near := [pair for pair in pairs if pair not in distant]:
            self.notices.append(notices.OVERLAPS_EXCLUDED(pairs=notices.first_few(near)))
        if distant:
            self.notices.append(notices.DISTANT_LINKS_OVERLAP(pairs=notices.first_few(distant)))
        if self.spec.excludes:
            self.model = self.spec.compile()


def _robot_root(spec: Any) -> Any:
    """Returns the child of the world with the most actuated joints, and then the most joints."""
    actuated = {motor.target for motor in joint_actuators(spec)}

    def joint_counts(body: Any) -> tuple[int, int]:
        """Returns how many actuated joints, and how many in all, a body and its children have."""
        joints = body.find_all("joint")
        return sum(joint.name in actuated for joint in joints), len(joints)

    return max(spec.worldbody.bodies, key=joint_counts, default=spec.worldbody)


def _add_plane(spec: Any, height: float) -> Any:
    """Adds a level plane with squares that show movement."""
    spec.add_texture(
        name=_FLOOR_LOOK,
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=[0.3, 0.38, 0.46],
        rgb2=[0.22, 0.28, 0.36],
        width=64,
        height=64,
    )
    material = spec.add_material(name=_FLOOR_LOOK, texuniform=True, texrepeat=[2, 2])
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = _FLOOR_LOOK
    directional = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    spec.worldbody.add_light(type=directional, pos=[0, 0, 5], dir=[0, 0, -1], diffuse=[0.5] * 3)
    plane = spec.worldbody.add_geom(
        name=_FLOOR_LOOK if spec.geom(FLOOR) else FLOOR,
        type=mujoco.mjtGeom.mjGEOM_PLANE,
        size=[0, 0, 1],
        pos=[0, 0, height],
        material=_FLOOR_LOOK,
        rgba=[0.5, 0.5, 0.5, 1],
        group=0,
    )
    # The plane takes the scene's defaults, which may be meant for frictionless limbs.
    plane.condim = max(plane.condim, contact_rules.SLIDING_CONDIM)
    return plane
