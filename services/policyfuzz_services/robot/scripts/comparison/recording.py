"""What a script or a log has shown, with what it leaves uncertain."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.robot.scripts.derivation.excitations import control_runs, trace_runs
from policyfuzz_services.robot.scripts.harness.commands import check_command, suggest_command
from policyfuzz_services.robot.scripts.harness.live import as_speeds
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.robot.scripts.trace import Excitation, Trace
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.robot.terms.commands import has_speed_commands

# Small commands are among these, since many scripts treat a command below some size as none.
_COMMANDS = (
    *((0.4, 0.0, 0.0), (0.6, 0.2, -0.3), (0.2, -0.3, 0.5), (0.0, 0.0, 0.0), (-0.4, 0.1, 0.2)),
    *((0.03, 0.0, 0.0), (0.0, 0.07, 0.0), (0.0, 0.0, -0.15), (0.3, 0.3, -0.5), (0.5, -0.1, 0.4)),
)
_STEPS_PER_COMMAND, _LAST_STEPS_PER_COMMAND, _MOST_STEPS = 20, 5, 3_000
_KICKS = {10: (0.3, 0.3, 0.0), 30: (-0.5, -0.4, 0.0), 50: (0.4, 0.8, 0.0)}


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The runs of a script, or the one run in a log."""

    source: str
    """"script" or "log"."""
    traces: list[Trace]
    """In the first, the policy acts undisturbed."""
    ordinary: int = 1
    """How many of the first traces have no actions that are far from the policy's own."""
    action_output: str = "0"
    """The key of the action among the outputs of the last network."""
    blurred: list[list[Trace]] = field(default_factory=list)
    """Copies of the traces in which each number is off by as much as its digits allow."""
    guessed: list[Trace] = field(default_factory=list)
    """A copy of the traces with other values for all that was not recorded, if anything."""
    logged: Arrays = field(default_factory=dict)
    """A log's `target` and `tau` for each degree of freedom, or NaN, if it has them."""
    rounding: Arrays = field(default_factory=dict)
    """The most by which each of those values is off."""
    times: Array | None = None
    """A log's time of each step in seconds, if it has that."""
    remarks: list[str] = field(default_factory=list)
    """How the script was run or the log was read, where there was a choice."""

    @property
    def is_log(self) -> bool:
        """Whether this is a log, which may begin at any moment and has no physics steps."""
        return self.source == "log"


def record_script(
    spec: ScriptSpec, robot: RobotSpec, progress: Callable[[str], None], horizon: int = 0
) -> Recording:
    """Traces a script under commands, kicks and odd actions, so that all it computes varies.

    The commands fill the ranges of `robot`. Their variable is searched for if `spec` names none.
    One run lasts for `horizon` steps or more.
    """
    # A script may have a command that the file has forgotten.
    has_speeds = robot.task_name == "locomotion" or has_speed_commands(robot)
    remarks, is_stated = [], bool(spec.command)
    if has_speeds and not is_stated:
        progress("the command's variable")
        spec = spec.replace(command=suggest_command(spec))
        if spec.command:
            remarks.append(f"Its speed command was found in {','.join(spec.command)}.")
    progress("the script")
    with Script(spec) as script:
        if is_stated:
            check_command(script)
        ordinary = [
            run.trace
            for run in trace_runs(script, _ordinary_runs(robot, bool(spec.command), horizon))
        ]
        if not ordinary:
            raise SetupError(f"{script.name} stops within its first few policy steps.")
        traces = ordinary + [run.trace for run in trace_runs(script, control_runs()[::2])]
        return Recording(
            source="script",
            traces=traces,
            ordinary=len(ordinary),
            action_output=script.action_output,
            guessed=[] if spec.command else [other_commands(trace, True) for trace in traces],
            remarks=remarks,
        )


def other_commands(trace: Trace, is_unknown: bool) -> Trace:
    """Returns a trace with made-up speed commands if its own are unknown, and else as it is."""
    if not is_unknown:
        return trace
    commands = np.random.default_rng(0).uniform(-1, 1, (len(trace.actions), 3))
    return replace(trace, commands=commands)


def _ordinary_runs(robot: RobotSpec, has_command: bool, horizon: int) -> list[Excitation]:
    """Returns a calm run with many commands, and a short one with kicks and noisy actions."""
    speeds = np.array(_COMMANDS)
    extremes = np.array([speeds.min(axis=0), speeds.max(axis=0)])
    for axis, name in enumerate(SPEED_COMMANDS):
        # A script may well clip commands that no campaign would give, but not those that it would.
        if isinstance(amount := robot.command.get(name), Varying):
            values = np.array(amount.choices or amount.bounds, float)
            extremes[:, axis] = values.min(), values.max()
    speeds = speeds.clip(np.minimum(extremes[0], 0), np.maximum(extremes[1], 0))
    calm = {_STEPS_PER_COMMAND * place: as_speeds(row) for place, row in enumerate(speeds)}
    stirred = calm | {step: as_speeds(row) for step, row in zip((8, 14), extremes, strict=True)}
    # The agent is compared on the last steps, which must show a script's policy for each command.
    last = max(_STEPS_PER_COMMAND * len(speeds), min(horizon, _MOST_STEPS))
    for place, row in enumerate(speeds):
        calm[last + _LAST_STEPS_PER_COMMAND * place] = as_speeds(row)
    return [
        Excitation(
            calls=last + _LAST_STEPS_PER_COMMAND * len(speeds), commands=calm if has_command else {}
        ),
        Excitation(
            calls=70,
            seed=1,
            commands=stirred if has_command else {},
            kicks=_KICKS,
            action_noise=0.05,
        ),
    ]
