"""Reads a LEAPP export, whose graphs take a robot's raw state and return its joints' targets."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import collapse_if_equal, observation_term
from policyfuzz_services.robot.importers.isaac_lab_commands import SPEED_RANGES, Commands
from policyfuzz_services.robot.importers.isaac_lab_config import TrainingConfig
from policyfuzz_services.robot.importers.leapp_export import (
    GAIN_KINDS,
    TARGET_KINDS,
    Export,
    Tensor,
    is_export,
)
from policyfuzz_services.robot.importers.term_names import scene_joints
from policyfuzz_services.robot.spec import SPEED_COMMANDS

_JOINT_TERMS = {"state/joint/position": "joint_angles", "state/joint/velocity": "joint_velocities"}
# The terms of the base, by a pattern for Isaac Lab's name of the quantity, and by LEAPP's kind.
_BASE_TERMS = {
    "linear_velocity": ("root_(link_|com_)?lin_vel_b", "state/body/linear_velocity"),
    "angular_velocity": ("root_(link_|com_)?ang_vel_b", "state/body/angular_velocity"),
    "gravity": ("projected_gravity_b", "state/vector3d"),
    "quaternion": ("root_(link_)?quat_w", "state/body/rotation"),
}
_USUAL_FREQUENCY, _PROBES = 50, 3


class Leapp(deployment_file.Deployment):
    """The YAML file of a LEAPP export. That file is also the agent."""

    FORMAT = "LEAPP's (`pipeline`)"

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        super().__init__(file, document)
        self._export, self._config = Export(self.file, document), TrainingConfig(self.file)
        self.named_files = {"agent": self.file}

    @staticmethod
    def recognises(document: dict[str, Any]) -> bool:
        return is_export(document)

    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        export = self._export
        joints = scene_joints(export.joints, scene.joints)
        kinds = [TARGET_KINDS[str(t.kind)] for t in export.targets.values() for _ in t.elements]
        commands = Commands(self._config.commands(), assumptions)
        groups = {
            export.input_name(key): self._terms(tensor, joints, scene, commands, assumptions)
            for key, tensor in export.inputs.items()
        }
        if not export.frequency:
            assumptions.guesses["decimation"] = (
                f"The policy is taken to act {_USUAL_FREQUENCY} times a second, since the export "
                "has no frequency."
            )
        steps = self._probe()
        self._config.note_learned_actuators(export.joints, assumptions)
        assumptions.scene_defaults = self._config.motor_keys(export.joints, joints)
        kp, kd = (self._gains(kind, steps, assumptions) for kind in GAIN_KINDS)
        step_seconds = 1 / (export.frequency or _USUAL_FREQUENCY)
        return {
            **deployment_file.timing_keys(step_seconds, scene.timestep),
            "joints": joints,
            "default_pose": self._default_pose(kinds, steps, assumptions),
            "kp": kp and collapse_if_equal(kp),
            # One number would leave out the joints whose targets are torques.
            "kd": kd if not kd or "torque" in kinds else collapse_if_equal(kd),
            "actions": deployment_file.action_terms(kinds, joints),
            "action_scale": 1,
            "command": commands.keys(follows_motion=False),
            "observation_groups": groups,
        }

    @staticmethod
    def _terms(
        tensor: Tensor, driven: list[str], scene: RobotInfo, commands: Commands, notes: Assumptions
    ) -> list[Any]:
        """Returns the observation terms that fill one input of the pipeline."""
        source, _, quantity = (tensor.isaaclab_connection or "").rpartition(":")
        kind, elements = tensor.kind or "", tensor.elements
        if kind in _JOINT_TERMS and elements:
            joints = scene_joints(elements, scene.joints)
            return [observation_term(_JOINT_TERMS[kind], joints=joints != driven and joints)]
        is_speed = kind == "command/body/velocity" and elements in ([], list(SPEED_RANGES))
        if is_speed or (source == "command" and quantity != "motion"):
            names = commands.names(tensor.name, quantity, tensor.size, is_speed)
            return [observation_term("command", names=names != list(SPEED_COMMANDS) and names)]
        for term, (pattern, usual_kind) in _BASE_TERMS.items():
            if quantity and not (source == "state:robot" and re.fullmatch(pattern, quantity)):
                continue
            if not quantity:
                if kind != usual_kind or (term == "gravity" and "grav" not in tensor.name):
                    continue
                notes.guesses[tensor.name] = (
                    f"The input {tensor.name} is taken for the term {term}, of the base and in its "
                    "frame. The export names neither the body nor the frame."
                )
            axes = "".join(element[-1:] for element in elements)
            if term != "quaternion" or axes == "wxyz":
                return [term]
            if axes == "xyzw":
                parts = ("quaternion[1:]", "quaternion[0]")
                return [{"expression": part, "name": "quaternion"} for part in parts]
        raise SetupError(
            f"policyfuzz cannot fill the input {tensor.name} ({quantity or kind or 'of no kind'}). "
            "It knows commands, joints' angles and velocities with their element_names, and the "
            "base's velocities, gravity and quaternion."
        )

    def _probe(self) -> list[Arrays]:
        """Returns all outputs of the pipeline in a first step, for each of a few small inputs."""
        import onnxruntime

        export, rng = self._export, np.random.default_rng(0)
        files = {name: export.graph_file(name) for name in export.nodes}
        steps = [export.initial_states() for _ in range(_PROBES)]
        results: list[Arrays] = [{} for _ in steps]
        # ONNX Runtime has no base class for its errors.
        try:
            for name, node in export.nodes.items():
                session = onnxruntime.InferenceSession(files[name])
                wanted = {value.name for value in session.get_inputs()}
                for states, outputs in zip(steps, results, strict=True):
                    feeds = {}
                    for tensor in node.inputs:
                        key, drawn = f"{name}/{tensor.name}", rng.normal(0, 0.1, tensor.shape)
                        value = outputs[export.links[key]] if key in export.links else drawn
                        feeds[tensor.name] = states.get(key, value).astype(tensor.dtype)
                    names = [tensor.name for tensor in node.outputs]
                    values = session.run(names, {key: feeds[key] for key in wanted})
                    outputs |= {f"{name}/{n}": v for n, v in zip(names, values, strict=True)}
        except Exception as error:
            raise SetupError(f"its graphs do not run ({describe(error):.200}).") from error
        return results

    def _gains(
        self, kind: str, steps: list[Arrays], assumptions: Assumptions
    ) -> list[float] | None:
        """Returns `kp` or `kd` for each of the policy's joints; None if the export has none."""
        gains: dict[str, float] = {}
        for key, tensor in self._export.outputs.items():
            if tensor.kind == kind:
                if any((step[key] != steps[0][key]).any() for step in steps):
                    raise SetupError(f"the policy varies its gains, {key}, which is not supported.")
                gains |= zip(tensor.elements, steps[0][key].ravel().tolist(), strict=True)
        if gains.keys() >= set(self._export.joints):
            return [deployment_file.from_float32(gains[joint]) for joint in self._export.joints]
        assumptions.guesses[kind] = f"The export has no {kind}, so the scene's is used."
        return None

    def _default_pose(
        self, kinds: list[str], steps: list[Arrays], assumptions: Assumptions
    ) -> list[float]:
        """Returns the pose that the robot starts in, which the export has only in its graphs."""
        export = self._export
        configured = list(map(self._config.default_angle, export.joints))
        if None not in configured:
            return [angle or 0.0 for angle in configured]
        fed_back = [key for key in dict.fromkeys(export.feedback.values()) if "last_action" in key]
        targets, actions = (
            np.array(
                [np.hstack([step[key].ravel() for key in keys] or [np.zeros(1)]) for step in steps],
                np.float64,
            )
            for keys in (export.targets, fed_back)
        )
        pose = None
        if actions.shape == targets.shape:
            # The targets are usually the default pose plus a multiple of the raw action.
            lines = [np.polyfit(*pair, 1) for pair in zip(actions.T, targets.T, strict=True)]
            scales, offsets = np.transpose(lines)
            if np.allclose(offsets + scales * actions, targets, atol=1e-4):
                pose = offsets
        if pose is None:
            pose = targets[0]
            assumptions.guesses["default_pose"] = (
                "default_pose is only a placeholder, since the export does not show it. Give the "
                "pose in which the robot starts."
            )
        return list(np.where(np.equal(kinds, "position"), pose.round(4) + 0.0, 0).tolist())
