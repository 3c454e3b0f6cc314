"""The hub of a script's process: it forks for each episode, and hands each event to the episode."""

import gc
import os
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.calls import NetworkCall
from policyfuzz_services.robot.scripts.harness.child.clock import Clock
from policyfuzz_services.robot.scripts.harness.child.command import Command
from policyfuzz_services.robot.scripts.harness.child.episode import Episode, PlannedEpisode
from policyfuzz_services.robot.scripts.harness.child.files import Files
from policyfuzz_services.robot.scripts.harness.child.imports import do_nothing
from policyfuzz_services.robot.scripts.harness.child.live import LiveEpisode
from policyfuzz_services.robot.scripts.harness.child.loops import Loops
from policyfuzz_services.robot.scripts.harness.child.recording import SurveyEpisode, TracedEpisode
from policyfuzz_services.robot.scripts.harness.child.seeds import Seeds
from policyfuzz_services.robot.scripts.harness.messages import (
    PLACE_FILE,
    Failure,
    Launch,
    LiveRequest,
    SurveyRequest,
    TraceRequest,
)
from policyfuzz_services.runtime.child_program import Pipes
from policyfuzz_services.runtime.forks import Forker, Link

_EPISODES: dict[type, type[Episode]] = {
    SurveyRequest: SurveyEpisode,
    TraceRequest: TracedEpisode,
    LiveRequest: LiveEpisode,
}
_OWN_THREADS = 3
"""The main thread, the reader of the pipes, and the one that notes the script's line."""
_SETTLING_SECONDS = 0.2
_exit = os._exit


class Control:
    """What the replaced functions of one process share.

    An episode begins at the first physics step, call of a network or read of the command, before
    which nothing depends on it. The thread that gets there owns the simulation.
    """

    def __init__(self, launch: Launch, pipes: Pipes) -> None:
        self.name = Path(launch.file).name
        self.link: Pipes | Link = pipes
        self.files = Files(Path(launch.scratch))
        self.clock = Clock(self)
        self.command = Command(launch.variables, self._begin_if_loaded)
        self.loops = Loops()
        self.seeds = Seeds()
        self.episode: Episode | None = None
        self.owner: int | None = None
        self.has_network = self.has_rendered = False
        self.brightness = 0
        self.shortcuts: dict[str, Callable[[], object]] = {}
        self.scene_files: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.data_indices: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._launch, self._pid, self._data_count = launch, os.getpid(), 0
        self._stopped_threads: set[int | None] = set()
        self._can_change_owner = True
        self._thread_error = ""
        self._first_to_begin = threading.Lock()
        self._start_noting_place()

    @property
    def is_own_process(self) -> bool:
        """Whether this is the harness's process, and not one that the script has forked."""
        return os.getpid() == self._pid

    @property
    def has_other_threads(self) -> bool:
        """Whether a thread that the script has started is running."""
        return threading.active_count() > _OWN_THREADS

    def index_of(self, data: Any) -> int:
        """Returns the place of an `MjData` in the order in which the script has made them."""
        if data not in self.data_indices:
            self.data_indices[data] = self._data_count
            self._data_count += 1
        return self.data_indices[data]

    def running_episode(self) -> Episode:
        """Returns the episode, which begins now if it has not yet."""
        if self.episode is None:
            return self._begin()
        if threading.get_ident() != self.owner:
            self._change_owner(self.episode)
        return self.episode

    def call_network(self, call: NetworkCall) -> None:
        """Runs a network's call, through the episode if there is a simulation."""
        if self._data_count:
            self.running_episode().call_network(call)
        else:
            call.run()

    def is_bystander(self) -> bool:
        """Whether the calling thread is not the simulation's, or is unlikely to become it."""
        if self.owner is None:
            return threading.current_thread() is not threading.main_thread()
        return threading.get_ident() != self.owner

    def stop_if_left_behind(self) -> None:
        """Blocks the calling thread for good if it would not have survived the fork."""
        if threading.get_ident() in self._stopped_threads:
            threading.Event().wait()

    def awaits(self, thread: threading.Thread) -> bool:
        """Whether the script goes on in this thread after its main thread has returned."""
        return not thread.daemon and (
            self.owner is None or thread.ident not in self._stopped_threads
        )

    def receive(self) -> Any:
        """Returns the parent's next message, and ends this process if there is none to come."""
        try:
            return self.link.receive()
        except EOFError:
            _exit(0)

    def finish(self, message: Any) -> NoReturn:
        """Sends the last message, and waits to be ended."""
        self.link.send(message)
        while True:
            self.receive()

    def fail(self, problem: str) -> NoReturn:
        """Reports what is wrong, as the rest of a sentence about the script."""
        self.finish(Failure(message=f"{self.name} {problem}{self._thread_error}"))

    def report_end(self, error: BaseException | None) -> NoReturn:
        """Reports that the script has returned, exited or raised an exception."""
        if not self.is_own_process:
            _exit(int(error is not None))
        self.stop_if_left_behind()
        episode = self.episode
        calls = episode.calls if episode else 0
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
            message = places.explain_exception(self.name, error)
            # This is how many scripts end, at the last frame of their motion.
            has_ended = isinstance(error, IndexError) and isinstance(episode, PlannedEpisode)
            if has_ended and calls:
                message += f" If its motion ends there, set env.horizon below {calls}."
            self.finish(Failure(message=message, has_ended=has_ended and calls > 0, calls=calls))
        loop = self.loops.ended_around(episode.stack) if episode else None
        ending = places.explain_exit(error, loop)
        if not episode or not calls:
            self.fail(
                f"{ending} before it had {'called' if episode else 'stepped MuJoCo and called'} "
                "a policy (TorchScript, ONNX Runtime or a torch module)."
            )
        message = f"{self.name} {ending} after {episode.seconds:.3g} simulated seconds."
        if calls > 1 and not getattr(error, "code", None):
            message += f" Let it run longer, or set env.horizon below {calls}."
        self.finish(Failure(message=message, has_ended=True, calls=calls, loop=loop))

    def note_end_of_thread(self, error: BaseException | None) -> None:
        """Reports the end of the simulation's thread, and remembers another thread's exception."""
        if threading.get_ident() == self.owner:
            self.report_end(error)
        if isinstance(error, Exception):
            self._thread_error = " " + places.explain_exception("One of its threads", error)

    def _begin_if_loaded(self) -> None:
        """Begins the episode, unless each episode would then have to load the scene or policy."""
        if self._data_count and self.has_network and not self.is_bystander():
            self._begin()

    def _begin(self) -> Episode:
        """Returns the episode that the parent asks for. The original process stays here to fork."""
        self._first_to_begin.acquire()
        self.owner = threading.get_ident()
        self._stopped_threads = {thread.ident for thread in threading.enumerate()} - {self.owner}
        if address := self._launch.fork_address:
            self._serve_forks(address)
        request = self.receive()
        for name in request.shortcuts:
            self.shortcuts.get(name, do_nothing)()
        self.clock.align()
        self.seeds.reseed(request.seed)
        self.command.activate(request.variables)
        self.episode = _EPISODES[type(request)](self, request)
        return self.episode

    def _serve_forks(self, address: str) -> None:
        """Forks whenever the parent asks, and returns only in a fork."""
        forker = Forker(address)
        # A collection in a fork would touch, and so copy, all of this process's memory.
        gc.freeze()
        if self.has_other_threads:
            # Each comes to rest at its next sleep, where it is unlikely to hold a lock.
            threading.Event().wait(_SETTLING_SECONDS)
        # Python seeds this generator anew in a fork.
        random_state = random.getstate()
        while True:
            sys.stderr.flush()
            self.link.send(None)
            scratch = self.receive()
            if link := forker.fork():
                break
        random.setstate(random_state)
        self.link, self._pid = link, os.getpid()
        # New threads may get the numbers of those that are gone.
        self._stopped_threads.clear()
        self.files.add_layer(Path(scratch))
        self._start_noting_place()

    def _change_owner(self, episode: Episode) -> None:
        """Lets a new thread take over the simulation once, before the policy has begun."""
        self.stop_if_left_behind()
        if episode.calls or not self._can_change_owner:
            self.fail(
                f"steps MuJoCo or calls its policy from several threads{places.here()}, so its "
                "runs would not repeat. Do both in one loop."
            )
        self.owner, self._can_change_owner = threading.get_ident(), False

    def _start_noting_place(self) -> None:
        """Starts a thread that writes down the script's line now and then, in case it hangs."""
        file, seconds = self.files.scratch / PLACE_FILE, self._launch.step_timeout / 3

        def note_place() -> None:
            while not threading.Event().wait(min(seconds, 10)):
                frame = sys._current_frames().get(self.owner or threading.main_thread().ident or 0)
                with suppress(OSError):
                    file.parent.mkdir(exist_ok=True)
                    # The parent may read it at any moment.
                    file.with_suffix(".new").write_text(places.at(frame), encoding="utf-8")
                    file.with_suffix(".new").replace(file)

        threading.Thread(target=note_place, daemon=True).start()
