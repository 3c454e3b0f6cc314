"""Upgrades the state in a checkpoint of format 1, whose keys were the names of attributes.

A key of a built-in class loses its leading underscore, unless `_KEYS` gives it another name. The
keys that a plug-in strategy declared stay as they are.
"""

from typing import Any

from policyfuzz_services.domain import state
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.state import StoredBatch

_KEYS = {
    "tally": "totals",
    "_discoveries": "crash_reward",
    "_issuer": "case_factory",
    "_kinds": "failure_kinds",
    "_last_new": "last_new_kind",
    "_least": "least_margins",
    "_named": "arms",
    "_paid": "rewarded",
    "_pay": "reward",
    "_squared_pay": "squared_reward",
}
_BATCHES = {"Endings": "SlotEntries", "Explored": "StartCandidates", "Remembered": "HistoryEntries"}
# The keys of these dictionaries are the user's names of requirements.
_USER_KEYED = {"counts", "_least"}
_BUILT_IN_STRATEGIES = {
    *("random", "mdpfuzz", "mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz", "qdfuzz"),
    *("cma-es", "severe", "portfolio"),
}


def upgrade_state(data: bytes, strategy: str) -> bytes:
    """Returns a campaign's saved state in the current version, given the name of its strategy.

    State that is not of format 1 is returned as it is, and so is damaged state, which a campaign
    refuses when it resumes.
    """
    try:
        version, campaign = state.read(data, _upgrade_batch)
    except SetupError:
        return data
    if version != 1:
        return data
    campaign = _upgrade_keys(campaign)
    # The first campaigns did not count these totals.
    campaign["totals"].setdefault("search_totals", None)
    session = _read(campaign["snapshot"])
    strategy_state = _upgrade_strategy(session.pop("strategy"), strategy in _BUILT_IN_STRATEGIES)
    campaign["snapshot"] = state.dumps(_upgrade_keys(session) | {"strategy": strategy_state})
    return state.dumps(campaign)


def _upgrade_strategy(stored: dict[str, Any], is_built_in: bool) -> dict[str, Any]:
    """Returns the upgraded state of a strategy, with that of its arms if it is a portfolio."""
    if not is_built_in:
        return stored | {"initial": _upgrade_keys(stored["initial"])}
    upgraded = _upgrade_keys(stored)
    if "_named" in stored:
        built_in_arms = {*_BUILT_IN_STRATEGIES, "screening"}
        upgraded["arms"] = {
            name: state.dumps(_upgrade_strategy(_read(arm), name in built_in_arms))
            for name, arm in stored["_named"].items()
        }
    return upgraded


def _upgrade_keys(stored: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the state of a built-in object and of the objects within it under today's keys."""
    upgraded = {}
    for key, value in stored.items():
        if key == "_searches":
            # Each local search of CMA-ES is serialised by itself.
            value = {n: state.dumps(_upgrade_keys(_read(search))) for n, search in value.items()}
        elif isinstance(value, dict) and key not in _USER_KEYED:
            value = _upgrade_keys(value)
        if isinstance(key, str):
            key = _KEYS.get(key, key.removeprefix("_"))
        upgraded[key] = value
    return upgraded


def _upgrade_batch(batch: StoredBatch) -> StoredBatch:
    """Returns a stored batch under today's names of its class and its columns."""
    columns = dict(batch.columns)
    if batch.kind == "Remembered":
        columns["reward"] = columns.pop("pay")
    return StoredBatch(_BATCHES.get(batch.kind, batch.kind), columns)


def _read(data: bytes) -> Any:
    """Returns the value of state that is nested as bytes, with its batches upgraded."""
    return state.read(data, _upgrade_batch)[1]
