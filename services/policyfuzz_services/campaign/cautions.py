"""What limits how far the results of a set-up can be trusted, for campaigns and estimates alike.

What episodes show about the requirements themselves.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.failures import (
    BROKEN_AT,
    COVERAGE_PREFIX,
    MET_CRASH_RULE,
    UNBOUNDED,
    coverage_names,
    margin_name,
)
from policyfuzz_services.domain.formulas.coverage import Coverage
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.notices.campaigns import PREFLIGHT_SKIPPED, RAN_ALONE
from policyfuzz_services.domain.notices.environments import (
    BROKEN_UNDISTURBED,
    CUT_SHORT,
    EARLIER_CRASH_RULE,
    INFO_KEY_UNSEEN,
    REQUIREMENT_OPEN,
    REQUIREMENT_SELDOM_TESTED,
    REQUIREMENT_UNTESTED,
    SETUP_REFUTED,
    SETUP_UNEXAMINED,
    UNJUDGED_ENDING,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding, Manifest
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


_ROLES = ("agent", "validator")


def count_evidence(results: Results) -> Counter[str]:
    """Returns counts that can be summed over batches. Older checkpoints lack some of the keys."""
    evidence = requirement_evidence(results)
    cut_short = results.has(Flag.CUT_SHORT) & results.passed
    by_requirement = results.crashed & (results.extras.get(MET_CRASH_RULE, 1) == 0)
    evidence.update(
        complete=int(results.complete.sum()),
        crashes=int(results.crashed.sum()),
        crashes_by_requirement=int(by_requirement.sum()),
        unjudged=int((results.has(Flag.UNJUDGED_END) & results.passed).sum()),
        cut_short=int(cut_short.sum()),
        cut_short_steps=int(results.steps[cut_short].sum()),
        with_info_key=int(results.has(Flag.INFO_KEY_SEEN).sum()),
        alone=int(results.has(Flag.RAN_ALONE).sum()),
    )
    return evidence


def crash_rule_evidence(evidence: Counter[str]) -> Counter[str]:
    """Returns the counts that show a crash rule to work, whatever the agent and the cases were."""
    keys = ("crashes", "crashes_by_requirement", "with_info_key")
    return Counter({key: evidence[key] for key in keys})


class SetupCautions:
    """Open questions about a set-up, which its episodes may settle or add to."""

    def __init__(self, manifest: Manifest, simulation: Simulation) -> None:
        self._spec = spec = manifest.spec
        self._horizon = manifest.environment.horizon
        self._requirements = RequirementFindings(manifest.environment)
        self._examined: list[Finding] = []
        if not manifest.environment.external:
            try:
                self._examined += simulation.examine(spec.agent_env)
            except EpisodeError as error:
                self._examined.append(Finding.of("declarations", SETUP_UNEXAMINED(error=error)))
        key = spec.env.crash and spec.env.crash.info
        if key and not any(finding.name == INFO_KEY for finding in self._examined):
            self._examined.insert(0, Finding.of(INFO_KEY, INFO_KEY_UNSEEN(key=key)))

    def findings(self, evidence: Mapping[str, int]) -> list[Finding]:
        findings = [
            Finding.of(f"{role} conversion", notice)
            for role, policy in zip(_ROLES, self._spec.policies, strict=False)
            for notice in policy.notices
        ]
        settled = {}
        if evidence.get("crashes", 0) > evidence.get("crashes_by_requirement", 0):
            settled[CRASH_RULE] = "The agent's episodes meet the crash rule."
        if evidence.get("with_info_key"):
            settled[INFO_KEY] = "The info has the key that the crash rule names."
        findings += [
            Finding(name=own.name, passed=True, detail=settled[own.name])
            if own.name in settled
            else own
            for own in self._examined
        ]
        return [*findings, *self._endings(evidence), *self._requirements.findings(evidence)]

    def notices(self, evidence: Mapping[str, int]) -> list[Notice]:
        notices: list[Notice] = []
        for finding in self.findings(evidence):
            notices += finding.notices if finding.passed else [SETUP_REFUTED(detail=finding.detail)]
        if self._spec.force:
            notices.append(PREFLIGHT_SKIPPED())
        if evidence.get("alone"):
            notices.append(RAN_ALONE())
        return notices

    def _endings(self, evidence: Mapping[str, int]) -> Iterator[Finding]:
        if count := evidence.get("unjudged"):
            crash = self._spec.env.crash
            kind = EARLIER_CRASH_RULE if crash and crash.replaces_known else UNJUDGED_ENDING
            yield Finding.of("terminations", kind(episodes=count))
        if count := evidence.get("cut_short"):
            mean_steps = round(evidence["cut_short_steps"] / count)
            notice = CUT_SHORT(episodes=count, horizon=self._horizon, mean_steps=mean_steps)
            yield Finding.of("truncations", notice)
