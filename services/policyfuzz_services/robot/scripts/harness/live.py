"""Episodes of a script that advance in lockstep, one policy step at a time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import PolicyfuzzError
from policyfuzz_services.robot.scripts.harness.messages import (
    Changes,
    LiveRequest,
    Report,
    ScriptEndedError,
    Speeds,
)
from policyfuzz_services.robot.scripts.harness.pilot import Pilot, RunAhead
from policyfuzz_services.robot.scripts.harness.processes import ScriptProcess, ScriptProcesses


def as_speeds(command: Iterable[float]) -> Speeds:
    """Returns a command as three plain numbers."""
    forward, sideways, turn = map(float, command)
    return forward, sideways, turn


class LiveEpisodes:
    """A process for each episode. The arrays have a row for each, and are updated in place."""

    state: Arrays
    """The fields of each `MjData` at the first call of a network in this policy step."""
    inputs: list[Arrays]
    """Each network's inputs as the script built them, flat, once that network is reached."""
    actions: Array
    """The actor's actions, once every stop has had its `call`."""
    has_ended: Array | None = None
    """If set, a script that ends by itself is marked in it, and keeps its last values."""

    def __init__(
        self,
        processes: ScriptProcesses,
        requests: Sequence[LiveRequest],
        report: Report,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self.table = np.zeros((len(requests), report.size))
        fields, self.inputs, self.actions, self._moved = report.split(self.table)
        self.state = {name: fields[name].reshape(len(requests), *shapes[name]) for name in fields}
        self._processes: dict[int, ScriptProcess] = {}
        try:
            for row, request in enumerate(requests):
                self._processes[row] = processes.start(request)
                self._processes[row].is_live = True
            self._receive(range(len(requests)))
        except BaseException:
            self.close()
            raise

    @property
    def was_moved(self) -> Array:
        """Whether the script has written `qpos` since its first policy step, as a reset does."""
        return np.asarray(self._moved[:, 0] > 0)

    def call(self, rows: Sequence[int] | Array, inputs: Arrays | None = None) -> None:
        """Runs the network at which these episodes wait, with `inputs` in place of those named."""
        changed = {name: np.asarray(values, np.float64) for name, values in (inputs or {}).items()}
        listed = np.asarray(rows).tolist()
        for place, row in enumerate(listed):
            message = {name: values[place].tobytes() for name, values in changed.items()}
            self._processes[row].link.send(message)
        self._receive(listed)

    def step(
        self,
        rows: Sequence[int] | Array,
        actions: Array | None = None,
        commands: Array | None = None,
        changes: Mapping[int, Changes] | None = None,
    ) -> None:
        """Hands the scripts these actions, or else their own, and runs to the next policy step.

        The commands hold from the next observation on. `changes` is indexed by row.
        """
        listed = np.asarray(rows).tolist()
        actions = None if actions is None else np.asarray(actions, np.float64)
        speeds = None if commands is None else np.asarray(commands, np.float64).tolist()
        for place, row in enumerate(listed):
            self._processes[row].link.send(
                (
                    None if actions is None else actions[place].tobytes(),
                    None if speeds is None else speeds[place],
                    changes.get(row) if changes else None,
                )
            )
        self._receive(listed)

    def run_ahead(self, row: int, steps: int, pilot: Pilot | None) -> Array:
        """Lets one episode take steps by itself, and returns its row of `table` after each.

        The episode must have had all its calls, and takes no `call` or `step` afterwards.
        """
        self._processes[row].link.send(RunAhead(steps, pilot))
        return np.frombuffer(self._processes[row].receive()).reshape(steps, -1)

    def end(self, rows: Iterable[int]) -> None:
        """Ends the processes of these episodes. Their rows keep their last values."""
        for row in rows:
            if process := self._processes.pop(int(row), None):
                process.end()

    def close(self) -> None:
        """Ends all processes."""
        self.end(list(self._processes))

    def _receive(self, rows: Sequence[int]) -> None:
        """Waits for each of these episodes' reports. An error has the one at fault in `rows`."""
        # The last one that was asked answers last, so this process has to wake up only once.
        for row in reversed(rows):
            if self.has_ended is not None and self.has_ended[row]:
                continue
            try:
                self.table[row] = np.frombuffer(self._processes[row].receive())
            except PolicyfuzzError as error:
                if self.has_ended is not None and isinstance(error, ScriptEndedError):
                    self.has_ended[row] = True
                    continue
                vars(error)["rows"] = [row]
                raise
