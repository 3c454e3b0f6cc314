"""Runs a study's campaigns one at a time, so that each has the machine to itself."""

from contextlib import suppress
from pathlib import Path

from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import ConflictError, NotFoundError, SetupError
from policyfuzz_services.domain.notices.campaigns import STALE_CAMPAIGN
from policyfuzz_services.domain.spec import BASELINE, Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.context import JobContext, wait_for_campaign
from policyfuzz_services.jobs.report.models import ReportSpec
from policyfuzz_services.jobs.study.models import Study, StudySpec
from policyfuzz_services.jobs.study.request import merge_manifest
from policyfuzz_services.jobs.subject import changes_since_campaign
from policyfuzz_services.metrics.store.studies import Slot, StudyDirectory, StudyManifest
from policyfuzz_services.runtime.identity import changed_code, changed_dependencies


def study(work: StudySpec, context: JobContext) -> Study:
    """Runs each campaign of a study that has not finished, and then writes the study's report."""
    assert work.folder
    if not set(work.strategies) - {BASELINE}:
        raise SetupError(
            f"Name the strategies to compare with {BASELINE}, such as --strategies mdpfuzz,qdfuzz."
        )
    directory, policies = StudyDirectory(Path(work.folder)), context.backends.metrics
    directory.refuse_occupied()
    manifest = merge_manifest(directory, work)
    policy_hashes = [policy.policy for policy in (work.spec.agent, work.spec.validator) if policy]
    policy_hashes += work.spec.env.stored_files
    for policy in policy_hashes:
        with suppress(NotFoundError):
            policies.put_policy(directory.policies.get_policy(policy))
    context.progress("checking the set-up")
    # A misspelt last strategy should cost seconds, not the hours before its turn.
    for strategy in manifest.strategies:
        resolve(manifest.spec.replace(strategy=strategy), context.backends)
    with directory.locked():
        # Again, since another process may have begun a study here meanwhile.
        manifest = StudyManifest.parse(dict(merge_manifest(directory, work)), "Invalid study")
        for policy in policy_hashes:
            # A bundled agent, or none, is named and not stored.
            with suppress(NotFoundError):
                directory.policies.put_policy(policies.get_policy(policy))
        # Last, so that a folder which says that it is a study can be continued as one.
        directory.write(manifest)
        slots = directory.slots()
        # Damage should cost seconds, not the hours until the report finds it.
        for slot in filter(Slot.summary, slots):
            slot.directory.verify()
            if changed := changed_code(slot.directory.manifest, context.code):
                raise ConflictError(
                    f"{directory.path} holds a study that ran with another version of "
                    f"{', '.join(changed)}; restore that code, or choose another folder."
                )
        campaigns = context.campaigns(directory.campaigns_folder.resolve())
        summaries = []
        for number, slot in enumerate(slots, 1):
            stage = f"Campaign {number} of {len(slots)}: {slot.name}"
            summaries.append(_run_to_completion(slot, stage, campaigns, context))
    # Late, since its libraries are slow to import and a study may be stopped long before.
    from policyfuzz_services.jobs.report.job import report

    return Study(report=report(ReportSpec(folders=[work.folder]), context), campaigns=summaries)


def _run_to_completion(
    slot: Slot, stage: str, campaigns: LocalCampaigns, context: JobContext
) -> Summary:
    """Starts or resumes one campaign of a study, waits for its end, and returns its summary.

    A finished campaign does not run again, and gets a notice if its code has changed since.
    """
    if (summary := slot.summary()) and summary.status == "finished":
        # Only the user's code can read a file that no hash covers.
        if slot.directory.manifest.spec.names_code:
            changed = changes_since_campaign(slot.directory, context)
        else:
            changed = changed_dependencies(slot.directory.manifest, context.code)
        return summary.with_notices([STALE_CAMPAIGN(changed=changed)] if changed else [])
    if summary:
        spec = slot.spec
        resources = Resources(workers=spec.workers, memory_gigabytes=spec.memory_gigabytes)
        campaigns.resume(slot.name, resources)
    else:
        campaigns.submit(slot.spec, slot.name)
    return wait_for_campaign(campaigns, slot.name, stage, context, "study")
