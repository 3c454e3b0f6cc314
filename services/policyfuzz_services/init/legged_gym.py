"""Reads a deployment file in the style of legged_gym, for MuJoCo or for the real robot."""

import math
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Positive, Whole
from policyfuzz_services.domain.robot import COMMANDS, Duration, Gains, Numbers, RobotInfo
from policyfuzz_services.init import deployment_file
from policyfuzz_services.init.deployment_file import Exported, Motors, one_for_each, short, term
from policyfuzz_services.init.draft import Draft

# legged_gym measures the ground at 17 by 11 points.
_HEIGHTS = 187
_USUAL_PERIOD, _USUAL_SPEED_SCALE = 0.8, 2.0
_Limit = Annotated[float, Field(gt=0)]


class LeggedGymFile(Exported):
    IRRELEVANT = (
        # The campaign has its own length and commands.
        *("simulation_duration", "cmd_init"),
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
    kps: Gains
    kds: Gains
    default_angles: Numbers = Field(min_length=1)
    action_scale: Numbers
    clip_actions: _Limit | None = None
    num_actions: Count | None = None
    leg_joint2motor_idx: Motors | None = Field(
        None, validation_alias=AliasChoices("leg_joint2motor_idx", "joint2motor_idx")
    )
    arm_waist_joint2motor_idx: list[Whole] = Field(default_factory=list)
    arm_waist_kps: Gains = Field(default_factory=list)
    arm_waist_kds: Gains = Field(default_factory=list)
    arm_waist_target: Numbers = Field(default_factory=list)
    lin_vel_scale: Numbers | None = None
    ang_vel_scale: Numbers
    dof_pos_scale: Numbers
    dof_vel_scale: Numbers
    cmd_scale: Numbers
    max_cmd: Gains | None = None
    clip_observations: _Limit | None = Field(
        None, validation_alias=AliasChoices("clip_observations", "clip_obs")
    )
    num_obs: Count
    num_single_obs: Count | None = None
    frame_stack: Count | None = Field(
        None, validation_alias=AliasChoices("frame_stack", "history_length")
    )
    period: Duration | None = Field(
        None, validation_alias=AliasChoices("period", "gait_period", "cycle_time")
    )

    @property
    def joint_count(self) -> int:
        return self.num_actions or len(self.default_angles)


def legged_gym_robot(stated: LeggedGymFile, scene: RobotInfo, draft: Draft) -> dict[str, Any]:
    """Returns the keys under `robot`, of which those that are None or empty are unset."""
    count = stated.joint_count
    things = "actions (num_actions)" if stated.num_actions else "default_angles"
    pose, kp, kd, scale = (
        one_for_each(getattr(stated, key), count, key, things)
        for key in ("default_angles", "kps", "kds", "action_scale")
    )
    joints, held = _joints(stated, scene, draft)
    observation, frames = _observation(stated, draft)
    ranges = None
    if stated.max_cmd:
        largest = one_for_each(stated.max_cmd, len(COMMANDS), "max_cmd", "commands")
        ranges = [[-each, each] for each in largest]
    return {
        **_timing(stated, scene, draft),
        "joints": None if joints == scene.joints else joints,
        "default_pose": pose,
        "kp": short(kp),
        "kd": short(kd),
        "held_joints": held,
        "action_scale": short(scale),
        "action_clip": _unless_infinite(stated.clip_actions),
        "command": deployment_file.commands(ranges, draft),
        "observation": observation,
        "clip": _unless_infinite(stated.clip_observations),
        "history": frames if frames > 1 else None,
    }


def _unless_infinite(limit: float | None) -> float | None:
    return limit if limit and math.isfinite(limit) else None


def _timing(stated: LeggedGymFile, scene: RobotInfo, draft: Draft) -> dict[str, Any]:
    timestep, decimation, step = stated.simulation_dt, stated.control_decimation, stated.control_dt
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
        return deployment_file.timing(step, timestep or scene.timestep)
    keys = deployment_file.timing(0.02, timestep or scene.timestep)
    if decimation:
        keys = {"timestep": scene.timestep, "decimation": decimation}
    draft.guesses["decimation"] = (
        f"The policy acts {1 / (keys['timestep'] * keys['decimation']):.4g} times a second. The "
        "deployment file has neither control_dt nor both simulation_dt and control_decimation."
    )
    return keys


def _joints(
    stated: LeggedGymFile, scene: RobotInfo, draft: Draft
) -> tuple[list[str], dict[str, Any]]:
    """Returns the joints that the policy drives, in its order, and those that are held."""
    count, legs = stated.joint_count, stated.leg_joint2motor_idx
    arms = stated.arm_waist_joint2motor_idx
    # Isaac Gym numbers the joints as the robot's description lists them, and so does MuJoCo.
    as_listed = [name for _, name in sorted(zip(scene.joint_ids, scene.joints, strict=True))]
    if legs and len(legs) != count:
        raise SetupError(f"leg_joint2motor_idx has {len(legs)} motors, for {count} actions.")
    if len(scene.joints) == count:
        if arms:
            draft.remarks.append(
                "The scene has only the legs' motors, so arm_waist_* is not needed."
            )
        if legs and max(legs) < count and (mapped := [scene.joints[m] for m in legs]) != as_listed:
            draft.guesses["joints"] = (
                "The scene's actuators are taken to be in the order of the motors that "
                "leg_joint2motor_idx counts. If they are in the policy's order, delete `joints`."
            )
            return mapped, {}
        if as_listed != scene.joints and not (legs and max(legs) < count):
            draft.guesses["joints"] = (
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
    draft.guesses["joints"] = (
        "The scene's actuators are taken to be in the order of the motors that "
        "leg_joint2motor_idx counts."
    )
    columns = [
        one_for_each(getattr(stated, key), len(arms), key, "motors in arm_waist_joint2motor_idx")
        for key in ("arm_waist_kps", "arm_waist_kds", "arm_waist_target")
        if arms or getattr(stated, key)
    ]
    held = {
        names[motor]: deployment_file.held(*row) for motor, *row in zip(arms, *columns, strict=True)
    }
    return [names[motor] for motor in legs], held


def _observation(stated: LeggedGymFile, draft: Draft) -> tuple[list[Any], int]:
    """Returns the terms of one frame and the number of frames, which the file does not list."""
    count = stated.joint_count
    terms = [
        term("angular_velocity", one_for_each(stated.ang_vel_scale, 3, "ang_vel_scale", "axes")),
        "gravity",
        term("command", one_for_each(stated.cmd_scale, 3, "cmd_scale", "commands")),
        term(
            "joint_positions", one_for_each(stated.dof_pos_scale, count, "dof_pos_scale", "joints")
        ),
        term(
            "joint_velocities", one_for_each(stated.dof_vel_scale, count, "dof_vel_scale", "joints")
        ),
        "last_action",
    ]
    speed = term("linear_velocity", stated.lin_vel_scale or [_USUAL_SPEED_SCALE])
    phase = term("phase", period=f"{stated.period or _USUAL_PERIOD!r}s")
    least = 9 + 3 * count
    # A policy that sees several frames seldom sees its linear velocity, so those layouts are last.
    layouts = {
        least: terms,
        least + 2: [*terms, phase],
        least + 3: [speed, *terms],
        least + 5: [speed, *terms, phase],
    }
    if stated.period:
        layouts = {size: layout for size, layout in layouts.items() if phase in layout}
    (size, frames), *others = _readings(stated, list(layouts))
    observation = layouts[size]

    guess = (
        f"The deployment file does not list the terms, so the {size} values of a frame are taken "
        "to be legged_gym's usual ones, in its order. Compare them with the deployment script."
    )
    if speed in observation and not stated.lin_vel_scale:
        guess += f" The scale of linear_velocity is the usual {_USUAL_SPEED_SCALE:g}."
    if speed not in observation and stated.lin_vel_scale:
        guess += " They leave no room for a linear velocity, so lin_vel_scale is not used."
    draft.guesses["observation"] = guess
    if phase in observation and not stated.period:
        draft.guesses["period"] = (
            f"The last two values of a frame are taken for a gait phase of {_USUAL_PERIOD} s, as "
            "in Unitree's script."
        )
    if frames > 1:
        draft.guesses["history"] = (
            f"The policy is taken to see {frames} frames of {size} values, the oldest first, and "
            "copies of the first frame at the start (see history_order and history_start)."
        ) + "".join(f" It could also be {n} frames of {each}." for each, n in others)
    return observation, frames


def _readings(stated: LeggedGymFile, sizes: list[int]) -> list[tuple[int, int]]:
    """Returns each size of a frame and number of frames that fit the file, the likeliest first."""
    total, single, frames = stated.num_obs, stated.num_single_obs, stated.frame_stack
    if frames and total in sizes and single in (None, total):
        return [(total, frames)]
    readings = [
        (size, total // size)
        for size in sizes
        if total % size == 0 and single in (None, size) and frames in (None, total // size)
    ]
    if (single or total) - _HEIGHTS in sizes and not (readings and (single or frames)):
        advice = "".join(
            f" If it is {n} frames of {size} values instead, add frame_stack: {n} to the file."
            for size, n in readings
        )
        raise SetupError(
            f"num_obs {total} fits {(single or total) - _HEIGHTS} values and a height scan of "
            f"{_HEIGHTS}, and policyfuzz has no height scan.{advice}"
        )
    if not readings:
        keys = ("num_obs", "num_single_obs", "frame_stack", "period")
        given = " with ".join(f"{key} {value:g}" for key in keys if (value := getattr(stated, key)))
        raise SetupError(
            f"{given} fits none of legged_gym's layouts (frames of {', '.join(map(str, sizes))} "
            "values); write the terms in a campaign file."
        )
    return readings
