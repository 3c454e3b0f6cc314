"""The campaign loop: ask, test, tell and store, in an order that timing cannot change.

Runs the agent on a shard of cases, and the validator on its crashes.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.cautions import SetupCautions
from policyfuzz_services.campaign.checkpointer import Checkpointer
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import PolicyfuzzError, SessionLostError, SetupError
from policyfuzz_services.domain.notices.campaigns import CAMPAIGN_STOPPED, SEARCH_EXHAUSTED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Cases, Needs, Prefixes, Proposals, Results, Tests
from policyfuzz_services.domain.services import CrashClaim, FuzzerSession, FuzzerSetup, Validation
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Status, Summary
from policyfuzz_services.rollout.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Tester:
    manifest: Manifest
    runner: Runner
    validation: Validation
    needs: Needs
    judge: Callable[[Prefixes], Array]

    def __call__(self, cases: Cases) -> Results:
        spec = self.manifest.spec
        results = self.runner.rollout(
            spec.env, spec.agent, cases, needs=self.needs, judge=self.judge
        )
        return self._validated(spec.validator, cases, results) if spec.validator else results

    def _validated(self, validator: PolicySpec, cases: Cases, results: Results) -> Results:
        names = self.manifest.environment.verdict_extras
        extras = {name: np.full(len(cases), np.nan) for name in names}
        verdicts, errors = results.verdicts.copy(), list(results.errors)
        if len(rows := np.flatnonzero(results.crashed)):
            claim = CrashClaim(
                env=self.manifest.spec.env,
                validator=validator,
                cases=cases[rows],
                extras={name: column[rows] for name, column in results.extras.items()},
            )
            answer = self.runner.finish(lambda: self.validation.validate(claim))
            verdicts[rows] = answer.verdicts
            for name in names:
                extras[name][rows] = answer.extras.get(name, np.nan)
            for row, error in zip(rows.tolist(), answer.errors, strict=True):
                errors[row] = error and f"With the validator: {error}"
        return replace(results, verdicts=verdicts, errors=errors, extras=results.extras | extras)


# Each waking takes time from the workers, so it is frequent only near the end of a time budget.
_POLL_SECONDS, _LAST_POLL_SECONDS = 0.2, 0.05
_GIB = 1 << 30


@dataclass
class Control:
    """The link between a running campaign and the threads that watch or stop it."""

    summary: Summary
    stop_reason: str = ""
    checkpointed: int = 0
    """The tests that its last checkpoint holds."""


@dataclass
class _PendingBatch:
    """A batch in flight, as far as the budget reaches."""

    proposals: Proposals
    is_whole: bool
    shards: list[Future[Results]] = field(default_factory=list)


class _StopError(Exception):
    def __init__(self, status: Status, reason: str, *notices: Notice) -> None:
        self.status, self.reason, self.notices = status, reason, notices


def failure(error: PolicyfuzzError) -> tuple[Status, str, Notice]:
    """Returns the status, the reason and the notice of a campaign that `error` has stopped."""
    reason = "setup" if isinstance(error, SetupError) else "failure"
    return "failed", reason, CAMPAIGN_STOPPED(cause=error)


def run_campaign(
    manifest: Manifest, checkpoint: Checkpoint, backends: Backends, control: Control
) -> Summary:
    """Goes on from `checkpoint` until the campaign stops, and returns what it last committed.

    If it raises, everything after the last checkpoint is void.
    """
    spec = manifest.spec
    setup = FuzzerSetup(spec=spec, environment=manifest.environment)
    needs = backends.fuzzer.plan(setup).needs
    if needs.trajectories == "none":
        needs = needs.replace(trajectories="crashes")
    checkpointer = Checkpointer(
        manifest, checkpoint, backends.metrics, SetupCautions(manifest, backends.simulation)
    )
    with (
        closing(backends.fuzzer.open(setup, checkpointer.snapshot)) as fuzzer,
        Runner(backends.simulation, spec.workers or backends.workers, backends.patience) as runner,
    ):
        tester = Tester(
            manifest=manifest,
            runner=runner,
            validation=backends.validation,
            needs=needs,
            judge=fuzzer.judge,
        )
        try:
            _Loop(manifest, checkpointer, fuzzer, runner, tester, control).run()
        except _StopError as stop:
            return checkpointer.commit(fuzzer.snapshot, stop.status, stop.reason, *stop.notices)
    raise AssertionError("The loop ends only by stopping.")


class _Loop:
    def __init__(
        self,
        manifest: Manifest,
        checkpointer: Checkpointer,
        fuzzer: FuzzerSession,
        runner: Runner,
        tester: Callable[..., Results],
        control: Control,
    ) -> None:
        self._spec = manifest.spec
        self._is_external = manifest.environment.external
        self._checkpointer = checkpointer
        self._fuzzer = fuzzer
        self._runner = runner
        self._tester = tester
        self._control = control
        self._pending: deque[_PendingBatch] = deque()
        self._issued = checkpointer.totals.counts["tests"]
        self._most_errors = checkpointer.totals.counts["errors"] + self._spec.max_errors

    def run(self) -> None:
        for proposals in self._fuzzer.restored:
            self._admit(proposals)
        self._ask()
        # An external simulator has no workers to warm, and each of its episodes is slow.
        if not self._is_external:
            self._warm_up()
        self._checkpointer.start_clock()
        self._launch()
        while self._pending:
            batch = self._pending[0]
            results = self._wait_for(batch)
            self._pending.popleft()
            if batch.is_whole:
                self._fuzzer.tell(results)
            self._ask()
            self._launch()
            self._store(batch.proposals, results)
            if self._pending:
                self._check_limits()
        if self._issued == self._spec.tests:
            raise _StopError("finished", "budget")
        raise _StopError("finished", "exhausted", SEARCH_EXHAUSTED(strategy=self._spec.strategy))

    def _ask(self) -> None:
        while len(self._pending) < self._spec.lag and self._issued != self._spec.tests:
            if not len(proposals := self._fuzzer.ask(self._spec.batch_size)):
                return
            self._admit(proposals)

    def _admit(self, proposals: Proposals) -> None:
        # Cut after asking, so that a shorter campaign is a prefix of a longer one.
        within = proposals[: self._spec.tests - self._issued] if self._spec.tests else proposals
        self._pending.append(_PendingBatch(within, is_whole=len(within) == len(proposals)))
        self._issued += len(within)

    def _warm_up(self) -> None:
        for policy in self._spec.policies if self._pending else ():
            cases = self._pending[0].proposals.cases
            self._runner.warm_up(self._spec.env, policy, cases)

    def _launch(self) -> None:
        # Large shards are the fastest, but all workers need one while the oldest batch is told.
        parts = -(-self._runner.size // max(1, len(self._pending) - 1))
        for batch in self._pending:
            if not batch.shards:
                is_last = batch is self._pending[-1] and self._issued == self._spec.tests
                shards = self._runner.size if is_last else parts
                batch.shards = self._runner.spread(self._tester, batch.proposals.cases, shards)

    def _wait_for(self, batch: _PendingBatch) -> Results:
        for shard in batch.shards:
            while True:
                self._check_clock(batch)
                left = (self._spec.time or math.inf) - self._checkpointer.seconds
                if wait([shard], min(_POLL_SECONDS, max(left, _LAST_POLL_SECONDS))).done:
                    break
                self._control.summary = self._checkpointer.summary()
            error = shard.exception()
            if isinstance(error, PolicyfuzzError) and not isinstance(error, SessionLostError):
                raise _StopError(*failure(error)) from error
        return Results.concatenate([shard.result() for shard in batch.shards])

    def _check_clock(self, batch: _PendingBatch) -> None:
        if self._control.stop_reason:
            raise _StopError("interrupted", self._control.stop_reason)
        if self._spec.time and self._checkpointer.seconds >= self._spec.time:
            done = itertools.takewhile(lambda s: s.done() and not s.exception(), batch.shards)
            if parts := [shard.result() for shard in done]:
                results = Results.concatenate(parts)
                self._store(batch.proposals[: len(results)], results)
            if self._checkpointer.totals.counts["tests"]:
                raise _StopError("finished", "budget")

    def _store(self, proposals: Proposals, results: Results) -> None:
        seconds = np.full(len(results), self._checkpointer.seconds)
        self._checkpointer.add(Tests(proposals=proposals, results=results, seconds=seconds))
        self._control.summary = self._checkpointer.summary()

    def _check_limits(self) -> None:
        if self._checkpointer.totals.counts["errors"] >= self._most_errors:
            cause = f"It stopped after {self._spec.max_errors} errors (max_errors)."
            raise _StopError("failed", "errors", CAMPAIGN_STOPPED(cause=cause))
        if self._checkpointer.checkpoint_is_due:
            self._control.checkpointed = self._checkpointer.commit(self._fuzzer.snapshot).tests
            if self._checkpointer.memory_needed > self._spec.memory_gigabytes * _GIB:
                cause = (
                    f"Its state needs more than {self._spec.memory_gigabytes:g} GiB; "
                    "resume it with a higher --memory-gigabytes."
                )
                raise _StopError("failed", "memory", CAMPAIGN_STOPPED(cause=cause))
