"""Draws random cases, for strategies and for measuring."""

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

_BLOCK = 4_096


def draw_cases(
    sample: Callable[[int, int], Array],
    spec: CampaignSettings,
    count: int,
    rng: np.random.Generator,
) -> Cases:
    """Draws independently, so with repeats. `sample(count, seed)` is the environment's own."""
    return Cases.of(sample(count, int(rng.integers(2**63))), draw_env_seeds(spec, count, rng))


def draw_env_seeds(spec: CampaignSettings, count: int, rng: np.random.Generator) -> Array:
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
    """Each `block` is another sample, and none is a strategy's."""
    rng = stream_rng(spec.seed, RandomStream.MEASURING, block)
    return draw_cases(functools.partial(simulation.sample, spec.agent_env), spec, count, rng)


def draw_distinct_cases(
    simulation: Simulation,
    spec: CampaignSettings,
    count: int,
    first_block: int = SampleBlock.ESTIMATE,
) -> Iterator[Cases]:
    """Yields `count` random cases, none twice; fewer if the environment has no more."""
    seen, size = HashSet(), min(_BLOCK, count)
    for block in itertools.count(first_block):
        drawn = draw_sample_block(simulation, spec, size, block)
        new = drawn[seen.add(drawn.hashes())][:count]
        if len(new):
            yield new
        count -= len(new)
        if not count or (size == _BLOCK and not len(new)):
            return
        size = min(_BLOCK, count) if len(new) == size else _BLOCK


def sample_notices(
    spec: CampaignSettings, space: InputSpace, asked: int, drawn: int
) -> list[Notice]:
    """Returns what a rate on distinct random cases leaves out."""
    notices = [FEW_CASES(cases=drawn)] if drawn < asked else []
    if has_fixed_env_seed(spec, space):
        notices.append(ONE_ENV_SEED(seed=spec.env_seed))
    return notices


def held_out_notices(spec: CampaignSettings, space: InputSpace) -> list[Notice]:
    """Returns what a measurement on a stored campaign's held-out cases leaves out."""
    return [HELD_OUT_ONE_SEED(seed=spec.env_seed)] if has_fixed_env_seed(spec, space) else []


def has_fixed_env_seed(spec: CampaignSettings, space: InputSpace) -> bool:
    """Returns whether all cases share an environment seed, which no input takes the place of."""
    return not spec.vary_env_seed and space.coordinates[0].kind != "seed"


def refuse_biased_sampling(spec: CampaignSettings, space: InputSpace) -> None:
    """Leaving out repeats would count a rare choice as much as a common one."""
    if math.isfinite(space.size) and not spec.vary_env_seed:
        for coordinate in (c for c in space.coordinates if not c.is_uniform):
            raise SetupError(
                f"With one environment seed, cases repeat, and counting each once would ignore the "
                f"distribution of {coordinate.name!r}; pass --env-seed vary."
            )
