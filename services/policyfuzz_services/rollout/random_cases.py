"""Random cases for measuring a policy, outside any strategy."""

import itertools
from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import Rollout, Simulation
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.domain.spec import CampaignSettings, PolicySpec
from policyfuzz_services.rollout.runner import Runner

# Apart from the streams that a strategy takes from the same seed.
_STREAM = 3
_BLOCK = 4_096


def draw_cases(simulation: Simulation, spec: CampaignSettings, count: int, block: int = 0) -> Cases:
    """Draws independently, so with repeats; each `block` is another sample."""
    rng = np.random.default_rng([spec.seed, _STREAM, block])
    inputs = simulation.sample(spec.env, count, int(rng.integers(2**63)))
    return Cases.of(
        inputs, rng.integers(2**31, size=count) if spec.vary_env_seed else spec.env_seed
    )


def distinct_cases(
    simulation: Simulation, spec: CampaignSettings, count: int, first_block: int = 1
) -> Iterator[Cases]:
    """Yields `count` random cases, none twice; fewer if the environment has no more.

    By default they are other than those of the preflight.
    """
    seen, size = HashSet(), min(_BLOCK, count)
    for block in itertools.count(first_block):
        drawn = draw_cases(simulation, spec, size, block)
        new = drawn[seen.add(drawn.hashes())][:count]
        if len(new):
            yield new
        count -= len(new)
        if not count or (size == _BLOCK and not len(new)):
            return
        size = min(_BLOCK, count) if len(new) == size else _BLOCK


def random_results(
    runner: Runner, spec: CampaignSettings, policy: PolicySpec, count: int
) -> Iterator[tuple[Cases, Results]]:
    for cases in distinct_cases(runner.simulation, spec, count):
        yield cases, runner.run(Rollout(env=spec.env.seen_by(policy), policy=policy, cases=cases))


def sample_cautions(spec: CampaignSettings, space: InputSpace, asked: int, drawn: int) -> list[str]:
    """What a rate on distinct random cases leaves out."""
    cautions = []
    if drawn < asked:
        cautions.append(
            f"There {'is' if drawn == 1 else 'are'} only {drawn:,} different "
            f"case{'s' * (drawn != 1)}, and none is counted twice."
        )
    if not spec.vary_env_seed and space.coordinates[0].kind != "seed":
        cautions.append(
            f"Every case has the environment seed {spec.env_seed}, so this holds for that seed "
            "alone; --env-seed vary draws a new one for each."
        )
    return cautions
