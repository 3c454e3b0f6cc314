"""The subject of a measurement: its agent and environment, and what is stored about them.

A subject comes from a spec or from a stored campaign. What a campaign has stored counts only while
the user's code, the libraries and the episodes themselves are as they were.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.notices.campaigns import STALE_AGENT
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec, PolicySpec
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.measurement import MeasurementSpec
from policyfuzz_services.metrics.store import job_results
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.job_results import ResultSeries
from policyfuzz_services.metrics.store.segments import cases_from_table, codes_from_words
from policyfuzz_services.reporting.endings import known_endings
from policyfuzz_services.rollout.evaluator import Evaluator, recheck_count
from policyfuzz_services.rollout.random_cases import held_out_spec, refuse_biased_sampling
from policyfuzz_services.runtime import identity
from policyfuzz_services.runtime.files import refuse_unwritable

Options = TypeVar("Options", bound=Model)
Result = TypeVar("Result", bound=Model)

_CHANGED_EPISODES = "the outcome of its tests"


@dataclass(frozen=True)
class Subject:
    """The agent and the environment that are measured, and the folder for the result."""

    manifest: Manifest
    folder: Path | None
    search: Summary | None = None
    """The totals of the stored campaign, if the subject is one."""

    def stamp(self, result: Result, options: Model) -> Result:
        """Returns a result that records what it was measured on, and with which options."""
        identity, endings = self.manifest.identity, known_endings(self.manifest)
        return result.replace(identity=identity, endings=endings, options=stated_options(options))

    def store(self, series: ResultSeries[Result], result: Result) -> Result:
        """Adds a result to the subject's folder, if it has one, and returns it with that folder."""
        if not self.folder:
            return result
        series.add(self.folder, result)
        return result.replace(folder=str(self.folder))

    def without_stale_search(self, context: JobContext) -> "Subject":
        """Runs an outdated campaign's preflight again, and returns a copy without its search."""
        manifest = preflight.run_preflight(self.manifest, context.runner, has_gate=True)
        return Subject(manifest, self.folder)


def load_subject(
    work: MeasurementSpec, seed: int | None, context: JobContext, has_gate: bool = False
) -> Subject:
    """Returns the subject that a job names, by a spec or by a campaign, once it is checked.

    Args:
        seed: Replaces the seed of the spec or the campaign.
        has_gate: Whether the preflight lets an agent through that nearly always fails.
    """
    context.progress("checking the set-up")
    if work.spec:
        folder, search = check_results_folder(work.out), None
        manifest = resolve_for_measuring(work.spec, work.fix_env_seed, context)
        manifest = preflight.run_preflight(manifest, context.runner, has_gate)
    else:
        directory = CampaignDirectory(folder := Path(work.campaign or ""))
        context.load_campaign(directory)
        refuse_unwritable(folder / job_results.REPORT)
        search, spec = directory.summary(), held_out_spec(directory.manifest.spec)
        varies = spec.vary_env_seed and not work.fix_env_seed
        manifest = directory.manifest.with_spec(validator=None, vary_env_seed=varies)
        manifest = identity.with_current_versions(manifest, context.code)
        refuse_biased_sampling(manifest.spec, manifest.environment.input_space)
    return Subject(manifest if seed is None else manifest.with_spec(seed=seed), folder, search)


def resolve_for_measuring(spec: CampaignSpec, fix_env_seed: bool, context: JobContext) -> Manifest:
    """Returns the manifest of a spec, without its search strategy and its validator."""
    plain = spec.replace(
        strategy="random",
        settings={},
        validator=PolicySpec(policy=NO_POLICY),
        vary_env_seed=not fix_env_seed,
    )
    manifest = resolve(plain, context.backends)
    refuse_biased_sampling(plain, manifest.environment.input_space)
    return manifest


def check_results_folder(out: str | None) -> Path | None:
    """Returns the folder `out`, and refuses one that is unwritable or holds a campaign or study."""
    if out is None:
        return None
    folder = Path(out)
    # Its report would present the result as one about the campaign's own agent.
    if job_results.holds_campaign_or_study(folder):
        raise ConflictError(
            f"{folder} holds a campaign or a study; choose another --out, or to measure a "
            "campaign's own agent, name its folder in place of the file."
        )
    refuse_unwritable(folder / job_results.REPORT)
    return folder


def stated_options(options: Model) -> dict[str, Any]:
    """Returns the options to store with a result. A waiver holds only for the run that names it."""
    stated = options.model_dump(mode="json", exclude_none=True, exclude={"accept"})
    return {name: value for name, value in stated.items() if value != {}}


def with_stored_options(
    options: Options, series: ResultSeries[Any], campaign: str | None
) -> Options:
    """Returns the options, with those that are not stated taken from the campaign's last result."""
    stored: dict[str, Any] = {}
    # A new result must be possible although an old one is damaged; the report names the damage.
    with suppress(SetupError):
        if campaign and (last := series.latest(Path(campaign))):
            stored = last.options
    stated = options.model_dump(include={"accept"}) | stated_options(options)
    return options.parse(stored | stated, "Invalid option")


def changes_since_campaign(
    directory: CampaignDirectory, context: JobContext, sensitivity: float | None = None
) -> list[str]:
    """Returns what has changed since the campaign ran; nothing if its results may be reused.

    Enough of its tests run again to notice a change in the share `sensitivity` of the cases.
    """
    changed = identity.changed_dependencies(directory.manifest, context.code)
    return changed or _changed_episodes(directory, context, sensitivity)


def stale_agent_notices(
    directory: CampaignDirectory, context: JobContext, sensitivity: float
) -> list[Notice]:
    """Returns a notice if the campaign's agent is Python code that is no longer what it was."""
    manifest = directory.manifest
    if not (identity.policy_code_names(manifest.spec.agent) or manifest.spec.env.script):
        return []
    changed = identity.changed_code(manifest, context.code, agent_only=True)
    changed = changed or _changed_episodes(directory, context, sensitivity)
    return [STALE_AGENT(changed=changed)] if changed else []


def _changed_episodes(
    directory: CampaignDirectory, context: JobContext, sensitivity: float | None
) -> list[str]:
    """Runs some stored tests again, and returns a phrase for the change if any episode differs.

    This notices what no hash covers, such as a file of weights that the user's code reads.
    """
    manifest = directory.manifest
    if not manifest.environment.repeatable:
        return []
    evaluator = context.campaign_evaluator(directory, keep_errors=True, cached=False)
    remaining = recheck_count(sensitivity if manifest.spec.names_code else None)
    columns = ["id", "input", "env_seed", "outcome", "return", "trajectory_hash"]
    # Random tests first, since a search crowds its others into a few places.
    is_random = pc.field("origin") == "random"
    for has_origin in (is_random, ~is_random):
        for table in filter(len, directory.tables(columns, (IS_PASS | IS_CRASH) & has_origin)):
            if not _tests_repeat(table.slice(0, remaining), evaluator):
                return [_CHANGED_EPISODES]
            remaining -= len(table)
            if remaining <= 0:
                return []
    return []


def _tests_repeat(table: pa.Table, evaluator: Evaluator) -> bool:
    """Runs a table's tests again, and returns whether each gives its stored episode."""
    results = evaluator.run(cases_from_table(table, evaluator.info))
    return (
        np.array_equal(results.trajectory_hashes, table["trajectory_hash"].to_numpy())
        and np.array_equal(results.outcomes, codes_from_words(table["outcome"], Outcome))
        and np.array_equal(results.returns, table["return"].to_numpy())
    )
