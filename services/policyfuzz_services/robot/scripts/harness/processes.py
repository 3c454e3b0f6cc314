"""The processes of a script: one that is started once, and a fork of it for each episode."""

import os
import queue
import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from policyfuzz_services.domain.errors import (
    EpisodeError,
    HangError,
    PolicyfuzzError,
    SetupError,
)
from policyfuzz_services.robot.scripts.harness.messages import (
    PLACE_FILE,
    PROGRESS,
    Failure,
    Launch,
    Request,
    ScriptEndedError,
)
from policyfuzz_services.robot.scripts.spec import ScriptSpec
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.forks import Fork, ForkListener

_PROGRAM = "policyfuzz_services.robot.scripts.harness.child.program"
_STARTING_SECONDS = 60.0
"""The least time that a script gets for its imports and its loading."""
_VARIABLES = {
    # A pool of threads does not survive a fork.
    **dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
        "1",
    ),
    "CUDA_VISIBLE_DEVICES": "",
    # A call of torch allocates many small blocks, which glibc then keeps at hand.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=1000:glibc.malloc.mxfast=0",
    "MPLBACKEND": "Agg",
    "MUJOCO_GL": "disable",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
}


@dataclass(kw_only=True)
class ScriptProcess:
    """One process of a script, whose failures are raised as errors."""

    name: str
    link: ChildProcess | Fork
    scratch: Path
    step_timeout: float
    is_live: bool = False
    """Whether a failure is an error of one episode, and not of the set-up."""
    is_starting: bool = True

    def receive(self) -> Any:
        """Returns the process's next message."""
        while True:
            seconds = self.step_timeout
            if self.is_starting:
                seconds, self.is_starting = max(seconds, _STARTING_SECONDS), False
            try:
                message = self.link.receive(seconds)
            except queue.Empty:
                raise self._hang_error(seconds) from None
            except EOFError:
                link = self.link
                cause = f" ({link.cause_of_death()})" if isinstance(link, ChildProcess) else ""
                raise self._error(f"The process of {self.name} has died{cause}.") from None
            if isinstance(message, Failure):
                if message.has_ended:
                    raise ScriptEndedError(message.message, message.calls, message.loop)
                raise self._error(message.message)
            if not (isinstance(message, str) and message == PROGRESS):
                return message

    def end(self) -> None:
        """Kills the process, and removes the files that it has written."""
        self.link.kill()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _error(self, message: str) -> PolicyfuzzError:
        """Returns the error for a failure of the script."""
        return EpisodeError(message) if self.is_live else SetupError(message)

    def _hang_error(self, seconds: float) -> PolicyfuzzError:
        """Returns the error for a script that does not answer, with the line that it is at."""
        place = ""
        with suppress(OSError):
            place = (self.scratch / PLACE_FILE).read_text(encoding="utf-8")
        message = (
            f"{self.name} hung{place}: it did not reach its policy's call within {seconds:g} s "
            "(env.step_timeout)."
        )
        return HangError(message) if self.is_live else SetupError(message)


class ScriptProcesses:
    """Gives each episode a process, in which the script has got as far as its simulation."""

    def __init__(
        self, spec: ScriptSpec, step_timeout: float, *, forks: bool, finds_variables: bool
    ) -> None:
        self._spec, self._step_timeout, self._finds_variables = spec, step_timeout, finds_variables
        self._folder = Path(spec.folder or ".").absolute()
        self._file = self._folder / spec.file
        if not self._folder.is_dir():
            raise SetupError(f"There is no folder {self._folder} to run the script from.")
        if not self._file.is_file():
            raise SetupError(f"There is no script {self._file}.")
        self.name, self._count = self._file.name, 0
        self.shortcuts: tuple[str, ...] = ()
        self._original: tuple[ScriptProcess, ForkListener] | None = None
        with ExitStack() as stack:
            self._scratch = stack.enter_context(scratch_folder()).resolve()
            if forks:
                listener = ForkListener(self._scratch)
                stack.callback(listener.close)
                original = self._launch(self._scratch / "original", listener.address)
                stack.callback(original.end)
                original.receive()
                self._original = original, listener
            self._stack = stack.pop_all()

    def start(self, request: Request) -> ScriptProcess:
        """Returns a new process that is carrying out the request. The caller ends it."""
        self._count += 1
        scratch = self._scratch / str(self._count)
        if self._original:
            process = self._fork(*self._original, scratch)
        else:
            process = self._launch(scratch, None)
        process.link.send(replace(request, shortcuts=self.shortcuts))
        return process

    def ask(self, request: Request) -> Any:
        """Returns the one answer of a new process to the request."""
        process = self.start(request)
        try:
            return process.receive()
        finally:
            process.end()

    def close(self) -> None:
        """Ends the original process with all its forks, and removes the scratch folder."""
        self._stack.close()

    def _fork(
        self, original: ScriptProcess, listener: ForkListener, scratch: Path
    ) -> ScriptProcess:
        """Returns a fork of the original process."""
        original.link.send(str(scratch))
        try:
            original.receive()
            link = listener.accept(_STARTING_SECONDS)
        except (SetupError, queue.Empty, EOFError) as error:
            raise EpisodeError(f"The process of {self.name} could not be forked. {error}") from None
        return ScriptProcess(
            name=self.name, link=link, scratch=scratch, step_timeout=self._step_timeout
        )

    def _launch(self, scratch: Path, fork_address: str | None) -> ScriptProcess:
        """Starts the script in a new interpreter."""
        variables = {**os.environ, **_VARIABLES}
        child = ChildProcess(
            ChildProgram(module=_PROGRAM, folder=self._folder, variables=variables, is_quiet=True)
        )
        child.send(
            Launch(
                file=str(self._file),
                args=list(self._spec.args),
                variables=list(self._spec.command),
                finds_variables=self._finds_variables,
                unneeded_modules=list(self._spec.unneeded_modules),
                scratch=str(scratch),
                step_timeout=self._step_timeout,
                fork_address=fork_address,
            )
        )
        return ScriptProcess(
            name=self.name, link=child, scratch=scratch, step_timeout=self._step_timeout
        )
