"""Turns what a user states into the spec of a job. `api` documents the arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from policyfuzz_services.agent.conversion.target_environment import WRAPPER_CHECK
from policyfuzz_services.campaign_file.setup import Setup, stored_code
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import (
    LIVE_PREFIX,
    NO_POLICY,
    EnvironmentSpec,
    PolicySpec,
    Resources,
)
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.jobs.monitor.models import (
    EvaluationOptions,
    MonitorEvaluationSpec,
    MonitorTrainingSpec,
    TrainingOptions,
)
from policyfuzz_services.jobs.regress.models import RegressOptions, RegressSpec
from policyfuzz_services.jobs.repair.models import RepairOptions, RepairSpec
from policyfuzz_services.jobs.replay.models import ReplaySpec
from policyfuzz_services.jobs.report.models import ReportSpec
from policyfuzz_services.jobs.triage.models import ExampleSpec, TriageOptions, TriageSpec
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.runtime.user_code import CodeAccess

Place = Path | str


class Host(Protocol):
    """Where the job will run: this process, or a server."""

    def upload(self, bundle: bytes) -> str: ...

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo: ...

    def manifest(self, campaign: str) -> Manifest: ...


@dataclass(frozen=True)
class Request:
    kind: str
    build: Callable[[Host], JobParameters]
    """Converts and uploads any policies."""
    code: CodeAccess
    workers: int | None = None
    out: str | None = None
    """A folder that the user may not have named, from which the job can go on."""
    notices: tuple[Notice, ...] = ()
    """For the user to see before the job begins."""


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
        "campaign": path_text(path),
        "ids": [int(test) for test in (() if ids is None else ids)],
        "every_crash": ids is None and not (video or plot),
        "reruns": reruns,
        "video": path_text(video),
        "plot": path_text(plot),
    }
    return on_stored("replay", ReplaySpec.parse(stated, "Invalid option"), rest)


def triage(path: Place, **rest: Any) -> Request:
    work = TriageSpec(campaign=path_text(path), options=TriageOptions.taken_from(rest))
    return on_stored("triage", work, rest, TriageOptions)


def replay_mode(
    path: Place, mode: int, *, video: Place | None = None, plot: Place | None = None, **rest: Any
) -> Request:
    work = ExampleSpec(
        campaign=path_text(path), mode=mode, video=path_text(video), plot=path_text(plot)
    )
    return on_stored("replay_mode", work, rest | {"workers": 1})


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
    setup = Setup.of(None, given, trust_code, live_prefix=f"{LIVE_PREFIX}new ")
    named = setup.stated.agent
    if named is None or named.source == NO_POLICY:
        raise SetupError("Name the new agent with --agent.")
    stated: dict[Any, object] = {
        "wrappers": named.wrappers is not None,
        "stochastic": "stochastic" in named.model_fields_set,
        "frame_stack": named.frame_stack,
        "statistics": named.statistics,
    }

    def build(host: Host) -> JobParameters:
        spec = host.manifest(path_text(path)).spec
        wrappers = spec.agent.wrappers or None if named.wrappers is None else named.wrappers
        converted = setup.convert(named.replace(wrappers=wrappers), spec.env, host.describe)
        policy = PolicySpec(
            policy=host.upload(converted.bundle.to_bytes()),
            source=named.source,
            stochastic=named.stochastic,
            wrappers=named.wrappers or [],
            notices=converted.notices,
        )
        return RegressSpec(
            campaign=path_text(path),
            agent=policy,
            stated=[key for key, is_stated in stated.items() if is_stated],
            options=options,
            junit=path_text(junit),
        )

    # The user named the new agent's code, which says nothing for code that the campaign names.
    own = (named.source, *(wrapper.name for wrapper in named.wrappers or ()), WRAPPER_CHECK)
    code = CodeAccess(trust_code, old_code.live | setup.code.live, named=own)
    return Request("regress", build, code, setup.stated.workers)


def report(*paths: Place, out: Place | None = None, exact: bool = False) -> Request:
    folders = {expand_user_path(path).resolve(): path_text(path) for path in paths}
    work = ReportSpec(folders=list(folders.values()), out=path_text(out), exact=exact)
    return Request("report", lambda _: work, CodeAccess())


def repair(path: Place, out: Place | None = None, **rest: Any) -> Request:
    work = RepairSpec(
        campaign=path_text(path), out=path_text(out), options=RepairOptions.taken_from(rest)
    )
    return on_stored("repair", work, rest, RepairOptions)


def train_monitor(path: Place, out: Place | None = None, **rest: Any) -> Request:
    options = TrainingOptions.taken_from(rest)
    work = MonitorTrainingSpec(campaign=path_text(path), out=path_text(out), options=options)
    return on_stored("train_monitor", work, rest, TrainingOptions)


def evaluate_monitor(path: Place, *monitors: Place, **rest: Any) -> Request:
    options, files = EvaluationOptions.taken_from(rest), list(map(path_text, monitors))
    work = MonitorEvaluationSpec(campaign=path_text(path), monitors=files, options=options)
    return on_stored("evaluate_monitor", work, rest, EvaluationOptions)


def on_stored(
    kind: str, work: JobParameters, rest: dict[str, Any], options: type[Model] = Model
) -> Request:
    """`rest` may hold `workers`, `trust_code` and the live objects of the stored campaign."""
    workers = Resources.parse({"workers": rest.pop("workers", None)}, "Invalid option").workers
    code = stored_code(rest.pop("trust_code", False), rest, options.model_fields)
    return Request(kind, lambda _: work, code, workers)


def path_text(path: Place | None) -> Any:
    return None if path is None else str(expand_user_path(path))
