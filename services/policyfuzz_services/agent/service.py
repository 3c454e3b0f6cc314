"""The agent service, which loads policies by hash and opens sessions that act for episodes."""

import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeAlias

from cachetools import TTLCache

from policyfuzz_services.agent.bundle import UNCONVERTED, Bundle, refuse_external_data
from policyfuzz_services.agent.function_policy import FunctionPolicy
from policyfuzz_services.agent.graph_policy import GraphPolicy
from policyfuzz_services.agent.pipeline_policy import PipelinePolicy
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.services import EnvironmentPolicy, PolicySession, PolicyStart
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla.driving import require_driving
from policyfuzz_services.simulation.environments.carla.pcla import PclaPolicy


class _Policy(Protocol):
    """A loaded policy of any kind, which opens one session for each batch of episodes."""

    def open(self, start: PolicyStart) -> PolicySession:
        """Returns the policy's session for one batch of episodes."""


_CachedPolicy: TypeAlias = tuple[_Policy, str | None]
"""A policy, and the reason why it cannot act stochastically if there is one."""

_CACHED_POLICIES = 16


class LocalAgent:
    """The agent service in the caller's process, with a cache of loaded policies."""

    def __init__(
        self, fetch: Callable[[str], bytes], code: CodeAccess, idle_seconds: float = 600.0
    ) -> None:
        """Creates the service. `fetch` returns the bytes of the bundle with a given hash.

        A loaded policy stays in the cache until it has been unused for `idle_seconds`.
        """
        self._fetch = fetch
        self._code = code
        self._cache: TTLCache[str, _CachedPolicy] = TTLCache(_CACHED_POLICIES, idle_seconds)
        self._lock = threading.Lock()

    def open(self, start: PolicyStart) -> PolicySession:
        """Starts a session in which a policy acts for a batch of episodes."""
        if start.seeds.ndim != 1 or not 0 < len(start.seeds) <= limits.BATCH_SIZE:
            raise LimitError(f"A policy acts for 1 to {limits.BATCH_SIZE} episodes at once.")
        policy, deterministic_because = self._get_cached(start.policy.policy)
        if start.policy.stochastic and deterministic_because:
            raise SetupError(f"The policy cannot act stochastically: {deterministic_because}.")
        return policy.open(start)

    def release_idle(self) -> int:
        """Drops the cached policies that have been idle for too long, and returns their number."""
        with self._lock:
            return len(self._cache.expire())

    def keep_releasing_idle(self) -> None:
        """Starts a thread that drops idle policies, for a process that may get no next call."""

        def release() -> None:
            """Drops idle policies at regular intervals, for as long as the process lives."""
            while True:
                time.sleep(self._cache.ttl / 10)
                if released := self.release_idle():
                    events.info("Released %d idle policies.", released)

        threading.Thread(target=release, daemon=True).start()

    def _get_cached(self, policy: str) -> _CachedPolicy:
        """Returns the policy with the given hash from the cache, and loads it if it is missing."""
        with self._lock:
            cached = self._cache.get(policy)
        if not cached:
            bundle = Bundle.from_bytes(self._fetch(policy))
            if not self._code.trusted:
                for graph in bundle.graphs:
                    refuse_external_data(graph)
            cached = self._build_policy(bundle), bundle.description.deterministic_because
        with self._lock:
            # Storing it again restarts its time.
            self._cache[policy] = cached
        return cached

    def _build_policy(self, bundle: Bundle) -> _Policy:
        """Returns the policy that a bundle describes: networks, Python code or a CARLA driver."""
        description = bundle.description
        if description.function == UNCONVERTED:
            # Loaded by name, since it needs trust, and no other policy needs torch in a worker.
            unconverted: Callable[[Bundle], _Policy] = self._code.load(UNCONVERTED)
            return unconverted(bundle)
        if description.function:
            return FunctionPolicy(self._code.load(description.function))
        if description.in_script:
            return EnvironmentPolicy()
        if description.pipeline:
            return PipelinePolicy(bundle)
        if description.driver:
            return FunctionPolicy(description.driver, require_driving)
        return PclaPolicy(description.pcla) if description.pcla else GraphPolicy(bundle)
