"""Gives each crash to one mode, confirms the modes' rules on fresh cases, and picks examples."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import broken_requirement_names
from policyfuzz_services.domain.records import Cases, Needs, Results, Verdict
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage.causes import Cause
from policyfuzz_services.jobs.triage.episodes import (
    CheckedInputs,
    Failure,
    Search,
    StoredCrashes,
    check_cases,
    run_in_lockstep,
    run_search,
)
from policyfuzz_services.jobs.triage.events import EventDescriber
from policyfuzz_services.jobs.triage.models import Example, Trigger
from policyfuzz_services.jobs.triage.rule_search import Box, corner_rules, find_rule, in_any_box
from policyfuzz_services.jobs.triage.rules import Rule, shortened
from policyfuzz_services.jobs.triage.sampling import FreshCases, Variation
from policyfuzz_services.jobs.triage.shrinking import Shrinker
from policyfuzz_services.rollout.evaluator import Evaluator

_CIRCUMSTANCE_DIGITS = 3


@dataclass(frozen=True, kw_only=True, eq=False)
class CrashGroup:
    """The stored crashes of one mode."""

    failure: Failure
    rows: Array
    """The positions of the group's crashes among the stored crashes."""
    base: Share
    """The random cases that end in this mode."""
    rate: float
    """The estimated share of random cases that do."""
    trigger: Trigger | None = None
    box: Box | None = None
    """The rule as a box, if shrinking found it."""
    shrunk: Cases | None = None
    """The cases that some of the crashes were shrunk to."""
    counts: tuple[int, int] | None = None
    """The estimated numbers of unique and of distinct crashes, if `rows` is only a sample."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CrashGrouper:
    """Divides stored crashes among the rules that fresh cases confirm."""

    crashes: StoredCrashes
    passes: Array
    """Inputs that the campaign found to pass."""
    base: CheckedInputs
    """The agent's episodes on random cases."""
    fresh: FreshCases
    evaluator: Evaluator
    cases_per_rule: int
    varies_env_seed: bool
    """Whether the campaign's own tests differ in their environment seeds."""

    def group_crashes(self, failure: Failure, causes: list[tuple[Cause, Box]]) -> list[CrashGroup]:
        """Returns a group for each confirmed cause of a failure, and one for its other crashes.

        Each cause comes with the box of its rule. Where two overlap, the simpler one counts.
        """
        measured = [cause.region.box for cause, _ in causes]
        taken: list[Box] = []
        confirmed: list[tuple[Cause, CrashGroup]] = []
        random_inputs = self.base.inputs
        for cause, box in sorted(causes, key=lambda pair: len(pair[1].conditions)):
            members = cause.region.box.contains(random_inputs) & ~in_any_box(taken, random_inputs)
            if group := self._confirm_rule(failure, box.rule, members, taken, measured):
                confirmed.append((cause, replace(group, box=box, shrunk=cause.shrunk_cases)))
                taken.append(cause.region.box)

        filed = self.crashes.checks.is_filed_under(failure)
        labels = np.full(len(filed), len(confirmed))
        for label in reversed(range(len(confirmed))):
            labels[taken[label].contains(self.crashes.cases.inputs)] = label
        for label, (cause, _) in enumerate(confirmed):
            labels[[crash.row for crash in cause.crashes]] = label
        groups = [
            replace(group, rows=np.flatnonzero(filed & (labels == label)))
            for label, (_, group) in enumerate(confirmed)
        ]
        if len(unexplained := np.flatnonzero(filed & (labels == len(confirmed)))):
            groups.append(self._group_unexplained(failure, unexplained, taken))
        return [group for group in groups if len(group.rows)]

    def _group_unexplained(self, failure: Failure, rows: Array, taken: list[Box]) -> CrashGroup:
        """Returns the group of the crashes that shrinking did not explain.

        The group has a rule if the stored tests suggest one and fresh cases confirm it.
        """
        members = ~in_any_box(taken, self.base.inputs)
        sample = self.crashes.cases[self.crashes.sample(rows)[0]]
        tested = np.vstack([sample.inputs, self.passes[~in_any_box(taken, self.passes)]])
        weight = 1.0
        if self.varies_env_seed:
            # Mutants share a seed, and it may be the seed that makes a whole family crash.
            weight = len(np.unique(sample.env_seeds)) / len(sample)
        hits = np.arange(len(tested)) < len(sample)
        space = self.evaluator.info.input_space
        for rule in (find_rule(space, tested, hits, weight), *corner_rules(space, tested, hits)):
            if rule and (group := self._confirm_rule(failure, rule, members, taken, taken)):
                return replace(group, rows=rows)
        base = self._base_share(failure, members)
        return CrashGroup(failure=failure, rows=rows, base=base, rate=base.rate)

    def _confirm_rule(
        self, failure: Failure, rule: Rule, members: Array, taken: list[Box], known: list[Box]
    ) -> CrashGroup | None:
        """Tests a rule on fresh cases, and returns its group without rows; None if it fails.

        The rule is measured outside the `taken` boxes, against random cases outside the `known`.
        `members` is a mask of the random cases that would belong to the mode.
        """
        base = self.base
        inside = rule.holds(base.inputs, self.evaluator.info.input_space)
        cases, breadth = self.fresh.draw_under_rule(rule, self.cases_per_rule)
        under_rule = base[inside]
        if len(more := cases[: max(0, self.cases_per_rule - inside.sum())]):
            checked = CheckedInputs(inputs=more.inputs, checks=check_cases(self.evaluator, more))
            under_rule = CheckedInputs.concatenate([under_rule, checked])
        untaken = under_rule[~in_any_box(taken, under_rule.inputs)]
        trigger = Trigger(
            text=str(rule),
            rule=rule,
            covers=Share(count=0, of=0),
            breadth=breadth,
            crashes=under_rule.crash_share,
            same_mode=untaken.failure_share(failure),
            elsewhere=base[~inside & ~in_any_box(known, base.inputs)].failure_share(failure),
        )
        if not trigger.is_confirmed(share := self._base_share(failure, members)):
            return None
        # The rule's own cases tell more of the rate inside than the random ones do.
        rate_inside = untaken.checks.is_filed_under(failure).sum() / under_rule.crash_share.of
        rate = breadth.rate * rate_inside + self._base_share(failure, members & ~inside).rate
        no_rows = np.zeros(0, int)
        return CrashGroup(failure=failure, rows=no_rows, base=share, rate=rate, trigger=trigger)

    def _base_share(self, failure: Failure, among: Array) -> Share:
        """Returns the share of random cases that are in `among` and count under this failure.

        A crash with several failures counts under the first in declared order.
        """
        count = int(np.sum(self.base.checks.is_filed_under(failure) & among))
        return Share(count=count, of=self.base.crash_share.of)


@dataclass(frozen=True, eq=False)
class ExampleFinder:
    """Finds the mildest example of each mode."""

    crashes: StoredCrashes
    variation: Variation
    evaluator: Evaluator

    def mildest_examples(
        self, groups: list[CrashGroup], budget: int
    ) -> list[tuple[Example, Results]]:
        """Shrinks a crash of each group with at most `budget` episodes, and runs it once more."""
        searches = run_in_lockstep(self._shrink_example(group, groups, budget) for group in groups)
        cases = run_search(searches, functools.partial(check_cases, self.evaluator))
        return [self._run_example(c, group.failure) for c, group in zip(cases, groups, strict=True)]

    def _shrink_example(
        self, group: CrashGroup, groups: list[CrashGroup], budget: int
    ) -> Search[Cases]:
        """Returns the group's crash that is nearest to nominal, shrunk, with its row as id."""
        variation = self.variation
        rivals = [
            other for other in groups if other is not group and other.failure == group.failure
        ]
        other_boxes = [rival.box for rival in rivals if rival.box]

        def misfit(inputs: Array) -> Array:
            """Returns 2 for an input outside the mode's rule, plus 1 if it is under another."""
            outside = ~group.trigger.rule.holds(inputs, variation.space) if group.trigger else False
            return np.asarray(2 * outside + in_any_box(other_boxes, inputs))

        cases = replace(self.crashes.cases[group.rows], ids=group.rows)
        if group.shrunk:
            cases = Cases.concatenate([cases, group.shrunk])
        offsets = np.abs(np.nan_to_num(cases.inputs - variation.nominal)) / variation.scale
        offsets = np.where(variation.categorical, offsets > 0, offsets)
        misfits = misfit(cases.inputs)
        best = np.lexsort((offsets.sum(axis=1), (offsets > 0).sum(axis=1), misfits))[0]
        case, target = cases[best : best + 1], variation.nominal
        if group.box and group.box.contains(case.inputs)[0]:
            # The rule may hold by other events than those that it numbers.
            is_present = ~variation.columns.idle(case.inputs[0])
            target = np.where(is_present, group.box.clip(target), target)
        shrinker = Shrinker(
            variation.space,
            case,
            target,
            group.failure,
            budget,
            allowed=lambda inputs: misfit(inputs) <= misfits[best],
        )
        yield from shrinker.reset_coordinates()
        if not group.box:
            yield from shrinker.renumber_events()
        yield from shrinker.slide_coordinates(shrinker.off_nominal)
        return replace(case, inputs=shrinker.best[None])

    def _run_example(self, case: Cases, failure: Failure) -> tuple[Example, Results]:
        """Runs a shrunk case, and returns its description and its episode."""
        info, variation = self.evaluator.info, self.variation
        stored, point = self.crashes.cases[case.ids], case.inputs[0]
        needs = Needs(trajectories="crashes")
        results = self.evaluator.run(
            Cases.of(case.inputs, case.env_seeds), needs=needs, validate=True
        )
        off_nominal = np.flatnonzero(variation.sides(point))
        events, needs_each_event = self._describe_events(case, failure)
        example = Example(
            test=stored.ids[0],
            input=point.tolist(),
            env_seed=case.env_seeds[0],
            text=info.show_case(case, 0),
            brief=self._brief_text(point),
            events=events,
            needs_each_event=needs_each_event,
            off_nominal_before=int(np.count_nonzero(variation.sides(stored.inputs[0]))),
            off_nominal=[variation.space.coordinates[column].name for column in off_nominal],
            verdict=Verdict(results.verdicts[0]).name.lower(),
            steps=results.steps[0],
            trajectory_hash=f"{results.trajectory_hashes[0]:016x}",
            broken=broken_requirement_names(info.requirements, results.extras, 1)[0],
        )
        return example, results

    def _describe_events(self, case: Cases, failure: Failure) -> tuple[str, bool]:
        """Returns the events of a case's sequences in words, and whether it needs each of them."""
        columns, point = self.variation.columns, case.inputs[0]
        if not columns.in_sequence.any():
            return "", False
        env, info = self.evaluator.manifest.spec.env, self.evaluator.info
        describer = EventDescriber(env, info.step_seconds, columns)
        fewer = [columns.without(point, event.name) for event in describer.present_events(point)]
        if not fewer:
            return "", False
        checks = check_cases(self.evaluator, Cases.of(np.array(fewer), int(case.env_seeds[0])))
        return describer.describe(point), not checks.has_failure(failure).any()

    def _brief_text(self, point: Array) -> str:
        """Returns an input in words: the coordinates off nominal, and then the circumstances."""
        variation, coordinates = self.variation, self.variation.space.coordinates
        changes = [
            f"{coordinates[column].name}={coordinates[column].show(point[column])}"
            for column in np.flatnonzero(variation.sides(point))
        ]
        changes = shortened(changes, "changes")
        if variation.space.mutable.any() and not changes:
            changes = ["the nominal input"]
        circumstances = [
            f"{coordinates[i].name}={coordinates[i].show(point[i], _CIRCUMSTANCE_DIGITS)}"
            for i in np.flatnonzero(variation.circumstances & ~variation.columns.idle(point))
        ]
        return ", with ".join(filter(None, [", ".join(changes), ", ".join(circumstances)]))
