"""The Python API, whose functions mirror the commands. docs/environments.md shows them in use.

The functions for campaigns are written here. Those of jobs are made from the jobs' declarations.
"""

import typing
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from policyfuzz import embedded, signatures
from policyfuzz.campaign import Campaign
from policyfuzz_services.campaign_file.setup import Setup, stored_code
from policyfuzz_services.domain.errors import InfrastructureError, SetupError, missing_extra_error
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.services import ignore_progress
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.init.generate import InitResult, write_campaign_file, write_file_for_script
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.request import AnyJob, Request
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.wiring.embedded import EmbeddedJobs


def init(
    source: Path | str,
    out: Path | str = "campaign.yaml",
    *,
    agent: Path | str | None = None,
    scene: Path | str | None = None,
    motion: Path | str | None = None,
    args: Sequence[str] = (),
    command: str | Sequence[str] = (),
    unneeded: str | Sequence[str] = (),
    keep_script: bool = False,
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> InitResult:
    """Writes a campaign file with mild disturbances. Of all sources, it runs only a script.

    Args:
        source: An environment id, an RL Zoo or Hub folder, a robot's deployment file or policy,
            or a sim2sim script, which is run from the current directory.
        agent: The policy, where `source` names none or another.
        scene: The same for a robot's MJCF or URDF file.
        motion: The same for the motion that a tracking policy follows.
        args: The script's command-line arguments.
        command: The script's variable that holds the speed command, or one for each speed.
        unneeded: Modules that the script imports but does not need.
        keep_script: Has the file run the script itself, and derives no adapter.
        trust_code: Lets the script run.
        progress: Called with the name of each step of deriving an adapter.
    """
    if Path(source).suffix.lower() == ".py":
        if agent or scene or motion:
            raise SetupError("A script names its own policy, scene and motion; give it only ARGS.")
        script = _script_spec(source, args, command, unneeded, trust_code)
        with closing(EmbeddedJobs(CodeAccess(trusted=True), workers=1)) as host:
            return write_file_for_script(
                script,
                expand_user_path(out),
                keep_script,
                host.upload,
                host.describe,
                progress or (lambda step: None),
            )
    if args or command or unneeded or keep_script:
        raise SetupError(
            f"ARGS, --command, --unneeded and --keep-script go with a .py script, not {source}."
        )
    with closing(EmbeddedJobs(CodeAccess(), workers=1)) as host:
        return write_campaign_file(
            str(source),
            expand_user_path(out),
            str(agent) if agent else None,
            expand_user_path(scene) if scene else None,
            expand_user_path(motion) if motion else None,
            host.upload,
            host.describe,
        )


@signatures.takes_setup_options
def run(
    file: Path | str | None = None,
    *,
    trust_code: bool = False,
    progress: Callable[[Summary], None] | None = None,
    **options: object,
) -> Campaign:
    """Runs a campaign in this process and its workers.

    The other arguments are the keys of a campaign file and of its `env`. `env` may also be a
    function that makes the environment; `agent` and `validator` a Stable-Baselines3 model or a
    function; `crash` and `descriptor` a function.

    Args:
        file: A campaign file, which the other arguments override.
        trust_code: Lets a model file run code of its own while it is converted.
        progress: Called with the summary several times a second.

    Raises:
        SetupError: The set-up is wrong.
        InfrastructureError: The campaign broke. What it had found is in its directory.
    """
    setup = Setup.of(file, options, trust_code)
    out = embedded.choose_campaign_folder(setup)
    return _open_finished_campaign(out, embedded.run_campaign(setup, out, progress))


@signatures.takes_live_objects
def resume(
    path: Path | str,
    *,
    workers: int | None = None,
    memory_gigabytes: float | None = None,
    trust_code: bool = False,
    progress: Callable[[Summary], None] | None = None,
    **live: object,
) -> Campaign:
    """Continues a campaign. Functions that were passed to `run` are passed again, as then."""
    given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
    folder, resources = expand_user_path(path), Resources.parse(given, "Invalid option")
    summary = embedded.resume_campaign(folder, resources, stored_code(trust_code, live), progress)
    return _open_finished_campaign(folder, summary)


@signatures.takes_setup_options
def check(
    file: Path | str | None = None,
    *,
    against: Path | str | None = None,
    args: Sequence[str] = (),
    command: str | Sequence[str] = (),
    unneeded: str | Sequence[str] = (),
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
    **options: object,
) -> list[Finding]:
    """Examines the set-up that `run` would get, and returns what passed and what did not.

    Args:
        against: A sim2sim script, or a deployment's log as an `.npz` or a CSV. The file's robot
            and agent are then compared with that instead, and each difference is a finding.
        args: The script's command-line arguments. It is run from the current directory.
        command: The script's variable that holds the speed command, or one for each speed.
        unneeded: Modules that the script imports but does not need.
        progress: Called with the name of each check as it begins.
    """
    is_script = against is not None and Path(against).suffix.lower() == ".py"
    if (args or command or unneeded) and not is_script:
        raise SetupError("ARGS, --command and --unneeded go with --against SCRIPT.py.")
    setup, progress = Setup.of(file, options, trust_code), progress or ignore_progress
    if against is None:
        return embedded.check_setup(setup, progress)
    if not find_spec("mujoco"):
        raise missing_extra_error("--against", "mujoco")
    # Late, since `import policyfuzz` needs no MuJoCo.
    from policyfuzz_services.wiring.against import check_against

    if is_script:
        script = _script_spec(against, args, command, unneeded, trust_code)
        return check_against(setup, script, progress)
    return check_against(setup, expand_user_path(against), progress)


def _script_spec(
    file: Path | str,
    args: Sequence[str],
    command: str | Sequence[str],
    unneeded: str | Sequence[str],
    trust_code: bool,
) -> ScriptSpec:
    """Returns the keys of a script that runs from the current directory, if it is trusted."""
    if not trust_code:
        raise SetupError(f"{file} is Python code; if you trust it, pass --trust-code.")
    keys = {
        "file": str(expand_user_path(file).absolute()),
        "args": list(map(str, args)),
        "folder": str(Path.cwd()),
        "command": _split_names(command),
        "unneeded_modules": _split_names(unneeded),
    }
    return ScriptSpec.parse(keys, "Invalid option")


def _open_finished_campaign(path: Path, summary: Summary) -> Campaign:
    """Returns the campaign in `path`, or raises the exception that says why it stopped short."""
    if summary.status == "interrupted":
        raise KeyboardInterrupt(f"policyfuzz.resume({str(path)!r}) continues the campaign.")
    if summary.status == "failed":
        error = SetupError if summary.reason == "setup" else InfrastructureError
        raise error(f"The campaign in {path} stopped. {' '.join(summary.remarks)}")
    _warn_of_cautions(summary)
    return Campaign(path)


def _warn_of_cautions(result: object) -> None:
    """Issues a result's cautions as one warning, which points at the caller of the API."""
    if isinstance(result, WithNotices) and result.cautions:
        warnings.warn(" ".join(result.cautions), stacklevel=4)


def _make_job_function(job: AnyJob) -> Callable[..., Any]:
    """Returns the function that runs a job, with the signature and the help of its declaration."""
    parameters = signatures.job_parameters(job)

    def function(*positional: Any, **keywords: Any) -> Any:
        arguments = signatures.bind_arguments(parameters, positional, keywords)
        server, progress = arguments.pop("server", None), arguments.pop("progress", None)
        return job.return_value(_run_job(job.request(arguments, server), server, progress))

    returns = typing.get_type_hints(job.return_value)["return"]
    signature = signatures.make_signature(parameters, job.result if returns is Any else returns)
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = job.name
    function.__module__ = "policyfuzz"
    function.__doc__ = signatures.make_docstring(job.help, parameters)
    return function


def _run_job(request: Request, server: str | None, progress: Callable[..., None] | None) -> Any:
    """Runs a job in this process or on a server, and returns its result."""

    def report(state: JobProgress) -> None:
        if progress and request.job.reports_campaigns and state.campaign:
            progress(state.campaign)
        elif progress and not request.job.reports_campaigns and state.stage:
            progress(state.stage, state.share)

    for notice in request.notices:
        warnings.warn(notice.text, stacklevel=3)
    if server:
        # Imported late, so that an embedded run never loads gRPC.
        from policyfuzz.server import Server

        with Server(server) as remote:
            started, paths = remote.served_jobs.submit(request)
            summary = remote.watch_job(started.id, lambda summary: report(summary.progress))
            result = remote.served_jobs.fetch(summary, paths, with_files=True)
    else:
        result = embedded.run_job(request, report)
    _warn_of_cautions(result)
    return result


JOB_FUNCTIONS = {name: _make_job_function(job) for name, job in JOBS.items()}


def _split_names(names: str | Sequence[str]) -> list[str]:
    """Returns the names in one or several texts, which commas may separate."""
    texts = [names] if isinstance(names, str) else names
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]
