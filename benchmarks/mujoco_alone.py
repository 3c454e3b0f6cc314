"""The rate of MuJoCo's own step on recorded episodes, which bounds that of any campaign."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch

from benchmarks.measuring import WORKERS
from policyfuzz_services.domain.batches import Array

_EPISODES_AT_A_TIME = 4


@dataclass(frozen=True)
class Recording:
    """An episode's model, its state before each policy step, and the controls of that step."""

    model: Any
    states: Array
    controls: Array


def record(robot: Any, steps: int, lag: int, kick: Array, kicked_at: int) -> Recording:
    """Plays a plain loop that has been reset, with one kick and a lag in physics steps."""
    model, data, whole = robot.model, robot.data, mujoco.mjtState.mjSTATE_INTEGRATION
    states, controls = np.empty((steps, mujoco.mj_stateSize(model, whole))), []
    pending = [data.qpos[7:].copy()] * lag
    for step in range(steps):
        data.qvel[:2] += kick * (step == kicked_at)
        mujoco.mj_getState(model, data, states[step], whole)
        pending += [robot.decide(robot.observe())] * robot.decimation
        for _ in range(robot.decimation):
            robot.physics_step(pending.pop(0))
            controls.append(data.ctrl.copy())
    return Recording(copy.copy(model), states, np.reshape(controls, (steps, -1, model.nu)))


def physics_rate(recordings: Sequence[Recording]) -> Callable[[], float]:
    """Returns a function that gives the policy steps per second of MuJoCo alone, on all cores."""
    # Each row of a batch is one step of the episode, so no Python runs between them.
    batches = [(Batch(r.model, len(r.states), nthread=1), r) for r in recordings]
    shares = [itertools.cycle(batches[core::WORKERS]) for core in range(WORKERS)]

    def on_one_core(episodes: Iterator[tuple[Batch, Recording]]) -> float:
        """Steps a few episodes again, and returns the rate."""
        steps, started = 0, time.perf_counter()
        for batch, recording in itertools.islice(episodes, _EPISODES_AT_A_TIME):
            batch.state[:] = recording.states
            batch.rollout(recording.controls.shape[1], recording.controls, record=())
            steps += len(recording.states)
        return steps / (time.perf_counter() - started)

    def rate() -> float:
        """Returns the sum of the cores' rates. MuJoCo releases the interpreter's lock."""
        with ThreadPoolExecutor(WORKERS) as threads:
            return sum(threads.map(on_one_core, shares))

    return rate
