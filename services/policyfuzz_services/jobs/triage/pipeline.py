"""Groups the crashes into modes by cause, then describes each, with an example and a picture."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.notices.notice import Notice, deduplicate_notices
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage import crash_sample, shrinking
from policyfuzz_services.jobs.triage import report as triage_text
from policyfuzz_services.jobs.triage.causes import MOST_CAUSES, CauseSearch
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner
from policyfuzz_services.jobs.triage.examples import Examples
from policyfuzz_services.jobs.triage.failures import Checks
from policyfuzz_services.jobs.triage.features import EndingFeatures
from policyfuzz_services.jobs.triage.holdout import FreshCases, judge
from policyfuzz_services.jobs.triage.models import DEFAULT_RERUNS, Mode, Triage, TriageOptions
from policyfuzz_services.jobs.triage.modes import Group, Grouping
from policyfuzz_services.jobs.triage.notices import (
    CAUSE_BUDGET_SPENT,
    CAUSE_LIMIT_REACHED,
    CAUSES_UNCONFIRMED,
    EXAMPLE_NOT_REPEATED,
    REPEATED_CASES,
    TRIAGE_ERRORS,
)
from policyfuzz_services.jobs.triage.pictures import Pictures
from policyfuzz_services.jobs.triage.probing import finish, together
from policyfuzz_services.jobs.triage.variation import Variation
from policyfuzz_services.metrics.analysis.falls import crash_is_fall
from policyfuzz_services.metrics.store.directory import (
    IS_PASS,
    CampaignDirectory,
    sample_cases,
    sample_rows,
)
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.observation_names import observation_names
from policyfuzz_services.rollout.pipeline import default_action_noise

_MOST_PASSES = 50_000
_VARIED_CASES = 4_096
# In multiples of the option `cases`.
_SEARCH_EPISODES, _PATIENCE = 30, 2


class _BudgetSpentError(Exception):
    pass


# These matrices are small: more threads only wait for each other, and may change the rounding.
@threadpool_limits.wrap(limits=1)  # type: ignore[untyped-decorator]
def diagnose(
    directory: CampaignDirectory,
    tests: int,
    episode_runner: EpisodeRunner,
    options: TriageOptions,
    context: JobContext,
) -> tuple[Triage, dict[str, bytes]]:
    """For a campaign with crashes. Returns the triage, and its pictures by name."""
    diagnosis = _Diagnosis(directory, tests, episode_runner, options, context)
    groups = diagnosis.groups()
    modes = sorted(diagnosis.modes(groups), key=_worth, reverse=True)
    notices = [*diagnosis.notices, *diagnosis.pictures.notices]
    if errors := episode_runner.errors:
        notices.append(TRIAGE_ERRORS(errors=len(errors), first=errors[0]))
    shared = diagnosis.crashes.failures.shared
    triage = Triage(
        tests=tests,
        unique_crashes=np.sum(~shared),
        shared_crashes=shared.sum(),
        unexplained=diagnosis.unexplained(groups),
        shrunk=diagnosis.search.shrunk.sum(),
        noise=diagnosis.noise,
        grouped=sum(len(group.rows) for group in groups if not group.failure.shared),
        base=diagnosis.base.crashes,
        nominal=diagnosis.space.show(diagnosis.nominal) if diagnosis.space.mutable.any() else "",
        episodes=episode_runner.episodes,
        errors=len(episode_runner.errors),
        notices=deduplicate_notices(notices),
        modes=[
            mode.replace(number=number, sentence=triage_text.sentence(mode))
            for number, mode in enumerate(modes, 1)
        ],
    )
    return triage, diagnosis.pictures.by_name


def _worth(mode: Mode) -> tuple[float, ...]:
    harm = mode.rate * mode.sturdiness.rate
    return not mode.shared, bool(mode.trigger), harm, mode.rate, mode.distinct_crashes


class _Diagnosis:
    def __init__(
        self,
        directory: CampaignDirectory,
        tests: int,
        episode_runner: EpisodeRunner,
        options: TriageOptions,
        context: JobContext,
    ) -> None:
        info = directory.manifest.environment
        self.space = info.input_space
        self.notices: list[Notice] = []
        self.pictures = Pictures(episode_runner)
        self.noise = options.noise or default_action_noise(info.spaces.action)
        self._directory, self._episode_runner, self._context = directory, episode_runner, context
        self._reruns = options.reruns or DEFAULT_RERUNS
        self._cases = options.cases or affordable_episodes(info, 10, 10, 2_000)
        self._search_tests = options.search_tests or _SEARCH_EPISODES * self._cases
        self._fresh = FreshCases(episode_runner, options.seed)
        self.notices += self._fresh.notices

        context.progress("reading the crashes")
        self.crashes = crash_sample.read_crashes(directory, tests)
        self._ordinary = self._fresh.ordinary(self._portion(5, 5, 200))
        if not len(self._ordinary):
            raise self._nothing_to_compare("No random case ran to its end")
        fitting = limits.BATCH_BYTES // (8 * self.space.dim)
        self._passes = sample_cases(directory, IS_PASS, min(_MOST_PASSES, fitting)).inputs
        random = self._fresh.draw(2 * self._cases)
        different = len(np.unique(random.hashes()))
        if 2 * different < len(random):
            self.notices.append(REPEATED_CASES(cases=len(random), different=different))
        crashing = self.crashes.cases.inputs
        self.nominal = shrinking.nominal_input(self.space, random.inputs, crashing, self._passes)
        for column, value in shrinking.stated_nominal(self.space, options.nominal).items():
            self.nominal[column] = value
        with context.counting("measuring the base rate", len(random)):
            self.base = judge(random, episode_runner, context.on_random_cases)
        varied = self._fresh.draw(min(_VARIED_CASES, fitting))
        self._variation = Variation(
            self.space, self.nominal, varied, crashing, self._passes, self._fresh.rng
        )
        self.search = CauseSearch(self.crashes, self._variation, self.base, _PATIENCE * self._cases)

    def groups(self) -> list[Group]:
        is_bare_seed = not np.any((self.space.low != self.space.high) & ~self._variation.seeds)
        if not is_bare_seed:
            self._find_causes()
        causes = self.search.causes
        tightening = together(cause.region.tightened() for cause in causes)
        candidates = list(
            zip(causes, finish(tightening, self._episode_runner.failures), strict=True)
        )
        grouping = Grouping(
            crashes=self.crashes,
            passes=self._passes,
            base=self.base,
            fresh=self._fresh,
            episode_runner=self._episode_runner,
            cases=self._cases,
        )
        groups, kinds = [], self.crashes.failures.filed()
        episodes = self._cases * (len(causes) + len(kinds))
        with self._context.counting("confirming the rules on fresh cases", episodes):
            for failure in kinds:
                own = [pair for pair in candidates if pair[0].region.failure == failure]
                groups += grouping.groups(failure, own)
        if doubted := len(causes) - sum(group.box is not None for group in groups):
            self.notices.append(CAUSES_UNCONFIRMED(causes=doubted))
        return [part for own in groups for part in self._by_ending(own)] if is_bare_seed else groups

    def unexplained(self, groups: list[Group]) -> Share:
        explained = np.zeros(len(self.crashes), dtype=bool)
        for group in groups:
            if group.trigger:
                holds = group.trigger.rule.holds(self.crashes.cases.inputs, self.space)
                explained |= holds & self.crashes.failures.filed_under(group.failure)
        return Share(count=np.sum(~explained), of=len(explained))

    def modes(self, groups: list[Group]) -> list[Mode]:
        self._context.progress("shrinking the examples")
        manifest = self._episode_runner.manifest
        most = min(self._portion(5, 10, 200), self._most_endings // len(groups) + 1)
        samples = [self.crashes.sample(group.rows, most)[0] for group in groups]
        known, endings = self._endings(np.concatenate(samples))
        labels = np.repeat(np.arange(len(groups)), list(map(len, samples)))[known]
        names = observation_names(self._episode_runner.env, manifest.environment)
        examples = Examples(self.crashes, self._variation, self._episode_runner)
        mildest, modes = examples.mildest(groups, self._portion(4, 8, 300)), []
        for label, (group, (example, results)) in enumerate(zip(groups, mildest, strict=True)):
            self._context.progress(
                f"examining {format_count(len(groups), 'mode')}", label / len(groups)
            )
            if not results.crashed[0]:
                self.notices.append(EXAMPLE_NOT_REPEATED(test=example.test))
            own, members = labels == label, self.crashes[group.rows]
            traits = endings.traits(own) if own.any() else []
            traits = [trait.replace(name=names[trait.index]) for trait in traits]
            unique, distinct = group.counts or (len(members), members.distinct.sum())
            if trigger := group.trigger:
                covered = trigger.rule.holds(members.cases.inputs, self.space).sum()
                trigger = trigger.replace(covers=Share(count=covered, of=len(members)))
            requirement = group.failure.requirement(manifest.environment)
            mode = Mode(
                number=0,
                requirement=requirement,
                falls=not requirement and crash_is_fall(manifest.spec.env),
                shared=group.failure.shared,
                unique_crashes=unique,
                distinct_crashes=distinct,
                steps=int(np.median(members.steps)),
                traits=traits,
                trigger=trigger,
                base=group.base,
                rate=group.rate,
                sturdiness=self._sturdiness(members),
                example=example,
                picture=self.pictures.picture(example, results, endings.windows, own, traits),
                plot=self.pictures.signals(example) if results.crashed[0] else "",
                tests=self.crashes.cases.ids[self.crashes.sample(group.rows)[0]].tolist(),
            )
            modes.append(mode)
        return modes

    def _find_causes(self) -> None:
        runner, budget = self._episode_runner, self._search_tests
        start = runner.episodes

        def test(cases: Cases) -> Checks:
            if (spent := runner.episodes - start) >= budget:
                raise _BudgetSpentError
            self._context.progress("shrinking crashes to their causes", spent / budget)
            return runner.failures(cases)

        try:
            finish(self.search.run(lambda: runner.episodes), test)
        except _BudgetSpentError:
            self.notices.append(CAUSE_BUDGET_SPENT(episodes=budget))
        if self.search.is_capped:
            self.notices.append(CAUSE_LIMIT_REACHED(limit=MOST_CAUSES))

    def _by_ending(self, group: Group) -> list[Group]:
        """With only a seed as input, nothing but their endings tells crashes apart."""
        rows, weights = self.crashes.sample(group.rows, self._most_endings)
        known, endings = self._endings(rows)
        rows, weights, labels = rows[known], weights[known], endings.split()
        distinct = np.isin(rows, group.rows[self.crashes[group.rows].distinct])
        parts = []
        for own in (labels == label for label in np.unique(labels)):
            share = weights[own].sum() / weights.sum()
            base = group.base.replace(count=round(share * group.base.count))
            counts = round(weights[own].sum()), round(weights[own & distinct].sum())
            rate = share * group.rate
            parts.append(replace(group, rows=rows[own], base=base, rate=rate, counts=counts))
        return parts

    def _endings(self, rows: Array) -> tuple[Array, EndingFeatures]:
        """Also returns marks on the rows whose endings are known."""
        crashes = self.crashes[rows]
        known, windows = crash_sample.read_endings(self._directory, crashes, self._episode_runner)
        if not known.any():
            raise self._nothing_to_compare("No crash recurs")
        return known, EndingFeatures(windows, self._ordinary)

    def _sturdiness(self, members: crash_sample.StoredCrashes) -> Share:
        # Repeats of one trajectory would say the same again.
        cases = members.cases[members.distinct]
        cases = cases[sample_rows(cases.ids, self._portion(25, 2, 50))]
        reruns = [
            self._episode_runner.run(cases, action_noise=self.noise, rerun=n + 1)
            for n in range(self._reruns)
        ]
        return Share(
            count=sum(results.crashed.sum() for results in reruns),
            of=sum(results.complete.sum() for results in reruns),
        )

    @property
    def _most_endings(self) -> int:
        return crash_sample.most_endings(self._directory.manifest.environment)

    def _portion(self, divisor: int, least: int, most: int) -> int:
        return int(np.clip(self._cases // divisor, least, most))

    def _nothing_to_compare(self, cause: str) -> EpisodeError:
        errors = self._episode_runner.errors
        advice = errors[0] if errors else "Has the environment changed?"
        return EpisodeError(f"{cause}, so there is nothing to compare. {advice}")
