"""Turns the arguments that a user gives to a job into its spec, on the user's side."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from policyfuzz_services.campaign_file.live_objects import take_live_objects
from policyfuzz_services.campaign_file.setup import Setup, stored_code
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.declaration import Job, JobParameters
from policyfuzz_services.jobs.options import list_parameters
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import expand_user_path
from policyfuzz_services.runtime.user_code import CodeAccess

AnyJob = Job[Any, Any]
_CAMPAIGN_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


class Host(Protocol):
    """Where a job will run: this process, or a server."""

    def upload(self, bundle: bytes) -> str:
        """Stores a converted policy, and returns the hash that names it."""

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns an environment's spaces and inputs."""

    def manifest(self, campaign: str) -> Manifest:
        """Returns the manifest of the campaign in a folder, or with an id on the server.

        The host can describe the campaign's environment from then on.
        """


def upload_environment_files(folder: str, host: Host) -> Manifest:
    """Uploads a local campaign's scene and motion, if it has any, and returns its manifest."""
    # Late, since Arrow is slow to import.
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    directory = CampaignDirectory(Path(folder))
    for stored in directory.manifest.spec.env.stored_files:
        host.upload(directory.policies.get_policy(stored))
    return directory.manifest


@dataclass(frozen=True)
class Request:
    """A job whose arguments have been checked, and whose spec can be built on a host."""

    job: AnyJob
    build: Callable[[Host], JobParameters]
    """Converts and uploads any policies, and returns the spec."""
    code: CodeAccess
    workers: int | None = None
    notices: tuple[Notice, ...] = ()
    """Notices that the user sees before the job begins."""
    how_to_continue: Callable[[], str] = str
    """Returns the sentence to show after an interruption; empty if the job cannot continue."""
    served_name: Callable[[Any], str] | None = None
    """Returns the id for a spec's job on a server, by which a repeated command finds that job."""


def default_request(job: AnyJob, arguments: dict[str, Any], server: str | None) -> Request:
    """Returns the request of a job that declares no `builder`."""
    if job.subject == "setup":
        return _measurement_request(job, arguments, server)
    return _stored_campaign_request(job, take_spec_fields(job, arguments), arguments, server)


def take_spec_fields(job: AnyJob, arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the spec's fields and options from `arguments`, and returns them as its values."""
    fields: dict[str, Any] = {}
    for parameter in list_parameters(job.spec, job.spec.inputs + job.spec.outputs):
        if parameter.name in arguments:
            value = arguments.pop(parameter.name)
            fields[parameter.name] = _path_texts(value) if parameter.is_path else value
    if "options" in job.spec.model_fields:
        fields["options"] = job.options.pop_from(arguments)
    return fields


def _stored_campaign_request(
    job: AnyJob, fields: dict[str, Any], arguments: dict[str, Any], server: str | None
) -> Request:
    """Returns the request for a job on stored data.

    `arguments` may hold `workers`, `trust_code` and the Python objects that the campaign ran with.
    """
    work = job.spec.parse(fields, "Invalid option")
    resources = Resources.parse({"workers": arguments.pop("workers", None)}, "Invalid option")
    code = stored_code(arguments.pop("trust_code", False), arguments)
    advice = repeat_command_advice(server) if job.is_resumable else ""
    return Request(job, lambda _: work, code, resources.workers, how_to_continue=lambda: advice)


def _measurement_request(job: AnyJob, arguments: dict[str, Any], server: str | None) -> Request:
    """Returns the request for a job on a campaign file or a stored campaign, named by `file`."""
    file = arguments.pop("file", None)
    overrides = {key: arguments[key] for key in job.setup_overrides if key in arguments}
    fields = take_spec_fields(job, arguments)
    if file and _names_stored_campaign(expand_user_path(file)):
        _refuse_changes_to_setup(file, arguments)
        fields["campaign"] = _path_texts(file)
        return _stored_campaign_request(job, fields, arguments, server)
    trust_code = arguments.pop("trust_code", False)
    setup = Setup.of(file, arguments | overrides, trust_code)
    if "out" not in fields and (folder := job.default_folder(setup)):
        fields["out"] = folder

    def build(host: Host) -> JobParameters:
        """Uploads the policies to the host, and returns the job's spec."""
        spec = setup.spec(host.upload, host.describe)
        work: JobParameters = job.spec(spec=spec, fix_env_seed=fixes_env_seed(setup), **fields)
        return work

    advice = repeat_command_advice(server, fields["out"]) if "out" in fields else ""
    return Request(job, build, setup.code, setup.stated.workers, how_to_continue=lambda: advice)


def fixes_env_seed(setup: Setup) -> bool:
    """Returns whether the user has asked for one environment seed, although rates vary it."""
    return setup.states_env_seed and not setup.stated.vary_env_seed


def repeat_command_advice(server: str | None, out: str | None = None) -> str:
    """Returns the sentence on how an interrupted job continues; empty if it goes on at a server."""
    if server:
        return ""
    flag = f" with --out {shell_quote(Path(out))}" if out else ""
    return f"To continue, repeat the command{flag}."


def _path_texts(paths: Any) -> Any:
    """Returns a path as text, or several paths as a list of texts, with `~` expanded."""
    if isinstance(paths, list | tuple):
        return [_path_texts(path) for path in paths]
    return str(expand_user_path(paths))


def _names_stored_campaign(path: Path) -> bool:
    """Returns whether a path is a folder, or else may be the id of a campaign on a server."""
    return path.is_dir() or not (path.exists() or path.suffix.lower() in _CAMPAIGN_FILE_SUFFIXES)


def _refuse_changes_to_setup(folder: Path | str, arguments: dict[str, Any]) -> None:
    """Raises `SetupError` for any argument that would change a stored campaign's set-up."""
    changes = {key for key, value in arguments.items() if not take_live_objects({key: value})}
    if fixed := sorted(changes - {"workers", "trust_code"}):
        raise SetupError(
            f"{folder} names a campaign, which fixes {', '.join(fixed)}; to change that, give a "
            "campaign file, whose name ends in .yaml."
        )
