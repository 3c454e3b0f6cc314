"""Makes training with torch repeat itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seeds the global generators that the libraries draw from, and gives the caller's back."""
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
