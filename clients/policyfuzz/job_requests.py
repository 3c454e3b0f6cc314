"""Turns what a user states into the spec of a job. `api` documents the arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from policyfuzz.setups import Setup, stored_code
from policyfuzz_services.agent.conversion.target import WRAPPER_CHECK
from policyfuzz_services.domain.code_names import LIVE
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.jobs.base import Work
from policyfuzz_services.domain.jobs.estimate import EstimateSpec
from policyfuzz_services.domain.jobs.monitor import (
    EvaluationOptions,
    MonitorEvaluationSpec,
    MonitorTrainingSpec,
    TrainingOptions,
)
from policyfuzz_services.domain.jobs.regress import RegressOptions, RegressSpec
from policyfuzz_services.domain.jobs.repair import RepairOptions, RepairSpec
from policyfuzz_services.domain.jobs.replay import ReplaySpec
from policyfuzz_services.domain.jobs.report import ReportSpec
from policyfuzz_services.domain.jobs.triage import ExampleSpec, TriageOptions, TriageSpec
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spec import NO_POLICY, EnvironmentSpec, PolicySpec, Resources
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.files import user_path

Place = Path | str


class Host(Protocol):
    """Where the job will run: this process, or a server."""

    def upload(self, bundle: bytes) -> str: ...

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo: ...

    def manifest(self, campaign: str) -> Manifest: ...


@dataclass(frozen=True)
class Request:
    kind: str
    build: Callable[[Host], Work]
    """Converts and uploads any policies."""
    code: CodeAccess
    workers: int | None = None


def estimate(file: Place | None = None, *, trust_code: bool = False, **options: Any) -> Request:
    setup = Setup.of(file, options, trust_code)
    stated = setup.stated
    is_stated = bool({"env_seed", "vary_env_seed"} & stated.model_fields_set)

    def build(host: Host) -> Work:
        spec = setup.spec(host.upload, host.describe)
        return EstimateSpec(spec=spec, fix_env_seed=is_stated and not stated.vary_env_seed)

    return Request("estimate", build, setup.code, stated.workers)


def replay(
    path: Place,
    ids: Sequence[int] | None = None,
    *,
    reruns: int = 0,
    video: Place | None = None,
    plot: Place | None = None,
    **rest: Any,
) -> Request:
    stated = {
        "campaign": _text(path),
        "ids": [int(test) for test in (() if ids is None else ids)],
        "every_crash": ids is None and not (video or plot),
        "reruns": reruns,
        "video": _text(video),
        "plot": _text(plot),
    }
    return _on_stored("replay", ReplaySpec.parse(stated, "Invalid option"), rest)


def triage(path: Place, **rest: Any) -> Request:
    work = TriageSpec(campaign=_text(path), options=TriageOptions.taken_from(rest))
    return _on_stored("triage", work, rest, TriageOptions)


def replay_mode(
    path: Place, mode: int, *, video: Place | None = None, plot: Place | None = None, **rest: Any
) -> Request:
    work = ExampleSpec(campaign=_text(path), mode=mode, video=_text(video), plot=_text(plot))
    return _on_stored("replay_mode", work, rest | {"workers": 1})


def regress(
    path: Place,
    agent: Any,
    *,
    statistics: Place | None = None,
    junit: Place | None = None,
    workers: int | None = None,
    trust_code: bool = False,
    old_agent: Any = None,
    **rest: Any,
) -> Request:
    options = RegressOptions.taken_from(rest)
    old_code = stored_code(trust_code, rest | {"agent": old_agent}, RegressOptions.model_fields)
    given = {"env": "stored", "agent": agent, "statistics": statistics, "workers": workers}
    setup = Setup.of(None, given, trust_code, live_prefix=f"{LIVE}new ")
    named = setup.stated.agent
    if named is None or named.source == NO_POLICY:
        raise SetupError("Name the new agent with --agent.")
    stated: dict[Any, object] = {
        "wrappers": named.wrappers is not None,
        "stochastic": "stochastic" in named.model_fields_set,
        "frame_stack": named.frame_stack,
        "statistics": named.statistics,
    }

    def build(host: Host) -> Work:
        spec = host.manifest(_text(path)).spec
        wrappers = spec.agent.wrappers or None if named.wrappers is None else named.wrappers
        converted = setup.convert(named.replace(wrappers=wrappers), spec.env, host.describe)
        policy = PolicySpec(
            policy=host.upload(converted.bundle.to_bytes()),
            source=named.source,
            stochastic=named.stochastic,
            wrappers=named.wrappers or [],
            cautions=converted.cautions,
        )
        return RegressSpec(
            campaign=_text(path),
            agent=policy,
            stated=[key for key, is_stated in stated.items() if is_stated],
            options=options,
            junit=_text(junit),
        )

    # The user named the new agent's code, which says nothing for code that the campaign names.
    own = (named.source, *(wrapper.name for wrapper in named.wrappers or ()), WRAPPER_CHECK)
    code = CodeAccess(trust_code, old_code.live | setup.code.live, named=own)
    return Request("regress", build, code, setup.stated.workers)


def report(*paths: Place, out: Place | None = None, exact: bool = False) -> Request:
    folders = {user_path(path).resolve(): _text(path) for path in paths}
    work = ReportSpec(folders=list(folders.values()), out=_text(out), exact=exact)
    return Request("report", lambda _: work, CodeAccess())


def repair(path: Place, out: Place | None = None, **rest: Any) -> Request:
    work = RepairSpec(campaign=_text(path), out=_text(out), options=RepairOptions.taken_from(rest))
    return _on_stored("repair", work, rest, RepairOptions)


def train_monitor(path: Place, out: Place | None = None, **rest: Any) -> Request:
    options = TrainingOptions.taken_from(rest)
    work = MonitorTrainingSpec(campaign=_text(path), out=_text(out), options=options)
    return _on_stored("train_monitor", work, rest, TrainingOptions)


def evaluate_monitor(path: Place, *monitors: Place, **rest: Any) -> Request:
    options, files = EvaluationOptions.taken_from(rest), list(map(_text, monitors))
    work = MonitorEvaluationSpec(campaign=_text(path), monitors=files, options=options)
    return _on_stored("evaluate_monitor", work, rest, EvaluationOptions)


def _on_stored(
    kind: str, work: Work, rest: dict[str, Any], options: type[Model] = Model
) -> Request:
    """`rest` may hold `workers`, `trust_code` and the live objects of the stored campaign."""
    workers = Resources.parse({"workers": rest.pop("workers", None)}, "Invalid option").workers
    code = stored_code(rest.pop("trust_code", False), rest, options.model_fields)
    return Request(kind, lambda _: work, code, workers)


def _text(path: Place | None) -> Any:
    return None if path is None else str(user_path(path))
