"""Notices about how well an undisturbed robot does, and whether its adapter is to blame."""

from policyfuzz_services.domain.notices.notice import NoticeKind

ADAPTER_SUSPECT = NoticeKind(
    "adapter-suspect",
    "blocks-gate",
    "A robot does badly, and clearly well after one change to its adapter",
    "Undisturbed, the robot {problem}. It does well with {change}, so the adapter is probably "
    "wrong.{more}",
    "Compare that setting with training's, and correct it.",
)
ADAPTER_IMPROVABLE = NoticeKind(
    "adapter-improvable",
    "caution",
    "A robot does well enough, and better after one change to its adapter",
    "Undisturbed, the robot {gait}. It does better with {change}.",
    "Compare that setting with training's.",
)
_NO_USUAL_MISTAKE = (
    "Undisturbed, the robot {problem}. None of {tried} usual mistakes explains that (joint order, "
    "scales, order of terms, kind of action, decimation), each tried alone; compare the gains, the "
    "default pose and the terms with training's, or else the policy is that weak here.{more}"
)
WALKS_BADLY = NoticeKind(
    "walks-badly",
    "caution",
    "An undisturbed robot walks badly, and no usual mistake explains it",
    _NO_USUAL_MISTAKE,
)
PERFORMS_BADLY = NoticeKind(
    "performs-badly",
    "caution",
    "An undisturbed robot fails a task other than walking, and no usual mistake explains it",
    _NO_USUAL_MISTAKE,
)
