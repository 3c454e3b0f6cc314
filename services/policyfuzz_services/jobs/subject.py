"""The agent and the environment that a measurement is about, and where its result goes."""

from dataclasses import dataclass
from pathlib import Path

from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.jobs.measurement import MeasurementSpec
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec, PolicySpec
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.rollout.random_cases import held_out_spec, refuse_skewed
from policyfuzz_services.runtime.files import refuse_unwritable
from policyfuzz_services.runtime.identity import as_of_now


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
        manifest = preflight.refuse_implausible(manifest, context.runner, has_gate)
    else:
        directory = CampaignDirectory(folder := Path(work.campaign or ""))
        context.runner_for(directory)
        refuse_unwritable(folder / "report.html")
        search, spec = directory.summary(), held_out_spec(directory.manifest.spec)
        spec = spec.replace(
            validator=None, vary_env_seed=spec.vary_env_seed and not work.fix_env_seed
        )
        manifest = as_of_now(directory.manifest.replace(spec=spec), context.code)
        refuse_skewed(spec, manifest.environment.input_space)
    if seed is not None:
        manifest = manifest.replace(spec=manifest.spec.replace(seed=seed))
    return Subject(manifest, folder, search)


def without_search(subject: Subject, context: JobContext) -> Subject:
    """Returns a stale campaign's subject. Its preflight and its search say nothing of today."""
    manifest = preflight.refuse_implausible(subject.manifest, context.runner, has_gate=True)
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
    refuse_skewed(plain, manifest.environment.input_space)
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
