"""Notices about how a robot's scene and task were read, and how well the robot does."""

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
    "blocks-gate",
    "A target may be that of a joint, or of its geared servo",
    "The servos of {joints} have gears. A target is taken as the joint's, so the servo gets it "
    "times its gear. If training wrote targets to ctrl, action_offset and action_scale must be "
    "divided by the gear.",
    "Check those, and state robot.kp and robot.kd: the servo's gains times its gear squared.",
)
WHEELS = NoticeKind(
    "wheels",
    "information",
    "Some actions set speeds",
    "The targets of the wheels {joints} are speeds, in rad/s.",
)
START_RAISED = NoticeKind(
    "start-raised",
    "information",
    "The stated start lies inside raised ground, so it is taken from the ground",
    "At z = {stated:.3g} m the robot would start inside the ground, which is {level:.3g} m high "
    "there. It starts that much higher.",
)
UPRIGHT_GUESSED = NoticeKind(
    "upright-guessed",
    "blocks-pass",
    "The robot's keyframe and its file disagree on which way is up",
    "The keyframe turns the base {base!r} over, compared with the scene. The keyframe is taken as "
    "upright, so a robot that starts lying down would never fall.",
    "If that pose is upright, give the base the keyframe's quat in the scene.",
)
ROTATED_BASE = NoticeKind(
    "rotated-base",
    "caution",
    "The z axis of the robot's base does not point up",
    "In the base's frame ({up}) is taken as up, and ({forward}) as forward, which is the world's "
    "x at the start. Tilt, speeds, steps and slopes go by these.",
    "If the robot faces another way, turn it toward x in the scene.",
)
TERRAIN_BURIED = NoticeKind(
    "terrain-buried",
    "blocks-pass",
    "The scene's own ground hides steps or rough ground",
    "Steps and rough ground are laid level with the start, but {share:%} of the scene's ground "
    "within {reach:g} m is higher and would hide them.",
    "Use these disturbances on a scene with even ground.",
)
STANDING_PASSES = NoticeKind(
    "standing-passes",
    "blocks-pass",
    "A robot that stands still would meet follows_command",
    "The commands are so small, or the episodes so short, that a robot which stands still would "
    "meet follows_command.",
    "Use larger commands or a horizon of 4 s or more, or write your own follows_command.",
)
COMMANDS_TOO_BRIEF = NoticeKind(
    "commands-too-brief",
    "blocks-pass",
    "No changed command holds for long enough to be judged",
    "In a typical case no changed command holds for {seconds:g} s before the next event or the "
    "end, so a robot that ignores every change could meet follows_command.",
    "End the events 1.5 s before the horizon, or write your own follows_command.",
)
COMMAND_UNJUDGED = NoticeKind(
    "command-unjudged",
    "caution",
    "No requirement checks that a robot obeys one of its commands",
    "The policy is given {commands}, but no requirement checks that it obeys.",
    "Add one that reads the signal NAME_command, such as always[2s, end](abs(height - "
    "height_command) < 0.05).",
)
NO_COMMAND_JUDGED = NoticeKind(
    "no-command-judged",
    "blocks-pass",
    "No requirement checks that a robot obeys any of its commands",
    "The policy is given {commands}, but no requirement checks that it obeys, so a robot that "
    "stands still would pass.",
    "Name speeds forward, sideways and turn, or add a requirement that reads NAME_command.",
)
NOTHING_CAN_FAIL = NoticeKind(
    "nothing-can-fail",
    "blocks-pass",
    "A robot has no ending and no requirement",
    "The task has no ending and no requirement, so every policy would pass.",
    "Keep one of the default requirements, or declare a requirement or an ending.",
)
SUCCESS_UNDECLARED = NoticeKind(
    "success-undeclared",
    "blocks-pass",
    "Nothing says what a hand or an arm is to achieve",
    "The task has no success, so a robot that holds still would pass.",
    "Give robot.success, or a requirement of your own.",
)
SUCCEEDS_AT_START = NoticeKind(
    "succeeds-at-start",
    "blocks-pass",
    "A robot's success holds before it has done anything",
    "The success ({success}) already holds at {share:%} of the starts, so a robot that holds still "
    "would meet it.",
    "Start the robot away from its goal with robot.start, or tighten robot.success. For what must "
    "hold throughout or in the end, write a requirement.",
)
MOTION_UNJUDGED = NoticeKind(
    "motion-unjudged",
    "blocks-pass",
    "A motion is only a clock, so nothing checks that the robot performs it",
    "The motion is only a phase clock, so a robot that stands still would pass.",
    "Name the motion's file as robot.motion.file, or give robot.success or a requirement of your "
    "own.",
)
MOTION_TOO_SMALL = NoticeKind(
    "motion-too-small",
    "blocks-pass",
    "A robot that stands still would meet follows_motion",
    "Within an episode the motion changes so little that a robot which stands still would meet "
    "follows_motion.",
    "Use a longer horizon, or write your own follows_motion with tighter limits, as on "
    "joint_error.",
)
MOTION_PARTLY_PLAYED = NoticeKind(
    "motion-partly-played",
    "blocks-pass",
    "No episode reaches some part of a motion",
    "No episode reaches {seconds:.3g} s of the motion's {length:.3g} s.",
    "Let robot.motion.start_frame vary from 0 over the whole motion, or leave out the horizon.",
)
MOTION_MISFIT = NoticeKind(
    "motion-misfit",
    "blocks-gate",
    "A motion's joint angles do not put the scene's limbs where the motion has them",
    "With the motion's joint angles, a limb of the scene usually lies {distance:.2f} m from where "
    "the motion's file has it.",
    "Check robot.motion.joints and robot.motion.quaternion, and that the motion is of this robot.",
)
