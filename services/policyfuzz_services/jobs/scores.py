"""Runs an agent on cases for a measurement, and keeps the results until that has ended.

A measurement repeats from its seed. So it resumes by starting over, and finds the batches that it
has run before on disk.

What estimates, envelopes and comparisons keep of episodes.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
from typing_extensions import Self

from policyfuzz_services.campaign.cautions import SetupCautions, count_evidence
from policyfuzz_services.campaign.episode_checks import same_episodes
from policyfuzz_services.domain import state
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN, failure_masks, named_margins
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.measurement import FailingCase, Value
from policyfuzz_services.runtime.files import write_atomically


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores(Batch):
    complete: Array
    """False where the environment refused the case."""
    returns: Array
    margins: Array
    """A column for each of `check_names`; the crash rule's is the return if it has no margin."""
    broken: Array
    """Marks in the same columns."""
    has_rule_margin: Array
    episode_hashes: Array
    """Equal for episodes with the same states, actions, return and margins."""

    @property
    def failed(self) -> Array:
        return np.asarray(self.broken.any(axis=1))


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoredCases(Scores):
    cases: Cases

    @classmethod
    def of(cls, cases: Cases, results: Results, requirements: Sequence[str]) -> Self:
        margins = named_margins(requirements, results)
        # Without the crash rule's margin, which follows from the steps and is not stored.
        _, *of_requirements = margins.values()
        figures = np.column_stack([results.returns, results.outcomes, *of_requirements])
        return cls(
            cases=cases,
            complete=results.complete,
            returns=results.returns,
            margins=np.column_stack(list(margins.values())),
            broken=np.column_stack(failure_masks(requirements, results)) & results.crashed[:, None],
            has_rule_margin=np.full(len(cases), CRASH_RULE_MARGIN in margins),
            episode_hashes=hash_rows(figures.astype(np.float64), results.trajectory_hashes),
        )

    @property
    def scores(self) -> Scores:
        return Scores(**{name: own for name, own in self.columns().items() if name != "cases"})

    def failing_case(self, row: int, info: EnvironmentInfo) -> FailingCase:
        values = zip(info.input_space.coordinates, self.cases.inputs[row], strict=True)
        marks = zip(check_names(info), self.broken[row], strict=True)
        return FailingCase(
            input={c.name: reported_value(c, value) for c, value in values},
            env_seed=self.cases.env_seeds[row],
            text=info.show_case(self.cases, row),
            broken=[name for name, is_broken in marks if is_broken],
        )


ScoreFunction: TypeAlias = Callable[[Cases], ScoredCases]


def check_names(info: EnvironmentInfo) -> list[str]:
    return [CRASH_RULE_MARGIN, *info.requirements]


def reported_value(coordinate: Coordinate, value: float) -> Value:
    """A choice is stored as its index, but reported as what it stands for."""
    amounts = coordinate.amounts(np.array([value]))
    return coordinate.show(value) if amounts is None else float(amounts[0])


_MOST_AT_ONCE, _CHECKED = 4_096, 16


class Observer:
    def __init__(self, manifest: Manifest, context: JobContext, cache: Path | None) -> None:
        self.manifest = manifest
        self.episodes = 0
        self.evidence = Counter[str]()
        self._runner, self._cache = context.runner, cache
        self._is_cache_checked = not manifest.environment.repeatable

    def __call__(self, cases: Cases) -> ScoredCases:
        """Raises `EpisodeError` for a broken episode, since leaving it out would bias a rate."""
        starts = range(0, len(cases), _MOST_AT_ONCE)
        return ScoredCases.concatenate(
            [self._observe(cases[s : s + _MOST_AT_ONCE]) for s in starts]
        )

    def notices(self) -> list[Notice]:
        """Returns what the set-up and the episodes so far give reason to doubt."""
        return SetupCautions(self.manifest, self._runner.simulation).notices(self.evidence)

    def _observe(self, cases: Cases) -> ScoredCases:
        results = self._results(cases)
        self.episodes += len(cases)
        self.evidence += count_evidence(results)
        return ScoredCases.of(cases, results, list(self.manifest.environment.requirements))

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
