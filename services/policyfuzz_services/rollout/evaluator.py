"""TODO."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.records import Cases

_MOST_AT_ONCE = 4_096


def affordable_episodes(info: EnvironmentInfo, seconds: float, least: int, most: int) -> int:
    """A number of episodes that suits the environment's speed, and is the same on any machine."""
    return int(np.clip(seconds * info.nominal_rate, least, most))


def split_for_memory(cases: Cases, info: EnvironmentInfo) -> Iterator[Cases]:
    """Splits cases so that their trajectories fit in memory."""
    size = min(_MOST_AT_ONCE, limits.ROLLOUT_BYTES // info.trajectory_bytes)
    return (cases[start : start + size] for start in range(0, len(cases), size))
