"""Checks a new agent against a stored campaign and that campaign's own agent."""

from pathlib import Path
from typing import Any

from policyfuzz.setups import Setup, stored_code
from policyfuzz_services.agent.bundle import Bundle, Description
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.target import WRAPPER_CHECK
from policyfuzz_services.domain.errors import ConflictError, SetupError
from policyfuzz_services.domain.jobs.triage import TriageFolder
from policyfuzz_services.domain.spec import NO_POLICY, PolicySpec, ResolvedSpec
from policyfuzz_services.jobs.regress import Regression, compare
from policyfuzz_services.jobs.triage.options import RegressOptions
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.code import LIVE, CodeAccess
from policyfuzz_services.runtime.files import refuse_unwritable, user_path, write_atomically
from policyfuzz_services.wiring.embedded import embedded


def regress(
    path: Path | str,
    agent: Any,
    *,
    statistics: Path | str | None = None,
    junit: Path | str | None = None,
    workers: int | None = None,
    trust_code: bool = False,
    old_agent: Any = None,
    **options: Any,
) -> Regression:
    """Runs a new agent on a campaign's stored cases, and tests whether it is the worse one.

    Args:
        agent: The new agent, in any form that `run` takes.
        junit: An .xml file to write.
        old_agent: The campaign's own agent, if that was passed to `run` as a function.
        **options: `cases`, `crashes`, `passes`, `alpha`, `strict`, `seed` and `env_seed`, and the
            other functions that were passed to `run`.
    """
    settings = RegressOptions.taken_from(options)
    code = stored_code(trust_code, options | {"agent": old_agent}, RegressOptions.model_fields)
    directory = CampaignDirectory(user_path(path))
    old = directory.manifest.spec.agent
    given = {"env": "stored", "agent": agent, "statistics": statistics, "workers": workers}
    setup = Setup.of(None, given, trust_code, live_prefix=f"{LIVE}new ")
    named = setup.stated.agent
    if named is None or named.source == NO_POLICY:
        raise SetupError("Name the new agent with --agent.")
    file = _junit_file(user_path(junit)) if junit else None
    old_bundle = directory.policies.get_policy(old.policy)
    try:
        triage, cautions = TriageFolder(directory.path).read(), []
    except SetupError as error:
        triage, cautions = None, [str(error)]

    # The user named the new agent's code, which says nothing for code that the campaign names.
    own = (named.source, *(wrapper.name for wrapper in named.wrappers or ()), WRAPPER_CHECK)
    code = CodeAccess(code.trusted, code.live | setup.code.live, named=own)
    with (
        embedded(directory.path.parent, code, setup.stated.workers) as backends,
        Runner(backends.simulation, backends.workers) as runner,
    ):
        before = Bundle.from_bytes(old_bundle).description
        new, bundle = _new_agent(setup, named, directory.manifest.spec, before, runner)
        backends.metrics.put_policy(old_bundle)
        new = new.replace(policy=backends.metrics.put_policy(bundle.to_bytes()))
        comparison = compare(directory, runner, new, settings, triage)
    if file:
        write_atomically(file, comparison.to_junit())
    return comparison.regression.with_cautions(cautions)


def _junit_file(file: Path) -> Path:
    # No file of a campaign ends so, and thus none can be overwritten.
    if file.suffix.lower() != ".xml" or file.is_dir():
        raise ConflictError(f"{file} should be a file whose name ends in .xml, such as junit.xml.")
    refuse_unwritable(file)
    return file


def _new_agent(
    setup: Setup, named: PolicySource, spec: ResolvedSpec, before: Description, runner: Runner
) -> tuple[PolicySpec, Bundle]:
    """What the user does not state about the new agent is as it was for the old one."""
    old = spec.agent
    if named.wrappers is None and old.wrappers:
        named = named.replace(wrappers=old.wrappers)
    converted = setup.convert(named, spec.env, runner.simulation.describe)
    bundle, cautions = converted.bundle, list(converted.cautions)
    now = bundle.description
    if bundle.graph and not named.frame_stack and now.frame_stack < before.frame_stack:
        bundle = PolicySource(source=named.source, frame_stack=before.frame_stack).applied_to(
            bundle
        )
    if before.normalisation and bundle.graph and not now.normalisation and not named.statistics:
        cautions.append(
            "The old agent has normalisation statistics and the new one has none; if it should, "
            "name them with --statistics."
        )
    stochastic = old.stochastic and not now.deterministic_because
    if "stochastic" in named.model_fields_set:
        stochastic = named.stochastic
    policy = PolicySpec(
        policy="",
        source=named.source,
        stochastic=stochastic,
        wrappers=named.wrappers or [],
        cautions=cautions,
    )
    return policy, bundle
