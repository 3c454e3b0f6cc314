"""Gives each crash to one mode, and keeps only the rules that fresh cases confirm."""

from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage.boxes import Box, in_any
from policyfuzz_services.jobs.triage.causes import Cause
from policyfuzz_services.jobs.triage.crash_sample import StoredCrashes
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner
from policyfuzz_services.jobs.triage.failures import Failure
from policyfuzz_services.jobs.triage.holdout import FreshCases, Judged, judge
from policyfuzz_services.jobs.triage.models import Trigger
from policyfuzz_services.jobs.triage.rules import Rule, corner_rules, find_rule


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """The crashes of one mode."""

    failure: Failure
    rows: Array
    base: Share
    rate: float
    trigger: Trigger | None = None
    box: Box | None = None
    """The rule, if shrinking found it."""
    shrunk: Cases | None = None
    counts: tuple[int, int] | None = None
    """If the rows are a sample, the estimated numbers of unique and of distinct crashes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Grouping:
    crashes: StoredCrashes
    passes: Array
    """Inputs that the campaign found to pass."""
    base: Judged
    fresh: FreshCases
    episode_runner: EpisodeRunner
    cases: int

    def groups(self, failure: Failure, causes: list[tuple[Cause, Box]]) -> list[Group]:
        """Returns a group for each confirmed cause, and one for the crashes that remain.

        Each cause comes with the box of its rule. Where two overlap, the simpler one counts.
        """
        measured = [cause.region.box for cause, _ in causes]
        taken: list[Box] = []
        confirmed: list[tuple[Cause, Group]] = []
        for cause, box in sorted(causes, key=lambda pair: len(pair[1].conditions)):
            own = cause.region.box.holds(self.base.inputs) & ~in_any(taken, self.base.inputs)
            if group := self._confirmed(failure, box.rule, own, taken, measured):
                confirmed.append((cause, replace(group, box=box, shrunk=cause.cases)))
                taken.append(cause.region.box)

        filed = self.crashes.failures.filed_under(failure)
        labels = np.full(len(filed), len(confirmed))
        for label in reversed(range(len(confirmed))):
            labels[taken[label].holds(self.crashes.cases.inputs)] = label
        for label, (cause, _) in enumerate(confirmed):
            labels[[crash.row for crash in cause.crashes]] = label
        groups = [
            replace(group, rows=np.flatnonzero(filed & (labels == label)))
            for label, (_, group) in enumerate(confirmed)
        ]
        if len(rest := np.flatnonzero(filed & (labels == len(confirmed)))):
            groups.append(self._remainder(failure, rest, taken))
        return [group for group in groups if len(group.rows)]

    def _remainder(self, failure: Failure, rows: Array, taken: list[Box]) -> Group:
        """Crashes that shrinking does not explain may still be more frequent somewhere."""
        manifest, own = self.episode_runner.manifest, ~in_any(taken, self.base.inputs)
        sample = self.crashes.cases[self.crashes.sample(rows)[0]]
        tested = np.vstack([sample.inputs, self.passes[~in_any(taken, self.passes)]])
        weight = 1.0
        if manifest.spec.vary_env_seed:
            # Mutants share a seed, and it may be the seed that makes a whole family crash.
            weight = len(np.unique(sample.env_seeds)) / len(sample)
        hits = np.arange(len(tested)) < len(sample)
        space = manifest.environment.input_space
        for rule in (find_rule(space, tested, hits, weight), *corner_rules(space, tested, hits)):
            if rule and (group := self._confirmed(failure, rule, own, taken, taken)):
                return replace(group, rows=rows)
        base = self._filed(failure, own)
        return Group(failure=failure, rows=rows, base=base, rate=base.rate)

    def _confirmed(
        self, failure: Failure, rule: Rule, own: Array, taken: list[Box], known: list[Box]
    ) -> Group | None:
        """Measures a rule outside the `taken` boxes, against random cases outside the `known`.

        `own` marks the random cases that would belong to the mode.
        """
        space, base = self.episode_runner.manifest.environment.input_space, self.base
        inside = rule.holds(base.inputs, space)
        cases, breadth = self.fresh.within(rule, self.cases)
        more = [cases[: max(0, self.cases - inside.sum())]]
        judged = Judged.concatenate(
            [base[inside], *(judge(part, self.episode_runner) for part in filter(len, more))]
        )
        apart = judged[~in_any(taken, judged.inputs)]
        trigger = Trigger(
            text=str(rule),
            rule=rule,
            covers=Share(count=0, of=0),
            breadth=breadth,
            crashes=judged.crashes,
            same_mode=apart.showing(failure),
            elsewhere=base[~inside & ~in_any(known, base.inputs)].showing(failure),
        )
        if not trigger.is_confirmed(share := self._filed(failure, own)):
            return None
        # The rule's own cases tell more of the rate inside than the random ones do.
        within = apart.failures.filed_under(failure).sum() / judged.crashes.of
        rate = breadth.rate * within + self._filed(failure, own & ~inside).rate
        return Group(failure=failure, rows=np.zeros(0, int), base=share, rate=rate, trigger=trigger)

    def _filed(self, failure: Failure, among: Array) -> Share:
        count = int(np.sum(self.base.failures.filed_under(failure) & among))
        return Share(count=count, of=self.base.crashes.of)
