"""Shares an envelope's budget among curves, pairs and the mildest failure, and stores it."""

import functools
from collections.abc import Iterator

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import waived
from policyfuzz_services.domain.jobs.envelope import (
    DEFAULT_TOLERATE,
    Envelope,
    EnvelopeOptions,
    EnvelopeSpec,
    Limits,
    Mildest,
    Side,
)
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.domain.streams import Stream, generator
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope import mildest, pairs
from policyfuzz_services.jobs.envelope.curves import Curves
from policyfuzz_services.jobs.envelope.rays import Ray, rays_in
from policyfuzz_services.jobs.envelope.sweep import Sweep
from policyfuzz_services.jobs.observations import check_names, stated_value
from policyfuzz_services.jobs.observer import Observer, episode_cache
from policyfuzz_services.jobs.stored_options import stated_options, with_stored_options
from policyfuzz_services.jobs.subject import Subject, subject_of
from policyfuzz_services.jobs.triage.episode_runner import affordable
from policyfuzz_services.metrics.store.job_results import ENVELOPES
from policyfuzz_services.metrics.store.reports import usual_report
from policyfuzz_services.reporting.phrases import counted, percent
from policyfuzz_services.rollout.random_cases import draw_cases, sample_notices

_LEAST_PER_RAY = 10
# For each ray, in multiples of the tests among which one failure is tolerable.
_USUAL_TESTS, _MOST_USUAL_TESTS = 12, 80
_DEFAULT_SECONDS, _MOST_DEFAULT_TESTS = 15, 200_000
_SCREENING_SHARE, _MAP_SHARE, _MILDEST_SHARE = 0.08, 0.15, 0.12


def envelope(work: EnvelopeSpec, context: JobContext) -> Envelope:
    options = with_stored_options(work.options, ENVELOPES, work.campaign)
    subject = subject_of(work, options.seed, context)
    found = measured_envelope(subject, options, context)
    if not subject.folder:
        return found
    ENVELOPES.add(subject.folder, found)
    found = found.replace(folder=str(subject.folder))
    if work.campaign:
        return found
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.reporting.envelope_section import envelope_page

    file = usual_report(subject.folder)
    envelope_page(found, subject.manifest).write(file)
    return found.replace(report=str(file))


def measured_envelope(subject: Subject, options: EnvelopeOptions, context: JobContext) -> Envelope:
    tolerate = options.tolerate or DEFAULT_TOLERATE
    spec, info = subject.manifest.spec, subject.manifest.environment
    rng = generator(spec.seed, Stream.ENVELOPE)
    sample = functools.partial(context.runner.simulation.sample, spec.env)
    with episode_cache(context, subject.folder, "envelope") as cache:
        observer = Observer(subject.manifest, context, cache)
        sweep = Sweep(info.input_space, lambda n: draw_cases(sample, spec, n, rng), observer, rng)
        budget = _budget(options.tests, tolerate, len(sweep.rays), info)
        with context.counting("finding the limits", budget):
            found = measure(sweep, info, tolerate, budget)
        found = found.with_notices(
            [*sample_notices(spec, info.input_space, 0, 0), *observer.notices()]
        )
    notices = waived(found.notices, [*spec.accept, *options.accept])
    return found.replace(
        notices=notices, identity=subject.manifest.identity, options=stated_options(options)
    )


def least_tests(space: InputSpace) -> int:
    """0 if there is nothing to sweep."""
    return _LEAST_PER_RAY * len(rays_in(space))


def _budget(tests: int | None, tolerate: float, rays: int, info: EnvironmentInfo) -> int:
    if not rays:
        raise SetupError(
            "Nothing here has a range to sweep; give a disturbance or an input one, as the file "
            "from policyfuzz init does."
        )
    unit = rays / tolerate
    usual = affordable(
        info, _DEFAULT_SECONDS, int(_USUAL_TESTS * unit), int(_MOST_USUAL_TESTS * unit)
    )
    budget = tests or min(usual, _MOST_DEFAULT_TESTS)
    if budget < (least := least_tests(info.input_space)):
        raise SetupError(
            f"The coordinates have {counted(rays, 'side')} to sweep, which takes at least "
            f"{least:,} tests; raise --tests."
        )
    return budget


def measure(sweep: Sweep, info: EnvironmentInfo, tolerate: float, budget: int) -> Envelope:
    has_pairs = len(sweep.columns) > 1
    others = _MILDEST_SHARE + (_SCREENING_SHARE + _MAP_SHARE) * has_pairs
    curves = Curves(sweep, check_names(info), tolerate)
    curves.measure(int((1 - others) * budget))
    if sweep.invalid == sweep.tests:
        raise SetupError(f"The environment refused all {sweep.tests:,} cases.")
    estimates = {own.ray: curves.curve(own).farthest(0.5) for own in curves.each}
    limits = {ray: float(ray.values[point]) for ray, point in estimates.items() if point > 0}
    searched = mildest.search(sweep, int(_MILDEST_SHARE * budget))
    known = searched.cases.inputs[0] if searched else sweep.nominal
    ranked, untried = pairs.screen(sweep, limits, known, int(_SCREENING_SHARE * budget))
    maps = pairs.maps(sweep, ranked, int(_MAP_SHARE * budget))
    failure = mildest.confirmed(sweep, searched, int(_MILDEST_SHARE * budget))
    sides = {own.ray: curves.side(own) for own in curves.each}
    coordinates = sweep.space.coordinates
    found = Envelope(
        tolerate=tolerate,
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
    return found.with_notices(EARLIER_CAUTION(text=t) for t in _cautions(found, sweep, untried))


def _limits(sides: dict[Ray, Side]) -> Limits:
    ray = next(iter(sides))
    nominal = stated_value(ray.coordinate, ray.values[0])
    by_direction = {own.direction: side for own, side in sides.items()}
    below, above = by_direction.get(-1), by_direction.get(1)
    is_shown = ray.direction and all(side.limit is not None for side in sides.values())
    low, high = (side.limit if side else nominal for side in (below, above))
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


def _mildest(failure: mildest.MildestFailure, sweep: Sweep, info: EnvironmentInfo) -> Mildest:
    severities = sweep.severities(failure.observed.cases.inputs)[0]
    names = [sweep.space.coordinates[column].name for column in sweep.columns]
    return Mildest(
        **dict(failure.observed.failing_case(0, info)),
        severity=severities.max(),
        needs=[name for name, severity in zip(names, severities, strict=True) if severity],
        recurs=failure.recurs,
    )


def _cautions(found: Envelope, sweep: Sweep, untried: int) -> Iterator[str]:
    nominal, tolerable = found.nominal, percent(found.tolerate)
    sides = [side for limits in found.limits.values() for side in limits.sides]
    if nominal.interval[0] > found.tolerate:
        yield (
            f"At nominal the agent fails in {nominal.count:,} of {nominal.of:,} cases, more than "
            f"the tolerable {tolerable}, so it has no envelope; raise --tolerate to see limits."
        )
    elif any(side.limit is None for side in sides):
        yield (
            f"At nominal {nominal.count:,} of {nominal.of:,} cases fail, which does not show a "
            f"rate of at most {tolerable}, so some limits are unknown; raise --tests or --tolerate."
        )
    if sweep.invalid:
        yield (
            f"The environment refused {counted(sweep.invalid, 'case')}; the limits say nothing of "
            "the values that it refuses."
        )
    if untried:
        yield f"The budget left {counted(untried, 'pair')} of sides untried; raise --tests."
