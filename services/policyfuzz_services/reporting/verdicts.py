"""The verdict on the crash rule and on each requirement, from all that a campaign has stored."""

from dataclasses import dataclass

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.margins import OF_CRASH_RULE, UNBOUNDED
from policyfuzz_services.domain.queries import Overview
from policyfuzz_services.metrics.analysis.concepts import crash_is_fall
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.evidence import Evidence
from policyfuzz_services.reporting import estimate_text, gate_text
from policyfuzz_services.reporting.history_section import later_failure
from policyfuzz_services.reporting.phrases import counted, listed, number, percent
from policyfuzz_services.reporting.tables import Table


@dataclass(frozen=True)
class Verdicts:
    profile: Profile | Overview
    evidence: Evidence

    @property
    def gate(self) -> Gate | None:
        decided = self.evidence.verdict or self.evidence.estimate
        return decided.gate if decided else None

    def opening(self) -> list[str]:
        """What has to be read before the search's own result."""
        sentences, estimate, verdict = [], self.evidence.estimate, self.evidence.verdict
        if estimate and verdict and verdict.gate:
            sentences.append(gate_text.of_signoff(verdict, estimate))
        elif estimate and estimate.gate:
            sentences.append(gate_text.of_estimate(estimate))
        sentences += later_failure(self.evidence)
        finders = {name for check in self._formulas for name in self._other_finders(check)}
        if finders and not self.profile.summary.unique_crashes:
            sentences.append(f"The agent fails in cases of {listed(sorted(finders))}.")
        return sentences

    def table(self) -> Table:
        rows = [
            [name, self._verdict(name), self._rate(name), self._search(name), formula]
            for name, formula in self._formulas.items()
        ]
        columns = ["Requirement", "Verdict", "Rate on random cases", "In the search", "It asks"]
        note = "Where no failure was found, one may still exist; the rate's 95% interval bounds it."
        return Table("verdicts", "Verdicts", columns, rows, note)

    @property
    def _formulas(self) -> dict[str, str]:
        manifest = self.profile.manifest
        env, asks = manifest.spec.env, "no crash, as the environment defines one"
        if crash_is_fall(env):
            asks = "no fall"
        elif env.crash:
            parts = env.crash.model_dump(exclude_defaults=True).items()
            asks = "never " + " or ".join(k if v is True else f"{k} {v}" for k, v in parts)
        return {OF_CRASH_RULE: asks} | manifest.environment.requirements

    def _count(self, name: str) -> int:
        profile = self.profile
        return (
            profile.met_crash_rule if name == OF_CRASH_RULE else profile.summary.broken.get(name, 0)
        )

    def _other_finders(self, name: str) -> list[str]:
        finders = []
        if self.evidence.envelope and self.evidence.envelope.broken.get(name):
            finders.append("the envelope")
        if (estimate := self.evidence.estimate) and (
            (name in estimate.rates and estimate.rates[name].rate > 0)
            or any(name in case.broken for case in estimate.likeliest)
        ):
            finders.append("the estimate")
        return finders

    def _verdict(self, name: str) -> str:
        is_broken = self._count(name) or self._other_finders(name)
        verdict, estimate = "Broken" if is_broken else "No failure found", self.evidence.estimate
        if not (estimate and estimate.at_most and (rate := estimate.rates.get(name))):
            return verdict
        limit = percent(estimate.at_most)
        if rate.high < estimate.at_most:
            if self.gate == "inconclusive" and estimate.evidence == "pass":
                return f"{verdict}; below {limit} unless a notice applies"
            return f"{verdict}; below {limit}"
        is_above = rate.low > estimate.at_most
        return f"{verdict}; {'above' if is_above else 'not shown to be below'} {limit}"

    def _rate(self, name: str) -> str:
        rate = self.evidence.estimate and self.evidence.estimate.rates.get(name)
        return estimate_text.brief_rate_text(rate) if rate else "not measured"

    def _search(self, name: str) -> str:
        if count := self._count(name):
            return f"broken in {counted(count, 'test')}"
        least = self.profile.summary.least_margins.get(name, UNBOUNDED)
        text = f"held, by at least {number(least)}" if abs(least) < UNBOUNDED else "held"
        finders = self._other_finders(name)
        return text + f"; broken in {listed(finders)}" * bool(finders)
