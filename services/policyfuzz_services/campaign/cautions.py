"""The cautions about a set-up: what limits how far the results of its episodes can be trusted.

Campaigns and measurements both count *evidence* in their episodes, and turn the counts into
findings and notices here.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from policyfuzz_services.domain import failures
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.formulas.coverage import Coverage
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.notices import environments as kinds
from policyfuzz_services.domain.notices.campaigns import PREFLIGHT_SKIPPED, RAN_ALONE
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding, Manifest
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.robot.suite.record import suite_notice

_ROLES = ("agent", "validator")
_BROKEN_PREFIX = "broken "


def count_evidence(results: Results) -> Counter[str]:
    """Counts the episodes that bear on the set-up, such as crashes and early truncations.

    The counts can be summed over batches. Those of an older checkpoint lack some of the keys.
    """
    evidence = _count_requirement_evidence(results)
    cut_short = results.has(Flag.CUT_SHORT) & results.passed
    by_requirement = results.crashed & (results.extras.get(failures.MET_CRASH_RULE, 1) == 0)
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


def broken_counts(requirements: Mapping[str, str], evidence: Mapping[str, int]) -> dict[str, int]:
    """Returns how many episodes broke each requirement."""
    return {name: evidence.get(_BROKEN_PREFIX + name, 0) for name in requirements}


class SetupCautions:
    """Builds the warnings about a set-up, from its declarations and what its episodes showed."""

    def __init__(self, manifest: Manifest, simulation: Simulation) -> None:
        """Has the simulation examine the environment's declarations, unless it is external."""
        spec, info = manifest.spec, manifest.environment
        self._spec, self._horizon, self._suite = spec, info.horizon, suite_notice(manifest)
        requirements = Requirements(info.requirements, info.signals, Clock(info.step_seconds))
        self._conjuncts = requirements.conjuncts
        self._examined: list[Finding] = []
        if not info.external:
            try:
                self._examined += simulation.examine(spec.agent_env)
            except EpisodeError as error:
                self._examined.append(
                    Finding.of("declarations", kinds.SETUP_UNEXAMINED(error=error))
                )
        key = spec.env.crash.info if spec.env.crash else None
        if key and not any(finding.name == INFO_KEY for finding in self._examined):
            self._examined.insert(0, Finding.of(INFO_KEY, kinds.INFO_KEY_UNSEEN(key=key)))

    def findings(self, evidence: Mapping[str, int]) -> list[Finding]:
        """Returns the findings about the set-up, in the light of the counts of `count_evidence`."""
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
        for finding in self._examined:
            if finding.name in settled:
                finding = Finding(name=finding.name, passed=True, detail=settled[finding.name])
            findings.append(finding)
        return [*findings, *self._ending_findings(evidence), *self._coverage_findings(evidence)]

    def notices(self, evidence: Mapping[str, int]) -> list[Notice]:
        """Returns the notices about the set-up that a result with this evidence must carry."""
        notices = [self._suite] if self._suite else []
        for finding in self.findings(evidence):
            notices += (
                finding.notices if finding.passed else [kinds.SETUP_REFUTED(detail=finding.detail)]
            )
        if self._spec.force:
            notices.append(PREFLIGHT_SKIPPED())
        if evidence.get("alone"):
            notices.append(RAN_ALONE())
        return notices

    def _ending_findings(self, evidence: Mapping[str, int]) -> Iterator[Finding]:
        """Yields findings about episodes that ended before the horizon and count as passes."""
        if count := evidence.get("unjudged"):
            crash = self._spec.env.crash
            kind = (
                kinds.EARLIER_CRASH_RULE
                if crash and crash.replaces_known
                else kinds.UNJUDGED_ENDING
            )
            yield Finding.of("terminations", kind(episodes=count))
        if count := evidence.get("cut_short"):
            mean_steps = round(evidence["cut_short_steps"] / count)
            notice = kinds.CUT_SHORT(episodes=count, horizon=self._horizon, mean_steps=mean_steps)
            yield Finding.of("truncations", notice)

    def _coverage_findings(self, evidence: Mapping[str, int]) -> Iterator[Finding]:
        """Yields a finding for each conjunct of a requirement that episodes tested too little."""
        for name, conjuncts in self._conjuncts.items():
            columns = failures.coverage_names(name, len(conjuncts))
            broken = evidence.get(_BROKEN_PREFIX + name, 0)
            for column, conjunct in zip(columns, conjuncts, strict=True):
                subject = f"the requirement {name!r}"
                if len(conjuncts) > 1:
                    subject = f"the part `{conjunct.text:.120}` of {subject}"
                counts = {kind: evidence.get(_coverage_key(column, kind), 0) for kind in Coverage}
                if notice := _coverage_notice(name, subject, counts, broken):
                    yield Finding.of(f"coverage of {name}", notice)


def _count_requirement_evidence(results: Results) -> Counter[str]:
    """Counts the episodes that broke each requirement, and those of each `Coverage`."""
    evidence, prefix = Counter[str](), failures.margin_name("")
    if failures.BROKEN_AT not in results.extras:
        return evidence
    for key, column in results.extras.items():
        if key.startswith(prefix):
            evidence[_BROKEN_PREFIX + key.removeprefix(prefix)] = int((column < 0).sum())
        elif key.startswith(failures.COVERAGE_PREFIX):
            # A crash that left it untested hides nothing, since it counts as a failure anyway.
            counted = column[results.passed | (column >= Coverage.MET_EARLY)]
            for kind in Coverage:
                evidence[_coverage_key(key, kind)] = int((counted == kind).sum())
    return evidence


def _coverage_notice(
    name: str, subject: str, counts: Mapping[Coverage, int], broken: int
) -> Notice | None:
    """Returns the notice for a requirement that was never or seldom tested, or often undecided.

    An episode in which its condition never held is a true pass. An *open* episode ended before the
    requirement was met or broken, and may be a failure.
    """
    episodes, still_open = sum(counts.values()), counts[Coverage.OPEN]
    breakable, met_early = counts[Coverage.BREAKABLE], counts[Coverage.MET_EARLY]
    tested, facts = breakable + met_early, {"requirement": name, "subject": subject}
    if episodes and not tested:
        return kinds.REQUIREMENT_UNTESTED(**facts, episodes=episodes)
    # Where a condition arises at any time, some episodes always end too soon after it. Those
    # are taken to go as the breakable ones did, if enough of these exist to go by, and if that
    # would not even double the number of failures.
    hidden = min(still_open, (still_open + met_early) * broken / max(breakable, 1))
    if still_open > breakable or hidden > broken:
        return kinds.REQUIREMENT_OPEN(**facts, open=still_open, breakable=breakable)
    if 2 * tested < episodes:
        return kinds.REQUIREMENT_SELDOM_TESTED(**facts, tested=tested, episodes=episodes)
    return None


def _coverage_key(column: str, coverage: Coverage) -> str:
    """Returns the key of the evidence that counts one value of a column of coverage."""
    return f"{column} {coverage.name.lower()}"
