"""The campaign loop: ask, test, tell and store, in an order that timing cannot change."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.cautions import SetupCautions
from policyfuzz_services.campaign.checkpointer import Checkpointer, lasting_notices
from policyfuzz_services.domain.errors import PolicyfuzzError, SessionLostError
from policyfuzz_services.domain.notices import campaigns as kinds
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Proposals, Results, Tests
from policyfuzz_services.domain.services import FuzzerSession, FuzzerSetup
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Status, Summary
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.identity import changed_dependencies
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.retries import make_retrier
from policyfuzz_services.runtime.supervisor import Run, failure_reason

# Each waking takes time from the workers, so it is frequent only near the end of a time budget.
_POLL_SECONDS, _LAST_POLL_SECONDS = 0.2, 0.05
_GIB = 1 << 30


class CampaignRun(Run[Summary]):
    """A campaign under the supervisor. After a transient failure it resumes from its checkpoint."""

    def __init__(self, summary: Summary, backends: Backends, resources: Resources) -> None:
        super().__init__(summary.replace(status="queued", reason=""))
        self._backends = backends
        self._resources = resources
        self.checkpointed_tests = 0
        """How many tests the last checkpoint holds."""

    def execute(self) -> None:
        """Runs the campaign, and retries from its last checkpoint if a service drops out."""
        retry = make_retrier(self._backends.patience, progress=lambda: self.checkpointed_tests)
        self.summary = retry(self._run_from_checkpoint)

    def store_ending(self, status: Status, reason: str, error: PolicyfuzzError | None) -> None:
        """Commits the final status with the last checkpoint, unless that says "finished"."""
        notices = [kinds.CAMPAIGN_STOPPED(cause=error)] if error else []
        ending = self.summary.replace(status=status, reason=reason, notices=notices)
        try:
            _, checkpoint = self._backends.metrics.reopen(ending.id)
            ending = checkpoint.summary
            if ending.status != "finished":
                notices += lasting_notices(ending)
                ending = ending.replace(status=status, reason=reason, notices=notices)
            self._backends.metrics.commit(replace(checkpoint, summary=ending))
        finally:
            self.summary = ending

    def describe_ending(self) -> str:
        """Returns a line for the log with the final status, its reason and the totals."""
        end = self.summary
        totals = f"{end.tests} tests, {end.crashes} crashes"
        return f"Ended: {end.status} ({end.reason}) after {totals}. {' '.join(end.remarks)}"

    def _run_from_checkpoint(self) -> Summary:
        """Runs the campaign from its last checkpoint until it stops. Returns the final summary.

        If this raises, everything after the last checkpoint is void.
        """
        self.raise_if_stop_requested()
        manifest, checkpoint = self._backends.metrics.reopen(self.summary.id)
        summary = checkpoint.summary
        # The last attempt may have finished, and lost only the answer to its commit.
        if summary.status == "finished":
            self._backends.metrics.commit(checkpoint)
            return summary
        if changed := changed_dependencies(manifest, self._backends.code):
            summary = summary.with_notices([kinds.RESUMED_WITH_CHANGES(changed=changed)])
        checkpoint = replace(checkpoint, summary=summary.replace(status="running", reason=""))
        self._backends.metrics.commit(checkpoint)
        self.summary, self.checkpointed_tests = checkpoint.summary, summary.tests
        events.info("Running from test %d.", summary.tests)
        spec = manifest.spec.replace(**self._resources.model_dump(exclude_none=True))
        return self._search(manifest.replace(spec=spec), checkpoint)

    def _search(self, manifest: Manifest, checkpoint: Checkpoint) -> Summary:
        """Restores the strategy, runs the loop until it stops, and commits the last checkpoint."""
        backends, spec = self._backends, manifest.spec
        setup = FuzzerSetup(spec=spec, environment=manifest.environment)
        needs = backends.fuzzer.plan(setup).needs
        if needs.trajectories == "none":
            needs = needs.replace(trajectories="crashes")
        cautions = SetupCautions(manifest, backends.simulation)
        checkpointer = Checkpointer(manifest, checkpoint, backends.metrics, cautions)
        workers = spec.workers or backends.workers
        with (
            closing(backends.fuzzer.open(setup, checkpointer.snapshot)) as fuzzer,
            Runner(backends.simulation, workers, backends.patience) as runner,
        ):

            def run_tests(cases: Cases) -> Results:
                """Runs the agent on the cases, and the validator on those in which it crashed."""
                results = runner.rollout(
                    spec.env, spec.agent, cases, needs=needs, judge=fuzzer.judge
                )
                return runner.add_verdicts(backends.validation, manifest, cases, results)

            try:
                _SearchLoop(self, manifest, checkpointer, fuzzer, runner, run_tests).run()
            except _StopError as stop:
                return checkpointer.commit(fuzzer.snapshot, stop.status, stop.reason, *stop.notices)


@dataclass
class _PendingBatch:
    """A batch that the strategy has proposed and whose results it has not yet been told."""

    proposals: Proposals
    is_whole: bool
    """False if the budget has cut off the end of the batch."""
    shards: list[Future[Results]] = field(default_factory=list)
    """The results of the batch's parts, in order. Empty until the batch is launched."""


class _StopError(Exception):
    """Ends the search loop, and carries the campaign's final status, reason and notices."""

    def __init__(self, status: Status, reason: str, *notices: Notice) -> None:
        self.status, self.reason, self.notices = status, reason, notices


class _SearchLoop:
    """Keeps `lag` batches in flight, and tells the strategy their results in the order asked."""

    def __init__(
        self,
        run: CampaignRun,
        manifest: Manifest,
        checkpointer: Checkpointer,
        fuzzer: FuzzerSession,
        runner: Runner,
        run_tests: Callable[[Cases], Results],
    ) -> None:
        self._spec = manifest.spec
        self._is_external = manifest.environment.external
        self._checkpointer = checkpointer
        self._fuzzer = fuzzer
        self._runner = runner
        self._run_tests = run_tests
        self._run = run
        self._pending: deque[_PendingBatch] = deque()
        self._tests_issued = checkpointer.totals.counts["tests"]
        self._error_limit = checkpointer.totals.counts["errors"] + self._spec.max_errors

    def run(self) -> NoReturn:
        """Runs batch after batch, and raises `_StopError` when the campaign ends for any reason."""
        for proposals in self._fuzzer.restored:
            self._add_pending(proposals)
        self._ask_for_batches()
        # An external simulator has no workers to warm, and each of its episodes is slow.
        if self._pending and not self._is_external:
            for policy in self._spec.policies:
                self._runner.warm_up(self._spec.env, policy, self._pending[0].proposals.cases)
        self._checkpointer.start_clock()
        self._launch_batches()
        while self._pending:
            batch = self._pending[0]
            results = self._wait_for_results(batch)
            self._pending.popleft()
            if batch.is_whole:
                self._fuzzer.tell(results)
            self._ask_for_batches()
            self._launch_batches()
            self._store_tests(batch.proposals, results)
            if self._pending:
                self._stop_if_too_many_errors()
                self._checkpoint_if_due()
        if self._tests_issued == self._spec.tests:
            raise _StopError("finished", "budget")
        raise _StopError(
            "finished", "exhausted", kinds.SEARCH_EXHAUSTED(strategy=self._spec.strategy)
        )

    def _ask_for_batches(self) -> None:
        """Asks the strategy for batches until `lag` are pending, or the budget or space is used."""
        while len(self._pending) < self._spec.lag and self._tests_issued != self._spec.tests:
            if not len(proposals := self._fuzzer.ask(self._spec.batch_size)):
                return
            self._add_pending(proposals)

    def _add_pending(self, proposals: Proposals) -> None:
        """Adds a proposed batch to the pending ones, cut to what is left of the budget."""
        # Cut after asking, so that a shorter campaign is a prefix of a longer one.
        budget = self._spec.tests
        kept = proposals[: budget - self._tests_issued] if budget else proposals
        self._pending.append(_PendingBatch(kept, is_whole=len(kept) == len(proposals)))
        self._tests_issued += len(kept)

    def _launch_batches(self) -> None:
        """Splits each pending batch that has not started into shards, and starts those."""
        # Large shards are the fastest, but all workers need one while the oldest batch is told.
        usual_count = math.ceil(self._runner.size / max(1, len(self._pending) - 1))
        for batch in self._pending:
            if not batch.shards:
                is_last = batch is self._pending[-1] and self._tests_issued == self._spec.tests
                count = self._runner.size if is_last else usual_count
                batch.shards = self._runner.spread(self._run_tests, batch.proposals.cases, count)

    def _wait_for_results(self, batch: _PendingBatch) -> Results:
        """Returns a batch's results once all its shards are done, unless the campaign must stop."""
        for shard in batch.shards:
            while True:
                self._stop_if_requested_or_out_of_time(batch)
                seconds_left = (self._spec.time or math.inf) - self._checkpointer.seconds
                if wait([shard], min(_POLL_SECONDS, max(seconds_left, _LAST_POLL_SECONDS))).done:
                    break
                self._run.summary = self._checkpointer.summary()
            error = shard.exception()
            if isinstance(error, PolicyfuzzError) and not isinstance(error, SessionLostError):
                notice = kinds.CAMPAIGN_STOPPED(cause=error)
                raise _StopError("failed", failure_reason(error), notice) from error
        return Results.concatenate([shard.result() for shard in batch.shards])

    def _stop_if_requested_or_out_of_time(self, batch: _PendingBatch) -> None:
        """Stops the campaign on request, or when its time is up and it has at least one test.

        When the time is up, the leading shards of `batch` that are done still count.
        """
        if self._run.stop_reason:
            raise _StopError("interrupted", self._run.stop_reason)
        if self._spec.time and self._checkpointer.seconds >= self._spec.time:
            completed = itertools.takewhile(lambda s: s.done() and not s.exception(), batch.shards)
            if parts := [shard.result() for shard in completed]:
                results = Results.concatenate(parts)
                self._store_tests(batch.proposals[: len(results)], results)
            if self._checkpointer.totals.counts["tests"]:
                raise _StopError("finished", "budget")

    def _store_tests(self, proposals: Proposals, results: Results) -> None:
        """Hands finished tests to the checkpointer, and updates the summary that watchers see."""
        seconds = np.full(len(results), self._checkpointer.seconds)
        self._checkpointer.add(Tests(proposals=proposals, results=results, seconds=seconds))
        self._run.summary = self._checkpointer.summary()

    def _stop_if_too_many_errors(self) -> None:
        """Fails the campaign once `max_errors` tests of this attempt have ended in an error."""
        if self._checkpointer.totals.counts["errors"] >= self._error_limit:
            cause = f"It stopped after {self._spec.max_errors} errors (max_errors)."
            raise _StopError("failed", "errors", kinds.CAMPAIGN_STOPPED(cause=cause))

    def _checkpoint_if_due(self) -> None:
        """Commits a checkpoint if one is due, and fails the campaign if its state is too large."""
        if not self._checkpointer.checkpoint_is_due:
            return
        self._run.checkpointed_tests = self._checkpointer.commit(self._fuzzer.snapshot).tests
        if self._checkpointer.memory_needed > self._spec.memory_gigabytes * _GIB:
            cause = (
                f"Its state needs more than {self._spec.memory_gigabytes:g} GiB; "
                "resume it with a higher --memory-gigabytes."
            )
            raise _StopError("failed", "memory", kinds.CAMPAIGN_STOPPED(cause=cause))
