"""The digest of a campaign's tests. docs/format.md defines it."""

import hashlib

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases


def extend_digest(
    digest: bytes, cases: Cases, *, returns: Array, outcomes: Array, verdicts: Array, steps: Array
) -> bytes:
    """One link for each test, so that the digest does not depend on where batches end."""
    real = np.column_stack([cases.inputs, returns]).astype("<f8")
    whole = np.column_stack([cases.env_seeds, outcomes, verdicts, steps]).astype("<i8")
    rows = np.hstack([real.view("<i8"), whole])
    for row in rows.view(f"V{8 * rows.shape[1]}").ravel().tolist():
        digest = hashlib.sha256(digest + row).digest()
    return digest
