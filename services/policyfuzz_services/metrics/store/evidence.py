"""Chooses, among the results that a campaign has stored, those that its verdict rests on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.signoff import SignoffPlan, Verdict
from policyfuzz_services.metrics.store.job_results import (
    ENVELOPES,
    ESTIMATES,
    PLAN_FILE,
    SIGNOFF,
    VERDICTS,
    ResultSeries,
    digest_of,
)
from policyfuzz_services.runtime.documents import ModelT, damaged, parse_document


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


def evidence_in_folder(folder: Path) -> Evidence:
    paths = [f"{SIGNOFF}/{file.name}" for file in (folder / SIGNOFF).glob("*.json")]
    return evidence_among(paths, lambda path: (folder / path).read_bytes(), folder)


def evidence_among(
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
            raise damaged(place / path, error, remedy) from error

    def by_digest(series: ResultSeries[ModelT]) -> dict[str, ModelT]:
        results: dict[str, ModelT] = {}
        for path in series.among(paths):
            digest = digest_of(data := read(path))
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
