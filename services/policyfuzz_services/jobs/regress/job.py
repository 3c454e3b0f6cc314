"""Sets a new agent up as the old one was, and runs the comparison."""

from dataclasses import replace
from pathlib import Path

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.campaign.resolve import stored_policy
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.regress import DEFAULT_MARGIN, Regression, RegressSpec
from policyfuzz_services.domain.notices.evidence import STATISTICS_DROPPED, TRIAGE_UNREADABLE
from policyfuzz_services.domain.services import Policies
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.provenance import stale_notices
from policyfuzz_services.jobs.regress.comparison import compare
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import TriageFolder
from policyfuzz_services.reporting.junit import junit_file, to_junit
from policyfuzz_services.runtime.files import write_atomically


def regress(work: RegressSpec, context: JobContext) -> Regression:
    directory = CampaignDirectory(Path(work.campaign))
    file = junit_file(work.junit)
    try:
        triage, notices = TriageFolder(directory.path).read(), []
    except SetupError as error:
        triage, notices = None, [TRIAGE_UNREADABLE(cause=error)]
    context.runner_for(directory)
    new = _new_agent(work, directory.manifest.spec.agent, context.backends.metrics)
    notices += stale_notices(directory, context, work.options.margin or DEFAULT_MARGIN)
    comparison = compare(directory, context, new, work.options, triage, notices)
    if file:
        write_atomically(file, to_junit(comparison.suites, "regress"))
    return comparison.regression


def _new_agent(work: RegressSpec, old: PolicySpec, policies: Policies) -> PolicySpec:
    """What the user does not state about the new agent is as it was for the old one."""
    if (new := stored_policy(work.agent, None, policies)) is None:
        raise SetupError("Name the new agent with --agent.")
    before = Bundle.from_bytes(policies.get_policy(old.policy)).description
    bundle = Bundle.from_bytes(policies.get_policy(new.policy))
    now = bundle.description
    if bundle.graph and "frame_stack" not in work.stated and now.frame_stack < before.frame_stack:
        stacked = replace(bundle, description=now.replace(frame_stack=before.frame_stack))
        new = new.replace(policy=policies.put_policy(stacked.to_bytes()))
    has_lost_them = before.normalisation and bundle.graph and not now.normalisation
    if has_lost_them and "statistics" not in work.stated:
        new = new.replace(notices=[*new.notices, STATISTICS_DROPPED()])
    if "stochastic" not in work.stated:
        new = new.replace(stochastic=old.stochastic and not now.deterministic_because)
    return new if "wrappers" in work.stated else new.replace(wrappers=old.wrappers)
