"""Builds the request of a regression gate, which converts the new agent on the user's side."""

from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.target_environment import WRAPPER_CHECK
from policyfuzz_services.campaign_file.setup import Setup, stored_code
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import LIVE_PREFIX, NO_POLICY, PolicySpec
from policyfuzz_services.jobs.own_adapters import is_robot_file
from policyfuzz_services.jobs.regress.models import RegressSpec
from policyfuzz_services.jobs.request import AnyJob, Host, Request, take_spec_fields
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.runtime.yaml_files import read_yaml


def regress_request(job: AnyJob, arguments: dict[str, Any], server: str | None) -> Request:
    """Returns the request to run the user's `agent` against that of a stored campaign."""
    fields = take_spec_fields(job, arguments)
    trust_code = arguments.pop("trust_code", False)
    new = {key: arguments.pop(key, None) for key in ("agent", "statistics", "workers")}
    old_agent = arguments.pop("old_agent", None)
    old_code = stored_code(trust_code, arguments | {"agent": old_agent})
    if is_robot_file(new["agent"]):
        return _own_adapter_request(job, fields, new, old_code, trust_code)
    file = _take_agent_file(new)
    setup = Setup.of(file, new | {"env": "stored"}, trust_code, live_prefix=f"{LIVE_PREFIX}new ")
    source = setup.stated.agent
    if source is None or source.source == NO_POLICY:
        raise SetupError("Name the new agent with --agent.")
    settings: dict[Any, object] = {
        "wrappers": source.wrappers is not None,
        "stochastic": "stochastic" in source.model_fields_set,
        "frame_stack": source.frame_stack,
        "statistics": source.statistics,
    }

    def build(host: Host) -> RegressSpec:
        """Converts and uploads the new agent for the campaign's environment; returns the spec."""
        spec = host.manifest(fields["campaign"]).spec
        wrappers = (spec.agent.wrappers or None) if source.wrappers is None else source.wrappers
        converted = setup.convert(source.replace(wrappers=wrappers), spec.env, host.describe)
        policy = PolicySpec(
            policy=host.upload(converted.bundle.to_bytes()),
            source=source.source,
            stochastic=source.stochastic,
            wrappers=source.wrappers or [],
            notices=converted.notices,
        )
        stated = [key for key, is_stated in settings.items() if is_stated]
        return RegressSpec(agent=policy, stated=stated, **fields)

    # The user named the new agent's code, which says nothing for code that the campaign names.
    named = (source.source, *(wrapper.name for wrapper in source.wrappers or ()), WRAPPER_CHECK)
    code = CodeAccess(trust_code, old_code.live | setup.code.live, named=named)
    return Request(job, build, code, setup.stated.workers)


def _own_adapter_request(
    job: AnyJob, fields: dict[str, Any], new: dict[str, Any], code: CodeAccess, trust_code: bool
) -> Request:
    """Returns the request for a new agent that a robot's campaign file connects and sets up."""
    setup = Setup.of(new.pop("agent"), new | {"validator": NO_POLICY}, trust_code)

    def build(host: Host) -> RegressSpec:
        """Converts and uploads the new agent and its robot, and returns the spec."""
        spec = setup.spec(host.upload, host.describe)
        if not spec.agent:
            raise SetupError("The new agent's file names no agent.")
        stated: Any = ["wrappers", "stochastic", "frame_stack", "statistics"]
        return RegressSpec(agent=spec.agent, env=spec.env, stated=stated, **fields)

    return Request(job, build, code, setup.stated.workers)


def _take_agent_file(arguments: dict[str, Any]) -> Path | None:
    """Removes `agent` from the arguments and returns it, if it is a file of the agent's keys."""
    agent = arguments["agent"]
    if not (isinstance(agent, str | Path) and Path(agent).suffix.lower() in (".yaml", ".yml")):
        return None
    file = expand_user_path(arguments.pop("agent"))
    # Any other key would seem to count, although the campaign fixes it.
    if others := read_yaml(file).keys() - {"agent"}:
        raise SetupError(
            f"The new agent runs in the campaign's set-up, so {file} should have only the key "
            f"`agent`; remove `{min(others)}` from a copy of it."
        )
    return file
