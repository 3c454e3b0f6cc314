"""Tells whether a stored campaign still describes the code and the libraries of today."""

import numpy as np
import pyarrow.compute as pc

from policyfuzz_services.domain.notices.campaigns import STALE_AGENT
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of, codes_of
from policyfuzz_services.runtime import identity

_REPLAYED = 16
_OTHER_EPISODES = "the outcome of its first tests"


def changes_since(directory: CampaignDirectory, context: JobContext) -> list[str]:
    """Returns what has changed since the campaign ran; nothing if its results may be reused."""
    changed = identity.changes(directory.manifest, context.code)
    return changed or ([] if _repeats(directory, context) else [_OTHER_EPISODES])


def stale_notices(directory: CampaignDirectory, context: JobContext) -> list[Notice]:
    """Returns a notice if the campaign's agent is Python code that is no longer what it was."""
    manifest = directory.manifest
    if not identity.policy_code_names(manifest.spec.agent):
        return []
    changed = identity.changed_code(manifest, context.code, agent_only=True)
    changed = changed or ([] if _repeats(directory, context) else [_OTHER_EPISODES])
    return [STALE_AGENT(changed=changed)] if changed else []


def _repeats(directory: CampaignDirectory, context: JobContext) -> bool:
    """Whether the first tests give the same episodes again.

    This notices what no hash covers, such as a file of weights that the user's code reads.
    """
    manifest = directory.manifest
    columns = ["id", "input", "env_seed", "outcome", "return", "trajectory_hash"]
    is_early = pc.field("id") < _REPLAYED
    table = next(directory.tables(columns, (IS_PASS | IS_CRASH) & is_early), None)
    if not (table and manifest.environment.repeatable):
        return True
    cases = cases_of(table, manifest.environment)
    results = context.runner_for(directory).run(manifest.spec.env, manifest.spec.agent, cases)
    return (
        np.array_equal(results.trajectory_hashes, table["trajectory_hash"].to_numpy())
        and np.array_equal(results.outcomes, codes_of(table["outcome"], Outcome))
        and np.array_equal(results.returns, table["return"].to_numpy())
    )
