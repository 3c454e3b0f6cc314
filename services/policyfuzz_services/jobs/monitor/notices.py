"""The notices of the training and the evaluation of monitors."""

from policyfuzz_services.domain.notices.notice import NoticeKind

EPISODES_CHANGED = NoticeKind(
    "episodes-changed",
    "caution",
    "Some of a monitor's episodes ended otherwise when they ran again",
    "{changed:,} of {episodes:,} episodes ended otherwise than when they were tested, and are left "
    "out.",
)
MONITOR_NOT_TRAINED = NoticeKind(
    "monitor-not-trained",
    "information",
    "A strategy in a matrix found too little to train a monitor",
    "{cause}",
)
MONITOR_OF_OTHER_AGENT = NoticeKind(
    "monitor-of-other-agent",
    "caution",
    "A monitor was scored on another agent than it learned from",
    "It was trained on another agent, so its threshold promises nothing here.",
)
FEW_CRASH_LINEAGES = NoticeKind(
    "few-crash-lineages",
    "caution",
    "A monitor's held-out crashes are closely related",
    "The held-out crashes descend from only {roots} of the root inputs, so the scores are rough.",
)
