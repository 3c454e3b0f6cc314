"""Builds the request of a comparison, with each folder of checkpoints replaced by its files."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.agent.conversion.rl_zoo import list_checkpoints
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.spec import ANY_NAME, LIVE_PREFIX, NO_POLICY
from policyfuzz_services.jobs import request
from policyfuzz_services.jobs.compare.models import CompareSpec
from policyfuzz_services.jobs.own_adapters import is_robot_file
from policyfuzz_services.jobs.request import AnyJob, Host, Request
from policyfuzz_services.runtime.files import expand_user_path

_SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors")


def compare_request(job: AnyJob, arguments: dict[str, Any], server: str | None) -> Request:
    """Returns the request to rank the user's `agents` in the set-up of the campaign `file`."""
    file = arguments.pop("file", None)
    if file and expand_user_path(file).is_dir():
        raise SetupError(f"{file} should be a campaign file; name checkpoints with --agent.")
    if "time" in arguments or "agent" in arguments:
        raise SetupError("A comparison takes `agents`, and its budget in `tests`.")
    names, agents = zip(*list_agents(arguments.pop("agents", ())), strict=True)
    fields = request.take_spec_fields(job, arguments)
    files = {place: agent for place, agent in enumerate(agents) if is_robot_file(agent)}
    own_setups = {place: _set_up_file(file, arguments) for place, file in files.items()}
    plain = {place: agent for place, agent in enumerate(agents) if place not in files}
    if plain:
        setup, sources = _set_up_agents(file, tuple(plain.values()), arguments)
    else:
        setup, sources = _set_up_file(file, arguments) if file else own_setups[0], []
    out = fields.get("out") or job.new_folder(setup)

    def build(host: Host) -> CompareSpec:
        """Converts and uploads every agent, and returns the comparison's spec."""
        spec, policies, envs = setup.spec(host.upload, host.describe), [], []
        source_at = dict(zip(plain, sources, strict=True))
        for place, name in enumerate(names):
            try:
                own = own_setups[place].spec(host.upload, host.describe) if place in files else spec
                policy = own.agent
                # The first of the plain agents is the spec's own.
                if place in plain and place != min(plain):
                    policy = setup.policy(source_at[place], spec.env, host.upload, host.describe)
                if not policy:
                    raise SetupError("The file names no agent.")
            except SetupError as error:
                raise SetupError(f"{name}: {error}") from error
            policies.append(policy)
            envs.append(own.env)
        return CompareSpec(
            spec=spec,
            agents=policies,
            names=list(names),
            envs=envs if files else [],
            fix_env_seed=request.fixes_env_seed(setup),
            out=out,
        )

    advice = request.repeat_command_advice(server, out)
    return Request(job, build, setup.code, setup.stated.workers, how_to_continue=lambda: advice)


def _set_up_file(file: Path | str, arguments: dict[str, Any]) -> Setup:
    """Returns the set-up of a campaign file with its own agent, under the comparison's options."""
    options = {key: value for key, value in arguments.items() if key != "trust_code"}
    return Setup.of(file, options | {"validator": NO_POLICY}, arguments.get("trust_code", False))


def _set_up_agents(
    file: Path | str | None, agents: tuple[Any, ...], arguments: dict[str, Any]
) -> tuple[Setup, list[PolicySource]]:
    """Returns the set-up with the first agent, and the sources of all the agents.

    Each agent runs with the settings of the file's own agent, apart from its statistics.
    """
    trust_code = arguments.pop("trust_code", False)
    shared = {"env": ANY_NAME, "statistics": arguments.pop("statistics", None)}
    inherited = Setup.of(file, {"env": ANY_NAME}, trust_code).stated.agent if file else None
    sources, live = [], dict[str, Any]()
    for number, agent in enumerate(agents, 1):
        prefix = f"{LIVE_PREFIX}{number} "
        alone = Setup.of(None, shared | {"agent": agent}, trust_code, live_prefix=prefix)
        assert alone.stated.agent
        if alone.stated.agent.source == NO_POLICY:
            raise SetupError("Each --agent should name a policy.")
        sources.append(alone.stated.agent.set_up_like(inherited))
        live |= alone.live
    first = sources[0].model_dump(exclude_unset=True)
    setup = Setup.of(file, arguments | {"agent": first, "validator": NO_POLICY}, trust_code)
    return replace(setup, live=setup.live | live), sources


def list_agents(agents: Any) -> list[tuple[str, Any]]:
    """Returns each agent with its name, which for a file is its path as the user gave it."""
    given = agents if isinstance(agents, list | tuple) else [agents]
    named = [pair for number, agent in enumerate(given, 1) for pair in _expand_agent(agent, number)]
    if len(named) < 2:
        raise SetupError(
            "A comparison needs two agents; repeat --agent, or name a folder of checkpoints."
        )
    if len(named) > limits.COMPARED_AGENTS:
        raise LimitError(
            f"There are {len(named):,} agents to compare; the limit is {limits.COMPARED_AGENTS}."
        )
    return named


def _expand_agent(agent: Any, number: int) -> Iterator[tuple[str, Any]]:
    """Yields the name and the agent; for a folder of checkpoints, those of each checkpoint."""
    keys = dict(agent) if isinstance(agent, Mapping) else {"source": agent}
    if not isinstance(source := keys.get("source"), str | Path):
        yield getattr(source, "__name__", f"agent {number}"), agent
    elif (
        source
        and (folder := expand_user_path(source)).is_dir()
        and (checkpoints := _find_checkpoints(folder))
    ):
        yield from ((str(path), keys | {"source": str(path)}) for path in checkpoints)
    else:
        yield str(source), agent


def _find_checkpoints(folder: Path) -> list[Path]:
    """Returns the checkpoints in a folder or its subfolders; none for one agent's own folder."""
    if not (files := _policy_files(folder)):
        files = [file for part in folder.glob("[!.]*/") for file in _policy_files(part)]
    elif len(files) == 1:
        return []
    return sorted(files, key=_natural_order_key)


def _policy_files(folder: Path) -> list[Path]:
    """Returns the files directly in a folder that may hold a policy."""
    others = [file for file in folder.glob("*") if file.suffix.lower() in _SUFFIXES]
    return [file for file in [*list_checkpoints(folder), *others] if not file.name.startswith(".")]


def _natural_order_key(path: Path) -> str:
    """Returns a key that sorts model_900 before model_1000."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
