"""What four disturbances and three requirements cost on Hopper, and the plain loop beside it."""

from functools import partial
from pathlib import Path

import gymnasium
from stable_baselines3 import PPO

from benchmarks.measuring import Sheet, campaign, plain_actions

_EXAMPLE = Path(__file__).parents[1] / "examples" / "hopper"


def measure(sheet: Sheet) -> None:
    agent = _EXAMPLE / "hopper.zip"
    model = PPO.load(agent, device="cpu", custom_objects={"learning_rate": 0.0})
    plain = partial(plain_actions, model, gymnasium.make("Hopper-v5"))
    # The batch is that of the default budget.
    options = ["--strategy=random", "--tests=1024", "--batch-size=64", "--force"]
    ratios = []
    for label, setup in (
        ("nothing declared", ["--env=Hopper-v5", f"--agent={agent}"]),
        ("four disturbances, three requirements", [str(_EXAMPLE / "campaign.yaml")]),
    ):
        run = campaign(*setup, *options, baselines=[plain])
        ratios.append(run.action_rate / run.baselines[0])
        sheet.figure(label, run.action_rate, "steps/s")
        sheet.figure("  over the plain loop", ratios[-1], "times")
    sheet.below("  their cost", 100 * (1 - ratios[1] / ratios[0]), "%", 10)
