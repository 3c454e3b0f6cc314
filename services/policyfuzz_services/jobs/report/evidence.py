"""Chooses the stored results that a campaign's verdict rests on, and states that verdict."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN, UNBOUNDED
from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.summary import Overview
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.envelope.models import ENVELOPES, Envelope
from policyfuzz_services.jobs.envelope.report import envelope_summary, limits_table
from policyfuzz_services.jobs.estimate.models import ESTIMATES, Estimate
from policyfuzz_services.jobs.estimate.report import brief_rate_text, estimate_gate_sentence
from policyfuzz_services.jobs.signoff.models import VERDICTS, SignoffPlan, Verdict
from policyfuzz_services.jobs.signoff.report import signoff_gate_sentence
from policyfuzz_services.metrics.analysis.profile import Profile
from policyfuzz_services.metrics.store.job_results import (
    PLAN_FILE,
    SIGNOFF,
    Attachments,
    ResultSeries,
    content_digest,
)
from policyfuzz_services.reporting.endings import CrashWords, format_ending_counts
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Cell, Table, fold_if_long
from policyfuzz_services.runtime.files import ModelT, damaged_file_error, parse_document
from policyfuzz_services.runtime.upgrade import implied_verdict

_LONGEST_OPEN_FORMULA = 120


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """A campaign's estimates and envelopes, oldest first, and those that its report opens with."""

    estimates: list[Estimate] = field(default_factory=list)
    envelopes: list[Envelope] = field(default_factory=list)
    estimate: Estimate | None = None
    """The estimate that the verdict rests on."""
    envelope: Envelope | None = None
    """The envelope that the report shows."""
    verdict: Verdict | None = None
    """The latest sign-off's verdict. `estimate` and `envelope` are then that sign-off's."""

    @property
    def later_estimates(self) -> list[Estimate]:
        """The estimates that were stored after the one that the verdict rests on."""
        return list(itertools.dropwhile(lambda e: e is not self.estimate, self.estimates))[1:]


def read_evidence(folder: Path) -> Evidence:
    """Reads the estimates, the envelopes and the latest sign-off's verdict of a campaign."""
    files = Attachments(SIGNOFF, VERDICTS.remedy)
    names = {files.reference(name): name for name in files.names(folder, ".json")}
    return read_evidence_from(names, lambda path: files.read(folder, names[path]), folder)


def read_evidence_from(
    paths: Collection[str], read: Callable[[str], bytes], place: Path = Path()
) -> Evidence:
    """Reads a campaign's evidence through `read`, which takes one of its relative `paths`.

    Messages call the campaign's folder `place`.

    Raises:
        SetupError: A result is damaged or missing. Leaving it out could hide a failed gate.
    """

    def parse(path: str, data: bytes, model: type[ModelT], remedy: str) -> ModelT:
        """Parses a stored document, or raises SetupError with the remedy."""
        try:
            return parse_document(data, model, str(place / path))
        except (ValueError, KeyError, TypeError) as error:
            raise damaged_file_error(place / path, error, remedy) from error

    def read_by_digest(series: ResultSeries[ModelT]) -> dict[str, ModelT]:
        """Returns all results of a series by their digests, oldest first."""
        results: dict[str, ModelT] = {}
        for path in series.select_paths(paths):
            digest = content_digest(data := read(path))
            # A result that was stored again counts as the later one.
            results.pop(digest, None)
            results[digest] = parse(path, data, series.model, series.remedy)
        return results

    estimates, envelopes = read_by_digest(ESTIMATES), read_by_digest(ENVELOPES)
    verdict = next(reversed(read_by_digest(VERDICTS).values()), None)
    if not verdict and PLAN_FILE in paths:
        plan = parse(PLAN_FILE, read(PLAN_FILE), SignoffPlan, VERDICTS.remedy)
        documents = {digest: estimate.model_dump() for digest, estimate in estimates.items()}
        if implied := implied_verdict(plan.model_dump(), documents, list(envelopes)):
            verdict = Verdict.model_validate(implied)
    if verdict and verdict.estimate not in estimates:
        raise SetupError(
            f"The estimate of the sign-off in {place / SIGNOFF} is missing or damaged; run "
            "policyfuzz signoff again."
        )
    estimate: Estimate | None
    if verdict:
        estimate, envelope = estimates[verdict.estimate], envelopes.get(verdict.envelope or "")
    else:
        estimate, envelope = _strongest_estimate(list(estimates.values())), None
    return Evidence(
        estimates=list(estimates.values()),
        envelopes=list(envelopes.values()),
        estimate=estimate,
        envelope=envelope or next(reversed(envelopes.values()), None),
        verdict=verdict,
    )


def history_section(evidence: Evidence) -> Section:
    """Returns the section that lists all estimates, and any envelope newer than the sign-off."""
    blocks: list[Block | None] = [estimates_table(evidence)]
    if evidence.envelopes and (latest := evidence.envelopes[-1]) is not evidence.envelope:
        sentences = ["An envelope was measured after the sign-off.", *envelope_summary(latest)]
        blocks += [" ".join(sentences), limits_table(latest)]
    return Section("Other results", blocks).with_table_prefix("other-")


def estimates_table(evidence: Evidence) -> Table | None:
    """Returns a table with a row for each estimate, or None if there are fewer than two."""
    if len(evidence.estimates) < 2:
        return None
    rows: list[list[Cell]] = [
        [
            f"{number}{' (the verdict rests on it)' if e is evidence.estimate else ''}",
            e.episodes or e.tests,
            brief_rate_text(e),
            f"{e.gate} at {format_percent(e.at_most)}" if e.at_most else "none",
        ]
        for number, e in enumerate(evidence.estimates, 1)
    ]
    note = "Oldest first. Estimates with one seed share their first cases."
    return Table("estimates", "All estimates", ["Estimate", "Tests", "Rate", "Gate"], rows, note)


@dataclass(frozen=True)
class Verdicts:
    """The verdict on the crash rule and on each requirement, from a search and its evidence.

    A *check* is the crash rule or one requirement.
    """

    profile: Profile | Overview
    evidence: Evidence
    ended: Mapping[str, int]
    """The number of the search's tests that met each of a robot's endings."""

    @property
    def gate(self) -> Gate | None:
        """The gate of the sign-off, or else of the estimate; None if neither has one."""
        decided = self.evidence.verdict or self.evidence.estimate
        return decided.gate if decided else None

    def opening(self) -> list[str]:
        """Returns a report's first sentences: the gate, and failures beyond the search."""
        sentences, estimate, verdict = [], self.evidence.estimate, self.evidence.verdict
        if estimate and verdict and verdict.gate:
            sentences.append(signoff_gate_sentence(verdict, estimate))
        elif estimate and estimate.gate:
            sentences.append(estimate_gate_sentence(estimate))
        sentences += _later_failure_sentences(self.evidence)
        finders = {name for check in self._formulas for name in self._measurements_breaking(check)}
        if finders and not self.profile.summary.unique_crashes:
            sentences.append(f"The agent fails in cases of {join_words(sorted(finders))}.")
        return sentences

    def table(self) -> Table:
        """Returns a table with the verdict, the rate and the search's result for each check."""
        rows: list[list[Cell]] = [
            [
                name,
                self._verdict_cell(name),
                self._rate_cell(name),
                self._search_cell(name),
                fold_if_long("The formula", asks, _LONGEST_OPEN_FORMULA),
            ]
            for name, asks in self._formulas.items()
        ]
        columns = ["Requirement", "Verdict", "Rate on random cases", "In the search", "It asks"]
        note = "Where no failure was found, one may still exist; the rate's 95% interval bounds it."
        return Table("verdicts", "Verdicts", columns, rows, note)

    @property
    def _formulas(self) -> dict[str, str]:
        """The condition of the crash rule and then of each requirement, by name."""
        manifest = self.profile.manifest
        env, words = manifest.spec.env, CrashWords.of(manifest)
        asks, declared = words.demand, env.robot.endings if env.robot else {}
        if conditions := [f"{name} is {text}" for name, text in declared.items() if text]:
            asks += f", where {join_words(conditions)}"
        elif env.crash and not words.endings:
            parts = env.crash.model_dump(exclude_defaults=True).items()
            asks = "never " + " or ".join(k if v is True else f"{k} {v}" for k, v in parts)
        return words.existing({CRASH_RULE_MARGIN: asks} | manifest.environment.requirements)

    def _failures_in_search(self, name: str) -> int:
        """Returns how many tests of the search broke the named check."""
        if name == CRASH_RULE_MARGIN:
            return self.profile.met_crash_rule
        return self.profile.summary.broken.get(name, 0)

    def _measurements_breaking(self, name: str) -> list[str]:
        """Returns which of "the envelope" and "the estimate" saw the named check broken."""
        finders = []
        if self.evidence.envelope and self.evidence.envelope.broken.get(name):
            finders.append("the envelope")
        if (estimate := self.evidence.estimate) and (
            (name in estimate.rates and estimate.rates[name].rate > 0)
            or any(name in case.broken for case in estimate.likeliest)
        ):
            finders.append("the estimate")
        return finders

    def _verdict_cell(self, name: str) -> str:
        """Returns whether a check was broken anywhere, and how its rate compares with the limit."""
        is_broken = self._failures_in_search(name) or self._measurements_breaking(name)
        verdict, estimate = "Broken" if is_broken else "No failure found", self.evidence.estimate
        if not (estimate and estimate.at_most and (rate := estimate.rates.get(name))):
            return verdict
        limit = format_percent(estimate.at_most)
        if rate.high < estimate.at_most:
            if self.gate == "inconclusive" and estimate.evidence == "pass":
                return f"{verdict}; below {limit} unless a notice applies"
            return f"{verdict}; below {limit}"
        is_above = rate.low > estimate.at_most
        return f"{verdict}; {'above' if is_above else 'not shown to be below'} {limit}"

    def _rate_cell(self, name: str) -> str:
        """Returns a check's estimated failure rate as text, or "not measured"."""
        rate = self.evidence.estimate and self.evidence.estimate.rates.get(name)
        return brief_rate_text(rate) if rate else "not measured"

    def _search_cell(self, name: str) -> str:
        """Returns in how many tests the search broke a check, or by what margin it held."""
        if name == CRASH_RULE_MARGIN and any(self.ended.values()):
            return format_ending_counts(self.ended, "test")
        if count := self._failures_in_search(name):
            return f"broken in {format_count(count, 'test')}"
        least = self.profile.summary.least_margins.get(name, UNBOUNDED)
        text = f"held, by at least {format_number(least)}" if abs(least) < UNBOUNDED else "held"
        finders = self._measurements_breaking(name)
        return f"{text}; broken in {join_words(finders)}" if finders else text


def _strongest_estimate(estimates: list[Estimate]) -> Estimate | None:
    """Returns the largest estimate among those with the latest one's set-up, code and limit.

    A quick later estimate thus hides no thorough one.
    """
    if not estimates:
        return None
    latest = estimates[-1]
    alike = [e for e in estimates if (e.identity, e.at_most) == (latest.identity, latest.at_most)]
    return max(reversed(alike), key=lambda estimate: estimate.episodes)


def _later_failure_sentences(evidence: Evidence) -> list[str]:
    """Returns a sentence if a later estimate failed its gate while the report's verdict did not."""
    failed = [estimate for estimate in evidence.later_estimates if estimate.gate == "fail"]
    deciding = evidence.verdict or evidence.estimate
    if not failed or not deciding or deciding.gate == "fail":
        return []
    return [f"An estimate has been made since. {estimate_gate_sentence(failed[-1])}"]
