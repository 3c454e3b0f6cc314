"""The stages of a triage: find the causes, group the crashes by them, and describe each mode."""

import functools
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError
from policyfuzz_services.domain.failures import FALL
from policyfuzz_services.domain.notices.notice import deduplicate_notices
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.triage import models, notices
from policyfuzz_services.jobs.triage.causes import MOST_CAUSES, CauseSearch
from policyfuzz_services.jobs.triage.endings import Endings
from policyfuzz_services.jobs.triage.episodes import (
    CheckedInputs,
    Checks,
    StoredCrashes,
    check_cases,
    most_endings,
    read_crashes,
    read_endings,
    run_in_lockstep,
    run_search,
)
from policyfuzz_services.jobs.triage.models import Mode, Triage, TriageOptions
from policyfuzz_services.jobs.triage.modes import CrashGroup, CrashGrouper, ExampleFinder
from policyfuzz_services.jobs.triage.plots import ModePictures
from policyfuzz_services.jobs.triage.report import mode_sentence
from policyfuzz_services.jobs.triage.sampling import FreshCases, Variation
from policyfuzz_services.jobs.triage.shrinking import nominal_input, parse_nominal_option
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
from policyfuzz_services.rollout.random_cases import held_out_notices

_MOST_PASSES = 50_000
_VARIED_CASES = 4_096
# In multiples of the option `cases`.
_PATIENCE = 2


class _BudgetSpentError(Exception):
    """Ends the search for causes from within a request for episodes."""


class Diagnosis:
    """The triage of a campaign's first `tests`, which must hold a crash.

    Making it reads the crashes and measures the base rate, and `run` does the rest.
    """

    def __init__(
        self, directory: CampaignDirectory, tests: int, options: TriageOptions, context: JobContext
    ) -> None:
        """Reads the crashes, and runs random cases for ordinary states and the base rate."""
        evaluator = context.campaign_evaluator(directory, seed=options.seed, keep_errors=True)
        info = evaluator.info
        self._space = info.input_space
        self._notices = held_out_notices(evaluator.manifest.spec, self._space)
        self._pictures = ModePictures(evaluator, directory.path)
        self._noise = options.noise or default_action_noise(info.spaces.action)
        self._directory, self._evaluator, self._context = directory, evaluator, context
        self._tests, self._reruns = tests, options.reruns or models.DEFAULT_RERUNS
        self._cases = options.cases or affordable_episodes(info, 10, 10, 2_000)
        self._search_tests = options.search_tests or models.SEARCH_TESTS_PER_CASE * self._cases
        self._fresh = FreshCases(evaluator, options.seed)

        context.progress("reading the crashes")
        self._crashes = read_crashes(directory, tests)
        self._ordinary = self._fresh.ordinary_states(self._fraction_of_cases(5, 5, 200))
        if not len(self._ordinary):
            raise self._nothing_to_compare_error("No random case ran to its end")
        fitting = limits.BATCH_BYTES // (8 * self._space.dim)
        self._passes = sample_cases(directory, IS_PASS, min(_MOST_PASSES, fitting)).inputs
        random = self._fresh.draw(2 * self._cases)
        crashing = self._crashes.cases.inputs
        self._nominal = nominal_input(self._space, random.inputs, crashing, self._passes)
        for column, value in parse_nominal_option(self._space, options.nominal).items():
            self._nominal[column] = value
        self._base = self._measure_base_rate(random)
        varied = self._fresh.draw(min(_VARIED_CASES, fitting))
        self._variation = Variation(
            self._space, self._nominal, varied, crashing, self._passes, self._fresh.rng
        )
        patience = _PATIENCE * self._cases
        self._search = CauseSearch(self._crashes, self._variation, self._base, patience)

    def run(self) -> Triage:
        """Finds the modes, stores their pictures, and returns the triage."""
        groups = self._group_crashes()
        modes = sorted(self._describe_modes(groups), key=_priority, reverse=True)
        self._notices += self._pictures.notices
        if errors := self._evaluator.errors:
            self._notices.append(notices.TRIAGE_ERRORS(errors=len(errors), first=errors[0]))
        shared = self._crashes.checks.shared
        if shared.any():
            self._notices.append(notices.SHARED_CRASHES(crashes=int(shared.sum())))
        return Triage(
            tests=self._tests,
            unique_crashes=np.sum(~shared),
            shared_crashes=shared.sum(),
            unexplained=self._unexplained_share(groups),
            shrunk=self._search.shrunk.sum(),
            noise=self._noise,
            grouped=sum(len(group.rows) for group in groups if not group.failure.shared),
            base=self._base.crash_share,
            nominal=self._space.show(self._nominal) if self._space.mutable.any() else "",
            episodes=self._evaluator.episodes,
            errors=len(errors),
            notices=deduplicate_notices(self._notices),
            modes=[
                mode.replace(number=number, sentence=mode_sentence(mode))
                for number, mode in enumerate(modes, 1)
            ],
        )

    def _group_crashes(self) -> list[CrashGroup]:
        """Searches for causes, and returns the crashes in a group for each mode."""
        is_bare_seed = not np.any((self._space.low != self._space.high) & ~self._variation.seeds)
        if not is_bare_seed:
            self._find_causes()
        causes = self._search.causes
        tightening = run_in_lockstep(cause.region.tight_box() for cause in causes)
        boxes = run_search(tightening, functools.partial(check_cases, self._evaluator))
        candidates = list(zip(causes, boxes, strict=True))
        grouper = CrashGrouper(
            crashes=self._crashes,
            passes=self._passes,
            base=self._base,
            fresh=self._fresh,
            evaluator=self._evaluator,
            cases_per_rule=self._cases,
            varies_env_seed=self._directory.manifest.spec.vary_env_seed,
        )
        groups, failures = [], self._crashes.checks.filed_failures()
        episodes = self._cases * (len(causes) + len(failures))
        with self._context.counting("confirming the rules on fresh cases", episodes):
            for failure in failures:
                of_failure = [pair for pair in candidates if pair[0].region.failure == failure]
                groups += grouper.group_crashes(failure, of_failure)
        if unconfirmed := len(causes) - sum(group.box is not None for group in groups):
            self._notices.append(notices.CAUSES_UNCONFIRMED(causes=unconfirmed))
        if is_bare_seed:
            # With only a seed as input, nothing but their endings tells crashes apart.
            return [part for group in groups for part in self._split_by_ending(group)]
        return groups

    def _unexplained_share(self, groups: list[CrashGroup]) -> Share:
        """Returns the crashes that no confirmed rule for their failure holds for."""
        explained = np.zeros(len(self._crashes), dtype=bool)
        for group in groups:
            if group.trigger:
                holds = group.trigger.rule.holds(self._crashes.cases.inputs, self._space)
                explained |= holds & self._crashes.checks.is_filed_under(group.failure)
        return Share(count=np.sum(~explained), of=len(explained))

    def _describe_modes(self, groups: list[CrashGroup]) -> list[Mode]:
        """Returns each group as a mode with its example, traits and pictures, not yet ranked."""
        self._context.progress("shrinking the examples")
        info, spec = self._evaluator.info, self._evaluator.manifest.spec
        most = min(self._fraction_of_cases(5, 10, 200), most_endings(info) // len(groups) + 1)
        samples = [self._crashes.sample(group.rows, most)[0] for group in groups]
        known, endings = self._load_endings(np.concatenate(samples))
        labels = np.repeat(np.arange(len(groups)), list(map(len, samples)))[known]
        names = observation_names(spec.agent_env, info)
        finder = ExampleFinder(self._crashes, self._variation, self._evaluator)
        examples, modes = finder.mildest_examples(groups, self._fraction_of_cases(4, 8, 300)), []
        stage = f"examining {format_count(len(groups), 'mode')}"
        for label, (group, (example, results)) in enumerate(zip(groups, examples, strict=True)):
            self._context.progress(stage, label / len(groups))
            if not results.crashed[0]:
                self._notices.append(notices.EXAMPLE_NOT_REPEATED(test=example.test))
            in_group, members = labels == label, self._crashes[group.rows]
            traits = endings.traits(in_group) if in_group.any() else []
            traits = [trait.replace(name=names[trait.index]) for trait in traits]
            unique, distinct = group.counts or (len(members), members.distinct.sum())
            if trigger := group.trigger:
                covered = trigger.rule.holds(members.cases.inputs, self._space).sum()
                trigger = trigger.replace(covers=Share(count=covered, of=len(members)))
            ending = group.failure.ending(self._evaluator.manifest)
            mode = Mode(
                number=0,
                requirement=group.failure.requirement(info),
                ending=ending,
                falls=ending == FALL,
                shared=group.failure.shared,
                unique_crashes=unique,
                distinct_crashes=distinct,
                steps=int(np.median(members.steps)),
                traits=traits,
                trigger=trigger,
                base=group.base,
                rate=group.rate,
                sturdiness=self._measure_sturdiness(members),
                example=example,
                picture=self._pictures.add_clip(example, results)
                or self._pictures.add_endings_plot(endings.states, in_group, traits),
                plot=self._pictures.add_signals_plot(example) if results.crashed[0] else "",
                tests=self._crashes.cases.ids[self._crashes.sample(group.rows)[0]].tolist(),
            )
            modes.append(mode)
        return modes

    def _measure_base_rate(self, random: Cases) -> CheckedInputs:
        """Runs the agent on random cases, and shares the episodes with a sign-off's estimate."""
        different = len(np.unique(random.hashes()))
        if 2 * different < len(random):
            self._notices.append(notices.REPEATED_CASES(cases=len(random), different=different))
        with self._context.counting("measuring the base rate", len(random)):
            results = self._evaluator.run(random, validate=True)
        self._evaluator.share_sample(random, results)
        checks = Checks.from_results(results, self._evaluator.info)
        return CheckedInputs(inputs=random.inputs, checks=checks)

    def _find_causes(self) -> None:
        """Runs the search for causes until it ends or has spent its budget of episodes."""
        evaluator, budget = self._evaluator, self._search_tests
        start = evaluator.episodes

        def check_within_budget(cases: Cases) -> Checks:
            """Runs cases and reports progress, or raises once the search's budget is spent."""
            if (spent := evaluator.episodes - start) >= budget:
                raise _BudgetSpentError
            self._context.progress("shrinking crashes to their causes", spent / budget)
            return check_cases(evaluator, cases)

        try:
            run_search(self._search.run(lambda: evaluator.episodes), check_within_budget)
        except _BudgetSpentError:
            self._notices.append(notices.CAUSE_BUDGET_SPENT(episodes=budget))
        if self._search.reached_limit:
            self._notices.append(notices.CAUSE_LIMIT_REACHED(limit=MOST_CAUSES))

    def _split_by_ending(self, group: CrashGroup) -> list[CrashGroup]:
        """Splits a sample of a group into crashes that end alike, with estimated counts."""
        rows, weights = self._crashes.sample(group.rows, most_endings(self._evaluator.info))
        known, endings = self._load_endings(rows)
        rows, weights, labels = rows[known], weights[known], endings.cluster_labels()
        is_distinct = np.isin(rows, group.rows[self._crashes[group.rows].distinct])
        parts = []
        for members in (labels == label for label in np.unique(labels)):
            share = weights[members].sum() / weights.sum()
            base = group.base.replace(count=round(share * group.base.count))
            counts = round(weights[members].sum()), round(weights[members & is_distinct].sum())
            rate = share * group.rate
            parts.append(replace(group, rows=rows[members], base=base, rate=rate, counts=counts))
        return parts

    def _load_endings(self, rows: Array) -> tuple[Array, Endings]:
        """Returns a mask of the crashes in `rows` whose endings are known, and those endings."""
        known, states = read_endings(self._directory, self._crashes[rows], self._evaluator)
        if not known.any():
            raise self._nothing_to_compare_error("No crash recurs")
        return known, Endings(states, self._ordinary)

    def _measure_sturdiness(self, members: StoredCrashes) -> Share:
        """Reruns a sample of crashes with noise on the actions, and returns those that recur."""
        # Repeats of one trajectory would say the same again.
        cases = members.cases[members.distinct]
        cases = cases[sample_rows(cases.ids, self._fraction_of_cases(25, 2, 50))]
        reruns = [
            self._evaluator.run(cases, action_noise=self._noise, rerun=rerun)
            for rerun in range(1, self._reruns + 1)
        ]
        return Share(
            count=sum(results.crashed.sum() for results in reruns),
            of=sum(results.complete.sum() for results in reruns),
        )

    def _fraction_of_cases(self, divisor: int, least: int, most: int) -> int:
        """Returns the option `cases` divided by `divisor`, clipped to a range."""
        return int(np.clip(self._cases // divisor, least, most))

    def _nothing_to_compare_error(self, cause: str) -> EpisodeError:
        """Returns the error for a triage without usable episodes, naming the first broken one."""
        errors = self._evaluator.errors
        advice = errors[0] if errors else "Has the environment changed?"
        return EpisodeError(f"{cause}, so there is nothing to compare. {advice}")


def _priority(mode: Mode) -> tuple[float, ...]:
    """Returns a sort key that is highest for the mode most worth fixing."""
    harm = mode.rate * mode.sturdiness.rate
    return not mode.shared, bool(mode.trigger), harm, mode.rate, mode.distinct_crashes
