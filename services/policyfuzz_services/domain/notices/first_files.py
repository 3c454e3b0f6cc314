"""Notices about the campaign file that `init` writes."""

from policyfuzz_services.domain.notices.notice import NoticeKind

INIT_CHOICE = NoticeKind(
    "init-choice", "information", "A choice of `init` that cannot make a verdict wrong", "{text}"
)
