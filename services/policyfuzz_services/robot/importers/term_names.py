"""The names that Isaac Lab, mjlab and their relatives give to observation terms and to joints."""

from collections.abc import Sequence

from policyfuzz_services.robot.values import name_stem

MOTION_COMMAND = ("motion_joint_angles", "motion_joint_velocities")
ISAAC_LAB_TERMS: dict[str, tuple[str, ...]] = {
    "base_ang_vel": ("angular_velocity",),
    "base_lin_vel": ("linear_velocity",),
    "projected_gravity": ("gravity",),
    **dict.fromkeys(("velocity_commands", "keyboard_velocity_commands"), ("command",)),
    **dict.fromkeys(("generated_commands", "commands", "command"), ("command",)),
    "joint_pos_rel": ("joint_positions",),
    "joint_pos": ("joint_angles",),
    **dict.fromkeys(("joint_vel_rel", "joint_vel"), ("joint_velocities",)),
    **dict.fromkeys(("last_action", "actions"), ("last_action",)),
    **dict.fromkeys(("gait_phase", "phase"), ("phase",)),
    "height_scan": ("height_scan",),
    "motion_command": MOTION_COMMAND,
    "motion_joint_pos": ("motion_joint_angles",),
    "motion_joint_vel": ("motion_joint_velocities",),
    "motion_anchor_pos_b": ("motion_anchor_position",),
    "motion_anchor_ori_b": ("motion_anchor_orientation",),
}
"""The terms that each of the frameworks' functions stands for.

A task may label a term otherwise than its function: most call `joint_pos_rel` `joint_pos`, and
tracking tasks call the motion `command`.
"""


def scene_joints(names: Sequence[str], joints: Sequence[str]) -> list[str]:
    """Returns the scene's spelling of each name. A name that its `joints` lack stays as it is."""
    by_stem = {name_stem(joint): joint for joint in joints}
    return [name if name in joints else by_stem.get(name_stem(name), name) for name in names]
