"""Makes training with torch repeat itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Returns a context with torch's and NumPy's global generators seeded, and torch on one thread.

    The caller's generators and threads come back afterwards.
    """
    threads, state = torch.get_num_threads(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            # Rounding depends on the number of threads.
            torch.set_num_threads(1)
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        torch.set_num_threads(threads)
        np.random.set_state(state)
