"""The verdict on the crash rule and on each requirement, from all that a campaign has stored.

Chooses, among the results that a campaign has stored, those that its verdict rests on.

The results that a campaign has stored beside those which its report opens with.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN, UNBOUNDED
from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.summary import Overview
from policyfuzz_services.jobs.envelope import report as envelope_text
from policyfuzz_services.jobs.envelope.models import ENVELOPES, Envelope
from policyfuzz_services.jobs.estimate import report as estimate_text
from policyfuzz_services.jobs.estimate.models import ESTIMATES, Estimate
from policyfuzz_services.jobs.estimate.report import estimate_gate_sentence
from policyfuzz_services.jobs.signoff.models import VERDICTS, SignoffPlan, Verdict
from policyfuzz_services.jobs.signoff.report import signoff_gate_sentence
from policyfuzz_services.metrics.analysis.falls import crash_is_fall
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.job_results import (
    PLAN_FILE,
    SIGNOFF,
    ResultSeries,
    content_digest,
)
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words, percent
from policyfuzz_services.reporting.tables import Cell, Table
from policyfuzz_services.runtime.files import ModelT, damaged_file_error, parse_document


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A campaign's estimates and envelopes, oldest first, and those that its report opens with."""

    estimates: list[Estimate] = field(default_factory=list)
    envelopes: list[Envelope] = field(default_factory=list)
    estimate: Estimate | None = None
    envelope: Envelope | None = None
    verdict: Verdict | None = None
    """The latest sign-off's. `estimate` and `envelope` are then its own."""

    @property
    def later_estimates(self) -> list[Estimate]:
        return _after(self.estimates, self.estimate)

    @property
    def later_envelopes(self) -> list[Envelope]:
        return _after(self.envelopes, self.envelope)


def read_evidence(folder: Path) -> Evidence:
    paths = [f"{SIGNOFF}/{file.name}" for file in (folder / SIGNOFF).glob("*.json")]
    return read_evidence_from(paths, lambda path: (folder / path).read_bytes(), folder)


def read_evidence_from(
    paths: Collection[str], read: Callable[[str], bytes], place: Path = Path()
) -> Evidence:
    """Reads the results from paths relative to a campaign's folder, which messages call `place`.

    Raises:
        SetupError: One is damaged or missing. Leaving it out could hide a failed gate.
    """

    def parsed(path: str, data: bytes, model: type[ModelT], remedy: str) -> ModelT:
        try:
            return parse_document(data, model, str(place / path))
        except (ValueError, KeyError, TypeError) as error:
            raise damaged_file_error(place / path, error, remedy) from error

    def by_digest(series: ResultSeries[ModelT]) -> dict[str, ModelT]:
        results: dict[str, ModelT] = {}
        for path in series.among(paths):
            digest = content_digest(data := read(path))
            # One that was stored again counts as the later.
            results.pop(digest, None)
            results[digest] = parsed(path, data, series.model, series.remedy)
        return results

    estimates, envelopes = by_digest(ESTIMATES), by_digest(ENVELOPES)
    verdict = next(reversed(by_digest(VERDICTS).values()), None)
    if not verdict and PLAN_FILE in paths:
        plan = parsed(PLAN_FILE, read(PLAN_FILE), SignoffPlan, VERDICTS.remedy)
        verdict = _verdict_of_earlier_release(plan, estimates, envelopes)
    if verdict and verdict.estimate not in estimates:
        raise SetupError(
            f"The estimate of the sign-off in {place / SIGNOFF} is missing or damaged; run "
            "policyfuzz signoff again."
        )
    estimate: Estimate | None
    if verdict:
        estimate, envelope = estimates[verdict.estimate], envelopes.get(verdict.envelope or "")
    else:
        estimate, envelope = _strongest(list(estimates.values())), None
    return Evidence(
        estimates=list(estimates.values()),
        envelopes=list(envelopes.values()),
        estimate=estimate,
        envelope=envelope or next(reversed(envelopes.values()), None),
        verdict=verdict,
    )


def _strongest(estimates: list[Estimate]) -> Estimate | None:
    """Returns the largest of those that asked what the latest did, so that a glance hides none."""
    if not estimates:
        return None
    latest = estimates[-1]
    alike = [e for e in estimates if (e.identity, e.at_most) == (latest.identity, latest.at_most)]
    return max(reversed(alike), key=lambda estimate: estimate.episodes)


def _verdict_of_earlier_release(
    plan: SignoffPlan, estimates: dict[str, Estimate], envelopes: dict[str, Envelope]
) -> Verdict | None:
    """Returns the verdict of a finished sign-off that stored none: that of its one estimate."""
    if plan.identity or "estimate" not in plan.spent or not estimates:
        return None
    digest, estimate = next(iter(estimates.items()))
    return Verdict(
        estimate=digest,
        envelope=next(iter(envelopes), None),
        evidence=estimate.evidence,
        gate=estimate.gate,
    )


def _after(results: list[ModelT], chosen: ModelT | None) -> list[ModelT]:
    places = [place for place, result in enumerate(results) if result is chosen]
    return results[places[0] + 1 :] if places else []


def history_section(evidence: Evidence) -> Section:
    blocks: list[Block | None] = [estimates_table(evidence)]
    if evidence.later_envelopes:
        latest = evidence.later_envelopes[-1]
        sentences = [
            "An envelope was measured after the sign-off.",
            *envelope_text.envelope_summary(latest),
        ]
        blocks += [" ".join(sentences), envelope_text.limits_table(latest)]
    return Section("Other results", blocks).prefixed("other-")


def estimates_table(evidence: Evidence) -> Table | None:
    """Returns a row for each estimate, if there is more than one."""
    if len(evidence.estimates) < 2:
        return None
    rows: list[list[Cell]] = [
        [
            f"{number}{' (the verdict rests on it)' if found is evidence.estimate else ''}",
            found.episodes or found.tests,
            estimate_text.brief_rate_text(found),
            _gate(found),
        ]
        for number, found in enumerate(evidence.estimates, 1)
    ]
    note = "Oldest first. Estimates with one seed share their first cases."
    return Table("estimates", "All estimates", ["Estimate", "Tests", "Rate", "Gate"], rows, note)


def later_failure(evidence: Evidence) -> list[str]:
    """Returns a sentence if an estimate has failed its gate since a sign-off that did not."""
    failed = [found for found in evidence.later_estimates if found.gate == "fail"]
    if not failed or (evidence.verdict or evidence.estimate or failed[-1]).gate == "fail":
        return []
    return [f"An estimate has been made since. {estimate_gate_sentence(failed[-1])}"]


def _gate(found: Estimate) -> str:
    return f"{found.gate} at {percent(found.at_most)}" if found.at_most else "none"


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
            sentences.append(signoff_gate_sentence(verdict, estimate))
        elif estimate and estimate.gate:
            sentences.append(estimate_gate_sentence(estimate))
        sentences += later_failure(self.evidence)
        finders = {name for check in self._formulas for name in self._other_finders(check)}
        if finders and not self.profile.summary.unique_crashes:
            sentences.append(f"The agent fails in cases of {join_words(sorted(finders))}.")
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
        return {CRASH_RULE_MARGIN: asks} | manifest.environment.requirements

    def _count(self, name: str) -> int:
        profile = self.profile
        return (
            profile.met_crash_rule
            if name == CRASH_RULE_MARGIN
            else profile.summary.broken.get(name, 0)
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
            return f"broken in {format_count(count, 'test')}"
        least = self.profile.summary.least_margins.get(name, UNBOUNDED)
        text = f"held, by at least {format_number(least)}" if abs(least) < UNBOUNDED else "held"
        finders = self._other_finders(name)
        return text + f"; broken in {join_words(finders)}" * bool(finders)
