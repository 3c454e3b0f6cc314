"""What limits how far the results of a set-up can be trusted, for campaigns and estimates alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from policyfuzz_services.campaign.requirement_findings import (
    RequirementFindings,
    requirement_evidence,
)
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.margins import MET_CRASH_RULE
from policyfuzz_services.domain.notices.campaigns import PREFLIGHT_SKIPPED, RAN_ALONE
from policyfuzz_services.domain.notices.environments import (
    CUT_SHORT,
    EARLIER_CRASH_RULE,
    INFO_KEY_UNSEEN,
    SETUP_REFUTED,
    SETUP_UNEXAMINED,
    UNJUDGED_ENDING,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding, Manifest

_ROLES = ("agent", "validator")


def evidence_in(results: Results) -> Counter[str]:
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


def about_crash_rule(evidence: Counter[str]) -> Counter[str]:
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
