"""Runs a sim2sim script without policyfuzz, its viewer, its devices and its sleeps.

Usage: python alone.py (OUT.npz | --timed) CALLS SCRIPT.py ARGS...

The script is stopped at the policy call after the last of `CALLS`. The file then holds `time`,
`qpos` and `qvel` at each call with its `observations` and `actions`, and `ctrl` as each physics
step used it. With `--timed` nothing is recorded. The script then runs anew for each line of the
standard input, and the seconds are printed that `CALLS` policy steps took after a warm-up.

This shares no code with the product's harness, so that it can be the judge of that.
"""

import contextlib
import os
import runpy
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import mujoco
import numpy as np

WARM_UP_CALLS = 10
_, out, calls, script, *arguments = sys.argv
calls, is_timed = int(calls), out == "--timed"
source = Path(script).read_text(encoding="utf-8")
recorded, shown, starts = defaultdict(list), [], []


class Timed(BaseException):
    """Ends a timed run of the script."""


def nothing(*arguments, **keywords):
    pass


class Viewer(contextlib.nullcontext):
    """Stands in for both the passive viewer and that of the package `mujoco_viewer`."""

    sync = render = close = nothing
    lock = contextlib.nullcontext

    def __init__(self, model, data):
        super().__init__(self)
        self.cam, self.user_scn = mujoco.MjvCamera(), mujoco.MjvScene(model, 100)
        shown.append(data)

    def is_running(self):
        return True


def launch_passive(model, data, **options):
    mujoco.mj_forward(model, data)  # As the real one does.
    return Viewer(model, data)


def launch(loader):
    model, data = loader()
    shown.append(data)
    while True:
        mujoco.mj_step(model, data)


class IdleGamepad:
    init = nothing

    def __init__(self, index=0):
        pass

    def get_axis(self, index):
        return 0.0

    def get_name(self):
        return "an idle gamepad"

    def open(self, vendor, product):
        raise OSError("open failed")

    get_button = get_axis


def record_call(observation, action):
    """Records a call of the policy, and ends the process after the last."""
    if not shown:
        return
    if len(recorded["time"]) == calls:
        np.savez(out, **recorded)
        os._exit(0)
    values = {key: getattr(shown[0], key) for key in ("time", "qpos", "qvel")}
    values |= {"observations": observation[0], "actions": action[0]}
    for key, value in values.items():
        recorded[key].append(
            np.array(value.detach().numpy() if hasattr(value, "detach") else value)
        )


def time_call(observation, action):
    """Notes the time of a call of the policy, and ends the run after the last."""
    starts.append(time.perf_counter())
    if len(starts) > WARM_UP_CALLS + calls:
        raise Timed


def record_physics_steps(step=mujoco.mj_step):
    def recording_step(model, data, nstep=1):
        for _ in range(nstep):
            step(model, data)
            recorded["ctrl"].append(data.ctrl.copy())

    mujoco.mj_step = recording_step


def watch_onnx():
    import onnxruntime

    def run(session, names, feed, real=onnxruntime.InferenceSession.run):
        outputs = real(session, names, feed)
        policy_called(feed["obs"], outputs[0])
        return outputs

    onnxruntime.InferenceSession.run = run


def watch_torch():
    """Watches the outermost module, and puts on the CPU what the styles put on `cuda:0`."""
    import torch

    call, load, tensor = torch.nn.Module.__call__, torch.jit.load, torch.tensor
    running = []

    # Not by putting `call` back for a while, since a change to the class visits all subclasses.
    def watched_call(module, observation):
        running.append(module)
        action = call(module, observation)
        running.pop()
        if not running:
            policy_called(observation, action)
        return action

    torch.set_num_threads(1)
    torch.nn.Module.__call__, torch.nn.Module.to = watched_call, lambda module, device: module
    torch.jit.load = lambda file, map_location=None: load(file)
    torch.tensor = lambda values, device=None: tensor(values)
    torch.cuda.is_available = lambda: False


mujoco.viewer = SimpleNamespace(launch_passive=launch_passive, launch=launch)
sys.modules["mujoco.viewer"] = mujoco.viewer
sys.modules["mujoco_viewer"] = SimpleNamespace(MujocoViewer=Viewer)
sys.modules["hid"] = SimpleNamespace(device=IdleGamepad)
sys.modules["pygame"] = SimpleNamespace(
    init=nothing,
    event=SimpleNamespace(pump=nothing),
    joystick=SimpleNamespace(init=nothing, Joystick=IdleGamepad),
)
for name in ("pynput", "isaacgym", "wheeled_gym", "wheeled_gym.envs", "wheeled_gym.utils"):
    sys.modules[name] = MagicMock(__all__=[])
time.sleep, policy_called = nothing, time_call if is_timed else record_call
if "import torch" in source:
    watch_torch()
else:
    watch_onnx()

sys.argv, sys.path[0] = [script, *arguments], str(Path(script).parent)
if is_timed:
    for _ in sys.stdin:
        starts.clear()
        shown.clear()
        with contextlib.suppress(Timed), contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(script, run_name="__main__")
        print(starts[WARM_UP_CALLS + calls] - starts[WARM_UP_CALLS], flush=True)
else:
    record_physics_steps()
    runpy.run_path(script, run_name="__main__")
    sys.exit(f"The script ended after {len(recorded['time'])} calls of its policy.")
