"""Shares an envelope's budget among curves, pairs and the mildest failure, and stores it."""

import functools
import math

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope import combinations
from policyfuzz_services.jobs.envelope.claim import window_rate
from policyfuzz_services.jobs.envelope.curves import Curves, usual_tests
from policyfuzz_services.jobs.envelope.models import (
    DEFAULT_TOLERATE,
    ENVELOPES,
    Envelope,
    EnvelopeOptions,
    EnvelopeSpec,
    Limits,
    Mildest,
    Side,
)
from policyfuzz_services.jobs.envelope.notices import (
    LIMITS_WITHHELD,
    PAIRS_UNTRIED,
    VALUES_REFUSED,
    limit_notices,
    repeat_notices,
)
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep, rays_in
from policyfuzz_services.jobs.scores import Observer, check_names, episode_cache, reported_value
from policyfuzz_services.jobs.subject import (
    Subject,
    stated_options,
    subject_of,
    with_stored_options,
)
from policyfuzz_services.metrics.store.job_results import default_report_path
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.random_cases import draw_cases, sample_notices

_LEAST_PER_RAY = 10
# For each ray, in multiples of the tests among which one failure is tolerable.
_MOST_USUAL_TESTS = 80
_DEFAULT_SECONDS, _MOST_DEFAULT_TESTS = 15, 200_000
_SCREENING_SHARE, _MAP_SHARE, _MILDEST_SHARE = 0.08, 0.15, 0.12
# The pairs and the mildest failure keep this much of their shares, however many the curves lack.
_LEAST_KEPT = 0.45


def envelope(work: EnvelopeSpec, context: JobContext) -> Envelope:
    options = with_stored_options(work.options, ENVELOPES, work.campaign)
    subject = subject_of(work, options.seed, context)
    found = measure_envelope(subject, options, context)
    if not subject.folder:
        return found
    ENVELOPES.add(subject.folder, found)
    found = found.replace(folder=str(subject.folder))
    if work.campaign:
        return found
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.jobs.envelope.plots import envelope_page

    file = default_report_path(subject.folder)
    envelope_page(found, subject.manifest).write(file)
    return found.replace(report=str(file))


def measure_envelope(subject: Subject, options: EnvelopeOptions, context: JobContext) -> Envelope:
    tolerate = options.tolerate or DEFAULT_TOLERATE
    spec, info = subject.manifest.spec, subject.manifest.environment
    rng, accept = stream_rng(spec.seed, RandomStream.ENVELOPE), [*spec.accept, *options.accept]
    sample = functools.partial(context.runner.simulation.sample, spec.agent_env)
    with episode_cache(context, subject.folder, "envelope") as cache:
        observer = Observer(subject.manifest, context, cache)
        sweep = Sweep(info.input_space, lambda n: draw_cases(sample, spec, n, rng), observer, rng)
        budget = _budget(options.tests, tolerate, len(sweep.rays), info)
        with context.counting("finding the limits", budget):
            found = measure(sweep, info, tolerate, budget, LIMITS_WITHHELD.code in accept)
        found = found.with_notices(
            [*sample_notices(spec, info.input_space, 0, 0), *observer.notices()]
        )
    notices = apply_waivers(found.notices, accept)
    return found.replace(
        notices=notices, identity=subject.manifest.identity, options=stated_options(options)
    )


def least_tests(space: InputSpace) -> int:
    """0 if there is nothing to sweep."""
    return _LEAST_PER_RAY * len(rays_in(space))


def _usual_budget(rays: int, tolerate: float) -> int:
    """Returns the least budget with which the limits rule out windows of a tenth of a side."""
    others = _LEAST_KEPT * (_SCREENING_SHARE + _MAP_SHARE + _MILDEST_SHARE)
    return math.ceil(rays * usual_tests(tolerate) / (1 - others))


def _budget(tests: int | None, tolerate: float, rays: int, info: EnvironmentInfo) -> int:
    if not rays:
        raise SetupError(
            "Nothing here has a range to sweep; give a disturbance or an input one, as the file "
            "from policyfuzz init does."
        )
    fewest = _usual_budget(rays, tolerate)
    most = max(fewest, int(_MOST_USUAL_TESTS * rays / tolerate))
    usual = affordable_episodes(info, _DEFAULT_SECONDS, fewest, most)
    budget = tests or min(usual, _MOST_DEFAULT_TESTS)
    if budget < (least := least_tests(info.input_space)):
        raise SetupError(
            f"The coordinates have {format_count(rays, 'side')} to sweep, which takes at least "
            f"{least:,} tests; raise --tests."
        )
    return budget


def measure(
    sweep: Sweep, info: EnvironmentInfo, tolerate: float, budget: int, counts_repeats: bool = False
) -> Envelope:
    others = _MILDEST_SHARE + (_SCREENING_SHARE + _MAP_SHARE if len(sweep.columns) > 1 else 0)
    spare = budget - len(sweep.rays) * usual_tests(tolerate)
    # The others' shares are of this, which is less than the budget if the curves need more.
    scaled = min(max(spare / others, _LEAST_KEPT * budget), budget)
    curves = Curves(
        sweep, check_names(info), tolerate, int(budget - others * scaled), counts_repeats
    )
    curves.measure()
    if sweep.invalid == sweep.tests:
        raise SetupError(f"The environment refused all {sweep.tests:,} cases.")
    estimates = {own.ray: curves.curve(own).farthest(0.5) for own in curves.each}
    limits = {ray: float(ray.values[point]) for ray, point in estimates.items() if point > 0}
    searched = combinations.search_mildest_failure(sweep, int(_MILDEST_SHARE * scaled))
    known = searched.cases.inputs[0] if searched else sweep.nominal
    ranked, untried = combinations.screen_pairs(
        sweep, limits, known, int(_SCREENING_SHARE * scaled)
    )
    maps = combinations.map_worst_pairs(sweep, ranked, int(_MAP_SHARE * scaled))
    failure = combinations.confirm_mildest_failure(sweep, searched, int(_MILDEST_SHARE * scaled))
    sides = {own.ray: curves.side(own) for own in curves.each}
    coordinates = sweep.space.coordinates
    found = Envelope(
        tolerate=tolerate,
        window_rate=window_rate(tolerate),
        tests=sweep.tests,
        nominal=curves.nominal,
        limits={
            coordinates[column].name: _limits(
                {r: s for r, s in sides.items() if r.column == column}
            )
            for column in sweep.columns
        },
        circumstances=[
            c.name
            for column, c in enumerate(coordinates)
            if column not in sweep.columns and (c.low is None or c.low != c.high)
        ],
        broken=dict(zip(check_names(info), sweep.broken.tolist(), strict=True)),
        pairs=maps,
        mildest=failure and _mildest(failure, sweep, info),
    )
    usual = _usual_budget(len(sweep.rays), tolerate)
    notices = [*limit_notices(found, curves, usual), *repeat_notices(curves)]
    if sweep.invalid:
        notices.append(VALUES_REFUSED(cases=format_count(sweep.invalid, "case")))
    if untried:
        notices.append(PAIRS_UNTRIED(pairs=format_count(untried, "pair")))
    return found.with_notices(notices)


def _limits(sides: dict[Ray, Side]) -> Limits:
    ray = next(iter(sides))
    nominal = reported_value(ray.coordinate, ray.values[0])
    by_direction = {own.direction: side for own, side in sides.items()}
    below, above = by_direction.get(-1), by_direction.get(1)
    is_shown = ray.direction and any(side.limit is not None for side in sides.values())
    low, high = (
        side.limit if side and side.limit is not None else nominal for side in (below, above)
    )
    return Limits(
        low=low if is_shown and isinstance(low, float) else None,
        high=high if is_shown and isinstance(high, float) else None,
        nominal=nominal,
        unit=ray.coordinate.unit,
        log=ray.coordinate.log,
        # Where nominal is an end of the range, nothing beyond it is known either.
        low_beyond_range=bool(is_shown) and (not below or below.beyond_range),
        high_beyond_range=bool(is_shown) and (not above or above.beyond_range),
        sides=list(sides.values()),
    )


def _mildest(failure: combinations.MildestFailure, sweep: Sweep, info: EnvironmentInfo) -> Mildest:
    severities = sweep.severities(failure.observed.cases.inputs)[0]
    names = [sweep.space.coordinates[column].name for column in sweep.columns]
    return Mildest(
        **dict(failure.observed.failing_case(0, info)),
        severity=severities.max(),
        needs=[name for name, severity in zip(names, severities, strict=True) if severity],
        recurs=failure.recurs,
    )
