"""The independent random streams into which a seed is split.

Stored campaigns resume, and results repeat, only as long as these numbers stay as they are.
"""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    STRATEGY = 0
    FRESH_CASES = 1
    MUTATION = 2
    MEASURING = 3
    PREFIX_CLASSIFIER = 4
    PORTFOLIO_ARM = 5
    REPAIR_HELD_OUT = 11
    REPAIR_SELECTION = 12
    REPAIR_TRAINING = 13
    REPAIR_FUZZING = 14
    SUBSET_SIMULATION = 21
    ENVELOPE = 22
    TRIAGE_RULES = 1_000_000


@unique
class Sample(IntEnum):
    """Where each measurement's blocks of cases begin, within `Stream.MEASURING`."""

    PREFLIGHT = 0
    ESTIMATE = 1
    TRIAGE = 1_000_000
    REGRESS = 2_000_000
    COMPARE = 3_000_000


def generator(seed: int, stream: Stream, *part: int) -> np.random.Generator:
    return np.random.default_rng([seed, int(stream), *map(int, part)])
