"""Runs an agent on cases for a measurement, and keeps the results until that has ended.

A measurement repeats from its seed. So it resumes by starting over, and finds the batches that it
has run before on disk.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from policyfuzz_services.campaign.cautions import SetupCautions, evidence_in
from policyfuzz_services.domain import state
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.observations import Observed
from policyfuzz_services.runtime.files import write_atomically

_MOST_AT_ONCE = 4_096


class Observer:
    def __init__(self, manifest: Manifest, context: JobContext, cache: Path | None) -> None:
        self.manifest = manifest
        self.episodes = 0
        self.evidence = Counter[str]()
        self.trajectories = HashSet()
        self._runner, self._cache = context.runner, cache

    def __call__(self, cases: Cases) -> Observed:
        """Raises `EpisodeError` for a broken episode, since leaving it out would bias a rate."""
        starts = range(0, len(cases), _MOST_AT_ONCE)
        return Observed.concatenate([self._observe(cases[s : s + _MOST_AT_ONCE]) for s in starts])

    def notices(self) -> list[Notice]:
        """Returns what the set-up and the episodes so far give reason to doubt."""
        return SetupCautions(self.manifest, self._runner.simulation).notices(self.evidence)

    def _observe(self, cases: Cases) -> Observed:
        results = self._results(cases)
        self.episodes += len(cases)
        self.evidence += evidence_in(results)
        self.trajectories.add(results.trajectory_hashes[results.complete])
        return Observed.of(cases, results, list(self.manifest.environment.requirements))

    def _results(self, cases: Cases) -> Results:
        spec, file = self.manifest.spec, self._cache and self._cache / self._name(cases)
        # A batch that is missing or damaged is run again.
        with suppress(OSError, SetupError):
            if file:
                stored: Results = state.loads(file.read_bytes())
                if self._runner.on_results:
                    self._runner.on_results(len(cases))
                return stored
        results = self._runner.run(spec.env, spec.agent, cases)
        self.manifest.environment.refuse_errors(cases, results)
        if file:
            brief = replace(results, final_states=np.zeros((len(cases), 0), dtype=np.float32))
            write_atomically(file, state.dumps(brief))
        return results

    def _name(self, cases: Cases) -> str:
        manifest = self.manifest
        subject = manifest.spec.model_dump_json(include={"env", "agent"})
        digest = hashlib.sha256(f"{subject}{manifest.versions}".encode() + cases.hashes().tobytes())
        return f"{digest.hexdigest()}.safetensors"


@contextmanager
def episode_cache(context: JobContext, folder: Path | None, kind: str) -> Iterator[Path | None]:
    """Yields where to keep episodes, and removes them once the measurement has succeeded."""
    place = context.lasting_folder or folder
    cache = place and place / f".episodes-{kind}"
    yield cache
    if cache:
        shutil.rmtree(cache, ignore_errors=True)
