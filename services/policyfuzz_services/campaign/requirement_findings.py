"""What episodes show about the requirements themselves."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.formulas.coverage import Coverage
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.margins import (
    BROKEN_AT,
    COVERAGE_PREFIX,
    UNBOUNDED,
    coverage_names,
    margin_name,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.requirements import (
    BROKEN_UNDISTURBED,
    REQUIREMENT_OPEN,
    REQUIREMENT_SELDOM_TESTED,
    REQUIREMENT_UNTESTED,
)
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.times import Clock

_BROKEN = "broken "


def requirement_evidence(results: Results) -> Counter[str]:
    """Counts the episodes that broke each requirement, and those of each `Coverage`."""
    evidence, prefix = Counter[str](), margin_name("")
    if BROKEN_AT not in results.extras:
        return evidence
    for key, column in results.extras.items():
        if key.startswith(prefix):
            evidence[_BROKEN + key.removeprefix(prefix)] = int((column < 0).sum())
        elif key.startswith(COVERAGE_PREFIX):
            # A crash that left it untested hides nothing, since it counts as a failure anyway.
            counted = column[results.passed | (column >= Coverage.MET_EARLY)]
            evidence.update({_key(key, each): int((counted == each).sum()) for each in Coverage})
    return evidence


def broken_counts(requirements: Mapping[str, str], evidence: Mapping[str, int]) -> dict[str, int]:
    return {name: evidence.get(_BROKEN + name, 0) for name in requirements}


class RequirementFindings:
    """Judges from the evidence whether each conjunct of each requirement has been tested."""

    def __init__(self, info: EnvironmentInfo) -> None:
        self._conjuncts = Requirements(
            info.requirements, info.signals, Clock(info.step_seconds)
        ).conjuncts

    def findings(self, evidence: Mapping[str, int]) -> Iterator[Finding]:
        for name, conjuncts in self._conjuncts.items():
            for extra, conjunct in zip(
                coverage_names(name, len(conjuncts)), conjuncts, strict=True
            ):
                subject = f"the requirement {name!r}"
                if len(conjuncts) > 1:
                    subject = f"the part `{conjunct.text:.120}` of {subject}"
                counts = {each: evidence.get(_key(extra, each), 0) for each in Coverage}
                if notice := _notice(name, subject, counts, evidence.get(_BROKEN + name, 0)):
                    yield Finding.of(f"coverage of {name}", notice)


def _notice(name: str, subject: str, counts: Mapping[Coverage, int], broken: int) -> Notice | None:
    """An episode whose condition never held is a true pass. An open one may be a failure."""
    episodes, still_open = sum(counts.values()), counts[Coverage.OPEN]
    breakable, met_early = counts[Coverage.BREAKABLE], counts[Coverage.MET_EARLY]
    tested, about = breakable + met_early, {"requirement": name, "subject": subject}
    if episodes and not tested:
        return REQUIREMENT_UNTESTED(**about, episodes=episodes)
    # Where a condition arises at any time, some episodes always end too soon after it. Those
    # are taken to go as the breakable ones did, if enough of these exist to go by, and if that
    # would not even double the number of failures.
    hidden = min(still_open, (still_open + met_early) * broken / max(breakable, 1))
    if still_open > breakable or hidden > broken:
        return REQUIREMENT_OPEN(**about, open=still_open, breakable=breakable)
    if 2 * tested < episodes:
        return REQUIREMENT_SELDOM_TESTED(**about, tested=tested, episodes=episodes)
    return None


def _key(extra: str, coverage: Coverage) -> str:
    return f"{extra} {coverage.name.lower()}"


def undisturbed_finding(
    name: str, results: Results, implausible_rate: float, is_declared: bool = True
) -> Finding:
    """`results` are those of random cases on which no disturbance acted.

    Only a formula that the user declared is suspected when nearly all of them break it.
    """
    margins = results.extras[margin_name(name)][results.complete]
    broken, least = int((margins < 0).sum()), float(np.min(margins, initial=UNBOUNDED))
    title, is_finite = f"requirement {name}", abs(least) < UNBOUNDED
    if not broken:
        margin = f"; its least margin is {least:.3g}" if is_finite else ""
        detail = (
            f"Undisturbed, the agent meets {name!r} in all of {len(margins)} random cases{margin}."
        )
        return Finding(name=title, passed=True, detail=detail)
    notice = BROKEN_UNDISTURBED(
        requirement=name,
        broken=broken,
        cases=len(margins),
        margins=f", with margins down to {least:.3g}" if is_finite else "",
    )
    if not is_declared or broken < implausible_rate * len(margins):
        return Finding.of(title, notice)
    detail = f"{notice.message[:-1]}, which leaves nothing to search for; check its formula."
    return Finding(name=title, passed=False, detail=detail)
