"""Whole campaigns on the G1 humanoid's spin kick under four disturbances, beside MuJoCo's step."""

import copy
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np

import policyfuzz
from benchmarks.measuring import Sheet, campaign
from benchmarks.mujoco_alone import Recording, physics_rate, record
from benchmarks.sim2sim_tasks import PlainSpinKick
from policyfuzz_services.runtime.yaml_files import read_yaml

_EPISODES, _TESTS = 20, "--tests=4608"
_SPEED = {"range": [-0.4, 0.4]}
_DISTURBANCES = {
    "shove": {
        "kind": "kick",
        "velocity_x": _SPEED,
        "velocity_y": _SPEED,
        "at": {"range": ["0s", "2.98s"]},
    },
    "floor": {"kind": "friction", "value": {"range": [0.4, 1.2]}},
    "load": {"kind": "mass", "scale": {"range": [0.9, 1.2]}},
    "lag": {"kind": "action_delay", "by": {"range": ["0ms", "20ms"]}},
}


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    folder = Path(data, "robots", "g1_spinkick")
    recordings = _recordings(folder)
    baselines = [
        physics_rate(recordings),
        physics_rate(list(map(_with_sparse_jacobian, recordings))),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "spin_kick.yaml")
        policyfuzz.init(str(folder / "policy.onnx"), scene=folder / "scene.xml", out=file)
        keys = read_yaml(file)
        keys["env"] |= {"suite": "off", "disturbances": _DISTURBANCES}
        file.write_text(json.dumps(keys))
        run = campaign(file, _TESTS, baselines=baselines)
    bound, sparse_bound = run.baselines
    sheet.figure("mj_step alone, on all cores", bound, "steps/s")
    sheet.figure("the default campaign", run.action_rate, "steps/s")
    sheet.at_least("  of mj_step alone", 100 * run.action_rate / bound, "%", 85)
    sheet.figure(
        "  of mj_step alone, with sparse Jacobians", 100 * run.action_rate / sparse_bound, "%"
    )
    workers = [size for sizes in run.megabytes for size in sizes[1:]]
    sheet.below("  the largest worker", max(workers), "MB", 1_000)


def _recordings(folder: Path) -> list[Recording]:
    """Plays episodes under the same disturbances, and keeps those without a fall."""
    rng, robot, recordings = np.random.default_rng(0), PlainSpinKick(folder), []
    model, pelvis_mass = robot.model, robot.model.body_mass[1]
    for _ in range(_EPISODES):
        model.geom_friction[:, 0] = rng.uniform(0.4, 1.2)
        model.body_mass[1] = pelvis_mass * rng.uniform(0.9, 1.2)
        mujoco.mj_setConst(model, robot.data)
        robot.reset(frame := int(rng.integers(robot.frames // 4)))
        steps, kick = robot.frames - 1 - frame, rng.uniform(-0.4, 0.4, 2)
        recording = record(robot, steps, int(rng.integers(5)), kick, int(rng.integers(steps)))
        # A robot on the ground has many contacts, and a campaign never simulates that.
        if robot.data.qpos[2] > 0.5:
            recordings.append(recording)
    return recordings


def _with_sparse_jacobian(recording: Recording) -> Recording:
    """Returns a recording whose model has the sparse Jacobians that a campaign gives it."""
    model = copy.copy(recording.model)
    model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
    return replace(recording, model=model)
