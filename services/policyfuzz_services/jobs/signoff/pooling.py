"""The random cases of a sign-off's earlier stages, which its estimate may count too.

A test is pooled only if it was drawn from the declared distributions and then run whatever its
input. That holds for a campaign's tests of the origin `random`, and for the sample that gives a
triage its base rate.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain import state
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Outcome, Results, Verdict
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.observations import Observed
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import TRAJECTORY_COLUMNS, cases_of, codes_of
from policyfuzz_services.rollout.random_cases import has_one_seed
from policyfuzz_services.runtime.files import write_atomically

_EXTRA = "extra_"


class RandomPool:
    def __init__(self, directory: CampaignDirectory, cache: Path) -> None:
        """`cache` keeps the triage's sample, so that a sign-off that goes on counts it too."""
        self._directory, self._cache = directory, cache
        self._file = cache / "triage.safetensors"

    def keep(self, cases: Cases, results: Results) -> None:
        """Stores a triage's sample, if its environment seeds vary and no case ended in an error."""
        if not any(results.errors) and len(np.unique(cases.env_seeds)) > 1:
            requirements = list(self._directory.manifest.environment.requirements)
            write_atomically(self._file, state.dumps(Observed.of(cases, results, requirements)))

    def clear(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def observed(self, measuring: Manifest) -> list[Observed]:
        """Returns the tests that were drawn as an estimate under `measuring` draws its own."""
        # With one environment seed, an estimate draws without repeats, and others' cases would be.
        if not measuring.spec.vary_env_seed:
            return []
        parts = list(self._of_campaign())
        with suppress(OSError, SetupError):
            parts.append(state.loads(self._file.read_bytes()))
        return parts

    def _of_campaign(self) -> Iterator[Observed]:
        directory = self._directory
        spec, info, summary = (
            directory.manifest.spec,
            directory.manifest.environment,
            directory.summary(),
        )
        # A test that was stopped or that broke has no outcome, and leaving it out would be a bias.
        if has_one_seed(spec, info.input_space) or summary.stopped or summary.errors:
            return
        is_random = pc.field("origin") == "random"
        columns = [name for name in directory.columns() if name not in TRAJECTORY_COLUMNS]
        for table in filter(len, directory.tables(columns, is_random)):
            yield Observed.of(cases_of(table, info), _results_of(table), list(info.requirements))


def _results_of(table: pa.Table) -> Results:
    extras = (name for name in table.column_names if name.startswith(_EXTRA))
    return Results(
        outcomes=codes_of(table["outcome"], Outcome),
        verdicts=codes_of(table["verdict"], Verdict),
        steps=table["steps"].to_numpy(),
        returns=table["return"].to_numpy(),
        final_states=np.zeros((len(table), 0), dtype=np.float32),
        trajectory_hashes=table["trajectory_hash"].to_numpy(),
        extras={name.removeprefix(_EXTRA): table[name].to_numpy() for name in extras},
        errors=[""] * len(table),
    )
