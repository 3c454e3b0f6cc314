"""Scores a monitor on episodes that had no part in making it."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.monitor import models
from policyfuzz_services.jobs.monitor.episodes import (
    TODYNET_CRASHES,
    TODYNET_PASSES,
    EpisodeIndex,
    EpisodeLoader,
    IndexedTests,
    Split,
)
from policyfuzz_services.jobs.monitor.notices import FEW_CRASH_LINEAGES, MONITOR_OF_OTHER_AGENT
from policyfuzz_services.monitor.model import Monitor
from policyfuzz_services.rollout.random_cases import held_out_notices

NO_ALARM = -1
_CURVE_POINTS = 100
_FEW_CRASHES = 30


def score_monitor(
    monitor: Monitor, name: str, file: Path, loader: EpisodeLoader, episodes: int
) -> models.Evaluation:
    """Scores a monitor on up to `episodes` held-out crashes and as many passes.

    TodyNet is also scored on one window of each episode, as in the study.
    """
    index, description = loader.index, monitor.description
    tests = index.tests()
    is_related = bool(np.isin(tests.roots, monitor.seen).any())
    held_out = tests.in_splits(Split.TEST) if is_related else tests
    held_out = held_out[~np.isin(held_out.hashes, monitor.seen)]
    if not len(held_out):
        raise SetupError(
            f"The monitor has learned from all that could test it in {index.path}; "
            "run a campaign with another --seed."
        )
    warnings = baseline = windows = None
    if episodes:
        sample = loader.load(held_out, episodes, episodes, "testing", remember=True)
        scorer = _AlarmScorer(sample.tests, held_out, index.strategies, description.lead)
        followed = loader.with_progress("following episodes", sample.episodes)
        risks = map(monitor.network.episode_risks, followed)
        warnings = scorer.score([risk > description.threshold for risk in risks])
        if rule := description.tripwire:
            alarms = [rule.signal(rows) > rule.level for rows in sample.episodes]
            baseline = models.Baseline(rule=str(rule), episodes=scorer.score(alarms))
    if description.model == "todynet":
        usable, score = held_out.usable_by_todynet(), partial(_score_windows, monitor, loader)
        overall = score(usable, "testing")
        by_strategy = {
            strategy: score(usable[usable.strategies == strategy], f"testing on {strategy}")
            for strategy in index.strategies
        }
        windows = models.Windows(overall=overall, by_strategy=by_strategy)
    return models.Evaluation(
        name=name,
        file=str(file),
        sha256=hashlib.sha256(file.read_bytes()).hexdigest(),
        model=description.model,
        trained_on=description.strategy,
        training=description.training,
        threshold=description.threshold,
        lead=description.lead,
        false_alarms_allowed=description.false_alarms,
        tested_on="test part" if is_related else "all",
        episodes=warnings,
        baseline=baseline,
        windows=windows,
        notices=_test_set_notices(monitor, index, held_out),
    )


def warning_time(alarms: Array) -> int:
    """Returns the steps from an episode's first alarm to its end, or `NO_ALARM`."""
    return len(alarms) - 1 - int(alarms.argmax()) if alarms.any() else NO_ALARM


class _AlarmScorer:
    """Scores alarms in the episodes of some tests: overall, by verdict and by strategy.

    Args:
        held_out: All held-out tests, which tell what strategies found each trajectory.
        lead: How many steps before a crash an alarm must come to count.
    """

    def __init__(
        self, tests: IndexedTests, held_out: IndexedTests, strategies: list[str], lead: int
    ) -> None:
        self._tests, self._lead = tests, lead
        # A trajectory counts for every strategy that found it.
        self._strategies = {
            name: np.isin(tests.hashes, held_out.hashes[held_out.strategies == name])
            for name in strategies
        }

    def score(self, alarms: list[Array]) -> models.Warnings:
        """Returns the scores of a monitor, given the mask of its alarms in each episode."""
        times = np.array([warning_time(mask) for mask in alarms])
        crashed, unconfirmed = self._tests.crashed, self._tests.unconfirmed
        by_verdict = {}
        if unconfirmed.any():
            by_verdict["confirmed"] = self._score_among(times, crashed & ~unconfirmed)
            by_verdict["unconfirmed"] = self._score_among(times, crashed & unconfirmed)
        return models.Warnings(
            overall=self._score_among(times, np.ones_like(crashed)),
            by_verdict=by_verdict,
            by_strategy={
                name: self._score_among(times, mask) for name, mask in self._strategies.items()
            },
            recall_by_lead=self._recall_by_lead(times[crashed]) if crashed.any() else {},
        )

    def _score_among(self, times: Array, mask: Array) -> models.EpisodeScores:
        """Returns the recall and the false alarms in a mask of episodes, from warning times."""
        crashed = self._tests.crashed
        crashes, passes = times[mask & crashed], times[mask & ~crashed]
        warned = crashes[crashes != NO_ALARM]
        return models.EpisodeScores(
            crashes=len(crashes),
            passes=len(passes),
            recall=_share_true(crashes >= self._lead),
            false_alarms=_share_true(passes != NO_ALARM),
            median_warning=float(np.median(warned)) if len(warned) else None,
        )

    def _recall_by_lead(self, times: Array) -> dict[int, float]:
        """Returns, for leads from 0 up, the share of crashes whose warning time reaches each."""
        longest = int(self._tests.steps[self._tests.crashed].max())
        spread = np.linspace(0, longest + 1, _CURVE_POINTS).round().astype(int)
        leads = np.union1d(spread, [self._lead]).tolist()
        return {lead: float(np.mean(times >= lead)) for lead in leads}


def _score_windows(
    monitor: Monitor, loader: EpisodeLoader, tests: IndexedTests, purpose: str
) -> models.WindowScores:
    """Returns how well a monitor classifies one window of each episode in a sample of tests."""
    sample = loader.load(tests, TODYNET_CRASHES // 5, TODYNET_PASSES // 5, purpose, remember=True)
    episodes = loader.with_progress("classifying windows", sample.episodes)
    ends = zip(episodes, sample.todynet_window_ends(), strict=True)
    risks = np.array([monitor.network.risks_at(rows, end[None])[0] for rows, end in ends])
    alarms, crashed = risks > monitor.description.threshold, sample.tests.crashed
    return models.WindowScores(
        crashes=int(crashed.sum()),
        passes=int((~crashed).sum()),
        accuracy=_share_true(alarms == crashed),
        false_positive_rate=_share_true(alarms[~crashed]),
    )


def _test_set_notices(
    monitor: Monitor, index: EpisodeIndex, held_out: IndexedTests
) -> list[Notice]:
    """Returns notices if held-out tests have one seed, another agent, or few unrelated crashes."""
    notices = held_out_notices(index.manifest.spec, index.manifest.environment.input_space)
    if monitor.description.agent != index.manifest.spec.agent.policy:
        notices.append(MONITOR_OF_OTHER_AGENT())
    crashes = held_out[held_out.crashed].distinct()
    if (roots := len(np.unique(crashes.roots))) < _FEW_CRASHES:
        notices.append(FEW_CRASH_LINEAGES(roots=roots))
    return notices


def _share_true(mask: Array) -> float | None:
    """Returns the share of a mask that is true; None if it is empty."""
    return float(mask.mean()) if len(mask) else None
