"""Four real policies under disturbances at which a few cases in 10,000 fail.

`python -m benchmarks.rare_problems NAME` repeats a problem's long plain run.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from benchmarks.measuring import WORKERS
from benchmarks.real_problems import opened
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.runtime.files import bundled_agents

_EXAMPLES = Path(__file__).parents[1] / "examples" / "robots"
_SEED, _BLOCK = 777, 1_000
_Range = tuple[float, float]


@dataclass(frozen=True)
class RareProblem:
    """A robot with its disturbances, and the counts of a long plain run."""

    robot: str
    disturbances: dict[str, Any]
    requirements: dict[str, Any] | None
    """The changes to the robot's default requirements; None if only a fall is a failure."""
    failures: int
    tests: int
    budget: int
    """The tests that an estimate gets."""
    turn: float | None = None
    """The fastest turn that is commanded, in rad/s, if it is not the example's."""
    is_learnable: bool = True
    """Whether the inputs tell where it fails. Shaking after a kick is largely a matter of luck."""

    def setup(self) -> tuple[Path | None, dict[str, Any]]:
        """Returns the campaign file and the options that state the problem."""
        options: dict[str, Any] = {"horizon": "2s", "disturbances": self.disturbances}
        if self.requirements != {}:
            options["requirements"] = self.requirements or {}
        if self.robot == "quadruped":
            return None, options | {
                "env": "quadruped",
                "agent": str(bundled_agents()["quadruped-ppo"]),
            }
        file = _EXAMPLES / f"{self.robot}.yaml"
        folder = Path(os.environ["POLICYFUZZ_TEST_DATA"], "robots", self.robot)
        options |= {"scene": str(folder / "scene.xml"), "agent": str(next(folder.glob("policy.*")))}
        if self.turn:
            options["robot"] = YAML(typ="safe").load(file)["env"]["robot"]
            options["robot"]["command"]["turn"] = {"range": [-self.turn, self.turn]}
        return file, options


def _disturbed(
    kick: float, floor: _Range, load: _Range, lag: int, motors: _Range
) -> dict[str, Any]:
    """Returns five disturbances of a robot, with these ranges."""
    speed, early = {"range": [-kick, kick]}, {"range": ["0.4s", "0.9s"]}
    return {
        "shove": {"kind": "kick", "velocity_x": speed, "velocity_y": speed, "at": early},
        "floor": {"kind": "friction", "value": {"range": [*floor]}},
        "load": {"kind": "mass", "scale": {"range": [*load]}},
        "lag": {"kind": "action_delay", "by": {"range": ["0ms", f"{lag}ms"]}},
        "motors": {"kind": "motor_strength", "scale": {"range": [*motors]}},
    }


_T1 = _disturbed(0.565, (0.5, 1.1), (0.8, 1.2), 24, (0.88, 1.12))
_G1 = _disturbed(0.58, (0.5, 1.1), (0.8, 1.2), 24, (0.88, 1.12))
_GO1 = _disturbed(0.85, (0.4, 0.9), (0.85, 1.3), 14, (0.88, 1.1))
_QUADRUPED = _disturbed(0.57, (0.4, 1.0), (0.8, 1.2), 20, (0.9, 1.1))
PROBLEMS = {
    "t1": RareProblem("booster_t1", _T1, None, 33, 60_000, 10_000),
    "quadruped": RareProblem("quadruped", _QUADRUPED, {}, 41, 60_000, 20_000),
    "g1": RareProblem("unitree_g1", _G1, None, 67, 60_000, 10_000),
    "go1": RareProblem("playground_go1", _GO1, {"no_shaking": False}, 27, 55_000, 10_000, turn=0.4),
    "go1-shaking": RareProblem(
        "playground_go1", _GO1, {}, 38, 55_000, 10_000, turn=0.4, is_learnable=False
    ),
}


def plain_failures(problem: RareProblem, blocks: int) -> int:
    """Runs the first blocks of a problem's long plain run, and returns the number that fail."""
    failures = 0
    with opened(*problem.setup(), WORKERS) as real:
        space = real.runner.simulation.describe(real.spec.env).input_space
        for block in range(blocks):
            rng = np.random.default_rng([_SEED, block])
            cases = Cases.of(space.sample(_BLOCK, rng), rng.integers(2**31, size=_BLOCK))
            failures += int(real.run(cases).crashed.sum())
    return failures


if __name__ == "__main__":
    chosen = PROBLEMS[sys.argv[1]]
    print(f"{plain_failures(chosen, chosen.tests // _BLOCK)} of {chosen.tests:,} cases fail.")
