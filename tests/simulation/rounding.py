"""Box2D rounds as the walker's own physics does only on x86-64 with the GNU C library."""

import platform
import warnings

import numpy as np
import pytest

IS_EXACT = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
exact_only = pytest.mark.skipif(not IS_EXACT, reason="Box2D rounds in another way here")
_FEW_STEPS = 5


def assert_same_episode(own, stock):
    """The first axis is time."""
    if IS_EXACT:
        np.testing.assert_array_equal(own, stock)
        return
    warnings.warn(
        "Box2D rounds in another way here, so only a few steps are compared.", stacklevel=2
    )
    np.testing.assert_allclose(own[:_FEW_STEPS], stock[:_FEW_STEPS], atol=1e-3)
