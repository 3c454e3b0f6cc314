"""Measures a repaired agent beside the original: on held-out cases, and under new campaigns."""

import shutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.spec import CampaignSpec, PolicySpec, ResolvedSpec, Resources
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.regress.evidence import (
    mark_distinct_pairs,
    paired_checks,
    worse_checks,
)
from policyfuzz_services.jobs.regress.models import ANY_FAILURE
from policyfuzz_services.jobs.regress.notices import NEW_AGENT_UNJUDGED
from policyfuzz_services.jobs.repair.cases import CaseSplits
from policyfuzz_services.jobs.repair.exploration import actions_along, decision_rows, half_range
from policyfuzz_services.jobs.repair.models import SIGNIFICANCE, Change, Fuzzed, keeps_return
from policyfuzz_services.jobs.repair.notices import GAIN_ON_FEW_EPISODES
from policyfuzz_services.jobs.scores import ScoredCases, Scores, check_names
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import content_digest

_SHIFT_EPISODES = 100
_SIZED_BY_BUDGET = ("time", "batch_size", "lag", "initial_size")


class HeldOutComparison(NamedTuple):
    """How a repaired agent compares with the original on the held-out cases."""

    failures: PairedOutcomes
    returns: Change
    better: bool
    worse_on: list[str]
    """The checks on which it fails significantly more often."""
    notices: list[Notice]


def compare_scores(before: Scores, after: Scores, names: Sequence[str]) -> HeldOutComparison:
    """Compares the original's scores with a repaired agent's.

    `names` lists the crash rule, and then each requirement.
    """
    both, notices = before.complete & after.complete, []
    if unjudged := int(np.sum(before.complete & ~after.complete)):
        notices.append(NEW_AGENT_UNJUDGED(cases=unjudged))
    if not both.any():
        raise SetupError("No held-out episode of the repaired agent could be judged.")
    before, after = before[both], after[both]
    paired, is_first = paired_checks(before, after, names), mark_distinct_pairs(before, after)
    failures, worse_on = paired[ANY_FAILURE], worse_checks(paired, SIGNIFICANCE)
    returns = Change(before=before.returns.mean(), after=after.returns.mean())
    fails_less = failures.p_better < SIGNIFICANCE
    counted_once = PairedOutcomes.of(before.failed[is_first], after.failed[is_first])
    if fails_less and counted_once.p_better >= SIGNIFICANCE:
        notices.append(GAIN_ON_FEW_EPISODES(cases=failures.cases, episodes=counted_once.cases))
    is_sound = not (worse_on or notices) and keeps_return(returns.before, returns.after)
    return HeldOutComparison(failures, returns, fails_less and is_sound, worse_on, notices)


class Assessor:
    """Compares policies with the original agent.

    Args:
        fuzz_tests: The budget of each new campaign.
        folder: Where those campaigns are kept, so that a later attempt resumes them.
    """

    def __init__(
        self, splits: CaseSplits, context: JobContext, fuzz_tests: int, folder: Path
    ) -> None:
        self._splits, self._context, self._fuzz_tests = splits, context, fuzz_tests
        self._folder = folder.resolve()

    def compare_on_held_out(self, policy: PolicySpec) -> HeldOutComparison:
        """Runs a policy on the held-out cases, and compares it with the original there."""
        splits = self._splits
        before, after = (
            ScoredCases.of(splits.held_out, results, list(splits.info.requirements)).scores
            for results in (splits.baseline, splits.run(policy, splits.held_out))
        )
        return compare_scores(before, after, check_names(splits.info))

    def action_shift(self, policy: PolicySpec) -> float | None:
        """Returns how far a policy's actions lie from the original's in its passing episodes.

        That is the mean change as a share of the range, or the share of discrete choices changed.
        It is None if no episode passed, or if the policy has other wrappers.
        """
        if self._passing_episodes is None or policy.wrappers != self._splits.spec.agent.wrappers:
            return None
        trajectories, original = self._passing_episodes
        space, actions = self._splits.info.spaces.action, self._actions_in(trajectories, policy)
        if space.kind != "box":
            return float(np.mean(actions != original))
        changes = np.abs(actions - original).reshape(len(actions), -1)
        return float(np.mean(changes / (2 * half_range(space))))

    def compare_by_fuzzing(self, like: ResolvedSpec, policy: PolicySpec, stage: str) -> Fuzzed:
        """Runs the strategy of `like` under a new seed, on the original and on `policy`."""
        progress = partial(self._context.progress, stage)
        before = self._run_campaign(like, lambda share: progress(share / 2))
        after = self._run_campaign(
            like.replace(agent=policy), lambda share: progress((1 + share) / 2)
        )
        changes = {
            name: Change(before=getattr(before, name), after=getattr(after, name))
            for name in ("crashes", "unique_crashes", "distinct_crashes")
        }
        return Fuzzed(tests=self._fuzz_tests, **changes)

    @cached_property
    def _campaigns(self) -> LocalCampaigns:
        """The service that runs the new campaigns."""
        return self._context.campaigns(self._folder)

    @cached_property
    def _passing_episodes(self) -> tuple[Trajectories, Array] | None:
        """Some held-out episodes that the original passes, and its actions in them."""
        splits = self._splits
        if not (cases := splits.held_out[splits.baseline.passed][:_SHIFT_EPISODES]):
            return None
        trajectories = splits.record(splits.spec.agent, cases)
        return trajectories, self._actions_in(trajectories, splits.spec.agent)

    def _actions_in(self, trajectories: Trajectories, policy: PolicySpec) -> Array:
        """Returns the action that a policy would take at each decision of recorded episodes."""
        actions = actions_along(trajectories, self._splits.info.spaces, self._splits.agent, policy)
        return actions[decision_rows(trajectories)]

    def _run_campaign(self, like: ResolvedSpec, progress: Callable[[float], None]) -> Summary:
        """Returns the summary of a new campaign like another; runs or resumes it if need be."""
        seed = int(stream_rng(self._splits.seed, RandomStream.REPAIR_FUZZING).integers(2**31))
        budget = {"tests": self._fuzz_tests, "seed": seed, "force": True}
        resources = {"keep_megabytes": 0, "workers": None}
        fields = dict(like) | dict.fromkeys(_SIZED_BY_BUDGET) | budget | resources
        # None would mean the bundled validator.
        fields["validator"] = like.validator or PolicySpec(policy="none")
        spec = CampaignSpec.model_validate(fields)
        name = content_digest(spec.model_dump_json().encode())
        if CampaignDirectory(self._folder / name).exists:
            self._campaigns.resume(name, Resources())
        else:
            self._campaigns.submit(spec, name)
        for summary in self._campaigns.watch(name):
            progress(summary.progress)
        if summary.status != "finished" or summary.errors:
            if summary.errors:
                # The next attempt would only find the same errors stored.
                shutil.rmtree(self._folder / name, ignore_errors=True)
            cause = " ".join(summary.remarks) or f"{summary.errors} tests ended in an error."
            raise InfrastructureError(f"The campaign that measures the repair broke. {cause}")
        return summary
