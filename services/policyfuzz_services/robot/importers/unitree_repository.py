"""What Unitree's controller knows beside a `deploy.yaml`: motors, the scene and the motion."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.model import Positive, Real
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.isaac_lab_config import TrainingConfig
from policyfuzz_services.robot.importers.term_names import scene_joints
from policyfuzz_services.runtime.yaml_files import read_yaml

_SIDES, _LEGS = ("left", "right"), ("FR", "FL", "RR", "RL")
_G1_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow")
_G1_ARM = (*_ARM, "wrist_roll", "wrist_pitch", "wrist_yaw")
# The joint of each motor in Unitree's SDK, by a pattern for the robot's folder.
_MOTORS = {
    "g1.*": [
        *(f"{side}_{joint}" for side in _SIDES for joint in _G1_LEG),
        *("waist_yaw", "waist_roll", "waist_pitch"),
        *(f"{side}_{joint}" for side in _SIDES for joint in _G1_ARM),
    ],
    "go2w?|b2": [
        *(f"{leg}_{joint}" for leg in _LEGS for joint in ("hip", "thigh", "calf")),
        *(f"{leg}_foot" for leg in _LEGS),
    ],
    "h1": [
        *(
            f"{side}_{joint}"
            for side in _SIDES[::-1]
            for joint in ("hip_roll", "hip_pitch", "knee")
        ),
        *("torso", "left_hip_yaw", "right_hip_yaw", "", "left_ankle", "right_ankle"),
        *(f"{side}_{joint}" for side in _SIDES[::-1] for joint in _ARM),
    ],
}
_LAB, _MJLAB = ("source/unitree_rl_lab",), ("src/assets/robots", "mjlab/asset_zoo")
# The rate of the LAFAN1 motions that Unitree publishes.
_USUAL_FPS = 30
_END_OF_TIME = 86_400


class _Playback(deployment_file.DeploymentSection):
    """The state of the controller's `config.yaml` in which a policy follows its motion."""

    # These say when the controller enters and leaves the state.
    IRRELEVANT = ("transitions", "end_state", "policy_dir")

    motion_file: str
    fps: Positive | None = None
    time_start: Real = Field(default=0.0, ge=0)
    time_end: Positive | None = None


class Repository:
    """The folders around a `deploy.yaml`, as unitree_rl_lab and unitree_rl_mjlab lay them out."""

    def __init__(self, file: Path, config: TrainingConfig) -> None:
        """Finds the robot's folder, `deploy/robots/NAME`, above the file, if there is one."""
        self._file, self._config = file, config
        folders = (folder for folder in file.parents if folder.parent.match("deploy/robots"))
        self._robot = next((folder.name for folder in folders), "")
        self.is_small_g1 = self._robot == "g1_23dof"
        self.scene: str | None = None
        """The scene of the repository's own simulator."""
        if self._robot and self._lies_beside(_MJLAB):
            family = self._robot.removesuffix("_23dof")
            self.scene = f"src/assets/robots/unitree_{family}/xmls/scene_{self._robot}.xml"
        self.phase_stops: bool | None = None
        """Whether the controller shows a gait's phase as 0 while the robot is told to stand."""
        if self._lies_beside(_LAB) != self._lies_beside(_MJLAB):
            self.phase_stops = self._lies_beside(_MJLAB)

    def joints_of_motors(
        self, motors: Sequence[int], scene: RobotInfo, is_own_scene: bool, assumptions: Assumptions
    ) -> dict[int, str]:
        """Returns the scene's joint for each motor, and notes a guess if nothing settles that."""
        if is_own_scene:
            # The repository's simulator takes the number of a motor for that of an actuator.
            return deployment_file.joints_of_motors(motors, scene, "joint_ids_map")
        trained = self._config.get("scene", "robot", "joint_sdk_names")
        if isinstance(trained, list) and (joints := _in_scene(trained, motors, scene)):
            return joints
        for folder, names in _MOTORS.items():
            if not (joints := _in_scene(names, motors, scene)):
                continue
            in_order = [joint for joint in scene.joints if joint in joints.values()]
            if re.fullmatch(folder, self._robot) or in_order == list(joints.values()):
                return joints
            # Many other humanoids call the joints of their legs as the G1 does.
            if folder != "g1.*" or max(motors) >= 2 * len(_G1_LEG):
                assumptions.guesses["joints"] = (
                    "joint_ids_map is taken to count the motors as Unitree does, from "
                    f"{', '.join(list(joints.values())[:4])}. The scene's actuators are in another "
                    "order."
                )
                return joints
        joints = deployment_file.joints_of_motors(motors, scene, "joint_ids_map")
        assumptions.guesses["joints"] = (
            "The scene's actuators are taken to be in the order of the motors that joint_ids_map "
            f"counts, which makes {', '.join(joints[m] for m in motors[:3])} the first joints of "
            "training."
        )
        return joints

    def motion_keys(
        self, trained: list[str], in_motor_order: list[str], assumptions: Assumptions
    ) -> dict[str, Any]:
        """Returns the keys under `motion`, given the joints in training's and the motors' order."""
        keys, found = self._config.motion_keys(), self._find_playback()
        fps = None
        if found:
            root, playback = found
            keys["file"], fps = root / playback.motion_file, playback.fps
            if playback.time_start or playback.time_end:
                keys["between"] = [playback.time_start, playback.time_end or _END_OF_TIME]
        elif "file" not in keys:
            beside = [
                path for suffix in ("npz", "csv") for path in self._file.parent.glob(f"*.{suffix}")
            ]
            if len(beside) == 1:
                keys["file"] = beside[0]
                assumptions.guesses["motion"] = (
                    f"{beside[0].name} was taken for the motion, since it lies beside the "
                    "deployment file. No config.yaml of the controller names one."
                )
        if (file := keys.get("file")) and file.suffix.lower() == ".csv":
            if not fps:
                in_name = re.search(r"(\d+) ?(hz|fps)", file.name, re.IGNORECASE)
                fps = int(in_name[1]) if in_name else _USUAL_FPS
                assumptions.guesses["fps"] = f"{file.name} is taken to have {fps} frames a second."
            keys |= {"fps": fps, "joints": in_motor_order}
        elif file:
            keys["joints"] = trained
        anchor = keys.pop("anchor", None) or deployment_file.anchor_body(trained, assumptions)
        return keys | ({"anchor": anchor} if anchor else {})

    def _find_playback(self) -> tuple[Path, _Playback] | None:
        """Returns the controller's folder, and its state that plays this policy's motion."""
        policy = self._file.parent.parent
        for root in self._file.parents:
            if not (file := root / "config/config.yaml").is_file():
                continue
            states = read_yaml(file).get("FSM")
            for name, state in states.items() if isinstance(states, dict) else ():
                if not (isinstance(state, dict) and "motion_file" in state):
                    continue
                # The controller also looks into the versions in a policy's folder.
                if (root / str(state.get("policy_dir"))).resolve() in (policy, policy.parent):
                    return root, _Playback.read(state, f"{file}'s FSM.{name}")
        return None

    def _lies_beside(self, paths: Sequence[str]) -> bool:
        """Whether one of these paths starts in a folder above the file."""
        return any((folder / path).exists() for folder in self._file.parents for path in paths)


def _in_scene(names: Sequence[Any], motors: Sequence[int], scene: RobotInfo) -> dict[int, str]:
    """Returns the scene's joints for the named motors; none unless it has all of `motors`."""
    spelt = enumerate(scene_joints(list(map(str, names)), scene.joints))
    joints = {motor: name for motor, name in spelt if name in scene.joints}
    return joints if joints.keys() >= set(motors) else {}
