"""The Python API, whose functions mirror the commands. docs/environments.md shows them in use.

Those that run a job take `server`, the HOST:PORT at which to run it, and `progress`, which is
called with the stage of the work and the share of it that is done.
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

from policyfuzz import job_requests, measurement_requests, running
from policyfuzz.campaign import Campaign
from policyfuzz.job_requests import Request
from policyfuzz_services.campaign_file.setup import Setup, stored_code
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.init.generate import InitResult, write_campaign_file
from policyfuzz_services.jobs.compare.models import Ranking
from policyfuzz_services.jobs.envelope.models import Envelope
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.monitor.models import Evaluation
from policyfuzz_services.jobs.regress.models import Regression
from policyfuzz_services.jobs.repair.models import Repair
from policyfuzz_services.jobs.replay.models import Replay
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.signoff.models import Signoff
from policyfuzz_services.jobs.study import request as study_plans
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.jobs.triage.models import Triage
from policyfuzz_services.runtime.files import expand_user_path

StageProgress: TypeAlias = Callable[[str, float], None] | None


def init(
    source: Path | str,
    out: Path | str = "campaign.yaml",
    *,
    agent: Path | str | None = None,
    scene: Path | str | None = None,
) -> InitResult:
    """Writes a campaign file with mild disturbances. It runs no code that `source` holds or names.

    Args:
        source: An environment id, an RL Zoo or Hub folder, or a robot's deployment file.
        agent: The policy, where `source` names none or another.
        scene: The same for a robot's MJCF file.
    """
    place = expand_user_path(scene) if scene else None
    return write_campaign_file(
        str(source), expand_user_path(out), str(agent) if agent else None, place
    )


def run(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    progress: running.Progress = None,
    **options: Any,
) -> Campaign:
    """Runs a campaign in this process and its workers.

    Args:
        file: A campaign file, which the options override.
        trust_code: Lets a model file run code of its own while it is converted.
        progress: Called with the summary several times a second.
        **options: Any key of a campaign file or of its `env`. `env` may also be a function that
            makes the environment; `agent` and `validator` a Stable-Baselines3 model or a
            function; `crash` and `descriptor` a function.

    Raises:
        SetupError: The set-up is wrong.
        InfrastructureError: The campaign broke. What it had found is in its directory.
    """
    setup = Setup.of(file, options, trust_code)
    out = running.destination(setup)
    return _ended(out, running.run_here(setup, out, progress))


def resume(
    path: Path | str,
    *,
    workers: int | None = None,
    memory_gigabytes: float | None = None,
    trust_code: bool = False,
    progress: running.Progress = None,
    **live: Any,
) -> Campaign:
    """Continues a campaign. Functions that were passed to `run` are passed again, as then."""
    given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
    resources = Resources.parse(given, "Invalid option")
    summary = running.resume_here(
        expand_user_path(path), resources, stored_code(trust_code, live), progress
    )
    return _ended(expand_user_path(path), summary)


def check(
    file: Path | str | None = None, *, trust_code: bool = False, **options: Any
) -> list[Finding]:
    """Examines the set-up that `run` would get, and returns what passed and what did not."""
    return running.check_here(Setup.of(file, options, trust_code))


def estimate(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Estimate:
    """Measures how often the agent fails under the declared distributions.

    Args:
        file: A campaign file, or the folder of a campaign, which then stores the result.
        **options: `tests`, `method`, `at_most`, `accept`, `junit`, `out` or `folder` (in which
            to store the result), and those of `run`.
    """
    request = measurement_requests.estimate(file, trust_code=trust_code, **options)
    return cast(Estimate, _with_warning(_job(request, server, _by_stage(progress))))


def envelope(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Envelope:
    """Finds how much of each disturbance the agent tolerates.

    Args:
        file: As for `estimate`.
        **options: `tests`, `tolerate`, and those of `run`.
    """
    request = measurement_requests.envelope(file, trust_code=trust_code, **options)
    return cast(Envelope, _with_warning(_job(request, server, _by_stage(progress))))


def compare(
    file: Path | str | None = None,
    agents: Sequence[Any] = (),
    *,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Ranking:
    """Ranks agents by their failures on the same cases.

    Args:
        agents: Each in any form that `run` takes, or a folder of checkpoints.
        **options: Those of `run`; `tests` is the number of cases for each agent.
    """
    request = measurement_requests.compare(file, agents, trust_code=trust_code, **options)
    return cast(Ranking, _with_warning(_job(request, server, _by_stage(progress))))


def signoff(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Signoff:
    """Runs a campaign, its triage, the envelope and the estimate, and writes their report.

    Args:
        file: A campaign file, or the folder of a finished campaign or of a sign-off to continue.
        **options: `at_most`, `fail_on` ("any" or "avoidable"), `accept`, `tolerate`, `junit`, and
            those of `run`; `tests` or `time` is the budget of all the stages.
    """
    request = measurement_requests.signoff(file, trust_code=trust_code, **options)
    return cast(Signoff, _with_warning(_job(request, server, _by_stage(progress))))


def replay(
    path: Path | str,
    ids: Sequence[int] | None = None,
    *,
    reruns: int = 0,
    video: Path | str | None = None,
    plot: Path | str | None = None,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **live: Any,
) -> Replay:
    """Runs tests again: those in `ids`, or every crash. `live` is as for `resume`.

    Args:
        reruns: For a stochastic agent, how often to run each test with other action noise too.
        video: A .gif or .mp4 file, to film the one test in `ids`, or else the first crash.
        plot: A .png file, for that test's signals over time.
    """
    request = job_requests.replay(
        path,
        ids,
        reruns=reruns,
        video=video,
        plot=plot,
        workers=workers,
        trust_code=trust_code,
        **live,
    )
    return cast(Replay, _job(request, server, _by_stage(progress)))


def triage(
    path: Path | str,
    *,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Triage:
    """Groups a campaign's crashes into failure modes, and stores them in its directory.

    Args:
        **options: `cases`, `reruns`, `noise`, `nominal` (values by coordinate name) and `seed`,
            and the functions that were passed to `run`.
    """
    request = job_requests.triage(path, workers=workers, trust_code=trust_code, **options)
    return cast(Triage, _job(request, server, _by_stage(progress)))


def regress(
    path: Path | str,
    agent: Any,
    *,
    statistics: Path | str | None = None,
    junit: Path | str | None = None,
    old_agent: Any = None,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Regression:
    """Runs a new agent on a campaign's stored cases, and tests whether it is the worse one.

    Args:
        agent: The new agent, in any form that `run` takes.
        junit: An .xml file to write.
        old_agent: The campaign's own agent, if that was passed to `run` as a function.
        **options: `cases`, `crashes`, `passes`, `alpha`, `margin`, `strict`, `accept`, `seed` and
            `env_seed`, and the other functions that were passed to `run`.
    """
    request = job_requests.regress(
        path,
        agent,
        statistics=statistics,
        junit=junit,
        old_agent=old_agent,
        workers=workers,
        trust_code=trust_code,
        **options,
    )
    return cast(Regression, _with_warning(_job(request, server, _by_stage(progress))))


def study(
    file: Path | str | None = None,
    *,
    server: str | None = None,
    trust_code: bool = False,
    progress: running.Progress = None,
    **options: Any,
) -> Report:
    """Runs or continues a study, and writes its report.

    Args:
        file: A study file, or the folder of a study to continue.
        progress: Called with the summary of the campaign that is running.
        **options: `strategies`, `repeats`, and those of `run`.
    """
    request, _ = study_plans.study(file, server=server, trust_code=trust_code, **options)
    done = _job(request, server, lambda now: progress and now.campaign and progress(now.campaign))
    return cast(Report, done.report)


def report(
    *paths: Path | str,
    out: Path | str | None = None,
    exact: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
) -> Report:
    """Writes the report of a campaign, a study or several studies, from stored data alone.

    Args:
        out: An .html file; by default report.html in the one folder given.
        exact: Clusters every crash, however many, rather than a seeded sample.
    """
    request = job_requests.report(*paths, out=out, exact=exact)
    return cast(Report, _job(request, server, _by_stage(progress)))


def repair(
    path: Path | str,
    out: Path | str | None = None,
    *,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> Repair:
    """Trains a copy of the agent on a campaign's crashes, and measures whether it got better.

    Args:
        path: A campaign, or a study, each of whose strategies then supplies one repair.
        out: A new .zip file; for a study, a folder. By default it lies in `path`, under repairs.
        **options: `method`, `episodes`, `updates`, `held_out`, `fuzz_tests`, `control` and `seed`,
            and the functions that were passed to `run`.
    """
    request = job_requests.repair(path, out, workers=workers, trust_code=trust_code, **options)
    return cast(Repair, _job(request, server, _by_stage(progress)))


def train_monitor(
    path: Path | str,
    out: Path | str | None = None,
    *,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> list[Evaluation]:
    """Trains a monitor, or with `matrix` one for each strategy, and scores it on held-out episodes.

    Args:
        path: A campaign or a study.
        out: A new .safetensors file; by default one in the folder monitors under `path`.
        **options: `model`, `lead`, `false_alarms`, `strategy`, `matrix`, `epochs`, `batch_size`,
            `learning_rate`, `episodes` and `seed`, and the functions that were passed to `run`.
    """
    request = job_requests.train_monitor(
        path, out, workers=workers, trust_code=trust_code, **options
    )
    return list(_job(request, server, _by_stage(progress)).evaluations)


def evaluate_monitor(
    path: Path | str,
    *monitors: Path | str,
    workers: int | None = None,
    trust_code: bool = False,
    server: str | None = None,
    progress: StageProgress = None,
    **options: Any,
) -> list[Evaluation]:
    """Scores monitors, by default the folder's own, on episodes that they have never seen.

    Args:
        **options: `episodes`, and the functions that were passed to `run`.
    """
    request = job_requests.evaluate_monitor(
        path, *monitors, workers=workers, trust_code=trust_code, **options
    )
    return list(_job(request, server, _by_stage(progress)).evaluations)


def _job(request: Request, server: str | None, listener: Callable[[JobProgress], Any]) -> Any:
    for notice in request.notices:
        warnings.warn(notice.text, stacklevel=3)
    if not server:
        return running.run_job_here(request, listener)
    # Late, so that an embedded run never loads gRPC.
    from policyfuzz.server import Server

    with Server(server) as remote:
        started, places = remote._submit(request)
        summary = remote.watch_job(started.id, lambda now: listener(now.progress))
        return remote._fetch(summary, places, with_files=True)


def _with_warning(result: Any) -> Any:
    if result.cautions:
        warnings.warn(" ".join(result.cautions), stacklevel=3)
    return result


def _by_stage(progress: StageProgress) -> Callable[[JobProgress], Any]:
    return lambda now: progress and now.stage and progress(now.stage, now.share)


def _ended(path: Path, summary: Summary) -> Campaign:
    remarks = " ".join(summary.remarks)
    if summary.status == "interrupted":
        raise KeyboardInterrupt(f"policyfuzz.resume({str(path)!r}) continues the campaign.")
    if summary.status == "failed":
        error = SetupError if summary.reason == "setup" else InfrastructureError
        raise error(f"The campaign in {path} stopped. {remarks}")
    if summary.cautions:
        warnings.warn(" ".join(summary.cautions), stacklevel=3)
    return Campaign(path)
