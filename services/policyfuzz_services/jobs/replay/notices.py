"""The notices of a replay and its pictures."""

from policyfuzz_services.domain.notices.notice import NoticeKind

NO_PICTURES = NoticeKind(
    "no-pictures",
    "information",
    "The environment could not be drawn",
    "Plots stand in for {pictures}. {cause}",
)
REPLAY_DIFFERS = NoticeKind(
    "replay-differs",
    "caution",
    "A test's page shows an episode that did not repeat",
    "The episode came out differently this time. The plot shows the new one, and the video the "
    "recorded actions, if those were kept.",
)
