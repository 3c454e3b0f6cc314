"""What limits how far the results of a set-up can be trusted, for campaigns and estimates alike."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from policyfuzz_services.campaign.requirement_findings import (
    requirement_cautions,
    requirement_evidence,
)
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.notices.campaigns import PREFLIGHT_SKIPPED, RAN_ALONE
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Flag, Results
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.summary import CRASH_RULE, INFO_KEY, Finding, Manifest

_ROLES = ("agent", "validator")


def evidence_in(results: Results) -> Counter[str]:
    evidence = requirement_evidence(results)
    evidence.update(
        complete=int(results.complete.sum()),
        crashes=int(results.crashed.sum()),
        unjudged=int((results.has(Flag.UNJUDGED_END) & results.passed).sum()),
        with_info_key=int(results.has(Flag.INFO_KEY_SEEN).sum()),
        alone=int(results.has(Flag.RAN_ALONE).sum()),
    )
    return evidence


class SetupCautions:
    """Open questions about a set-up, which its episodes may settle or add to."""

    def __init__(self, manifest: Manifest, simulation: Simulation) -> None:
        self._spec = spec = manifest.spec
        self._requirements = manifest.environment.requirements
        self._examined: dict[str, Finding] = {}
        if key := spec.env.crash and spec.env.crash.info:
            detail = f"No step's info had the key {key!r}, which the crash rule names."
            self._examined[INFO_KEY] = _caution(INFO_KEY, detail)
        # Random actions may break an environment that the agent never would.
        with suppress(EpisodeError):
            if not manifest.environment.external:
                found = simulation.examine(spec.env.seen_by(spec.agent))
                self._examined |= {finding.name: finding for finding in found}

    def findings(self, evidence: Mapping[str, int]) -> list[Finding]:
        findings = [
            Finding.of(f"{role} conversion", notice)
            for role, policy in zip(_ROLES, self._spec.policies, strict=False)
            for notice in policy.notices
        ]
        settled = {}
        if evidence.get("crashes"):
            settled[CRASH_RULE] = "The agent's episodes meet the crash rule."
        if evidence.get("with_info_key"):
            settled[INFO_KEY] = "The info has the key that the crash rule names."
        findings += [
            Finding(name=name, passed=True, detail=settled[name]) if name in settled else finding
            for name, finding in self._examined.items()
        ]
        if count := evidence.get("unjudged"):
            detail = (
                f"{count:,} of the episodes terminated and count as passes, since the declared "
                "crash rule does not cover that ending; if it is a failure, such as a fall, add it "
                "to env.crash, as with `terminated: true`."
            )
            findings.append(_caution("terminations", detail))
        return [*findings, *requirement_cautions(self._requirements, evidence)]

    def notices(self, evidence: Mapping[str, int]) -> list[Notice]:
        notices = [notice for finding in self.findings(evidence) for notice in finding.notices]
        if self._spec.force:
            notices.append(PREFLIGHT_SKIPPED())
        if evidence.get("alone"):
            notices.append(RAN_ALONE())
        return notices


def _caution(name: str, detail: str) -> Finding:
    return Finding(name=name, passed=True, caution=True, detail=detail)
