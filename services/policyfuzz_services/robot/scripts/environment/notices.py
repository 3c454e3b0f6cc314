"""Notices about what cannot be judged or disturbed in a script."""

from policyfuzz_services.domain.notices.notice import NoticeKind

SPEED_UNJUDGED = NoticeKind(
    "script-speed-unjudged",
    "blocks-pass",
    "Nothing checks that a script's robot moves",
    "{reason}, so a robot that stands still would pass.",
    "Name the command's variable as script.command and give ranges under robot.command. For "
    "another task than walking, set robot.task.",
)
TARGETS_UNKNOWN = NoticeKind(
    "script-targets-unknown",
    "blocks-pass",
    "How far a script's actions move its joints is not known",
    "The joints' targets are not known, so action_rate is 0, and no_shaking judges only the "
    "joints' speeds. {reason}",
    "Give robot.joints in the action's order, and robot.action_scale.",
)
ROBOT_HELD = NoticeKind(
    "script-holds-robot",
    "blocks-pass",
    "A script pins its robot, or applies a force of its own that may hold it up",
    "The script keeps setting the pose of its robot's base, or keeps applying a force as an "
    "elastic band does. That may keep the robot from falling.",
    "Turn that off in the script.",
)
INPUTS_UNDISTURBED = NoticeKind(
    "script-inputs-undisturbed",
    "blocks-pass",
    "Disturbances of the observation reach only some of a script's networks",
    "The script calls several networks, and {count} of their input values are out of reach of the "
    "disturbances of the observation.",
    "Use the adapter that policyfuzz init derives from the script.",
)
DELAY_APPROXIMATED = NoticeKind(
    "script-delay-approximated",
    "information",
    "A script's delay of part of a step is approximated",
    "The script acts once in {milliseconds:.3g} ms. Delays of whole steps are exact, and those in "
    "between are approximated by a filter.",
)
