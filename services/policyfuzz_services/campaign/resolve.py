"""Turns a campaign's spec into its manifest, by settling every default once."""

from contextlib import suppress
from datetime import datetime, timezone

import numpy as np

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.services import FuzzerSetup, PolicyStore, StrategyPlan
from policyfuzz_services.domain.spec import NO_POLICY, CampaignSpec, PolicySpec, ResolvedSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.robot.suite.resolution import with_resolved_suite
from policyfuzz_services.rollout.random_cases import draw_sample_block
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.identity import with_current_versions

DEFAULT_SECONDS = 60.0
_MIN_BATCHES, _MIN_EFFICIENT_BATCHES = 40, 12
_LENGTH_SAMPLES = 11
_MIN_LAG, _MAX_LAG = 3, 8


def resolve(spec: CampaignSpec, backends: Backends) -> Manifest:
    """Returns the manifest of a spec, with its policies stored and every default filled in.

    No default depends on the number of workers, so that neither do the results.
    """
    spec = with_resolved_suite(spec, backends.simulation.describe)
    info = backends.simulation.describe(env := spec.agent_env)
    agent = resolve_policy(spec.agent, info.default_agent, backends.metrics)
    if agent is None:
        raise SetupError(f"{env.name!r} has no bundled agent; name yours with --agent.")
    time = None if spec.tests else spec.time or DEFAULT_SECONDS
    expected_tests = spec.tests or int((time or 0) * info.nominal_rate)
    sizes = resolve_sizes(spec, info, expected_tests)
    if 8 * sizes["batch_size"] * info.input_space.dim > limits.BATCH_BYTES:
        raise LimitError(
            f"A batch's inputs may take {limits.BATCH_BYTES // limits.MIB} MiB; lower batch_size."
        )
    defaults = {
        "agent": agent,
        "validator": resolve_policy(spec.validator, info.default_validator, backends.metrics),
        "strategy": spec.strategy or ("portfolio" if info.input_space.mutable.any() else "random"),
        "time": time,
    }
    resolved = ResolvedSpec.model_validate(dict(spec) | defaults | sizes)
    plan = _plan_strategy(resolved, info, backends)
    manifest = Manifest(
        spec=resolved.replace(settings={resolved.strategy: plan.settings}),
        environment=info,
        versions={},
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        status="queued",
    )
    return with_current_versions(manifest, backends.code)


def resolve_sizes(spec: CampaignSpec, info: EnvironmentInfo, expected_tests: int) -> dict[str, int]:
    """Returns the batch size, the lag and the initial corpus size: the spec's, or defaults."""
    batch_size = spec.batch_size or _default_batch_size(expected_tests, info)
    # The same share of the budget is in flight as with the least lag and the fewest batches.
    lag = _MIN_LAG * expected_tests // (_MIN_BATCHES * batch_size)
    return {
        "batch_size": batch_size,
        "lag": spec.lag or min(max(lag, _MIN_LAG), _MAX_LAG),
        "initial_size": spec.initial_size or max(1, min(info.initial_size, expected_tests // 10)),
    }


def resolve_policy(
    given: PolicySpec | None, default: str | None, store: PolicyStore
) -> PolicySpec | None:
    """Returns the given or else the default policy, after storing it if it is a bundled agent.

    Returns None if there is no such policy, or if the spec says "none".
    """
    policy = given or PolicySpec(policy=default or NO_POLICY)
    if policy.policy == NO_POLICY:
        return None
    if bundled := bundled_agents().get(policy.policy):
        return policy.replace(policy=store.put_policy(bundled.read_bytes()), source=policy.policy)
    if not given:
        raise SetupError(f"The bundled agent {default!r} is missing; install policyfuzz again.")
    return policy


def _plan_strategy(spec: ResolvedSpec, info: EnvironmentInfo, backends: Backends) -> StrategyPlan:
    """Returns the strategy's resolved settings, and what it needs from each rollout.

    A pause that most episodes never reach is planned again, with their median length as the
    horizon.
    """
    plan = backends.fuzzer.plan(FuzzerSetup(spec=spec, environment=info))
    if plan.needs.pause_step is None:
        return plan
    cases = draw_sample_block(backends.simulation, spec, _LENGTH_SAMPLES)
    with Runner(backends.simulation, spec.workers or backends.workers) as runner:
        results = runner.run(spec.env, spec.agent, cases)
    lengths = results.steps[results.complete]
    if len(lengths) and (median := int(np.median(lengths))) <= plan.needs.pause_step:
        # A pause that the user set may lie beyond that horizon, and then stands.
        with suppress(SetupError):
            shorter = info.replace(horizon=median)
            return backends.fuzzer.plan(FuzzerSetup(spec=spec, environment=shorter))
    return plan


def _default_batch_size(expected_tests: int, info: EnvironmentInfo) -> int:
    """Returns a batch size that is fast, yet lets the strategy act on feedback many times."""
    efficient = min(info.efficient_batch_size, expected_tests // _MIN_EFFICIENT_BATCHES)
    size = max(expected_tests // _MIN_BATCHES, efficient)
    return max(1, min(info.parallel_episodes, size))
