"""Notices about how a robot's scene was read."""

from policyfuzz_services.domain.notices.notice import NoticeKind

CONTROL_RATE_GUESSED = NoticeKind(
    "control-rate-guessed",
    "blocks-gate",
    "The robot's control rate is not stated",
    "The policy is assumed to act {rate:.4g} times a second.",
    "State robot.decimation, the physics steps for each action.",
)
LIMP_JOINTS = NoticeKind(
    "limp-joints",
    "blocks-gate",
    "Motors that the policy does not drive are not held",
    "The policy does not drive {joints}, so those joints hang limp.",
    "Give robot.other_joints: {{kp: ..., kd: ...}}, with zeros if they should be limp.",
)
IDLE_ACTIONS = NoticeKind(
    "idle-actions",
    "blocks-gate",
    "A gain of 0 makes some actions do nothing",
    "The actions for {joints} do nothing, since robot.kp is 0 there, or robot.kd for a wheel.",
    "Give those joints a gain, or an action_scale of 0 if they should be passive.",
)
TORQUE_LAG = NoticeKind(
    "torque-lag",
    "blocks-gate",
    "A motor's filter or delay acts on its target, not on its torque",
    "The motors of {joints} filter or delay their torque. The PD law runs inside MuJoCo, so here "
    "they filter or delay the target instead, which is easier on a policy.",
    "Remove the lag from those motors, and declare an action_delay.",
)
GEARED_SERVOS = NoticeKind(
    "geared-servos",
    "caution",
    "Targets are those of the joints, although their servos have gears",
    "The servos of {joints} have gears. A target is taken as the joint's, so the servo gets it "
    "times its gear.",
    "If training wrote targets to ctrl, divide action_offset and action_scale by the gear.",
)
WHEELS = NoticeKind(
    "wheels",
    "information",
    "Some actions set speeds",
    "The targets of the wheels {joints} are speeds, in rad/s.",
)
