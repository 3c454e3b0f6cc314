"""Scores a monitor on episodes that had no part in making it."""

from pathlib import Path

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.monitor import windows
from policyfuzz_services.jobs.monitor.episode_index import EpisodeIndex, Listings, Part
from policyfuzz_services.jobs.monitor.episode_loader import EpisodeLoader, Sample
from policyfuzz_services.jobs.monitor.models import (
    Baseline,
    EpisodeScores,
    Evaluation,
    Warnings,
    Windows,
    WindowScores,
)
from policyfuzz_services.jobs.monitor.notices import FEW_CRASH_LINEAGES, MONITOR_OF_OTHER_AGENT
from policyfuzz_services.metrics.store.job_results import MONITORS
from policyfuzz_services.monitor.model import Monitor
from policyfuzz_services.monitor.steps import monitored_spaces
from policyfuzz_services.rollout.random_cases import held_out_notices

NO_ALARM = -1
_CURVE_POINTS = 100
_FEW_CRASHES = 30


def refuse_unfit(monitor: Monitor, index: EpisodeIndex) -> None:
    monitor.refuse_other(monitored_spaces(index.manifest.environment))


def evaluate(monitor: Monitor, file: Path, loader: EpisodeLoader, episodes: int) -> Evaluation:
    """Follows up to `episodes` crashes and as many passes; TodyNet is also scored on windows."""
    index, own = loader.index, monitor.description
    listings = index.listings()
    is_related = bool(np.isin(listings.roots, monitor.seen).any())
    held_out = listings.of_part(Part.TEST) if is_related else listings
    held_out = held_out[~np.isin(held_out.hashes, monitor.seen)]
    if not len(held_out):
        raise SetupError(
            f"The monitor has learned from all that could test it in {index.path}; "
            "run a campaign with another --seed."
        )
    warnings = baseline = None
    if episodes:
        sample = loader.sample(held_out, episodes, episodes, "testing")
        judge = _Judge(sample, held_out, index.strategies, own.lead)
        risks = map(monitor.network.follow, loader.counted("following episodes", sample.episodes))
        warnings = judge.warnings([risk > own.threshold for risk in risks])
        if rule := own.tripwire:
            alarms = [rule.signal(rows) > rule.level for rows in sample.episodes]
            baseline = Baseline(rule=str(rule), episodes=judge.warnings(alarms))
    on_windows = _windows(monitor, loader, held_out) if own.model == "todynet" else None
    # Another folder's monitor may have the name of one of this folder's.
    is_at_home = file.parent.resolve() == (index.path / MONITORS).resolve()
    return Evaluation(
        name=file.stem if is_at_home else f"{file.stem}-{monitor.name}",
        file=str(file),
        model=own.model,
        trained_on=own.strategy,
        training=own.training,
        threshold=own.threshold,
        lead=own.lead,
        false_alarms_allowed=own.false_alarms,
        tested_on="test part" if is_related else "all",
        episodes=warnings,
        baseline=baseline,
        windows=on_windows,
        notices=_notices(monitor, index, held_out),
    )


def warning_time(alarms: Array) -> int:
    """The steps from an episode's first alarm to its end."""
    return len(alarms) - 1 - int(alarms.argmax()) if alarms.any() else NO_ALARM


class _Judge:
    def __init__(self, sample: Sample, found: Listings, strategies: list[str], lead: int) -> None:
        self._listings = listings = sample.listings
        self._lead = lead
        self._verdicts = {"confirmed": ~listings.unconfirmed, "unconfirmed": listings.unconfirmed}
        # A trajectory counts for every strategy that found it.
        self._strategies = {
            name: np.isin(listings.hashes, found.hashes[found.strategies == name])
            for name in strategies
        }

    def warnings(self, alarms: list[Array]) -> Warnings:
        times, crashed = np.array([warning_time(own) for own in alarms]), self._listings.crashed
        by_verdict = {
            name: self._scores(times, crashed & of) for name, of in self._verdicts.items()
        }
        return Warnings(
            overall=self._scores(times, np.ones_like(crashed)),
            by_verdict=by_verdict if self._listings.unconfirmed.any() else {},
            by_strategy={name: self._scores(times, of) for name, of in self._strategies.items()},
            recall_by_lead=self._curve(times[crashed]) if crashed.any() else {},
        )

    def _scores(self, times: Array, among: Array) -> EpisodeScores:
        crashed = self._listings.crashed
        crashes, passes = times[among & crashed], times[among & ~crashed]
        warned = crashes[crashes != NO_ALARM]
        return EpisodeScores(
            crashes=len(crashes),
            passes=len(passes),
            recall=_share(crashes >= self._lead),
            false_alarms=_share(passes != NO_ALARM),
            median_warning=float(np.median(warned)) if len(warned) else None,
        )

    def _curve(self, times: Array) -> dict[int, float]:
        longest = int(self._listings.steps[self._listings.crashed].max())
        spread = np.linspace(0, longest + 1, _CURVE_POINTS).round().astype(int)
        leads = np.union1d(spread, [self._lead]).tolist()
        return {lead: float(np.mean(times >= lead)) for lead in leads}


def _windows(monitor: Monitor, loader: EpisodeLoader, held_out: Listings) -> Windows:
    usable, names = windows.usable(held_out), loader.index.strategies
    return Windows(
        overall=_window_scores(monitor, loader, usable, "testing"),
        by_strategy={
            name: _window_scores(
                monitor, loader, usable[usable.strategies == name], f"testing on {name}"
            )
            for name in names
        },
    )


def _window_scores(
    monitor: Monitor, loader: EpisodeLoader, listings: Listings, purpose: str
) -> WindowScores:
    sample = loader.sample(listings, windows.CRASHES // 5, windows.PASSES // 5, purpose)
    ends = zip(
        loader.counted("classifying windows", sample.episodes),
        windows.window_ends(sample),
        strict=True,
    )
    risks = np.array([monitor.network.risks_at(rows, end[None])[0] for rows, end in ends])
    alarms, crashed = risks > monitor.description.threshold, sample.listings.crashed
    return WindowScores(
        crashes=int(crashed.sum()),
        passes=int((~crashed).sum()),
        accuracy=_share(alarms == crashed),
        false_positive_rate=_share(alarms[~crashed]),
    )


def _notices(monitor: Monitor, index: EpisodeIndex, held_out: Listings) -> list[Notice]:
    notices = held_out_notices(index.manifest.spec, index.manifest.environment.input_space)
    if monitor.description.agent != index.manifest.spec.agent.policy:
        notices.append(MONITOR_OF_OTHER_AGENT())
    crashes = held_out[held_out.crashed].distinct()
    if (roots := len(np.unique(crashes.roots))) < _FEW_CRASHES:
        notices.append(FEW_CRASH_LINEAGES(roots=roots))
    return notices


def _share(marks: Array) -> float | None:
    return float(marks.mean()) if len(marks) else None
