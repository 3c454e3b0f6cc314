"""What four disturbances and three requirements cost on Hopper, and the plain loop beside it."""

import statistics
from pathlib import Path

import gymnasium
from stable_baselines3 import PPO

from benchmarks.measuring import Sheet, campaign, plain_actions

_EXAMPLE = Path(__file__).parents[1] / "examples" / "hopper"
_TURNS = 2


def measure(sheet: Sheet) -> None:
    agent = _EXAMPLE / "hopper.zip"
    model = PPO.load(agent, device="cpu", custom_objects={"learning_rate": 0.0})
    plain = plain_actions(model, gymnasium.make("Hopper-v5"))
    sheet.figure("plain loop", plain, "steps/s")
    setups = (["--env=Hopper-v5", f"--agent={agent}"], [_EXAMPLE / "campaign.yaml"])
    # The batch is that of the default budget.
    # In turns, since a machine's speed drifts by more than the difference.
    runs = [
        [
            campaign(*setup, "--strategy=random", "--tests=512", "--batch-size=64", "--force")
            for setup in setups
        ]
        for _ in range(_TURNS)
    ]
    bare, declared = (
        statistics.median(run.action_rate for run in own) for own in zip(*runs, strict=True)
    )
    sheet.figure("nothing declared", bare, "steps/s")
    sheet.figure("four disturbances, three requirements", declared, "steps/s")
    sheet.figure("  over the plain loop", declared / plain, "times")
    sheet.below("  their cost", 100 * (1 - declared / bare), "%", 10)
