"""Reads a policy's `config.yaml` of rl_sar, with the robot's `base.yaml`."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Positive, Real, Whole
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import (
    DeploymentSection,
    Motors,
    broadcast,
    collapse_if_equal,
    observation_term,
)
from policyfuzz_services.robot.importers.term_names import MOTION_COMMAND, scene_joints
from policyfuzz_services.robot.terms.spec import MAX_HISTORY
from policyfuzz_services.robot.values import GainList, Numbers
from policyfuzz_services.runtime.yaml_files import read_yaml

# The terms that each of rl_sar's names stands for, and the key of their scale.
_TERMS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "lin_vel": (("linear_velocity",), "lin_vel_scale"),
    **dict.fromkeys(
        ("ang_vel", "ang_vel_body", "ang_vel_world"), (("angular_velocity",), "ang_vel_scale")
    ),
    "gravity_vec": (("gravity",), None),
    "commands": (("command",), "commands_scale"),
    "dof_pos": (("joint_positions",), "dof_pos_scale"),
    "dof_vel": (("joint_velocities",), "dof_vel_scale"),
    "actions": (("last_action",), None),
    "whole_body_tracking/motion_command": (MOTION_COMMAND, None),
    "whole_body_tracking/motion_anchor_ori_b": (("motion_anchor_orientation",), None),
    **dict.fromkeys(("RoboMimic_Deploy/phase", "g1_mimic_phase"), (("motion_phase",), None)),
}
# The periods of the sines and cosines in each clock, in seconds.
_PERIODS = {"g1_phase": (0.8,), "phase": (4, 8, 16)}
_STAND_IN_DURATION = 10
_Limit = Annotated[float, Field(gt=0)]


class _Robot(DeploymentSection):
    """The keys of a `base.yaml`, each of which a `config.yaml` may replace."""

    # In earlier versions, these lead from the joints that a file names to the hardware's motors.
    IRRELEVANT: ClassVar[tuple[str, ...]] = ("command_mapping", "state_mapping")

    dt: Positive | None = None
    decimation: Count | None = None
    num_of_dofs: Count
    default_dof_pos: Numbers
    fixed_kp: GainList = Field(default_factory=list)
    fixed_kd: GainList = Field(default_factory=list)
    torque_limits: GainList = Field(default_factory=list)
    """The controller sends only targets and gains, so a scene's own limits come first."""
    wheel_indices: list[Whole] = Field(default_factory=list)
    joint_names: list[str] = Field(default_factory=list)
    joint_controller_names: list[str] = Field(default_factory=list)
    joint_mapping: Motors | None = None
    """The number of each joint's motor, with the joints in the order of the other lists."""

    @property
    def motors(self) -> list[int]:
        """The place of each joint in the lists of names."""
        motors = self.joint_mapping or list(range(self.num_of_dofs))
        if len(motors) != self.num_of_dofs:
            raise SetupError(f"joint_mapping should have {self.num_of_dofs} entries (num_of_dofs).")
        return motors

    def per_joint(self, key: str) -> list[float]:
        """Returns the list under `key` with one number for each joint."""
        return broadcast(getattr(self, key), self.num_of_dofs, key, "joints (num_of_dofs)")

    def joints_of_motors(self, scene: RobotInfo) -> dict[int, str]:
        """Returns the scene's joint for each motor that the file names, if the scene has it."""
        controllers = [name.removesuffix("_controller") for name in self.joint_controller_names]
        names = scene_joints(self.joint_names or controllers, scene.joints)
        return {motor: name for motor, name in enumerate(names) if name in scene.joints}


class _Keys(_Robot):
    """The keys of a `config.yaml`."""

    # The terms decide the size, which is compared with the policy's input.
    IRRELEVANT: ClassVar[tuple[str, ...]] = (*_Robot.IRRELEVANT, "num_observations")

    model_name: str
    observations: list[str] = Field(min_length=1)
    observations_history: list[Annotated[Whole, Field(le=MAX_HISTORY)]] = Field(
        default_factory=list
    )
    observations_history_priority: Literal["time", "term"] = "time"
    clip_obs: _Limit | None = None
    clip_actions_lower: Numbers | None = None
    clip_actions_upper: Numbers | None = None
    rl_kp: GainList
    rl_kd: GainList
    action_scale: Numbers
    lin_vel_scale: Numbers = Field(default_factory=lambda: [1.0])
    ang_vel_scale: Numbers
    dof_pos_scale: Numbers
    dof_vel_scale: Numbers
    commands_scale: Numbers = Field(default_factory=lambda: [1.0])
    motion_file: str | None = None
    waist_joint_indices: list[Whole] = Field(default_factory=list)
    # Only earlier versions have the following keys.
    framework: Literal["isaacgym", "isaacsim"] | None = None
    rows: Count | None = None
    cols: Count | None = None
    action_scale_wheel: Real | None = None
    hip_scale_reduction: Real = 1.0
    hip_scale_reduction_indices: list[Whole] = Field(default_factory=list)


class RlSar(deployment_file.Deployment):
    """A `config.yaml` of rl_sar, whose one key is the policy's folder, such as `go2/himloco`."""

    FORMAT = "rl_sar's config.yaml (`rl_kp`)"

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        super().__init__(file, document)
        if len(document) > 1:
            raise SetupError("it has several policies; keep one of them in a copy of the file.")
        ((place, values),) = document.items()
        robot, _, self._policy = str(place).partition("/")
        bases = (folder / "base.yaml" for folder in self.file.parents[: 1 + str(place).count("/")])
        base = next((read_yaml(path).get(robot) for path in bases if path.is_file()), None)
        self._base = _Robot.read(base, f"base.yaml's {robot}") if base else None
        self._keys = keys = _Keys.read((base or {}) | values, str(place))
        if "joint_mapping" not in values and {"state_mapping", "command_mapping"} & values.keys():
            # A file of that age names its joints itself, in the policy's order.
            self._keys = keys.replace(joint_mapping=None)
        self.named_files = {
            "agent": self.file.parent / keys.model_name,
            "scene": f"src/rl_sar_zoo/{robot}_description/mjcf/scene.xml",
        }

    @staticmethod
    def recognises(document: dict[str, Any]) -> bool:
        return any(isinstance(keys, dict) and "rl_kp" in keys for keys in document.values())

    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        keys, count = self._keys, self._keys.num_of_dofs
        if not (keys.dt and keys.decimation):
            raise SetupError(
                "it has no dt and decimation; put the robot's base.yaml in a folder above."
            )
        for key in ("wheel_indices", "hip_scale_reduction_indices"):
            if max(getattr(keys, key), default=0) >= count:
                raise SetupError(f"{key} should count from 0 to {count - 1}.")
        order, by_motor = self._policy_order(), self._joints_of_motors(scene, assumptions)
        joints = [by_motor[keys.motors[index]] for index in order]
        pose, kp, kd, scale = (
            np.take(keys.per_joint(key), order)
            for key in ("default_dof_pos", "rl_kp", "rl_kd", "action_scale")
        )
        if keys.torque_limits and all(keys.torque_limits):
            limits = np.take(keys.per_joint("torque_limits"), order).tolist()
            assumptions.scene_defaults["torque_limit"] = dict(zip(joints, limits, strict=True))
        is_wheel = np.isin(range(count), keys.wheel_indices)
        if keys.action_scale_wheel is not None:
            scale[is_wheel] = keys.action_scale_wheel
        reduction = np.ones(count)
        reduction[keys.hip_scale_reduction_indices] = keys.hip_scale_reduction
        scale = scale * reduction
        if (reduction != 1).any():
            assumptions.guesses["last_action"] = (
                "The policy sees its last action after hip_scale_reduction, as in most versions of "
                "rl_sar. If it was trained on the action before that, delete that term's scale."
            )
        clips, last_action = self._action_clips(
            order, np.where(is_wheel, 0, pose), scale, reduction
        )
        step, wheels = keys.dt * keys.decimation, [joints[index] for index in keys.wheel_indices]
        terms = [
            last_action if name == "actions" else term
            for name in keys.observations
            for term in self._terms(name, step, wheels, assumptions)
        ]
        shows_command = "commands" in keys.observations
        return {
            **deployment_file.timing_keys(step, min(keys.dt, scene.timestep)),
            "joints": joints,
            "default_pose": pose.tolist(),
            "kp": collapse_if_equal(kp.tolist()),
            "kd": collapse_if_equal(kd.tolist()),
            "held_joints": self._held_joints(joints, scene),
            "actions": deployment_file.action_terms(
                ["speed" if wheel else "position" for wheel in is_wheel], joints
            ),
            "action_scale": collapse_if_equal(scale.tolist()),
            **clips,
            "command": deployment_file.command_keys(None, assumptions) if shows_command else None,
            "motion": self._motion(by_motor, step, assumptions),
            **self._stacked(terms, assumptions),
            "clip": keys.clip_obs if keys.clip_obs and np.isfinite(keys.clip_obs) else None,
        }

    def _policy_order(self) -> list[int]:
        """Returns the place in the file's lists of each of the policy's joints."""
        keys, order = self._keys, np.arange(self._keys.num_of_dofs)
        if keys.framework == "isaacsim" and keys.rows and keys.cols:
            # Those versions list the joints leg by leg, and Isaac Sim orders them by depth.
            if keys.rows * keys.cols != len(order):
                raise SetupError("rows times cols should be num_of_dofs.")
            order = order.reshape(keys.rows, keys.cols).T.ravel()
        return list(order.tolist())

    def _joints_of_motors(self, scene: RobotInfo, assumptions: Assumptions) -> dict[int, str]:
        """Returns each motor's joint: by name, or else in the order of the scene's actuators."""
        motors, named = self._keys.motors, self._keys.joints_of_motors(scene)
        # rl_sar's own simulator takes the number of a motor for that of an actuator.
        if named.keys() >= set(motors):
            if self.has_own_scene and not named.items() <= dict(enumerate(scene.joints)).items():
                assumptions.guesses["joints"] = (
                    "joint_mapping is taken to count the joint_names of base.yaml. rl_sar's MuJoCo "
                    "simulator counts the scene's actuators, which are in another order."
                )
            return named
        if not self.has_own_scene:
            assumptions.guesses["joints"] = (
                "The scene lacks some of the joint_names of base.yaml, so its actuators are taken "
                "to be in the order of the motors that joint_mapping counts."
            )
        return deployment_file.joints_of_motors(motors, scene, "joint_mapping")

    def _held_joints(self, driven: list[str], scene: RobotInfo) -> dict[str, Any]:
        """Returns the joints that the policy leaves as the controller's getting up has set them."""
        if not (base := self._base) or base.num_of_dofs <= len(driven):
            return {}
        names = base.joints_of_motors(scene)
        columns = map(base.per_joint, ("fixed_kp", "fixed_kd", "default_dof_pos"))
        return {
            names[motor]: deployment_file.held_joint_keys(*row)
            for motor, *row in zip(base.motors, *columns, strict=True)
            if motor in names and names[motor] not in driven
        }

    def _action_clips(
        self, order: list[int], offsets: Any, scale: Any, reduction: Any
    ) -> tuple[dict[str, Any], Any]:
        """Returns the keys that clip the action, and the term that shows the clipped action."""
        keys, factors = self._keys, reduction.tolist()
        last_action = observation_term("last_action", factors)
        if not (keys.clip_actions_lower and keys.clip_actions_upper):
            return {}, last_action
        sides = [keys.per_joint(f"clip_actions_{side}") for side in ("lower", "upper")]
        low, high = bounds = np.take(sides, order, axis=1)
        if len(set(low)) == len(set(high)) == 1:
            return {"action_clip": bounds[:, 0].tolist()}, last_action
        # `action_clip` is one pair for all joints.
        targets = np.sort((offsets + scale * bounds).T).round(9)
        text = f"clip(last_action, {low.tolist()}, {high.tolist()})"
        clipped = observation_term("expression", factors, expression=text, name="last_action")
        return {"target_clip": targets.tolist()}, clipped

    def _terms(
        self, name: str, step: float, wheels: list[str], assumptions: Assumptions
    ) -> list[Any]:
        """Returns the terms that one entry of `observations` stands for."""
        # The controller counts a step before its first observation, so its clocks are one ahead.
        if periods := _PERIODS.get(name):
            return [
                observation_term("phase", period=p, offsets=round(step / p, 9)) for p in periods
            ]
        if name not in _TERMS:
            raise SetupError(
                f"policyfuzz has no observation term {name!r:.60}. Remove it from a copy of the "
                "file, and then add it to the campaign file as an expression or a function."
            )
        kinds, scale_key = _TERMS[name]
        if name == "lin_vel":
            assumptions.guesses["linear_velocity"] = (
                "The policy sees the true linear velocity. rl_sar's own controllers estimate none, "
                "and show 0; if yours does too, replace that term by [0, 0, 0]."
            )
        keys: dict[str, dict[str, Any]] = {
            "joint_positions": {"zeroed": wheels},
            "motion_phase": {"ahead": 1},
        }
        scale = getattr(self._keys, scale_key) if scale_key else None
        return [observation_term(kind, scale, **keys.get(kind, {})) for kind in kinds]

    def _stacked(self, terms: list[Any], assumptions: Assumptions) -> dict[str, Any]:
        """Returns the observation with its history, in which the file lists each frame's age."""
        keys, ages = self._keys, self._keys.observations_history
        if ages in ([], [0]):
            return {"observation": terms}
        if keys.rows:
            assumptions.guesses["history_order"] = (
                "In observations_history, 0 is taken for the newest frame, and the list for the "
                "order of the policy's input. Versions of rl_sar with `rows` differ in that."
            )
        by_term, steps = keys.observations_history_priority == "term", list(range(len(ages)))
        stack: dict[str, Any] = {"observation": deployment_file.stacked_by_age(terms, ages)}
        if by_term:
            sizes = [len(_PERIODS.get(name) or _TERMS[name][0]) for name in keys.observations]
            entries = [
                terms[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)
            ]
            stacks = (deployment_file.stacked_by_age(entry, ages) for entry in entries)
            stack = {"observation": [term for stacked in stacks for term in stacked]}
        elif ages in (steps, steps[::-1]):
            order = "newest_first" if ages == steps else None
            stack = {"observation": terms, "history": len(ages), "history_order": order}
        return stack | {"history_start": "zeros"}

    def _motion(
        self, by_motor: dict[int, str], step: float, assumptions: Assumptions
    ) -> dict[str, Any] | None:
        """Returns the keys under `motion`: those of a file, or of a clock, or None."""
        keys = self._keys
        kinds = {kind for name in keys.observations for kind in _TERMS.get(name, ((),))[0]}
        if "motion_phase" in kinds and not keys.motion_file:
            return {"duration": self._clock_seconds(assumptions)}
        if not any(kind.startswith("motion_") for kind in kinds):
            return None
        if not keys.motion_file:
            raise SetupError("it has terms that show a motion, but no motion_file.")
        assumptions.remarks.append(
            f"rl_sar plays one row of {keys.motion_file} in each step, whatever the rate at which "
            "it was recorded, and so does this campaign."
        )
        joints = [by_motor[motor] for motor in sorted(keys.motors)]
        anchor = deployment_file.anchor_body(joints, assumptions)
        file = self.file.parent / keys.motion_file
        motion = {"file": file, "fps": round(1 / step, 9), "joints": joints}
        return motion | ({"anchor": anchor} if anchor else {})

    def _clock_seconds(self, assumptions: Assumptions) -> float:
        """Returns the length of the motion of a phase, which only the controller's source has."""
        # The length follows the policy's name, within the method that enters its state.
        method = r"(?:(?!config_name =|Run\(\)).)*?"
        setting = rf'"{re.escape(self._policy)}";{method}motion_length = (\d+\.?\d*)'
        for folder in self.file.parents[:5]:
            for source in (*folder.glob("fsm*.hpp"), *folder.glob("src/rl_sar/fsm_robot/*.hpp")):
                if found := re.search(setting, source.read_text(errors="replace"), re.DOTALL):
                    return float(found[1])
        assumptions.guesses["duration"] = (
            f"The motion's {_STAND_IN_DURATION} s are a placeholder. Give motion.duration the "
            "motion_length that rl_sar's state machine sets for this policy, and env.horizon too."
        )
        return _STAND_IN_DURATION
