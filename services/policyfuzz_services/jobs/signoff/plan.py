"""Settles what a sign-off has to do, and which of the results in its folder still hold."""

import itertools
from pathlib import Path

from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.jobs.signoff import SignoffOptions, SignoffPlan, SignoffSpec
from policyfuzz_services.domain.notices.campaigns import SIGNOFF_MOVED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope.job import least_tests
from policyfuzz_services.jobs.signoff.budget import SHARES, usual_budget
from policyfuzz_services.metrics.store.creation import acquire_lock
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import read_plan
from policyfuzz_services.rollout.random_cases import refuse_skewed

_LEAST_TESTS = 200
# These decide the gate from the evidence, and change none of it.
_OF_GATE = {"accept", "fail_on"}


def planned(work: SignoffSpec, directory: CampaignDirectory, context: JobContext) -> SignoffPlan:
    """Returns the stored plan if it is the same; with other options, only the campaign is kept."""
    stored, spec = None, work.spec
    if spec and not directory.manifest_file.exists():
        info = context.backends.simulation.describe(
            spec.env.seen_by(spec.agent) if spec.agent else spec.env
        )
        refuse_skewed(spec.replace(vary_env_seed=not work.fix_env_seed), info.input_space)
    else:
        info, stored = directory.manifest.environment, read_plan(directory.path)
        if spec and not (stored and stored.spec and _is_same_subject(stored.spec, spec)):
            raise ConflictError(
                f"{directory.path} holds another campaign; choose another --out, or to sign that "
                "one off, name its folder in place of the file."
            )
        if not stored and directory.summary().status != "finished":
            raise SetupError(f"The campaign in {directory.path} has not finished; resume it first.")
    plan = stored or SignoffPlan(spec=spec, fix_env_seed=work.fix_env_seed)
    options = _options(work, plan.options, usual_budget(info))
    if options.model_dump(exclude=_OF_GATE) != plan.options.model_dump(exclude=_OF_GATE):
        plan = plan.only_campaign()
    least = max(_LEAST_TESTS, round(least_tests(info.input_space) / SHARES["envelope"]))
    if options.tests and options.tests < least:
        raise SetupError(
            f"A sign-off of this set-up needs at least {least:,} tests; raise --tests."
        )
    return plan.replace(options=options)


def setup_changes(plan: SignoffPlan, spec: CampaignSpec | None) -> list[str]:
    """Returns a change if the user has confirmed or withdrawn a guess since the plan was made."""
    if not (spec and plan.spec):
        return []
    before, now = (own.agent.notices if own.agent else [] for own in (plan.spec, spec))
    return [] if before == now else ["what the set-up leaves to guess"]


def move_aside(directory: CampaignDirectory, changed: list[str]) -> Notice:
    """Renames the folder of a stale sign-off, so that a new one can have its name."""
    path = directory.path.absolute()
    names = (path.with_name(f"{path.name}-earlier-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    refusal = ConflictError(
        f"{directory.path} holds a sign-off since which this has changed: {', '.join(changed)}. "
        "Choose another --out."
    )
    if path.is_symlink() or Path.cwd().is_relative_to(path.resolve()):
        raise refusal
    # Refuses a folder in which a campaign is running.
    acquire_lock(directory).release()
    try:
        path.rename(kept)
    except OSError as error:
        raise refusal from error
    return SIGNOFF_MOVED(changed=changed, folder=kept.name)


def _options(work: SignoffSpec, stored: SignoffOptions, usual: SignoffOptions) -> SignoffOptions:
    """Returns the stated options over the stored ones. A waiver has to be stated each time."""
    stated = work.options.model_dump(exclude_none=True) | {"accept": work.options.accept}
    for budget in (work.options, work.spec, stored, usual):
        if budget and (budget.tests or budget.time):
            stated |= {"tests": budget.tests, "time": budget.time}
            break
    return stored.replace(**stated)


def _is_same_subject(first: CampaignSpec, second: CampaignSpec) -> bool:
    free = dict.fromkeys(["tests", "time", "accept", *Resources.model_fields], True)
    ignored = free | {"agent": {"notices"}, "validator": {"notices"}}
    return first.model_dump(exclude=ignored) == second.model_dump(exclude=ignored)
