"""Notices about how a campaign file compares with a script or a recorded log."""

from policyfuzz_services.domain.notices.notice import NoticeKind

_VALUES = "{subject}: {file} in the file, {script} in the {source}."

ADAPTER_DIFFERS = NoticeKind(
    "adapter-differs",
    "blocks-gate",
    "`check --against` has found a term, joint, gain or other setting that differs",
    _VALUES,
    "Change {key}.",
)
HARMLESS_DIFFERENCE = NoticeKind(
    "harmless-difference",
    "information",
    "`check --against` has found a small difference, such as a sensor one physics step old",
    _VALUES,
    "That is unlikely to matter; see {key}.",
)
NOT_COMPARED = NoticeKind(
    "not-compared",
    "caution",
    "`check --against` could not compare something, or saw only one value of it",
    "{subject} could not be compared: {reason}.",
)
