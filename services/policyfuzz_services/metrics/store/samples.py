"""Seeded samples of a campaign's tests, which stay small however long the campaign was."""

import numpy as np
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.hashing import mix
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of, empty_table


def sample_rows(ids: Array, most: int) -> Array:
    """Picks by a hash of the id, so the pick from two parts is among the picks from each."""
    return np.sort(np.argsort(mix(ids.astype(np.uint64)))[:most])


def sample_cases(directory: CampaignDirectory, where: pc.Expression, most: int) -> Cases:
    """Returns up to `most` different cases, in the order of their tests."""
    info = directory.manifest.environment
    kept = cases_of(empty_table(info), info)
    for table in directory.tables(["id", "input", "env_seed"], where):
        kept = Cases.concatenate([kept, cases_of(table, info)])
        kept = kept[np.sort(np.unique(kept.hashes(), return_index=True)[1])]
        kept = kept[sample_rows(kept.ids, most)]
    return kept
