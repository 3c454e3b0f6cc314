"""Runs an agent on cases for a measurement, and keeps the results until that has ended.

A measurement repeats from its seed. So it resumes by starting over, and finds the batches that it
has run before on disk.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from policyfuzz_services.campaign.cautions import SetupCautions, evidence_in
from policyfuzz_services.campaign.independence import same_episodes
from policyfuzz_services.domain import state
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.observations import Observed
from policyfuzz_services.runtime.files import write_atomically

_MOST_AT_ONCE, _CHECKED = 4_096, 16


class Observer:
    def __init__(self, manifest: Manifest, context: JobContext, cache: Path | None) -> None:
        self.manifest = manifest
        self.episodes = 0
        self.evidence = Counter[str]()
        self._runner, self._cache = context.runner, cache
        self._is_cache_checked = not manifest.environment.repeatable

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
        return Observed.of(cases, results, list(self.manifest.environment.requirements))

    def _results(self, cases: Cases) -> Results:
        file = self._cache and self._cache / self._name(cases)
        if file and (stored := self._stored(file, cases)):
            if self._runner.on_results:
                self._runner.on_results(len(cases))
            return stored
        results = self._run(cases)
        if file:
            brief = replace(results, final_states=np.zeros((len(cases), 0), dtype=np.float32))
            write_atomically(file, state.dumps(brief))
        return results

    def _run(self, cases: Cases) -> Results:
        spec = self.manifest.spec
        return self._runner.run(spec.env, spec.agent, cases, stop_on_error=True)

    def _stored(self, file: Path, cases: Cases) -> Results | None:
        """Returns an interrupted run's results; None if they are missing, damaged or stale."""
        try:
            stored: Results = state.loads(file.read_bytes())
        except (OSError, SetupError):
            return None
        if not self._is_cache_checked:
            # No hash covers a file that the user's code reads, such as its weights.
            self._is_cache_checked, few = True, cases[:_CHECKED]
            if not same_episodes(stored[:_CHECKED], self._run(few)).all():
                shutil.rmtree(file.parent, ignore_errors=True)
                return None
        return stored

    def _name(self, cases: Cases) -> str:
        identity = self.manifest.identity.model_dump_json()
        digest = hashlib.sha256(identity.encode() + cases.hashes().tobytes())
        return f"{digest.hexdigest()}.safetensors"


@contextmanager
def episode_cache(context: JobContext, folder: Path | None, kind: str) -> Iterator[Path | None]:
    """Yields where to keep episodes, and removes them once the measurement has succeeded."""
    place = context.lasting_folder or folder
    cache = place and place / f".episodes-{kind}"
    yield cache
    if cache:
        shutil.rmtree(cache, ignore_errors=True)
