"""The agent service, in the caller's process."""

import functools
from collections.abc import Callable

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.function_policy import FunctionPolicy
from policyfuzz_services.agent.graph_policy import GraphPolicy
from policyfuzz_services.core import limits
from policyfuzz_services.core.code import CodeAccess
from policyfuzz_services.core.errors import LimitError, SetupError
from policyfuzz_services.core.services import PolicySession, PolicyStart

_CACHED_POLICIES = 8


class LocalAgent:
    def __init__(self, fetch: Callable[[str], bytes], code: CodeAccess) -> None:
        """`fetch` returns the bundle with a given hash."""
        self._fetch = fetch
        self._code = code
        self._load = functools.lru_cache(_CACHED_POLICIES)(self._read)

    def open(self, start: PolicyStart) -> PolicySession:
        if start.seeds.ndim != 1 or not 0 < len(start.seeds) <= limits.BATCH_SIZE:
            raise LimitError(f"A policy acts for 1 to {limits.BATCH_SIZE} episodes at once.")
        policy, deterministic_because = self._load(start.policy.policy)
        if start.policy.stochastic and deterministic_because:
            raise SetupError(f"The policy cannot act stochastically: {deterministic_because}.")
        return policy.open(start)

    def _read(self, policy: str) -> tuple[GraphPolicy | FunctionPolicy, str | None]:
        bundle = Bundle.from_bytes(self._fetch(policy))
        function = bundle.description.function
        loaded = FunctionPolicy(self._code.load(function)) if function else GraphPolicy(bundle)
        return loaded, bundle.description.deterministic_because
