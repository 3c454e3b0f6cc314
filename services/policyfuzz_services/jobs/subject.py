"""The agent and the environment that a measurement is about, and where its result goes.

Tells whether a stored campaign still describes the code and the libraries of today.

Lets a new result of a campaign take over the options of the last one of its kind.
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
from policyfuzz_services.domain.statistics import tests_needed_to_bound
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.measurement import MeasurementSpec
from policyfuzz_services.metrics.store.directory import IS_CRASH, IS_PASS, CampaignDirectory
from policyfuzz_services.metrics.store.job_results import ResultSeries
from policyfuzz_services.metrics.store.segments import cases_from_table, codes_from_words
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.rollout.random_cases import held_out_spec, refuse_biased_sampling
from policyfuzz_services.runtime import identity
from policyfuzz_services.runtime.files import refuse_unwritable
from policyfuzz_services.runtime.identity import with_current_versions


@dataclass(frozen=True)
class Subject:
    manifest: Manifest
    folder: Path | None
    search: Summary | None = None
    """The totals of the stored campaign, if it is one."""


def subject_of(
    work: MeasurementSpec, seed: int | None, context: JobContext, has_gate: bool = False
) -> Subject:
    context.progress("checking the set-up")
    if work.spec:
        folder, search = results_folder(work.out), None
        manifest = for_measuring(work.spec, work.fix_env_seed, context)
        manifest = preflight.run_preflight(manifest, context.runner, has_gate)
    else:
        directory = CampaignDirectory(folder := Path(work.campaign or ""))
        context.runner_for(directory)
        refuse_unwritable(folder / "report.html")
        search, spec = directory.summary(), held_out_spec(directory.manifest.spec)
        spec = spec.replace(
            validator=None, vary_env_seed=spec.vary_env_seed and not work.fix_env_seed
        )
        manifest = with_current_versions(directory.manifest.replace(spec=spec), context.code)
        refuse_biased_sampling(spec, manifest.environment.input_space)
    if seed is not None:
        manifest = manifest.replace(spec=manifest.spec.replace(seed=seed))
    return Subject(manifest, folder, search)


def without_search(subject: Subject, context: JobContext) -> Subject:
    """Returns a stale campaign's subject. Its preflight and its search say nothing of today."""
    manifest = preflight.run_preflight(subject.manifest, context.runner, has_gate=True)
    return Subject(manifest, subject.folder)


def for_measuring(spec: CampaignSpec, fix_env_seed: bool, context: JobContext) -> Manifest:
    """Resolves a spec without its search and its validator."""
    plain = spec.replace(
        strategy="random",
        settings={},
        validator=PolicySpec(policy=NO_POLICY),
        vary_env_seed=not fix_env_seed,
    )
    manifest = resolve(plain, context.backends)
    refuse_biased_sampling(plain, manifest.environment.input_space)
    return manifest


def results_folder(out: str | None) -> Path | None:
    if out is None:
        return None
    folder = Path(out)
    # Its report would present the result as one about the campaign's own agent.
    if CampaignDirectory(folder).manifest_file.exists() or StudyDirectory(folder).exists:
        raise ConflictError(
            f"{folder} holds a campaign or a study; choose another --out, or to measure a "
            "campaign's own agent, name its folder in place of the file."
        )
    refuse_unwritable(folder / "report.html")
    return folder


_LEAST_REPLAYED = 16
_OTHER_EPISODES = "the outcome of its tests"


def changes_since_campaign(
    directory: CampaignDirectory, context: JobContext, share: float | None = None
) -> list[str]:
    """Returns what has changed since the campaign ran; nothing if its results may be reused.

    Enough tests run again to notice a change in that `share` of the cases, if so many are stored.
    """
    changed = identity.changed_dependencies(directory.manifest, context.code)
    return changed or ([] if _repeats(directory, context, share) else [_OTHER_EPISODES])


def stale_agent_notices(
    directory: CampaignDirectory, context: JobContext, share: float
) -> list[Notice]:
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
        left = max(left, tests_needed_to_bound(share))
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
    spec, cases = directory.manifest.spec, cases_from_table(table, directory.manifest.environment)
    results = context.runner_for(directory).run(spec.env, spec.agent, cases)
    return (
        np.array_equal(results.trajectory_hashes, table["trajectory_hash"].to_numpy())
        and np.array_equal(results.outcomes, codes_from_words(table["outcome"], Outcome))
        and np.array_equal(results.returns, table["return"].to_numpy())
    )


Options = TypeVar("Options", bound=Model)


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
