"""The evaluator, with which every job draws cases and turns them into results."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.records import Cases, Needs, Prefixes, Results
from policyfuzz_services.domain.services import Validation, never_stop
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.statistics import tests_needed_to_bound
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.rollout import random_cases
from policyfuzz_services.rollout.episode_cache import EpisodeCache, RunOptions, StoredBatch
from policyfuzz_services.rollout.runner import Runner, same_episodes

_MAX_BATCH = 4_096
_BATCH_SECONDS = 30
"""The work in one batch at the environment's nominal rate, and so what an interruption loses."""
_MIN_ROLLOUTS_PER_WORKER = 4
_MIN_RECHECKED = 16
_SAMPLE_FILE = "sample.npz"


class Evaluator:
    """Runs policies on cases in a manifest's environment, for one thread.

    Seeds: random cases follow the seed and the rule for environment seeds in the manifest's spec.

    Errors: a broken episode raises `EpisodeError`, since leaving it out would bias a rate. With
    `keep_errors` it becomes an `ERROR` row, and is listed in `errors`.

    Cache: the batches of an interrupted attempt are reused once a few of their episodes have
    been run again and have come out the same. If the set-up names the user's code, enough of
    them run to notice a change in the share `sensitivity` of the cases.
    """

    def __init__(
        self,
        manifest: Manifest,
        runner: Runner,
        *,
        validation: Validation | None = None,
        cache: EpisodeCache | None = None,
        keep_errors: bool = False,
        sensitivity: float | None = None,
    ) -> None:
        self.manifest, self.info = manifest, manifest.environment
        self.runner, self.simulation = runner, runner.simulation
        self.episodes = 0
        """The cases asked for so far, cached or not, so that a resumed job counts the same."""
        self.errors: list[str] = []
        self.cache_label = ""
        """A name for this evaluator's cached batches, which keeps them out of `other_tests`."""
        self._validation, self._cache = validation, cache
        self._keep_errors, self._sensitivity = keep_errors, sensitivity

    def draw_cases(self, count: int, rng: np.random.Generator) -> Cases:
        """Returns independent random cases, among which some may repeat."""
        spec = self.manifest.spec
        sample = functools.partial(self.simulation.sample, spec.agent_env)
        return random_cases.draw_cases(sample, spec, count, rng)

    def draw_sample_block(self, count: int, block: int) -> Cases:
        """Returns random cases that depend only on the seed and the number `block`."""
        return random_cases.draw_sample_block(self.simulation, self.manifest.spec, count, block)

    def draw_distinct_cases(self, count: int, first_block: int) -> Iterator[Cases]:
        """Yields `count` different random cases in batches; fewer if there are no more."""
        return random_cases.draw_distinct_cases(
            self.simulation, self.manifest.spec, count, first_block
        )

    def run(
        self,
        cases: Cases,
        *,
        policy: PolicySpec | None = None,
        needs: Needs | None = None,
        rerun: int = 0,
        action_noise: float = 0.0,
        validate: bool = False,
        judge: Callable[[Prefixes], Array] | None = None,
        cached: bool = True,
    ) -> Results:
        """Returns the result of one episode for each case, in the cases' order.

        Args:
            policy: By default the manifest's agent.
            needs: What to record beyond the cheap columns.
            rerun: Each number gives other noise within the episodes.
            action_noise: The size of extra noise on the actions.
            validate: Whether crashes get the validator's verdict, as in a campaign.
            judge: Marks the paused episodes to stop. A run with a judge is never cached.
            cached: Whether the results are read from the cache and written to it.
        """
        needs = needs or Needs()
        if not len(cases):
            return self.info.error_results([], needs)
        subject = self._subject(policy, validate)
        options = RunOptions(rerun=rerun, action_noise=action_noise)
        subfolder = self._open_cache(subject) if cached and not judge else None
        # No batch is so small that it leaves workers idle.
        busy = _MIN_ROLLOUTS_PER_WORKER * self.runner.size * self.info.parallel_episodes
        parts = []
        for batch in _split(cases, max(int(_BATCH_SECONDS * self.info.nominal_rate), busy)):
            if subfolder:
                results = self._load_or_simulate(subfolder, subject, batch, options, needs)
            else:
                results = self._simulate(subject, batch, options, needs, judge or never_stop)
            self._count(batch, results)
            parts.append(results)
        return Results.concatenate(parts)

    def checkpoint_folder(self, name: str) -> Path | None:
        """Returns a folder for a job's own checkpoints; None if there is no cache.

        The folder is emptied with the cache, and differs for other agents, code or libraries.
        """
        subfolder = self._open_cache(self._subject())
        return subfolder / name if subfolder else None

    def share_sample(self, cases: Cases, results: Results) -> None:
        """Keeps the agent's results on independent random cases for a later stage of the job."""
        if not self._cache or any(results.errors):
            return
        subject, batch = self._subject(), StoredBatch(cases, results, RunOptions())
        self._cache.samples[self._cache.subject_key(subject)] = batch
        if subfolder := self._open_cache(subject):
            self._cache.store(subfolder / _SAMPLE_FILE, batch)

    def shared_sample(self) -> tuple[Cases, Results] | None:
        """Returns what an earlier stage, of this attempt or another, gave to `share_sample`."""
        if not self._cache:
            return None
        subject = self._subject()
        batch = self._cache.samples.get(self._cache.subject_key(subject))
        if not batch and (subfolder := self._open_cache(subject)):
            batch = self._cache.load(subfolder / _SAMPLE_FILE)
        return (batch.cases, batch.results) if batch else None

    def other_tests(self) -> Iterator[tuple[Cases, Results]]:
        """Yields the agent's episodes that the job's earlier stages ran, in no particular order.

        Reruns and episodes with extra noise are left out.
        """
        if self._cache and (subfolder := self._open_cache(self._subject())):
            for batch in self._cache.unlabelled_batches(subfolder):
                if batch.options == RunOptions():
                    yield batch.cases, batch.results

    def _subject(self, policy: PolicySpec | None = None, validate: bool = False) -> Manifest:
        """Returns the manifest with the policy as its agent, and a validator only if one runs."""
        spec = self.manifest.spec
        validator = spec.validator if validate else None
        return self.manifest.with_spec(agent=policy or spec.agent, validator=validator)

    def _open_cache(self, subject: Manifest) -> Path | None:
        """Returns the cache's subfolder for a manifest; None if its episodes cannot be cached."""
        # No hash covers the files that the user's code reads, and only a rerun would show a change.
        if not self._cache or (subject.spec.names_code and not self.info.repeatable):
            return None
        key = self._cache.subject_key(subject)
        return self._cache.open(key, functools.partial(self._batches_repeat, subject))

    def _batches_repeat(self, subject: Manifest, batches: Iterator[StoredBatch]) -> bool:
        """Runs the first stored cases again, and returns whether they come out as stored."""
        if not self.info.repeatable:
            return True
        remaining = recheck_count(self._sensitivity if subject.spec.names_code else None)
        for batch in batches:
            stored = batch.results[:remaining]
            results = self._simulate(subject, batch.cases[:remaining], batch.options, Needs())
            if not same_episodes(stored, results).all():
                return False
            if subject.spec.validator and (stored.verdicts != results.verdicts).any():
                return False
            remaining -= len(stored)
            if not remaining:
                break
        return True

    def _load_or_simulate(
        self, subfolder: Path, subject: Manifest, cases: Cases, options: RunOptions, needs: Needs
    ) -> Results:
        """Returns an earlier attempt's results for a batch, or else runs and stores it."""
        assert self._cache
        request = options.model_dump_json() + needs.model_dump_json()
        file = self._cache.next_file(subfolder, request, cases, self.cache_label)
        if stored := self._cache.load(file):
            self.runner.report_progress(len(cases))
            return stored.results
        results = self._simulate(subject, cases, options, needs)
        self._cache.store(file, StoredBatch(cases, results, options))
        return results

    def _simulate(
        self,
        subject: Manifest,
        cases: Cases,
        options: RunOptions,
        needs: Needs,
        judge: Callable[[Prefixes], Array] = never_stop,
    ) -> Results:
        """Runs the manifest's agent on a batch and its validator on the crashes, on all workers."""

        def run_shard(shard: Cases) -> Results:
            """Runs the agent on one shard, and any validator on its crashes."""
            results = self.runner.rollout(
                subject.spec.env,
                subject.spec.agent,
                shard,
                needs=needs,
                judge=judge,
                rerun=options.rerun,
                action_noise=options.action_noise,
                stop_on_error=not self._keep_errors,
            )
            if not subject.spec.validator:
                return results
            assert self._validation
            return self.runner.add_verdicts(self._validation, subject, shard, results)

        return self.runner.map(run_shard, cases)

    def _count(self, cases: Cases, results: Results) -> None:
        """Adds a batch to `episodes`, and raises its first error or lists them all."""
        self.episodes += len(cases)
        if not any(results.errors):
            return
        if not self._keep_errors:
            self.info.refuse_errors(cases, results)
        self.errors += [
            f"On {self.info.show_case(cases, row)}: {error}"
            for row, error in enumerate(results.errors)
            if error
        ]


def affordable_episodes(info: EnvironmentInfo, seconds: float, least: int, most: int) -> int:
    """Returns how many episodes take about `seconds`, clipped to `least` and `most`.

    The count rests on the environment's nominal rate, so it is the same on every machine.
    """
    return int(np.clip(seconds * info.nominal_rate, least, most))


def split_for_memory(cases: Cases, info: EnvironmentInfo) -> Iterator[Cases]:
    """Yields the cases in batches whose trajectories fit in memory."""
    return _split(cases, limits.ROLLOUT_BYTES // info.trajectory_bytes)


def recheck_count(sensitivity: float | None) -> int:
    """Returns how many episodes to rerun to detect a change in a share `sensitivity` of cases."""
    return max(_MIN_RECHECKED, tests_needed_to_bound(sensitivity) if sensitivity else 0)


def _split(cases: Cases, size: int) -> Iterator[Cases]:
    """Yields consecutive batches of at most `size` cases, and at most `_MAX_BATCH`."""
    size = min(size, _MAX_BATCH)
    return (cases[start : start + size] for start in range(0, len(cases), size))
