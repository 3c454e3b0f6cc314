"""Runs the undisturbed episodes of a trial, and says how each of them went."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.failures import ending_margin_name, margin_name
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.spec import EnvironmentSpec, ResolvedSpec
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.rollout.runner import Runner

_READS, _ERROR = "reads", "an error"


@dataclass(frozen=True)
class Episode:
    """How one episode of a trial went."""

    ending: str
    """The name of the ending that made it fail; empty if there was none."""
    seconds: float
    margins: dict[str, float]
    """The margin of each default requirement."""
    signals: Arrays
    """The values after each step of the signals that the trial reads."""
    error: str = ""
    """Why the episode could not be simulated. It then counts as having ended at once."""


def undisturbed_env(
    env: EnvironmentSpec, robot: RobotSpec, seconds: float, signals: Sequence[str] = ()
) -> EnvironmentSpec:
    """Returns an environment with no disturbance and the default requirements.

    One more requirement, which always holds, has the `signals` recorded.
    """
    return env.replace(
        robot=robot,
        horizon=None,
        horizon_seconds=seconds,
        disturbances={},
        signals={},
        requirements={_READS: f"always({' + '.join(signals)} < 1e9)"} if signals else None,
    )


def run_episodes(
    spec: ResolvedSpec, runner: Runner, env: EnvironmentSpec, draw: Callable[[InputSpace], Cases]
) -> list[Episode]:
    """Runs the spec's agent in `env`, on the cases that `draw` picks from its input space."""
    info = runner.simulation.describe(env)
    needs = Needs(trajectories="all", signals=True)
    results = runner.rollout(env, spec.agent, draw(info.input_space), needs=needs)
    paths, extras = results.trajectories, results.extras
    assert info.robot and info.step_seconds and paths is not None and paths.signals is not None
    episodes = []
    for row, span in enumerate(paths.spans()):
        if error := results.errors[row]:
            signals = dict.fromkeys(info.recorded_signals, np.full(1, np.inf))
            episodes.append(Episode(_ERROR, 0.0, {}, signals, error.rstrip(".")))
            continue
        endings = (name for name in info.robot.endings if extras[ending_margin_name(name)][row] < 0)
        episodes.append(
            Episode(
                ending=next(endings, ""),
                seconds=float(results.steps[row] * info.step_seconds),
                margins={name: float(extras[margin_name(name)][row]) for name in info.requirements},
                signals=dict(zip(info.recorded_signals, paths.signals[span][1:].T, strict=True)),
            )
        )
    return episodes


def usual_inputs(space: InputSpace, count: int) -> Array:
    """Returns `count` rows of inputs in which every coordinate has its nominal or usual value."""
    usual = [coordinate.usual or 0.0 for coordinate in space.coordinates]
    return np.tile(usual, (count, 1))


def chosen_cases(names: Sequence[str], rows: Sequence[int], space: InputSpace) -> Cases:
    """Returns a case for each of the `rows`, in which the named coordinates take that choice."""
    inputs = usual_inputs(space, len(rows))
    is_chosen = [coordinate.name in names for coordinate in space.coordinates]
    inputs[:, is_chosen] = np.array(rows)[:, None]
    return Cases.of(inputs)
