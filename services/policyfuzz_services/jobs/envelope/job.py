"""Shares an envelope's budget among curves, pairs and the mildest failure, and stores it."""

import functools
import math
from collections.abc import Collection, Iterator

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.gates import apply_waivers
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.envelope import combinations, models, screening
from policyfuzz_services.jobs.envelope import notices as kinds
from policyfuzz_services.jobs.envelope.claim import window_rate
from policyfuzz_services.jobs.envelope.curves import Curves, usual_tests_per_ray
from policyfuzz_services.jobs.envelope.models import (
    Envelope,
    EnvelopeOptions,
    EnvelopeSpec,
    Limits,
    Screening,
    Side,
)
from policyfuzz_services.jobs.envelope.report import envelope_page
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep, build_rays, swept_columns
from policyfuzz_services.jobs.scores import Scorer, check_names, reported_value
from policyfuzz_services.jobs.subject import Subject, load_subject, with_stored_options
from policyfuzz_services.metrics.store.job_results import default_report_path
from policyfuzz_services.reporting.coordinate_words import describe_coordinate
from policyfuzz_services.reporting.phrases import format_count
from policyfuzz_services.rollout.evaluator import affordable_episodes
from policyfuzz_services.rollout.random_cases import sample_notices

_MIN_TESTS_PER_RAY = 10
# For each ray, in multiples of the tests among which one failure is tolerable.
_MAX_USUAL_TESTS = 80
_DEFAULT_SECONDS, _MAX_DEFAULT_TESTS = 15, 200_000
_SCREENING_SHARE, _MAP_SHARE, _MILDEST_SHARE = 0.08, 0.15, 0.12
# The pairs and the mildest failure keep this much of their shares, however many the curves lack.
_MIN_KEPT_SHARE = 0.45
_CURVES_SHARE = 1 - _MIN_KEPT_SHARE * (_SCREENING_SHARE + _MAP_SHARE + _MILDEST_SHARE)
# After a screening, the default budget sweeps so many rays; those that matter may share it.
_DEFAULT_SWEPT_RAYS, _MIN_SHARE_OF_USUAL_TESTS = 12, 0.5
_WIDE_WINDOW_SHARE = 0.1
"""The share of a side above which a window counts as wide."""


def envelope(work: EnvelopeSpec, context: JobContext) -> Envelope:
    """Runs the envelope job, and stores its result; outside a campaign also a report of its own."""
    options = with_stored_options(work.options, models.ENVELOPES, work.campaign)
    subject = load_subject(work, options.seed, context)
    result = subject.store(models.ENVELOPES, measure_envelope(subject, options, context))
    if work.campaign or not subject.folder:
        return result
    file = default_report_path(subject.folder)
    envelope_page(result, subject.manifest).write(file)
    return result.replace(report=str(file))


def measure_envelope(
    subject: Subject, options: EnvelopeOptions, context: JobContext, suspects: Collection[str] = ()
) -> Envelope:
    """Measures how far each disturbance or input can go before the agent fails too often.

    The result has its notices and says what it was measured on. The caller stores it. `suspects`
    names the coordinates that are known to cause failures, which a screening then prefers.
    """
    tolerate = options.tolerate or models.DEFAULT_TOLERATE
    spec, info = subject.manifest.spec, subject.manifest.environment
    rng, accept = stream_rng(spec.seed, RandomStream.ENVELOPE), [*spec.accept, *options.accept]
    scorer = Scorer(context.evaluator(subject.manifest, subject.folder, sensitivity=tolerate))
    draw = functools.partial(scorer.evaluator.draw_cases, rng=rng)
    sweep = Sweep(info.input_space, draw, scorer.score, rng)
    budget = _choose_budget(options.tests, tolerate, info)
    with context.counting("finding the limits", budget):
        counts_repeats = kinds.LIMITS_WITHHELD.code in accept
        screened = _run_screening(sweep, subject.manifest, tolerate, budget, suspects)
        result = _run_sweep(sweep, info, tolerate, budget - sweep.tests, counts_repeats)
    result = result.replace(screening=screened)
    notices = [*sample_notices(spec, info.input_space, 0, 0), *scorer.setup_notices()]
    notices = apply_waivers(result.with_notices(notices).notices, accept)
    return subject.stamp(result.replace(notices=notices), options)


def min_envelope_tests(space: InputSpace) -> int:
    """Returns the smallest budget that an envelope accepts; 0 if there is nothing to sweep."""
    return _MIN_TESTS_PER_RAY * len(build_rays(space))


def _run_screening(
    sweep: Sweep, manifest: Manifest, tolerate: float, budget: int, suspects: Collection[str] = ()
) -> Screening | None:
    """Chooses the rays that an envelope's `budget` is spent on; None if the coordinates are few."""
    if not _is_screened(sweep.space):
        return None
    tests = screening.screening_budget(len(sweep.rays), budget)
    affordable = _CURVES_SHARE * (budget - tests) / usual_tests_per_ray(tolerate)
    capacity = screening.Capacity(int(affordable), int(affordable / _MIN_SHARE_OF_USUAL_TESTS))
    found = screening.screen(sweep, tests, capacity, check_names(manifest.environment), suspects)
    return with_plain_words(found, manifest)


def with_plain_words(found: Screening, manifest: Manifest) -> Screening:
    """Returns a screening with the meaning and the unit of each coordinate."""
    units, effects = {c.name: c.unit for c in manifest.environment.input_space.coordinates}, []
    for effect in found.effects:
        meaning, unit = describe_coordinate(manifest.spec.env, effect.coordinate)
        effects.append(effect.replace(meaning=meaning, unit=units[effect.coordinate] or unit))
    return found.replace(effects=effects)


def _is_screened(space: InputSpace) -> bool:
    """Returns whether there are so many coordinates that an envelope screens them first."""
    return len(swept_columns(space)) > screening.MAX_UNSCREENED_COORDINATES


def _usual_budget(space: InputSpace, swept: int, tolerate: float) -> int:
    """Returns the least budget that detects failures on a tenth of each of `swept` rays."""
    screened = screening.usual_screening_tests(len(build_rays(space))) if _is_screened(space) else 0
    return screened + math.ceil(swept * usual_tests_per_ray(tolerate) / _CURVES_SHARE)


def _choose_budget(tests: int | None, tolerate: float, info: EnvironmentInfo) -> int:
    """Returns the stated `tests` or else a default, and refuses too few or nothing to sweep."""
    if not (rays := len(build_rays(info.input_space))):
        raise SetupError(
            "Nothing here has a range to sweep; give a disturbance or an input one, as the file "
            "from policyfuzz init does."
        )
    swept = min(rays, _DEFAULT_SWEPT_RAYS) if _is_screened(info.input_space) else rays
    fewest = _usual_budget(info.input_space, swept, tolerate)
    most = max(fewest, int(_MAX_USUAL_TESTS * rays / tolerate))
    usual = affordable_episodes(info, _DEFAULT_SECONDS, fewest, most)
    budget = tests or min(usual, _MAX_DEFAULT_TESTS)
    if budget < (least := min_envelope_tests(info.input_space)):
        raise SetupError(
            f"The coordinates have {format_count(rays, 'side')} to sweep, which takes at least "
            f"{least:,} tests; raise --tests."
        )
    return budget


def _run_sweep(
    sweep: Sweep, info: EnvironmentInfo, tolerate: float, budget: int, counts_repeats: bool
) -> Envelope:
    """Spends the budget on the curves, the mildest failure and the pairs, and returns them all."""
    others = _MILDEST_SHARE + (_SCREENING_SHARE + _MAP_SHARE if len(sweep.columns) > 1 else 0)
    spare = budget - len(sweep.chosen) * usual_tests_per_ray(tolerate)
    # The others' shares are of this, which is less than the budget if the curves need more.
    scaled = min(max(spare / others, _MIN_KEPT_SHARE * budget), budget)
    curves_budget = int(budget - others * scaled)
    curves = Curves(sweep, check_names(info), tolerate, curves_budget, counts_repeats)
    curves.measure()
    if sweep.invalid == sweep.tests:
        raise SetupError(f"The environment refused all {sweep.tests:,} cases.")
    likeliest_limits = {
        tested.ray: float(tested.ray.values[point])
        for tested in curves.rays
        if (point := curves.fit(tested).last_tolerable_point(0.5)) > 0
    }
    mildest_budget = int(_MILDEST_SHARE * scaled)
    searched = combinations.search_mildest_failure(sweep, mildest_budget)
    failing = searched.cases.inputs[0] if searched else sweep.nominal
    screening_budget = int(_SCREENING_SHARE * scaled)
    ranked, untried = combinations.screen_pairs(sweep, likeliest_limits, failing, screening_budget)
    maps = combinations.map_worst_pairs(sweep, ranked, int(_MAP_SHARE * scaled))
    mildest = combinations.confirm_mildest_failure(sweep, searched, mildest_budget, info)
    coordinates = sweep.space.coordinates
    result = Envelope(
        tolerate=tolerate,
        window_rate=window_rate(tolerate),
        tests=sweep.tests,
        nominal=curves.nominal,
        limits={coordinates[n].name: _coordinate_limits(sweep, curves, n) for n in sweep.columns},
        circumstances=[
            c.name
            for column, c in enumerate(coordinates)
            if column not in sweep.columns and (c.low is None or c.low != c.high)
        ],
        broken=dict(zip(check_names(info), sweep.broken.tolist(), strict=True)),
        pairs=maps,
        mildest=mildest,
    )
    notices = [*_limit_notices(result, curves, sweep.space), *_repeat_notices(curves)]
    if sweep.invalid:
        notices.append(kinds.VALUES_REFUSED(cases=format_count(sweep.invalid, "case")))
    if untried:
        notices.append(kinds.PAIRS_UNTRIED(pairs=format_count(untried, "pair")))
    return result.with_notices(notices)


def _coordinate_limits(sweep: Sweep, curves: Curves, column: int) -> Limits:
    """Returns the limits of the coordinate in a column, in each direction from nominal."""
    swept = {t.ray: curves.side(t) for t in curves.rays if t.ray.column == column}
    sides = {
        ray: swept.get(ray) or _unswept_side(ray) for ray in sweep.rays if ray.column == column
    }
    first = next(iter(sides))
    nominal = reported_value(first.coordinate, first.values[0])
    by_direction = {ray.direction: side for ray, side in sides.items()}
    below, above = by_direction.get(-1), by_direction.get(1)
    is_shown = bool(first.direction) and any(side.limit is not None for side in sides.values())
    low, high = (
        side.limit if side and side.limit is not None else nominal for side in (below, above)
    )
    return Limits(
        low=low if is_shown and isinstance(low, float) else None,
        high=high if is_shown and isinstance(high, float) else None,
        nominal=nominal,
        unit=first.coordinate.unit,
        log=first.coordinate.log,
        # Where nominal is an end of the range, nothing beyond it is known either.
        low_beyond_range=is_shown and (not below or below.beyond_range),
        high_beyond_range=is_shown and (not above or above.beyond_range),
        sides=list(sides.values()),
    )


def _unswept_side(ray: Ray) -> Side:
    """Returns a side that the screening has set aside, of which nothing is claimed."""
    return Side(
        end=reported_value(ray.coordinate, ray.values[-1]),
        limit=None,
        estimate=None,
        exceeded_by=None,
        beyond_range=False,
        breaks="",
        curve=[],
        set_aside=True,
    )


def _limit_notices(result: Envelope, curves: Curves, space: InputSpace) -> Iterator[Notice]:
    """Yields why limits are missing or coarse, with the budget that would help."""
    nominal, tolerable = result.nominal, format_percent(result.tolerate)
    needed = max(2 * result.tests, _usual_budget(space, len(curves.rays), result.tolerate))
    lacking = [
        name
        for name, limits in result.limits.items()
        if any(side.limit is None and not side.set_aside for side in limits.sides)
    ]
    if nominal.interval[0] > result.tolerate:
        yield kinds.FAILS_AT_NOMINAL(failures=nominal.count, cases=nominal.of, tolerable=tolerable)
    elif lacking:
        yield kinds.LIMITS_NOT_SHOWN(coordinates=lacking, tolerable=tolerable, needed=needed)
    coarse = [
        tested.ray.coordinate.name
        for tested in curves.rays
        if tested.shown >= 0
        and tested.claim.narrow.points > _WIDE_WINDOW_SHARE * len(tested.tests) + 1
    ]
    if coarse:
        yield kinds.WINDOWS_WIDE(coordinates=list(dict.fromkeys(coarse)), needed=needed)


def _repeat_notices(curves: Curves) -> Iterator[Notice]:
    """Yields notices about limits that are tighter or less certain because episodes repeated."""
    withheld, alike = [], []
    for tested in curves.rays:
        if tested.shown_with_repeats > tested.shown:
            withheld.append(tested.ray.coordinate.name)
        elif tested.shown >= 0 and 2 * len(tested.episodes) < tested.tests.sum():
            alike.append(tested.ray.coordinate.name)
    for kind, names in ((kinds.LIMITS_WITHHELD, withheld), (kinds.LIMITS_ON_REPEATS, alike)):
        if names:
            yield kind(coordinates=list(dict.fromkeys(names)))
