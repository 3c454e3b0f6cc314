"""The answer for CI, from a job's evidence and its notices."""

from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from policyfuzz_services.domain.notices.notice import Notice, distinct

Gate: TypeAlias = Literal["pass", "fail", "inconclusive"]
CrashGate: TypeAlias = Literal["any", "avoidable"]
"""Which crashes fail a gate: all, or all but those on which the validator fails too."""


def waived(notices: Iterable[Notice], accept: Collection[str]) -> list[Notice]:
    """Returns the notices, with exactly those marked as accepted whose codes are in `accept`."""
    return [notice.replace(accepted=notice.code in accept) for notice in distinct(notices)]


def gravest(parts: Iterable[Gate | None]) -> Gate | None:
    """Returns the answer of a gate that has several parts; None stands for one not asked for."""
    return max(filter(None, parts), key=["pass", "inconclusive", "fail"].index, default=None)


def obstacles(evidence: Gate, notices: Iterable[Notice]) -> list[Notice]:
    """Returns the notices that keep the evidence from deciding the gate."""
    return [
        notice
        for notice in notices
        if notice.is_blocking and (evidence != "fail" or notice.severity == "blocks-gate")
    ]


def decide(evidence: Gate, notices: Iterable[Notice]) -> Gate:
    """Returns the gate. `evidence` is what the episodes show if the set-up is taken as right."""
    return "inconclusive" if obstacles(evidence, notices) else evidence
