"""Tells whether a stored campaign still describes the code and the libraries of today."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.intervals import tests_to_show
from policyfuzz_services.domain.notices.campaigns import STALE_AGENT
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of, codes_of
from policyfuzz_services.runtime import identity

_LEAST_REPLAYED = 16
_OTHER_EPISODES = "the outcome of its tests"


def changes_since(
    directory: CampaignDirectory, context: JobContext, share: float | None = None
) -> list[str]:
    """Returns what has changed since the campaign ran; nothing if its results may be reused.

    Enough tests run again to notice a change in that `share` of the cases, if so many are stored.
    """
    changed = identity.changes(directory.manifest, context.code)
    return changed or ([] if _repeats(directory, context, share) else [_OTHER_EPISODES])


def stale_notices(directory: CampaignDirectory, context: JobContext, share: float) -> list[Notice]:
    """Returns a notice if the campaign's agent is Python code that is no longer what it was."""
    manifest = directory.manifest
    if not identity.policy_code_names(manifest.spec.agent):
        return []
    changed = identity.changed_code(manifest, context.code, agent_only=True)
    changed = changed or ([] if _repeats(directory, context, share) else [_OTHER_EPISODES])
    return [STALE_AGENT(changed=changed)] if changed else []


def _repeats(directory: CampaignDirectory, context: JobContext, share: float | None) -> bool:
    """Whether stored tests give the same episodes again.

    This notices what no hash covers, such as a file of weights that the user's code reads.
    """
    manifest, left = directory.manifest, _LEAST_REPLAYED
    if not manifest.environment.repeatable:
        return True
    if share and manifest.spec.names_code:
        left = max(left, tests_to_show(share))
    columns = ["id", "input", "env_seed", "outcome", "return", "trajectory_hash"]
    # Random tests first, since a search crowds its others into a few places.
    is_random = pc.field("origin") == "random"
    for of_origin in (is_random, ~is_random):
        for table in filter(len, directory.tables(columns, (IS_PASS | IS_CRASH) & of_origin)):
            if not _are_alike(table.slice(0, left), directory, context):
                return False
            if (left := left - len(table)) <= 0:
                return True
    return True


def _are_alike(table: pa.Table, directory: CampaignDirectory, context: JobContext) -> bool:
    spec, cases = directory.manifest.spec, cases_of(table, directory.manifest.environment)
    results = context.runner_for(directory).run(spec.env, spec.agent, cases)
    return (
        np.array_equal(results.trajectory_hashes, table["trajectory_hash"].to_numpy())
        and np.array_equal(results.outcomes, codes_of(table["outcome"], Outcome))
        and np.array_equal(results.returns, table["return"].to_numpy())
    )
