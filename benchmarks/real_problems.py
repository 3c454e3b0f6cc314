"""Three robots and a Hopper, under disturbances so mild that random cases rarely fail.

The ranges were chosen by the failure rates of corners and of random cases alone.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import WORKERS
from benchmarks.search_loop import search
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import failure_masks
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.fuzzer.service import LocalSession
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.wiring.embedded import embedded_backends

_EXAMPLES = Path(__file__).parents[1] / "examples"
_EARLY = {"range": ["0.5s", "1.5s"]}
_MOST_SHRUNK, _LARGE_BATCH = 40, 150
_Range = tuple[float, float]


def _on_robot(kick: float, floor: _Range, load: _Range, lag: int, motors: _Range) -> dict[str, Any]:
    """Returns five disturbances of a robot, with these ranges."""
    speed = {"range": [-kick, kick]}
    return {
        "shove": {"kind": "kick", "velocity_x": speed, "velocity_y": speed, "at": _EARLY},
        "floor": {"kind": "friction", "value": {"range": [*floor]}},
        "load": {"kind": "mass", "scale": {"range": [*load]}},
        "lag": {"kind": "action_delay", "by": {"range": ["0ms", f"{lag}ms"]}},
        "motors": {"kind": "motor_strength", "scale": {"range": [*motors]}},
    }


PROBLEMS = {
    "unitree_g1": _on_robot(0.46, (0.4, 1.2), (0.8, 1.22), 24, (0.88, 1.15)),
    "booster_t1": _on_robot(0.38, (0.4, 1.1), (0.8, 1.2), 22, (0.86, 1.15)),
    "playground_go1": _on_robot(1.05, (0.32, 0.9), (0.8, 1.6), 22, (0.75, 1.12)),
    "hopper": {
        "shove": {
            "kind": "push",
            "body": "torso",
            "force_x": {"range": [-34, 19]},
            "at": _EARLY,
            "lasts": "0.1s",
        },
        "floor": {"kind": "friction", "scale": {"range": [0.83, 1.11]}},
        "load": {"kind": "mass", "body": "torso", "scale": {"range": [0.88, 1.12]}},
        "motors": {"kind": "motor_strength", "scale": {"range": [0.92, 1.08]}},
        "joints": {"kind": "damping", "scale": {"range": [0.8, 1.3]}},
    },
}


@dataclass(frozen=True)
class RealProblem:
    """A real agent and environment, on which strategies run without a campaign's store."""

    spec: CampaignSpec
    runner: Runner

    def batches(
        self, strategy: str, tests: int, seed: int, **more: int
    ) -> Iterator[tuple[Cases, Results]]:
        """Yields the batches and the results of a strategy's search."""

        def test(cases: Cases, session: LocalSession) -> Results:
            return self.run(cases, needs=session.strategy.needs, judge=session.judge)

        spec = self.spec.replace(strategy=strategy, tests=tests, seed=seed, **more)
        return search(self.runner.simulation, spec, test)

    def first_failure(self, strategy: str, tests: int, seed: int) -> float:
        """Returns the number of tests up to the first that fails; infinite if none does."""
        for cases, results in self.batches(strategy, tests, seed):
            if results.crashed.any():
                return float(cases.ids[results.crashed][0] + 1)
        return math.inf

    def random_failures(self, tests: int, seed: int) -> Array:
        """Returns the numbers of the tests that fail."""
        batches = self.batches("random", tests, seed, batch_size=_LARGE_BATCH)
        return np.concatenate([cases.ids[results.crashed] + 1 for cases, results in batches])

    def crashes(self, strategy: str, tests: int, seed: int) -> Cases:
        """Returns the cases that fail in a strategy's search."""
        batches = self.batches(strategy, tests, seed)
        return Cases.concatenate([cases[results.crashed] for cases, results in batches])

    def causes(self, crashes: Cases) -> set[tuple[str, ...]]:
        """Returns what broke, with the disturbances that it needs, in a sample of the crashes.

        Each disturbance in turn is taken away, for good if the same still breaks. This is plainer
        than triage, and the same for every strategy.
        """
        if not len(crashes):
            return set()
        crashes = crashes[
            np.sort(np.random.default_rng(0).permutation(len(crashes))[:_MOST_SHRUNK])
        ]
        coordinates = self.runner.simulation.describe(self.spec.env).input_space.coordinates
        nominal = np.array([c.nominal for c in coordinates], dtype=float)
        owners = np.array([c.name.split(".")[0] * (c.role == "disturbance") for c in coordinates])
        names, broke = list(self.spec.env.disturbances), self._first_broken(crashes)
        for name in names:
            without = replace(crashes, inputs=np.where(owners == name, nominal, crashes.inputs))
            is_needless = self._first_broken(without) == broke
            inputs = np.where(is_needless[:, None], without.inputs, crashes.inputs)
            crashes = replace(crashes, inputs=inputs)
        return {
            (str(own), *(name for name in names if (row != nominal)[owners == name].any()))
            for own, row in zip(broke, crashes.inputs, strict=True)
        }

    def _first_broken(self, cases: Cases) -> Array:
        """Runs the cases, and returns the first check that each breaks; "" if it passes."""
        requirements = self.runner.simulation.describe(self.spec.env).requirements
        marks = failure_masks(requirements, self.run(cases))
        return np.select(marks, ["fall", *requirements], "")

    def run(self, cases: Cases, **how: Any) -> Results:
        """Runs the agent on the cases, and raises an error if any episode breaks."""
        results = self.runner.run(self.spec.env, self.spec.agent, cases, **how)
        self.runner.simulation.describe(self.spec.env).refuse_errors(cases, results)
        return results


def available() -> list[str]:
    """Returns the problems that can run; the robots need the third-party data."""
    return list(PROBLEMS) if os.environ.get("POLICYFUZZ_TEST_DATA") else ["hopper"]


@contextmanager
def real_problem(name: str, workers: int = WORKERS) -> Iterator[RealProblem]:
    """Yields one of `PROBLEMS`, with its workers running."""
    file, options = example(name)
    options |= {"horizon": "3s", "disturbances": PROBLEMS[name]}
    with opened(file, options | ({"requirements": {}} if name == "hopper" else {}), workers) as own:
        yield own


def example(name: str) -> tuple[Path, dict[str, Any]]:
    """Returns an example's campaign file, and the options that name its third-party files."""
    if name == "hopper":
        return _EXAMPLES / "hopper" / "campaign.yaml", {}
    folder = Path(os.environ["POLICYFUZZ_TEST_DATA"], "robots", name)
    options = {"scene": str(folder / "scene.xml"), "agent": str(next(folder.glob("policy.*")))}
    return _EXAMPLES / "robots" / f"{name}.yaml", options


@contextmanager
def opened(file: Path | None, options: dict[str, Any], workers: int) -> Iterator[RealProblem]:
    """Yields the problem that a campaign file and its options state, with its workers running."""
    setup = Setup.of(file, options, trust_code=True)
    with (
        scratch_folder() as root,
        embedded_backends(root, setup.code, workers) as backends,
        Runner(backends.simulation, workers) as runner,
    ):
        yield RealProblem(
            setup.spec(backends.metrics.put_policy, backends.simulation.describe), runner
        )
