"""Starts Python processes for tests by forking an interpreter that has done its imports.

A simulation worker spends most of a second on imports, and a server more than that. A fork takes
a few hundredths, and is still a new process that has run no episode and loaded no user code.

`conftest.py` starts all workers and job processes in this way. A test starts `python -m policyfuzz`
in this way by using `ForkedProcess` in place of `subprocess.Popen`. A forked process is a
descendant of the test's process, but not a child of the process that asked for it.
"""

import atexit
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from types import ModuleType, SimpleNamespace

from policyfuzz_services.runtime.process_tree import ProcessTree

_IS_SUPPORTED = sys.platform == "linux"
_WORKER, _COMMAND = "worker", "command"
_WORKER_PROGRAM = "policyfuzz_services.simulation.workers.worker_program"
_WORKER_MODULES = (
    _WORKER_PROGRAM,
    "policyfuzz_services.simulation.environments.gymnasium.environment",
    "policyfuzz_services.rollout.scenario",
    "policyfuzz_services.agent.service",
    "policyfuzz_services.wiring.workers",
)
_COMMAND_PACKAGES = tuple(f"policyfuzz_services.{name}" for name in ("wiring", "jobs", "fuzzer"))
_COMMAND_MODULES = (
    *("policyfuzz.cli", "PIL.Image", "pyarrow.parquet", "scipy.optimize", "scipy.stats"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg"),
    *("sklearn.cluster", "sklearn.decomposition", "sklearn.ensemble", "sklearn.tree"),
)
# A library that has started threads as it was imported might not survive a fork.
_NO_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
_VARIABLES_AT_START = dict(os.environ)
_addresses = {}
_starting = threading.Lock()


class ForkedProcess(subprocess.Popen):
    """A `Popen` that forks `python -c` and `python -m` commands, and starts others as usual."""

    _has_ended = None

    def _execute_child(self, command, *settings):
        folder, environment = settings[4], os.environ if settings[5] is None else settings[5]
        pipes = settings[9:15]
        command = list(map(str, command))
        if not _can_fork(command, environment):
            super()._execute_child(command, *settings)
            return
        # The worker server starts in any case, so that a forked command can use it too.
        address = _server_address(_WORKER)
        if _WORKER_PROGRAM not in command:
            address = _server_address(_COMMAND)
        request = {
            "arguments": command[1:],
            "folder": str(folder or os.getcwd()),  # noqa: PTH109
            "environment": dict(environment),
            "servers": dict(_addresses),
        }
        child_ends = (pipes[0], pipes[3], pipes[5])
        streams = [inherited if end == -1 else end for inherited, end in enumerate(child_ends)]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            socket.send_fds(connection, [b"."], streams)
            connection.sendall(pickle.dumps(request))
            replies = connection.makefile("rb")
        self.pid = int(replies.readline())
        self._close_pipe_fds(*pipes)
        self._has_ended = threading.Event()
        threading.Thread(target=self._receive_status, args=[replies], daemon=True).start()

    def poll(self):
        return self.returncode if self._has_ended else super().poll()

    def wait(self, timeout=None):
        if not self._has_ended:
            return super().wait(timeout)
        if not self._has_ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _receive_status(self, replies):
        with replies:
            self.returncode = int(replies.readline() or -signal.SIGKILL)
        self._has_ended.set()


def run_forked(command, *, timeout=None, **options):
    """Runs a command to its end as a `ForkedProcess`, and captures its output as text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ForkedProcess(command, **pipes | options) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def fork_child_processes():
    """Makes the product start its workers and its job processes as `ForkedProcess`."""

    def start(command, **options):
        # The watchdog imports little, and CARLA's client is kept apart from everything else.
        is_forked = options.get("stdout") == subprocess.PIPE and not options.get("stderr")
        return (ForkedProcess if is_forked else subprocess.Popen)(command, **options)

    replacement = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    sys.modules[ProcessTree.__module__].subprocess = replacement


def _python_variables(environment):
    """Returns the variables that an interpreter reads as it starts, which a fork cannot change."""
    return {name: value for name, value in environment.items() if name.startswith("PYTHON")}


def _can_fork(command, environment):
    return (
        _IS_SUPPORTED
        and command[0] == sys.executable
        and command[1] in ("-c", "-m")
        and _python_variables(environment) == _python_variables(_VARIABLES_AT_START)
    )


def _server_address(kind):
    """Returns the socket of the server for workers or for commands, and starts it on first use."""
    with _starting:
        if kind not in _addresses:
            folder = tempfile.mkdtemp(prefix="fork-server-")
            address = f"{folder}/socket"
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen(64)
                server = subprocess.Popen(
                    [sys.executable, __file__, kind, str(listener.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=_VARIABLES_AT_START | _NO_THREADS,
                    cwd=folder,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            atexit.register(server.communicate)
            _addresses[kind] = address
        return _addresses[kind]


def _import_ahead(kind):
    """Imports what a worker, or what a command or a job's process, is likely to need."""
    for module in _WORKER_MODULES:
        importlib.import_module(module)
    if kind == _COMMAND:
        sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=_refuse_heavy_libraries))
        modules = list(_COMMAND_MODULES)
        for package in map(importlib.import_module, _COMMAND_PACKAGES):
            inner = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
            modules += [module.name for module in inner]
        for module in modules:
            with suppress(_LeftOutError):
                importlib.import_module(module)
        sys.meta_path.remove(finder)
    gc.collect()


class _LeftOutError(ImportError):
    """A module needs a library that is not imported ahead."""


def _refuse_heavy_libraries(name, *_):
    """Raises for torch, which starts threads, and for MuJoCo, which reads MUJOCO_GL on import."""
    if name in ("torch", "mujoco"):
        raise _LeftOutError(name)


def _serve(listener):
    """Forks for each request, and returns only in the new process, with its request.

    The server ends when its standard input closes. Between it and each new process stands a
    monitor, which reports the exit status.
    """
    monitors = set()
    while True:
        ready, _, _ = select.select([listener, sys.stdin], [], [], 1.0)
        monitors = {pid for pid in monitors if not os.waitpid(pid, os.WNOHANG)[0]}
        if sys.stdin in ready:
            os._exit(0)
        if not ready:
            continue
        connection, _ = listener.accept()
        with connection:
            if monitor := os.fork():
                monitors.add(monitor)
                continue
            listener.close()
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            with connection.makefile("rb") as incoming:
                request = pickle.load(incoming)
            if not (process := os.fork()):
                os.setsid()
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                    os.close(stream)
                connection.sendall(b"%d\n" % os.getpid())
                return request
            try:
                for stream in streams:
                    os.close(stream)
                connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]))
            finally:
                os._exit(0)


def _run(arguments, folder, environment, servers):
    """Runs `-c CODE ...` or `-m MODULE ...` as a new interpreter would."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    _addresses.update(servers)
    fork_child_processes()
    option, program, *program_arguments = arguments
    sys.argv[:] = [option, *program_arguments]
    sys.path[0] = folder if option == "-m" else ""
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(program, vars(main))


if __name__ == "__main__":
    _import_ahead(sys.argv[1])
    _run(**_serve(socket.socket(fileno=int(sys.argv[2]))))
