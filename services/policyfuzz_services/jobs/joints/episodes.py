"""Runs episodes that record every joint, and reduces each to its torques and its shaking."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.joints.models import joint_signal
from policyfuzz_services.jobs.signal_probe import SignalProbe, SignalTrace
from policyfuzz_services.robot.terms.joints import sustained_steps
from policyfuzz_services.robot.terms.shaking import JOLT_SECONDS, dominant_frequencies

# A robot flails before it falls, and is dropped into its start.
_FALL_SECONDS, _START_SECONDS = 0.5, 0.5


@dataclass(frozen=True)
class JointEpisode:
    """One episode before any fall, with a row for each step and a column for each joint."""

    shares: Array
    """The shares of the shaking limit."""
    squares: Array
    """The mean square torques within each step."""
    step_seconds: float
    horizon: int

    @property
    def settled_squares(self) -> Array:
        """The rows of `squares` after the start."""
        return self.squares[min(round(_START_SECONDS / self.step_seconds), self.horizon // 4) :]

    @property
    def sustained_torques(self) -> Array:
        """The highest value of each joint's signal `sustained_torque`."""
        window = sustained_steps(self.step_seconds, self.horizon)
        sums = np.cumsum(np.pad(self.squares, ((window + 1, 0), (0, 0))), axis=0)
        return np.asarray(np.sqrt((sums[window:] - sums[:-window]).max(axis=0) / window))

    @cached_property
    def kept_shares(self) -> Array:
        """The least share from each step on, over the time for which shaking has to last."""
        window = max(1, min(round(JOLT_SECONDS / self.step_seconds), self.horizon // 2))
        padded = np.pad(self.shares, ((0, window), (0, 0)))
        return np.asarray(sliding_window_view(padded, window, axis=0).min(axis=-1))

    @property
    def levels(self) -> Array:
        """The highest share that each joint has kept up."""
        return np.asarray(self.kept_shares.max(axis=0))

    @property
    def shakes(self) -> bool:
        """Whether any joint shakes."""
        return bool(self.levels.max() >= 1)

    @property
    def onset(self) -> tuple[int, int]:
        """The step at which the shaking begins, and the joint with which it does."""
        step = int((self.kept_shares.max(axis=1) >= 1).argmax())
        return step, int(self.kept_shares[step].argmax())


class JointRecorder:
    """Runs cases of one robot, and returns what its joints did."""

    def __init__(self, manifest: Manifest, context: JobContext, folder: Path) -> None:
        assert manifest.environment.robot
        self._manifest, self._context, self._folder = manifest, context, folder
        self.names, self.is_script = (
            manifest.environment.robot.joints,
            bool(manifest.spec.env.script),
        )
        values = ("shaking_share", "rms_torque")
        signals = [joint_signal(name, value) for value in values for name in self.names]
        self._probes = [SignalProbe(manifest, signals, context, folder)]
        self.evaluator = self._probes[0].evaluator
        self.info = self.evaluator.info
        self.step_seconds = float(self.info.step_seconds or 0)

    @property
    def episodes(self) -> int:
        """The number of episodes that have been run."""
        return sum(probe.episodes for probe in self._probes)

    def run(self, cases: Cases) -> list[JointEpisode]:
        """Returns the episode of each case. One that had an error has no steps."""
        parts = (
            np.hsplit(self._before_fall(trace), [len(self.names)])
            for trace in self._probes[0].run(cases)
        )
        assert self.info.robot
        horizon = min(self.info.horizon, self.info.robot.motion_steps or self.info.horizon)
        return [
            JointEpisode(shares, torques**2, self.step_seconds, horizon)
            for shares, torques in parts
        ]

    def frequency(self, case: Cases, episode: JointEpisode, joint: int) -> float:
        """Returns the frequency in Hz at which a joint shakes in the episode of one case."""
        value = "velocity" if self.is_script else "shaking_frequency"
        signals = [joint_signal(self.names[joint], value)]
        self._probes.append(SignalProbe(self._manifest, signals, self._context, self._folder))
        values = self._before_fall(self._probes[-1].run(case)[0])[:, 0]
        # A simulator that does not repeat may have fallen earlier this time.
        steps = np.flatnonzero(episode.shares[: len(values), joint] >= 1)
        if self.is_script:
            return float(dominant_frequencies(values[episode.onset[0] :], self.step_seconds))
        return float(np.quantile(values[steps], 0.5, method="nearest"))

    def _before_fall(self, trace: SignalTrace) -> Array:
        """Returns a trace's values, without those of any fall."""
        falling = round(_FALL_SECONDS / self.step_seconds) if trace.has_ended_early else 0
        return trace.values[: max(0, len(trace.values) - falling)]


def scale_disturbances(cases: Cases, space: InputSpace, factors: Array | float) -> Cases:
    """Returns cases whose disturbances lie so many times as far from nominal.

    `factors` broadcasts against the inputs.
    """
    is_size = [coordinate.role == "disturbance" for coordinate in space.coordinates]
    nominal = np.array([coordinate.usual or 0.0 for coordinate in space.coordinates])
    scaled = nominal + factors * (cases.inputs - nominal)
    scaled = np.where(space.discrete, np.round(scaled), scaled).clip(space.low, space.high)
    # At a factor of 1 the very same number, so that the episode is the stored one.
    is_changed = np.logical_and(is_size, np.not_equal(factors, 1))
    return replace(cases, inputs=np.where(is_changed, scaled, cases.inputs))
