"""What the harness and a script's process tell each other."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.trace import Excitation

Speeds = tuple[float, float, float]
Signature = tuple[tuple[int, ...], ...]
"""The shapes of a network's inputs. A script may switch between networks of one signature."""

ALL_SPEEDS = -1
"""In place of a speed's index, marks a variable that holds all three."""
NO_OPTIMISER, NO_GRADIENTS = SHORTCUTS = "no optimiser", "no gradients"
"""Work that torch can leave out: TorchScript's optimiser alone costs a hundred policy steps."""
PROGRESS = "progress"
"""The message by which a long run shows that it does not hang."""
PLACE_FILE = "place"
"""The file in a process's scratch folder that says which line the script has reached."""


class LoopExit(NamedTuple):
    """One condition on which a loop of the script ends."""

    file: str
    line: int
    column: int
    loop_lines: tuple[int, int]
    is_named_like_duration: bool


class ScriptEndedError(SetupError):
    """The script has ended by itself before the run was over."""

    def __init__(self, message: str, calls: int = 0, loop: LoopExit | None = None) -> None:
        super().__init__(message)
        self.calls = calls
        """The number of policy steps that it has taken."""
        self.loop = loop
        """How it left the loop around the policy's call, if that is why it ended."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The first message to a process: the script that it is to run."""

    file: str
    args: list[str]
    variables: list[str]
    """The expressions whose reads can be given the command."""
    finds_variables: bool
    """Whether every expression that is named like a command joins `variables`."""
    unneeded_modules: list[str]
    scratch: str
    step_timeout: float
    fork_address: str | None
    """Where its forks connect; None if the process itself runs one episode."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which of a script's calls and simulations make up its policy steps."""

    data: int
    """The simulated `MjData`, by the order in which the script makes them."""
    warm_up_calls: int
    networks: tuple[Signature, ...]
    """The networks of one policy step, of which the last is the actor."""
    action_output: str
    decimation: int
    ignored_exits: frozenset[LoopExit] = frozenset()
    """The conditions on which the script's main loop goes on instead of ending."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one episode's process is to do."""

    seed: int = 0
    variables: dict[str, int] = field(default_factory=dict)
    """For each variable of the command, the index of its speed or `ALL_SPEEDS`."""
    shortcuts: tuple[str, ...] = ()
    """The `SHORTCUTS` that the episode takes."""


@dataclass(frozen=True, kw_only=True)
class SurveyRequest(Request):
    """Asks for a `Survey`."""

    seconds: float
    """The simulated time for which to go on after the first call."""
    nudged_calls: frozenset[int] = frozenset()
    nudged_output: str = ""
    """The output that is changed in `nudged_calls`, to see whether it moves the robot."""
    brightness: int = 0
    """The value of every pixel that the script renders."""


@dataclass(frozen=True, kw_only=True)
class SurveyedCall:
    """One call of a network."""

    substep: int
    signature: Signature
    stack: tuple[tuple[str, int], ...]
    output_sizes: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Survey:
    """All calls of networks in the first moments of a run."""

    calls: list[SurveyedCall]
    data: int
    """The `MjData` that took the most steps."""
    control_count: int
    final_state: bytes
    has_rendered: bool
    uses_torch: bool
    constant_variables: dict[str, int]
    """The size of each watched variable that was read and never changed."""
    missing_modules: list[str]
    """The modules that the script has imported, though they are not installed."""


@dataclass(frozen=True, kw_only=True)
class TraceRequest(Request):
    """Asks for the hash of the script's model, and a `Trace`."""

    plan: Plan
    excitation: Excitation
    known_models: frozenset[int]
    """The hashes of the models that the trace leaves out, since meshes make a model large."""


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What a disturbance does to one simulation."""

    model: Arrays = field(default_factory=dict)
    """Whole fields, such as `body_mass` or `opt.gravity`, written before the next physics step."""
    data: Arrays = field(default_factory=dict)
    """Whole fields of the data, likewise. Applied forces are added to the script's own."""
    set_constants: bool = False
    """Whether MuJoCo then recomputes what it derives from the masses and the geometry."""
    kick: Array | None = None
    """What is added to `qvel` after the last physics step before the next observation."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The sizes of the parts of the one row of numbers that a live episode sends."""

    fields: dict[str, int]
    inputs: list[dict[str, int]]
    action: int

    @property
    def size(self) -> int:
        """The length of the row."""
        return sum(self._sizes())

    def split(self, rows: Array) -> tuple[Arrays, list[Arrays], Array, Array]:
        """Returns views of the fields, the inputs, the action, and the flag of a moved robot."""
        ends = list(accumulate(self._sizes()))
        parts = (rows[..., start:end] for start, end in zip([0, *ends], ends, strict=False))
        fields = {name: next(parts) for name in self.fields}
        inputs = [{name: next(parts) for name in sizes} for sizes in self.inputs]
        return fields, inputs, next(parts), next(parts)

    def _sizes(self) -> list[int]:
        """Returns the size of each part, in the row's order."""
        inputs = [size for sizes in self.inputs for size in sizes.values()]
        return [*self.fields.values(), *inputs, self.action, 1]


TORQUE_SQUARES = "torque_squares"
"""A field of a report beside those of the data: the mean square torques since the last report."""


@dataclass(frozen=True, kw_only=True)
class LiveRequest(Request):
    """Starts a live episode.

    The process sends its row before each network in `stops`, and is answered with the bytes of the
    changed inputs by name. It sends the row again after the actor, and is answered with a tuple of
    the action's bytes, the command and the `Changes`, each of which may be None. That tuple may
    also come at a stop.
    """

    plan: Plan
    report: Report
    stops: frozenset[int]
    command: Speeds | None
    changes: Changes | None


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A process's last message, if the script has raised an exception or has ended."""

    message: str
    has_ended: bool = False
    calls: int = 0
    loop: LoopExit | None = None
