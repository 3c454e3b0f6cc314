"""Draws random cases for strategies and measurements, under one rule for environment seeds."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.campaigns import FEW_CASES, HELD_OUT_ONE_SEED, ONE_ENV_SEED
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import HashSet, RandomStream, SampleBlock, stream_rng
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.spec import CampaignSettings, ResolvedSpec

_BLOCK_SIZE = 4_096


def draw_cases(
    sample: Callable[[int, int], Array],
    spec: CampaignSettings,
    count: int,
    rng: np.random.Generator,
) -> Cases:
    """Returns independent random cases, among which some may repeat.

    `sample(count, seed)` returns random inputs from the environment's own distribution.
    """
    return Cases.of(sample(count, int(rng.integers(2**63))), draw_env_seeds(spec, count, rng))


def draw_env_seeds(spec: CampaignSettings, count: int, rng: np.random.Generator) -> Array:
    """Returns random environment seeds if the spec varies them, and else copies of its one seed."""
    if spec.vary_env_seed:
        return rng.integers(2**31, size=count)
    return np.full(count, spec.env_seed, dtype=np.int64)


def held_out_spec(spec: ResolvedSpec) -> ResolvedSpec:
    """Returns a campaign's spec for fresh cases, each of which gets its own environment seed.

    A campaign with another seed than the default has had it fixed by its user, and keeps it.
    """
    return spec.replace(vary_env_seed=spec.vary_env_seed or not spec.env_seed)


def draw_sample_block(
    simulation: Simulation, spec: CampaignSettings, count: int, block: int = SampleBlock.PREFLIGHT
) -> Cases:
    """Returns random cases that depend only on the spec's seed and the number `block`.

    Blocks are independent of each other, and of the cases that a strategy draws.
    """
    rng = stream_rng(spec.seed, RandomStream.MEASURING, block)
    return draw_cases(functools.partial(simulation.sample, spec.agent_env), spec, count, rng)


def draw_distinct_cases(
    simulation: Simulation,
    spec: CampaignSettings,
    count: int,
    first_block: int = SampleBlock.ESTIMATE,
) -> Iterator[Cases]:
    """Yields `count` random cases, none twice; fewer if the environment has no more."""
    seen, size = HashSet(), min(_BLOCK_SIZE, count)
    for block in itertools.count(first_block):
        drawn = draw_sample_block(simulation, spec, size, block)
        new = drawn[seen.add(drawn.hashes())][:count]
        if len(new):
            yield new
        count -= len(new)
        if not count or (size == _BLOCK_SIZE and not len(new)):
            return
        size = min(_BLOCK_SIZE, count) if len(new) == size else _BLOCK_SIZE


def sample_notices(
    spec: CampaignSettings, space: InputSpace, asked: int, drawn: int
) -> list[Notice]:
    """Returns notices if fewer distinct cases were drawn than asked for, or all share one seed."""
    notices = [FEW_CASES(cases=drawn)] if drawn < asked else []
    if has_fixed_env_seed(spec, space):
        notices.append(ONE_ENV_SEED(seed=spec.env_seed))
    return notices


def held_out_notices(spec: CampaignSettings, space: InputSpace) -> list[Notice]:
    """Returns a notice if all of a stored campaign's held-out cases share one environment seed."""
    return [HELD_OUT_ONE_SEED(seed=spec.env_seed)] if has_fixed_env_seed(spec, space) else []


def has_fixed_env_seed(spec: CampaignSettings, space: InputSpace) -> bool:
    """Returns whether all cases share an environment seed, which no input takes the place of."""
    return not spec.vary_env_seed and space.coordinates[0].kind != "seed"


def refuse_biased_sampling(spec: CampaignSettings, space: InputSpace) -> None:
    """Raises `SetupError` if drawing only distinct cases would distort the declared distributions.

    In a finite space with one environment seed, a rare choice would count as much as a common one.
    """
    weighted = [coordinate.name for coordinate in space.coordinates if not coordinate.is_uniform]
    if weighted and math.isfinite(space.size) and not spec.vary_env_seed:
        raise SetupError(
            "With one environment seed, cases repeat, and counting each once would ignore the "
            f"distribution of {weighted[0]!r}; pass --env-seed vary."
        )
