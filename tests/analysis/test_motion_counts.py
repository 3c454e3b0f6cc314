"""Where in a motion episodes fail: the counts, the weakest stretch, and what is said of it."""

from types import SimpleNamespace

import numpy as np
import pytest

from policyfuzz_services.reporting.motion.counts import MotionCounter, MotionEvidence
from policyfuzz_services.reporting.motion.report import motion_section, motion_sentences

KICK, DANCE = 231, 9_000


def episodes(length, count, hazard, seed=0, horizon=300, latest_start=None):
    """Returns steps and extras. A robot that loses the motion falls 20 steps later."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, length if latest_start is None else latest_start + 1, count)
    lasting = np.minimum(horizon, length - starts)
    frames = np.minimum(starts[:, None] + np.arange(horizon), length - 1)
    loses = (rng.random(frames.shape) < hazard[frames]) & (np.arange(horizon) < lasting[:, None])
    lost_at = np.where(loses.any(axis=1), loses.argmax(axis=1) + 1, np.nan)
    return np.fmin(lost_at + 20, lasting).astype(int), {
        "start_frame": starts.astype(float),
        "motion_lost_at": lost_at,
        "margin_follows_motion": np.where(loses.any(axis=1), -1.0, 1.0),
        "fall_margin": np.where(lost_at + 20 <= lasting, -1.0, 1.0),
    }


def counted(length, steps, extras):
    robot = SimpleNamespace(motion_steps=length, endings=["fall"])
    info = SimpleNamespace(robot=robot, step_seconds=0.02, requirements={"follows_motion": ""})
    counter = MotionCounter(info)
    for rows in np.array_split(np.arange(len(steps)), 3):
        counter.add(steps[rows], {name: column[rows] for name, column in extras.items()})
    return counter.counts()


def weak_at(length, first, last, hazard, elsewhere=0.0):
    return np.where((np.arange(length) >= first) & (np.arange(length) < last), hazard, elsewhere)


def test_the_counts_equal_a_plain_loop():
    steps, extras = episodes(KICK, 200, np.full(KICK, 0.01), horizon=60)
    counts = counted(KICK, steps, extras)
    lost = counts.failures["follows_motion"]
    for part, (first, end) in enumerate(zip(counts.edges, counts.edges[1:], strict=False)):
        reached = failed = passing = 0
        columns = (extras["start_frame"].astype(int), steps, extras["motion_lost_at"])
        for start, lasted, lost_at in zip(*columns, strict=True):
            reached += any(first <= step < end for step in range(start, start + lasted))
            following = range(start, start + int(np.fmin(lost_at, lasted)))
            if first <= start + lost_at - 1 < end:
                failed, passing = failed + 1, passing + 1
            else:
                passing += sum(first <= step < end for step in following) / (end - first)
        assert (counts.reached[part], lost.failed[part]) == (reached, failed)
        assert lost.passing[part] == pytest.approx(passing)
    assert sum(counts.failures["fall"].failed) == np.sum(extras["fall_margin"] < 0) > 0


def test_losing_the_motion_and_falling_have_their_own_stretches():
    steps, extras = episodes(KICK, 400, weak_at(KICK, 110, 130, 0.02), latest_start=0)
    counts = counted(KICK, steps, extras)
    (lost,), (fell,) = map(counts.weak_stretches, ("follows_motion", "fall"))
    assert (lost.start, lost.end, fell.start, fell.end) == pytest.approx((2.2, 2.6, 2.6, 3))
    assert lost.share == pytest.approx(np.mean(extras["margin_follows_motion"] < 0))
    (sentence,) = motion_sentences(MotionEvidence(counts))
    assert "2.2 to 2.6 s" in sentence and f"{lost.failed} of 400" in sentence


def test_two_weak_stretches_are_found_in_a_long_dance_among_other_failures():
    hazard = weak_at(DANCE, 5_000, 5_200, 0.003, 0.0001) + weak_at(DANCE, 800, 900, 0.004)
    stretches = counted(DANCE, *episodes(DANCE, 2_000, hazard)).weak_stretches("follows_motion")
    assert stretches[0].share >= stretches[1].share
    early, lost = sorted(stretches, key=lambda stretch: stretch.start)
    assert (early.start, early.end, lost.start, lost.end) == (16, 18, 100, 104)
    assert lost.share == pytest.approx(1 - 0.997**200, abs=0.12)


@pytest.mark.parametrize("length", [KICK, DANCE])
def test_failures_that_lie_evenly_name_no_stretch(length):
    """Far more episodes pass through the kick's end than through its start."""
    samples = (episodes(length, 300, np.full(length, 0.001), seed) for seed in range(40))
    assert sum(bool(counted(length, *s).weak_stretches("follows_motion")) for s in samples) <= 2


def test_the_first_part_is_the_weakest_if_no_episode_gets_past_it():
    counts = counted(KICK, *episodes(KICK, 9, np.ones(KICK), latest_start=0))
    (lost,) = counts.weak_stretches("follows_motion")
    assert (lost.start, lost.end, lost.share) == (0, 0.2, 1)


def test_a_search_gives_counts_and_no_share():
    calm = counted(KICK, *episodes(KICK, 30, np.zeros(KICK), latest_start=0))
    sought = counted(KICK, *episodes(KICK, 99, weak_at(KICK, 50, 60, 0.2), latest_start=0))
    assert motion_sentences(MotionEvidence(calm, calm)) == []
    sentence, *_ = motion_sentences(MotionEvidence(calm, sought))
    assert "1 to 1.2 s" in sentence and "%" not in sentence
    assert motion_section(MotionEvidence(calm, sought)).blocks[1].source


def test_only_frames_that_neither_sample_reached_are_unreached():
    early, later = (
        counted(DANCE, *episodes(DANCE, 5, np.zeros(DANCE), horizon=horizon, latest_start=0))
        for horizon in (100, 300)
    )
    assert early.unreached == [(100, DANCE)]
    assert MotionEvidence(early, later).unreached == [(300, DANCE)]
