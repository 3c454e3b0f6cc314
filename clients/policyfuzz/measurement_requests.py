"""The requests of estimate, envelope, compare and signoff. `api` documents the arguments."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyfuzz.job_requests import Host, Place, Request, on_stored, path_text
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.campaign_file.live_objects import take_live_objects
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spec import ANY_NAME, LIVE_PREFIX, NO_POLICY
from policyfuzz_services.jobs.compare.models import CompareSpec
from policyfuzz_services.jobs.compare.request import listed_agents
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.jobs.envelope.models import EnvelopeOptions, EnvelopeSpec
from policyfuzz_services.jobs.estimate.models import EstimateOptions, EstimateSpec
from policyfuzz_services.jobs.measurement import MeasurementSpec
from policyfuzz_services.jobs.signoff.models import SignoffOptions, SignoffSpec
from policyfuzz_services.runtime.files import expand_user_path, generate_name

_CAMPAIGN_FILES = (".yaml", ".yml", ".json", ".toml")


def estimate(
    file: Place | None = None,
    *,
    folder: Place | None = None,
    out: Place | None = None,
    junit: Place | None = None,
    **rest: Any,
) -> Request:
    options = _options(EstimateOptions, rest)
    stated = {"options": options, "out": path_text(out or folder), "junit": path_text(junit)}
    return _measuring("estimate", EstimateSpec, file, stated, rest)


def envelope(file: Place | None = None, *, out: Place | None = None, **rest: Any) -> Request:
    if rest.get("time") is not None:
        raise SetupError("An envelope needs a fixed number of tests; give one with --tests.")
    stated = {"options": _options(EnvelopeOptions, rest), "out": path_text(out)}
    return _measuring("envelope", EnvelopeSpec, file, stated, rest)


def signoff(
    file: Place | None = None, *, out: Place | None = None, junit: Place | None = None, **rest: Any
) -> Request:
    options = SignoffOptions.taken_from(rest)
    stated = {"options": options, "out": path_text(out), "junit": path_text(junit)}
    return _measuring("signoff", SignoffSpec, file, stated, rest)


def compare(
    file: Place | None = None,
    agents: Sequence[Any] = (),
    *,
    out: Place | None = None,
    trust_code: bool = False,
    **rest: Any,
) -> Request:
    if file and expand_user_path(file).is_dir():
        raise SetupError(f"{file} should be a campaign file; name checkpoints with --agent.")
    if rest.get("time") is not None or rest.get("agent") is not None:
        raise SetupError("A comparison takes `agents`, and its budget in `tests`.")
    named = listed_agents(agents)
    setup, sources = _with_agents(file, [agent for _, agent in named], rest, trust_code)
    place = path_text(out) or _new_folder(setup, "compare")

    def build(host: Host) -> JobParameters:
        spec = setup.spec(host.upload, host.describe)
        assert spec.agent
        others = []
        for (name, _), own in zip(named[1:], sources[1:], strict=True):
            try:
                others.append(setup.policy(own, spec.env, host.upload, host.describe))
            except SetupError as error:
                raise SetupError(f"{name}: {error}") from error
        return CompareSpec(
            spec=spec,
            agents=[spec.agent, *others],
            names=[name for name, _ in named],
            fix_env_seed=_fixes_env_seed(setup),
            out=place,
        )

    return Request("compare", build, setup.code, setup.stated.workers, place)


def _with_agents(
    file: Place | None, agents: list[Any], rest: dict[str, Any], trust_code: bool
) -> tuple[Setup, list[PolicySource]]:
    """The set-up has the first agent. All run as the file's own does, but for its statistics."""
    given = {"env": ANY_NAME, "statistics": rest.pop("statistics", None)}
    sources, live = [], dict[str, Any]()
    inherited = None
    if file:
        inherited = Setup.of(file, {"env": ANY_NAME}, trust_code).stated.agent
    for number, agent in enumerate(agents, 1):
        own = Setup.of(
            None, given | {"agent": agent}, trust_code, live_prefix=f"{LIVE_PREFIX}{number} "
        )
        assert own.stated.agent
        if own.stated.agent.source == NO_POLICY:
            raise SetupError("Each --agent should name a policy.")
        sources.append(own.stated.agent.set_up_like(inherited))
        live |= own.live
    first = sources[0].model_dump(exclude_unset=True)
    setup = Setup.of(file, rest | {"agent": first, "validator": NO_POLICY}, trust_code)
    return replace(setup, live=setup.live | live), sources


def _options(kind: type[Model], rest: dict[str, Any]) -> Model:
    """`seed` and `tests` stay for a set-up too, where they override the file's."""
    kept = {key: rest.get(key) for key in ("seed", "tests")}
    options = kind.taken_from(rest)
    rest |= kept
    return options


def _measuring(
    kind: str,
    spec: type[MeasurementSpec],
    file: Place | None,
    stated: dict[str, Any],
    rest: dict[str, Any],
) -> Request:
    rest = {key: value for key, value in rest.items() if value is not None}
    if file and _names_campaign(expand_user_path(file)):
        own = {*type(stated["options"]).model_fields}
        rest = {key: value for key, value in rest.items() if key not in own}
        fixed = [key for key in rest if not take_live_objects({key: rest[key]})]
        if fixed := sorted({*fixed} - {"workers", "trust_code"}):
            raise SetupError(
                f"{file} names a campaign, which fixes {', '.join(fixed)}; to change that, give a "
                "campaign file, whose name ends in .yaml."
            )
        return on_stored(
            kind, spec.parse(stated | {"campaign": path_text(file)}, "Invalid option"), rest
        )
    trust_code = rest.pop("trust_code", False)
    setup = Setup.of(file, rest, trust_code)
    if kind != "estimate" and not stated["out"]:
        stated["out"] = (kind == "signoff" and setup.stated.out) or _new_folder(setup, kind)

    def build(host: Host) -> JobParameters:
        converted = setup.spec(host.upload, host.describe)
        return spec(spec=converted, fix_env_seed=_fixes_env_seed(setup), **stated)

    return Request(kind, build, setup.code, setup.stated.workers, stated["out"])


def _names_campaign(path: Path) -> bool:
    """A name that nothing here has may be that of a campaign on a server."""
    return path.is_dir() or not (path.exists() or path.suffix.lower() in _CAMPAIGN_FILES)


def _fixes_env_seed(setup: Setup) -> bool:
    return setup.states_env_seed and not setup.stated.vary_env_seed


def _new_folder(setup: Setup, kind: str) -> str:
    return str(Path("campaigns", generate_name(setup.stated.env.name, kind)))
