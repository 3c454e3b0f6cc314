"""Reads a deployment file in the style of legged_gym, for MuJoCo or for the real robot."""

import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Positive, Seconds, Whole
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.assumptions import Assumptions
from policyfuzz_services.robot.importers.deployment_file import Motors, broadcast, collapse_if_equal
from policyfuzz_services.robot.importers.term_names import scene_joints
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.robot.values import GainList, Numbers

# legged_gym measures the ground at 17 by 11 points.
_HEIGHT_SCAN_SIZE = 187
_HEIGHT_SCAN = {"order": "y_fastest", "yaw": "twist", "offset": 0.5, "clip": 1}
_USUAL_PERIOD, _USUAL_SPEED_SCALE, _USUAL_HEIGHT_SCALE = 0.8, 2.0, 5.0
_PER_JOINT = ("default_angles", "kps", "kds", "action_scale", "dof_pos_scale", "dof_vel_scale")
_Limit = Annotated[float, Field(gt=0)]


def _named(*keys: str) -> Any:
    """Declares an optional field that a file may give under any of these keys."""
    return Field(None, validation_alias=AliasChoices(*keys))


class LeggedGymFile(deployment_file.DeploymentSection):
    """The keys of a legged_gym deployment file."""

    IRRELEVANT = (
        # The campaign has its own length and commands.
        *("simulation_duration", "cmd_init"),
        *("render_fps", "video_fps", "save_video"),
        # These say how to talk to the hardware.
        *("msg_type", "lowcmd_topic", "lowstate_topic", "weak_motor"),
        # The controller turns the readings of either IMU into the base's frame.
        "imu_type",
    )

    policy_path: str | None = None
    xml_path: str | None = None
    simulation_dt: Positive | None = None
    control_decimation: Count | None = None
    control_dt: Positive | None = None
    kps: GainList
    kds: GainList
    default_angles: Numbers = Field(min_length=1)
    action_scale: Numbers
    clip_actions: _Limit | None = None
    num_actions: Count | None = None
    mujoco_joint_names: list[str] = Field(default_factory=list)
    """The order of the file's lists, where `model_joint_names` is that of the policy."""
    model_joint_names: list[str] = Field(default_factory=list)
    leg_joint2motor_idx: Motors | None = _named("leg_joint2motor_idx", "joint2motor_idx")
    arm_waist_joint2motor_idx: list[Whole] = Field(default_factory=list)
    arm_waist_kps: GainList = Field(default_factory=list)
    arm_waist_kds: GainList = Field(default_factory=list)
    arm_waist_target: Numbers = Field(default_factory=list)
    lin_vel_scale: Numbers | None = None
    ang_vel_scale: Numbers
    dof_pos_scale: Numbers
    dof_vel_scale: Numbers
    cmd_scale: Numbers
    height_scale: Positive | None = _named("height_measurements_scale", "height_scale")
    max_cmd: GainList | None = None
    clip_observations: _Limit | None = _named("clip_observations", "clip_obs")
    num_obs: Count
    num_single_obs: Count | None = None
    frame_stack: Count | None = _named("frame_stack", "history_length")
    period: Seconds | None = _named("period", "gait_period", "cycle_time")

    @property
    def joint_count(self) -> int:
        """The number of joints that the policy drives."""
        return self.num_actions or len(self.default_angles)


class LeggedGym(deployment_file.Deployment):
    """A deployment file in the style of unitree_rl_gym's scripts."""

    FORMAT = "legged_gym's (`kps`)"

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        super().__init__(file, document)
        self._keys = _in_policy_order(LeggedGymFile.read(document))
        self.named_files = {"scene": self._keys.xml_path, "agent": self._keys.policy_path}

    @staticmethod
    def recognises(document: dict[str, Any]) -> bool:
        return "kps" in document

    def robot_keys(self, scene: RobotInfo, assumptions: Assumptions) -> dict[str, Any]:
        file, count = self._keys, self._keys.joint_count
        things = "actions (num_actions)" if file.num_actions else "default_angles"
        pose, kp, kd, scale = (
            broadcast(getattr(file, key), count, key, things)
            for key in ("default_angles", "kps", "kds", "action_scale")
        )
        joints, held = _driven_and_held_joints(file, scene, assumptions)
        observation, frames = _infer_observation(file, assumptions)
        ranges = None
        if file.max_cmd:
            largest = broadcast(file.max_cmd, len(SPEED_COMMANDS), "max_cmd", "commands")
            ranges = [[-limit, limit] for limit in largest]
        if 0 in kp and any(kp):
            assumptions.guesses["wheels"] = (
                "A wheel whose entry in kps is 0 takes its scaled action as a speed, and the "
                "policy sees its angle. Many scripts show 0 instead; for that, list the wheels as "
                "`zeroed` in the term joint_positions."
            )
        return {
            **_control_timing(file, scene, assumptions),
            "joints": None if joints == scene.joints else joints,
            "default_pose": pose,
            "kp": collapse_if_equal(kp),
            "kd": collapse_if_equal(kd),
            "held_joints": held,
            "action_scale": collapse_if_equal(scale),
            "action_clip": _finite_or_none(file.clip_actions),
            "command": deployment_file.command_keys(ranges, assumptions),
            "observation": observation,
            "clip": _finite_or_none(file.clip_observations),
            "history": frames if frames > 1 else None,
        }


def _in_policy_order(file: LeggedGymFile) -> LeggedGymFile:
    """Returns the file with its lists in the order of `model_joint_names`, if it has that key."""
    listed, trained, count = file.mujoco_joint_names, file.model_joint_names, file.joint_count
    if not (listed or trained):
        return file
    if sorted(listed) != sorted(trained) or not len(listed) == len(set(listed)) == count:
        raise SetupError(
            f"mujoco_joint_names and model_joint_names should each name the same {count} joints."
        )
    if file.leg_joint2motor_idx or file.arm_waist_joint2motor_idx:
        raise SetupError("model_joint_names and *_joint2motor_idx both order the joints; keep one.")
    order = list(map(listed.index, trained))
    lists = {key: broadcast(getattr(file, key), count, key, "joints") for key in _PER_JOINT}
    return file.replace(**{key: [values[i] for i in order] for key, values in lists.items()})


def _finite_or_none(limit: float | None) -> float | None:
    """Returns a clip limit, or None if it is unset or infinite."""
    return limit if limit and math.isfinite(limit) else None


def _control_timing(
    file: LeggedGymFile, scene: RobotInfo, assumptions: Assumptions
) -> dict[str, Any]:
    """Returns the robot's `timestep` and `decimation`, and notes a guess if they are not stated."""
    timestep, decimation, step = file.simulation_dt, file.control_decimation, file.control_dt
    if timestep and decimation:
        if step and not math.isclose(step, timestep * decimation, rel_tol=1e-6):
            raise SetupError(
                f"control_dt is {step:g} s, but simulation_dt times control_decimation is "
                f"{timestep * decimation:g} s; correct one of them."
            )
        return {"timestep": timestep, "decimation": decimation}
    if step and decimation:
        return {"timestep": round(step / decimation, 12), "decimation": decimation}
    if step:
        return deployment_file.timing_keys(step, timestep or scene.timestep)
    keys = deployment_file.timing_keys(0.02, timestep or scene.timestep)
    if decimation:
        keys = {"timestep": scene.timestep, "decimation": decimation}
    assumptions.guesses["decimation"] = (
        f"The policy acts {1 / (keys['timestep'] * keys['decimation']):.4g} times a second. The "
        "deployment file has neither control_dt nor both simulation_dt and control_decimation."
    )
    return keys


def _driven_and_held_joints(
    file: LeggedGymFile, scene: RobotInfo, assumptions: Assumptions
) -> tuple[list[str], dict[str, Any]]:
    """Returns the joints that the policy drives, in its order, and those that are held."""
    count, legs = file.joint_count, file.leg_joint2motor_idx
    arms = file.arm_waist_joint2motor_idx
    # Isaac Gym numbers the joints as the robot's description lists them, and so does MuJoCo.
    as_listed = [name for _, name in sorted(zip(scene.joint_ids, scene.joints, strict=True))]
    if file.model_joint_names:
        return _named_joints(file, as_listed, assumptions), {}
    if legs and len(legs) != count:
        raise SetupError(f"leg_joint2motor_idx has {len(legs)} motors, for {count} actions.")
    if len(scene.joints) == count:
        if arms:
            assumptions.remarks += [
                "The scene has only the legs' motors, so arm_waist_* is not needed."
            ]
        mapped = [scene.joints[motor] for motor in legs] if legs and max(legs) < count else None
        if mapped and mapped != as_listed:
            assumptions.guesses["joints"] = (
                "The scene's actuators are taken to be in the order of the motors that "
                "leg_joint2motor_idx counts. If they are in the policy's order, delete `joints`."
            )
            return mapped, {}
        if as_listed != scene.joints and not mapped:
            assumptions.guesses["joints"] = (
                "The policy's joints are taken to be in the order in which the scene lists its "
                "joints. The scene's actuators are in another order."
            )
        return as_listed, {}
    if not legs:
        raise SetupError(
            f"the policy drives {count} joints, but the scene has {len(scene.joints)} actuators; "
            "name the scene of this very robot with --scene, or list the policy's motors as "
            "leg_joint2motor_idx."
        )
    if set(legs) & set(arms):
        raise SetupError("a motor is in both leg_joint2motor_idx and arm_waist_joint2motor_idx.")
    names = deployment_file.joints_of_motors([*legs, *arms], scene, "*_joint2motor_idx")
    assumptions.guesses["joints"] = (
        "The scene's actuators are taken to be in the order of the motors that "
        "leg_joint2motor_idx counts."
    )
    columns = [
        broadcast(getattr(file, key), len(arms), key, "motors in arm_waist_joint2motor_idx")
        for key in ("arm_waist_kps", "arm_waist_kds", "arm_waist_target")
        if arms or getattr(file, key)
    ]
    rows = zip(arms, *columns, strict=True)
    held = {names[motor]: deployment_file.held_joint_keys(*row) for motor, *row in rows}
    return [names[motor] for motor in legs], held


def _named_joints(file: LeggedGymFile, as_listed: list[str], assumptions: Assumptions) -> list[str]:
    """Returns the scene's joints for `model_joint_names`, given the scene's own order of them."""
    joints = scene_joints(file.model_joint_names, as_listed)
    if missing := [name for name in joints if name not in as_listed]:
        raise SetupError(f"model_joint_names has {missing[0]!r:.60}, which the scene lacks.")
    if scene_joints(file.mujoco_joint_names, as_listed) != as_listed:
        assumptions.guesses["joints"] = (
            "The joints are found by the names in the deployment file. Its script takes "
            "mujoco_joint_names for the scene's order, but this scene has another."
        )
    return joints


def _infer_observation(file: LeggedGymFile, assumptions: Assumptions) -> tuple[list[Any], int]:
    """Infers the terms of one frame and the number of frames from `num_obs`."""
    joints = file.joint_count

    def scaled_term(name: str, key: str, size: int, things: str) -> Any:
        """Returns the term `name` with the scales that the file has under `key`."""
        scale = broadcast(getattr(file, key), size, key, things)
        return deployment_file.observation_term(name, scale)

    terms = [
        scaled_term("angular_velocity", "ang_vel_scale", 3, "axes"),
        "gravity",
        scaled_term("command", "cmd_scale", 3, "commands"),
        scaled_term("joint_positions", "dof_pos_scale", joints, "joints"),
        scaled_term("joint_velocities", "dof_vel_scale", joints, "joints"),
        "last_action",
    ]
    speed_scale = file.lin_vel_scale or [_USUAL_SPEED_SCALE]
    speed = deployment_file.observation_term("linear_velocity", speed_scale)
    phase = deployment_file.observation_term("phase", period=f"{file.period or _USUAL_PERIOD!r}s")
    least = 9 + 3 * joints
    # A policy that sees several frames seldom sees its linear velocity, so those layouts are last.
    layouts = {
        least: terms,
        least + 2: [*terms, phase],
        least + 3: [speed, *terms],
        least + 5: [speed, *terms, phase],
    }
    scan_scale = [file.height_scale or _USUAL_HEIGHT_SCALE]
    scan = deployment_file.observation_term("height_scan", scan_scale, **_HEIGHT_SCAN)
    with_scan = {size + _HEIGHT_SCAN_SIZE: [*layout, scan] for size, layout in layouts.items()}
    layouts = with_scan if file.height_scale else with_scan | layouts
    if file.period:
        layouts = {size: layout for size, layout in layouts.items() if phase in layout}
    (size, frames), *others = _possible_frame_layouts(file, sorted(layouts))
    observation = layouts[size]

    guess = (
        f"The deployment file does not list the terms, so the {size} values of a frame are taken "
        "to be legged_gym's usual ones, in its order. Compare them with the deployment script."
    )
    if speed in observation and not file.lin_vel_scale:
        guess += f" The scale of linear_velocity is the usual {_USUAL_SPEED_SCALE:g}."
    if speed not in observation and file.lin_vel_scale:
        guess += " They leave no room for a linear velocity, so lin_vel_scale is not used."
    assumptions.guesses["observation"] = guess
    if scan in observation:
        assumptions.guesses["height_scan"] = (
            f"The last {_HEIGHT_SCAN_SIZE} values of a frame are taken for legged_gym's height "
            f"scan: 17 by 11 points around the base, 0.1 m apart, with the scale {scan_scale[0]:g}."
        )
    if phase in observation and not file.period:
        assumptions.guesses["period"] = (
            f"Two values of a frame are taken for a gait phase of {_USUAL_PERIOD} s, as "
            "in Unitree's script."
        )
    if frames > 1:
        assumptions.guesses["history"] = (
            f"The policy is taken to see {frames} frames of {size} values, the oldest first, and "
            "copies of the first frame at the start (see history_order and history_start)."
        ) + "".join(f" It could also be {count} frames of {width}." for width, count in others)
    return observation, frames


def _possible_frame_layouts(file: LeggedGymFile, sizes: list[int]) -> list[tuple[int, int]]:
    """Returns each frame size and number of frames that fit the file, the likeliest first."""
    total, single, frames = file.num_obs, file.num_single_obs, file.frame_stack
    # num_obs may count one frame, but then that frame has no scan, unless the file says so.
    is_one_frame = single == total or file.height_scale or total - _HEIGHT_SCAN_SIZE not in sizes
    if frames and total in sizes and single in (None, total) and is_one_frame:
        return [(total, frames)]
    readings = [
        (size, total // size)
        for size in sizes
        if total % size == 0 and single in (None, size) and frames in (None, total // size)
    ]
    # The stock 48 values with a scan are also five frames of Unitree's 47.
    if len(readings) > 1 and readings[-1] == (total, 1) and total - _HEIGHT_SCAN_SIZE in sizes:
        size, count = readings[0]
        raise SetupError(
            f"num_obs {total} fits {total - _HEIGHT_SCAN_SIZE} values with a height scan, and also "
            f"{count} frames of {size} values; add frame_stack: 1 or frame_stack: {count} to the "
            "file."
        )
    if not readings:
        keys = ("num_obs", "num_single_obs", "frame_stack", "period")
        given = " with ".join(f"{key} {value:g}" for key in keys if (value := getattr(file, key)))
        raise SetupError(
            f"{given} fits none of legged_gym's layouts (frames of {', '.join(map(str, sizes))} "
            "values); write the terms in a campaign file."
        )
    return readings
