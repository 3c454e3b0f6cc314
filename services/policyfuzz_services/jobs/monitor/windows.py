"""The study's data for TodyNet: one window of each episode, in its published numbers."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.jobs.monitor.episode_index import Listings
from policyfuzz_services.jobs.monitor.episode_loader import Sample

STEPS = 25
CRASHES, PASSES = 900, 2_100
"""For each strategy. A fifth of them is for testing."""


def usable(listings: Listings) -> Listings:
    """Leaves out unconfirmed crashes, and episodes shorter than a window."""
    return listings[~listings.unconfirmed & (listings.steps >= STEPS)]


def window_ends(sample: Sample) -> Array:
    """A crash's window ends with it. A pass's lies anywhere, in one place for every monitor."""
    steps = np.array([len(rows) - 1 for rows in sample.episodes], dtype=np.int64)
    places = np.maximum(steps - STEPS + 1, 1).astype(np.uint64)
    back = (splitmix64(sample.listings.hashes) % places).astype(np.int64)
    return np.where(sample.listings.crashed, steps, steps - back)
