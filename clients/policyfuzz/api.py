"""The Python API, whose functions mirror the commands. docs/your-agent.md shows them in use."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyfuzz import running
from policyfuzz.campaign import Campaign
from policyfuzz.setups import Setup, stored_code
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.jobs import replay
from policyfuzz_services.runtime.files import user_path

if TYPE_CHECKING:
    from policyfuzz_services.jobs.estimate import Estimate
    from policyfuzz_services.jobs.report import Report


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
        user_path(path), resources, stored_code(trust_code, live), progress
    )
    return _ended(user_path(path), summary)


def check(
    file: Path | str | None = None, *, trust_code: bool = False, **options: Any
) -> list[Finding]:
    """Examines the set-up that `run` would get, and returns what passed and what did not."""
    return running.check_here(Setup.of(file, options, trust_code))


def estimate(
    file: Path | str | None = None, *, trust_code: bool = False, **options: Any
) -> "Estimate":
    """Measures the agent's failure rate on `tests` random cases; the options are those of `run`."""
    from policyfuzz_services.jobs import estimate

    found = estimate.estimate(Setup.of(file, options, trust_code))
    if found.cautions:
        warnings.warn(" ".join(found.cautions), stacklevel=2)
    return found


def replay(
    path: Path | str,
    ids: Sequence[int] | None = None,
    *,
    reruns: int = 0,
    video: Path | str | None = None,
    workers: int | None = None,
    trust_code: bool = False,
    **live: Any,
) -> replay.Replay:
    """Runs tests again: those in `ids`, or every crash. `live` is as for `resume`.

    Args:
        reruns: For a stochastic agent, how often to run each test with other action noise too.
        video: A .gif or .mp4 file, to film the one test in `ids`, or else the first crash.
    """
    chosen = [] if video and ids is None else ids
    film = user_path(video) if video else None
    return replay.replay(
        user_path(path), chosen, stored_code(trust_code, live), reruns, film, workers
    )


def study(
    file: Path | str | None = None,
    *,
    server: str | None = None,
    trust_code: bool = False,
    progress: running.Progress = None,
    **options: Any,
) -> "Report":
    """Runs or continues a study, and writes its report.

    Args:
        file: A study file, or the folder of a study to continue.
        server: The HOST:PORT of a campaign service to run the campaigns on.
        **options: `strategies`, `repeats`, and those of `run`.
    """
    from policyfuzz import study_plans
    from policyfuzz_services.jobs import study

    plan = study_plans.Plan.of(file, options, server, trust_code)
    study.run_study(plan, lambda *_: nullcontext(progress))
    return report(plan.directory.path)


def report(*paths: Path | str, out: Path | str | None = None, exact: bool = False) -> "Report":
    """Writes the report of a campaign, a study or several studies, from stored data alone.

    Args:
        out: An .html file; by default report.html in the one folder given.
        exact: Clusters every crash, however many, rather than a seeded sample.
    """
    from policyfuzz_services.jobs import report

    return report.report(
        [user_path(path) for path in paths], user_path(out) if out else None, exact
    )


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
