"""Takes pictures of episodes in worker processes, since a graphics library can abort its host."""

import logging
import os
import sys
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage
from policyfuzz_services.domain.errors import (
    CannotDrawError,
    EpisodeError,
    OverloadedError,
    SetupError,
)
from policyfuzz_services.domain.services import run_task
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.workers.worker import Deadline, Worker, WorkerSetup
from policyfuzz_services.simulation.workers.worker_program import EnvironmentProfile

# pygame needs neither a screen nor a sound card for this.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "EGL_LOG_LEVEL": "fatal",
}
_log = logging.getLogger(__name__)


class Camera:
    """Films episodes, each in a worker process of its own.

    In MuJoCo, closing one environment would blind the others of its process.
    """

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._back_ends = _mujoco_back_ends()
        self._free_slots = threading.Semaphore(limits.FILMS)

    def film(self, profile: EnvironmentProfile, env: EnvironmentSpec, *film: object) -> Footage:
        """Returns the footage of one episode, trying each OpenGL back end if it uses MuJoCo.

        `film` holds the other arguments of `Simulation.film`.
        """
        for back_end in self._back_ends if profile.uses_mujoco else [None]:
            variables = {"MUJOCO_GL": back_end} if back_end else {}
            pictures = self._pictures_from_worker(variables, env, *film)
            try:
                # Up to the first picture, which shows whether it can draw.
                next(pictures)
            except (EpisodeError, SetupError) as error:
                # OpenGL's libraries fail in too many ways to be recognised.
                if not back_end or isinstance(error, CannotDrawError):
                    raise
                _log.debug("MuJoCo cannot draw with %s: %s", back_end, error)
                continue
            self._back_ends = [back_end] if back_end else self._back_ends
            return Footage(profile.frames_per_second, pictures)
        raise CannotDrawError(
            "MuJoCo finds no OpenGL here; install EGL or OSMesa (on Debian or Ubuntu, "
            "`apt install libosmesa6`)."
        )

    def _pictures_from_worker(
        self, variables: dict[str, str], env: EnvironmentSpec, *film: object
    ) -> Generator[Array, None, None]:
        """Starts a worker with these environment variables, and yields the pictures it draws.

        The first picture is yielded twice, so that the caller can take one to test the back end.
        """
        deadline = replace(Deadline.for_step(env), seconds=Deadline.for_making(env).seconds)
        if not self._free_slots.acquire(blocking=False):
            raise OverloadedError(f"{limits.FILMS} films are being made already; try again later.")
        try:
            with closing(Worker(self._setup, _HEADLESS | variables)) as worker:
                run_task(worker.call(deadline, "film", env, *film))
                yield (picture := run_task(worker.call(deadline, "next_picture")))
                while picture is not None:
                    yield picture
                    picture = run_task(worker.call(deadline, "next_picture"))
        finally:
            self._free_slots.release()


def _mujoco_back_ends() -> list[str]:
    """Returns the OpenGL back ends to try, with the user's own choice first.

    GLFW is left out where there is no screen, since it would abort.
    """
    back_ends = ["egl", "osmesa"] if sys.platform == "linux" else []
    if not back_ends or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        back_ends.append("glfw")
    return list(dict.fromkeys(filter(None, [os.environ.get("MUJOCO_GL"), *back_ends])))
