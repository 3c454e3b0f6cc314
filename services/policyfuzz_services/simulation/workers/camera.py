"""Takes pictures of episodes in worker processes, since a graphics library can abort its host."""

import logging
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Footage
from policyfuzz_services.domain.errors import CannotDrawError, PolicyfuzzError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.tasks import complete
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.simulation.environments.registry import is_built_in, make_environment
from policyfuzz_services.simulation.failures import blamed_on_environment
from policyfuzz_services.simulation.service import LocalSimulation
from policyfuzz_services.simulation.workers.worker import Blueprint, Deadline, Worker

# pygame needs neither a screen nor a sound card for this.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    "EGL_LOG_LEVEL": "fatal",
}
_log = logging.getLogger(__name__)


class WorkerCamera:
    """Each film has a process of its own: closing one environment blinds the others in MuJoCo."""

    def __init__(self, factory: Callable[[], LocalSimulation], code: CodeAccess) -> None:
        self._blueprint = Blueprint.of(factory)
        self._code = code
        self._back_ends = _mujoco_back_ends()

    def film(
        self,
        env: EnvironmentSpec,
        case: Cases,
        actions: Array,
        steps: Callable[[float], Sequence[int]],
    ) -> Footage:
        if is_built_in(env.name) and (here := make_environment(env, self._code)).info.external:
            # Its servers have a single owner, which is this process.
            wanted = steps(here.frames_per_second)
            with blamed_on_environment():
                pictures = list(
                    here.pictures(case.inputs[0], int(case.env_seeds[0]), actions, wanted)
                )
            return Footage(here.frames_per_second, wanted, (picture for picture in pictures))
        with closing(self._worker({})) as worker:
            profile = complete(worker.call(Deadline.for_making(env), "profile", env))
        wanted = steps(profile.frames_per_second)
        for back_end in self._back_ends if profile.uses_mujoco else [None]:
            variables = {"MUJOCO_GL": back_end} if back_end else {}
            reel = self._pictures(variables, env, case, actions, wanted)
            try:
                # Up to the first picture, which shows whether it can draw.
                next(reel)
            except PolicyfuzzError as error:
                # OpenGL's libraries fail in too many ways to be recognised.
                if not back_end or isinstance(error, CannotDrawError):
                    raise
                _log.debug("MuJoCo cannot draw with %s: %s", back_end, error)
                continue
            self._back_ends = [back_end] if back_end else self._back_ends
            return Footage(profile.frames_per_second, wanted, reel)
        raise CannotDrawError(
            "MuJoCo finds no OpenGL here; install EGL or OSMesa (on Debian or Ubuntu, "
            "`apt install libosmesa6`)."
        )

    def _pictures(
        self,
        variables: dict[str, str],
        env: EnvironmentSpec,
        case: Cases,
        actions: Array,
        steps: Sequence[int],
    ) -> Generator[Array, None, None]:
        """Yields the first picture twice."""
        deadline = replace(Deadline.for_step(env), seconds=Deadline.for_making(env).seconds)
        with closing(self._worker(variables)) as worker:
            complete(worker.call(deadline, "film", env, case, actions, steps))
            for index in range(len(steps)):
                picture = complete(worker.call(deadline, "next_picture"))
                if np.ndim(picture) != 3 or picture.shape[2] not in (3, 4):
                    raise CannotDrawError("The environment's render() gives no RGB picture.")
                yield from [picture[:, :, :3].astype(np.uint8)] * (1 if index else 2)

    def _worker(self, variables: dict[str, str]) -> Worker:
        return Worker(self._blueprint, _HEADLESS | variables)


def _mujoco_back_ends() -> list[str]:
    """The user's own choice comes first. Without a screen, GLFW would abort."""
    usual = ["egl", "osmesa"] if sys.platform == "linux" else []
    if not usual or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        usual.append("glfw")
    return list(dict.fromkeys(filter(None, [os.environ.get("MUJOCO_GL"), *usual])))
