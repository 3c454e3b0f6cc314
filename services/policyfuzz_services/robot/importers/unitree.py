"""Reads the `deploy.yaml` of Unitree's controller, for a policy from Isaac Lab or mjlab."""

from pathlib import Path
from typing import Any

from pydantic import Field

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.model import Positive
from policyfuzz_services.robot.importers import deployment_file, isaac_lab_observations
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import DeploymentSection, broadcast
from policyfuzz_services.robot.importers.isaac_lab_actions import Actions, note_held_joints
from policyfuzz_services.robot.importers.isaac_lab_commands import Commands
from policyfuzz_services.robot.importers.isaac_lab_config import TrainingConfig
from policyfuzz_services.robot.importers.isaac_lab_joints import Articulation
from policyfuzz_services.robot.importers.unitree_repository import Repository
from policyfuzz_services.robot.values import GainList, Numbers


class _Keys(DeploymentSection):
    """The keys of a `deploy.yaml`."""

    joint_ids_map: deployment_file.Motors
    """The number of each joint's motor, with the joints in the order of training."""
    step_dt: Positive
    stiffness: GainList
    damping: GainList
    default_joint_pos: Numbers
    commands: dict[str, Any] | None = None
    actions: dict[str, Any] = Field(min_length=1)
    observations: dict[str, Any] = Field(min_length=1)


class UnitreeDeployment(deployment_file.Deployment):
    """A `deploy.yaml` of unitree_rl_lab or unitree_rl_mjlab, for walking or for a motion."""

    FORMAT = "Unitree's deploy.yaml (`joint_ids_map`)"

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        super().__init__(file, document)
        self._keys, self._config = _Keys.read(document), TrainingConfig(self.file)
        self._repository = Repository(self.file, self._config)
        exported = self.file.parent.parent / "exported/policy.onnx"
        self.named_files = {"scene": self._repository.scene, "agent": exported}

    @staticmethod
    def recognises(document: dict[str, Any]) -> bool:
        return "joint_ids_map" in document

    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        keys, motors = self._keys, self._keys.joint_ids_map
        joints = self._repository.joints_of_motors(motors, scene, self.has_own_scene, assumptions)
        names = [joints[motor] for motor in motors]
        kp, kd = (self._gains_by_motor(key, assumptions) for key in ("stiffness", "damping"))
        pose = broadcast(keys.default_joint_pos, len(motors), "default_joint_pos", "joints")
        robot = Articulation(names, pose, [kp[m] for m in motors], [kd[m] for m in motors])
        assumptions.scene_defaults = self._config.motor_keys(names, names)
        if armatures := deployment_file.implied_armatures(robot.kp, robot.kd):
            assumptions.scene_defaults.setdefault(
                "armature", dict(zip(names, armatures, strict=True))
            )
        actions = Actions(keys.actions, robot, assumptions)
        listed = [name for term in keys.actions.values() for name in term.get("joint_names") or ()]
        if listed == names:
            assumptions.guesses.pop("joints", None)
        held = actions.robot_keys["held_joints"] | {
            name: deployment_file.held_joint_keys(kp[motor], kd[motor], 0)
            for motor, name in joints.items()
            if name not in names and motor in kp and motor in kd
        }
        note_held_joints(held, assumptions)
        commands = Commands(keys.commands or {}, assumptions)
        context = isaac_lab_observations.TaskContext(
            robot, actions, commands, self._config, assumptions, self._repository.phase_stops
        )
        observation = isaac_lab_observations.observation_keys(keys.observations, context)
        motion, follows_motion = {}, isaac_lab_observations.follows_motion(observation)
        if follows_motion:
            in_motor_order = [joints[motor] for motor in sorted(motors)]
            motion = self._repository.motion_keys(names, in_motor_order, assumptions)
        # The scene of the G1 with 23 joints has stand-ins, far from the robot, for the other six.
        has_stand_ins = self.has_own_scene and self._repository.is_small_g1
        return {
            **deployment_file.timing_keys(keys.step_dt, scene.timestep),
            **actions.robot_keys,
            "held_joints": held,
            "other_joints": {"kp": 0, "kd": 0} if has_stand_ins else None,
            "command": commands.keys(follows_motion),
            "task": "tracking" if follows_motion and not motion else None,
            "motion": motion,
            **observation,
        }

    def _gains_by_motor(self, key: str, assumptions: Assumptions) -> dict[int, float]:
        """Returns each motor's stiffness or damping, which the file lists in the motors' order."""
        motors, gains = self._keys.joint_ids_map, getattr(self._keys, key)
        if len(gains) > max(motors):
            return dict(enumerate(gains))
        gains = broadcast(gains, len(motors), key, "motors in joint_ids_map")
        by_motor = dict(zip(sorted(motors), gains, strict=True))
        if by_motor != dict(zip(motors, gains, strict=True)):
            assumptions.guesses["kp" if key == "stiffness" else "kd"] = (
                f"{key} has no entry for the motors that joint_ids_map skips. It is read in the "
                "order of the remaining motors, and not in the policy's order."
            )
        return by_motor
