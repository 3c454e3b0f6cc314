"""What the benchmarks share: whole campaigns, the plain loop, and the sheet of figures."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import psutil
import torch

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.runtime.bundled import bundled_agents

WORKERS = 2
_PLAIN_SECONDS = 10


class Sheet:
    def __init__(self) -> None:
        self.missed = False

    def figure(self, label: str, value: float, unit: str, verdict: str = "") -> None:
        digits = 0 if abs(value) >= 1_000 else 1 if abs(value) >= 10 else 2
        print(f"  {label:<48}{value:>10,.{digits}f} {unit:<8}{verdict}".rstrip(), flush=True)

    def at_least(self, label: str, value: float, unit: str, bound: float) -> None:
        self._require(label, value, unit, value >= bound, f"at least {bound:g}")

    def below(self, label: str, value: float, unit: str, bound: float) -> None:
        self._require(label, value, unit, value < bound, f"below {bound:.4g}")

    def _require(self, label: str, value: float, unit: str, met: bool, wording: str) -> None:
        self.missed |= not met
        self.figure(label, value, unit, f"{'met' if met else 'MISSED'}: {wording}")


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any]
    steps: int
    past_initial_phase: float
    megabytes: list[list[float]]
    """The resident memory of each process, twice a second."""

    @property
    def rate(self) -> float:
        return float(self.summary["tests"] / self.summary["seconds"])

    @property
    def action_rate(self) -> float:
        return float(self.steps / self.summary["seconds"])


def campaign(*options: object) -> Run:
    """Runs `policyfuzz run` as a user does: default settings, validation and storage on."""
    import pyarrow.compute as pc

    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "policyfuzz", "run", *map(str, options)]
        command += ["--json", f"--workers={WORKERS}", f"--out={out}"]
        megabytes = []
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [process, *process.children()]
                    megabytes.append([member.memory_info().rss / 1e6 for member in family])
                time.sleep(0.5)
            summary = json.load(process.stdout)
        if process.returncode:
            raise SystemExit(f"The campaign failed: {summary}")
        steps = searching = 0
        for table in CampaignDirectory(Path(out)).tables(["steps", "phase"]):
            steps += pc.sum(table["steps"]).as_py()
            searching += pc.sum(pc.equal(table["phase"], "search")).as_py()
    return Run(summary, steps, searching / summary["tests"], megabytes)


def play(model: Any, env: gymnasium.Env[Any, Any], observation: Any) -> tuple[float, list[Any]]:
    """The plain loop's episode: one `predict` for each step. Returns its return and its states."""
    total, states, ended = 0.0, [observation], False
    while not ended:
        action, _ = model.predict(states[-1], deterministic=True)
        observation, reward, terminated, truncated, _ = env.step(action)
        states.append(observation)
        total, ended = total + float(reward), terminated or truncated
    return total, states


def plain_loop(model: Any, env: gymnasium.Env[Any, Any]) -> float:
    """Returns the tests per second of one process that calls `predict` once for each step."""
    return _plain_rates(model, env)[0]


def plain_actions(model: Any, env: gymnasium.Env[Any, Any]) -> float:
    """As `plain_loop`, in actions per second."""
    return _plain_rates(model, env)[1]


def _plain_rates(model: Any, env: gymnasium.Env[Any, Any]) -> tuple[float, float]:
    # More threads only slow a forward pass of one row down.
    torch.set_num_threads(1)
    tests, steps, started = 0, 0, time.perf_counter()
    while time.perf_counter() - started < _PLAIN_SECONDS:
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
    data = os.environ.get("POLICYFUZZ_TEST_DATA")
    return Path(data, "agents", "walker") if data else None


def walker_options() -> list[str]:
    """The third-party SAC and TD3 walkers if they are at hand, and otherwise the bundled ones."""
    folder = third_party_walkers()
    policies = [f"--agent={folder}/sac.zip", f"--validator={folder}/td3.onnx"] if folder else []
    return ["--env=bipedal-walker", *policies]
