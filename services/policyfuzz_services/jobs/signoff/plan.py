"""Settles what a sign-off has to do, and which of the results in its folder still hold.

Splits a sign-off's budget among its stages.

A stage gets its share of what the earlier ones have left, and never less than its share of the
whole. A budget in time is turned into episodes at the pace measured so far.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope.job import least_tests
from policyfuzz_services.jobs.signoff.models import (
    SignoffOptions,
    SignoffPlan,
    SignoffSpec,
    read_plan,
)
from policyfuzz_services.jobs.signoff.notices import SIGNOFF_MOVED, SIGNOFF_OVERRAN
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.rollout.random_cases import refuse_biased_sampling

SHARES = {"campaign": 0.25, "triage": 0.25, "envelope": 0.3, "estimate": 0.2}
_DEFAULT_TESTS, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS = 200_000, 30, 480
_KEPT_FOR_REPORT = 0.04
_OVERRUN = 1.1


def usual_budget(info: EnvironmentInfo) -> SignoffOptions:
    seconds = _DEFAULT_TESTS / info.nominal_rate
    return SignoffOptions(time=np.clip(seconds, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS))


def episodes_for(stage: str, plan: SignoffPlan, campaign: Summary) -> int:
    """Returns the budget of a stage that is about to begin."""
    options, spent = plan.options, plan.total
    share_of_rest = SHARES[stage] / sum(list(SHARES.values())[list(SHARES).index(stage) :])
    if options.tests:
        return int(
            max(share_of_rest * (options.tests - spent.episodes), SHARES[stage] * options.tests)
        )
    assert options.time
    pace = campaign.tests / campaign.seconds
    # The envelope's episodes are most like the estimate's, unless they came from its cache.
    if swept := plan.spent.get("envelope"):
        pace = min(swept.episodes / swept.seconds, 2 * pace)
    usable = (1 - _KEPT_FOR_REPORT) * options.time
    episodes = pace * max(share_of_rest * (usable - spent.seconds), SHARES[stage] * usable)
    if stage == "estimate":
        # The gate rests on it, so it also keeps its share of the episodes, however slow they are.
        episodes = max(episodes, spent.episodes * SHARES[stage] / (1 - SHARES[stage]))
    return int(episodes)


def overrun(plan: SignoffPlan) -> Iterator[Notice]:
    tests, seconds, spent = plan.options.tests, plan.options.time, plan.total
    if tests and spent.episodes > tests:
        yield SIGNOFF_OVERRAN(spent=spent.episodes, budget=tests, unit="tests")
    if seconds and spent.seconds > _OVERRUN * seconds:
        yield SIGNOFF_OVERRAN(spent=spent.seconds, budget=seconds, unit="s")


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
        refuse_biased_sampling(spec.replace(vary_env_seed=not work.fix_env_seed), info.input_space)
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
    directory.acquire_lock().release()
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
