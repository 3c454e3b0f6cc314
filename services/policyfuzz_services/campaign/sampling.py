"""Random cases for measuring a policy, outside any strategy."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.campaign.crew import Crew
from policyfuzz_services.core.records import Cases, Results
from policyfuzz_services.core.services import Job, Simulation
from policyfuzz_services.core.spec import CampaignSettings, PolicySpec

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


def random_results(
    crew: Crew, spec: CampaignSettings, policy: PolicySpec, count: int
) -> Iterator[tuple[Cases, Results]]:
    """Runs the policy on `count` random cases, other than those of the preflight."""
    for start in range(0, count, _BLOCK):
        cases = draw_cases(crew.simulation, spec, min(_BLOCK, count - start), 1 + start // _BLOCK)
        yield cases, crew.run(Job(env=spec.env.seen_by(policy), policy=policy, cases=cases))
