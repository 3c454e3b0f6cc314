"""A sign-off's plan: its options, each stage's budget, and which stored results still hold.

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
from policyfuzz_services.jobs.envelope.job import min_envelope_tests
from policyfuzz_services.jobs.signoff.models import (
    MAX_DEFAULT_SECONDS,
    PLAN,
    PLANS,
    SignoffOptions,
    SignoffPlan,
    SignoffSpec,
    Spent,
)
from policyfuzz_services.jobs.signoff.notices import SIGNOFF_MOVED, SIGNOFF_OVERRAN
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.rollout.random_cases import refuse_biased_sampling

STAGE_SHARES = {"campaign": 0.25, "triage": 0.25, "envelope": 0.3, "estimate": 0.2}
# A robot's joints are measured after the campaign, at the cost of the later stages.
_JOINTS_SHARE = 0.05
_MIN_TESTS = 200
_DEFAULT_TESTS, _MIN_DEFAULT_SECONDS = 200_000, 30
_REPORT_SHARE_OF_TIME = 0.04
_TOLERATED_OVERRUN = 1.1
# These decide the gate from the evidence, and change none of it.
_GATE_OPTIONS = {"accept", "fail_on"}


def make_plan(work: SignoffSpec, directory: CampaignDirectory, context: JobContext) -> SignoffPlan:
    """Returns the folder's stored plan or a new one, with the options of this run.

    If the options have changed, only the campaign of a stored plan counts as done.
    """
    stored, spec = None, work.spec
    if spec and not directory.exists:
        info = context.backends.simulation.describe(spec.agent_env)
        refuse_biased_sampling(spec.replace(vary_env_seed=not work.fix_env_seed), info.input_space)
    else:
        info, stored = directory.manifest.environment, PLANS.read(directory.path, PLAN)
        if spec and not (stored and stored.spec and _is_same_subject(stored.spec, spec)):
            raise ConflictError(
                f"{directory.path} holds another campaign; choose another --out, or to sign that "
                "one off, name its folder in place of the file."
            )
        if not stored and directory.summary().status != "finished":
            raise SetupError(f"The campaign in {directory.path} has not finished; resume it first.")
    plan = stored or SignoffPlan(spec=spec, fix_env_seed=work.fix_env_seed)
    options = _merge_options(work, plan.options, info)
    if options.model_dump(exclude=_GATE_OPTIONS) != plan.options.model_dump(exclude=_GATE_OPTIONS):
        plan = plan.reset_later_stages()
    least = max(_MIN_TESTS, round(min_envelope_tests(info.input_space) / STAGE_SHARES["envelope"]))
    if options.tests and options.tests < least:
        raise SetupError(
            f"A sign-off of this set-up needs at least {least:,} tests; raise --tests."
        )
    return plan.replace(options=options)


def stage_budget(stage: str, plan: SignoffPlan, campaign: Summary) -> int:
    """Returns the episodes for a stage that is about to begin."""
    if stage == "joints":
        affordable = (plan.options.time or 0) * campaign.tests / campaign.seconds
        return int(_JOINTS_SHARE * (plan.options.tests or affordable))
    options, spent, share = plan.options, plan.total, STAGE_SHARES[stage]
    joints = plan.spent.get("joints", Spent(episodes=0, seconds=0))
    share_of_later = share / (1 - STAGE_SHARES["campaign"])
    share_of_rest = share / sum(list(STAGE_SHARES.values())[list(STAGE_SHARES).index(stage) :])
    if options.tests:
        least = share * options.tests - share_of_later * joints.episodes
        return int(max(share_of_rest * (options.tests - spent.episodes), least))
    assert options.time
    pace = campaign.tests / campaign.seconds
    # The envelope's episodes are most like the estimate's, unless they came from the cache.
    if swept := plan.spent.get("envelope"):
        pace = min(swept.episodes / swept.seconds, 2 * pace)
    usable = (1 - _REPORT_SHARE_OF_TIME) * options.time
    least = max(0, share * usable - share_of_later * joints.seconds)
    episodes = pace * max(share_of_rest * (usable - spent.seconds), least)
    if stage == "estimate":
        # The gate rests on it, so it also keeps its share of the episodes, however slow they are.
        episodes = max(episodes, spent.episodes * share / (1 - share))
    return int(episodes)


def overrun_notices(plan: SignoffPlan) -> Iterator[Notice]:
    """Yields a notice if the stages together have taken more than the budget."""
    tests, seconds, spent = plan.options.tests, plan.options.time, plan.total
    if tests and spent.episodes > tests:
        yield SIGNOFF_OVERRAN(spent=spent.episodes, budget=tests, unit="tests")
    if seconds and spent.seconds > _TOLERATED_OVERRUN * seconds:
        yield SIGNOFF_OVERRAN(spent=spent.seconds, budget=seconds, unit="s")


def setup_changes(plan: SignoffPlan, spec: CampaignSpec | None) -> list[str]:
    """Returns a change if the user has confirmed or withdrawn a guess since the plan was made."""
    if not (spec and plan.spec):
        return []
    before, after = (s.agent.notices if s.agent else [] for s in (plan.spec, spec))
    return [] if before == after else ["what the set-up leaves to guess"]


def move_aside(directory: CampaignDirectory, changed: list[str]) -> Notice:
    """Renames an outdated sign-off's folder to make way for a new one, and returns a notice."""
    path = directory.path.absolute()
    names = (path.with_name(f"{path.name}-earlier-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    refusal = ConflictError(
        f"{directory.path} holds a sign-off since which this has changed: {', '.join(changed)}. "
        "Choose another --out."
    )
    if path.is_symlink() or Path.cwd().is_relative_to(path.resolve()):
        raise refusal
    try:
        directory.rename(kept)
    except OSError as error:
        raise refusal from error
    return SIGNOFF_MOVED(changed=changed, folder=kept.name)


def _merge_options(
    work: SignoffSpec, stored: SignoffOptions, info: EnvironmentInfo
) -> SignoffOptions:
    """Returns the stated options over the stored ones. A waiver has to be stated each time.

    The budget is the first of the stated one, the spec's, the stored one and the default.
    """
    seconds = _DEFAULT_TESTS / info.nominal_rate
    default = SignoffOptions(time=np.clip(seconds, _MIN_DEFAULT_SECONDS, MAX_DEFAULT_SECONDS))
    budgets = (work.options, work.spec, stored, default)
    budget = next(budget for budget in budgets if budget and (budget.tests or budget.time))
    stated = work.options.model_dump(exclude_none=True)
    stated |= {"accept": work.options.accept, "tests": budget.tests, "time": budget.time}
    return stored.replace(**stated)


def _is_same_subject(first: CampaignSpec, second: CampaignSpec) -> bool:
    """Returns whether two specs differ at most in their budgets, resources, waivers and notices."""
    free = dict.fromkeys(["tests", "time", "accept", *Resources.model_fields], True)
    ignored = free | {"agent": {"notices"}, "validator": {"notices"}}
    return first.model_dump(exclude=ignored) == second.model_dump(exclude=ignored)
