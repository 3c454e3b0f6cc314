"""Checks each checkpoint's set-up, ranks them, and stores the ranking with its report."""

from collections import Counter
from collections.abc import Iterator

from policyfuzz_services.campaign import preflight
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.gates import waived
from policyfuzz_services.domain.jobs.compare import CompareSpec, Ranking
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.sampling import CASES_REFUSED
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.streams import Sample
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.compare.race import Entrant, race, ranked
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.observations import Scores, check_names
from policyfuzz_services.jobs.observer import Observer, episode_cache
from policyfuzz_services.jobs.subject import for_measuring, results_folder
from policyfuzz_services.jobs.triage.episode_runner import affordable
from policyfuzz_services.metrics.store.job_results import RANKINGS
from policyfuzz_services.metrics.store.reports import usual_report
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.rollout.random_cases import distinct_cases, sample_notices

_DEFAULT_SECONDS, _LEAST_DEFAULT_TESTS, _MOST_DEFAULT_TESTS = 20, 100, 10_000


def compare(work: CompareSpec, context: JobContext) -> Ranking:
    folder, manifests = results_folder(work.out), _checked(work, context)
    first = next(iter(manifests.values()))
    spec, info = first.spec, first.environment
    usual = affordable(info, _DEFAULT_SECONDS, _LEAST_DEFAULT_TESTS, _MOST_DEFAULT_TESTS)
    asked = work.spec.tests or usual
    drawn = distinct_cases(context.runner.simulation, spec, asked, Sample.COMPARE)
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
            notices=waived([*notices, *_notices(observers)], spec.accept),
        )
        if not folder:
            return found
        RANKINGS.add(folder, found)
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.reporting.compare_page import compare_page

    compare_page(found, first).write(file := usual_report(folder))
    return found.replace(folder=str(folder), report=str(file))


def _checked(work: CompareSpec, context: JobContext) -> dict[str, Manifest]:
    """An early checkpoint may fail on every case, so here it only has to run."""
    manifests, seen, one_at_a_time = dict[str, Manifest](), Counter[str](), False
    for agent, name in zip(work.agents, work.agent_names, strict=True):
        context.progress("checking the set-up", len(manifests) / len(work.agents))
        seen[name] += 1
        try:
            own = for_measuring(work.spec.replace(agent=agent), work.fix_env_seed, context)
            preflight.refuse_unfit(own, context.runner)
            if own.environment.repeatable and (not manifests or own.spec.names_code):
                settled = preflight.settle_sharing(own, context.runner)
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
            raise SetupError(f"The environment refused all of {counted(done, 'case')}.")
        if not is_examined:
            # If the set-up is implausible even for the best agent, a ranking means nothing.
            best, is_examined = observers[min(entrants, key=lambda own: own.order).name], True
            best.manifest = preflight.refuse_implausible(best.manifest, context.runner)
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
