"""The different episodes of a campaign or a study, and the part of the data that each is in."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    cases_from_table,
    failure_columns,
    failure_steps_from_table,
)
from policyfuzz_services.metrics.store.studies import find_campaigns

_CASE_COLUMNS = ["id", "input", "env_seed"]
_COLUMNS = [*_CASE_COLUMNS, "outcome", "verdict", "root", "trajectory_hash"]
# Of each outcome in each campaign, which may hold hundreds of millions of tests.
_MOST_LISTED = 50_000


class Part(IntEnum):
    TRAINING = 0
    VALIDATION = 1
    TEST = 2


_PART_OF_FIFTH = np.array([*[Part.TRAINING] * 3, Part.VALIDATION, Part.TEST])


@dataclass(frozen=True, kw_only=True, eq=False)
class Listings(Batch):
    """Tests that ran to their end.

    They are ordered by the hash of their trajectories, so the first few are a uniform sample.
    """

    hashes: Array
    campaigns: Array
    """Positions among the index's campaigns."""
    strategies: Array
    cases: Cases
    crashed: Array
    unconfirmed: Array
    steps: Array
    roots: Array
    """The hash of the root's case, which unlike its id is the same in every campaign."""

    @property
    def parts(self) -> Array:
        return np.asarray(_PART_OF_FIFTH[self.roots % np.uint64(len(_PART_OF_FIFTH))])

    def of_part(self, *parts: Part) -> Self:
        return self[np.isin(self.parts, parts)]

    def distinct(self) -> Self:
        """One test for each trajectory."""
        return self[np.unique(self.hashes, return_index=True)[1]]


class EpisodeIndex:
    """A trajectory that several strategies found has a listing for each, all in one part."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.campaigns = find_campaigns(path)
        self.manifest = self.campaigns[0].manifest
        self.strategies = list(dict.fromkeys(own.manifest.spec.strategy for own in self.campaigns))
        listed = [listings for own in enumerate(self.campaigns) for listings in _listings(*own)]
        if not listed:
            raise SetupError(f"{path} holds no finished episode yet; run or resume it first.")
        listings = Listings.concatenate(listed)
        listings = listings[np.argsort(listings.hashes, kind="stable")]
        _, first, same = np.unique(listings.hashes, return_index=True, return_inverse=True)
        # Roots of different parts can lead to one trajectory. It stays where it was first found.
        self._listings = listings[listings.parts == listings.parts[first][same]]

    def listings(self, strategy: str | None = None) -> Listings:
        """Those of one strategy, or all."""
        if strategy is None:
            return self._listings
        if strategy not in self.strategies:
            raise SetupError(
                f"{self.path} has no campaign of {strategy!r}; {suggest(strategy, self.strategies)}"
            )
        return self._listings[self._listings.strategies == strategy]


def _listings(position: int, directory: CampaignDirectory) -> Iterator[Listings]:
    info = directory.manifest.environment
    kept: dict[str, pa.Table] = {}
    for segment in directory.tables([*_COLUMNS, *failure_columns(info)]):
        for outcome in ("pass", "crash"):
            fresh = segment.filter(pc.field("outcome") == outcome)
            joined = pa.concat_tables([kept[outcome], fresh]) if outcome in kept else fresh
            first = np.unique(joined["trajectory_hash"].to_numpy(), return_index=True)[1]
            kept[outcome] = joined.take(first[:_MOST_LISTED])
    if not any(map(len, kept.values())):
        return
    table = pa.concat_tables(kept.values())
    is_root = pc.field("id").isin(pc.unique(table["root"]))
    roots = cases_from_table(pa.concat_tables(directory.tables(_CASE_COLUMNS, is_root)), info)
    yield Listings(
        hashes=table["trajectory_hash"].to_numpy(),
        campaigns=np.full(len(table), position),
        strategies=np.full(len(table), directory.manifest.spec.strategy, dtype=object),
        cases=cases_from_table(table, info),
        crashed=pc.equal(table["outcome"], "crash").to_numpy(),
        unconfirmed=pc.equal(table["verdict"], "unconfirmed").fill_null(False).to_numpy(),
        steps=failure_steps_from_table(table, info),
        roots=roots.hashes()[np.searchsorted(roots.ids, table["root"].to_numpy())],
    )
