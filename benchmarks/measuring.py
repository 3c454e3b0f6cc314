"""What the benchmarks share: whole campaigns, the plain loop, and the sheet of figures."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import psutil
import torch

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.runtime.files import bundled_agents

WORKERS = 2
_PLAIN_SECONDS = 10
_TURN_SECONDS = 2


class Sheet:
    """Prints a benchmark's figures, and notes whether any has missed its requirement."""

    def __init__(self, is_quick: bool = False) -> None:
        self.is_quick = is_quick
        self.missed = False

    def figure(self, label: str, value: float, unit: str, verdict: str = "") -> None:
        """Prints one figure, with an optional remark after its unit."""
        digits = (
            0 if abs(value) >= 1_000 or isinstance(value, int) else 1 if abs(value) >= 10 else 2
        )
        print(f"  {label:<48}{value:>10,.{digits}f} {unit:<8}{verdict}".rstrip(), flush=True)

    def at_least(self, label: str, value: float, unit: str, bound: float) -> None:
        """Prints a figure that is required to reach `bound`."""
        self._require(label, value, unit, value >= bound, f"at least {bound:g}")

    def below(self, label: str, value: float, unit: str, bound: float) -> None:
        """Prints a figure that is required to stay below `bound`."""
        self._require(label, value, unit, value < bound, f"below {bound:.4g}")

    def _require(self, label: str, value: float, unit: str, met: bool, wording: str) -> None:
        """Prints a figure with whether it has met its requirement, and notes a miss."""
        self.missed |= not met
        self.figure(label, value, unit, f"{'met' if met else 'MISSED'}: {wording}")


@dataclass(frozen=True)
class Run:
    """The measurements of one whole campaign."""

    summary: dict[str, Any]
    seconds: float
    steps: int
    past_initial_phase: float
    megabytes: list[list[float]]
    """The resident memory of each process, sampled throughout."""
    baselines: list[float]
    """The mean rate of each baseline that took turns with the campaign."""

    @property
    def rate(self) -> float:
        """The tests per second."""
        return float(self.summary["tests"] / self.seconds)

    @property
    def action_rate(self) -> float:
        """The environment steps per second."""
        return self.steps / self.seconds


@dataclass(frozen=True)
class _Pause:
    """A time in which the campaign was suspended, and the baselines' rates during it."""

    start: float
    end: float
    rates: list[float]


def campaign(*options: object, baselines: Sequence[Callable[[], float]] = ()) -> Run:
    """Runs `policyfuzz run` as a user does: default settings, validation and storage on.

    A machine's speed drifts by more than some differences of interest. So the campaign is paused
    every few seconds for the `baselines`, each of which runs briefly and returns its rate.
    """
    import pyarrow.compute as pc

    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    with tempfile.TemporaryDirectory() as out:
        directory = CampaignDirectory(Path(out))
        command = [sys.executable, "-m", "policyfuzz", "run", *map(str, options)]
        command += ["--json", f"--workers={WORKERS}", f"--out={out}"]
        megabytes: list[list[float]] = []
        pauses: list[_Pause] = []
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [process, *process.children()]
                    megabytes.append([member.memory_info().rss / 1e6 for member in family])
                    if baselines and directory.manifest_file.exists():
                        start = time.time()
                        with _paused([process, *process.children(recursive=True)]):
                            rates = [baseline() for baseline in baselines]
                        pauses.append(_Pause(start, time.time(), rates))
                time.sleep(_TURN_SECONDS if pauses else 0.5)
            summary = json.load(process.stdout)
        if process.returncode:
            raise SystemExit(f"The campaign failed: {summary}")
        steps = searching = 0
        for table in directory.tables(["steps", "phase"]):
            steps += pc.sum(table["steps"]).as_py()
            searching += pc.sum(pc.equal(table["phase"], "search")).as_py()
        # The campaign's clock stops at its last checkpoint.
        end = directory.checkpoint_file.stat().st_mtime
    within = [p for p in pauses if end - summary["seconds"] < p.start and p.end < end]
    return Run(
        summary=summary,
        seconds=summary["seconds"] - sum(pause.end - pause.start for pause in within),
        steps=steps,
        past_initial_phase=searching / summary["tests"],
        megabytes=megabytes,
        baselines=[statistics.mean(own) for own in zip(*(p.rates for p in within), strict=True)],
    )


@contextmanager
def _paused(processes: list[psutil.Process]) -> Iterator[None]:
    """Suspends the processes for as long as the context lasts."""
    with ExitStack() as resumed:
        for process in processes:
            # A script's forks come and go.
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                resumed.callback(_resume, process)
        yield


def _resume(process: psutil.Process) -> None:
    """Lets a suspended process go on, unless it was already being killed."""
    with suppress(psutil.NoSuchProcess):
        process.resume()


def play(model: Any, env: gymnasium.Env[Any, Any], observation: Any) -> tuple[float, list[Any]]:
    """Plays one episode with one `predict` for each step, and returns its return and its states."""
    total, states, ended = 0.0, [observation], False
    while not ended:
        action, _ = model.predict(states[-1], deterministic=True)
        observation, reward, terminated, truncated, _ = env.step(action)
        states.append(observation)
        total, ended = total + float(reward), terminated or truncated
    return total, states


def plain_loop(model: Any, env: gymnasium.Env[Any, Any]) -> float:
    """Returns the tests per second of one process that calls `predict` once for each step."""
    return _plain_rates(model, env, _PLAIN_SECONDS)[0]


def plain_actions(model: Any, env: gymnasium.Env[Any, Any]) -> float:
    """Returns the plain loop's actions per second, measured briefly enough for a campaign's
    baseline.
    """
    return _plain_rates(model, env, _TURN_SECONDS / 4)[1]


def _plain_rates(model: Any, env: gymnasium.Env[Any, Any], least: float) -> tuple[float, float]:
    """Runs the plain loop for `least` seconds, and returns its tests and steps per second."""
    # More threads only slow a forward pass of one row down.
    torch.set_num_threads(1)
    tests, steps, started = 0, 0, time.perf_counter()
    while time.perf_counter() - started < least:
        steps += len(play(model, env, env.reset(seed=tests)[0])[1]) - 1
        tests += 1
    seconds = time.perf_counter() - started
    return tests / seconds, steps / seconds


def bundled_model(name: str, algorithm: Callable[..., Any], env: gymnasium.Env[Any, Any]) -> Any:
    """Puts a bundled agent's weights back into Stable-Baselines3."""
    bundle = Bundle.from_bytes(bundled_agents()[name].read_bytes())
    model = algorithm("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [256, 256]})
    weights = {k.removeprefix("weights/"): torch.tensor(v) for k, v in bundle.arrays.items()}
    model.policy.load_state_dict(weights)
    return model


def third_party_walkers() -> Path | None:
    """Returns the folder of the third-party walkers; None if POLICYFUZZ_TEST_DATA is unset."""
    data = os.environ.get("POLICYFUZZ_TEST_DATA")
    return Path(data, "agents", "walker") if data else None


def walker_options() -> list[str]:
    """Returns the options of `run` for the third-party walkers if they are at hand, else the
    bundled ones.
    """
    folder = third_party_walkers()
    policies = [f"--agent={folder}/sac.zip", f"--validator={folder}/td3.onnx"] if folder else []
    return ["--env=bipedal-walker", *policies]
