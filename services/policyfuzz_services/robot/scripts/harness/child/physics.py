"""Takes control at MuJoCo's steps, and notes which file each model comes from."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco

from policyfuzz_services.physics.mujoco_timers import switch_off_timers
from policyfuzz_services.robot.scripts.harness.child.control import Control
from policyfuzz_services.robot.scripts.harness.child.imports import patch


def install(control: Control) -> None:
    """Replaces MuJoCo's functions that step, load and make data."""
    step, step1, step2 = mujoco.mj_step, mujoco.mj_step1, mujoco.mj_step2
    make_data = mujoco.MjData.__init__

    def mj_step(m: Any, d: Any, nstep: int = 1) -> None:
        episode = control.running_episode()
        if d is not episode.data and not episode.adopts(d):
            step(m, d, nstep)
            return
        while nstep > 0:
            episode.before_step(m)
            step(m, d)
            episode.count_step(m)
            episode.after_step()
            nstep -= 1

    def mj_step1(m: Any, d: Any) -> None:
        episode = control.running_episode()
        if d is episode.data or episode.adopts(d):
            episode.before_step(m)
        step1(m, d)

    def mj_step2(m: Any, d: Any) -> None:
        episode = control.running_episode()
        step2(m, d)
        if d is episode.data:
            episode.count_step(m)
            episode.after_step()

    def make_counted_data(data: Any, *args: Any, **keywords: Any) -> None:
        make_data(data, *args, **keywords)
        control.index_of(data)

    patch(mujoco, mj_step=mj_step, mj_step1=mj_step1, mj_step2=mj_step2)
    patch(mujoco.MjData, __init__=make_counted_data)
    for name in ("from_xml_path", "from_binary_path"):
        setattr(mujoco.MjModel, name, _loader(control, getattr(mujoco.MjModel, name), True))
    patch(mujoco.MjSpec, from_file=_loader(control, mujoco.MjSpec.from_file, False))
    switch_off_timers()
    # MuJoCo would write MUJOCO_LOG.TXT.
    mujoco.set_mju_user_warning(lambda text: print("MuJoCo:", text, file=sys.stderr))


def _loader(control: Control, load: Callable[..., Any], gives_model: bool) -> Any:
    """Returns a loader that also finds files that the script has written."""

    def load_noted(filename: Any, *args: Any, **keywords: Any) -> Any:
        if control.files.is_written(filename):
            return load(control.files.among_neighbours(filename), *args, **keywords)
        loaded = load(filename, *args, **keywords)
        control.files.read[file := str(Path(filename).absolute())] = None
        if gives_model:
            control.scene_files[loaded] = file
        return loaded

    return staticmethod(load_noted)
