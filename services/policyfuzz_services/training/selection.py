"""Chooses among a recipe's checkpoints by their measured failure rates, and bundles the choice."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.sb3_checkpoint import read_checkpoint
from policyfuzz_services.agent.conversion.sb3_export import export_checkpoint
from policyfuzz_services.agent.conversion.vec_normalize import NormStats
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.spec import CampaignSettings, EnvironmentSpec, PolicySpec
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.rollout.random_cases import draw_distinct_cases
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.identity import library_versions
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.training.recipes import Recipe
from policyfuzz_services.training.trainer import checkpoint_steps, saved_checkpoints
from policyfuzz_services.wiring.embedded import embedded_backends

# The choice favours a lucky sample, so the figures that are kept come from another, larger one.
_CHOICE_SEED, _REPORT_SEED = 1, 2
_REPORT_FACTOR = 4


@dataclass(frozen=True)
class Measurement:
    """A policy's failure rate, and the medians of its extras, over `tests` random cases."""

    tests: int
    failure_rate: float
    medians: dict[str, float]


def select_checkpoint(recipe: Recipe, folder: Path, say: Callable[[str], None]) -> Bundle:
    """Returns the acceptable checkpoint whose failure rate is nearest the target, as a bundle.

    The later checkpoint wins a tie. The bundle records its recipe and a fresh measurement.
    """
    with embedded_backends(folder, CodeAccess()) as backends:
        ranked = []
        saved = saved_checkpoints(folder)
        for end in range(len(saved))[-recipe.candidates :]:
            checkpoint = saved[end]
            bundle = _average_checkpoints(saved[: end + 1][-recipe.averaged :])
            measured = _measure(recipe, bundle, backends, _CHOICE_SEED, recipe.trials)
            rates = [measurement.failure_rate for measurement in measured.values()]
            say(f"{checkpoint.name} fails on {' and '.join(map(format_percent, rates))}")
            if all(_is_acceptable(recipe, measurement) for measurement in measured.values()):
                miss = abs(float(np.mean(rates)) - recipe.target_failure_rate)
                ranked.append((miss, -checkpoint_steps(checkpoint), bundle))
        if not ranked:
            low, high = recipe.accepted_failure_rates
            raise SetupError(
                f"No checkpoint in {folder} fails on {format_percent(low)} to "
                f"{format_percent(high)} of random cases and makes enough headway; train again "
                "with another --seed."
            )
        _, negated_steps, bundle = min(ranked, key=lambda entry: entry[:2])
        measured = _measure(recipe, bundle, backends, _REPORT_SEED, _REPORT_FACTOR * recipe.trials)
    provenance = {
        "recipe": asdict(recipe),
        "chosen_step": -negated_steps,
        "chosen_by": "the failure rate nearest target_failure_rate, on other cases than these",
        "measured": {name: asdict(measurement) for name, measurement in measured.items()},
        "versions": library_versions(),
    }
    plain = json.loads(json.dumps(provenance, default=_format_call))
    return bundle.with_description(provenance=plain)


def _average_checkpoints(folders: list[Path]) -> Bundle:
    """Returns a bundle with the checkpoints' mean weights and the last one's statistics."""
    loaded = [read_checkpoint(folder / "model.zip", trust_code=False) for folder in folders]
    weights = [checkpoint.policy.state_dict() for checkpoint in loaded]
    means = {name: torch.stack([state[name] for state in weights]).mean(0) for name in weights[0]}
    loaded[-1].policy.load_state_dict(means)
    bundle, statistics = export_checkpoint(loaded[-1]), folders[-1] / "vecnormalize.pkl"
    return NormStats.read(statistics).attach_to(bundle) if statistics.exists() else bundle


def _format_call(make_env: "partial[object]") -> str:
    """Returns a partial function as the text of its call, for the recipe that a bundle records."""
    keywords = [f"{key}={value!r}" for key, value in make_env.keywords.items()]
    return f"{make_env.func.__name__}({', '.join([*map(repr, make_env.args), *keywords])})"


def _measure(
    recipe: Recipe, bundle: Bundle, backends: Backends, seed: int, count: int
) -> dict[str, Measurement]:
    """Measures a bundle on `count` random cases, with environment seed 0 and with varied seeds."""
    policy = PolicySpec(policy=backends.metrics.put_policy(bundle.to_bytes()))
    measured = {}
    with Runner(backends.simulation, backends.workers) as runner:
        for name, vary in (("env_seed_0", False), ("env_seed_vary", True)):
            env = EnvironmentSpec(name=recipe.benchmark, **recipe.env)
            spec = CampaignSettings(env=env, seed=seed, vary_env_seed=vary)
            batches = draw_distinct_cases(runner.simulation, spec, count)
            results = Results.concatenate([runner.run(env, policy, cases) for cases in batches])
            if error := next(filter(None, results.errors), None):
                raise EpisodeError(error)
            medians = {key: float(np.median(results.extras[key])) for key in recipe.least_medians}
            measured[name] = Measurement(count, float(results.crashed.mean()), medians)
    return measured


def _is_acceptable(recipe: Recipe, measurement: Measurement) -> bool:
    """Whether a measurement meets the recipe's bounds on the failure rate and the medians."""
    low, high = recipe.accepted_failure_rates
    medians = measurement.medians
    far_enough = all(medians[key] >= least for key, least in recipe.least_medians.items())
    return far_enough and low <= measurement.failure_rate <= high
