"""Measures a repaired agent beside the original: on held-out cases, and under new campaigns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.spec import CampaignSpec, PolicySpec, ResolvedSpec
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.regress.evidence import (
    mark_distinct_pairs,
    paired_checks,
    worse_checks,
)
from policyfuzz_services.jobs.regress.models import ANY_FAILURE
from policyfuzz_services.jobs.regress.notices import NEW_AGENT_UNJUDGED
from policyfuzz_services.jobs.repair.cases import CaseSplits
from policyfuzz_services.jobs.repair.exploration import half_range
from policyfuzz_services.jobs.repair.models import SIGNIFICANCE, Change, Fuzzed, keeps_return
from policyfuzz_services.jobs.repair.notices import GAIN_ON_FEW_EPISODES
from policyfuzz_services.jobs.repair.observations import actions_along, decisions
from policyfuzz_services.jobs.scores import ScoredCases, Scores, check_names

_SHIFT_EPISODES = 100
_SIZED_BY_BUDGET = ("time", "batch_size", "lag", "initial_size")


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    failures: PairedOutcomes
    returns: Change
    better: bool
    worse_on: list[str]
    notices: list[Notice]


def measure_gain(before: Scores, after: Scores, names: Sequence[str]) -> HeldOut:
    """Compares the original's scores with a repaired agent's. `names` are those of the columns."""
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
    return HeldOut(
        failures=failures,
        returns=returns,
        better=fails_less and is_sound,
        worse_on=worse_on,
        notices=notices,
    )


class Evaluator:
    def __init__(self, splits: CaseSplits, campaigns: LocalCampaigns, fuzz_tests: int) -> None:
        self._splits, self._campaigns, self._fuzz_tests = splits, campaigns, fuzz_tests
        self._before: dict[str, Summary] = {}

    def held_out(self, policy: PolicySpec) -> HeldOut:
        splits = self._splits
        before, after = (
            ScoredCases.of(splits.held_out, results, list(splits.info.requirements)).scores
            for results in (splits.baseline, splits.run(policy, splits.held_out))
        )
        return measure_gain(before, after, check_names(splits.info))

    def action_shift(self, policy: PolicySpec) -> float | None:
        """The mean change of an action as a share of its range, or the share of choices changed."""
        splits = self._splits
        if self._passing is None or policy.wrappers != splits.spec.agent.wrappers:
            return None
        action, (paths, original) = splits.info.spaces.action, self._passing
        own = self._actions(paths, policy)
        if action.kind != "box":
            return float(np.mean(own != original))
        changes = np.abs(own - original).reshape(len(own), -1)
        return float(np.mean(changes / (2 * half_range(action))))

    def fuzz(
        self, like: ResolvedSpec, policy: PolicySpec, progress: Callable[[float], None]
    ) -> Fuzzed:
        """Runs the strategy of `like` under a new seed, on the original and on `policy`."""
        if like.strategy not in self._before:
            self._before[like.strategy] = self._campaign(like, lambda done: progress(done / 2))
        before = self._before[like.strategy]
        after = self._campaign(like.replace(agent=policy), lambda done: progress(0.5 + done / 2))
        changes = {
            name: Change(before=getattr(before, name), after=getattr(after, name))
            for name in ("crashes", "unique_crashes", "distinct_crashes")
        }
        return Fuzzed(tests=self._fuzz_tests, **changes)

    @cached_property
    def _passing(self) -> tuple[Trajectories, Array] | None:
        splits = self._splits
        if not (cases := splits.held_out[splits.baseline.passed][:_SHIFT_EPISODES]):
            return None
        paths = splits.paths(splits.spec.agent, cases)
        return paths, self._actions(paths, splits.spec.agent)

    def _actions(self, paths: Trajectories, policy: PolicySpec) -> Array:
        splits = self._splits
        return actions_along(paths, splits.info.spaces, splits.agent, policy)[decisions(paths)]

    def _campaign(self, like: ResolvedSpec, progress: Callable[[float], None]) -> Summary:
        fresh = {"tests": self._fuzz_tests, "seed": self._splits.fuzzing_seed, "force": True}
        resources = {"keep_megabytes": 0, "workers": None}
        spec = dict(like) | dict.fromkeys(_SIZED_BY_BUDGET) | fresh | resources
        # None would mean the bundled validator.
        spec["validator"] = like.validator or PolicySpec(policy="none")
        started = self._campaigns.submit(CampaignSpec.model_validate(spec))
        for summary in self._campaigns.watch(started.id):
            progress(summary.progress)
        if summary.status != "finished" or summary.errors:
            why = " ".join(summary.remarks) or f"{summary.errors} tests ended in an error."
            raise InfrastructureError(f"The campaign that measures the repair broke. {why}")
        return summary
