"""The notices of a repair."""

from policyfuzz_services.domain.notices.notice import NoticeKind

GAIN_ON_FEW_EPISODES = NoticeKind(
    "gain-on-few-episodes",
    "caution",
    "A repair's gain rests on a few episodes that repeat",
    "The {cases:,} held-out cases gave so few different episodes ({episodes:,}) that the gain is "
    "not shown, since identical episodes count once.",
)
NOTHING_TO_LEARN = NoticeKind(
    "nothing-to-learn",
    "information",
    "A study's strategy found no crash to repair",
    "{strategy} found no crash to learn from, so it gets no repair.",
)
