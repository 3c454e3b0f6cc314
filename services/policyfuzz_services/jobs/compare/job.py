"""Ranks checkpoints on the same cases, and drops early those that clearly fail more often.

The agents are compared a few times, by McNemar's exact test. The error rate is split over those
comparisons and over all ordered pairs, so an agent that is among the best is called worse with a
probability of at most `ALPHA`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from policyfuzz_services.campaign import preflight
from policyfuzz_services.domain import statistics
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import UNBOUNDED
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.notices.campaigns import CASES_REFUSED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import SampleBlock
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import Difference, PairedOutcomes
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.compare import models
from policyfuzz_services.jobs.compare.models import CompareSpec, Differences, Ranked, Ranking
from policyfuzz_services.jobs.compare.report import compare_page
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.own_adapters import refuse_unlike_conditions
from policyfuzz_services.jobs.scores import Scorer, Scores, about_agent, check_names
from policyfuzz_services.jobs.subject import check_results_folder, resolve_for_measuring
from policyfuzz_services.metrics.store.job_results import default_report_path
from policyfuzz_services.reporting.endings import known_endings
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.random_cases import sample_notices

_DEFAULT_SECONDS, _MIN_DEFAULT_TESTS, _MAX_DEFAULT_TESTS = 20, 100, 10_000
_EARLY_COMPARISONS, _EARLY_SHARE_OF_ALPHA = 4, 0.2
_MIN_CASES_PER_COMPARISON = 20


@dataclass
class Entrant:
    """One agent in a race, with its scores on the cases that it has run so far."""

    name: str
    score: Callable[[Cases], Scores]
    scores: Scores = field(init=False)
    """The scores so far, which exist once the first round has run."""
    worse: bool = False
    """Whether the agent is shown to fail more often than another, and so is out of the race."""
    alpha: float = statistics.ALPHA
    """The two-sided error rate of its last comparison with each other agent."""

    def sort_key(self) -> tuple[bool, float, float]:
        """Returns a key that puts leaders first, then lower failure rates, then higher returns."""
        if not (scores := self.scores[self.scores.complete]):
            return True, 1, 0
        return self.worse, scores.failed.mean(), -scores.returns.mean()


def compare(work: CompareSpec, context: JobContext) -> Ranking:
    """Runs the compare job, and stores its ranking and its report if it has a folder."""
    folder, manifests = check_results_folder(work.out), _resolve_agents(work, context)
    scorers = {name: Scorer(context.evaluator(manifests[name], folder)) for name in manifests}
    first_name, first = next(iter(manifests.items()))
    spec, info = first.spec, first.environment
    usual = affordable_episodes(info, _DEFAULT_SECONDS, _MIN_DEFAULT_TESTS, _MAX_DEFAULT_TESTS)
    asked = work.spec.tests or usual
    drawn = scorers[first_name].evaluator.draw_distinct_cases(asked, SampleBlock.COMPARE)
    cases = Cases.concatenate(list(drawn))
    entrants = sorted(_race_agents(scorers, cases, context), key=Entrant.sort_key)
    ranking = [_summarise(entrant, entrants[0], check_names(info)) for entrant in entrants]
    leaders = [row.agent for row in ranking if not row.worse]
    notices = sample_notices(spec, info.input_space, asked, len(cases))
    if refused := len(cases) - ranking[0].tests:
        notices.append(CASES_REFUSED(refused=refused))
    result = Ranking(
        ranking=ranking,
        best=leaders[0] if len(leaders) == 1 else None,
        leaders=leaders,
        identity=first.identity,
        endings=known_endings(first),
        episodes=sum(scorer.evaluator.episodes for scorer in scorers.values()),
        notices=apply_waivers([*notices, *_setup_notices(scorers)], spec.accept),
    )
    if not folder:
        return result
    models.RANKINGS.add(folder, result)
    compare_page(result, first).write(file := default_report_path(folder))
    return result.replace(folder=str(folder), report=str(file))


def race(
    entrants: Sequence[Entrant], cases: Cases, after_round: Callable[[int], None] = lambda _: None
) -> None:
    """Runs the agents on the cases in doubling rounds, and drops each that is shown worse.

    `after_round` is given the number of cases that the agents still in the race have run.
    """
    early = [len(cases) >> halvings for halvings in range(_EARLY_COMPARISONS, 0, -1)]
    early = [size for size in early if size >= _MIN_CASES_PER_COMPARISON]
    shares = [_EARLY_SHARE_OF_ALPHA / len(early) for _ in early]
    pairs, start = len(entrants) * (len(entrants) - 1), 0
    for end, share in zip([*early, len(cases)], [*shares, 1 - sum(shares)], strict=True):
        running = [entrant for entrant in entrants if not entrant.worse]
        for entrant in running:
            new = entrant.score(cases[start:end])
            entrant.scores = Scores.concatenate([entrant.scores, new]) if start else new
        one_sided = share * statistics.ALPHA / pairs
        for entrant in running:
            entrant.alpha = 2 * one_sided
            entrant.worse = any(_p_value_worse(entrant, other) <= one_sided for other in running)
        after_round(end)
        start = end


def _resolve_agents(work: CompareSpec, context: JobContext) -> dict[str, Manifest]:
    """Returns each agent's manifest under a unique name, once that agent is known to run.

    An early checkpoint may fail on every case, so the whole preflight waits for the best agent.
    """
    manifests, name_counts = dict[str, Manifest](), Counter[str]()
    one_at_a_time = work.spec.env.one_at_a_time
    envs = work.envs or [work.spec.env] * len(work.agents)
    for agent, name, env in zip(work.agents, work.agent_names, envs, strict=True):
        context.progress("checking the set-up", len(manifests) / len(work.agents))
        name_counts[name] += 1
        try:
            spec = work.spec.replace(agent=agent, env=env)
            manifest = resolve_for_measuring(spec, work.fix_env_seed, context)
            if work.envs and manifests:
                refuse_unlike_conditions(next(iter(manifests.values())), manifest)
            preflight.check_runnable(manifest, context.runner)
            if manifest.environment.repeatable and (not manifests or manifest.spec.names_code):
                isolated = preflight.isolate_episodes_if_needed(manifest, context.runner)
                one_at_a_time |= isolated.spec.env.one_at_a_time
        except (SetupError, EpisodeError) as error:
            raise type(error)(f"{name}: {error}") from error
        manifests[f"{name} ({name_counts[name]})" if name_counts[name] > 1 else name] = manifest
    return {
        name: manifest.with_spec(env=manifest.spec.env.replace(one_at_a_time=one_at_a_time))
        for name, manifest in manifests.items()
    }


def _race_agents(scorers: dict[str, Scorer], cases: Cases, context: JobContext) -> list[Entrant]:
    """Races the agents with progress reports, and runs the preflight on the first round's best."""

    def score(name: str, cases: Cases) -> Scores:
        """Scores cases with the named agent, and names that agent in any error."""
        try:
            return scorers[name].score(cases).scores
        except EpisodeError as error:
            raise EpisodeError(f"{name}: {error}") from error

    entrants = [Entrant(name, functools.partial(score, name)) for name in scorers]
    is_first_round = True

    def after_round(cases_run: int) -> None:
        """Refuses a round without any episode, and runs the preflight after the first."""
        nonlocal is_first_round
        if not all(entrant.scores.complete.any() for entrant in entrants):
            raise SetupError(f"The environment refused all of {format_count(cases_run, 'case')}.")
        if is_first_round:
            # If the set-up is implausible even for the best agent, a ranking means nothing.
            best = scorers[min(entrants, key=Entrant.sort_key).name].evaluator
            best.manifest = preflight.run_preflight(best.manifest, context.runner)
            is_first_round = False

    def expected_episodes() -> int:
        """Returns the episodes that the race takes in all if no more agents drop out."""
        return sum(len(entrant.scores if entrant.worse else cases) for entrant in entrants)

    with context.counting("running the agents on the same cases", expected_episodes):
        race(entrants, cases, after_round)
    return entrants


def _setup_notices(scorers: dict[str, Scorer]) -> Iterator[Notice]:
    """Yields each agent's notices. One that is not common to all is given the agent's name."""
    by_agent = {name: scorer.setup_notices() for name, scorer in scorers.items()}
    for name, notices in by_agent.items():
        for notice in notices:
            is_common = all(notice in others for others in by_agent.values())
            yield notice if is_common else about_agent(notice, name, name)


def _common_scores(first: Entrant, second: Entrant) -> tuple[Scores, Scores]:
    """Returns both agents' scores on the cases that both ran to their end."""
    one, other = first.scores, second.scores
    size = min(len(one), len(other))
    rows = np.flatnonzero(one.complete[:size] & other.complete[:size])
    return one[rows], other[rows]


def _p_value_worse(entrant: Entrant, other: Entrant) -> float:
    """Returns McNemar's one-sided p-value for the first agent failing more often than `other`."""
    return PairedOutcomes.of(*(scores.failed for scores in _common_scores(other, entrant))).p_worse


def _summarise(entrant: Entrant, first: Entrant, names: Sequence[str]) -> Ranked:
    """Returns an agent's row of the ranking, with its differences from the leader, `first`.

    `names` lists the checks: the crash rule, and then each requirement.
    """
    scores = entrant.scores[entrant.scores.complete]
    is_dropped = len(entrant.scores) < len(first.scores)
    # An agent that was dropped for its failures needs the stricter level of that comparison.
    alpha = entrant.alpha if is_dropped else statistics.ALPHA

    def failure_rate(failed: Array) -> FailureRate:
        """Returns the share of failures in a mask, with its Clopper-Pearson interval."""
        low, high = statistics.clopper_pearson_interval(int(failed.sum()), len(failed), alpha)
        return FailureRate(rate=failed.mean(), low=low, high=high)

    margins = _drop_nans(_margins_by_check(scores, names))
    return Ranked(
        agent=entrant.name,
        **failure_rate(scores.failed).model_dump(exclude={"reliable"}),
        mean_return=scores.returns.mean(),
        tests=len(scores),
        failures=scores.failed.sum(),
        dropped=is_dropped,
        worse=entrant.worse,
        rates=dict(zip(names, map(failure_rate, scores.broken.T), strict=True)),
        mean_margins={name: column.mean() for name, column in margins.items()},
        least_margins={name: column.min() for name, column in margins.items()},
        differences=None if entrant is first else _differences(entrant, first, names),
    )


def _differences(entrant: Entrant, first: Entrant, names: Sequence[str]) -> Differences:
    """Returns an agent's rates, return and margins minus the first's, with their intervals."""
    (before, after), alpha = _common_scores(first, entrant), entrant.alpha

    def rate_change(old: Array, new: Array) -> Difference:
        """Returns the paired difference in failure rate, with its confidence interval."""
        paired = PairedOutcomes.of(old, new)
        return statistics.rate_difference(paired.broken, paired.fixed, len(new), alpha)

    old_margins, new_margins = _margins_by_check(before, names), _margins_by_check(after, names)
    shifts = _drop_nans({name: new_margins[name] - old_margins[name] for name in names})
    return Differences(
        rate=rate_change(before.failed, after.failed),
        mean_return=statistics.mean_difference(after.returns - before.returns, alpha),
        rates=dict(zip(names, map(rate_change, before.broken.T, after.broken.T), strict=True)),
        mean_margins={
            name: mean
            for name, shift in shifts.items()
            if (mean := statistics.mean_difference(shift, alpha))
        },
    )


def _margins_by_check(scores: Scores, names: Sequence[str]) -> dict[str, Array]:
    """Returns the crash rule's and each requirement's margins; NaN where infinite or undefined."""
    margins = np.where(np.abs(scores.margins) < UNBOUNDED, scores.margins, np.nan)
    margins[~scores.has_rule_margin, 0] = np.nan
    return dict(zip(names, margins.T, strict=True))


def _drop_nans(columns: dict[str, Array]) -> dict[str, Array]:
    """Returns the columns without their NaNs, and without any column that had nothing else."""
    known = {name: column[~np.isnan(column)] for name, column in columns.items()}
    return {name: column for name, column in known.items() if len(column)}
