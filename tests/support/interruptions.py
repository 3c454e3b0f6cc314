"""Interrupts jobs at chosen stages, and counts the episodes that each attempt runs."""

import shutil

import pytest

from policyfuzz_services.simulation.workers.pool import PooledSimulation

RECHECKED = 16
"""The stored episodes that a resumed job runs again for each policy, to check its cache."""


class EpisodeCounter:
    """Counts the episodes that this process's simulation workers finish."""

    def __init__(self, monkeypatch):
        self.count = 0
        self.before_rollout = lambda: None
        run = PooledSimulation.rollout

        def counting(simulation, rollout):
            self.before_rollout()
            results = yield from run(simulation, rollout)
            self.count += len(rollout.cases)
            return results

        monkeypatch.setattr(PooledSimulation, "rollout", counting)


def comparable(value, folder):
    """Returns a result's JSON without its folder, and without what depends on the time."""
    if isinstance(value, dict):
        # A checkpoint's archive holds the time at which it was written.
        skipped = {"seconds", "sha256"} if "crash_cases" in value else set()
        return {key: comparable(item, folder) for key, item in value.items() if key not in skipped}
    if isinstance(value, list):
        return [comparable(item, folder) for item in value]
    if hasattr(value, "model_dump"):
        return comparable(value.model_dump(mode="json"), folder)
    return value.replace(str(folder), "DIR") if isinstance(value, str) else value


def check_resumes(job, campaign, stops, allowance, tmp_path, monkeypatch):
    """Checks that a job which Ctrl-C stops several times ends as if it had run through.

    Args:
        job: Runs the job, given a campaign's folder and a progress function.
        stops: For each interruption, the start of a stage's name and the share of it that is done.
        allowance: How many episodes a resumed attempt may run beyond those that were left.

    Returns:
        The folder of the uninterrupted job, and that of the resumed one.
    """
    whole, resumed = (shutil.copytree(campaign, tmp_path / name) for name in ("whole", "resumed"))
    episodes, counts_at_stops = EpisodeCounter(monkeypatch), {}

    def is_at(stop, stage, share):
        return stage.startswith(stop[0]) and share >= stop[1]

    def note_counts(stage, share):
        for stop in stops:
            if is_at(stop, stage, share):
                counts_at_stops.setdefault(stop, episodes.count)

    expected = comparable(job(whole, note_counts), whole)
    marks = [0, *(counts_at_stops[stop] for stop in stops), episodes.count]
    assert marks[1] > 2 * allowance

    for number, stop in enumerate(stops):

        def interrupt(stage, share, stop=stop):
            if is_at(stop, stage, share):
                raise KeyboardInterrupt

        episodes.count = 0
        with pytest.raises(KeyboardInterrupt):
            job(resumed, interrupt)
        assert episodes.count <= marks[number + 1] - marks[number] + allowance
    episodes.count = 0
    assert comparable(job(resumed, None), resumed) == expected
    assert episodes.count <= marks[-1] - marks[-2] + allowance
    assert not list(resumed.glob(".episodes-*"))
    return whole, resumed
