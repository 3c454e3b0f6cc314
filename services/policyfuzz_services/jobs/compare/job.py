"""Checks each checkpoint's set-up, ranks them, and stores the ranking with its report.

Runs agents on the same cases, and drops those that clearly fail more often than another.

The agents are compared a few times, by McNemar's exact test. The error rate is split over those
comparisons and over all ordered pairs, so an agent that is among the best is called worse with a
probability of at most `ALPHA`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.campaign import preflight
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import UNBOUNDED
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.notices.campaigns import CASES_REFUSED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import SampleBlock
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import (
    ALPHA,
    PairedOutcomes,
    clopper_pearson_interval,
    mean_difference,
    rate_difference,
)
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.compare.models import (
    RANKINGS,
    CompareSpec,
    Differences,
    Ranked,
    Ranking,
)
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.scores import Observer, Scores, check_names, episode_cache
from policyfuzz_services.jobs.subject import for_measuring, results_folder
from policyfuzz_services.metrics.store.job_results import default_report_path
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.random_cases import draw_distinct_cases, sample_notices

_EARLY_COMPARISONS, _EARLY_SHARE = 4, 0.2
_LEAST_CASES = 20


@dataclass
class Entrant:
    name: str
    run: Callable[[Cases], Scores]
    scores: Scores | None = None
    worse: bool = False
    alpha: float = ALPHA
    """The two-sided error rate of its last comparison with each other agent."""

    @property
    def known(self) -> Scores:
        assert self.scores is not None
        return self.scores

    @property
    def order(self) -> tuple[bool, float, float]:
        own = self.known[self.known.complete]
        return (self.worse, own.failed.mean(), -own.returns.mean()) if own else (True, 1, 0)


def race(
    entrants: Sequence[Entrant], cases: Cases, after_round: Callable[[int], None] = lambda _: None
) -> None:
    """`after_round` gets the number of cases that the agents still in the race have run."""
    early = [len(cases) >> halvings for halvings in range(_EARLY_COMPARISONS, 0, -1)]
    early = [size for size in early if size >= _LEAST_CASES]
    shares = [_EARLY_SHARE / len(early) for _ in early]
    pairs, start = len(entrants) * (len(entrants) - 1), 0
    for end, share in zip([*early, len(cases)], [*shares, 1 - sum(shares)], strict=True):
        left, one_sided = [own for own in entrants if not own.worse], share * ALPHA / pairs
        for own in left:
            new = own.run(cases[start:end])
            own.scores = Scores.concatenate([own.scores, new]) if own.scores else new
        for own in left:
            own.alpha = 2 * one_sided
            own.worse = any(_paired(other, own).p_worse <= one_sided for other in left)
        after_round(start := end)


def ranked(entrants: Sequence[Entrant], names: Sequence[str]) -> list[Ranked]:
    """`names` are those of the crash rule and the requirements."""
    first, *others = sorted(entrants, key=lambda own: own.order)
    return [_ranked(own, first, names) for own in (first, *others)]


def _common(first: Entrant, second: Entrant) -> tuple[Scores, Scores]:
    size = min(len(first.known), len(second.known))
    rows = np.flatnonzero(first.known.complete[:size] & second.known.complete[:size])
    return first.known[rows], second.known[rows]


def _paired(first: Entrant, second: Entrant) -> PairedOutcomes:
    return PairedOutcomes.of(*(own.failed for own in _common(first, second)))


def _ranked(own: Entrant, first: Entrant, names: Sequence[str]) -> Ranked:
    scores, is_dropped = own.known[own.known.complete], len(own.known) < len(first.known)

    def rate(failed: Array) -> FailureRate:
        # An agent that was dropped for its failures needs the stricter level of that comparison.
        low, high = clopper_pearson_interval(
            int(failed.sum()), len(failed), own.alpha if is_dropped else ALPHA
        )
        return FailureRate(rate=failed.mean(), low=low, high=high)

    margins = _margins(scores, names)
    return Ranked(
        agent=own.name,
        **rate(scores.failed).model_dump(exclude={"reliable"}),
        mean_return=scores.returns.mean(),
        tests=len(scores),
        failures=scores.failed.sum(),
        dropped=is_dropped,
        worse=own.worse,
        rates=dict(zip(names, map(rate, scores.broken.T), strict=True)),
        mean_margins={name: each.mean() for name, each in _bounded(margins).items()},
        least_margins={name: each.min() for name, each in _bounded(margins).items()},
        differences=None if own is first else _differences(*_common(first, own), names, own.alpha),
    )


def _margins(scores: Scores, names: Sequence[str]) -> dict[str, Array]:
    """NaN where a margin is infinite; without a margin of its own, the crash rule has none."""
    margins = np.where(np.abs(scores.margins) < UNBOUNDED, scores.margins, np.nan)
    margins[~scores.has_rule_margin, 0] = np.nan
    return dict(zip(names, margins.T, strict=True))


def _bounded(margins: dict[str, Array]) -> dict[str, Array]:
    known = {name: each[~np.isnan(each)] for name, each in margins.items()}
    return {name: each for name, each in known.items() if len(each)}


def _differences(first: Scores, own: Scores, names: Sequence[str], alpha: float) -> Differences:
    rates = [
        rate_difference(int(np.sum(after & ~before)), int(np.sum(before & ~after)), len(own), alpha)
        for before, after in [
            (first.failed, own.failed),
            *zip(first.broken.T, own.broken.T, strict=True),
        ]
    ]
    before, after = _margins(first, names), _margins(own, names)
    shifts = _bounded({name: after[name] - before[name] for name in names})
    return Differences(
        rate=rates[0],
        mean_return=mean_difference(own.returns - first.returns, alpha),
        rates=dict(zip(names, rates[1:], strict=True)),
        mean_margins={n: found for n in shifts if (found := mean_difference(shifts[n], alpha))},
    )


_DEFAULT_SECONDS, _LEAST_DEFAULT_TESTS, _MOST_DEFAULT_TESTS = 20, 100, 10_000


def compare(work: CompareSpec, context: JobContext) -> Ranking:
    folder, manifests = results_folder(work.out), _checked(work, context)
    first = next(iter(manifests.values()))
    spec, info = first.spec, first.environment
    usual = affordable_episodes(info, _DEFAULT_SECONDS, _LEAST_DEFAULT_TESTS, _MOST_DEFAULT_TESTS)
    asked = work.spec.tests or usual
    drawn = draw_distinct_cases(context.runner.simulation, spec, asked, SampleBlock.COMPARE)
    cases = Cases.concatenate(list(drawn))
    with episode_cache(context, folder, "compare") as cache:
        observers = {name: Observer(own, context, cache) for name, own in manifests.items()}
        entrants = [_entrant(name, observer) for name, observer in observers.items()]
        _run(entrants, observers, cases, context)
        ranking = ranked(entrants, check_names(info))
        leaders = [own.agent for own in ranking if not own.worse]
        notices = sample_notices(spec, info.input_space, asked, len(cases))
        if refused := len(cases) - ranking[0].tests:
            notices.append(CASES_REFUSED(refused=refused))
        found = Ranking(
            ranking=ranking,
            best=leaders[0] if len(leaders) == 1 else None,
            leaders=leaders,
            identity=first.identity,
            episodes=sum(observer.episodes for observer in observers.values()),
            notices=apply_waivers([*notices, *_notices(observers)], spec.accept),
        )
        if not folder:
            return found
        RANKINGS.add(folder, found)
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.jobs.compare.report import compare_page

    compare_page(found, first).write(file := default_report_path(folder))
    return found.replace(folder=str(folder), report=str(file))


def _checked(work: CompareSpec, context: JobContext) -> dict[str, Manifest]:
    """An early checkpoint may fail on every case, so here it only has to run."""
    manifests, seen, one_at_a_time = dict[str, Manifest](), Counter[str](), False
    for agent, name in zip(work.agents, work.agent_names, strict=True):
        context.progress("checking the set-up", len(manifests) / len(work.agents))
        seen[name] += 1
        try:
            own = for_measuring(work.spec.replace(agent=agent), work.fix_env_seed, context)
            preflight.check_runnable(own, context.runner)
            if own.environment.repeatable and (not manifests or own.spec.names_code):
                settled = preflight.isolate_episodes_if_needed(own, context.runner)
                one_at_a_time |= settled.spec.env.one_at_a_time
        except (SetupError, EpisodeError) as error:
            raise type(error)(f"{name}: {error}") from error
        manifests[f"{name} ({seen[name]})" if seen[name] > 1 else name] = own
    env = work.spec.env.replace(one_at_a_time=one_at_a_time or work.spec.env.one_at_a_time)
    return {name: own.replace(spec=own.spec.replace(env=env)) for name, own in manifests.items()}


def _entrant(name: str, observer: Observer) -> Entrant:
    def run(cases: Cases) -> Scores:
        try:
            return observer(cases).scores
        except EpisodeError as error:
            raise EpisodeError(f"{name}: {error}") from error

    return Entrant(name, run)


def _run(
    entrants: list[Entrant], observers: dict[str, Observer], cases: Cases, context: JobContext
) -> None:
    expected, is_examined = len(entrants) * len(cases), False

    def after_round(done: int) -> None:
        nonlocal expected, is_examined
        if not all(own.known.complete.any() for own in entrants):
            raise SetupError(f"The environment refused all of {format_count(done, 'case')}.")
        if not is_examined:
            # If the set-up is implausible even for the best agent, a ranking means nothing.
            best, is_examined = observers[min(entrants, key=lambda own: own.order).name], True
            best.manifest = preflight.run_preflight(best.manifest, context.runner)
        expected = sum(len(own.known) if own.worse else len(cases) for own in entrants)

    with context.counting("running the agents on the same cases", lambda: expected):
        race(entrants, cases, after_round)


def _notices(observers: dict[str, Observer]) -> Iterator[Notice]:
    """Yields each agent's notices. One that is not common to all is given the agent's name."""
    each = {name: observer.notices() for name, observer in observers.items()}
    for name, notices in each.items():
        for notice in notices:
            if all(notice in others for others in each.values()):
                yield notice
            else:
                facts = notice.facts | {"agent": name}
                yield notice.replace(facts=facts, message=f"{name}: {notice.message}")
