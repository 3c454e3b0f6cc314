"""Starts and steps an episode with no policy, to try a declaration out."""

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, Episodes
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, Spaces, TensorSpec

_TRIES = 1_000


def valid_start(environment: Environment, physics: list[Physics]) -> Episodes:
    """Starts one random case that the environment accepts; `physics` then holds its own."""
    for seed, inputs in enumerate(environment.sample(_TRIES, np.random.default_rng(0))):
        physics.clear()
        episode = environment.start_with_physics(Cases.of(inputs[None], seed), physics.append)
        if episode.first.outcomes[0] != Outcome.INVALID:
            return episode
        episode.close()
    raise SetupError(f"The environment refused all of {_TRIES:,} random inputs as invalid.")


def idle_action(spaces: Spaces, observations: Arrays | None = None) -> Array:
    """Returns a batch of one: zeros as far as the bounds allow, or else an allowed choice."""
    spec = spaces.action
    if spec.kind == "box":
        return np.asarray(np.clip(np.zeros(spec.shape), *spec.bounds()), spec.dtype)[None]
    return random_action(spec, (observations or {}).get(ACTION_MASK), np.random.default_rng(0))


def random_action(spec: TensorSpec, mask: Array | None, rng: np.random.Generator) -> Array:
    low, high = spec.bounds()
    if spec.kind == "box":
        is_bounded = np.isfinite(high - low)
        uniform = np.where(is_bounded, low, -1) + rng.random(spec.shape) * np.where(
            is_bounded, high - low, 2
        )
        return np.asarray(np.clip(uniform, low, high), spec.dtype)[None]
    scores = rng.random(sum(spec.choices))
    if mask is not None and mask.size == scores.size:
        scores += mask.ravel()
    chosen = [group.argmax() for group in np.split(scores, np.cumsum(spec.choices)[:-1])]
    return np.asarray(low + np.reshape(chosen, spec.shape), spec.dtype)[None]
