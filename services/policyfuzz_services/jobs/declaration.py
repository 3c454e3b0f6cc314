"""The base classes with which a folder under `jobs/` declares its job.

A declaration loads with `policyfuzz --help`. It therefore names its work and its text as strings,
which are imported when they are needed, since they may need torch or Matplotlib.
"""

import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypeVar, cast

from pydantic import AfterValidator, JsonValue, ValidationInfo
from typing_extensions import Self

from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.exit_status import SUCCESS, GateFlags
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.summary import Identity
from policyfuzz_services.jobs.options import Options, Parameter, list_parameters
from policyfuzz_services.runtime.files import generate_name

if TYPE_CHECKING:
    from policyfuzz_services.campaign_file.setup import Setup
    from policyfuzz_services.jobs.context import JobContext
    from policyfuzz_services.jobs.request import Request

OUTPUT = "{output}"
"""On a server, a job's outputs lie in this folder, and its Nth input in `{input-N}`."""
ANY_FOLDER = r"\{(?:output|input-\d+)\}"
"""A regular expression for the names of those folders."""


def input_folder(number: int) -> str:
    """Returns the folder in which a served job finds its input with this number, from 1."""
    return f"{{input-{number}}}"


def _resolve_reference(reference: str, validation: ValidationInfo) -> str:
    """Returns the local path of a reference, if the validation's context is a function for that."""
    to_local_path = validation.context
    return str(to_local_path(reference)) if reference and callable(to_local_path) else reference


FileReference = Annotated[str, AfterValidator(_resolve_reference)]
"""A result's field that names a file or a folder, relative to the job's working folder.

A client turns these fields of a served result into its own paths. No other text may hold a path.
"""


class JobParameters(Options):
    """The base of a job's spec, which is what travels to a server as its proto message.

    Paths are the user's own when the job runs embedded, and a server's references on the wire.
    """

    inputs: ClassVar[tuple[str, ...]] = ("campaign",)
    """The fields that name folders or files to read."""
    outputs: ClassVar[tuple[str, ...]] = ()
    """The fields that name a file or a folder to write."""
    replaces_files: ClassVar[bool] = True
    """Whether the job may write over an output that exists."""
    resumes: ClassVar[bool] = False
    """Whether a server keeps the files of an interrupted attempt for the next one."""

    @property
    def created_folder(self) -> str | None:
        """The campaign or the study that the job creates, which later jobs can name as an input."""
        return None

    def with_default_output(self) -> Self:
        """Returns the spec with a server's own name for a folder that the client has not named."""
        return self

    def refuse_existing_output(self, out: Path) -> None:
        """Raises `ConflictError` if writing `out` would replace a file that must be kept."""
        if not self.replaces_files:
            refuse_existing_file(out)

    def relocated(self, of_input: Callable[[str], str], of_output: Callable[[str], str]) -> Self:
        """Returns the spec with each input's and each output's path mapped by its function."""
        changes: dict[str, object] = {}
        for names, move in ((self.inputs, of_input), (self.outputs, of_output)):
            for name in names:
                if isinstance(value := getattr(self, name), list):
                    changes[name] = list(map(move, value))
                elif value is not None:
                    changes[name] = move(value)
        return self.replace(**changes)


def refuse_existing_file(file: Path) -> None:
    """Raises `ConflictError` if an output file exists already."""
    if file.is_file():
        raise ConflictError(f"{file} exists, and is not replaced; choose another --out.")


class StoredResult(WithNotices):
    """A result that is added to a folder, and never replaced."""

    identity: Identity | None = omitted_unless_set(None)
    """What the result was measured on; None if that was not recorded."""
    options: dict[str, JsonValue] = omitted_unless_set({})
    """The options that were stated for it, which the next result of its kind takes over."""
    endings: list[str] | None = omitted_unless_set(None)
    """The endings that make up the check "crash rule", such as `fall`, if they have names."""


SpecT = TypeVar("SpecT", bound=JobParameters)
ResultT = TypeVar("ResultT", bound=Model)


class Job(Generic[SpecT, ResultT]):
    """The declaration of one kind of job. A subclass's docstring is the help of its command.

    A string such as "job:estimate" names a module and a function in the subclass's folder.
    """

    name: str
    """The name of the Python function, and of the job's field in the proto message `JobSpec`."""
    spec: type[SpecT]
    result: type[ResultT]
    work: str
    """The function from the spec and a `JobContext` to the result."""
    text: str
    """The function from the result to its lines for a terminal."""
    section: str | None = None
    """The function from a `SectionSource` to the job's section of a campaign's report."""

    subject: Literal["stored", "setup", "none"] = "stored"
    """Whose episodes it runs: a stored campaign's, those of a campaign file, or none."""
    setup_flags: tuple[str, ...] = ("agent",)
    """The flags of `run` that a job on a "setup" takes besides the environment's."""
    setup_overrides: tuple[str, ...] = ()
    """The options of a job on a "setup" that also override a campaign file's keys."""
    arguments: type[Options] = Options
    """What users give besides the spec's own fields. `builder` turns that into the spec."""
    builder: str | None = None
    """The function from the job and the user's arguments to a `Request`, if it needs its own."""

    command: str = ""
    """The command, such as "monitor train", if that is not `name`."""
    command_group_help: str = ""
    """The help of the group, for a command of two words."""
    selector: str | None = None
    """The parameter that selects this job in a command that it shares with another."""
    has_crash_gate: bool = False
    """Whether the command takes `--fail-on-crash` and `--fail-on-avoidable-crash`."""
    has_viewer: bool = False
    """Whether the command takes `--view`, which shows a test in place of running the job."""
    is_resumable: bool = False
    """Whether the same command on a stored campaign continues an interrupted run."""
    reports_campaigns: bool = False
    """Whether Python's `progress` gets the running campaign's summary in place of the stage."""
    supersedes_report: bool = False
    """Whether its report may take the place of a sign-off's."""

    @property
    def help(self) -> str:
        """The description of the command and of the Python function."""
        return inspect.getdoc(self) or ""

    @property
    def options(self) -> type[Options]:
        """The model of the spec's field `options`; an empty model if there is no such field."""
        field = self.spec.model_fields.get("options")
        return cast(type[Options], field.annotation) if field else Options

    def parameters(self) -> list[Parameter]:
        """Returns what users can give to this job, apart from the campaign or set-up it runs on."""
        return [
            *list_parameters(self.spec, self.spec.inputs + self.spec.outputs),
            *list_parameters(self.arguments),
            *list_parameters(self.options),
        ]

    def load(self, function: str) -> Callable[..., Any]:
        """Imports and returns a function of the job's folder, given as "module:name"."""
        loaded: Callable[..., Any] = pkgutil.resolve_name(f"{type(self).__module__}.{function}")
        return loaded

    def request(self, arguments: dict[str, Any], server: str | None = None) -> "Request":
        """Checks a user's arguments, and returns the request. A None counts as not given."""
        from policyfuzz_services.jobs.request import default_request

        given = {name: value for name, value in arguments.items() if value is not None}
        build: Callable[..., Request] = self.load(self.builder) if self.builder else default_request
        return build(self, given, server)

    def default_folder(self, setup: "Setup") -> str | None:
        """Returns where a measurement is stored if the user names no folder; None for nowhere."""
        return None

    def new_folder(self, setup: "Setup") -> str:
        """Returns an unused folder under campaigns/, named after the environment and the job."""
        return str(Path("campaigns", generate_name(setup.stated.env.name, self.name)))

    def run(self, spec: SpecT, context: "JobContext") -> ResultT:
        """Does the job's work, and returns its result."""
        result: ResultT = self.load(self.work)(spec, context)
        return result

    def format(self, result: ResultT) -> str:
        """Returns a result as text for a terminal."""
        return "\n".join(self.load(self.text)(result))

    def apply_gate(self, result: ResultT, flags: GateFlags) -> ResultT:
        """Returns the result with its gate decided anew under the flags of `watch` or `resume`."""
        return result

    def exit_status(self, result: ResultT, flags: GateFlags) -> int:
        """Returns the command's exit status, for a result that has been through `apply_gate`."""
        return SUCCESS

    def document(self, result: ResultT, flags: GateFlags) -> Any:
        """Returns what `--json` prints."""
        return result.model_dump(mode="json")

    def return_value(self, result: ResultT) -> Any:
        """Returns what the Python function returns."""
        return result

    def with_commands(self, result: ResultT, name_campaign: Callable[[Path], str]) -> ResultT:
        """Returns a served result with the commands that it suggests fit for this machine.

        `name_campaign` returns the arguments by which a command names a campaign on the server.
        """
        return result
