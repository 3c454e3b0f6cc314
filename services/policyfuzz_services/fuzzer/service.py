"""The fuzzer service, in the caller's process."""

import functools
import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from threadpoolctl import ThreadpoolController

from policyfuzz_services.domain import limits, state
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.records import Prefixes, Proposals, Results
from policyfuzz_services.domain.services import FuzzerSetup, Simulation, Snapshot, StrategyPlan
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.registry import make_strategy
from policyfuzz_services.fuzzer.strategy import Notes


class _SharedBlasLimit:
    """A context manager that keeps NumPy's matrix products on one thread while a strategy works.

    More threads would take cores from the workers, and would round differently on each machine. The
    limit holds for the whole process, so only the last campaign to leave may lift it.
    """

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._users = 0
        self._limit = ExitStack()

    def __enter__(self) -> None:
        """Limits BLAS to one thread, unless another user of this limit already has."""
        with self._lock:
            if not self._users:
                self._limit.enter_context(self._blas.limit(limits=1))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        """Lifts the limit if this was its last user."""
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


_one_blas_thread = _SharedBlasLimit()


class LocalFuzzer:
    """Implements the `Fuzzer` Protocol: plans strategies and opens sessions in this process."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        """Builds the strategy once, and returns its resolved settings and the data it needs."""
        strategy = self.open(setup).strategy
        settings = strategy.settings.model_dump(mode="json")
        return StrategyPlan(settings=settings, needs=strategy.needs)

    def open(self, setup: FuzzerSetup, snapshot: bytes = b"") -> "LocalSession":
        """Starts a campaign's strategy in this process, or resumes it from a snapshot."""
        sample = functools.partial(self._simulation.sample, setup.spec.agent_env)
        case_factory = CaseFactory(setup.spec, setup.environment.input_space, sample)
        return LocalSession(setup, case_factory, snapshot)


class LocalSession:
    """Implements `FuzzerSession`: runs a campaign's strategy, and tracks batches in flight."""

    saved = stored_keys(strategy="strategy", case_factory="_case_factory", in_flight="_in_flight")

    def __init__(self, setup: FuzzerSetup, case_factory: CaseFactory, snapshot: bytes) -> None:
        """Builds the strategy, and restores the snapshot's state if there is one."""
        self.strategy = make_strategy(setup, case_factory)
        self._name = setup.spec.strategy
        # Strategies seek low returns, so the margins take their place.
        has_margins = bool(setup.environment.recorded_signals)
        self._follows_margins = has_margins and not self.strategy.reads_margins
        self._case_factory = case_factory
        self._in_flight: list[tuple[Proposals, Notes]] = []
        self._lock = threading.Lock()
        if snapshot:
            state.restore(self, snapshot)
        self.restored = [proposals for proposals, _ in self._in_flight]

    def ask(self, count: int) -> Proposals:
        """Returns the strategy's next batch of at most `count` proposals, after checking it."""
        if not 0 < count <= limits.BATCH_SIZE:
            raise LimitError(f"A batch holds from 1 to {limits.BATCH_SIZE} cases, not {count}.")
        with self._lock, _one_blas_thread:
            if len(self._in_flight) >= limits.LAG:
                raise LimitError(f"At most {limits.LAG} batches may be in flight; tell one first.")
            if self._case_factory.exhausted or len(self._in_flight) >= self.strategy.most_in_flight:
                return self._case_factory.nothing()
            first = self._case_factory.issued
            proposals, notes = self.strategy.ask(count)
            issued_ids = np.arange(first, self._case_factory.issued)
            if len(issued_ids) > count or not np.array_equal(proposals.cases.ids, issued_ids):
                raise SetupError(
                    f"The strategy {self._name!r} should return all that it issues, in order, "
                    "and no more than it is asked for."
                )
            if len(proposals):
                self._in_flight.append((proposals, notes))
            return proposals

    def judge(self, prefixes: Prefixes) -> Array:
        """Asks the strategy which paused episodes of one batch in flight to stop."""
        # Without the lock, so that paused workers need not wait while the strategy trains.
        with _one_blas_thread:
            for proposals, notes in self._in_flight.copy():
                if np.isin(prefixes.ids, proposals.cases.ids).all():
                    return self.strategy.judge(prefixes, notes)
        raise SetupError("The prefixes should all belong to one batch in flight.")

    def tell(self, results: Results) -> None:
        """Gives the strategy the results of the oldest batch in flight, after checking them."""
        with self._lock, _one_blas_thread:
            expected = len(self._in_flight[0][0]) if self._in_flight else 0
            if not expected or len(results) != expected:
                raise SetupError(f"The strategy waits for {expected} results, not {len(results)}.")
            needs = self.strategy.needs
            lacks_trajectories = needs.trajectories != "none" and results.trajectories is None
            if lacks_trajectories or (needs.descriptors and results.descriptors is None):
                raise SetupError("The results lack the descriptors or trajectories of the plan.")
            proposals, notes = self._in_flight.pop(0)
            if self._follows_margins and results.margins is not None:
                results = replace(results, returns=np.nan_to_num(results.margins))
            self.strategy.tell(proposals, results, notes)

    def snapshot(self) -> Snapshot:
        """Returns the session's saved state, with the strategy's remarks and cautions."""
        with self._lock:
            cautions = self.strategy.cautions()
            return Snapshot(state.save(self), self.strategy.remarks() + cautions, cautions)

    def close(self) -> None:
        pass
