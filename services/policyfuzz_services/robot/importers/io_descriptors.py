"""Reads the IO descriptors that Isaac Lab exports for an environment."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Positive, Whole
from policyfuzz_services.robot.importers import deployment_file, isaac_lab_observations
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import (
    DeploymentSection,
    broadcast,
    from_float32,
)
from policyfuzz_services.robot.importers.isaac_lab_actions import Actions, note_held_joints
from policyfuzz_services.robot.importers.isaac_lab_commands import Commands
from policyfuzz_services.robot.importers.isaac_lab_config import TrainingConfig
from policyfuzz_services.robot.importers.isaac_lab_joints import Articulation
from policyfuzz_services.robot.importers.term_names import scene_joints
from policyfuzz_services.robot.values import GainList, Numbers

_GROUP = "policy"
# The settings of a term that its descriptor leaves out.
_UNDESCRIBED = ("command_name", "action_name")


class _Action(DeploymentSection):
    """The descriptor of an action term."""

    IRRELEVANT = ("action_type", "dtype", "extras", "mdp_type", "name", "shape")

    full_path: str
    joint_names: list[str] = Field(min_length=1)
    scale: Any = None
    offset: Numbers = Field(default_factory=lambda: [0.0])
    clip: Any = None


class _Observation(DeploymentSection):
    """The descriptor of an observation term."""

    # The offsets repeat the articulation's defaults.
    IRRELEVANT = (
        *("dtype", "mdp_type", "observation_type", "joint_pos_offsets", "joint_vel_offsets"),
        "body_names",
    )

    name: str
    full_path: str
    shape: list[Whole] = Field(min_length=1, max_length=1)
    joint_names: list[str] | None = None
    overloads: dict[str, Any] = Field(default_factory=dict)
    extras: dict[str, Any] = Field(default_factory=dict)


class _Articulation(DeploymentSection):
    """The joints of one articulation, with their defaults."""

    # The scene has the robot's limits and friction.
    IRRELEVANT = ("default_joint_pos_limits", "default_joint_friction")

    joint_names: list[str] = Field(min_length=1)
    default_joint_pos: Numbers
    default_joint_vel: Numbers = Field(default_factory=list)
    default_joint_stiffness: GainList
    default_joint_damping: GainList
    default_joint_armature: GainList = Field(default_factory=list)


class _Timing(DeploymentSection):
    """The section `scene`."""

    # The scene may need shorter physics steps than training's simulator did.
    IRRELEVANT = ("decimation",)

    dt: Positive
    physics_dt: Positive


class _Keys(DeploymentSection):
    """The sections of a file of IO descriptors."""

    actions: list[Any] = Field(min_length=1)
    observations: dict[str, list[_Observation]]
    articulations: dict[str, Any] = Field(min_length=1)
    scene: _Timing


class IoDescriptors(deployment_file.Deployment):
    """A file `IO_descriptors.yaml`, with the `params/env.yaml` of its run if that is there."""

    FORMAT = "Isaac Lab's IO descriptors (`articulations`)"

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        super().__init__(file, document)
        self._keys, self._config = _Keys.read(document), TrainingConfig(self.file)
        articulations = self._keys.articulations
        name = "robot" if "robot" in articulations else next(iter(articulations))
        self._joints = _Articulation.read(articulations[name], f"articulations.{name}")
        if any(self._joints.default_joint_vel):
            raise deployment_file.unknown_keys_error([f"articulations.{name}.default_joint_vel"])
        self.named_files = {"agent": self.file.parent.parent / "exported/policy.onnx"}

    @staticmethod
    def recognises(document: dict[str, Any]) -> bool:
        return "articulations" in document

    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        trained, timing = self._joints.joint_names, self._keys.scene
        pose = broadcast(
            self._joints.default_joint_pos, len(trained), "default_joint_pos", "joints"
        )
        robot = Articulation(
            scene_joints(trained, scene.joints),
            list(map(from_float32, pose)),
            self._gains("stiffness"),
            self._gains("damping"),
        )
        actions = Actions(self._action_terms(), robot, assumptions)
        keys = actions.robot_keys
        if not (keys["actions"] or any(robot.kp)):
            raise SetupError(
                "default_joint_stiffness is 0, as Isaac Lab writes it for explicit actuators, and "
                "no params/env.yaml of the run has the gains. Write them into "
                "default_joint_stiffness and default_joint_damping, in a copy of the file."
            )
        self._config.note_learned_actuators(trained, assumptions)
        assumptions.scene_defaults = self._config.motor_keys(trained, robot.names)
        if any(armatures := self._joints.default_joint_armature):
            armatures = broadcast(armatures, len(trained), "default_joint_armature", "joints")
            by_joint = zip(robot.names, map(from_float32, armatures), strict=True)
            assumptions.scene_defaults["armature"] = dict(by_joint)
        held = {name: hold for name, hold in keys["held_joints"].items() if name in scene.joints}
        note_held_joints(held, assumptions)
        commands = Commands(self._config.commands(), assumptions)
        context = isaac_lab_observations.TaskContext(
            robot, actions, commands, self._config, assumptions
        )
        terms = self._observation_terms(assumptions)
        observation = isaac_lab_observations.observation_keys(terms, context)
        follows_motion = isaac_lab_observations.follows_motion(observation)
        return {
            **deployment_file.timing_keys(timing.dt, min(scene.timestep, timing.physics_dt)),
            **keys,
            "held_joints": held,
            "command": commands.keys(follows_motion),
            "task": "tracking" if follows_motion else None,
            "motion": self._config.motion_keys() | {"joints": robot.names}
            if follows_motion
            else {},
            **observation,
        }

    def _gains(self, key: str) -> list[float]:
        """Returns each joint's `stiffness` or `damping`.

        Training's settings come first: the descriptors have 0 for an explicit actuator, and may
        have one environment's randomised gains.
        """
        joints, name = self._joints.joint_names, f"default_joint_{key}"
        described = broadcast(getattr(self._joints, name), len(joints), name, "joints")
        configured = (self._config.actuator_number(joint, key) for joint in joints)
        pairs = zip(configured, described, strict=True)
        return [from_float32(fallback if gain is None else gain) for gain, fallback in pairs]

    def _joint_ids(self, names: list[str], place: str) -> list[int]:
        """Returns the indices of named joints in the articulation."""
        if unknown := [name for name in names if name not in self._joints.joint_names]:
            raise SetupError(f"{place} has the joint {unknown[0]!r:.60}, which the robot lacks.")
        return list(map(self._joints.joint_names.index, names))

    def _action_terms(self) -> dict[str, Any]:
        """Returns the action terms by name, in the form that a `deploy.yaml` has."""
        described, names = self._keys.actions, list(self._config.section("actions"))
        if len(names) > len(described):
            raise SetupError(f"it does not describe all of training's actions: {', '.join(names)}.")
        terms = {}
        for index, keys in enumerate(described):
            name = names[index] if len(names) == len(described) else str(index)
            if isinstance(keys, dict) and keys.get("action_type") not in (None, "JointAction"):
                raise SetupError(f"actions.{name} is a {keys.get('full_path')}, not a JointAction.")
            action = _Action.read(keys, f"actions.{name}")
            terms[name] = {
                "class_type": action.full_path,
                "joint_ids": self._joint_ids(action.joint_names, f"actions.{name}"),
                "scale": action.scale,
                "offset": list(map(from_float32, action.offset)),
                "use_default_offset": False,
                "clip": action.clip,
            }
        return terms

    def _observation_terms(self, assumptions: Assumptions) -> dict[str, Any]:
        """Returns the policy's terms by name, in the form that a `deploy.yaml` has.

        Isaac Lab leaves out each term that has no descriptor, such as the height scan, so those
        come from training's settings.
        """
        if not (described := list(self._keys.observations.get(_GROUP, ()))):
            raise SetupError(f"observations has no terms in the group {_GROUP}.")
        terms: dict[str, Any] = {}
        group = self._config.get("observations", _GROUP)
        for name, configured in self._config.section("observations", _GROUP).items():
            function = re.split("[.:]", str(configured.get("func")))[-1]
            if described and described[0].name == function:
                settings = configured.get("params") or {}
                named = {key: settings[key] for key in _UNDESCRIBED if key in settings}
                terms[name] = self._described_term(described.pop(0), named)
            elif group.get("history_length") is None:
                terms[name] = configured
            else:
                stacking = ("history_length", "flatten_history_dim")
                terms[name] = configured | {key: group.get(key, True) for key in stacking}
        if terms and described:
            raise SetupError(
                f"it has the term {described[0].name} where the run's params/env.yaml has none, so "
                "they are of different tasks; move one of them away."
            )
        for descriptor in described:
            name = (
                descriptor.name
                if descriptor.name not in terms
                else f"{descriptor.name}_{len(terms)}"
            )
            terms[name] = self._described_term(descriptor, {})
        if not group:
            assumptions.remarks.append(
                "Isaac Lab describes no height scan and no term of your own. If the policy takes "
                "more values than these, add such terms, or put the run's params/ beside the "
                "descriptors' folder and run init again."
            )
        # Histories that are not flattened are joined step by step.
        is_unflattened = [term.get("flatten_history_dim") is False for term in terms.values()]
        if all(is_unflattened):
            flattened = {name: term | {"flatten_history_dim": True} for name, term in terms.items()}
            return flattened | {"use_gym_history": True}
        return terms

    def _described_term(self, descriptor: _Observation, parameters: dict[str, Any]) -> Any:
        """Returns the keys of the term that a descriptor stands for."""
        if descriptor.joint_names:
            ids = self._joint_ids(descriptor.joint_names, f"observations.{descriptor.name}")
            parameters = parameters | {"asset_cfg": {"joint_ids": ids}}
        return descriptor.overloads | {
            "func": descriptor.full_path,
            "params": parameters,
            "size": descriptor.shape[0],
            "modifiers": descriptor.extras.get("modifiers") or None,
        }
