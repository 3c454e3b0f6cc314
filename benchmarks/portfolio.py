"""`portfolio` beside the published methods, under equal budgets in tests.

The studies are kept in campaigns/portfolio, and a second run continues them.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measuring import Sheet, walker_options
from policyfuzz_services.metrics.directory import COUNTS, CampaignDirectory
from policyfuzz_services.simulation.walker.course import CELL, make_course

PUBLISHED = ("random", "mdpfuzz", "mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz", "qdfuzz")
# Lower seeds were used for tuning.
_FIRST_SEED, _REPEATS = 100, 6
_CELLS = 1_000
_LANDER = Path(__file__).parents[1] / "examples" / "lunar_lander" / "campaign.yaml"


def measure(sheet: Sheet) -> None:
    walker = walker_options()
    _compare(sheet, "walker-vary", [*walker, "--env-seed=vary", "--tests=2000"], 1.5)
    _compare(sheet, "walker-fixed", [*walker, "--tests=2000"], 1)
    _compare(sheet, "mountain-car", ["--env=mountain-car", "--tests=20000"], 1)
    _compare(sheet, "lunar-lander", [str(_LANDER), "--tests=1000"], 1)


def crashing_cells(campaign: CampaignDirectory) -> int:
    """Of a grid of about 1,000 cells; on the walker, the obstacle sequences up to the fall."""
    crashes = pa.concat_tables(campaign.tables(where=COUNTS))
    inputs = np.array(crashes["input"].to_pylist())
    if not len(inputs):
        return 0
    if campaign.manifest.spec.env.name == "bipedal-walker":
        seeds, places = (crashes[name].to_pylist() for name in ("env_seed", "extra_furthest"))
        return len(set(map(_obstacles_met, inputs.astype(int).tolist(), seeds, places)))
    space = campaign.manifest.environment.input_space
    bins = round(_CELLS ** (1 / space.mutable.sum()))
    cells = np.floor(bins * (inputs - space.low) / space.scale).clip(max=bins - 1)
    return len(np.unique(cells, axis=0))


def _obstacles_met(obstacles: list[int], env_seed: int, furthest: float) -> tuple[int, ...]:
    edges = np.array(make_course(obstacles, env_seed).blocks)[:, :2, 0]
    # The blocks of one obstacle are at most 3 cells apart, and two obstacles at least 5.
    starts = edges[np.append(True, edges[1:, 0] - edges[:-1, 1] > 4 * CELL), 0]
    # The hull reaches about 1 beyond its centre.
    return tuple(obstacles[: (starts <= furthest + 1).sum()])


def _compare(sheet: Sheet, name: str, options: list[str], least_ratio: float) -> None:
    command = [sys.executable, "-m", "policyfuzz", "study", *options, "--json"]
    command += [f"--strategies={','.join(PUBLISHED)},portfolio", f"--repeats={_REPEATS}"]
    command += [f"--seed={_FIRST_SEED}", f"--out=campaigns/portfolio/{name}"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    rows = defaultdict(list)
    for campaign in report["campaigns"]:
        metrics = campaign["metrics"]
        cells = crashing_cells(CampaignDirectory(Path(campaign["directory"])))
        rows[campaign["strategy"]].append(
            [metrics["distinct_crashes"], metrics["behaviour_coverage"] or 0, cells]
        )
    means = {strategy: np.mean(own, axis=0) for strategy, own in rows.items()}
    labels = {"distinct crashes": least_ratio, "kinds of ending": 1, "crashing cells": 1}
    for column, (label, least) in enumerate(labels.items()):
        for strategy, own in means.items():
            sheet.figure(f"{name}, {label}, {strategy}", own[column], "")
        best = max(means[strategy][column] for strategy in PUBLISHED)
        sheet.at_least("  portfolio over the best", means["portfolio"][column] / best, "x", least)
