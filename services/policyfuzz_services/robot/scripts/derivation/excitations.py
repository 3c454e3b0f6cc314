"""The runs that stir a script up, so that it shows all that a campaign could make it do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.harness.messages import ScriptEndedError
from policyfuzz_services.robot.scripts.harness.script import Script
from policyfuzz_services.robot.scripts.replay import first_steps, steps_of_substeps
from policyfuzz_services.robot.scripts.trace import Excitation, Trace

Vector = tuple[float, float, float]
USUAL_THRESHOLDS = (0.001, 0.01, 0.02, 0.03, 0.05, 0.08, 0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
"""The sizes of a command below which scripts like to treat it as none."""
_FORCED_SIZES = (2, 3, 5, 5, 10, 30, 300, 300)
_LARGE_COMMANDS = ((1.5, 3, 6, 30), (500,))
_TOPPLING_SPEEDS = (1, 1.5, 2, 3, 4, 6)
_MODEST_COMMAND = np.array([0.6, 0.3, 0.5])
_SHORT_RUN, _FEWEST_CALLS, _SMALL_SIZES = 60, 3, 5
# In rad/s or m/s. MuJoCo soon resets a simulation that is this fast.
_DIVERGING_SPEED = 1_000


@dataclass(frozen=True)
class Run:
    """One traced run, and how it was stirred up."""

    excitation: Excitation
    trace: Trace
    stop: str = ""
    """Why the script stopped before the run was over, if it did."""

    @property
    def has_own_actions(self) -> bool:
        """Whether the trace has the policy's own actions."""
        return not (self.excitation.action_noise or self.excitation.forced_actions)


def control_runs(seed: int = 0) -> list[Excitation]:
    """Returns short runs with noisy and with very large actions, which show the control law."""
    runs = [Excitation(calls=60, action_noise=noise) for noise in (0.05, 0.1, 0.15, 0.3)]
    for size in _FORCED_SIZES:
        forced = dict.fromkeys((2, 4, 6), float(size))
        runs.append(Excitation(calls=9, action_noise=0.1, forced_actions=forced))
    return [replace(run, seed=100 * seed + index) for index, run in enumerate(runs)]


def stirring_runs(
    seed: int, step_seconds: float, seconds: float, thresholds: Sequence[float] | None
) -> list[Excitation]:
    """Returns runs that reach late times, a fall in any direction, and every size of command.

    The first is calm, stops and sets off again, and lasts `seconds`. Commands pass closely by each
    of the `thresholds`, which are None for a script without a command.
    """
    rng = np.random.default_rng(seed)

    def steps(duration: float) -> int:
        """Returns the number of policy steps in so many seconds."""
        return max(1, round(duration / step_seconds))

    def modest_commands(calls: int, every: int) -> dict[int, Vector]:
        """Returns a new modest command for every so many steps."""
        places = range(0, calls, every)
        return {place: _vector(rng.uniform(-1, 1, 3) * _MODEST_COMMAND) for place in places}

    long = steps(seconds)
    # A script may end its stride, or restart its clock, some time after the robot is told to stop.
    stops = dict.fromkeys(range(steps(2), long, 5 * steps(2)), (0.0, 0.0, 0.0))
    runs = [Excitation(calls=long, commands=modest_commands(long, steps(2)) | stops)]
    for turn, speed in enumerate(_TOPPLING_SPEEDS):
        angle = 2.4 * turn + rng.uniform(0, 1)
        kick = _vector(speed * np.array([np.cos(angle), np.sin(angle), 0]))
        kicks = dict.fromkeys((steps(0.2), steps(0.5), steps(0.8)), kick)
        commands = modest_commands(steps(1.6), steps(0.2))
        runs.append(Excitation(calls=steps(1.6), kicks=kicks, commands=commands))
    if thresholds is None:
        runs = [replace(run, commands={}) for run in runs]
    else:
        # A script may treat a lasting rest apart, or a heading that has passed half a turn.
        runs.append(Excitation(calls=steps(7), commands={0: (0, 0, 0), steps(6): (0.4, 0, 0)}))
        runs.append(Excitation(calls=steps(7), commands={0: (0.3, 0, 0.8 * (-1) ** seed)}))
        runs += _command_ladders(rng, thresholds)
    return [replace(run, seed=100 * seed + 50 + index) for index, run in enumerate(runs)]


def trace_runs(script: Script, excitations: Iterable[Excitation]) -> list[Run]:
    """Traces each run up to where the script stops or its simulation diverges."""
    return [run for excitation in excitations if (run := _trace_run(script, excitation))]


def _trace_run(script: Script, excitation: Excitation) -> Run | None:
    """Traces one run as far as it goes; None if the script stops almost at once."""
    stop, calls = "", excitation.calls
    while calls >= _FEWEST_CALLS:
        try:
            (trace,) = script.trace([replace(excitation, calls=calls)], ignores_stops=False)
            break
        except ScriptEndedError as error:
            stop, calls = str(error), min(error.calls, calls) - 1
        except SetupError as error:
            stop, calls = str(error), calls * 2 // 3
    else:
        return None
    speeds = np.abs(trace.before_substeps["qvel"][trace.substep_of_call[0] :]).max(axis=1)
    if (has_diverged := ~(speeds < _DIVERGING_SPEED)).any():
        count = int(steps_of_substeps(trace)[has_diverged.argmax()])
        return Run(excitation, first_steps(trace, count)) if count else None
    return Run(excitation, trace, stop)


def _command_ladders(rng: np.random.Generator, thresholds: Sequence[float]) -> list[Excitation]:
    """Returns short runs with a new command in each step, from the tiniest to huge ones."""
    directions = [*np.eye(3), np.array([0.6, 0.8, 0]), np.array([0.48, 0.6, 0.64])]
    sizes = [1e-5, *(size * side for size in thresholds if size for side in (0.999, 1.001))]
    sizes += rng.uniform(0, 1.2, 8).tolist()
    commands = [size * way * rng.choice([-1, 1], 3) for size in sizes for way in directions]
    # These tell a dead zone of each speed from one of the whole command.
    commands += [np.where(way, size, 0.45) for size in sizes[:_SMALL_SIZES] for way in np.eye(3)]
    shuffled = rng.permutation(np.array([*commands, *np.zeros((5, 3))]))
    ladders = np.array_split(shuffled, len(shuffled) // _SHORT_RUN + 1)
    for large_sizes in _LARGE_COMMANDS:
        large = [size * rng.uniform(0.8, 1, 3) * rng.choice([-1, 1], 3) for size in large_sizes]
        ladders.append(np.array([np.zeros(3), *(sign * c for c in large for sign in (1, -1))]))
    return [
        Excitation(calls=len(ladder), commands=dict(enumerate(map(_vector, ladder))))
        for ladder in ladders
    ]


def _vector(values: Iterable[float]) -> Vector:
    """Returns three numbers as a tuple."""
    x, y, z = map(float, values)
    return x, y, z
